"""Decodes the boxes of a whole batch, with the results of MMDetection's coders."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from mmdet.models.task_modules import BaseBBoxCoder, DeltaXYWHBBoxCoder, DistancePointBBoxCoder
from mmdet.structures.bbox import BaseBoxes, cat_boxes, get_box_tensor
from torch import Tensor

from mmdet_diou.ops.transfer import get_constant

from .stock_methods import uses_stock_method

_MAX_LOG_SCALE = -math.log(16 / 1000)  # the default `wh_ratio_clip` of `DeltaXYWHBBoxCoder`


def decode_boxes(
    coder: BaseBBoxCoder,
    priors: Tensor | BaseBoxes,
    deltas: Tensor,
    image_inds: Tensor,
    batch_img_metas: Sequence[dict],
) -> Tensor | BaseBoxes:
    """Compute ``coder.decode`` of each row, with the ``img_shape`` of its image as ``max_shape``.

    Args:
        coder: The head's ``bbox_coder``.
        priors: ``N`` anchors or points.
        deltas: The encoded boxes, shape ``(N, coder.encode_size)``.
        image_inds: The ascending image index of each row, shape ``(N,)``.
        batch_img_metas: The meta information of each image.

    Returns:
        ``N`` boxes.
    """
    shapes = [meta['img_shape'] for meta in batch_img_metas]
    has_plain_shapes = all(isinstance(shape, (tuple, list)) for shape in shapes)
    if has_plain_shapes and _is_plain_coder(coder, DeltaXYWHBBoxCoder) and not coder.add_ctr_clamp:
        boxes = _decode_deltas(coder, get_box_tensor(priors), deltas)
    elif has_plain_shapes and _is_plain_coder(coder, DistancePointBBoxCoder):
        boxes = coder.decode(priors, deltas)
    else:  # only the coder knows what it does with `max_shape`
        masks = [image_inds == index for index in range(len(shapes))]
        return cat_boxes(
            [
                coder.decode(priors[mask], deltas[mask], max_shape=shape)
                for mask, shape in zip(masks, shapes)
            ]
        )
    if not coder.clip_border:
        return boxes
    bounds = expand_to_boxes([(shape[1], shape[0]) for shape in shapes], image_inds, boxes.dtype)
    return boxes.clamp_(get_constant((0,), boxes.dtype, boxes.device), bounds)


def expand_to_boxes(
    xy_pairs: Sequence[Sequence[float]], image_inds: Tensor, dtype: torch.dtype
) -> Tensor:
    """Turn one ``(x, y)`` per image into ``(x, y, x, y)`` rows that broadcast to ``(N, 4)``."""
    rows = tuple((float(x), float(y)) * 2 for x, y in xy_pairs)
    values = get_constant(rows, dtype, image_inds.device)
    return values if len(rows) == 1 else values.index_select(0, image_inds)


def _is_plain_coder(coder: BaseBBoxCoder, coder_class: type) -> bool:
    return uses_stock_method(coder, coder_class, 'decode') and not coder.use_box_type


def _decode_deltas(coder: DeltaXYWHBBoxCoder, anchors: Tensor, deltas: Tensor) -> Tensor:
    """Decode without clipping. The coder itself synchronizes twice, to upload its constants."""
    if any(std != 1 for std in coder.stds):
        deltas = deltas * get_constant(tuple(coder.stds), deltas.dtype, deltas.device)
    if any(coder.means):
        deltas = deltas + get_constant(tuple(coder.means), deltas.dtype, deltas.device)
    offsets, log_scales = deltas.chunk(2, dim=1)
    top_left, bottom_right = anchors.chunk(2, dim=1)
    sizes = bottom_right - top_left
    # A product with 0.5 is exact, so `alpha` rounds as a separate multiplication would.
    centers = (sizes * offsets).add(top_left + bottom_right, alpha=0.5)
    sizes = sizes * log_scales.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
    return torch.cat([centers.sub(sizes, alpha=0.5), centers.add(sizes, alpha=0.5)], dim=1)
