"""Detects user code in the methods that the fast paths of this package bypass."""

from __future__ import annotations

import sys
from collections.abc import Callable
from weakref import WeakSet

from .nms_config import MMCV_NMS_MODULE

# The functions that `mmdet_diou.patches` has installed, each with its original as `__wrapped__`
PATCHED_FUNCTIONS: WeakSet[Callable] = WeakSet()


def uses_stock_method(instance: object, owner: type, name: str) -> bool:
    """Check that nothing but this package overrides, replaces or wraps a method of MMDetection.

    Args:
        instance: A head or a coder.
        owner: The MMDetection class that defines the method.
        name: The name of the method.

    Returns:
        Whether ``instance`` has the method as the source of ``owner`` defines it.
    """
    function = getattr(getattr(instance, name, None), '__func__', None)
    return function is vars(owner)[name] and is_stock_function(function, owner)


def is_stock_function(function: Callable, owner: type) -> bool:
    """Return whether ``function``, without this package's patches, is from ``owner``'s module."""
    while function in PATCHED_FUNCTIONS:
        function = function.__wrapped__  # type: ignore[attr-defined]
    return getattr(function, '__globals__', None) is vars(sys.modules[owner.__module__])


def is_batched_nms_replaced(method: Callable) -> bool:
    """Return whether the module of ``method`` has another ``batched_nms`` than mmcv's."""
    batched_nms = MMCV_NMS_MODULE.batched_nms
    return getattr(method, '__globals__', {}).get('batched_nms', batched_nms) is not batched_nms
