"""Applies each change to every config of one family, a directory of MMDetection's configs."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypedDict

from mmengine.config import Config

from mmdet_diou.tools.adapt.command import adapt_config
from mmdet_diou.tools.config.loading import get_mmdet_config_name, load_config
from mmdet_diou.tools.errors import UsageError

from .checks import check_model_builds, check_model_runs, load_adapted_config


class AdaptOptions(NamedTuple):
    """The values of ``--loss`` and ``--nms``."""

    loss: str | None = None
    nms: str | None = None


class ErrorRecord(TypedDict):
    """A ``UsageError`` in JSON form: the value of its ``Reason``, and its message."""

    reason: str
    message: str


class FamilyRecord(TypedDict):
    """The results of one family. Configs are identified by their ``mmdet::`` names.

    Attributes:
        usage_errors: By config and then by change, why ``adapt`` rejects it, or ``None``.
        executed_configs: By change, the config that passed ``check_model_runs`` with it.
        baseline_errors: By config, the error of a check that also fails without any change.
        failures: The config and error of each check that fails only after a change.
    """

    usage_errors: dict[str, dict[str, ErrorRecord | None]]
    executed_configs: dict[str, str]
    baseline_errors: dict[str, str]
    failures: list[str]


CHANGES = {
    'CIoU': AdaptOptions(loss='ciou'),
    'DIoU-NMS': AdaptOptions(nms='diou'),
    'FeatureNMS': AdaptOptions(nms='feature'),
}
_SMALL_MODEL_PATTERN = re.compile(r'r18|r50|tiny|nano|[-_]t[-_]|400MF|w18')


def examine_family(directory: Path) -> FamilyRecord:
    """Adapt and build every config of a family, and run one config for each change.

    Args:
        directory: A subdirectory of MMDetection's config directory.

    Returns:
        The results, which are JSON serializable.
    """
    record = FamilyRecord(usage_errors={}, executed_configs={}, baseline_errors={}, failures=[])
    built_models = set()
    for config_name in list_config_names(directory):
        try:
            base_cfg = load_config(config_name)
        except UsageError as error:
            record['usage_errors'][config_name] = dict.fromkeys(CHANGES, serialize_error(error))
            continue
        usage_errors = {
            change: _get_usage_error(base_cfg, options) for change, options in CHANGES.items()
        }
        record['usage_errors'][config_name] = usage_errors
        supported_changes = [change for change in CHANGES if not usage_errors[change]]
        for options, changes in _group_changes(supported_changes).items():
            adapted_cfg = load_adapted_config(base_cfg, *options)
            model_key = repr(adapted_cfg.model)
            if model_key not in built_models and _run_check(
                record, config_name, check_model_builds, adapted_cfg, base_cfg
            ):
                built_models.add(model_key)
            pending_changes = [name for name in changes if name not in record['executed_configs']]
            should_run = pending_changes and config_name not in record['baseline_errors']
            if should_run and _run_check(
                record, config_name, check_model_runs, adapted_cfg, base_cfg, *options
            ):
                record['executed_configs'].update(dict.fromkeys(pending_changes, config_name))
    return record


def list_config_names(directory: Path) -> list[str]:
    """List a family's configs, small models first, because only the first that passes is run."""
    config_paths = sorted(
        directory.rglob('*.py'),
        key=lambda path: (not _SMALL_MODEL_PATTERN.search(path.name), len(path.name), path),
    )
    return list(map(get_mmdet_config_name, config_paths))


def _group_changes(changes: list[str]) -> dict[AdaptOptions, list[str]]:
    """Map options to the changes that they cover. One config checks both CIoU and DIoU-NMS."""
    combined_options = AdaptOptions(
        loss='ciou' if 'CIoU' in changes else None, nms='diou' if 'DIoU-NMS' in changes else None
    )
    groups: dict[AdaptOptions, list[str]] = {}
    for change in changes:
        options = CHANGES[change] if change == 'FeatureNMS' else combined_options
        groups.setdefault(options, []).append(change)
    return groups


def _get_usage_error(cfg: Config, options: AdaptOptions) -> ErrorRecord | None:
    try:
        adapt_config(cfg, options.loss, options.nms)
    except UsageError as error:
        return serialize_error(error)
    return None


def serialize_error(error: UsageError) -> ErrorRecord:
    """Convert a ``UsageError`` to its JSON form."""
    return ErrorRecord(reason=error.reason.value, message=error.message)


def _run_check(
    record: FamilyRecord,
    config_name: str,
    check: Callable[..., None],
    adapted_cfg: Config,
    base_cfg: Config,
    *options: str | None,
) -> bool:
    """Return whether ``adapted_cfg`` passes. An error is a failure only if ``base_cfg`` passes."""
    error = capture_error(check, adapted_cfg, *options)
    if error and (baseline_error := capture_error(check, base_cfg)):
        record['baseline_errors'][config_name] = baseline_error
    elif error:
        record['failures'].append(f'{config_name}: {error}')
    return not error


def capture_error(check: Callable[..., None], cfg: Config, *options: str | None) -> str | None:
    """Run a check, and return its error as text, or ``None`` if it passes."""
    try:
        check(cfg, *options)
    except Exception as error:
        return f'{type(error).__name__}: {str(error).strip()}'
    return None
