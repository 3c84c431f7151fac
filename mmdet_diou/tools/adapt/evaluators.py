"""The overrides that evaluate a detector against the user's validation set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from mmdet_diou.tools.config.inspection import get_type_name, list_metric_cfgs
from mmdet_diou.tools.config.overrides import Overrides, remove_mmdet_scope

from .user_data import UserData

# These take their ground truth from the dataset, so they need no change.
_PORTABLE_METRICS = ('CrowdMetric', 'VOCMetric', 'VOCRangeMetric')
_DEFAULT_PROPOSAL_NUMS = (100, 300, 1000)
_COCO_MAX_DETECTIONS = 100


def add_evaluator_overrides(overrides: Overrides, data: UserData, detection_limit: int) -> None:
    """Make the metrics read the dataset's annotations, and replace those tied to another dataset.

    Args:
        overrides: The overrides to add to.
        data: The user's dataset. For ``.odgt`` files, ``CrowdMetric`` is added.
        detection_limit: The number of detections per image that the metrics should count.
    """
    cfg = overrides.base_cfg
    max_objects_per_class = max(
        max(Counter(labels).values(), default=0) for labels in data.val.list_labels()
    )
    notes = []
    for key in ('val_evaluator', 'test_evaluator'):
        if not cfg.get(key):
            continue
        base_metrics = list_metric_cfgs(remove_mmdet_scope(cfg[key]))
        metrics = _convert_metrics(base_metrics, data, detection_limit)
        base_names, names = (list(map(get_type_name, items)) for items in (base_metrics, metrics))
        if len(metrics) > 1:
            overrides.set_value((key,), metrics)
        elif names == base_names and isinstance(cfg[key], Mapping) and 'metrics' not in cfg[key]:
            for name, value in metrics[0].items():
                if value != base_metrics[0].get(name):
                    overrides.set_value((key, name), value)
        else:
            overrides.set_value((key,), dict(_delete_=True, **metrics[0]))

        if removed_names := sorted(set(base_names) - set(names)):
            notes.append(f'{" and ".join(names)} replaces {", ".join(removed_names)}.')
            checkpoint_hook = (cfg.get('default_hooks') or {}).get('checkpoint') or {}
            if key == 'val_evaluator' and checkpoint_hook.get('save_best') not in (None, 'auto'):
                overrides.set_value(('default_hooks', 'checkpoint', 'save_best'), 'auto')
                overrides.set_value(('default_hooks', 'checkpoint', 'rule'), 'greater')
        if 'CocoMetric' in names and max_objects_per_class > _COCO_MAX_DETECTIONS:
            notes.append(
                f'Warning: a validation image has {max_objects_per_class} objects of one class, '
                f"but CocoMetric's mAP counts {_COCO_MAX_DETECTIONS} detections per image and "
                'class. Its mAP_50 and mAP_75 count them all.'
            )
    overrides.notes += dict.fromkeys(notes)


def _convert_metrics(
    base_metrics: list[dict[str, Any]], data: UserData, detection_limit: int
) -> list[dict[str, Any]]:
    metrics = [item for item in base_metrics if get_type_name(item) in _PORTABLE_METRICS]
    coco_metric = next((item for item in base_metrics if get_type_name(item) == 'CocoMetric'), None)
    if coco_metric is None and not metrics:
        has_segm = any('segm' in (item.get('metric') or ()) for item in base_metrics)
        coco_metric = dict(type='CocoMetric', metric=['bbox', 'segm'] if has_segm else 'bbox')
    if coco_metric is not None:
        metrics.insert(0, _convert_coco_metric(coco_metric, data, detection_limit))
    if data.is_odgt and 'CrowdMetric' not in map(get_type_name, metrics):
        metrics.insert(0, dict(type='mmdet_diou.CrowdMetric'))
    return metrics


def _convert_coco_metric(
    base_metric: dict[str, Any], data: UserData, detection_limit: int
) -> dict[str, Any]:
    metric = dict(base_metric)
    # Unlike pycocotools, the dataset matches classes by name and knows the split.
    if metric.get('ann_file'):
        metric['ann_file'] = None
    if metric.get('format_only'):
        metric['format_only'] = False
    if 'segm' in metric.get('metric', ()) and data.val.describe_missing_masks():
        metric['metric'] = 'bbox'  # such as BoxInst, which learns masks from boxes
    if detection_limit > max(metric.get('proposal_nums', _DEFAULT_PROPOSAL_NUMS)):
        *lower_limits, upper_limit = _DEFAULT_PROPOSAL_NUMS
        metric['proposal_nums'] = (*lower_limits, max(upper_limit, detection_limit))
    return metric
