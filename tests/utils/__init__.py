"""Helpers of the tests, and the tests of ``mmdet_diou.utils``."""
