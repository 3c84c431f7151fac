"""Metrics. ``evaluate`` works without MMDetection."""

from importlib.util import find_spec

from .functional.crowd import evaluate

__all__ = ['evaluate']

if find_spec('mmdet') is not None:
    from .metrics.crowd_metric import CrowdMetric
    from .metrics.voc_range_metric import VOCRangeMetric

    __all__ += ['CrowdMetric', 'VOCRangeMetric']
