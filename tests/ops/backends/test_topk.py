import numpy as np
import pytest

from mmdet_diou.ops.backends.cpu import find_topk_above_threshold


@pytest.mark.parametrize('max_num', [1, 7, 10**9])
@pytest.mark.parametrize('num_values', [0, 31, 32, 5001])
@pytest.mark.parametrize('transform', [lambda x: x, np.sort, np.round, np.ones_like])
def test_find_topk_above_threshold_matches_full_sort(transform, num_values, max_num):
    values = transform(np.random.default_rng(0).normal(size=num_values).astype(np.float32))
    for threshold in (-np.inf, 0.0, 1.0):
        indices = find_topk_above_threshold(values, threshold, max_num)
        assert (
            values[indices].tolist() == sorted(values[values > threshold], reverse=True)[:max_num]
        )
        assert len(set(indices)) == len(indices)
