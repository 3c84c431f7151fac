import math
import random

import mmcv.ops
import pytest
import torch
from torch.testing import assert_close

from mmdet_diou import ops
from tests.utils import oracle
from tests.utils.nms_cases import make_random_case

METHODS = ['gaussian', 'linear', 'logistic']
parametrize_method = pytest.mark.parametrize('method', METHODS)
HALF_OVERLAP = [[0, 0, 10, 10], [0, 0, 10, 5]]  # IoU 0.5


def run_soft_nms(method, boxes, scores, embeddings=None, dtype=torch.float32, **options):
    """Call the function that has ``method``, and return the indices and scores as lists."""
    boxes = torch.as_tensor(boxes, dtype=dtype).reshape(-1, 4)
    scores = torch.as_tensor(scores, dtype=dtype)
    if method == 'logistic':
        keep, kept_scores = ops.soft_feature_nms(boxes, scores, embeddings, **options)
    else:
        keep, kept_scores = ops.soft_iou_nms(boxes, scores, method=method, **options)
    assert keep.dtype == torch.int64 and kept_scores.dtype == dtype
    assert keep.device == kept_scores.device == boxes.device
    return keep.tolist(), kept_scores.tolist()


@pytest.mark.parametrize(
    ('method', 'expected_decay'),
    [('gaussian', math.exp(-0.5)), ('linear', 0.5), ('logistic', 1 / (1 + math.exp(-1.7)))],
)
def test_soft_nms_multiplies_score_by_decay(backend, method, expected_decay):
    keep, scores = run_soft_nms(method, HALF_OVERLAP, [0.8, 0.9])
    assert keep == [1, 0] and scores == pytest.approx([0.9, 0.8 * expected_decay])


def test_linear_decay_applies_at_exact_threshold(backend):
    assert run_soft_nms('linear', HALF_OVERLAP, [1, 1], iou_threshold=0.5)[1] == [1, 0.5]
    assert run_soft_nms('linear', HALF_OVERLAP, [1, 1], iou_threshold=0.51)[1] == [1, 1]


def test_embedding_distance_shifts_midpoint(backend):
    options = dict(midpoint=0.3, embedding_weight=0.2)
    embeddings = torch.tensor([[1.0], [-1.0]])  # distance 2, which moves the midpoint to the IoU
    _, scores = run_soft_nms('logistic', HALF_OVERLAP, [1, 1], embeddings, **options)
    assert scores == pytest.approx([1, 0.5])


@parametrize_method
def test_soft_nms_leaves_disjoint_empty_and_other_label_boxes_unchanged(backend, method):
    boxes = [[0, 0, 10, 10], [10, 0, 20, 10], [5, 5, 5, 5], [10, 10, 0, 0], [0, 0, 10, 10]]
    labels = torch.tensor([0, 0, 0, 0, 2**62])
    assert run_soft_nms(method, boxes, [1] * 5, labels=labels) == ([*range(5)], [1] * 5)


@parametrize_method
def test_soft_nms_returns_empty_without_eligible_boxes(backend, method):
    assert run_soft_nms(method, [], []) == ([], [])
    assert run_soft_nms(method, HALF_OVERLAP, [1, 1], max_num=0) == ([], [])
    assert run_soft_nms(method, HALF_OVERLAP, [1e-4, -1]) == ([], [])


def test_min_score_is_inclusive_and_excludes_negative_scores(backend):
    assert run_soft_nms('linear', HALF_OVERLAP, [1, 1], min_score=0.5)[0] == [0, 1]
    copies = [[0, 0, 10, 10]] * 3
    assert run_soft_nms('linear', copies, [1, -1, 0.5], min_score=0) == ([0, 2], [1, 0])


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_soft_nms_computes_in_float32_for_half_input(backend, dtype):
    boxes = [[0, 0, 512, 512], [0, 0, 512, 256]]
    assert run_soft_nms('linear', boxes, [1, 1], dtype=dtype) == ([0, 1], [1, 0.5])


def test_soft_nms_leaves_input_unchanged_and_detaches(backend):
    detections = torch.tensor([[0, 0, 10, 10, 0.5], [0, 0, 10, 5, 1]], requires_grad=True)
    scores = detections[:, 4].detach().clone()
    assert not ops.soft_iou_nms(detections[:, :4], detections[:, 4])[1].requires_grad
    ops.soft_iou_nms(detections[:, :4], scores)
    assert scores.tolist() == [0.5, 1]


@pytest.mark.parametrize('argument', ['boxes', 'scores', 'embeddings'])
@pytest.mark.parametrize('value', [math.nan, math.inf])
def test_soft_nms_rejects_nonfinite_input(backend, argument, value):
    inputs = dict(boxes=torch.ones(3, 4), scores=torch.ones(3), embeddings=torch.ones(3, 2))
    inputs[argument].view(-1)[-1] = value
    with pytest.raises(ValueError, match=f'^{argument} must be finite'):
        ops.soft_feature_nms(**inputs, max_num=1)


@pytest.mark.parametrize(
    ('method', 'options'),
    [
        ('naive', {}),
        ('gaussian', dict(sigma=0)),
        ('linear', dict(iou_threshold=1.5)),
        ('linear', dict(min_score=-1)),
        ('logistic', dict(slope=0)),
        ('logistic', dict(midpoint=math.nan)),
        ('logistic', dict(embedding_weight=-0.1)),
        ('logistic', dict(max_num=-1)),
    ],
)
def test_soft_nms_rejects_invalid_option(method, options):
    with pytest.raises(ValueError, match=f'^{next(iter(options), "method")} must'):
        run_soft_nms(method, HALF_OVERLAP, [1, 1], **options)


def make_soft_case(method, seed, num_boxes):
    """Return boxes, scores with ties, embeddings or ``None``, and options."""
    boxes, scores, embeddings, hard_options = make_random_case('feature', seed, num_boxes)
    choose = random.Random(seed).choice
    options = dict(
        labels=hard_options['labels'],
        max_num=hard_options['max_num'],
        min_score=choose([0.0, 1e-3, 0.2]),
    )
    if method == 'logistic':
        options.update(
            midpoint=choose([0.4, 0.67]), slope=choose([5, 10]), embedding_weight=choose([0, 0.3])
        )
    else:
        options.update(iou_threshold=choose([0.0, 0.3, 0.6]), sigma=choose([0.1, 0.5]))
    has_embeddings = method == 'logistic' and seed % 4
    return boxes, scores.sigmoid(), embeddings if has_embeddings else None, options


@parametrize_method
def test_soft_nms_matches_oracle_for_random_cases(backend, small_block_sizes, method):
    for seed in range(2 if backend == 'triton' else 24):
        boxes, scores, embeddings, options = make_soft_case(method, seed, 70 + 9 * seed)
        if backend == 'triton' and not torch.cuda.is_available():  # the interpreter is slow
            options.update(max_num=[4, 25][seed])
        expected = oracle.run_soft_nms(boxes, scores, embeddings, method=method, **options)
        keep, kept_scores = run_soft_nms(
            method, boxes, scores, embeddings, torch.float64, **options
        )
        assert keep == expected[0], seed
        assert kept_scores == pytest.approx(expected[1], rel=1e-9)
        # In float32, scores within rounding of each other may swap.
        _, kept_scores = run_soft_nms(method, boxes, scores, embeddings, **options)
        assert kept_scores == pytest.approx(expected[1], rel=1e-3)


@pytest.mark.parametrize('method', ['gaussian', 'linear'])
@pytest.mark.parametrize('seed', range(5))
def test_soft_iou_nms_matches_mmcv(method, seed):
    boxes, _, _, _ = make_random_case('greedy', seed, 600)
    boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)]  # mmcv gives inverted boxes an area
    scores = torch.rand(len(boxes)) + 0.01
    dets, expected_keep = mmcv.ops.soft_nms(boxes, scores, method=method)
    keep, kept_scores = ops.soft_iou_nms(boxes, scores, method=method)
    assert keep.tolist() == expected_keep.tolist()
    assert_close(kept_scores, dets[:, 4])


@parametrize_method
@pytest.mark.parametrize('scenario', ['default', 'mixed_sizes', 'large_offsets', 'equal_scores'])
def test_soft_nms_on_numba_matches_eager_backend_for_extreme_input(monkeypatch, method, scenario):
    for seed, max_num in enumerate([1, 30, 120, None]):
        boxes, scores, embeddings, options = make_soft_case(method, seed, 1200)
        options.update(max_num=max_num, dtype=torch.float64)
        if scenario == 'mixed_sizes':
            corner = torch.rand(1200, 2) * 100
            boxes = torch.cat([corner, corner + 1000 ** torch.rand(1200, 2) / 10], dim=1)
        elif scenario == 'large_offsets':
            boxes = boxes.double() + torch.randint(-1, 2, (1200, 1)).double() * 1e9
        elif scenario == 'equal_scores':
            scores = torch.ones(1200)
        keep, kept_scores = run_soft_nms(method, boxes, scores, embeddings, **options)
        with monkeypatch.context() as patch:
            patch.setattr(ops.backends.dispatch, '_load_backend', lambda device: ops.backends.eager)
            expected_keep, expected = run_soft_nms(method, boxes, scores, embeddings, **options)
        assert keep == expected_keep and kept_scores == pytest.approx(expected, rel=1e-9)


@parametrize_method
@pytest.mark.skipif(not torch.cuda.is_available(), reason='requires a GPU')
@pytest.mark.parametrize('num_boxes', [500, 2049, 9000])
def test_soft_nms_on_gpu_matches_cpu_across_block_boundaries(method, num_boxes):
    for seed in range(4):
        boxes, scores, embeddings, options = make_soft_case(method, seed, num_boxes)
        options.update(dtype=torch.float64, min_score=0.01)
        expected_keep, expected = run_soft_nms(method, boxes, scores, embeddings, **options)
        if options['labels'] is not None:
            options['labels'] = options['labels'].cuda()
        embeddings = None if embeddings is None else embeddings.cuda()
        keep, kept_scores = run_soft_nms(method, boxes.cuda(), scores.cuda(), embeddings, **options)
        assert keep == expected_keep and kept_scores == pytest.approx(expected, rel=1e-9)
