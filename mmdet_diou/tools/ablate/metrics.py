"""Finds AP, AP50, AP75 and MR among the keys of an evaluator."""

from __future__ import annotations

from collections.abc import Sequence

from mmdet_diou.tools.errors import Reason, UsageError

# The keys of each metric in the evaluators of MMDetection and of this package, without the prefix
_KEYS_BY_NAME = {
    'AP': ('bbox_mAP', 'bbox_AP', 'AP'),
    'AP50': ('bbox_mAP_50', 'bbox_AP50', 'AP50'),
    'AP75': ('bbox_mAP_75', 'bbox_AP75', 'AP75'),
    'MR': ('MR', 'mMR'),
}


def select_metrics(requested_names: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Choose the columns of the report.

    Args:
        requested_names: The value of ``--metrics``. If it is empty, the columns are AP and AP75,
            with AP50 in place of a missing AP, or every key if the evaluator has none of these.
        keys: The evaluator's keys, such as ``'coco/bbox_mAP'``. Empty until a test has finished.

    Returns:
        The evaluator's key for each column name.

    Raises:
        UsageError: If the evaluator does not have a requested metric.
    """
    if not keys:
        return {}
    names = requested_names or ['AP' if find_key('AP', keys) else 'AP50', 'AP75']
    selection = {name: key for name in names if (key := find_key(name, keys))}
    if missing_names := [name for name in requested_names if name not in selection]:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--metrics {" ".join(missing_names)} is not among the metrics of test_evaluator: '
            f'{", ".join(keys)}; the finished cells are kept',
        )
    return selection or {key: key for key in keys}


def is_lower_better(key: str) -> bool:
    """Check whether an evaluator's key is a miss rate."""
    return key.rpartition('/')[2] in _KEYS_BY_NAME['MR']


def find_key(name: str, keys: Sequence[str]) -> str | None:
    """Find the key of a metric, which is named as in ``--metrics``, or return ``None``."""
    suffixes = _KEYS_BY_NAME.get(name, (name,))
    for key in keys:
        if key == name or key.rpartition('/')[2] in suffixes:
            return key
    # The `mAP` of VOCMetric is the mean over its thresholds, and that of CrowdHumanMetric is AP50.
    for key in keys:
        prefix, _, suffix = key.rpartition('/')
        has_all_thresholds = f'{prefix}/AP95' in keys
        if suffix == 'mAP' and name == ('AP' if has_all_thresholds else 'AP50'):
            return key
    return None
