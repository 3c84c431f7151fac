"""Connects the processes that a launcher has started, and reports a failure of one to all."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from mmengine import dist
from mmengine.config import Config

from mmdet_diou.tools.errors import Reason, UsageError

_Value = TypeVar('_Value')

LAUNCHERS = ('none', 'pytorch', 'slurm', 'mpi')
_BACKEND = 'gloo'  # the ranks exchange only CPU data, and gloo notices a killed peer at once
_PYTORCH_VARIABLES = ('RANK', 'WORLD_SIZE', 'LOCAL_RANK')
# The destroyed groups stay referenced. In torch 2.1, gloo's destructor joins its threads while it
# holds the GIL, and deadlocks if one still needs the GIL to free the tensors of the last exchange.
_destroyed_groups: list[object] = []


class RankGroup:
    """The processes that share the inference. Without a launcher, it is only this process.

    Every rank must call the same methods in the same order, inside a ``with`` block. An exception
    that leaves the block on one rank raises a ``UsageError`` in the next call on all others.

    Args:
        launcher: One of ``LAUNCHERS``.
        cfg: A config, whose ``env_cfg.dist_cfg`` applies apart from its ``backend``.
        device: The inference device.

    Attributes:
        rank: The index of this process, which is 0 until ``connect``.
        world_size: The number of processes, which is 1 until ``connect``.

    Raises:
        UsageError: If the launcher did not start this process, or requires a GPU.
    """

    def __init__(self, launcher: str, cfg: Config, device: torch.device) -> None:
        if launcher == 'pytorch' and not all(name in os.environ for name in _PYTORCH_VARIABLES):
            raise UsageError(
                Reason.INVALID_ARGUMENT,
                f'--launcher pytorch requires the variables {", ".join(_PYTORCH_VARIABLES)}; start '
                'it with `torchrun --nproc-per-node N --no-python mmdet-diou compare ...`',
            )
        if launcher not in ('none', 'pytorch') and device.type == 'cpu':
            raise UsageError(
                Reason.INVALID_ARGUMENT,
                f'--launcher {launcher} requires a GPU; on the CPU, use --launcher pytorch',
            )
        self.rank, self.world_size = 0, 1
        self._launcher = launcher
        self._device = device
        dist_cfg = (cfg.get('env_cfg') or {}).get('dist_cfg') or {}
        self._options: dict[str, Any] = dict(dist_cfg, backend=_BACKEND)
        self._needs_connection = launcher != 'none'
        self._is_connected = False

    def __enter__(self) -> RankGroup:
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if error is None:
                self.disconnect()
            elif isinstance(error, Exception):
                with suppress(UsageError):  # `error` is the one to report on this rank
                    self.connect()  # the other ranks would wait for that
                    self._exchange_values(None, f'{type(error).__name__}: {error}')
        finally:
            self._destroy_process_group()

    def connect(self) -> None:
        """Wait for all ranks. Until ``disconnect``, mmengine's samplers and metrics are sharded."""
        if not self._needs_connection:
            return
        self._needs_connection = False
        with self._report_connection_error():
            if self._device.type == 'cpu':  # `init_dist` always selects a GPU
                if self._options.get('timeout') is not None:
                    self._options['timeout'] = timedelta(seconds=self._options['timeout'])
                torch.distributed.init_process_group(**self._options)
            else:
                multiprocessing.get_start_method()  # fixes it, or `init_dist` would set "spawn"
                dist.init_dist(self._launcher, **self._options)
        self._is_connected = True
        self.rank, self.world_size = dist.get_dist_info()

    def disconnect(self) -> None:
        """Wait for all ranks, and then continue as an independent process."""
        self._exchange_values(None)
        self._destroy_process_group()

    def broadcast_value(self, value: _Value) -> _Value:
        """Return rank 0's ``value``, which should be small, on every rank."""
        return self._exchange_values(value)[0]

    def gather_values(self, value: _Value) -> list[_Value]:
        """Return the ``value`` of each rank on rank 0, and an empty list on the others."""
        if not self._is_connected:
            return [value]
        self._exchange_values(None)
        with self._report_connection_error():
            return dist.gather_object(value) or []

    def _exchange_values(self, value: _Value, error_message: str | None = None) -> list[_Value]:
        """Gather a value on every rank. A rank that has failed sends a message in its place."""
        if not self._is_connected:
            return [value]
        with self._report_connection_error():
            values, messages = zip(*dist.all_gather_object((value, error_message)))
        for rank, message in enumerate(messages):
            if message is not None:
                self._destroy_process_group()
                raise UsageError(Reason.INVALID_ARGUMENT, f'rank {rank} failed with {message}')
        return list(values)

    @contextmanager
    def _report_connection_error(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, RuntimeError) as error:  # `KeyError` for a variable of the launcher
            self._destroy_process_group()
            raise UsageError(
                Reason.INVALID_ARGUMENT,
                f'--launcher {self._launcher} cannot reach the other ranks, one of which may have '
                f'been killed: {type(error).__name__}: {error}',
            ) from error

    def _destroy_process_group(self) -> None:
        if self._is_connected:
            self._is_connected = False
            _destroyed_groups.append(torch.distributed.group.WORLD)
            torch.distributed.destroy_process_group()
