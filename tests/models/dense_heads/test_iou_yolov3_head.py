import math

import pytest
import torch
from mmdet.models import YOLOV3Head
from mmengine.config import ConfigDict
from torch.testing import assert_close

from mmdet_diou import IoUYOLOV3Head
from tests.models.worked_example import (
    DIOU_LOSS_BY_FRAME,
    DIOU_LOSS_CFG,
    GT_BOX,
    PRED_BOX,
    make_targets,
)
from tests.utils import oracle


def build_head(head_class=IoUYOLOV3Head, **options):
    """Build a head with a stride of 32 and one 50 × 80 anchor per cell."""
    cross_entropy = dict(type='CrossEntropyLoss', use_sigmoid=True, reduction='sum')
    return head_class(
        num_classes=1,
        in_channels=[4],
        out_channels=[4],
        featmap_strides=[32],
        anchor_generator=dict(type='YOLOAnchorGenerator', base_sizes=[[(50, 80)]], strides=[32]),
        loss_cls=cross_entropy,
        loss_conf=cross_entropy,
        train_cfg=ConfigDict(assigner=dict(type='GridAssigner', pos_iou_thr=0.5, neg_iou_thr=0.5)),
        test_cfg=ConfigDict(nms_pre=10, nms=dict(type='diou_nms'), max_per_img=1),
        **options,
    )


def make_head_outputs(batch_size):
    # The center of GT_BOX is in row 1, column 0. That cell decodes to PRED_BOX, whose center
    # (20, 50) has the offset (20/32, 18/32) in it.
    maps = torch.zeros(batch_size, 6, 4, 2)
    cell_output = [
        math.log(20 / 12),
        math.log(18 / 14),
        math.log(40 / 50),
        math.log(100 / 80),
        3,
        3,
    ]
    maps[:, :, 1, 0] = torch.tensor(cell_output)
    return [maps]


@pytest.mark.parametrize(('divide_by_batch', 'divisor'), [(False, 1), (True, 3)])
@pytest.mark.parametrize('loss_frame', ['pixel', 'image'])
def test_yolov3_head_sums_loss_over_positives(loss_frame, divide_by_batch, divisor):
    expected = DIOU_LOSS_BY_FRAME[loss_frame]
    head = build_head(
        loss_bbox=DIOU_LOSS_CFG, loss_frame=loss_frame, divide_by_batch=divide_by_batch
    )
    targets = make_targets([GT_BOX], [], [GT_BOX])
    losses = head.loss_by_feat(make_head_outputs(3), *targets)
    mmdet_losses = build_head(YOLOV3Head).loss_by_feat(make_head_outputs(3), *targets)
    assert losses.pop('loss_bbox')[0].item() == pytest.approx(2 * 3 * expected / divisor)
    assert_close(
        losses, {name: [mmdet_losses[name][0] / divisor] for name in ('loss_cls', 'loss_conf')}
    )


def test_yolov3_head_regresses_to_assigned_box_from_neighboring_cell():
    # small_box makes the cell in row 2 responsible, but that cell's anchor overlaps large_box more.
    large_box = [0, 20, 40, 104]
    small_box = [14, 78, 18, 82]
    head = build_head(loss_bbox=DIOU_LOSS_CFG, loss_frame='pixel')
    head.assigner.min_pos_iou = 0.1
    losses = head.loss_by_feat([torch.zeros(1, 6, 4, 2)], *make_targets([large_box, small_box]))
    anchors = [-9, 8, 41, 88], [-9, 40, 41, 120]
    expected = 3 * sum(oracle.compute_loss('diou', anchor, large_box) for anchor in anchors)
    assert losses['loss_bbox'][0].item() == pytest.approx(expected)


def test_yolov3_head_loads_mmdet_checkpoint_and_predicts():
    head = build_head()
    head.load_state_dict(build_head(YOLOV3Head).state_dict())
    (pred_instances,) = head.predict_by_feat(make_head_outputs(1), make_targets([])[1])
    assert pred_instances.bboxes[0].tolist() == pytest.approx(PRED_BOX, abs=1e-4)


@pytest.mark.parametrize(
    ('clip_to_image', 'expected'), [(False, [0, 0, 80, 200]), (True, [0, 0, 70, 150])]
)
def test_yolov3_head_clips_to_original_image_on_request(clip_to_image, expected):
    meta = dict(img_shape=(128, 64), ori_shape=(150, 70), scale_factor=(0.5, 0.5))
    (pred_instances,) = build_head(clip_to_image=clip_to_image).predict_by_feat(
        make_head_outputs(1), [meta], rescale=True
    )
    assert pred_instances.bboxes[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_yolov3_head_has_finite_gradients_without_objects():
    head = build_head()
    features = [torch.randn(2, 4, 4, 2)]
    losses = head.loss_by_feat(*head(features), *make_targets([], []))
    sum(loss.sum() for levels in losses.values() for loss in levels).backward()
    assert sum(losses['loss_bbox']) == 0
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


@pytest.mark.parametrize('options', [dict(loss_frame='pixels')])
def test_yolov3_head_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build_head(**options)
