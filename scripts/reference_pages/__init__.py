"""Generates docs/api.md from the docstrings, and docs/patches.md from the table of patches."""
