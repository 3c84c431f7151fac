"""RoI heads with an embedding branch or an IoU-family loss."""

from .feature_nms_roi_head import FeatureNMSStandardRoIHead
from .iou_bbox_head import IoUShared2FCBBoxHead

__all__ = ['FeatureNMSStandardRoIHead', 'IoUShared2FCBBoxHead']
