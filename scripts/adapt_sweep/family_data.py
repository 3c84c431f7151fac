"""Applies ``--data`` and ``--epochs`` to every config of one family."""

from __future__ import annotations

import io
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TypedDict

from mmdet_diou.tools.adapt.dataloaders import lacks_training_prompts
from mmdet_diou.tools.adapt.user_data import UserData
from mmdet_diou.tools.config.loading import load_config
from mmdet_diou.tools.errors import UsageError

from .checks import check_model_runs, load_adapted_config
from .data_checks import EPOCH_COUNT, check_data_loads, check_runner_trains
from .family import ErrorRecord, capture_error, list_config_names, serialize_error

_MAX_RUN_ATTEMPTS = 3
_MISSING_PACKAGE_HINTS = ('not installed', 'pip install')


class DataRecord(TypedDict):
    """The results of one family. Configs are identified by their ``mmdet::`` names.

    Attributes:
        usage_errors: By config, why ``adapt`` rejects it, or ``None``.
        executed_config: The config that passed ``check_runner_trains``, if any.
        baseline_errors: By config, an error that it also has without any change.
        failures: The config and error of each other failed check.
    """

    usage_errors: dict[str, ErrorRecord | None]
    executed_config: str | None
    baseline_errors: dict[str, str]
    failures: list[str]


def examine_family_data(directory: Path, data: UserData) -> DataRecord:
    """Adapt every config of a family to a dataset and load its data, and train one of them.

    Args:
        directory: A subdirectory of MMDetection's config directory.
        data: The dataset of ``write_dataset``.

    Returns:
        The results, which are JSON serializable.
    """
    record = DataRecord(usage_errors={}, executed_config=None, baseline_errors={}, failures=[])
    attempt_count = 0
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        for config_name in list_config_names(directory):
            try:
                base_cfg = load_config(config_name)
                epochs = EPOCH_COUNT if base_cfg.get('train_dataloader') else None
                cfg = load_adapted_config(base_cfg, None, None, data=data, epochs=epochs)
            except UsageError as usage_error:
                record['usage_errors'][config_name] = serialize_error(usage_error)
                continue
            record['usage_errors'][config_name] = None
            error = capture_error(check_data_loads, cfg)
            baseline_error = None
            if error and any(hint in error for hint in _MISSING_PACKAGE_HINTS):
                baseline_error = error
            should_run = epochs and not (record['executed_config'] or lacks_training_prompts(cfg))
            if not error and should_run and attempt_count < _MAX_RUN_ATTEMPTS:
                attempt_count += 1
                if error := capture_error(check_runner_trains, cfg):
                    baseline_error = capture_error(check_model_runs, base_cfg)
                else:
                    record['executed_config'] = config_name
            if baseline_error:
                record['baseline_errors'][config_name] = baseline_error
            elif error:
                record['failures'].append(f'{config_name}: {error}')
    return record
