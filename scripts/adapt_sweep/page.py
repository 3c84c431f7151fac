"""Renders the records of the families as docs/detectors.md."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mmdet
from jinja2 import Template

from mmdet_diou.tools.errors import Reason

from .family import CHANGES, ErrorRecord, FamilyRecord
from .family_data import DataRecord

# With these reasons, the config has no box loss or NMS to replace.
_NOT_APPLICABLE_REASONS = (Reason.NO_BOX_LOSS, Reason.NO_NMS, Reason.NO_DETECTOR)
_REASON_DESCRIPTIONS = {
    Reason.UNREADABLE_CONFIG: "MMDetection's config does not load",
    Reason.NO_DETECTOR: "The model is not one of MMDetection's detectors",
    Reason.UNKNOWN_TYPE: "The model is not one of MMDetection's detectors",
    Reason.NO_BOX_LOSS: 'The head has no box loss',
    Reason.UNSUPPORTED_BOX_LOSS: 'The head requires a loss on encoded values',
    Reason.NO_NMS: 'The head runs no NMS',
    Reason.FIXED_NMS: "The head's NMS is hard-coded",
    Reason.FROZEN_DETECTOR: 'The tracker never trains its detector',
}


def render_page(records: Mapping[str, FamilyRecord], data_records: Mapping[str, DataRecord]) -> str:
    """Render the page that lists which changes each family supports.

    Args:
        records: The output of ``examine_family``, by family name.
        data_records: The output of ``examine_family_data``, by family name.

    Returns:
        The Markdown source of docs/detectors.md.
    """
    rows = []
    families_by_reason: dict[tuple[str, str], list[str]] = {}
    # The number of families, by change
    num_applicable = Counter[str]()
    num_supported = Counter[str]()
    num_executed = Counter[str]()
    for family_name, record in records.items():
        num_configs = len(record['usage_errors'])
        cells = [family_name, str(num_configs)]
        for change in CHANGES:
            reasons = [
                Reason(error['reason'])
                for errors_by_change in record['usage_errors'].values()
                if (error := errors_by_change[change])
            ]
            num_accepted = num_configs - len(reasons)
            was_executed = change in record['executed_configs']
            num_applicable[change] += num_accepted > 0 or any(
                reason not in _NOT_APPLICABLE_REASONS for reason in reasons
            )
            num_supported[change] += num_accepted > 0
            num_executed[change] += was_executed
            cells.append(_format_cell(num_accepted, num_configs, was_executed))
            if change != 'FeatureNMS':  # the page links to the list of its heads instead
                for description in {_REASON_DESCRIPTIONS[reason] for reason in reasons}:
                    families_by_reason.setdefault((change, description), []).append(family_name)
        data_record = data_records[family_name]
        num_accepted = list(data_record['usage_errors'].values()).count(None)
        cells.append(_format_cell(num_accepted, num_configs, bool(data_record['executed_config'])))
        rows.append(cells)

    configs_by_baseline_error: dict[str, list[str]] = {}
    for name, record in records.items():
        baseline_errors = data_records[name]['baseline_errors'] | record['baseline_errors']
        for config_name, message in baseline_errors.items():
            summary = ' '.join(message.split())[:110]
            configs_by_baseline_error.setdefault(summary, []).append(config_name)
    template = Path(__file__).with_name('detectors.md.jinja').read_text(encoding='utf-8')
    return Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        mmdet_version=mmdet.__version__,
        num_configs=sum(len(record['usage_errors']) for record in records.values()),
        num_failures=sum(
            len(records[name]['failures'] + data_records[name]['failures']) for name in records
        ),
        data=_summarize_data_records(data_records),
        changes=CHANGES,
        num_applicable=num_applicable,
        num_supported=num_supported,
        num_executed=num_executed,
        rows=rows,
        families_by_reason=sorted(families_by_reason.items()),
        configs_by_baseline_error=configs_by_baseline_error,
    )


def _summarize_data_records(records: Mapping[str, DataRecord]) -> dict[str, Any]:
    """Count the configs and families that ``--data`` accepts, and group the others by reason."""
    families_by_reason: dict[str, dict[str, None]] = {}
    for family_name, record in records.items():
        for error in filter(None, record['usage_errors'].values()):
            families_by_reason.setdefault(_describe_data_error(error), {})[family_name] = None
    accepted_counts = [list(item['usage_errors'].values()).count(None) for item in records.values()]
    return dict(
        num_configs=sum(accepted_counts),
        num_supported=sum(map(bool, accepted_counts)),
        num_executed=sum(bool(record['executed_config']) for record in records.values()),
        families_by_reason=sorted(families_by_reason.items()),
    )


def _describe_data_error(error: ErrorRecord) -> str:
    reason = Reason(error['reason'])
    if reason is Reason.FROZEN_DETECTOR:
        return "The teacher's classes are frozen"
    if match := re.search(r' needs ([^;]+)', error['message']):
        return f'The config needs {match[1]}'
    return _REASON_DESCRIPTIONS.get(reason, error['message'])


def _format_cell(num_accepted: int, num_configs: int, was_executed: bool) -> str:
    if not num_accepted:
        return 'no'
    support = 'yes' if num_accepted == num_configs else f'{num_accepted} of {num_configs}'
    return support if was_executed else f'{support}, not run'
