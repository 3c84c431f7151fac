"""Dense heads with an embedding branch or an IoU-family loss."""

from .dense_embedding_branch import DenseEmbeddingBranch
from .feature_nms_anchor_free_heads import FeatureNMSFCOSHead, FeatureNMSYOLOXHead
from .feature_nms_anchor_heads import (
    AnchorEmbeddingBranch,
    FeatureNMSATSSHead,
    FeatureNMSGFLHead,
    FeatureNMSRetinaHead,
    FeatureNMSRetinaSepBNHead,
    FeatureNMSRTMDetHead,
    FeatureNMSRTMDetSepBNHead,
)
from .iou_ssd_head import IoUSSDHead
from .iou_yolov3_head import IoUYOLOV3Head

__all__ = [
    'AnchorEmbeddingBranch',
    'DenseEmbeddingBranch',
    'FeatureNMSATSSHead',
    'FeatureNMSFCOSHead',
    'FeatureNMSGFLHead',
    'FeatureNMSRTMDetHead',
    'FeatureNMSRTMDetSepBNHead',
    'FeatureNMSRetinaHead',
    'FeatureNMSRetinaSepBNHead',
    'FeatureNMSYOLOXHead',
    'IoUSSDHead',
    'IoUYOLOV3Head',
]
