import math

import pytest
import torch

from mmdet_diou import UncertaintyWeighting
from tests.utils import models


def test_uncertainty_weighting_adds_log_sigma_once_for_all_levels():
    weighting = UncertaintyWeighting(['loss_cls'])
    weighting.sigma['loss_cls'].data.fill_(2)
    losses = weighting(dict(loss_cls=[torch.tensor(1.0), torch.tensor(3.0)], loss_other=5))
    expected = dict(loss_cls=4 / 8 + math.log(2), raw_cls=4, sigma_cls=2, loss_other=5)
    assert {name: float(value) for name, value in losses.items()} == pytest.approx(expected)


@pytest.mark.parametrize(('loss', 'expected_sigma'), [(0.25, 0.5), (0.0, 0.1)])
def test_uncertainty_weighting_converges_to_sqrt_of_loss_or_min_sigma(loss, expected_sigma):
    weighting = UncertaintyWeighting(['loss_cls'], min_sigma=0.1)
    optimizer = torch.optim.SGD(weighting.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        losses = weighting(dict(loss_cls=torch.tensor(loss)))
        losses['loss_cls'].backward()
        optimizer.step()
    assert losses['sigma_cls'].item() == pytest.approx(expected_sigma, abs=1e-4)


def test_uncertainty_weighting_initially_halves_head_losses():
    overrides = {'bbox_head.loss_weighting': dict(type='mmdet_diou.UncertaintyWeighting')}
    unweighted = models.run_train_step(models.build_with_embedding_head('RetinaHead'))
    weighted = models.run_train_step(models.build_with_embedding_head('RetinaHead', overrides))
    assert weighted['loss'] == pytest.approx(unweighted['loss'] / 2)
    assert weighted['raw_bbox'] == pytest.approx(unweighted['loss_bbox'])


def test_uncertainty_weighting_rejects_unknown_loss_name():
    with pytest.raises(ValueError, match="no 'loss_box' to weight, only loss_bbox"):
        UncertaintyWeighting(['loss_box'])(dict(loss_bbox=torch.ones(())))
