import numpy as np

from mmdet_diou.evaluation.functional.match_codes import FALSE_POSITIVE, IGNORED
from mmdet_diou.evaluation.functional.matching import GroundTruth, Matcher, PackedMatches

LEFT, RIGHT, WIDE = [0, 0, 10, 10], [20, 0, 30, 10], [20, 0, 60, 10]


def match_example_images():
    ground_truth = [
        GroundTruth.from_arrays([LEFT, RIGHT], [0, 0], [True, False]),
        GroundTruth.from_arrays([LEFT], [1], [False]),
        GroundTruth.from_arrays([], [], []),
        GroundTruth.from_arrays([RIGHT], [0], [False])._replace(clip_size=(30, 10)),
    ]
    return Matcher(ground_truth, [0.5]).match_detections(
        [WIDE, LEFT, RIGHT, LEFT, WIDE], [0.1, 0.3, 0.2, 0.9, 0.5], [0] * 5, [3, 0, 1, 1]
    )


def test_matcher_sorts_clips_and_matches_each_image_separately():
    images = match_example_images().unpack()
    assert [image.scores.tolist() for image in images] == [[0.3, 0.2, 0.1], [], [0.9], [0.5]]
    assert [image.ranks.tolist() for image in images] == [[0, 1, 2], [], [0], [0]]
    assert [image.gt_labels.tolist() for image in images] == [[0], [1], [], [0]]
    expected = [[IGNORED, 1, FALSE_POSITIVE], [], [FALSE_POSITIVE], [0]]
    assert [image.matched_gt_inds[:, 0].tolist() for image in images] == expected


def test_packed_matches_select_and_concatenate_images():
    matches = match_example_images()
    parts = [matches.select_images([3, 1]), matches.narrow_integers().select_images([2, 0])]
    expected = [matches.unpack()[index] for index in (3, 1, 2, 0)]
    np.testing.assert_equal(PackedMatches.concatenate(parts).unpack(), expected)
