"""Lets ``SSDHead`` predict: MMDetection 3.3.0 reads its ``loss_cls``, which it lacks."""

from __future__ import annotations

from typing import Any

from mmdet.models import SSDHead

from .patching import add_precondition


@add_precondition
def add_missing_loss_cls(head: SSDHead, *args: Any, **kwargs: Any) -> None:
    """Set ``head.loss_cls`` to ``None`` if the head has no such attribute."""
    # On the instance, because a class attribute would hide the submodule of a subclass.
    if not hasattr(head, 'loss_cls'):
        head.loss_cls = None
