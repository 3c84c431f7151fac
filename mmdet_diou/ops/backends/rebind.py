"""Compiles the shared formulas for a backend by replacing their global names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType

from mmdet_diou.ops.formulas import arctangent, decay, geometry, gradient

FORMULA_MODULES = (geometry, gradient, arctangent, decay)


def rebind_formulas(
    module_name: str,
    primitives: Mapping[str, object],
    jit: Callable[[FunctionType], object],
    convert_constant: Callable[[float], object],
) -> ModuleType:
    """Build a module that holds a backend's version of every formula and constant.

    The formula modules are merged into one namespace, so their names must be distinct. Each
    function keeps its code, but looks up its global names in that namespace.

    Args:
        module_name: The name to register in ``sys.modules``, where Numba's cache looks it up.
        primitives: The backend's ``static_range``, and its version of each name that the formulas
            import from ``torch``, except ``atan2``, which ``arctangent`` defines.
        jit: Compiles a function.
        convert_constant: Converts a module-level number.

    Returns:
        The new module. Type checkers cannot verify its attributes.
    """
    formulas = sys.modules[module_name] = ModuleType(module_name)
    namespace = vars(formulas)
    for source_module in FORMULA_MODULES:
        for name, value in vars(source_module).items():
            if isinstance(value, (int, float)):
                namespace[name] = convert_constant(value)
            elif isinstance(value, FunctionType) and value.__module__ == source_module.__name__:
                namespace[name] = jit(FunctionType(value.__code__, namespace))
    namespace.update(primitives)
    return formulas
