"""Lets a detector predict a batch twice while its layers run once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn


@contextmanager
def reuse_forward_outputs(model: nn.Module) -> Iterator[None]:
    """Memoize ``forward`` of a detector's backbone, neck and heads within the block.

    An output is reused only for equal arguments, and only if neither it nor they have since been
    modified in place. Decoding and NMS are not part of ``forward``, so they always run.

    Args:
        model: A detector in evaluation mode.

    Yields:
        Once. The stored outputs are released when the block ends.
    """
    with ExitStack() as stack:
        for module in dict.fromkeys(_list_components(model)):
            stack.enter_context(mock.patch.object(module, 'forward', _memoize(module.forward)))
        yield


class _Call(NamedTuple):
    arguments: list
    output: Any
    state: list[tuple[int, int]]


def _list_components(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        if name == 'roi_head' or isinstance(child, nn.ModuleList):
            yield from _list_components(child)
        elif name != 'data_preprocessor':
            yield child


def _memoize(forward: Callable) -> Callable:
    calls: list[_Call] = []

    def run_forward(*args: Any, **kwargs: Any) -> Any:
        arguments = _flatten([args, kwargs])
        for call in calls:
            if (
                len(arguments) == len(call.arguments)
                and call.state == _get_state([call.arguments, call.output])
                and all(map(_is_equal, arguments, call.arguments))
            ):
                return call.output
        argument_state = _get_state(arguments)
        output = forward(*args, **kwargs)
        # `_get_state` cannot detect a change inside any other object.
        if all(
            item is None or isinstance(item, Tensor) or callable(item) for item in _flatten(output)
        ):
            calls.append(_Call(arguments, output, argument_state + _get_state(output)))
        return output

    return run_forward


def _flatten(value: Any) -> list:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _flatten(item)]
    return [value]


def _get_state(value: Any) -> list[tuple[int, int]]:
    """List the identity of each leaf, and the counter that an in-place operation increments."""
    return [(id(leaf), getattr(leaf, '_version', 0)) for leaf in _flatten(value)]


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or (first.dtype == second.dtype and torch.equal(first, second))
    is_scalar = first is None or isinstance(first, (int, float, str))
    return is_scalar and type(first) is type(second) and first == second
