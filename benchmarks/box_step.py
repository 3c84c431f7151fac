"""RetinaNet's box loss from the output maps to their gradient: decoding, loss and backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from mmdet.models import RetinaHead
from torch import Tensor, nn

from .harness import BenchmarkCase, BenchmarkOptions
from .models import (
    CIOU_OVERRIDES,
    IMG_META,
    PAD_SHAPE,
    RETINANET,
    RETINANET_STRIDES,
    build_head,
    make_data_sample,
)


class _SkippedLoss(nn.Module):
    """Replaces the classification loss, which is the same in both heads."""

    def forward(self, *args: object, **kwargs: object) -> None:
        """Compute nothing."""


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``box-step`` suite.

    Args:
        options: Provides the device.

    Yields:
        ``loss_by_feat_single`` of all levels with ``CIoULoss``, against MMDetection's ``CIoULoss``.
    """
    device = options.device
    head = build_head(RETINANET, 'bbox_head', CIOU_OVERRIDES, device)
    baseline_overrides = {**CIOU_OVERRIDES, 'bbox_head.loss_bbox.type': 'mmdet.CIoULoss'}
    baseline = build_head(RETINANET, 'bbox_head', baseline_overrides, device)
    head.loss_cls = baseline.loss_cls = _SkippedLoss()
    sizes = [[math.ceil(side / stride) for side in PAD_SHAPE] for stride in RETINANET_STRIDES]
    for batch_size in (2,) if device.type == 'cpu' else (2, 8):
        img_metas = [IMG_META] * batch_size
        anchors, valid_flags = head.get_anchors(sizes, img_metas, device)
        gt_instances = [make_data_sample(device).gt_instances for _ in img_metas]
        *_, targets, weights, count = head.get_targets(
            anchors, valid_flags, gt_instances, img_metas
        )
        deltas = [0.1 * torch.randn(batch_size, 36, *size, device=device) for size in sizes]
        inputs = (
            [level.requires_grad_() for level in deltas],
            [torch.stack(level) for level in zip(*anchors)],
            targets,
            weights,
        )
        yield BenchmarkCase(
            f'RetinaNet box loss with decoding, batch {batch_size}',
            partial(_compute_loss, head, inputs, count),
            {'MMDetection': partial(_compute_loss, baseline, inputs, count)},
            # MMDetection sets α to 0 below IoU 0.5, which removes a small term from a few pairs.
            partial(torch.testing.assert_close, rtol=0.02, atol=0),
        )


def _compute_loss(head: RetinaHead, inputs: tuple[list[Tensor], ...], avg_factor: int) -> Tensor:
    no_logits = inputs[0][0].new_empty(0, head.cls_out_channels, 1, 1)
    losses = [
        head.loss_by_feat_single(
            no_logits, deltas, anchors, no_logits, no_logits, targets, weights, avg_factor
        )[1]
        for deltas, anchors, targets, weights in zip(*inputs)
    ]
    loss = torch.stack(losses).sum()
    torch.autograd.grad(loss, inputs[0])
    return loss
