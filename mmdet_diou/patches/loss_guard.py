"""Rejects a head that would pass encoded deltas to an IoU-family loss of this package.

Such a model trains without an error and learns little. ``reg_decoded_bbox`` does not reveal it in
general, so ``head_capabilities.py`` lists the methods of MMDetection that do it. A custom head may
call none of them, so the values that each loss receives in the first steps are checked too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from mmdet_diou.models import IoUFamilyLoss
from mmdet_diou.models.head_capabilities import declares_decoded_boxes, get_head_capabilities
from mmdet_diou.models.losses.encoded_pairs import count_encoded_pairs

from .patching import add_precondition

# Counting synchronizes the GPU, so it stops after the step in which a loss reaches this many pairs.
_MAX_CHECKED_PAIR_COUNT = 1000
_MAX_ENCODED_FRACTION = 1 / 3


@dataclass
class _LossMonitor:
    """Counts the pairs of encoded values that one loss of a head receives."""

    head_class: type
    loss_name: str
    loss: IoUFamilyLoss
    remedy: str
    encoded_count: int = 0
    pair_count: int = 0

    def record_inputs(self, pred: Tensor, target: Tensor, weight: Tensor | None) -> None:
        encoded_count, pair_count = count_encoded_pairs(pred, target, weight)
        self.encoded_count += encoded_count
        self.pair_count += pair_count

    def check_encoded_fraction(self) -> None:
        if self.encoded_count > _MAX_ENCODED_FRACTION * self.pair_count:
            raise ValueError(
                f'{self.head_class.__name__} passes encoded values to {type(self.loss).__name__} '
                f'as {self.loss_name} ({self.encoded_count} of {self.pair_count} pairs are '
                f'implausible as xyxy boxes): {self.remedy}; if they are boxes, set '
                'passes_boxes_to_loss = True on the class'
            )


# For each model that has computed a loss, the monitors that are still counting
_monitors_by_model: WeakKeyDictionary[nn.Module, list[_LossMonitor]] = WeakKeyDictionary()


def check_loss_inputs(
    original: Callable,
    model: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run ``forward``, and check what the IoU-family losses receive in the first training steps.

    Raises:
        ValueError: If a loss has received encoded values instead of xyxy boxes.
    """
    # The default differs between models. torch 2.1 cannot compile `kwargs.get`.
    mode = args[2] if len(args) > 2 else kwargs['mode'] if 'mode' in kwargs else None  # noqa: SIM401
    monitors = _get_monitors(model) if mode == 'loss' else None
    if not monitors:
        return original(model, *args, **kwargs)
    try:
        for monitor in monitors:
            monitor.loss._input_observer = monitor.record_inputs
        losses = original(model, *args, **kwargs)
    finally:
        for monitor in monitors:
            monitor.loss._input_observer = None
    for monitor in monitors:
        monitor.check_encoded_fraction()
    monitors[:] = [monitor for monitor in monitors if monitor.pair_count < _MAX_CHECKED_PAIR_COUNT]
    return losses


@add_precondition
def require_reg_decoded_bbox(head: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Raise a ``ValueError`` if ``head`` has an IoU-family loss but no ``reg_decoded_bbox``."""
    for loss_name in ('loss_bbox', 'loss_bbox_refine'):
        loss = getattr(head, loss_name, None)
        if _is_guarded_loss(head, loss) and not head.reg_decoded_bbox:
            raise ValueError(
                f'{type(head).__name__} would pass encoded deltas to {type(loss).__name__}, which '
                f'needs boxes: set reg_decoded_bbox=True next to its {loss_name}'
            )


@add_precondition
def reject_loss_on_encoded_values(head: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Raise a ``ValueError`` if one of the head's ``encoded_losses`` is an IoU-family loss."""
    capabilities = get_head_capabilities(type(head))
    _reject_iou_family_loss(head, capabilities.encoded_losses, capabilities.encoded_loss_hint)


@add_precondition
def reject_loss_with_pisa_reweighting(roi_head: Any, *args: Any, **kwargs: Any) -> None:
    """Raise a ``ValueError`` if ``carl`` or ``isr`` is combined with an IoU-family loss."""
    if roi_head.train_cfg.get('carl') is not None or roi_head.train_cfg.get('isr') is not None:
        hint = "keep its built-in loss, which PISA's `carl` and `isr` need"
        _reject_iou_family_loss(roi_head.bbox_head, ['loss_bbox'], hint)


def _is_guarded_loss(head: nn.Module, loss: object) -> bool:
    return isinstance(loss, IoUFamilyLoss) and not declares_decoded_boxes(type(head))


def _get_monitors(model: nn.Module) -> list[_LossMonitor]:
    monitors = _monitors_by_model.get(model)
    if monitors is None:
        monitors = _monitors_by_model[model] = [
            _LossMonitor(type(head), loss_name, loss, _get_remedy(head))
            for head in model.modules()
            for loss_name, loss in head.named_children()
            if isinstance(loss, IoUFamilyLoss) and not declares_decoded_boxes(type(head))
        ]
    return monitors


def _get_remedy(head: nn.Module) -> str:
    if getattr(head, 'reg_decoded_bbox', True):
        return 'decode the predictions and the targets before calling the loss'
    return 'set reg_decoded_bbox=True next to the loss'


def _reject_iou_family_loss(head: nn.Module, loss_names: Iterable[str], hint: str) -> None:
    for loss_name in loss_names:
        loss = getattr(head, loss_name, None)
        if _is_guarded_loss(head, loss):
            raise ValueError(
                f'{type(head).__name__} cannot take {type(loss).__name__} as {loss_name}, which '
                f'receives encoded values regardless of reg_decoded_bbox: {hint}'
            )
