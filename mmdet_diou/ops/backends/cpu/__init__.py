"""The CPU backend. Its Numba kernels start no threads, so they are safe in forked workers."""

from typing import Final

from .best_class import find_best_classes
from .gather import gather_priors
from .losses import compute_loss_and_gradient, compute_pairwise_overlaps
from .soft_suppression import run_soft_nms
from .suppression import run_nms
from .topk import find_topk_above_threshold
from .voting import vote_boxes

IS_COMPILED: Final = True

__all__ = [
    'IS_COMPILED',
    'compute_loss_and_gradient',
    'compute_pairwise_overlaps',
    'find_best_classes',
    'find_topk_above_threshold',
    'gather_priors',
    'run_nms',
    'run_soft_nms',
    'vote_boxes',
]
