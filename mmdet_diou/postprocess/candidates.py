"""Turns a dense head's output maps into the input of NMS, decoding only the selected priors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mmdet.models import GFLHead, RPNHead, YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures.bbox import BaseBoxes
from mmdet.utils import ConfigType, InstanceList
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.ops.transfer import get_constant

from .decoding import decode_boxes
from .priors import find_levels, gather_priors, select_priors
from .selection import Selection, compute_sigmoid, select_best_classes, select_top_scores

# For each output of an MMDetection head, such as the class scores, one map per level
HeadOutputs = Sequence[Sequence[Tensor]]


class CandidateBatch(NamedTuple):
    """The input of ``_bbox_post_process`` for all images of a batch, concatenated.

    Attributes:
        fields: The fields of that input by name, each with ``N`` rows.
        selection: The image and the prior of each row, and whether it is a candidate.
        batch_size: The number of images.
    """

    fields: dict[str, Tensor | BaseBoxes]
    selection: Selection
    batch_size: int

    def drop_invalid_rows(self) -> CandidateBatch:
        """Return the batch with only its candidates. This synchronizes with the device."""
        (rows,) = self.selection.is_valid.nonzero(as_tuple=True)
        if len(rows) == len(self.selection.is_valid):
            return self
        fields = {name: values[rows] for name, values in self.fields.items()}
        selection = Selection._make(values[rows] for values in self.selection)
        return CandidateBatch(fields, selection, self.batch_size)

    def count_rows_by_image(self) -> list[int]:
        """Count the rows of each image. This synchronizes with the device."""
        return self.selection.image_inds.bincount(minlength=self.batch_size).tolist()

    def split_by_image(self) -> tuple[InstanceList, list[Tensor]]:
        """Return the candidates of each image, and the indices of their priors."""
        batch = self.drop_invalid_rows()
        counts = batch.count_rows_by_image()
        return split_fields(batch.fields, counts), list(batch.selection.prior_inds.split(counts))


def split_fields(fields: dict[str, Tensor | BaseBoxes], counts: list[int]) -> InstanceList:
    """Split concatenated fields into one ``InstanceData`` per image, with ``counts`` rows each."""
    if len(counts) == 1:
        return [InstanceData(**fields)]
    image_fields = zip(*(values.split(counts) for values in fields.values()))
    return [InstanceData(**dict(zip(fields, values))) for values in image_fields]


def decode_candidates(
    head: BaseDenseHead, outputs: HeadOutputs, batch_img_metas: Sequence[dict], cfg: ConfigType
) -> CandidateBatch:
    """Select the candidates of a batch, and decode their boxes.

    Args:
        head: A head that predicts as ``BaseDenseHead``, ``GFLHead``, ``RPNHead`` or ``YOLOXHead``.
        outputs: Its class logits, its encoded boxes, and any score factors or objectnesses.
        batch_img_metas: The meta information of each image.
        cfg: The test config, with ``score_thr`` and ``nms_pre``.

    Returns:
        The candidates.
    """
    batch_size = len(batch_img_metas)
    detach = not isinstance(head, YOLOXHead)  # its detections are differentiable
    outputs = [[_prepare_map(level, batch_size, detach) for level in maps] for maps in outputs]
    cls_scores, bbox_preds = outputs[:2]
    if isinstance(head, YOLOXHead):
        selection = select_best_classes(cls_scores, outputs[2], cfg['score_thr'])
    else:
        score_thr = -1 if isinstance(head, RPNHead) else cfg.get('score_thr', 0)
        selection = select_top_scores(head, cls_scores, cfg, score_thr)
    scores, labels, image_inds, prior_inds, _ = selection
    fields = dict(
        bboxes=_decode_selection(head, outputs, selection, batch_img_metas), scores=scores
    )
    if isinstance(head, RPNHead):
        fields['level_ids'] = find_levels(bbox_preds, head.bbox_coder.encode_size, prior_inds)
    else:
        fields['labels'] = labels
    if len(outputs) > 2 and not isinstance(head, (GFLHead, RPNHead, YOLOXHead)):
        factor_logits = gather_priors(outputs[2], 1, image_inds, prior_inds).flatten()
        fields['score_factors'] = compute_sigmoid(factor_logits)
    return CandidateBatch(fields, selection, batch_size)


def _prepare_map(level: Tensor, batch_size: int, detach: bool) -> Tensor:
    level = level.detach() if detach and level.requires_grad else level
    return level if level.shape[0] == batch_size else level[:batch_size]


def _decode_selection(
    head: BaseDenseHead, outputs: HeadOutputs, selection: Selection, batch_img_metas: Sequence[dict]
) -> Tensor | BaseBoxes:
    """Decode the selected rows. The head's methods get them with the rank of a whole map."""
    cls_scores, bbox_preds = outputs[:2]
    _, _, image_inds, prior_inds, _ = selection
    if isinstance(head, YOLOXHead):
        priors = select_priors(head.prior_generator, cls_scores, prior_inds, with_stride=True)
        return head._bbox_decode(
            priors, gather_priors(bbox_preds, 4, image_inds, prior_inds)[None]
        )[0]
    priors = select_priors(head.prior_generator, cls_scores, prior_inds)
    if isinstance(head, GFLHead):
        bin_count = bbox_preds[0].shape[1]
        deltas = head.integral(gather_priors(bbox_preds, bin_count, image_inds, prior_inds)[None])
        strides = get_constant(tuple(head.prior_generator.strides), deltas.dtype, deltas.device)
        deltas = deltas * strides[find_levels(bbox_preds, bin_count, prior_inds), :1]
        priors = head.anchor_center(priors)
    else:
        deltas = gather_priors(bbox_preds, head.bbox_coder.encode_size, image_inds, prior_inds)
    return decode_boxes(head.bbox_coder, priors, deltas, image_inds, batch_img_metas)
