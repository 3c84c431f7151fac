import numpy as np
import pytest

from mmdet_diou.evaluation.functional.curves import Ranking
from mmdet_diou.evaluation.functional.matching import GroundTruth, match_detections
from tests.evaluation.coco_samples import (
    filter_by_image,
    get_labels,
    get_xyxy_boxes,
    make_random_scenes,
)


@pytest.mark.parametrize('metric_name', ['area', 'coco', 'MR'])
def test_ranking_weights_equal_repeated_images(metric_name):
    objects, detections = make_random_scenes(2)
    rng = np.random.default_rng(0)
    image_matches = []
    for image_id in range(12):
        image_objects = filter_by_image(objects, image_id)
        ground_truth = GroundTruth.from_arrays(
            get_xyxy_boxes(image_objects),
            get_labels(image_objects),
            [entry[2] for entry in image_objects],
        )
        image_detections = filter_by_image(detections, image_id)
        boxes = get_xyxy_boxes(image_detections)
        # The scores are distinct, because the copies of tied detections would interleave.
        scores = rng.random(len(image_detections))
        labels = get_labels(image_detections)
        image_matches.append(match_detections(ground_truth, boxes, scores, labels, [0.5]))
    group_ids = np.arange(12) // 3
    weights = np.array([[2, 0, 1, 3], [0, 1, 0, 0]])
    weighted_metrics = Ranking(image_matches, group_ids).compute_metric(metric_name, 0, weights)
    for actual, repeat_counts in zip(weighted_metrics, weights):
        repeated_matches = [
            matches
            for matches, group_id in zip(image_matches, group_ids)
            for _ in range(repeat_counts[group_id])
        ]
        expected = Ranking(repeated_matches).compute_metric(metric_name, 0).item()
        assert actual == pytest.approx(expected)
