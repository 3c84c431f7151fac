"""Lets mmengine read its own checkpoints on torch 2.6 and later, with ``weights_only`` on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.registry import PARAM_SCHEDULERS, Registry


def load_with_runner_globals(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """Run ``load_checkpoint``, allowing the plain data that a ``Runner`` saves for this call only.

    Returns:
        The content of the checkpoint.
    """
    if torch.__version__ < '2.6':  # a TorchVersion, which compares as a version
        return original(*args, **kwargs)
    # The context manager removes what it added, so it must not add what the user has allowed.
    allowed_globals = torch.serialization.get_safe_globals()
    missing_globals = [item for item in _list_runner_globals() if item not in allowed_globals]
    if getattr not in allowed_globals:
        missing_globals.append((_get_allowed_method, 'builtins.getattr'))
    with torch.serialization.safe_globals(missing_globals):
        return original(*args, **kwargs)


def _list_runner_globals() -> list[Any]:
    reconstructors: tuple[Any, ...] = np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    type_codes = '?U' + np.typecodes['AllInteger'] + np.typecodes['Float']
    return [
        *_collect_allowed_methods(),
        ConfigDict,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in type_codes},
        # NumPy 2 moved these functions, and a checkpoint may come from either version.
        *[
            (function, f'numpy.{core}.multiarray.{function.__name__}')
            for function in reconstructors
            for core in ('core', '_core')
        ],
    ]


def _collect_allowed_methods() -> dict[type, set[str]]:
    """Map each class to the names of its methods that a checkpoint may refer to.

    A scheduler's state is its ``__dict__``, which may hold a static method, as ``OneCycleLR``'s
    does. pickle saves it as an attribute of the class that defines it.
    """
    allowed_methods: dict[type, set[str]] = {HistoryBuffer: {'current', 'max', 'mean', 'min'}}
    for scheduler_class in _iterate_registered_classes(PARAM_SCHEDULERS):
        for base in scheduler_class.__mro__:
            names = {
                name
                for name, value in vars(base).items()
                if isinstance(value, staticmethod) and name != '__new__'
            }
            if names:
                allowed_methods[base] = names
    return allowed_methods


def _iterate_registered_classes(registry: Registry) -> Iterator[type]:
    yield from (entry for entry in registry.module_dict.values() if isinstance(entry, type))
    for child in registry.children.values():
        yield from _iterate_registered_classes(child)


def _get_allowed_method(owner: object, name: str) -> Callable:
    """Replace ``getattr``, through which a pickle refers to a method of a class."""
    if not isinstance(owner, type) or name not in _collect_allowed_methods().get(owner, ()):
        raise UnpicklingError(
            f'the checkpoint reads the attribute {name!r}, which is not plain data'
        )
    return getattr(owner, name)
