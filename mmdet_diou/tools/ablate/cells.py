"""A cell is one variant trained with one seed. This module names and reads its files."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmdet_diou.tools.compare.fingerprint import compute_digest
from mmdet_diou.utils.files import write_atomically

from .hook import METRICS_FILE_NAME, VALIDATION_FILE_NAME, RecordingHook, read_record
from .inputs import hash_input_files
from .variants import ConfigValues, Variant, render_config

TRAIN_STAGE = 'train'
_DIGEST_LENGTH = 12
_CHECKPOINT_PATTERN = re.compile(r'(?:epoch|iter)_(\d+)\.pth')
# MMEngine deletes the oldest checkpoint before it saves the next, so with 1 there could be none.
_MIN_KEPT_CHECKPOINTS = 2
_DEFAULT_CHECKPOINT_INTERVAL_ITERS = 1000


def get_test_stage(nms_name: str) -> str:
    """Get the name of the stage that tests a cell with one NMS."""
    return f'test_{nms_name}_nms'


@dataclass(frozen=True)
class Cell:
    """One training run and its tests. Each of these stages has a config, a log and a directory.

    Attributes:
        variant: The loss.
        seed: The random seed.
        directory: The directory of its files, whose name has a digest of all of its inputs.
    """

    variant: Variant
    seed: int
    directory: Path

    @property
    def label(self) -> str:
        """The name of the cell in messages."""
        return f'{self.variant.name}, seed {self.seed}'

    @property
    def completion_path(self) -> Path:
        """The file that names the final checkpoint, once training has ended."""
        return self.directory / 'trained.json'

    @property
    def failure_path(self) -> Path:
        """The file that describes why the last attempt failed."""
        return self.directory / 'failure.json'

    def get_config_path(self, stage: str) -> Path:
        """Get the config of a stage."""
        return self.directory / f'{stage}.py'

    def get_log_path(self, stage: str) -> Path:
        """Get the file with the output of a stage's processes."""
        return self.directory / f'{stage}.log'

    def get_metrics_path(self, nms_name: str) -> Path:
        """Get the file with the test metrics for one NMS."""
        return self.directory / get_test_stage(nms_name) / METRICS_FILE_NAME

    def has_outdated_directory(self) -> bool:
        """Check whether the same variant and seed have been run with other inputs."""
        prefix = self.directory.name[:-_DIGEST_LENGTH]
        return any(path != self.directory for path in self.directory.parent.glob(f'{prefix}*'))

    def write_configs(self) -> None:
        """Create the directory, with the config and the work directory of each stage."""
        values_by_stage = {TRAIN_STAGE: self.variant.train_values}
        for nms_name, values in self.variant.test_values.items():
            values_by_stage[get_test_stage(nms_name)] = values
        for stage, values in values_by_stage.items():
            (self.directory / stage).mkdir(parents=True, exist_ok=True)
            source = render_config(_add_hooks(_set_seed(values, self.seed)))
            write_atomically(self.get_config_path(stage), source)

    def read_metrics(self) -> dict[str, dict[str, float]]:
        """Read the metrics of the finished tests, by the name of the NMS."""
        return {
            nms_name: metrics
            for nms_name in self.variant.test_values
            if (metrics := read_record(self.get_metrics_path(nms_name)))
        }

    def read_validation(self) -> list[dict[str, Any]]:
        """Read the ``iteration``, ``epoch`` and ``metrics`` of each validation so far."""
        return read_record(self.directory / TRAIN_STAGE / VALIDATION_FILE_NAME) or []

    def read_failure(self) -> list[str] | None:
        """Read the stage at which the last attempt failed and the cause, or return ``None``."""
        return read_record(self.failure_path)

    def is_finished(self) -> bool:
        """Check whether every test has its metrics. The checkpoints may have been deleted."""
        return len(self.read_metrics()) == len(self.variant.test_values)

    def find_latest_checkpoint(self) -> Path | None:
        """Find the latest checkpoint, skipping one that an interrupt has truncated."""
        paths_by_step = {
            int(match[1]): path
            for path in (self.directory / TRAIN_STAGE).glob('*.pth')
            if (match := _CHECKPOINT_PATTERN.fullmatch(path.name)) and zipfile.is_zipfile(path)
        }
        return paths_by_step[max(paths_by_step)] if paths_by_step else None

    def find_final_checkpoint(self) -> Path | None:
        """Find the checkpoint with which training ended, if it has ended and the file is intact."""
        checkpoint = self.find_latest_checkpoint()
        is_final = checkpoint is not None and read_record(self.completion_path) == checkpoint.name
        return checkpoint if is_final else None


def plan_cells(
    variants: Sequence[Variant], num_seeds: int, world_size: int, work_dir: Path
) -> list[Cell]:
    """List the cells in the order in which they run: every variant with one seed, then the next.

    Args:
        variants: The variants of one config.
        num_seeds: The number of seeds, which count from 0.
        world_size: The number of training processes.
        work_dir: The output directory.

    Returns:
        The cells. A change to a cell's config, its input files or ``world_size`` gives it another
        directory, so earlier results are neither reused nor overwritten.
    """
    file_hashes = hash_input_files(variants[0].train_values)
    cells = []
    for seed in range(num_seeds):
        for variant in variants:
            configs = [
                sorted(_set_seed(values, seed).items())
                for values in (variant.train_values, *variant.test_values.values())
            ]
            digest = compute_digest(configs, file_hashes, world_size)[:_DIGEST_LENGTH]
            directory = work_dir / 'cells' / f'{variant.name}_seed{seed}_{digest}'
            cells.append(Cell(variant, seed, directory))
    return cells


def _set_seed(values: ConfigValues, seed: int) -> ConfigValues:
    return {**values, 'randomness': {**(values.get('randomness') or {}), 'seed': seed}}


def _add_hooks(values: ConfigValues) -> ConfigValues:
    """Add ``RecordingHook``, and save resumable checkpoints in the cell's own directory."""
    default_hooks = values.get('default_hooks') or {}
    train_cfg = values['train_cfg']
    if 'max_iters' in train_cfg and not train_cfg.get('max_epochs'):
        default_schedule = dict(by_epoch=False, interval=_DEFAULT_CHECKPOINT_INTERVAL_ITERS)
    else:
        default_schedule = dict(by_epoch=True, interval=1)
    checkpoint_hook = {'type': 'CheckpointHook', **(default_hooks.get('checkpoint') or {})}
    # An iteration-based loop is one epoch, so a hook that counts epochs saves only at its end.
    counts_single_epoch = checkpoint_hook.get('by_epoch', True) and not default_schedule['by_epoch']
    if counts_single_epoch or not default_hooks.get('checkpoint'):
        checkpoint_hook.update(default_schedule)
    checkpoint_hook.setdefault('max_keep_ckpts', _MIN_KEPT_CHECKPOINTS)
    # Their defaults save the last checkpoint, with the optimizer, as `_CHECKPOINT_PATTERN`.
    for key in ('out_dir', 'filename_tmpl', 'save_last', 'save_optimizer', 'save_param_scheduler'):
        checkpoint_hook.pop(key, None)
    # MMEngine imports a type that is a full name.
    recording_hook = dict(type=f'{RecordingHook.__module__}.{RecordingHook.__name__}')
    custom_hooks = [hook for hook in values.get('custom_hooks') or [] if hook != recording_hook]
    return {
        **values,
        'default_hooks': {**default_hooks, 'checkpoint': checkpoint_hook},
        'custom_hooks': [*custom_hooks, recording_hook],
    }
