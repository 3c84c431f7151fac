"""Records a ``while`` loop, which PyTorch's ONNX exporters translate to the ``Loop`` operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmdet_diou.ops.backends.dispatch import is_compiling

# TorchScript needs tuples of a fixed length. It would export a list as an ONNX sequence.
State = tuple[Tensor, Tensor, Tensor, Tensor]
Constants = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def run_while_loop(
    should_continue: Callable[[State], Tensor],
    run_step: Callable[[State, Constants], State],
    state: State,
    constants: Constants,
) -> State:
    """Replace ``state`` with the result of ``run_step`` while ``should_continue`` is true.

    Args:
        should_continue: Returns a boolean scalar.
        run_step: Returns new tensors with the shapes and dtypes of the state.
        state: The initial state.
        constants: Every other tensor that ``run_step`` reads. It must not capture any.

    Returns:
        The final state.
    """
    if torch.jit.is_tracing():
        return _script_loop(should_continue, run_step, state, constants)(state, constants)
    if not is_compiling():
        while should_continue(state):
            state = run_step(state, constants)
        return state
    # `torch.while_loop` would first run Dynamo on both functions, to find the tensors they capture.
    count = len(state)
    return torch.ops.higher_order.while_loop(
        lambda *tensors: should_continue(tensors[:count]),
        lambda *tensors: run_step(tensors[:count], tensors[count:]),
        state,
        constants,
    )


def _script_loop(
    should_continue: Callable, run_step: Callable, state: State, constants: Constants
) -> Callable[[State, Constants], State]:
    """Trace both functions and script a loop around them; the tracer alone would unroll it."""
    jit: Any = torch.jit  # the type stubs of a new torch have no TorchScript
    native: Any = torch._C
    outer_trace = native._get_tracing_state()
    native._set_tracing_state(None)  # traces cannot be nested
    try:
        traced_condition = jit.trace(should_continue, (state,), check_trace=False)
        traced_step = jit.trace(run_step, (state, constants), check_trace=False)
    finally:
        native._set_tracing_state(outer_trace)

    def run_loop(state: State, constants: Constants) -> State:
        while bool(traced_condition(state)):
            state = traced_step(state, constants)
        return state

    return jit.script(run_loop)
