"""The forward and backward passes of the losses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import mmdet_diou
from mmdet_diou import ops

from .harness import BenchmarkCase, BenchmarkOptions, Workload
from .inputs import make_box_pairs, make_clustered_boxes

LossFunction = Callable[..., Tensor]
LossAndGradient = tuple[Tensor, Tensor]

_BATCH_ANCHOR_COUNTS = [2000, 300, 1100, 40, 700, 1500, 150, 900]


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``losses`` suite.

    Args:
        options: Its ``device`` selects the input sizes.

    Yields:
        The cases of ``ops.ciou_loss``. If MMDetection is installed, also those of ``CIoULoss`` and
        ``MarginLoss``.
    """
    device = options.device
    pair_counts = (256, 3000, 200_000) if device.type == 'cpu' else (256, 65_536, 4_000_000)
    for pair_count in pair_counts:
        pred, target = (boxes.to(device) for boxes in make_box_pairs(pair_count))
        yield from _generate_eager_and_compiled_cases(
            f'ciou_loss, {pair_count:,} boxes',
            lambda *boxes: ops.ciou_loss(*boxes).sum(),
            _find_ciou_baselines(),
            (pred, target),
        )
    if not find_spec('mmdet'):
        return

    from mmdet.models import CIoULoss

    for pair_count, weighted_fraction in [(256, 1), (200_000, 0.001)]:
        pred, target = make_box_pairs(pair_count)
        weight = (torch.rand(pair_count, 1) < weighted_fraction).float().repeat(1, 4)
        yield from _generate_eager_and_compiled_cases(
            f'CIoULoss, {pair_count:,} rows, {weighted_fraction:.1%} of them weighted',
            partial(mmdet_diou.CIoULoss(), avg_factor=200),
            {'MMDetection': partial(CIoULoss(), avg_factor=200)},
            tuple(tensor.to(device) for tensor in (pred, target * weight, weight)),
        )

    for name, counts in [('2,000 anchors', [2000]), ('batch 8, 40 to 2,000', _BATCH_ANCHOR_COUNTS)]:
        embeddings = make_clustered_boxes(sum(counts)).embeddings.to(device)
        object_ids = torch.randint(50, (sum(counts),), device=device)
        args = embeddings, object_ids
        yield BenchmarkCase(
            f'MarginLoss, {name}',
            _bind_loss(_split_arguments(mmdet_diou.MarginLoss(), counts), *args),
            {'torch.cdist': _bind_loss(_split_arguments(_compute_cdist_loss, counts), *args)},
            _check_margin_outputs,
        )


def _split_arguments(loss: LossFunction, counts: list[int]) -> LossFunction:
    return lambda *tensors: loss(*(tensor.split(counts) for tensor in tensors))


def _find_ciou_baselines() -> dict[str, LossFunction]:
    baselines: dict[str, LossFunction] = {}
    if find_spec('torchvision'):
        from torchvision.ops import complete_box_iou_loss

        baselines['torchvision'] = partial(complete_box_iou_loss, reduction='sum')
    if find_spec('mmdet'):
        from mmdet.models.losses.iou_loss import ciou_loss

        baselines['MMDetection'] = partial(ciou_loss, reduction='sum')
    return baselines


def _generate_eager_and_compiled_cases(
    name: str, loss: LossFunction, baselines: dict[str, LossFunction], args: tuple[Tensor, ...]
) -> Iterator[BenchmarkCase]:
    """Yield one case with the baselines in eager mode, and one with ``torch.compile``."""
    workload = _bind_loss(loss, *args)
    eager_baselines = {
        library: _bind_loss(baseline, *args) for library, baseline in baselines.items()
    }
    yield BenchmarkCase(name, workload, eager_baselines, _check_ciou_outputs)
    torch._dynamo.reset()
    compiled_baselines = {
        f'{library}, compiled': _bind_loss(_compile_loss(baseline), *args)
        for library, baseline in baselines.items()
    }
    yield BenchmarkCase(name, workload, compiled_baselines, _check_ciou_outputs)


def _compile_loss(loss: LossFunction) -> LossFunction:
    return torch.compile(lambda *args: loss(*args), dynamic=False)


def _bind_loss(loss: LossFunction, pred: Tensor, *args: Tensor) -> Workload[LossAndGradient]:
    pred = pred.detach().requires_grad_()

    def run_forward_and_backward() -> LossAndGradient:
        value = loss(pred, *args)
        return value, torch.autograd.grad(value, pred)[0]

    return run_forward_and_backward


def _check_ciou_outputs(output: LossAndGradient, baseline_output: LossAndGradient) -> None:
    loss, gradient = output
    baseline_loss, baseline_gradient = baseline_output
    # MMDetection sets α to 0 below IoU 0.5, which removes a small term from a few pairs.
    torch.testing.assert_close(loss, baseline_loss, rtol=1e-3, atol=0)
    assert (gradient - baseline_gradient).norm() < 0.02 * baseline_gradient.norm()


def _check_margin_outputs(output: LossAndGradient, baseline_output: LossAndGradient) -> None:
    # The two losses sample their 5,000 pairs independently, so the gradients are not comparable.
    torch.testing.assert_close(output[0], baseline_output[0], rtol=0, atol=0.01)


def _compute_cdist_loss(embeddings: list[Tensor], object_ids: list[Tensor]) -> Tensor:
    return torch.stack(list(map(_compute_image_cdist_loss, embeddings, object_ids))).mean()


def _compute_image_cdist_loss(embeddings: Tensor, object_ids: Tensor) -> Tensor:
    count = len(embeddings)
    device = embeddings.device
    first_inds = torch.randint(count, (5000,), device=device)
    second_inds = (first_inds + torch.randint(1, count, (5000,), device=device)) % count
    distances = torch.cdist(embeddings, embeddings)[first_inds, second_inds]
    is_same_object = object_ids[first_inds] == object_ids[second_inds]
    return torch.where(is_same_object, distances - 0.8, 1.2 - distances).relu().mean()
