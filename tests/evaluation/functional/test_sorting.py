import numpy as np
import pytest

from mmdet_diou.evaluation.functional.sorting import argsort_descending


@pytest.mark.parametrize('dtype', [np.float16, np.float32, np.float64])
@pytest.mark.parametrize('special_value', [np.inf, np.nan])
def test_argsort_descending_equals_stable_sort(dtype, special_value):
    # Some are distinct only in float64.
    values = [0.0, -0.0, 1e-60, -1e-60, 0.5, 0.5 + 1e-12, -0.5, -2, 1e300, -np.inf, special_value]
    rng = np.random.default_rng(0)
    with np.errstate(over='ignore'):
        scores = rng.choice(np.append(values, rng.normal(size=20)), 2000).astype(dtype)
    np.testing.assert_equal(argsort_descending(scores), np.argsort(-scores, kind='stable'))
