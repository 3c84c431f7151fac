"""The prediction of a dense head, as batched tensor operations that export to ONNX."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mmdet.models import dense_heads
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor
from torch.nn.functional import normalize

from mmdet_diou.models.dense_heads.dense_embedding_branch import DenseEmbeddingBranch
from mmdet_diou.ops.backends.interface import NMSInput
from mmdet_diou.postprocess import HeadOutputs

from .candidates import (
    ImageShape,
    decode_boxes,
    flatten_level,
    gather_rows,
    mask_scores,
    select_class_scores,
)
from .nms import BatchedNMS
from .support import check_inherits_prediction

# A subclass precedes its base class.
_SUPPORTED_HEADS = (
    dense_heads.RTMDetHead,
    dense_heads.ATSSHead,
    dense_heads.FCOSHead,
    dense_heads.GFLHead,
    dense_heads.RetinaHead,
    dense_heads.RetinaSepBNHead,
    dense_heads.RPNHead,
    dense_heads.YOLOXHead,
)
_PREDICTION_METHODS = (
    'predict',
    'predict_by_feat',
    '_predict_by_feat_single',
    '_bbox_post_process',
    '_decode_candidates',
)


class DenseHeadPredictor:
    """Computes the detections of a dense head from the features of a batch.

    Args:
        head: A dense head in evaluation mode.
        default_max_num: The number of output rows if its ``test_cfg`` has no ``max_per_img``.

    Attributes:
        nms: The NMS of the head's ``test_cfg``.

    Raises:
        ValueError: If the head or its NMS cannot be exported, or its embeddings are untrained.
    """

    def __init__(self, head: BaseDenseHead, default_max_num: int) -> None:
        check_inherits_prediction(head, _SUPPORTED_HEADS, _PREDICTION_METHODS)
        if not head.use_sigmoid_cls or getattr(head.loss_cls, 'custom_cls_channels', False):
            raise ValueError(
                f'cannot export the NMS of {type(head).__name__} unless its scores are sigmoids '
                '(loss_cls.use_sigmoid=True)'
            )
        self._head = head
        self._has_embeddings = isinstance(head, DenseEmbeddingBranch)
        self.nms = BatchedNMS(head.test_cfg, default_max_num, self._has_embeddings)
        if self._has_embeddings:
            head._check_embedding_weights(head.test_cfg['nms'])

    def __call__(
        self, features: Sequence[Tensor], image_shape: ImageShape
    ) -> tuple[Tensor, Tensor]:
        """Return the ``dets`` and ``labels`` of ``BatchedNMS``, for one feature map per level."""
        return self.nms(self.compute_candidates(features, image_shape))

    def compute_candidates(self, features: Sequence[Tensor], image_shape: ImageShape) -> NMSInput:
        """Run the head, and select the input of its NMS.

        Args:
            features: One map of shape ``(B, C, H, W)`` per level.
            image_shape: The height and width of the input.

        Returns:
            Tensors with the leading dimensions ``(B, N)``.
        """
        head = self._head
        outputs = head(features, deferred=True)[:-1] if self._has_embeddings else head(features)
        level_embeddings = None
        if self.nms.reads_embeddings:
            tower = head.embedding
            level_embeddings = [flatten_level(level, tower.dim) for level in tower(features)]
        if isinstance(head, dense_heads.YOLOXHead):
            candidates = _select_yolox_candidates(head, outputs, level_embeddings)
        else:
            candidates = _select_topk_candidates(head, outputs, level_embeddings, image_shape)
        if candidates.features is None:
            return candidates
        return candidates._replace(features=normalize(candidates.features, dim=2))


def _select_topk_candidates(
    head: BaseDenseHead,
    outputs: HeadOutputs,
    level_embeddings: Sequence[Tensor] | None,
    image_shape: ImageShape,
) -> NMSInput:
    """Select up to ``nms_pre`` candidates in each level, as ``BaseDenseHead`` does."""
    cfg = head.test_cfg
    cls_scores, bbox_preds = outputs[:2]
    is_rpn = isinstance(head, dense_heads.RPNHead)
    level_candidates = []
    for level, priors in enumerate(_make_priors(head, cls_scores)):
        logits, prior_inds, labels = select_class_scores(
            flatten_level(cls_scores[level], head.cls_out_channels), cfg.get('nms_pre', -1)
        )
        scores = logits.sigmoid()
        if is_rpn:  # it has no score threshold, and suppresses within each level
            labels = labels + level
        else:
            is_valid = scores > cfg.get('score_thr', 0)
            if len(outputs) > 2:
                factors = gather_rows(flatten_level(outputs[2][level], 1), prior_inds)
                scores = scores * factors.flatten(1).sigmoid()
            scores = mask_scores(scores, is_valid)
        priors = get_box_tensor(priors)[prior_inds]
        if isinstance(head, dense_heads.GFLHead):
            bins = gather_rows(flatten_level(bbox_preds[level], 4 * (head.reg_max + 1)), prior_inds)
            stride, _ = head.prior_generator.strides[level]
            deltas = head.integral(bins).reshape(priors.shape) * stride
            priors = head.anchor_center(priors)
        else:
            deltas = gather_rows(flatten_level(bbox_preds[level], 4), prior_inds)
        fields = [priors, deltas, scores, labels]
        if level_embeddings is not None:
            fields.append(gather_rows(level_embeddings[level], prior_inds))
        level_candidates.append(fields)
    priors, deltas, scores, labels, *embeddings = (
        torch.cat(field, dim=1) for field in zip(*level_candidates)
    )
    boxes = decode_boxes(head.bbox_coder, priors, deltas, image_shape)
    if (min_size := cfg.get('min_bbox_size', -1)) >= 0:
        x1, y1, x2, y2 = boxes.unbind(2)
        scores = mask_scores(scores, (x2 - x1 > min_size) & (y2 - y1 > min_size))
    return NMSInput(boxes, scores, labels, embeddings[0] if embeddings else None)


def _select_yolox_candidates(
    head: dense_heads.YOLOXHead, outputs: HeadOutputs, level_embeddings: Sequence[Tensor] | None
) -> NMSInput:
    """Make one candidate for each prior, with its best class."""
    logits, deltas, objectness = (
        torch.cat([flatten_level(level, dim) for level in levels], dim=1)
        for levels, dim in zip(outputs, (head.cls_out_channels, 4, 1))
    )
    priors = torch.cat(_make_priors(head, outputs[0], with_stride=True))
    max_logits, labels = logits.max(dim=2)
    scores = max_logits.sigmoid() * objectness.flatten(1).sigmoid()
    return NMSInput(
        head._bbox_decode(priors, deltas),
        mask_scores(scores, scores >= head.test_cfg['score_thr']),
        labels,
        None if level_embeddings is None else torch.cat(list(level_embeddings), dim=1),
    )


def _make_priors(head: BaseDenseHead, maps: Sequence[Tensor], **options: bool) -> list[Tensor]:
    sizes = [level.shape[2:] for level in maps]
    return head.prior_generator.grid_priors(
        sizes, dtype=maps[0].dtype, device=maps[0].device, **options
    )
