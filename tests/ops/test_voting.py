import math

import pytest
import torch
from torch.testing import assert_close

from mmdet_diou import ops
from tests.utils import oracle
from tests.utils.nms_cases import make_random_case

BOXES = [[0.0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 5]]  # IoU 0.8 and 0.5 with the first


def vote_for_first_box(boxes=BOXES, scores=(1.0, 0.5, 1.0), keep=(0,), **options):
    boxes, scores, keep = map(torch.as_tensor, (boxes, scores, keep))
    return ops.vote_boxes(boxes, scores, keep, **options)[0].tolist()


def test_vote_boxes_weights_neighbors_by_squared_score(backend):
    assert vote_for_first_box() == pytest.approx([0, 0, 10, (10 + 8 / 4) / 1.25])


def test_vote_boxes_excludes_exact_threshold_and_other_labels(backend):
    labels = torch.tensor([0, 1, 0])
    assert vote_for_first_box(iou_threshold=0.5, labels=labels) == BOXES[0]
    assert vote_for_first_box(iou_threshold=0.49, labels=labels) == [0, 0, 10, 7.5]


def test_vote_boxes_leaves_box_without_voters_unchanged(backend):
    assert vote_for_first_box(scores=[0.0] * 3) == BOXES[0]
    assert vote_for_first_box(iou_threshold=1) == BOXES[0]
    assert vote_for_first_box([[3.0, 3, 3, 9]] * 3) == [3, 3, 3, 9]


@pytest.mark.parametrize('num_boxes', [0, 3])
def test_vote_boxes_returns_empty_for_empty_keep(backend, num_boxes):
    keep = torch.zeros(0, dtype=torch.long)
    assert ops.vote_boxes(torch.ones(num_boxes, 4), torch.ones(num_boxes), keep).shape == (0, 4)


def test_vote_boxes_computes_in_float32_and_returns_input_dtype(backend):
    boxes = torch.tensor([[0, 0, 512, 512], [0, 0, 512, 384]], dtype=torch.float16)
    voted_boxes = ops.vote_boxes(boxes, torch.ones(2), torch.tensor([1], dtype=torch.int32))
    assert_close(voted_boxes, boxes.new_tensor([[0, 0, 512, 448]]))


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(keep=[3]), r'keep must hold indices of boxes, in \[0, 3\)'),
        (dict(keep=[-1]), 'keep must hold indices'),
        (dict(keep=[[0]]), 'keep must have shape'),
        (dict(keep=[True, False, False]), 'keep must hold integer indices'),
        (dict(scores=[1, 1, math.nan]), 'scores must be finite'),
        (dict(iou_threshold=2), 'iou_threshold must'),
    ],
)
def test_vote_boxes_rejects_invalid_argument(backend, arguments, message):
    with pytest.raises((TypeError, ValueError), match=f'^{message}'):
        vote_for_first_box(**arguments)


def test_vote_boxes_matches_oracle_for_random_cases(backend, small_block_sizes):
    for seed in range(20):
        boxes, scores, _, options = make_random_case('greedy', seed, 100 + 40 * seed)
        boxes, scores = boxes.double(), scores.sigmoid().double()
        keep = torch.randint(len(boxes), (30,))
        arguments = boxes, scores, keep, options['iou_threshold']
        expected = oracle.vote_boxes(*arguments, options['labels'])
        assert_close(
            ops.vote_boxes(*arguments, labels=options['labels']), boxes.new_tensor(expected)
        )
