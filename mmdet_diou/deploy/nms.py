"""Turns the ``nms`` dict of a config into batched NMS with outputs of a fixed shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from inspect import signature

import torch
from mmdet.utils import ConfigType
from torch import Tensor

from mmdet_diou import postprocess
from mmdet_diou.ops import rules
from mmdet_diou.ops.backends import onnx
from mmdet_diou.ops.backends.interface import DecayRule, NMSInput, SuppressionRule
from mmdet_diou.postprocess import NMSEntry
from mmdet_diou.postprocess.common_options import make_missing_field_error, normalize_max_num

from .candidates import gather_rows, mask_scores

PADDING_LABEL = -1

_RULE_BUILDERS: dict[type, Callable[..., SuppressionRule | DecayRule]] = {
    postprocess.AdaptiveNMS: rules.build_adaptive_rule,
    postprocess.DIoUNMS: rules.build_diou_rule,
    postprocess.FeatureNMS: rules.build_feature_rule,
    postprocess.GreedyNMS: rules.build_greedy_rule,
    postprocess.SoftFeatureNMS: rules.build_soft_feature_rule,
    postprocess.SoftIoUNMS: rules.build_soft_iou_rule,
}
# For each of mmcv's types, the equivalent entry and the defaults that differ from the entry's
_MMCV_EQUIVALENTS = dict(
    nms=dict(type='mmdet_diou.greedy_nms'),
    soft_nms=dict(type='mmdet_diou.soft_iou_nms', method='linear'),
)


class BatchedNMS:
    """The NMS of a test config, for export.

    Args:
        test_cfg: A config node with ``nms``, and optionally ``max_per_img``.
        default_max_num: The number of output rows if ``test_cfg`` has no ``max_per_img``.
        has_embeddings: Whether the head can compute embeddings.

    Attributes:
        max_num: ``K``, the number of output rows for each image.
        reads_embeddings: Whether the candidates must have their embeddings as ``features``.

    Raises:
        ValueError: If the type cannot be exported, needs a field that the head lacks, or has an
            invalid option.
    """

    def __init__(self, test_cfg: ConfigType, default_max_num: int, has_embeddings: bool) -> None:
        nms_cfg = test_cfg['nms']
        try:
            entry = self._entry = _build_entry(nms_cfg)
            self._rule = _build_rule(entry)
        except TypeError as error:
            raise ValueError(f'cannot export nms={dict(nms_cfg)}: {error}') from error
        if entry.required_field not in (None, 'embeddings' if has_embeddings else None):
            raise make_missing_field_error(entry, entry.function.__name__)
        self.reads_embeddings = has_embeddings and postprocess.uses_embeddings(nms_cfg)
        max_per_img = normalize_max_num(test_cfg.get('max_per_img')) or default_max_num
        self.max_num = min(max_per_img, entry.max_num or max_per_img)

    def __call__(self, candidates: NMSInput) -> tuple[Tensor, Tensor]:
        """Select the detections of a batch.

        Args:
            candidates: Tensors with the leading dimensions ``(B, N)``, including ``labels``.

        Returns:
            ``dets`` of shape ``(B, K, 5)``, each a box and its score, by descending score; and
            ``labels`` of shape ``(B, K)``. Unused rows are 0, with the label ``PADDING_LABEL``.
        """
        entry = self._entry
        boxes, scores, labels, embeddings = candidates
        assert labels is not None
        if entry.score_threshold > 0:
            scores = mask_scores(scores, scores > entry.score_threshold)
        nms_input = NMSInput(boxes, scores, None if entry.class_agnostic else labels, embeddings)
        keep, kept_scores = onnx.run_batched_nms(self._rule, nms_input, self.max_num)
        if entry.vote_iou_threshold is None:
            kept_boxes = gather_rows(boxes, keep)
        else:
            kept_boxes = onnx.vote_batched_boxes(nms_input, keep, entry.vote_iou_threshold)
        is_kept = kept_scores > -math.inf
        dets = torch.cat([kept_boxes, kept_scores.unsqueeze(2)], dim=2)
        return (
            onnx.where(is_kept.unsqueeze(2), dets, 0.0),
            onnx.where(is_kept, labels.gather(1, keep), PADDING_LABEL),
        )


def _build_entry(nms_cfg: ConfigType) -> NMSEntry:
    nms_type = nms_cfg.get('type', 'nms')
    if postprocess.get_nms_class(nms_cfg) is None:
        postprocess.check_mmcv_nms_type(nms_cfg)
        equivalent = _MMCV_EQUIVALENTS.get(nms_type, {})
        options = {key: value for key, value in nms_cfg.items() if (key, value) != ('offset', 0)}
        nms_cfg = {**equivalent, **options, 'type': equivalent.get('type')}
    if postprocess.get_nms_class(nms_cfg) not in _RULE_BUILDERS:
        raise ValueError(
            f'nms type {nms_type!r} cannot be exported: only the built-in suppression rules have '
            'an ONNX form'
        )
    entry = postprocess.build_nms(nms_cfg)
    assert isinstance(entry, NMSEntry)
    return entry


def _build_rule(entry: NMSEntry) -> SuppressionRule | DecayRule:
    """Build the rule from the entry's options and the defaults of its function."""
    build_rule = _RULE_BUILDERS[type(entry)]
    parameters = signature(entry.function).parameters
    defaults = {name: parameters[name].default for name in signature(build_rule).parameters}
    return build_rule(**{**defaults, **entry.options})
