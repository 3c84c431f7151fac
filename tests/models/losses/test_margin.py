import pytest
import torch
from torch.nn.functional import normalize

from mmdet_diou import MarginLoss
from mmdet_diou.ops import margin
from tests.utils import oracle
from tests.utils.simulated_device import DeviceTensor, OperatorCounter


def test_margin_loss_averages_per_image_means():
    # Per image: one object at distance sqrt(2), three objects at distance 0, and no pair
    embeddings = torch.eye(2), torch.ones(3, 2) / 2**0.5, torch.ones(1, 2)
    object_ids = [torch.tensor([0, 0]), torch.tensor([0, 1, 2]), torch.tensor([0])]
    loss = MarginLoss(loss_weight=2)
    expected = 2 * (0.614214 + 1.2 + 0) / 3
    assert loss(embeddings, object_ids).item() == pytest.approx(expected, abs=1e-6)
    assert loss(embeddings[1], object_ids[1]).item() == pytest.approx(2.4)


@pytest.mark.parametrize(
    ('action', 'message'),
    [
        (lambda: MarginLoss(max_pair=3), "Did you mean 'max_pairs'"),
        (lambda: MarginLoss(max_pairs=0), '^max_pairs must'),
        (lambda: MarginLoss()([torch.eye(2)], []), 'same images'),
    ],
)
def test_margin_loss_rejects_invalid_arguments(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()


def make_batch(sample_counts):
    embeddings = [normalize(torch.randn(count, 3, dtype=torch.float64)) for count in sample_counts]
    return embeddings, [torch.randint(3, (count,)) for count in sample_counts]


def compute_expected_loss(embeddings, object_ids):
    image_losses = [
        oracle.compute_margin_loss(values.tolist(), ids.tolist()) if len(ids) > 1 else 0
        for values, ids in zip(embeddings, object_ids)
    ]
    return sum(image_losses) / len(image_losses)


@pytest.mark.parametrize('max_gathered', [25, 1000])
def test_margin_loss_of_batch_matches_oracle(monkeypatch, max_gathered):
    monkeypatch.setattr(margin, '_MAX_GATHERED_PAIRS', max_gathered)
    batch = make_batch([5, 0, 8, 2, 1, 13, 6])
    assert MarginLoss()(*batch).item() == pytest.approx(compute_expected_loss(*batch), abs=1e-12)


def test_margin_loss_samples_only_images_above_max_pairs():
    embeddings, object_ids = make_batch([4, 9, 5])
    loss = MarginLoss(max_pairs=10)
    samples = torch.stack([loss(embeddings, object_ids) for _ in range(500)])
    assert samples.mean().item() == pytest.approx(
        compute_expected_loss(embeddings, object_ids), abs=4 * samples.std().item() / 500**0.5
    )
    # Every pair of the sampled image now has the same loss, so nothing random is left.
    embeddings[1].zero_()
    object_ids[1] = torch.arange(9)
    expected = compute_expected_loss(embeddings, object_ids)
    assert loss(embeddings, object_ids).item() == pytest.approx(expected, abs=1e-12)


def test_margin_loss_has_fixed_operator_count_and_no_synchronization():
    operator_counts = []
    for sample_counts in ([200, 30], [200, 30, 0, 7, 150, 400, 2, 90]):
        batch = [list(map(DeviceTensor, tensors)) for tensors in make_batch(sample_counts)]
        with OperatorCounter() as counter:
            MarginLoss()(*batch)
        assert counter.synchronizations == []
        operator_counts.append(len(counter.operators))
    assert operator_counts[0] == operator_counts[1]
