"""How a patch is described and applied."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from inspect import getattr_static
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from mmdet_diou.postprocess.stock_methods import PATCHED_FUNCTIONS
from mmdet_diou.registry import SCOPE


class Patch(NamedTuple):
    """One attribute of MMDetection, mmcv or mmengine that the import replaces.

    Attributes:
        owner: The class or module that has the attribute.
        attribute: The name of the method or function.
        replacement: Called with the original function, followed by the arguments of the call.
        reason: Why the patch is needed, as a sentence for the documentation.
    """

    owner: type | ModuleType
    attribute: str
    replacement: Callable[..., Any]
    reason: str


def apply_patch(patch: Patch) -> None:
    """Replace one attribute, unless it is already replaced by ``patch``.

    Args:
        patch: The patch to apply. The original stays available as ``__wrapped__``, and the new
            function has the original's ``__globals__``.
    """
    is_classmethod = isinstance(getattr_static(patch.owner, patch.attribute), classmethod)
    attribute = getattr(patch.owner, patch.attribute)
    original = attribute.__func__ if is_classmethod else attribute
    # `wraps` copies this tuple to any later wrapper, including those of other packages.
    applied_patches = getattr(original, '_mmdet_diou_patches', ())
    if patch in applied_patches:
        return
    is_inherited = isinstance(patch.owner, type) and patch.attribute not in vars(patch.owner)
    target = _make_super_call(patch, original) if is_inherited and not is_classmethod else original
    patched = _make_wrapper(original, patch.replacement, target)
    vars(patched)['_mmdet_diou_patches'] = (*applied_patches, patch)
    PATCHED_FUNCTIONS.add(patched)
    if isinstance(patch.owner, ModuleType):
        _patch_imported_function(patch.attribute, original, patched)
    else:
        setattr(patch.owner, patch.attribute, classmethod(patched) if is_classmethod else patched)


def _make_wrapper(original: Callable, replacement: Callable, target: Callable) -> Callable:
    """Make a function that calls ``replacement`` on ``target``, with the metadata of ``original``.

    It also has the globals of ``original``, because other packages assign to a method's
    ``__globals__`` to intercept the functions that it calls.
    """

    # Not `functools.partial`, which `torch.compile` of torch 2.1 cannot trace.
    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        return replacement(target, *args, **kwargs)  # must not use a global name

    original_globals = getattr(original, '__globals__', globals())
    return wraps(original)(_copy_function(call_replacement, original_globals, original.__name__))


def _copy_function(function: Callable, namespace: dict[str, Any], name: str) -> Callable:
    """Copy a closure and its code object, by which ``torch.compile`` counts recompilations."""
    code = function.__code__.replace(co_name=name)
    return FunctionType(code, namespace, closure=function.__closure__)


def _make_super_call(patch: Patch, inherited: Callable) -> Callable:
    """Look up an inherited method at each call, which respects mixins and later replacements."""
    owner: Any = patch.owner

    def call_super(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(instance, owner):  # an unrelated class has copied the method
            return inherited(instance, *args, **kwargs)
        return getattr(super(owner, instance), patch.attribute)(*args, **kwargs)

    return call_super


def _patch_imported_function(name: str, original: Callable, patched: Callable) -> None:
    """Replace a function in every module that has imported it; later imports then get the patch."""
    for module_name, module in list(sys.modules.items()):
        # The lower layers of this package keep the original, so that they never call a patch.
        is_own_module = module_name.partition('.')[0] == SCOPE
        if not is_own_module and getattr(module, '__dict__', {}).get(name) is original:
            vars(module)[name] = patched


def add_precondition(check: Callable[..., None]) -> Callable[..., Any]:
    """Turn a check into a replacement that runs the check and then the original.

    Args:
        check: Called with the arguments of the patched method. It raises to reject the call.

    Returns:
        A function to use as ``Patch.replacement``, with the name of ``check``.
    """

    def run_after_check(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    return wraps(check)(_copy_function(run_after_check, globals(), check.__name__))


def find_overriding_subclasses(cls: type, method_name: str) -> list[type]:
    """Find the classes to patch so that no MMDetection subclass bypasses a method.

    Args:
        cls: The base class.
        method_name: The name of the method.

    Returns:
        ``cls``, followed by MMDetection's subclasses that override the method, sorted by name.
    """
    overriding = set()
    pending: list[type] = cls.__subclasses__()
    while pending:
        subclass = pending.pop()
        pending += subclass.__subclasses__()
        if method_name in vars(subclass) and subclass.__module__.startswith('mmdet.'):
            overriding.add(subclass)
    return [cls, *sorted(overriding, key=lambda subclass: subclass.__name__)]
