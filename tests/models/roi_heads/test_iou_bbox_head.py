import pytest
import torch

from mmdet_diou import IoUShared2FCBBoxHead
from tests.models.worked_example import DIOU_LOSS_BY_FRAME, DIOU_LOSS_CFG, GT_BOX


@pytest.mark.parametrize('loss_frame', ['pixel', 'proposal'])
def test_bbox_head_divides_loss_by_sampled_roi_count(loss_frame):
    head = IoUShared2FCBBoxHead(
        num_classes=2,
        in_channels=1,
        fc_out_channels=4,
        loss_bbox=DIOU_LOSS_CFG,
        loss_frame=loss_frame,
    )
    # Two positive RoIs that both decode to PRED_BOX, and two negative ones, of which one is empty
    rois = torch.tensor(
        [[0, 0, 0, 40, 100], [0, 8, 20, 48, 120], [0, 5, 5, 9, 9], [0, 7, 7, 7, 7.0]]
    )
    deltas = torch.randn(4, 8)
    deltas[:2, 4:] = torch.tensor([[0, 0, 0, 0], [-2.0, -2, 0, 0]])
    weights = torch.tensor([[1.0], [1], [0], [0]]).expand(4, 4)
    losses = head.loss(
        None,
        deltas.requires_grad_(),
        rois,
        torch.tensor([1, 1, 2, 2]),
        None,
        torch.tensor(GT_BOX) * weights,
        weights,
    )
    expected = DIOU_LOSS_BY_FRAME[loss_frame]
    assert losses['loss_bbox'].item() == pytest.approx(2 * 3 * expected / 4, abs=1e-6)
    assert torch.autograd.grad(losses['loss_bbox'], deltas)[0].isfinite().all()


@pytest.mark.parametrize(
    'options',
    [dict(loss_frame='image'), dict(bbox_coder=dict(type='LegacyDeltaXYWHBBoxCoder'))],
)
def test_bbox_head_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        IoUShared2FCBBoxHead(**options)
