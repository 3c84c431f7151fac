"""A runner that never leaves a truncated checkpoint or config."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from unittest import mock

from mmengine.fileio import LocalBackend
from mmengine.runner import Runner

from mmdet_diou.utils.files import write_atomically


class AtomicOutputRunner(Runner):
    """A ``Runner`` for a Python config that writes it and its checkpoints atomically."""

    def dump_config(self) -> None:
        """Write the config to the work directory, under the name of its file."""
        write_atomically(Path(self.work_dir, Path(self.cfg.filename).name), self.cfg.pretty_text)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint, with the arguments of ``Runner.save_checkpoint``."""
        with mock.patch.object(LocalBackend, 'put', _put_atomically):
            super().save_checkpoint(*args, **kwargs)


def _put_atomically(backend: LocalBackend, content: bytes, path: str | Path) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(path), content)
