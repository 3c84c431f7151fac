import math

import pytest
import torch
from torch.testing import assert_close

from mmdet_diou import ops
from mmdet_diou.ops.formulas import geometry
from mmdet_diou.ops.formulas.gradient import compute_loss_gradient
from tests.utils import oracle

LOSS_TYPES = ['iou', 'giou', 'diou', 'ciou']
parametrize_loss_type = pytest.mark.parametrize('loss_type', LOSS_TYPES)


def compute_loss_and_gradient(loss_type, pred, target, dtype=torch.float32, **options):
    """Return the loss of each pair and its gradient with respect to ``pred``."""
    pred = torch.as_tensor(pred, dtype=dtype).clone().requires_grad_()
    loss = getattr(ops, f'{loss_type}_loss')(pred, torch.as_tensor(target, dtype=dtype), **options)
    loss.sum().backward()
    return loss.detach(), pred.grad


def make_random_boxes(count, dtype=torch.float64):
    """Return ``(count, 4)`` boxes with sides from 0.5 to 30.5, many of which overlap."""
    corner = torch.rand(count, 2, dtype=dtype) * 40 - 20
    return torch.cat([corner, corner + 0.5 + torch.rand(count, 2, dtype=dtype) * 30], dim=1)


@parametrize_loss_type
def test_box_loss_and_gradient_are_zero_for_perfect_prediction(backend, loss_type):
    loss, gradient = compute_loss_and_gradient(loss_type, [10, 10, 50, 50], [10, 10, 50, 50])
    assert loss == 0
    assert gradient.tolist() == pytest.approx([0] * 4, abs=1e-8)


def test_box_loss_is_finite_for_point_at_target_center(backend):
    pair = [30, 75, 30, 75], [20, 60, 40, 90]
    assert compute_loss_and_gradient('diou', *pair)[0] == 1
    for loss_type in LOSS_TYPES:
        loss, gradient = compute_loss_and_gradient(loss_type, *pair)
        assert loss.item() == pytest.approx(oracle.compute_loss(loss_type, *pair), abs=1e-6)
        assert gradient.isfinite().all()


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
@pytest.mark.parametrize('loss_type', ['diou', 'ciou'])
def test_box_loss_computes_in_float32_for_half_precision_input(backend, loss_type, dtype):
    pair = [0, 0, 400, 400], [100, 100, 500, 500]
    loss, gradient = compute_loss_and_gradient(loss_type, *pair, dtype)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(0.648696, abs=1e-6)
    assert gradient.dtype == dtype
    expected_gradient = oracle.compute_gradient(loss_type, *pair)
    assert gradient.tolist() == pytest.approx(expected_gradient, rel=torch.finfo(dtype).eps)


def test_ciou_loss_gates_alpha_only_with_alpha_gate(backend):
    pair = [0, 0, 10, 10], [0, 0, 10, 40]
    assert compute_loss_and_gradient('ciou', *pair)[0].item() == pytest.approx(0.898487, abs=1e-6)
    loss, gradient = compute_loss_and_gradient('ciou', *pair, alpha_gate=0.5)
    assert loss.item() == pytest.approx(0.882353, abs=1e-6)
    assert_close(gradient, compute_loss_and_gradient('diou', *pair)[1])
    above_gate = compute_loss_and_gradient('ciou', [0, 0, 10, 10], [0, 0, 10, 16], alpha_gate=0.5)[
        0
    ]
    assert above_gate.item() == pytest.approx(0.401379, abs=1e-6)


@pytest.mark.parametrize('scale', [1, 10, 1e-5])
@pytest.mark.parametrize(
    ('pred', 'expected_loss', 'expected_gradient'),
    [
        ([0, 0, 10, 10], 0.401379, [0.01194, 0.004912, -0.01194, -0.07141]),
        ([1, 2, 9, 11], 0.556554, [0.056078, 0.045940, -0.056078, -0.054367]),
    ],
)
def test_ciou_loss_matches_worked_examples_at_any_scale(
    backend, pred, expected_loss, expected_gradient, scale
):
    pair = torch.tensor([pred, [0, 0, 10, 16]]) * scale
    loss, gradient = compute_loss_and_gradient('ciou', *pair)
    assert loss.item() == pytest.approx(expected_loss, abs=1e-6)
    assert (gradient * scale).tolist() == pytest.approx(expected_gradient, abs=5e-6)


def test_ciou_loss_scales_aspect_gradient_by_squared_diagonal_in_paper_mode(backend):
    pred = make_random_boxes(50) / 50
    target = make_random_boxes(50) / 50
    _, diou_gradient = compute_loss_and_gradient('diou', pred, target, torch.float64)
    exact_loss, exact_gradient = compute_loss_and_gradient('ciou', pred, target, torch.float64)
    loss, paper_gradient = compute_loss_and_gradient(
        'ciou', pred, target, torch.float64, aspect_gradient='paper'
    )
    squared_diagonal = (pred[:, 2:] - pred[:, :2]).square().sum(dim=1, keepdim=True)
    assert_close(loss, exact_loss)
    assert_close(
        paper_gradient - diou_gradient, (exact_gradient - diou_gradient) * squared_diagonal
    )


@parametrize_loss_type
@pytest.mark.parametrize(('dtype', 'tolerance'), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
def test_box_loss_and_gradient_match_oracle_for_random_boxes(backend, loss_type, dtype, tolerance):
    pred = make_random_boxes(300, dtype)
    target = make_random_boxes(300, dtype)
    pred[:20] = pred[:20, [2, 1, 0, 3]]  # inverted on one axis
    pred[20:30] = pred[20:30, [2, 3, 0, 1]]  # and on both
    loss, gradient = compute_loss_and_gradient(loss_type, pred, target, dtype)
    pairs = list(zip(pred.tolist(), target.tolist()))
    assert loss.dtype == dtype
    expected_loss = loss.new_tensor([oracle.compute_loss(loss_type, *pair) for pair in pairs])
    assert_close(loss, expected_loss, atol=tolerance, rtol=tolerance)
    expected_gradient = loss.new_tensor(
        [oracle.compute_gradient(loss_type, *pair) for pair in pairs]
    )
    assert_close(gradient, expected_gradient, atol=max(tolerance, 1e-8), rtol=1e-5)


@parametrize_loss_type
def test_box_loss_gradient_matches_autograd_and_formula_for_ties_and_empty_boxes(
    backend, loss_type
):
    pred, target = torch.randint(0, 4, (2, 600, 4)).double()
    _, gradient = compute_loss_and_gradient(loss_type, pred, target, torch.float64)
    assert gradient.isfinite().all()

    # The eager backend uses autograd and the compiled ones use the analytic formula, so for each
    # backend one of these two expectations is independent.
    overlap_type = getattr(geometry, loss_type.upper())
    analytic = compute_loss_gradient(overlap_type, pred.unbind(1), target.unbind(1), (-1.0, False))
    assert_close(gradient, torch.stack(analytic, dim=1))
    # A target that requires a gradient selects the eager backend.
    loss = getattr(ops, f'{loss_type}_loss')(pred.requires_grad_(), target.requires_grad_())
    assert_close(gradient, torch.autograd.grad(loss.sum(), pred)[0])


@pytest.mark.parametrize(
    ('loss_type', 'pred', 'target', 'expected_gradient'),
    [
        # x1 and y1 are tied. The intersection I is 4, and the union U and enclosing area C are 16.
        # With respect to x1, dI = -2/2, dU = -2 - dI and dC = -4/2, so d(I/U) = -3/64 and
        # d(U/C) = 4/64. With respect to x2, dI = 2 and dU = dC = 0.
        ('iou', [0, 0, 2, 2], [0, 0, 4, 4], [3 / 64, 3 / 64, -1 / 8, -1 / 8]),
        ('giou', [0, 0, 2, 2], [0, 0, 4, 4], [-1 / 64, -1 / 64, -1 / 8, -1 / 8]),
        # ρ² = 2 and c² = 32. dρ² = -1, and dc² is -8/2 for x1 and 0 for x2, so d(ρ²/c²) is -3/128
        # and -1/32. CIoU adds nothing, because both boxes are square.
        ('diou', [0, 0, 2, 2], [0, 0, 4, 4], [3 / 128, 3 / 128, -5 / 32, -5 / 32]),
        ('ciou', [0, 0, 2, 2], [0, 0, 4, 4], [3 / 128, 3 / 128, -5 / 32, -5 / 32]),
        # The boxes touch, so the intersection's width is max(0, 0). For x2, dI = 2/2, and U = 8.
        ('iou', [0, 0, 2, 2], [2, 0, 4, 2], [0, 0, -1 / 8, 0]),
        # pred has width 0 and lies inside the target. For x2, dI = 2/2, and U = 16.
        ('iou', [1, 1, 1, 3], [0, 0, 4, 4], [1 / 16, 0, -1 / 16, 0]),
    ],
)
def test_box_loss_splits_gradient_equally_at_ties(
    backend, loss_type, pred, target, expected_gradient
):
    _, gradient = compute_loss_and_gradient(loss_type, pred, target, torch.float64)
    assert gradient.tolist() == pytest.approx(expected_gradient, abs=1e-15)


@pytest.mark.parametrize(
    ('loss_type', 'torchvision_prefix'),
    [('giou', 'generalized'), ('diou', 'distance'), ('ciou', 'complete')],
)
def test_box_loss_and_gradient_match_torchvision(backend, loss_type, torchvision_prefix):
    reference = getattr(
        pytest.importorskip('torchvision.ops'), f'{torchvision_prefix}_box_iou_loss'
    )
    pred = make_random_boxes(500).requires_grad_()
    target = make_random_boxes(500)
    loss, gradient = compute_loss_and_gradient(loss_type, pred.detach(), target, torch.float64)
    expected = reference(pred, target, eps=0)
    assert_close(loss, expected.detach())
    assert_close(gradient, torch.autograd.grad(expected.sum(), pred)[0])


def test_iou_loss_matches_torchvision(backend):
    box_iou = pytest.importorskip('torchvision.ops').box_iou
    pred = make_random_boxes(200)
    target = make_random_boxes(200)
    assert_close(ops.iou_loss(pred, target), 1 - box_iou(pred, target).diagonal())


@pytest.mark.parametrize('loss_type', ['iou', 'giou', 'diou'])
def test_box_loss_passes_gradcheck_to_second_order(backend, loss_type):
    function = getattr(ops, f'{loss_type}_loss')
    pred = make_random_boxes(6).requires_grad_()
    target = make_random_boxes(6)
    options = dict(fast_mode=backend == 'triton')
    assert torch.autograd.gradcheck(lambda boxes: function(boxes, target), pred, **options)
    assert torch.autograd.gradgradcheck(lambda boxes: function(boxes, target), pred, **options)
    assert torch.autograd.gradcheck(function, (pred, target.requires_grad_()), **options)


@parametrize_loss_type
@pytest.mark.parametrize('nonfinite_value', [math.nan, math.inf, -math.inf])
@pytest.mark.filterwarnings('ignore:invalid value')
def test_box_loss_and_gradient_are_nan_for_nonfinite_prediction(
    backend, loss_type, nonfinite_value
):
    target = torch.tensor([[0.0, 0, 10, 10]] * 5)
    pred = target + 1
    pred[range(4), range(4)] = nonfinite_value
    loss, gradient = compute_loss_and_gradient(loss_type, pred, target)
    assert loss.isnan().tolist() == [True] * 4 + [False]
    assert gradient.isnan().any(dim=1).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize('shape', [(4,), (0, 4), (3, 0, 4), (2, 5, 4)])
def test_ciou_loss_preserves_leading_dimensions(backend, shape):
    count = math.prod(shape[:-1])
    pred = make_random_boxes(count)
    target = make_random_boxes(count)
    loss, gradient = compute_loss_and_gradient(
        'ciou', pred.view(shape), target.view(shape), torch.float64
    )
    assert loss.shape == shape[:-1] and gradient.shape == shape
    assert_close(loss.flatten(), ops.ciou_loss(pred, target))


def test_ciou_loss_accepts_noncontiguous_input(backend):
    pred = make_random_boxes(20)
    target = make_random_boxes(1).expand(10, 4)
    strided = pred.T.contiguous().T[::2]
    assert_close(ops.ciou_loss(strided, target), ops.ciou_loss(pred[::2].clone(), target.clone()))


@pytest.mark.parametrize('overlap_type', ['diou', 'ciou'])
def test_pairwise_overlaps_and_gradient_match_oracle(backend, overlap_type):
    function = getattr(ops, f'box_{overlap_type}')
    a = make_random_boxes(23)
    b = make_random_boxes(17)
    expected = a.new_tensor(
        [[1 - oracle.compute_loss(overlap_type, p, q) for q in b.tolist()] for p in a.tolist()]
    )
    assert_close(function(a, b), expected)
    assert function(a[:0], b).shape == (0, 17) and function(a, b[:0]).shape == (23, 0)
    function(a.requires_grad_(), b)[3, 5].backward()
    assert (-a.grad[3]).tolist() == pytest.approx(
        oracle.compute_gradient(overlap_type, a[3].tolist(), b[5].tolist()), abs=1e-8
    )


@pytest.mark.skipif(not hasattr(torch.jit, 'trace'), reason='requires torch.jit.trace')
@pytest.mark.filterwarnings('ignore')
def test_ciou_loss_generalizes_to_new_input_after_jit_trace():
    pred = make_random_boxes(9)
    target = make_random_boxes(9)
    example_pred = make_random_boxes(9)
    traced = torch.jit.trace(lambda p: ops.ciou_loss(p, target), example_pred)
    assert_close(traced(pred), compute_loss_and_gradient('ciou', pred, target, torch.float64)[0])


@pytest.mark.filterwarnings('ignore')
def test_ciou_loss_supports_compile_vmap_and_forward_ad():
    pred = make_random_boxes(9)
    target = make_random_boxes(9)
    direction = make_random_boxes(9)
    loss, gradient = compute_loss_and_gradient('ciou', pred, target, torch.float64)
    compiled = torch.compile(ops.ciou_loss, backend='eager', fullgraph=True)
    assert_close(compiled(pred, target), loss)
    assert_close(torch.func.grad(lambda p: ops.ciou_loss(p, target).sum())(pred), gradient)
    assert_close(torch.vmap(ops.ciou_loss)(pred, target), loss)
    with torch.autograd.forward_ad.dual_level():
        dual = ops.ciou_loss(torch.autograd.forward_ad.make_dual(pred, direction), target)
        tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert_close(tangent, (gradient * direction).sum(dim=1))
