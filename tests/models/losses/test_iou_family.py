import inspect
import math

import pytest
import torch
from mmdet.models import losses as mmdet_losses
from torch.testing import assert_close

import mmdet_diou
from mmdet_diou import CIoULoss, ops


def make_random_boxes(*shape):
    top_left = torch.rand(*shape, 2) * 50
    return torch.cat([top_left, top_left + 20 + torch.rand(*shape, 2) * 50], dim=-1)


def test_ciou_loss_has_mmdet_forward_signature():
    actual, expected = (inspect.signature(cls.forward) for cls in (CIoULoss, mmdet_losses.DIoULoss))
    assert list(actual.parameters) == list(expected.parameters)


@pytest.mark.parametrize('weight_shape', [None, (30,), (30, 4)])
@pytest.mark.parametrize(
    'call_options',
    [
        {},
        dict(avg_factor=7),
        dict(avg_factor=torch.tensor(7.0)),
        dict(reduction_override='sum'),
        dict(reduction_override='none', avg_factor=7),
    ],
)
def test_ciou_loss_weights_and_reduces_like_mmdet(backend, weight_shape, call_options):
    pred = make_random_boxes(30).requires_grad_()
    target = make_random_boxes(30)
    weight = weight_shape and torch.rand(weight_shape) * (torch.rand(weight_shape) > 0.5)
    modules = CIoULoss(loss_weight=2, alpha_gate=0.5), mmdet_losses.CIoULoss(loss_weight=2)
    actual, expected = (loss(pred, target, weight, **call_options) for loss in modules)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value.sum(), pred) for value in (actual, expected)))


def test_ciou_loss_has_zero_gradient_for_exact_match_with_zero_weight(backend):
    pred = torch.tensor([[0.0, 0, 10, 10], [0, 0, 8, 8]], requires_grad=True)
    target = torch.tensor([[5.0, 0, 15, 10], [0, 0, 8, 8]])
    loss = CIoULoss()(pred, target, torch.tensor([1.0, 0]))
    loss.backward()
    assert loss.item() == pytest.approx(0.371795, abs=1e-6)
    assert pred.grad[1].tolist() == [0] * 4 and pred.grad.isfinite().all()


@pytest.mark.parametrize('weight_shape', [(3,), (3, 4)])
def test_ciou_loss_is_zero_with_all_weights_zero(backend, weight_shape):
    pred = make_random_boxes(3).requires_grad_()
    loss = CIoULoss(reduction='none')(pred, torch.zeros(3, 4), torch.zeros(weight_shape))
    assert loss.tolist() == [0] * 3
    assert not torch.autograd.grad(loss.sum(), pred)[0].any()


@pytest.mark.filterwarnings('ignore:invalid value')
def test_ciou_loss_propagates_nan_only_with_nonzero_weight(backend):
    pred = torch.full((2, 4), math.nan, requires_grad=True)
    loss = CIoULoss(reduction='none')(pred, make_random_boxes(2), torch.tensor([0.5, 0]))
    (gradient,) = torch.autograd.grad(loss.sum(), pred)
    assert loss[0].isnan() and loss[1] == 0
    assert gradient[0].isnan().all() and not gradient[1].any()
    assert CIoULoss()(
        make_random_boxes(2), make_random_boxes(2), torch.tensor([math.nan, 1])
    ).isnan()


def test_ciou_loss_returns_differentiable_zero_without_boxes(backend):
    loss = CIoULoss()(torch.zeros(0, 4, requires_grad=True), torch.zeros(0, 4))
    assert loss == 0 and loss.requires_grad


def test_ciou_loss_supports_batch_dimensions_and_weight_gradient(backend):
    pred = make_random_boxes(3, 50)
    target = make_random_boxes(3, 50)
    weight = torch.zeros(3, 50, requires_grad=True)
    CIoULoss(reduction='sum')(pred, target, weight).backward()
    assert_close(weight.grad, ops.ciou_loss(pred, target))


@pytest.mark.parametrize(
    ('action', 'message'),
    [
        (lambda: mmdet_diou.IoULoss(mode='log'), "no option 'mode'.*_delete_=True"),
        (lambda: mmdet_diou.DIoULoss(alpha_gate=0.5), "no option 'alpha_gate'"),
        (lambda: CIoULoss(loss_wieght=2), "Did you mean 'loss_weight'"),
        (lambda: CIoULoss(reduction='avg'), '^reduction must'),
        (lambda: CIoULoss(loss_weight='2'), '^loss_weight must'),
        (lambda: CIoULoss(aspect_gradient='Paper'), '^aspect_gradient must'),
        (
            lambda: CIoULoss()(make_random_boxes(3), make_random_boxes(3), torch.ones(2)),
            '^weight must',
        ),
        (lambda: CIoULoss()(make_random_boxes(3), make_random_boxes(3), weights=1), 'weights'),
        (
            lambda: CIoULoss()(make_random_boxes(3), make_random_boxes(3), reduction_override='x'),
            '^reduction_override',
        ),
        (
            lambda: CIoULoss(reduction='sum')(
                make_random_boxes(3), make_random_boxes(3), avg_factor=2
            ),
            '^avg_factor',
        ),
    ],
)
def test_iou_family_loss_rejects_invalid_arguments(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()
