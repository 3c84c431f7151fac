"""``AnchorHead``'s losses, with and without decoding the anchors of weight 0."""

from unittest.mock import Mock

import pytest
import torch
from mmdet.models import AnchorHead
from torch.testing import assert_close

from tests.utils import models

CIOU = {'loss_bbox.type': 'mmdet_diou.CIoULoss', 'reg_decoded_bbox': True}


def build_head(config, name, overrides):
    overrides = {f'{name}.{key}': value for key, value in overrides.items()}
    return models.build_detector(config, overrides).get_submodule(name)


def compute_losses(head, outputs, gt_boxes):
    """Return the losses, their gradients, and the number of decoded anchors."""
    torch.manual_seed(0)  # the RPN samples its anchors
    samples = [models.make_data_sample(boxes) for boxes in gt_boxes]
    for sample in samples:
        sample.gt_instances.labels.zero_()
    decode = head.bbox_coder.decode = Mock(wraps=head.bbox_coder.decode)
    losses = head.loss_by_feat(
        *outputs, [item.gt_instances for item in samples], [item.metainfo for item in samples]
    )
    total = sum(sum(terms) for terms in losses.values())
    gradients = torch.autograd.grad(total, [*outputs[0], *outputs[1]])
    return losses, gradients, sum(len(call.args[0]) for call in decode.call_args_list)


def make_outputs(head):
    height, width = models.make_data_sample().pad_shape[:2]
    sizes = [(-(-height // y), -(-width // x)) for x, y in head.prior_generator.strides]
    outputs = head([torch.randn(2, head.in_channels, *size) for size in sizes])
    return [[torch.randn_like(level).requires_grad_() for level in maps] for maps in outputs]


@pytest.mark.parametrize('gt_boxes', [[models.GT_BOXES, []], [[], []]])
@pytest.mark.parametrize(
    ('config', 'name'), [(models.RETINANET, 'bbox_head'), (models.FASTER_RCNN, 'rpn_head')]
)
def test_losses_and_gradients_equal_those_of_all_anchors(monkeypatch, config, name, gt_boxes):
    head = build_head(config, name, CIOU)
    outputs = make_outputs(head)
    *actual, decoded_count = compute_losses(head, outputs, gt_boxes)
    mmdet_method = AnchorHead.loss_by_feat_single
    while hasattr(mmdet_method, '__wrapped__'):
        mmdet_method = mmdet_method.__wrapped__
    monkeypatch.setattr(AnchorHead, 'loss_by_feat_single', mmdet_method)
    *expected, anchor_count = compute_losses(head, outputs, gt_boxes)
    assert_close(actual, expected)
    assert (decoded_count > 0) == any(gt_boxes)
    assert decoded_count < anchor_count / 20


def test_other_losses_receive_every_anchor():
    head = build_head(models.RETINANET, 'bbox_head', CIOU | {'loss_bbox.type': 'mmdet.GIoULoss'})
    outputs = make_outputs(head)
    *_, decoded_count = compute_losses(head, outputs, [models.GT_BOXES, []])
    assert decoded_count == sum(level.numel() for level in outputs[1]) // 4
