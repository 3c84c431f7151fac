"""The CUDA backend, written in Triton."""

from typing import Final

from mmdet_diou.ops.backends.eager import vote_boxes  # a fixed number of operations

from .losses import compute_loss_and_gradient, compute_pairwise_overlaps
from .soft_suppression import run_soft_nms
from .suppression import run_nms

IS_COMPILED: Final = True

__all__ = [
    'IS_COMPILED',
    'compute_loss_and_gradient',
    'compute_pairwise_overlaps',
    'run_nms',
    'run_soft_nms',
    'vote_boxes',
]
