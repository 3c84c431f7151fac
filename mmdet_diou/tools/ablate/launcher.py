"""Builds the commands that run MMDetection's ``train.py`` and ``test.py``, as ``mim`` does."""

from __future__ import annotations

import argparse
import os
import random
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mmdet_diou.tools.config.loading import MMDET_CONFIG_DIRECTORY
from mmdet_diou.tools.errors import Reason, UsageError

MMDET_TOOL_DIRECTORY = MMDET_CONFIG_DIRECTORY.with_name('tools')
_PORT_RANGE = (20000, 30000)


def add_launcher_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the launcher options of ``mim train`` to a parser."""
    group = parser.add_argument_group('launcher options, as in mim train')
    group.add_argument('-l', '--launcher', choices=('none', 'pytorch', 'slurm'), default='none')
    group.add_argument(
        '-G', '--gpus', type=int, default=1, help='GPUs per cell; 0 for the CPU (default: 1)'
    )
    group.add_argument('--port', type=int, help='for distributed runs (default: a random one)')
    group.add_argument('-g', '--gpus-per-node', type=int, help='for Slurm')
    group.add_argument('-c', '--cpus-per-task', type=int, default=2, help='for Slurm (default: 2)')
    group.add_argument('-p', '--partition', help='for Slurm')
    group.add_argument('--srun-args', help='for Slurm, as in --srun-args="--time=8:00:00"')


@dataclass(frozen=True)
class Launcher:
    """The launcher options, each named as on the command line.

    ``import_paths`` are directories to put first on the ``PYTHONPATH`` of each process.

    Raises:
        UsageError: If the options conflict.
    """

    launcher: str = 'none'
    gpus: int = 1
    port: int | None = None
    gpus_per_node: int | None = None
    cpus_per_task: int = 2
    partition: str | None = None
    srun_args: str | None = None
    import_paths: Sequence[str] = ()

    def __post_init__(self) -> None:
        if problem := self._find_conflict():
            raise UsageError(Reason.INVALID_ARGUMENT, problem)

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, import_paths: Sequence[str]) -> Launcher:
        """Read the options that ``add_launcher_arguments`` added."""
        options: dict[str, Any] = dict(vars(args), import_paths=import_paths)
        return cls(**{field.name: options[field.name] for field in fields(cls)})

    @property
    def world_size(self) -> int:
        """The number of training processes, by which the total batch size is multiplied."""
        return max(self.gpus, 1)

    def check_executables(self) -> None:
        """Check that the programs of ``build_command`` exist.

        Raises:
            UsageError: If MMDetection's scripts or ``srun`` are missing.
        """
        if not (MMDET_TOOL_DIRECTORY / 'train.py').is_file():
            raise UsageError(
                Reason.INVALID_ARGUMENT,
                f'{MMDET_TOOL_DIRECTORY / "train.py"} does not exist; reinstall MMDetection',
            )
        if self.launcher == 'slurm' and shutil.which('srun') is None:
            raise UsageError(Reason.INVALID_ARGUMENT, '--launcher slurm requires srun on PATH')

    def build_command(
        self, script_name: str, arguments: Sequence[str | Path], job_name: str
    ) -> tuple[list[str], dict[str, str]]:
        """Build the command that runs one of MMDetection's scripts.

        Args:
            script_name: ``'train.py'`` or ``'test.py'``.
            arguments: The script's arguments, without ``--launcher``.
            job_name: The name of the Slurm job, unless ``srun_args`` has one.

        Returns:
            The command, and its environment variables.
        """
        port = self.port or random.SystemRandom().randint(*_PORT_RANGE)
        prefix = [sys.executable]
        if self.launcher == 'pytorch':
            prefix += ['-m', 'torch.distributed.run']
            prefix += [f'--nproc_per_node={self.gpus}', f'--master_port={port}']
        elif self.launcher == 'slurm':
            prefix = [*self._build_srun_prefix(job_name), sys.executable, '-u']
        script = MMDET_TOOL_DIRECTORY / script_name
        command = [*prefix, str(script), *map(str, arguments), '--launcher', self.launcher]
        environment = dict(os.environ, MASTER_PORT=str(port), PYTHONUNBUFFERED='1')
        if self.import_paths:
            paths = [*map(os.path.abspath, self.import_paths), os.environ.get('PYTHONPATH')]
            environment['PYTHONPATH'] = os.pathsep.join(filter(None, paths))
        if self.gpus == 0:
            environment['CUDA_VISIBLE_DEVICES'] = '-1'
        return command, environment

    def _build_srun_prefix(self, job_name: str) -> list[str]:
        extra_arguments = shlex.split(self.srun_args or '')
        if not any(argument.startswith(('--job-name', '-J')) for argument in extra_arguments):
            extra_arguments.append(f'--job-name={job_name}')
        return [
            'srun',
            '-p',
            str(self.partition),
            f'--gres=gpu:{self.gpus_per_node}',
            f'--ntasks={self.gpus}',
            f'--ntasks-per-node={self.gpus_per_node}',
            f'--cpus-per-task={self.cpus_per_task}',
            '--kill-on-bad-exit=1',
            *extra_arguments,
        ]

    def _find_conflict(self) -> str | None:
        min_gpus = 0 if self.launcher == 'none' else 1
        if self.gpus < min_gpus:
            return f'--gpus {self.gpus} must be at least {min_gpus} with --launcher {self.launcher}'
        if self.launcher == 'none' and self.gpus > 1:
            return f'--gpus {self.gpus} requires --launcher pytorch or --launcher slurm'
        if self.port is not None and not 0 < self.port < 2**16:
            return f'--port {self.port} must be from 1 to 65535'
        if self.launcher != 'slurm':
            if self.partition or self.gpus_per_node or self.srun_args:
                return '--partition, --gpus-per-node and --srun-args require --launcher slurm'
            return None
        if self.partition is None or self.gpus_per_node is None:
            return '--launcher slurm requires --partition and --gpus-per-node'
        try:
            shlex.split(self.srun_args or '')
        except ValueError as error:
            return f'cannot parse --srun-args {self.srun_args!r}: {error}'
        return None
