"""Helpers that depend on neither MMDetection nor the rest of this package."""
