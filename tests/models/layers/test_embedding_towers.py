import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from mmdet_diou.models import EmbeddingTower
from tests.utils import models


def test_roi_tower_returns_float32_under_autocast():
    tower = models.build_with_embedding_head('StandardRoIHead').roi_head.embedding
    with torch.autocast('cpu', torch.bfloat16):
        assert_close(tower(torch.randn(3, 64, 7, 7)).norm(dim=1), torch.ones(3))


@pytest.mark.parametrize('training', [False, True])
@pytest.mark.parametrize('prior_count', [0, 3, 40, 2000])
def test_embedding_tower_sparse_output_equals_dense_output(training, prior_count):
    tower = EmbeddingTower(8, 3, 2, dim=4, stacked_convs=2, feat_channels=6)
    tower.double().train(training)
    featmap_sizes = [(12, 17), (6, 9), (3, 5)]
    features = [torch.randn(2, 8, *size, dtype=torch.float64) for size in featmap_sizes]
    prior_inds = [
        torch.randint(2 * (204 + 54 + 15), (count,)) for count in (prior_count, prior_count // 2)
    ]
    all_embeddings = normalize(models.flatten_level_maps(tower(features), 4), dim=2)
    expected = [all_embeddings[image_index, inds] for image_index, inds in enumerate(prior_inds)]
    actual = tower.from_features(features, prior_inds)
    assert_close(actual, expected)
    assert_close(tower.from_maps(tower(features), prior_inds), expected)
    if training:
        parameters = list(tower.parameters())
        actual_gradients = torch.autograd.grad(torch.cat(actual).sum(), parameters)
        expected_gradients = torch.autograd.grad(torch.cat(expected).sum(), parameters)
        assert_close(actual_gradients, expected_gradients)


@pytest.mark.parametrize('prior_inds', [[[0, 24]], [[0], [0]]])
def test_from_maps_rejects_indices_out_of_range(prior_inds):
    tower = EmbeddingTower(4, 1, 2, dim=3, stacked_convs=0)
    with pytest.raises(IndexError):
        tower.from_maps([torch.zeros(1, 6, 3, 4)], list(map(torch.tensor, prior_inds)))
