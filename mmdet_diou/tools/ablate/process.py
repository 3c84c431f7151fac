"""Runs a launcher's process with its output in a log, and explains its failure."""

from __future__ import annotations

import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

_POLL_INTERVAL_SECONDS = 0.5
_TERMINATION_TIMEOUT_SECONDS = 30
_MAX_MESSAGE_LENGTH = 400
# The last line of a traceback, which torch.distributed prefixes with the rank
_EXCEPTION_PATTERN = re.compile(r'^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)', re.MULTILINE)


class StageError(Exception):
    """The training or a test of a cell failed."""


def run_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    log_path: Path,
    on_poll: Callable[[], None],
) -> None:
    """Run a command to its end. If this process is interrupted, terminate it first.

    Args:
        command: The program and its arguments.
        environment: Its environment variables.
        log_path: The file to which the command line, stdout and stderr are appended.
        on_poll: Called about twice a second.

    Raises:
        StageError: If the exit status is not 0. The message has the cause from the log.
    """
    with log_path.open('ab', buffering=0) as log:
        log.write(f'$ {shlex.join(command)}\n'.encode(errors='replace'))
        start_offset = log.tell()
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        while not _wait_for_exit(process, _POLL_INTERVAL_SECONDS):
            on_poll()
    finally:
        process.terminate()  # torchrun and srun forward it to their workers
        if not _wait_for_exit(process, _TERMINATION_TIMEOUT_SECONDS):
            process.kill()
    if process.returncode != 0:
        output = log_path.read_bytes()[start_offset:].decode(errors='replace')
        raise StageError(describe_failure(process.returncode, output))


def describe_failure(exit_status: int, output: str) -> str:
    """Describe in one line why a process failed.

    Args:
        exit_status: The ``returncode`` of the process, which is negative for a signal.
        output: Its stdout and stderr.

    Returns:
        The signal, the last exception other than torchrun's summary, or else the last line.
    """
    if exit_status < 0:
        return f'killed by signal {-exit_status}'
    exceptions = [
        line for line in _EXCEPTION_PATTERN.findall(output) if 'ChildFailedError' not in line
    ]
    if exceptions:
        return exceptions[-1].strip()[:_MAX_MESSAGE_LENGTH]
    last_lines = output.strip().splitlines()[-1:]
    return ': '.join([f'exit status {exit_status}', *last_lines])[:_MAX_MESSAGE_LENGTH]


def _wait_for_exit(process: subprocess.Popen, timeout: float) -> bool:
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        return False
    return True
