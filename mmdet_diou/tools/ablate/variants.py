"""Derives from the user's config the training config and the test configs of each loss."""

from __future__ import annotations

import ast
import copy
import tempfile
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from mmdet_diou.models.head_capabilities import get_head_capabilities
from mmdet_diou.tools.adapt.command import adapt_config
from mmdet_diou.tools.adapt.run_state import add_run_state_overrides
from mmdet_diou.tools.config.inspection import (
    ConfigNode,
    find_box_heads,
    find_detector,
    find_nms_test_cfg,
    get_type_name,
    list_metric_cfgs,
)
from mmdet_diou.tools.config.literals import render_literal
from mmdet_diou.tools.config.loading import list_custom_imports
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError

BASELINE = 'baseline'
NMS_NAMES = ('greedy', 'diou')
# In place of `NMS_NAMES`, for a detector without a configurable NMS
UNCHANGED_NMS = 'unchanged'
_REQUIRED_KEYS = (
    'train_cfg',
    'train_dataloader',
    'optim_wrapper',
    'test_cfg',
    'test_dataloader',
    'test_evaluator',
)
# What `mim train` and `mim test` add to the config that they save
_RUN_STATE_KEYS = ('work_dir', 'resume', 'launcher')
_COCO_IOU_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]

ConfigValues = dict[str, Any]  # a config with all of its bases merged, as built-in types


class Variant(NamedTuple):
    """One box loss with one weight: a row of the table, and a cell for each seed.

    Attributes:
        name: The value of ``--losses``, followed by the weight if ``--loss-weights`` set it.
        description: The class and the weight of each box loss.
        train_values: The config to train.
        test_values: The configs to test, by the name of the NMS.
    """

    name: str
    description: str
    train_values: ConfigValues
    test_values: dict[str, ConfigValues]


def build_base_values(cfg: Config, keeps_load_from: bool = False) -> ConfigValues:
    """Detach a config from the run that saved it, and make its evaluators report AP and AP75.

    Args:
        cfg: The user's config.
        keeps_load_from: Keep ``load_from`` even if it may be the result of an earlier run.

    Returns:
        The config of the baseline.

    Raises:
        UsageError: If the config cannot both train and test.
    """
    values = cfg.to_dict()
    if missing_keys := [key for key in _REQUIRED_KEYS if values.get(key) is None]:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'ablate trains and tests, but the config does not set {", ".join(missing_keys)}',
        )
    if not keeps_load_from:
        overrides = Overrides(cfg)
        add_run_state_overrides(overrides, None)
        if 'load_from' in overrides:
            values['load_from'] = None
    for key in _RUN_STATE_KEYS:
        values.pop(key, None)
    imports = list(dict.fromkeys([*list_custom_imports(cfg), 'mmdet_diou']))
    values['custom_imports'] = {**(values.get('custom_imports') or {}), 'imports': imports}
    for key in ('val_evaluator', 'test_evaluator'):
        for metric in list_metric_cfgs(values.get(key)):
            if metric.get('format_only') and key == 'test_evaluator':
                raise UsageError(
                    Reason.INVALID_ARGUMENT,
                    'test_evaluator has format_only=True, so it computes no metric; set '
                    'test_dataloader and test_evaluator to a labeled set',
                )
            metric.pop('outfile_prefix', None)  # each cell would overwrite that file
            if get_type_name(metric) == 'VOCMetric':
                metric['iou_thrs'] = _COCO_IOU_THRESHOLDS
    return values


def build_variants(
    base_values: ConfigValues, loss_names: Sequence[str], loss_weights: Sequence[float]
) -> list[Variant]:
    """Apply each loss, with each weight, and then each NMS.

    Args:
        base_values: The output of ``build_base_values``.
        loss_names: ``'baseline'``, which keeps the config's loss and weight, or values of
            ``adapt --loss``.
        loss_weights: The weights to try. If it is empty, each loss has the weight from ``adapt``.

    Returns:
        The variants, in the order of ``loss_names``.

    Raises:
        UsageError: If the detector does not support a loss.
    """
    variants = []
    for loss_name in loss_names:
        if loss_name == BASELINE:
            variants.append(_build_variant(loss_name, base_values))
            continue
        values = _adapt_values(base_values, loss=loss_name)
        if not loss_weights:
            variants.append(_build_variant(loss_name, values))
        for loss_weight in loss_weights:
            weighted_cfg = Config(copy.deepcopy(values))
            for loss in _find_box_losses(weighted_cfg):
                loss.cfg['loss_weight'] = loss_weight
            name = f'{loss_name}_w{loss_weight!r}'.removesuffix('.0')
            variants.append(_build_variant(name, weighted_cfg.to_dict()))
    return variants


def render_config(values: ConfigValues) -> str:
    """Render a config that depends on no other file and on no environment variable.

    Args:
        values: The config.

    Returns:
        Python source with one assignment per top-level key.

    Raises:
        UsageError: If a value has no Python source.
    """
    lines = []
    for key, value in values.items():
        line = f'{key} = {render_literal(value)}\n'
        try:
            names = {node.id for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Name)}
        except SyntaxError:
            names = None
        if names is None or not names <= {key, 'dict', 'set', 'float', 'range'}:
            raise UsageError(
                Reason.UNREADABLE_CONFIG,
                f'cannot copy {key} of the config, because it has a value that is not a literal; '
                'define classes in a module, and name it in custom_imports',
            )
        lines.append(line)
    return ''.join(lines)


def _build_variant(name: str, values: ConfigValues) -> Variant:
    cfg = Config(copy.deepcopy(values))
    try:
        find_nms_test_cfg(find_detector(cfg))
        test_values = {nms_name: _adapt_values(values, nms=nms_name) for nms_name in NMS_NAMES}
    except UsageError as error:
        if error.reason not in (Reason.NO_NMS, Reason.FIXED_NMS):
            raise
        test_values = {UNCHANGED_NMS: values}
    descriptions = map(_describe_loss, _find_box_losses(cfg))
    description = ', '.join(dict.fromkeys(descriptions)) or "the head's own loss"
    return Variant(name, description, values, test_values)


def _describe_loss(loss: ConfigNode) -> str:
    loss_weight = loss.get_option('loss_weight')
    return loss.cls.__name__ + (f' × {loss_weight:g}' if isinstance(loss_weight, Real) else '')


def _adapt_values(values: ConfigValues, **options: Any) -> ConfigValues:
    """Load the config that ``adapt`` writes with ``options``."""
    with tempfile.TemporaryDirectory() as directory:
        base_path, adapted_path = Path(directory, 'base.py'), Path(directory, 'adapted.py')
        base_path.write_text(render_config(values), encoding='utf-8')
        source = adapt_config(Config.fromfile(base_path), **options)
        adapted_path.write_text(source, encoding='utf-8')
        return Config.fromfile(adapted_path).to_dict()


def _find_box_losses(cfg: Config) -> list[ConfigNode]:
    return [
        loss
        for head in find_box_heads(find_detector(cfg))
        for key in get_head_capabilities(head.cls).box_losses
        for loss in head.get_children(key)
    ]
