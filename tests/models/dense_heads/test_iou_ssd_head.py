import math

import pytest
import torch
from mmdet.models import SSDHead
from mmengine.config import ConfigDict
from torch.testing import assert_close

from mmdet_diou import IoUSSDHead
from tests.models.worked_example import (
    DIOU_LOSS_BY_FRAME,
    DIOU_LOSS_CFG,
    GT_BOX,
    PRED_BOX,
    make_targets,
)


def build_head(head_class=IoUSSDHead, **options):
    """Build a head with one cell. Its first anchor is [-18, 14, 82, 114]; the second is larger."""
    anchor_generator = dict(
        type='SSDAnchorGenerator',
        strides=[(64, 128)],
        ratios=[[]],
        min_sizes=[100],
        max_sizes=[900],
        scale_major=False,
    )
    assigner = dict(type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.5)
    return head_class(
        num_classes=1,
        in_channels=[4],
        anchor_generator=anchor_generator,
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=[0.1, 0.1, 0.2, 0.2]),
        train_cfg=ConfigDict(
            assigner=assigner, allowed_border=-1, pos_weight=-1, neg_pos_ratio=3, smoothl1_beta=1.0
        ),
        test_cfg=ConfigDict(nms_pre=10, nms=dict(type='diou_nms'), max_per_img=1),
        **options,
    )


def make_head_outputs(batch_size):
    # These decode to PRED_BOX: the center moves from (32, 64) to (20, 50), the width scales by 0.4.
    deltas = torch.tensor([-1.2, -1.4, math.log(0.4) / 0.2, 0, 9, 9, 9, 9]).view(1, 8, 1, 1)
    logits = torch.tensor([2.0, 0, 0, 1]).view(1, 4, 1, 1)
    return [logits.repeat(batch_size, 1, 1, 1)], [deltas.repeat(batch_size, 1, 1, 1)]


@pytest.mark.parametrize('loss_frame', ['pixel', 'image'])
def test_ssd_head_divides_loss_by_positive_count(loss_frame):
    expected = DIOU_LOSS_BY_FRAME[loss_frame]
    head = build_head(loss_bbox=DIOU_LOSS_CFG, loss_frame=loss_frame)
    targets = make_targets([GT_BOX], [GT_BOX])
    losses = head.loss_by_feat(*make_head_outputs(2), *targets)
    assert [loss.item() for loss in losses['loss_bbox']] == pytest.approx([3 * expected / 2] * 2)
    mmdet_losses = build_head(SSDHead).loss_by_feat(*make_head_outputs(2), *targets)
    assert_close(losses['loss_cls'], mmdet_losses['loss_cls'])


def test_ssd_head_loads_mmdet_checkpoint_and_predicts():
    head = build_head()
    head.load_state_dict(build_head(SSDHead).state_dict())
    _, img_metas = make_targets([])
    (pred_instances,) = head.predict_by_feat(*make_head_outputs(1), batch_img_metas=img_metas)
    assert pred_instances.bboxes[0].tolist() == pytest.approx(PRED_BOX, abs=1e-4)


def test_ssd_head_has_finite_gradients_without_objects():
    head = build_head()
    features = [torch.randn(2, 4, 1, 1)]
    losses = head.loss_by_feat(*head(features), *make_targets([], []))
    sum(loss.sum() for levels in losses.values() for loss in levels).backward()
    assert sum(losses['loss_bbox']) == 0
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


@pytest.mark.parametrize('options', [dict(loss_frame='proposal'), dict(reg_decoded_bbox=False)])
def test_ssd_head_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build_head(**options)
