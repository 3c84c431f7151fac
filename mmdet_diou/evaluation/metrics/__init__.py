"""Metrics for MMDetection's validation and test loops."""
