"""Selects the candidates of a batch, as MMDetection's dense heads do before NMS.

On the CPU, only the priors that pass the score threshold become rows. On another device, counting
them would synchronize with the host, so the number of rows is fixed and some are marked invalid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.utils import filter_scores_and_topk
from mmdet.utils import ConfigType
from torch import Tensor

from mmdet_diou.ops.transfer import get_constant

from .priors import (
    compute_level_starts,
    concatenate_levels,
    flatten_batch,
    get_map_backend,
    index_priors,
)

# The prefilter uses this fraction of `score_thr`, so that rounding never drops a candidate.
_THRESHOLD_SAFETY_FACTOR = 0.99


class Selection(NamedTuple):
    """The candidates of a batch, image by image, each image's in MMDetection's order.

    Attributes:
        scores: ``(N,)``.
        labels: ``(N,)``.
        image_inds: ``(N,)``, ascending.
        prior_inds: ``(N,)``, indices into the concatenated priors of all levels.
        is_valid: ``(N,)``, false for a row that is no candidate. Its indices are still in range.
    """

    scores: Tensor
    labels: Tensor
    image_inds: Tensor
    prior_inds: Tensor
    is_valid: Tensor


def can_rank_by_logit(head: BaseDenseHead, cfg: ConfigType) -> bool:
    """Check whether candidates can be selected from the logits, before computing any score.

    Args:
        head: A dense head.
        cfg: Its test config.

    Returns:
        Whether each score is the sigmoid of one logit, and ``nms_pre`` limits each level.
    """
    return (
        getattr(head, 'use_sigmoid_cls', False)
        and not getattr(getattr(head, 'loss_cls', None), 'custom_cls_channels', False)
        and cfg.get('nms_pre', -1) > 0
    )


def select_top_scores(
    head: BaseDenseHead, cls_scores: Sequence[Tensor], cfg: ConfigType, score_thr: float
) -> Selection:
    """Select up to ``nms_pre`` scores above ``score_thr`` in each level of each image.

    Args:
        head: The head that computed the maps.
        cls_scores: One map of logits of shape ``(B, A * C, H, W)`` per level.
        cfg: The test config, with ``nms_pre``.
        score_thr: The score that a candidate must exceed.

    Returns:
        The candidates, within an image level by level, and within a level by descending score.
    """
    nms_pre = int(cfg.get('nms_pre', -1))
    if not can_rank_by_logit(head, cfg):
        return _select_by_score(head, cls_scores, score_thr, nms_pre)
    num_classes = head.cls_out_channels
    if (backend := get_map_backend(cls_scores)) is not None:
        logits, *inds = _find_top_logits_with_kernel(
            backend.find_topk_above_threshold, cls_scores, num_classes, score_thr, nms_pre
        )
    else:
        logits, *inds = _find_top_logits_by_prior(cls_scores, num_classes, nms_pre)
    scores = compute_sigmoid(logits)
    is_valid = scores > score_thr if score_thr >= 0 else logits > -math.inf
    return Selection._make((scores, *inds, is_valid))


def select_best_classes(
    cls_scores: Sequence[Tensor], objectnesses: Sequence[Tensor], score_thr: float
) -> Selection:
    """Select as YOLOX does: each prior's best class, if it scores at least ``score_thr``.

    Args:
        cls_scores: One map of class logits of shape ``(B, C, H, W)`` per level.
        objectnesses: One map of objectness logits of shape ``(B, 1, H, W)`` per level.
        score_thr: The minimum product of the class score and the objectness.

    Returns:
        The candidates, within an image in the order of the priors.
    """
    if (backend := get_map_backend(cls_scores)) is not None:
        max_logits, labels = backend.find_best_classes(cls_scores)
    else:
        logits = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in cls_scores], dim=1)
        max_logits, labels = logits.max(dim=2)
    objectness = concatenate_levels(objectnesses, 1).flatten()
    scores = compute_sigmoid(max_logits.flatten()) * compute_sigmoid(objectness)
    fields = [scores, labels.flatten(), scores >= score_thr]
    if scores.is_cpu:
        (rows,) = fields[2].nonzero(as_tuple=True)
        fields = [field.index_select(0, rows) for field in fields]
    else:
        rows = torch.arange(len(scores), device=scores.device)
    scores, labels, is_valid = fields
    prior_count = max_logits.shape[1]
    return Selection(scores, labels, rows // prior_count, rows % prior_count, is_valid)


def compute_sigmoid(logits: Tensor) -> Tensor:
    """Compute the sigmoid of ``(N,)`` logits, such that equal logits give equal scores."""
    if not logits.is_cpu:
        return logits.sigmoid()
    # Padded, because the CPU rounds differently in the last, partial SIMD vector of a tensor.
    count = logits.shape[0]
    return torch.constant_pad_nd(logits, (0, -count % 64)).sigmoid()[:count]


def _select_by_score(
    head: BaseDenseHead, cls_scores: Sequence[Tensor], score_thr: float, nms_pre: int
) -> Selection:
    """Select as MMDetection does, converting every logit to a score."""
    level_starts = compute_level_starts(cls_scores, head.cls_out_channels)
    image_selections = []
    for levels in zip(*cls_scores):
        level_selections = []
        for level, start in zip(levels, level_starts):
            logits = level.permute(1, 2, 0).reshape(-1, head.cls_out_channels)
            if getattr(head.loss_cls, 'custom_cls_channels', False):
                scores = head.loss_cls.get_activation(logits)
            else:
                scores = logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(-1)[:, :-1]
            scores, labels, prior_inds, _ = filter_scores_and_topk(scores, score_thr, nms_pre)
            level_selections.append((scores, labels, prior_inds + start))
        image_selections.append(map(torch.cat, zip(*level_selections)))
    batch_scores, batch_labels, batch_prior_inds = zip(*image_selections)
    scores = torch.cat(batch_scores)
    is_valid = torch.ones_like(scores, dtype=torch.bool)
    return Selection(scores, torch.cat(batch_labels), *flatten_batch(batch_prior_inds), is_valid)


def _find_top_logits_with_kernel(
    find_topk: Callable,
    cls_scores: Sequence[Tensor],
    num_classes: int,
    score_thr: float,
    nms_pre: int,
) -> list[Tensor]:
    """Find the first four fields of a ``Selection``, reading each logit once, without a copy."""
    min_score = _THRESHOLD_SAFETY_FACTOR * min(score_thr, 1)
    min_logit = math.log(min_score / (1 - min_score)) if min_score > 0 else -math.inf
    batch_size, channel_count = cls_scores[0].shape[:2]
    is_channels_last = not cls_scores[0].is_contiguous()
    axes = (0, 2, 3, 1) if is_channels_last else (0, 1, 2, 3)
    levels = [level.numpy().transpose(axes).reshape(batch_size, -1) for level in cls_scores]
    logits, logit_inds, sources = [], [], []
    for image_index in range(batch_size):
        first_position = 0
        for level in levels:
            values = level[image_index]
            position_count = len(values) // channel_count
            logit_inds.append(find_topk(values, min_logit, nms_pre))
            logits.append(values[logit_inds[-1]])
            sources.append((image_index, first_position, position_count))
            first_position += position_count
    image_inds, first_positions, position_counts = np.array(sources).T.repeat(
        list(map(len, logits)), axis=1
    )
    if is_channels_last:
        positions, channels = np.divmod(np.concatenate(logit_inds), channel_count)
    else:
        channels, positions = np.divmod(np.concatenate(logit_inds), position_counts)
    base_prior_inds, labels = np.divmod(channels, num_classes)
    prior_inds = (first_positions + positions) * (channel_count // num_classes) + base_prior_inds
    return list(map(torch.from_numpy, (np.concatenate(logits), labels, image_inds, prior_inds)))


def _find_top_logits_by_prior(
    cls_scores: Sequence[Tensor], num_classes: int, nms_pre: int
) -> list[Tensor]:
    """Find the first four fields of a ``Selection`` with a fixed number of tensor operations.

    The ``k`` highest logits belong to the ``k`` priors with the highest maximum over the classes,
    so only those priors are searched. A level with too few is padded with logits of minus infinity.
    """
    # A NaN would rank first, although it passes no threshold.
    logits = concatenate_levels(cls_scores, num_classes).nan_to_num_(-math.inf, math.inf, -math.inf)
    batch_size, device = len(logits), logits.device
    *level_starts, prior_count = compute_level_starts(cls_scores, num_classes)
    level_sizes = np.diff([*level_starts, prior_count]).tolist()
    max_logits = logits.amax(dim=2).transpose(1, 2).flatten(1)
    padded_logits = logits.new_full((batch_size, len(level_sizes), max(level_sizes)), -math.inf)
    for padded_level, level in zip(padded_logits.unbind(1), max_logits.split(level_sizes, dim=1)):
        padded_level[:, : level.shape[1]] = level

    top_max_logits, prior_inds = padded_logits.topk(min(nms_pre, max(level_sizes)))
    prior_inds += get_constant(tuple(level_starts), torch.int64, device)[:, None]
    prior_inds.clamp_(max=prior_count - 1)
    image_inds = get_constant(tuple(range(batch_size)), torch.int64, device)[:, None, None]
    logits = index_priors(logits, image_inds, prior_inds)
    logits = logits.minimum(top_max_logits[..., None]).flatten(2)  # only changes the padding
    logits, logit_inds = logits.topk(min(nms_pre, logits.shape[2]))
    prior_inds = prior_inds.gather(2, logit_inds // num_classes)
    fields = logits, logit_inds % num_classes, image_inds.expand_as(prior_inds), prior_inds
    return [field.flatten() for field in fields]
