import math

import pytest
import torch
from torch.nn.functional import normalize

from mmdet_diou.ops import margin, margin_loss
from tests.utils import oracle


def test_margin_loss_is_alpha_plus_beta_for_equal_embeddings_of_two_objects(backend):
    embeddings = torch.tensor([[1.0, 0], [1, 0]], requires_grad=True)
    loss = margin_loss(embeddings, torch.tensor([0, 1]))
    loss.backward()
    assert loss.item() == pytest.approx(1.2)
    assert embeddings.grad.tolist() == [[0, 0], [0, 0]]  # the subgradient of the norm at 0


def test_margin_loss_penalizes_orthogonal_embeddings_of_one_object(backend):
    loss = margin_loss(torch.eye(2), torch.tensor([7, 7]))
    assert loss.item() == pytest.approx(0.614214, abs=1e-6)


@pytest.mark.parametrize('max_gathered', [0, 1000])
@pytest.mark.parametrize('options', [{}, dict(alpha=0.1, beta=1.3)])
def test_margin_loss_matches_oracle_without_sampling(monkeypatch, max_gathered, options):
    monkeypatch.setattr(margin, '_MAX_GATHERED_PAIRS', max_gathered)
    embeddings = normalize(torch.randn(20, 4, dtype=torch.float64)).requires_grad_()
    object_ids = torch.randint(4, (20,))
    expected = oracle.compute_margin_loss(embeddings.tolist(), object_ids.tolist(), **options)
    for max_pairs in (190, None):
        loss = margin_loss(embeddings, object_ids, max_pairs=max_pairs, **options)
        assert loss.item() == pytest.approx(expected, abs=1e-12)
    assert torch.autograd.gradcheck(lambda e: margin_loss(e, object_ids, **options), embeddings)


def test_margin_loss_is_unbiased_and_reproducible_with_sampling():
    embeddings = normalize(torch.randn(6, 3))
    object_ids = torch.tensor([0, 0, 0, 1, 1, 2])
    sampled_losses = torch.stack(
        [margin_loss(embeddings, object_ids, max_pairs=10) for _ in range(2000)]
    )
    expected = oracle.compute_margin_loss(embeddings.tolist(), object_ids.tolist())
    assert sampled_losses.std() > 0
    assert sampled_losses.mean().item() == pytest.approx(
        expected, abs=4 * sampled_losses.std().item() / 2000**0.5
    )
    seeded_losses = []
    for _ in range(2):
        torch.manual_seed(1)
        seeded_losses.append(margin_loss(embeddings, object_ids, max_pairs=10))
    assert seeded_losses[0] == seeded_losses[1]


def test_margin_loss_samples_without_enumerating_all_pairs():
    num_samples = 1_000_000  # 5e11 pairs
    assert margin_loss(
        torch.ones(num_samples, 2), torch.arange(num_samples)
    ).item() == pytest.approx(1.2)


@pytest.mark.parametrize('num_samples', [0, 1])
def test_margin_loss_is_differentiable_zero_for_fewer_than_two_samples(num_samples):
    embeddings = torch.ones(num_samples, 8, requires_grad=True)
    loss = margin_loss(embeddings, torch.zeros(num_samples, dtype=torch.long))
    loss.backward()
    assert loss == 0 and torch.equal(embeddings.grad, torch.zeros(num_samples, 8))


def test_margin_loss_promotes_half_precision_and_propagates_nan():
    assert margin_loss(torch.eye(2).half(), torch.tensor([0, 0])).dtype == torch.float32
    assert margin_loss(torch.tensor([[math.nan, 0], [1, 0]]), torch.tensor([0, 1])).isnan()
