"""Box losses, pairwise overlaps, the margin loss and NMS as plain PyTorch functions.

This package does not need MMDetection. Boxes are in ``(x1, y1, x2, y2)`` format.
"""

from .box_losses import box_ciou, box_diou, ciou_loss, diou_loss, giou_loss, iou_loss
from .margin import margin_loss
from .nms import adaptive_nms, diou_nms, feature_nms, greedy_nms
from .soft_nms import soft_feature_nms, soft_iou_nms
from .voting import vote_boxes

__all__ = [
    'adaptive_nms',
    'box_ciou',
    'box_diou',
    'ciou_loss',
    'diou_loss',
    'diou_nms',
    'feature_nms',
    'giou_loss',
    'greedy_nms',
    'iou_loss',
    'margin_loss',
    'soft_feature_nms',
    'soft_iou_nms',
    'vote_boxes',
]
