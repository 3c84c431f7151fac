"""Inspects the methods that a user or another package has added to an MMDetection head."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from inspect import isfunction, unwrap
from types import CodeType, FunctionType, ModuleType

from mmdet_diou.models.head_capabilities import is_builtin


def list_names_by_custom_method(head_class: type) -> dict[str, set[str]]:
    """List the attributes and globals that each custom method of a head reads.

    Args:
        head_class: A head, whose built-in base classes and constructors are skipped.

    Returns:
        By ``Class.method``, the names that the method reads, either itself or through the custom
        methods and module-level functions that it refers to.
    """
    methods = {
        f'{cls.__name__}.{name}': function
        for cls in head_class.__mro__
        if not is_builtin(cls)
        for name, member in vars(cls).items()
        if name != '__init__' and (function := _get_custom_function(member))
    }
    return {name: _collect_names(method, head_class) for name, method in methods.items()}


def _get_custom_function(member: object) -> FunctionType | None:
    if isinstance(member, (classmethod, staticmethod)):
        member = member.__func__
    function = unwrap(member) if isfunction(member) else None
    return function if isfunction(function) and not is_builtin(function) else None


def _collect_names(method: FunctionType, head_class: type) -> set[str]:
    names = set()
    functions = [method]
    for function in functions:  # grows with each function that is referred to
        loaded_names = set(_iterate_loaded_names(function.__code__))
        # torchvision's function of this name takes no `nms` dict.
        if any(_is_from_torchvision(function.__globals__.get(name)) for name in loaded_names):
            loaded_names.discard('batched_nms')
        for name in sorted(loaded_names):
            names.add(name)
            for namespace in (function.__globals__, *map(vars, head_class.__mro__)):
                callee = _get_custom_function(namespace.get(name))
                if callee is not None and callee not in functions:
                    functions.append(callee)
    return names


def _is_from_torchvision(value: object) -> bool:
    """Check whether ``value`` is a module of torchvision, or its ``batched_nms``."""
    if isinstance(value, ModuleType):
        return value.__name__.partition('.')[0] == 'torchvision'
    is_batched_nms = isfunction(value) and value.__name__ == 'batched_nms'
    return is_batched_nms and value.__module__.startswith('torchvision.')


def _iterate_loaded_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname and instruction.opname.startswith('LOAD_'):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function or a comprehension
            yield from _iterate_loaded_names(constant)
