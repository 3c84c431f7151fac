"""The overrides of the values in a model that depend on its number of classes."""

from __future__ import annotations

from mmdet_diou.models import Retrofit
from mmdet_diou.tools.config.inspection import ConfigNode, get_type_name
from mmdet_diou.tools.config.literals import Expression, render_literal
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError

# Their classes are not the dataset's: objectness, stuff, and those of a pretraining task.
_SKIPPED_KEYS = frozenset({'rpn_head', 'semantic_head', 'backbone', 'teacher_config'})
_CLASS_COUNT_KEYS = ('num_classes', 'num_things_classes')


def add_class_overrides(overrides: Overrides, detector: ConfigNode, classes: Expression) -> None:
    """Set every class count of a detector, and resize the ``class_weight`` lists of its losses.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        classes: The variable with the class names.

    Raises:
        UsageError: If the count changes for a head with frozen weights, for CrowdDet's head, or
            for a loss whose ``class_weight`` differs between classes.
    """
    class_count = Expression(f'len({classes.source})', len(classes.value))
    for node in detector.iterate_nodes():
        if get_type_name(node.cfg) == 'MultiInstanceBBoxHead' and class_count.value > 1:
            raise UsageError(
                Reason.UNSUPPORTED_DETECTOR,
                f'--data has {class_count.value} classes, but {node.format_type()} needs a '
                'dataset of one class',
            )
        if _SKIPPED_KEYS.intersection(node.key_path):
            continue
        for key in _CLASS_COUNT_KEYS:
            base_count = node.get_option(key) if _is_head(node) else node.cfg.get(key)
            if base_count is None or base_count == class_count.value:
                continue
            if detector.cls is Retrofit or 'teacher_bbox_head' in node.key_path:
                raise UsageError(
                    Reason.FROZEN_DETECTOR,
                    f'--data has {class_count.value} classes, but {node.key} is frozen with '
                    f'{key}={base_count}; train that detector on the data first',
                )
            overrides.merge_value((*node.key_path, key), class_count)
            _add_class_weight_overrides(overrides, node, base_count, class_count)


def _is_head(node: ConfigNode) -> bool:
    """Check whether ``node`` is a head, whose class count may be a default of its constructor."""
    name = next(key for key in reversed(node.key_path) if isinstance(key, str))
    return name.endswith('_head') and 'type' in node.cfg


def _add_class_weight_overrides(
    overrides: Overrides, head: ConfigNode, base_count: int, class_count: Expression
) -> None:
    for node in head.iterate_nodes():
        weights = node.cfg.get('class_weight')
        if not isinstance(weights, (list, tuple)):
            continue
        if len(set(weights[:base_count])) != 1:
            raise UsageError(
                Reason.UNSUPPORTED_DETECTOR,
                f'--data has {class_count.value} classes, but {node.key}.class_weight weights the '
                f"base config's {base_count} classes individually; remove it from the base config",
            )
        class_weight, background_weight = list(weights[:1]), list(weights[base_count:])
        source = f'{render_literal(class_weight)} * {class_count.source}'
        if background_weight:
            source += f' + {render_literal(background_weight)}'
        value = class_weight * class_count.value + background_weight
        overrides.merge_value((*node.key_path, 'class_weight'), Expression(source, value))
