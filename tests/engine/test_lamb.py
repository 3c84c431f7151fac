import copy

import pytest
import torch
from torch.testing import assert_close

from mmdet_diou.engine import Lamb


def test_lamb_first_step_matches_closed_form():
    weight = torch.nn.Parameter(torch.tensor([30.0, 40.0]))
    weight.grad = torch.tensor([0.2, -7.0])
    Lamb([weight], lr=0.1, eps=0).step()
    # Adam's first update is the sign of the gradient. Lamb scales its norm to lr * |weight| = 5.
    assert_close(weight.data, torch.tensor([30 - 5 / 2**0.5, 40 + 5 / 2**0.5]))


@pytest.mark.parametrize('weight_decay', [0, 0.1])
def test_lamb_scales_adamw_update_to_weight_norm(weight_decay):
    actual, expected = (torch.nn.Parameter(torch.arange(6.0).double()) for _ in range(2))
    options = dict(betas=(0.8, 0.95), eps=1e-3, weight_decay=weight_decay)
    lamb = Lamb([actual], lr=0.01, **options)
    adamw = torch.optim.AdamW([expected], lr=1, **options)
    for _ in range(5):
        actual.grad = expected.grad = torch.randn(6).double()
        previous = expected.detach().clone()
        lamb.step()
        adamw.step()
        update = expected.data - previous
        expected.data = previous + update * 0.01 * previous.norm() / update.norm()
        assert_close(actual.data, expected.data)


def test_lamb_handles_zero_weight_and_zero_gradient():
    bias = torch.nn.Parameter(torch.zeros(2))
    bias.grad = torch.ones(2)
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.zeros(2)
    Lamb([bias, weight], lr=0.5).step()
    assert_close(bias.data, torch.full((2,), -0.5))
    assert_close(weight.data, torch.ones(2))


def test_lamb_resumes_from_state_dict():
    weights = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
    original, resumed = (Lamb([weight], lr=0.1) for weight in weights)
    weights[0].grad = torch.randn(3)
    original.step()
    weights[1].data.copy_(weights[0])
    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    weights[0].grad = weights[1].grad = torch.randn(3)
    original.step()
    resumed.step()
    assert torch.equal(*weights)


@pytest.mark.parametrize('options', [dict(lr=-1), dict(betas=(0.9, 1)), dict(eps='small')])
def test_lamb_rejects_invalid_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Lamb([torch.nn.Parameter(torch.ones(1))], **options)


def test_lamb_coupled_weight_decay_equals_l2_penalty_in_loss():
    weights = [torch.nn.Parameter(torch.arange(6.0).double()) for _ in range(2)]
    coupled = Lamb(weights[:1], lr=0.01, weight_decay=0.3, decoupled_weight_decay=False)
    undecayed = Lamb(weights[1:], lr=0.01)
    for _ in range(5):
        slopes = torch.randn(6).double()
        penalty = 0.3 / 2 * weights[1].square().sum()
        ((weights[0] + weights[1]) @ slopes + penalty).backward()
        for optimizer in (coupled, undecayed):
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*weights)
