"""Times this package against baseline implementations. See docs/performance.md."""
