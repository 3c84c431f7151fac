"""Loss modules."""

from .iou_family import CIoULoss, DIoULoss, GIoULoss, IoUFamilyLoss, IoULoss
from .margin import MarginLoss
from .uncertainty import UncertaintyWeighting

__all__ = [
    'CIoULoss',
    'DIoULoss',
    'GIoULoss',
    'IoUFamilyLoss',
    'IoULoss',
    'MarginLoss',
    'UncertaintyWeighting',
]
