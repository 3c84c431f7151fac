"""The IoU, GIoU, DIoU and CIoU losses, and the pairwise DIoU and CIoU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmdet_diou.utils.validation import (
    cast_to_dtype,
    check_boxes,
    check_choice,
    check_tensor,
    get_compute_dtype,
    validate_number,
)

from .backends import dispatch, eager
from .backends.interface import CompiledBackend, OverlapSpec
from .formulas import geometry


def iou_loss(pred: Tensor, target: Tensor) -> Tensor:
    """Compute the IoU loss, ``1 - IoU``, of each predicted box and its target.

    A pair with an empty union has IoU 0, and an inverted box has no area. A pair with a NaN or
    infinite coordinate has a NaN loss.

    Args:
        pred: Predicted boxes in ``(x1, y1, x2, y2)`` format, shape ``(..., 4)``.
        target: Target boxes in ``(x1, y1, x2, y2)`` format, with the shape and device of
            ``pred``.

    Returns:
        The unreduced loss of each pair, shape ``(...)``. Its dtype is float64 if either input is
        float64, and float32 otherwise.

    Raises:
        TypeError: If ``pred`` or ``target`` is not a tensor of real numbers.
        ValueError: If the last dimension of ``pred`` is not 4, or ``target`` has a different shape
            or device.
    """
    return compute_box_loss(OverlapSpec(geometry.IOU), pred, target)


def giou_loss(pred: Tensor, target: Tensor) -> Tensor:
    """Compute the Generalized IoU loss of each predicted box and its target.

    The loss is ``1 - IoU + (C - U) / C``, where ``U`` is the area of the union of the two boxes,
    and ``C`` is the area of the smallest box that encloses both.

    A pair with an empty union has IoU 0, and an inverted box has no area. A pair with a NaN or
    infinite coordinate has a NaN loss.

    Args:
        pred: Predicted boxes in ``(x1, y1, x2, y2)`` format, shape ``(..., 4)``.
        target: Target boxes in ``(x1, y1, x2, y2)`` format, with the shape and device of
            ``pred``.

    Returns:
        The unreduced loss of each pair, shape ``(...)``. Its dtype is float64 if either input is
        float64, and float32 otherwise.

    Raises:
        TypeError: If ``pred`` or ``target`` is not a tensor of real numbers.
        ValueError: If the last dimension of ``pred`` is not 4, or ``target`` has a different shape
            or device.
    """
    return compute_box_loss(OverlapSpec(geometry.GIOU), pred, target)


def diou_loss(pred: Tensor, target: Tensor) -> Tensor:
    """Compute the Distance-IoU loss of each predicted box and its target.

    The loss is ``1 - IoU + ρ²/c²``, Eq. 7 of the Distance-IoU paper.
    ``ρ`` is the distance between the centers of the two boxes, and ``c`` is the diagonal of the
    smallest box that encloses both.

    A pair with an empty union has IoU 0, and an inverted box has no area. A pair with a NaN or
    infinite coordinate has a NaN loss.

    Args:
        pred: Predicted boxes in ``(x1, y1, x2, y2)`` format, shape ``(..., 4)``.
        target: Target boxes in ``(x1, y1, x2, y2)`` format, with the shape and device of
            ``pred``.

    Returns:
        The unreduced loss of each pair, shape ``(...)``. Its dtype is float64 if either input is
        float64, and float32 otherwise.

    Raises:
        TypeError: If ``pred`` or ``target`` is not a tensor of real numbers.
        ValueError: If the last dimension of ``pred`` is not 4, or ``target`` has a different shape
            or device.
    """
    return compute_box_loss(OverlapSpec(geometry.DIOU), pred, target)


def ciou_loss(
    pred: Tensor, target: Tensor, *, alpha_gate: float | None = None, aspect_gradient: str = 'exact'
) -> Tensor:
    """Compute the Complete IoU loss of each predicted box and its target.

    The loss is ``1 - IoU + ρ²/c² + αv``, Eq. 10 of the Distance-IoU paper.
    ``ρ`` is the distance between the centers of the two boxes, and ``c`` is the diagonal of the
    smallest box that encloses both.
    ``v = 4/π² * (atan(w₁/h₁) - atan(w₂/h₂))²`` compares their aspect ratios, and
    ``α = v / (1 - IoU + v)`` is its weight. The gradient treats ``α`` as a constant.

    A pair with an empty union has IoU 0, and an inverted box has no area. A pair with a NaN or
    infinite coordinate has a NaN loss.

    Args:
        pred: Predicted boxes in ``(x1, y1, x2, y2)`` format, shape ``(..., 4)``.
        target: Target boxes in ``(x1, y1, x2, y2)`` format, with the shape and device of
            ``pred``.
        alpha_gate: If set, ``α`` is 0 for pairs whose IoU is at most this value, in ``[0, 1]``.
            The paper has no gate (``None``); MMDetection's ``CIoULoss`` uses 0.5.
        aspect_gradient: ``'exact'`` gives the true gradient of ``v``. ``'paper'`` omits its factor
            ``1 / (w² + h²)``, as the authors do, which only suits coordinates normalized to
            ``[0, 1]``. The value of the loss is the same.

    Returns:
        The unreduced loss of each pair, shape ``(...)``. Its dtype is float64 if either input is
        float64, and float32 otherwise.

    Raises:
        TypeError: If ``pred`` or ``target`` is not a tensor of real numbers, or ``alpha_gate`` is
            not a number.
        ValueError: If the last dimension of ``pred`` is not 4, or ``target`` has a different shape
            or device, or ``alpha_gate`` or ``aspect_gradient`` has an invalid value.
    """
    return compute_box_loss(build_ciou_spec(alpha_gate, aspect_gradient), pred, target)


def box_diou(a: Tensor, b: Tensor) -> Tensor:
    """Compute the Distance-IoU, ``IoU - ρ²/c²``, of every pair of boxes from two sets.

    ``ρ`` is the distance between the centers of the two boxes, and ``c`` is the diagonal of the
    smallest box that encloses both.

    A pair with an empty union has IoU 0, and an inverted box has no area. A pair with a NaN or
    infinite coordinate gives NaN. The result is differentiable with respect to both inputs.

    Args:
        a: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``.
        b: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(M, 4)``, on the device of ``a``.

    Returns:
        A matrix of shape ``(N, M)`` whose element ``[i, j]`` is the DIoU of ``a[i]`` and ``b[j]``.
        Its dtype is float64 if either input is float64, and float32 otherwise.

    Raises:
        TypeError: If ``a`` or ``b`` is not a tensor of real numbers.
        ValueError: If ``a`` or ``b`` has the wrong shape, or they are on different devices.
    """
    return compute_pairwise_overlaps(OverlapSpec(geometry.DIOU), a, b)


def box_ciou(a: Tensor, b: Tensor) -> Tensor:
    """Compute the Complete IoU, ``IoU - ρ²/c² - αv``, of every pair of boxes from two sets.

    ``ρ`` is the distance between the centers of the two boxes, and ``c`` is the diagonal of the
    smallest box that encloses both.
    ``v = 4/π² * (atan(w₁/h₁) - atan(w₂/h₂))²`` compares their aspect ratios, and
    ``α = v / (1 - IoU + v)`` is its weight. The gradient treats ``α`` as a constant.

    A pair with an empty union has IoU 0, and an inverted box has no area. A pair with a NaN or
    infinite coordinate gives NaN. The result is differentiable with respect to both inputs.

    Args:
        a: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``.
        b: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(M, 4)``, on the device of ``a``.

    Returns:
        A matrix of shape ``(N, M)`` whose element ``[i, j]`` is the CIoU of ``a[i]`` and ``b[j]``.
        Its dtype is float64 if either input is float64, and float32 otherwise.

    Raises:
        TypeError: If ``a`` or ``b`` is not a tensor of real numbers.
        ValueError: If ``a`` or ``b`` has the wrong shape, or they are on different devices.
    """
    return compute_pairwise_overlaps(OverlapSpec(geometry.CIOU), a, b)


def build_ciou_spec(alpha_gate: float | None, aspect_gradient: str) -> OverlapSpec:
    """Validate the options of the CIoU loss and convert them for the backends.

    Args:
        alpha_gate: The IoU, in ``[0, 1]``, up to which ``α`` is 0, or ``None`` for no gate.
        aspect_gradient: ``'exact'``, or ``'paper'`` to omit ``1 / (w² + h²)`` from the gradient of
            the aspect-ratio term.

    Returns:
        The specification of CIoU with these options.

    Raises:
        TypeError: If ``alpha_gate`` is not a number.
        ValueError: If ``alpha_gate`` or ``aspect_gradient`` has an invalid value.
    """
    check_choice('aspect_gradient', aspect_gradient, ('exact', 'paper'))
    gate_iou = -1.0 if alpha_gate is None else validate_number('alpha_gate', alpha_gate, 0, 1)
    return OverlapSpec(geometry.CIOU, gate_iou, aspect_gradient == 'paper')


def compute_box_loss(
    overlap_spec: OverlapSpec, pred: Tensor, target: Tensor, weight: Tensor | None = None
) -> Tensor:
    """Validate the inputs and compute ``weight * (1 - overlap)`` for each pair of boxes.

    Args:
        overlap_spec: Which overlap to compute.
        pred: Predicted boxes in ``(x1, y1, x2, y2)`` format, shape ``(..., 4)``.
        target: Target boxes, with the format and shape of ``pred``.
        weight: One weight per pair, shape ``(...)`` or ``(..., 1)``, or one per coordinate, shape
            ``(..., 4)``, of which the mean is used. A pair of weight 0 has loss 0 even if its
            coordinates are NaN or infinite.

    Returns:
        The unreduced loss, shape ``(...)``: float64 if ``pred`` or ``target`` is, else float32.

    Raises:
        TypeError: If an input is not a tensor of real numbers.
        ValueError: If an input has the wrong shape, or is not on the device of ``pred``.
    """
    check_tensor('pred', pred)
    check_tensor('target', target, reference=('pred', pred))
    shape = pred.shape
    if not shape or shape[-1] != 4:
        raise ValueError(f'pred must have shape (..., 4), not {tuple(shape)}')
    if target.shape != shape:
        raise ValueError(
            f'target must have the shape of pred, {tuple(shape)}, not {tuple(target.shape)}'
        )
    dtype = get_compute_dtype(pred, target)
    if weight is not None:
        weight = cast_to_dtype(_reshape_weight(weight, pred), dtype)
    pred = cast_to_dtype(pred, dtype)
    target = cast_to_dtype(target, dtype)
    if len(shape) != 2:
        pred = pred.reshape(-1, 4)
        target = target.reshape(-1, 4)

    # The compiled kernels compute the gradient with respect to pred only.
    backend = dispatch.select_backend(
        pred, needs_autograd=_requires_grad(target) or _requires_grad(weight)
    )
    if not backend.IS_COMPILED:
        loss = backend.compute_loss(overlap_spec, pred, target, weight)
    elif _requires_grad(pred):
        loss = _KernelLoss.apply(pred, target, weight, overlap_spec, backend)
    else:
        loss, _ = backend.compute_loss_and_gradient(
            overlap_spec, pred, target, weight, with_gradient=False
        )
    return loss if len(shape) == 2 else loss.reshape(shape[:-1])


def _reshape_weight(weight: Tensor, pred: Tensor) -> Tensor:
    """Validate ``weight`` against ``pred`` and reshape it to ``(N, 1)`` or ``(N, 4)``."""
    check_tensor('weight', weight, reference=('pred', pred))
    if weight.shape == pred.shape:
        return weight.reshape(-1, 4)
    if weight.shape == pred.shape[:-1] or weight.shape == (*pred.shape[:-1], 1):
        return weight.reshape(-1, 1)
    raise ValueError(
        f'weight must have shape {tuple(pred.shape[:-1])} or {tuple(pred.shape)} to match pred, '
        f'not {tuple(weight.shape)}'
    )


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


class _KernelLoss(torch.autograd.Function):
    """Autograd wrapper of a compiled backend's loss kernel.

    The forward pass computes the gradient along with the loss, so the backward pass is one
    multiplication.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        overlap_spec: OverlapSpec,
        backend: CompiledBackend,
    ) -> Tensor:
        """Compute the loss of ``(N, 4)`` boxes with ``backend``, and save its gradient."""
        loss, gradient = backend.compute_loss_and_gradient(
            overlap_spec, pred, target, weight, with_gradient=True
        )
        ctx.overlap_spec = overlap_spec
        ctx.save_for_backward(pred, target, weight, gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient with respect to ``pred``, and ``None`` for the other inputs."""
        pred, target, weight, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            # With create_graph=True the gradient must be differentiable, so use autograd.
            loss = eager.compute_loss(ctx.overlap_spec, pred, target.detach(), weight)
            (grad_pred,) = torch.autograd.grad(loss, pred, grad_loss, create_graph=True)
        else:
            grad_pred = gradient * grad_loss.unsqueeze(1)
        return grad_pred, None, None, None, None


def compute_pairwise_overlaps(overlap_spec: OverlapSpec, a: Tensor, b: Tensor) -> Tensor:
    """Validate the inputs and compute the overlap of every pair of boxes from two sets.

    Args:
        overlap_spec: Which overlap to compute.
        a: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``.
        b: Boxes in the same format, shape ``(M, 4)``.

    Returns:
        The overlaps, shape ``(N, M)``: float64 if ``a`` or ``b`` is, else float32.

    Raises:
        TypeError: If ``a`` or ``b`` is not a tensor of real numbers.
        ValueError: If ``a`` or ``b`` has the wrong shape, or they are on different devices.
    """
    check_boxes('a', a)
    check_boxes('b', b, reference=('a', a))
    dtype = get_compute_dtype(a, b)
    backend = dispatch.select_backend(a, needs_autograd=_requires_grad(a) or _requires_grad(b))
    return backend.compute_pairwise_overlaps(
        overlap_spec, cast_to_dtype(a, dtype), cast_to_dtype(b, dtype)
    )
