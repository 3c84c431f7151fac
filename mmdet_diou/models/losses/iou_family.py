"""The four box losses as drop-in ``loss_bbox`` modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mmdet_diou.ops.backends.interface import OverlapSpec
from mmdet_diou.ops.box_losses import build_ciou_spec, compute_box_loss
from mmdet_diou.ops.formulas import geometry
from mmdet_diou.registry import MODELS, register_class
from mmdet_diou.utils.options import check_unknown_options, get_option_names
from mmdet_diou.utils.validation import check_choice, validate_number

_REDUCTIONS = ('none', 'mean', 'sum')
_AVG_FACTOR_EPS = torch.finfo(torch.float32).eps  # MMDetection's, for batches without positives


class IoUFamilyLoss(nn.Module):
    """Base class of the losses on decoded xyxy boxes, called like MMDetection's ``DIoULoss``.

    Args:
        eps: Has no effect. It is accepted because an override inherits it from the base config.
        reduction: ``'mean'``, ``'sum'`` or ``'none'``.
        loss_weight: The factor by which the loss is multiplied.
        **unknown: Any other option, which is an error.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option is out of range.
    """

    overlap_spec: OverlapSpec
    # The loss guard sets this for the first training steps, to see `pred`, `target` and `weight`.
    _input_observer: Callable[[Tensor, Tensor, Tensor | None], None] | None = None

    def __init__(
        self, eps: float = 1e-6, reduction: str = 'mean', loss_weight: float = 1.0, **unknown: Any
    ) -> None:
        super().__init__()
        check_unknown_options(type(self).__name__, unknown, get_option_names(type(self)))
        check_choice('reduction', reduction, _REDUCTIONS)
        self.eps = validate_number('eps', eps)
        self.reduction = reduction
        self.loss_weight = validate_number('loss_weight', loss_weight)

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Compute the weighted and reduced loss.

        Args:
            pred: Predicted xyxy boxes of shape ``(..., 4)``.
            target: Target xyxy boxes of the same shape.
            weight: Weights of shape ``(...)``, or ``(..., 4)`` to use their mean per box. A box of
                weight 0 contributes 0, whatever its coordinates.
            avg_factor: The divisor of the mean, instead of the number of boxes.
            reduction_override: The reduction for this call, instead of ``reduction``.
            **kwargs: Must be empty.

        Returns:
            A scalar, or a tensor of shape ``(...)`` for the reduction ``'none'``.

        Raises:
            TypeError: If ``kwargs`` is not empty.
            ValueError: If the shapes differ, or ``avg_factor`` is combined with ``'sum'``.
        """
        if kwargs:
            raise TypeError(f'{type(self).__name__} got unexpected arguments {sorted(kwargs)}')
        check_choice('reduction_override', reduction_override, (None, *_REDUCTIONS))
        reduction = reduction_override or self.reduction
        if reduction == 'sum' and avg_factor is not None:
            raise ValueError("avg_factor cannot be used with reduction='sum'")
        loss = compute_box_loss(self.overlap_spec, pred, target, weight)
        if self._input_observer is not None:
            self._input_observer(pred, target, weight)
        scale: float | Tensor = self.loss_weight
        if reduction == 'mean':
            scale /= max(loss.numel(), 1) if avg_factor is None else avg_factor + _AVG_FACTOR_EPS
        return (loss if reduction == 'none' else loss.sum()) * scale


@register_class(MODELS)
class IoULoss(IoUFamilyLoss):
    """The loss 1 − IoU on xyxy boxes. MMDetection's class of this name defaults to −log IoU.

    Args:
        eps: Has no effect. It is accepted because an override inherits it from the base config.
        reduction: ``'mean'``, ``'sum'`` or ``'none'``.
        loss_weight: The factor by which the loss is multiplied.
    """

    overlap_spec = OverlapSpec(geometry.IOU)


@register_class(MODELS)
class GIoULoss(IoUFamilyLoss):
    """The loss 1 − IoU + the fraction of the enclosing box that neither xyxy box covers.

    Args:
        eps: Has no effect. It is accepted because an override inherits it from the base config.
        reduction: ``'mean'``, ``'sum'`` or ``'none'``.
        loss_weight: The factor by which the loss is multiplied.
    """

    overlap_spec = OverlapSpec(geometry.GIOU)


@register_class(MODELS)
class DIoULoss(IoUFamilyLoss):
    """The loss 1 − IoU + ρ²/c² on xyxy boxes, Eq. 7 of the Distance-IoU paper.

    ρ is the distance of the centers, and c the diagonal of the enclosing box.

    Args:
        eps: Has no effect. It is accepted because an override inherits it from the base config.
        reduction: ``'mean'``, ``'sum'`` or ``'none'``.
        loss_weight: The factor by which the loss is multiplied.
    """

    overlap_spec = OverlapSpec(geometry.DIOU)


@register_class(MODELS)
class CIoULoss(IoUFamilyLoss):
    """The loss 1 − IoU + ρ²/c² + αv on xyxy boxes, Eq. 10 of the Distance-IoU paper.

    ρ is the distance of the centers, c the diagonal of the enclosing box, and v the difference of
    the aspect ratios. Its weight α is a constant in the gradient.

    Args:
        *args: ``eps``, ``reduction`` and ``loss_weight``, as in ``IoUFamilyLoss``.
        alpha_gate: α is 0 up to this IoU. The paper has no gate; MMDetection's is 0.5.
        aspect_gradient: ``'exact'``, or ``'paper'`` to drop the factor 1 / (w² + h²) from the
            gradient of v, as the authors do. That is only meaningful for coordinates in 0..1.
        **kwargs: The options of ``IoUFamilyLoss`` by name.
    """

    def __init__(
        self,
        *args: Any,
        alpha_gate: float | None = None,
        aspect_gradient: str = 'exact',
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.overlap_spec = build_ciou_spec(alpha_gate, aspect_gradient)
