import pytest
import torch

from mmdet_diou import ops
from tests.utils import oracle
from tests.utils.nms_cases import make_random_case

NMS_TYPES = ['greedy', 'diou', 'adaptive', 'feature']
parametrize_nms_type = pytest.mark.parametrize('nms_type', NMS_TYPES)


def run_nms(nms_type, boxes, scores=None, rule_input=None, dtype=torch.float32, **options):
    """Call ``ops.<nms_type>_nms`` and return the kept indices as a list.

    By default the scores descend in input order, densities are 0 and all embeddings are equal.
    """
    boxes = torch.as_tensor(boxes, dtype=dtype).reshape(-1, 4)
    num_boxes = len(boxes)
    args = [boxes, -torch.arange(num_boxes).float() if scores is None else scores]
    if nms_type in ('adaptive', 'feature'):
        default = torch.zeros(num_boxes) if nms_type == 'adaptive' else torch.ones(num_boxes, 1)
        args.append(default if rule_input is None else torch.as_tensor(rule_input))
    keep = getattr(ops, f'{nms_type}_nms')(*args, **options)
    assert keep.dtype == torch.int64 and keep.device == boxes.device
    return keep.tolist()


def test_diou_nms_keeps_box_with_distant_center(backend):
    boxes = [[0, 0, 10, 10], [3.2, 0, 13.2, 10]]
    assert run_nms('greedy', boxes) == [0]
    assert run_nms('diou', boxes) == [0, 1]


def test_only_diou_nms_suppresses_at_exact_threshold(backend):
    for nms_type in ('greedy', 'adaptive'):
        assert run_nms(nms_type, [[0, 0, 10, 10], [0, 0, 10, 5]]) == [0, 1]
    concentric = [[0, 0, 10, 10], [0, 2.5, 10, 7.5]]  # IoU 0.5
    assert run_nms('diou', concentric) == [0]
    assert run_nms('feature', concentric, iou_low=0.5) == [0, 1]
    assert run_nms('feature', concentric, rule_input=torch.eye(2), iou_high=0.5) == [0, 1]
    assert run_nms('feature', concentric, rule_input=[[0.0], [1.0]]) == [0, 1]


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_nms_casts_thresholds_to_compute_dtype(backend, dtype):
    # IoU 3/10 rounds up in float32, and 7/10 rounds down.
    box = [0, 0, 10, 10]
    assert run_nms('greedy', [box, [0, 0, 10, 3]], iou_threshold=0.3, dtype=dtype) == [0, 1]
    assert run_nms('greedy', [box, [0, 0, 10, 7]], iou_threshold=0.7, dtype=dtype) == [0, 1]
    assert run_nms('diou', [box, [0, 1.5, 10, 8.5]], iou_threshold=0.7, dtype=dtype) == [0]


def test_nms_preserves_precision_of_float64_input(backend):
    boxes = [[0, 0, 10, 10], [0, 0, 10, 5 + 1e-10]]
    assert run_nms('greedy', boxes, dtype=torch.float64) == [0]
    assert run_nms('greedy', boxes, torch.tensor([1, 1 + 1e-12], dtype=torch.float64)) == [1, 0]


def test_diou_nms_keeps_more_boxes_with_smaller_beta(backend):
    boxes = [[0, 0, 10, 10], [3, 0, 13, 10]]
    assert run_nms('diou', boxes) == [0]
    assert run_nms('diou', boxes, beta=0.6) == [0, 1]


def test_adaptive_nms_uses_density_of_kept_box(backend):
    boxes = [[0, 0, 10, 10], [2, 0, 12, 10]]  # IoU 2/3
    assert run_nms('adaptive', boxes, rule_input=[0.7, 0.0]) == [0, 1]
    assert run_nms('adaptive', boxes, rule_input=[0.0, 0.7]) == [0]


def test_feature_nms_compares_embeddings_between_iou_low_and_iou_high(backend):
    boxes = [[0, 0, 10, 10], [2, 0, 12, 10]]
    assert run_nms('feature', boxes, rule_input=torch.eye(2)) == [0, 1]
    assert run_nms('feature', boxes) == [0]
    assert run_nms('feature', [[0, 0, 10, 10]] * 2, rule_input=torch.eye(2)) == [0]
    disjoint = [[0, 0, 10, 10], [50, 0, 60, 10]]
    assert run_nms('feature', disjoint, iou_low=0) == [0, 1]
    assert run_nms('feature', disjoint, iou_low=-1e-300) == [0]


@parametrize_nms_type
def test_nms_separates_labels_for_negative_coordinates_and_large_labels(backend, nms_type):
    boxes = [[-100, -100, 10, 10]] * 3
    assert run_nms(nms_type, boxes[:2], labels=torch.tensor([0, 1])) == [0, 1]
    assert run_nms(nms_type, boxes, labels=torch.tensor([-(2**62), 2**62, -(2**62)])) == [0, 1]


@parametrize_nms_type
def test_nms_keeps_lower_index_for_equal_scores(backend, nms_type):
    assert run_nms(nms_type, [[0, 0, 10, 10]] * 100, torch.ones(100)) == [0]
    assert run_nms(nms_type, [[0, 0, 10, 10]] * 2, torch.tensor([-0.0, 0.0])) == [0]


@parametrize_nms_type
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.int64])
def test_nms_computes_in_float32_for_half_and_integer_input(backend, nms_type, dtype):
    scores = torch.tensor([2, 1], dtype=dtype)
    assert run_nms(nms_type, [[0, 0, 400, 400]] * 2, scores, dtype=dtype) == [0]
    # IoU is 130/254 = 0.51181. In half precision, the two thresholds would round to one value.
    concentric = [[0, 0, 255, 254], [0, 62, 255, 192]]
    option = 'iou_low' if nms_type == 'feature' else 'iou_threshold'
    assert run_nms(nms_type, concentric, dtype=dtype, **{option: 0.5118}) == [0]
    assert run_nms(nms_type, concentric, dtype=dtype, **{option: 0.5119}) == [0, 1]


@parametrize_nms_type
def test_nms_returns_empty_for_empty_input_or_zero_max_num(backend, nms_type):
    assert run_nms(nms_type, []) == []
    assert run_nms(nms_type, [[0, 0, 1, 1]], max_num=0) == []


@parametrize_nms_type
def test_nms_keeps_boxes_with_zero_area(backend, nms_type):
    boxes = [[5, 5, 5, 5]] * 2 + [[10, 10, 0, 0]] * 2 + [[0, 0, 10, 10]]
    assert run_nms(nms_type, boxes) == [*range(5)]


def test_greedy_nms_keeps_alternate_boxes_of_overlapping_chain(small_block_sizes):
    boxes = [[2 * i, 0, 2 * i + 10, 10] for i in range(100)]
    assert run_nms('greedy', boxes) == [*range(0, 100, 2)]


def test_diou_nms_accepts_noncontiguous_input_that_requires_grad(backend):
    detections = torch.tensor([[0, 0, 10, 10, 0.1], [1, 0, 11, 10, 0.9]], requires_grad=True)
    assert ops.diou_nms(detections[:, :4], detections[:, 4]).tolist() == [1]


def check_disjoint_pairs(num_pairs):
    """Check that NMS keeps the first box of each of ``num_pairs`` disjoint pairs of duplicates."""
    cell = torch.randperm(num_pairs)
    corner = torch.stack([cell % 300, cell // 300], dim=1).repeat_interleave(2, dim=0) * 20.0
    assert run_nms('diou', torch.cat([corner, corner + 10], dim=1)) == [*range(0, 2 * num_pairs, 2)]


def test_diou_nms_keeps_one_box_of_each_disjoint_pair(backend):
    # The eager and Triton backends take quadratic time, so without a GPU they get fewer boxes.
    full_size = backend == 'numba' or torch.cuda.is_available()
    check_disjoint_pairs(100_000 if full_size else {'eager': 5000, 'triton': 150}[backend])


@pytest.mark.slow
@pytest.mark.parametrize('backend', ['eager'], indirect=True)
def test_diou_nms_handles_200000_boxes_on_eager_backend(backend):
    check_disjoint_pairs(100_000)


@parametrize_nms_type
def test_nms_matches_oracle_for_random_cases(backend, small_block_sizes, nms_type):
    num_trials = 5 if backend == 'triton' else 30
    num_compared = 0
    for seed in range(num_trials):
        boxes, scores, rule_input, options = make_random_case(nms_type, seed, 110 + 9 * seed)
        try:
            expected = oracle.run_nms(nms_type, boxes, scores, rule_input, **options)
        except oracle.AmbiguousThresholdError:
            continue
        dtype = torch.float32 if seed % 3 else torch.float64
        assert run_nms(nms_type, boxes, scores, rule_input, dtype, **options) == expected, seed
        num_compared += 1
    assert num_compared >= 0.8 * num_trials


@parametrize_nms_type
@pytest.mark.parametrize(
    'scenario', ['default', 'mixed_sizes', 'large_offsets', 'skewed_scores', 'max_num']
)
def test_nms_on_numba_matches_eager_backend_for_extreme_input(monkeypatch, nms_type, scenario):
    for seed in range(4):
        boxes, scores, rule_input, options = make_random_case(nms_type, seed, 1500)
        options.update(max_num=[1, 30, 120, 300][seed] if scenario == 'max_num' else None)
        if scenario == 'mixed_sizes':  # sides from 0.1 to 100, all in one region
            corner = torch.rand(1500, 2) * 100
            boxes = torch.cat([corner, corner + 1000 ** torch.rand(1500, 2) / 10], dim=1)
        elif scenario == 'large_offsets':
            boxes = boxes.double() + torch.randint(-1, 2, (1500, 1)).double() * 1e15
        elif scenario == 'skewed_scores':  # nearly all scores fall into one bucket
            scores[:2] = torch.tensor([3e38, -3e38])
        if nms_type == 'feature' and seed % 2:
            rule_input = torch.nn.functional.pad(rule_input, (29, 0))
        actual = run_nms(nms_type, boxes, scores, rule_input, boxes.dtype, **options)
        with monkeypatch.context() as patch:
            patch.setattr(ops.backends.dispatch, '_load_backend', lambda device: ops.backends.eager)
            assert actual == run_nms(nms_type, boxes, scores, rule_input, boxes.dtype, **options)


@parametrize_nms_type
@pytest.mark.skipif(not torch.cuda.is_available(), reason='requires a GPU')
@pytest.mark.parametrize('num_boxes', [4096, 4097, 20_000])
def test_nms_on_gpu_matches_cpu_across_chunk_boundaries(nms_type, num_boxes):
    for seed in range(6):
        boxes, scores, rule_input, options = make_random_case(nms_type, seed, num_boxes)
        expected = run_nms(nms_type, boxes, scores, rule_input, torch.float64, **options)
        if options['labels'] is not None:
            options['labels'] = options['labels'].cuda()
        with torch.device('cuda'):
            actual = run_nms(nms_type, boxes, scores.cuda(), rule_input, torch.float64, **options)
            assert actual == expected
