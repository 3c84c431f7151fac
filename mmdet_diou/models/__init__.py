"""The modules that MMDetection builds from a config, and the NMS entries."""

from mmdet_diou.postprocess import (
    AdaptiveNMS,
    DIoUNMS,
    FeatureNMS,
    GreedyNMS,
    NMSEntry,
    NMSTraits,
    SoftFeatureNMS,
    SoftIoUNMS,
)

from .dense_heads import (
    AnchorEmbeddingBranch,
    DenseEmbeddingBranch,
    FeatureNMSATSSHead,
    FeatureNMSFCOSHead,
    FeatureNMSGFLHead,
    FeatureNMSRetinaHead,
    FeatureNMSRetinaSepBNHead,
    FeatureNMSRTMDetHead,
    FeatureNMSRTMDetSepBNHead,
    FeatureNMSYOLOXHead,
    IoUSSDHead,
    IoUYOLOV3Head,
)
from .detectors import Retrofit
from .layers import EmbeddingBranch, EmbeddingTower, RoIEmbeddingTower
from .losses import (
    CIoULoss,
    DIoULoss,
    GIoULoss,
    IoUFamilyLoss,
    IoULoss,
    MarginLoss,
    UncertaintyWeighting,
)
from .roi_heads import FeatureNMSStandardRoIHead, IoUShared2FCBBoxHead

__all__ = [
    'AdaptiveNMS',
    'AnchorEmbeddingBranch',
    'CIoULoss',
    'DIoULoss',
    'DIoUNMS',
    'DenseEmbeddingBranch',
    'EmbeddingBranch',
    'EmbeddingTower',
    'FeatureNMS',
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
    'GreedyNMS',
    'IoUFamilyLoss',
    'IoULoss',
    'IoUSSDHead',
    'IoUShared2FCBBoxHead',
    'IoUYOLOV3Head',
    'MarginLoss',
    'NMSEntry',
    'NMSTraits',
    'Retrofit',
    'RoIEmbeddingTower',
    'SoftFeatureNMS',
    'SoftIoUNMS',
    'UncertaintyWeighting',
]
