"""An MMDetection 3 plugin: the DIoU and CIoU losses, DIoU-NMS and FeatureNMS.

Importing the package registers its types and applies its patches. ``mmdet_diou.ops`` and
``mmdet_diou.evaluation.evaluate`` also work without MMDetection.
"""

from importlib.util import find_spec

from . import evaluation, ops
from .utils.paths import config_path

__all__ = ['config_path', 'evaluation', 'ops']

if find_spec('mmdet') is not None:
    from . import datasets, engine
    from .datasets import CocoFolderDataset, OdgtDataset
    from .engine import Lamb, TwoStageTrainLoop
    from .evaluation import CrowdMetric, VOCRangeMetric
    from .models import (
        CIoULoss,
        DIoULoss,
        FeatureNMSATSSHead,
        FeatureNMSFCOSHead,
        FeatureNMSGFLHead,
        FeatureNMSRetinaHead,
        FeatureNMSRetinaSepBNHead,
        FeatureNMSRTMDetHead,
        FeatureNMSRTMDetSepBNHead,
        FeatureNMSStandardRoIHead,
        FeatureNMSYOLOXHead,
        GIoULoss,
        IoULoss,
        IoUShared2FCBBoxHead,
        IoUSSDHead,
        IoUYOLOV3Head,
        MarginLoss,
        Retrofit,
        UncertaintyWeighting,
    )
    from .patches.table import apply_patches

    apply_patches()
    __all__ += [
        'CIoULoss',
        'CocoFolderDataset',
        'CrowdMetric',
        'DIoULoss',
        'FeatureNMSATSSHead',
        'FeatureNMSFCOSHead',
        'FeatureNMSGFLHead',
        'FeatureNMSRTMDetHead',
        'FeatureNMSRTMDetSepBNHead',
        'FeatureNMSRetinaHead',
        'FeatureNMSRetinaSepBNHead',
        'FeatureNMSStandardRoIHead',
        'FeatureNMSYOLOXHead',
        'GIoULoss',
        'IoULoss',
        'IoUSSDHead',
        'IoUShared2FCBBoxHead',
        'IoUYOLOV3Head',
        'Lamb',
        'MarginLoss',
        'OdgtDataset',
        'Retrofit',
        'TwoStageTrainLoop',
        'UncertaintyWeighting',
        'VOCRangeMetric',
        'datasets',
        'engine',
    ]
