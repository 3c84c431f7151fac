import pytest
import torch

from mmdet_diou.models.losses.encoded_pairs import count_encoded_pairs

BOX = [100.0, 80.0, 140.0, 160.0]
DELTAS = [0.0, 0.0, 0.1, 0.1]  # valid as a box
ZEROS = [0.0] * 4


@pytest.mark.parametrize(
    ('pred', 'target', 'weight', 'expected'),
    [
        ([300.0, 300.0, 310.0, 310.0], BOX, None, (0, 1)),
        ([121.0, 121.0, 119.0, 119.0], BOX, None, (0, 1)),  # an untrained RTMDet
        (ZEROS, [-20.0, -10.0, 30.0, 40.0], None, (0, 1)),  # boxes relative to a prior point
        (BOX, ZEROS, None, (0, 1)),  # padding
        (DELTAS, BOX, None, (1, 1)),
        (BOX, [0.2, 0.0, 0.1, 0.3], None, (1, 1)),
        (DELTAS, ZEROS, [1.0], (1, 1)),  # a ground-truth box as the proposal
        (DELTAS, BOX, [[0.0, 1.0, 0.0, 0.0]], (1, 1)),
        (DELTAS, BOX, [[0.0]], (0, 0)),
    ],
)
def test_count_encoded_pairs_classifies_pair(pred, target, weight, expected):
    weight = None if weight is None else torch.tensor(weight)
    assert count_encoded_pairs(torch.tensor([pred]), torch.tensor([target]), weight) == expected


@pytest.mark.parametrize('weight', [None, torch.empty(0), torch.empty(0, 4)])
def test_count_encoded_pairs_accepts_empty_input(weight):
    assert count_encoded_pairs(torch.empty(0, 4), torch.empty(0, 4), weight) == (0, 0)
