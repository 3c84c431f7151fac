import numpy as np
import pytest

from mmdet_diou.tools.compare.methods import build_standard_methods
from mmdet_diou.tools.compare.pair_auc import compute_mean_distance, compute_pair_auc
from mmdet_diou.tools.compare.recommendation import format_embedding_assessment
from tests.tools.compare_scenes import (
    build_evaluator,
    compare_scenes,
    make_random_scenes,
    make_scene,
)

METHOD_NAMES = 'Greedy NMS', 'Greedy NMS + voting', 'Logistic Soft-NMS', 'Soft FeatureNMS'


def test_pair_auc_counts_ordered_pairs_and_ties(tmp_path):
    candidates = [
        (0, 0.9, 0.0),  # the kept box
        (30, 0.8, 0.5),  # the other object
        (20, 0.7, 0.9),  # the other object
        (-25, 0.6, 0.5),  # the same object
        (10, 0.5, 0.1),  # the same object
        (-10, 0.1, 9.0),  # its score is too low
        (2, 0.4, 9.0),  # its IoU with the kept box is above 0.9
        (60, 0.3, 9.0),  # it is kept, and overlaps only higher-scoring boxes
    ]
    scenes = [
        make_scene([0, 30], candidates),
        make_scene([-20], [(0, 0.9, 0.0), (20, 0.8, 9.0)]),  # the second box matches no object
        make_scene([], [(0, 0.9, 0.0), (20, 0.8, 9.0)]),
        make_scene([0], []),
    ]
    evaluator = build_evaluator(tmp_path, scenes)
    # Offsets: 30 > 25, 30 > 10, 20 > 10. Distances: 0.5 ties with 0.5, and the other 3 are larger.
    expected = dict(iou=3 / 4, embedding=3.5 / 4, different_pairs=2, same_pairs=2)
    assert compute_pair_auc(evaluator.read_images(range(4))) == expected
    expected = dict(iou=None, embedding=None, different_pairs=0, same_pairs=0)
    assert compute_pair_auc(evaluator.read_images([1, 2, 3])) == expected


def test_pair_auc_skips_other_classes_and_missing_embeddings(tmp_path):
    ground_truth, rows = make_scene([0, 30, 20], [(0, 0.9), (30, 0.8), (-10, 0.7), (20, 0.6)])
    ground_truth.labels[2] = rows[3, 5] = 1
    actual = compute_pair_auc(build_evaluator(tmp_path, [(ground_truth, rows)]).read_images([0]))
    assert actual == dict(iou=1, embedding=None, different_pairs=1, same_pairs=1)


@pytest.mark.parametrize('is_informative', [False, True])
def test_embedding_gain_excludes_gain_of_decay_and_voting(tmp_path, is_informative):
    scenes = make_random_scenes(30, 0)
    if not is_informative:
        for _, rows in scenes:
            rows[:, 6:] = np.eye(6)[0]
    mean_distance = compute_mean_distance(build_evaluator(tmp_path, scenes).cache)
    assert (mean_distance > 0) == is_informative
    methods = build_standard_methods(dict(type='nms'), True, mean_distance)
    methods = [method for method in methods if method.name in METHOD_NAMES]
    results = compare_scenes(tmp_path, scenes, methods)
    assert results['recommendation']['gains']['AP50']['low'] > 0.03
    embedding = results['embedding']
    assert (embedding['gain']['low'] > 0) == is_informative
    assert ('it helps' in format_embedding_assessment(results)) == is_informative
    if is_informative:
        assert embedding['pair_auc']['embedding'] > 0.6
    else:
        assert embedding['pair_auc']['embedding'] == 0.5
        # A constant distance only shifts the midpoint, which must not count as a gain.
        assert embedding['gain']['value'] <= 0
