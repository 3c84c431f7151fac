"""The ONNX backend: batched NMS and box voting that PyTorch exports as standard ONNX operators.

It uses only tensor operations and one loop, so it imports no ONNX package. No shape depends on the
values of a tensor. A score of minus infinity marks a row as padding.
"""

from .bindings import where
from .suppression import run_batched_nms
from .voting import vote_batched_boxes

__all__ = ['run_batched_nms', 'vote_batched_boxes', 'where']
