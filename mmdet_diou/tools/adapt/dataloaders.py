"""The overrides that put the user's dataset inside the wrappers of each data loader."""

from __future__ import annotations

import copy
import io
import math
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.dataset import BaseDataset

from mmdet_diou.tools.config.inspection import ConfigNode, get_type_name
from mmdet_diou.tools.config.literals import Expression
from mmdet_diou.tools.config.overrides import Overrides, remove_mmdet_scope
from mmdet_diou.tools.errors import Reason, UsageError

from .user_data import UserData

_LOADER_KEYS = ('train_dataloader', 'val_dataloader', 'test_dataloader')
# The options of the base config's dataset that do not depend on its files or its class
_INHERITED_KEYS = (
    '_scope_',
    'pipeline',
    'filter_cfg',
    'test_mode',
    'backend_args',
    'return_classes',
    'serialize_data',
    'lazy_init',
    'max_refetch',
)
_INPUTS_BY_TRANSFORM = dict(
    LoadPanopticAnnotations='panoptic segmentation maps',
    LoadProposals='precomputed proposals',
    LoadTextAnnotations='captions',
    RandomSamplingNegPos='grounding annotations in ODVG format',
    PackTrackInputs='videos',
)
# Each of these draws from the parts of a `ConcatDataset`.
_MULTI_SOURCE_SAMPLERS = (
    'MultiSourceSampler',
    'GroupMultiSourceSampler',
    'MultiDataSampler',
    'CustomSampleSizeSampler',
)


def list_dataset_nodes(cfg: Config, loader_key: str) -> list[ConfigNode]:
    """List the wrappers of a data loader from the outside in, and then its dataset.

    A ``ConcatDataset`` is replaced with its first part. The list is empty without a dataset.
    """
    nodes: list[ConfigNode] = []
    node = ConfigNode((loader_key,), cfg.get(loader_key) or {})
    while node.cfg.get('dataset'):
        node = ConfigNode((*node.key_path, 'dataset'), node.cfg['dataset'])
        while node.cfg.get('datasets'):
            node = ConfigNode((*node.key_path, 'datasets', 0), node.cfg['datasets'][0])
        nodes.append(node)
    return nodes


def list_transforms(cfg: Config, loader_key: str) -> list[ConfigNode]:
    """List the dicts in the pipelines of ``list_dataset_nodes``, at any depth."""
    return [
        transform
        for node in list_dataset_nodes(cfg, loader_key)
        for transform in node._replace(cfg=dict(pipeline=node.cfg.get('pipeline'))).iterate_nodes()
    ]


def get_color_type(cfg: Config) -> str:
    """Get the ``color_type`` with which a config loads its images."""
    transforms = (node.cfg for key in _LOADER_KEYS for node in list_transforms(cfg, key))
    return next((item['color_type'] for item in transforms if 'color_type' in item), 'color')


def lacks_training_prompts(cfg: Config) -> bool:
    """Check whether a model needs text that its training pipeline omits, as zero-shot ones do."""
    transforms = list_transforms(cfg, 'train_dataloader')
    has_text = any('text' in node.cfg.get('meta_keys', ()) for node in transforms)
    return bool(cfg.model.get('language_model')) and not has_text


def check_pipelines(cfg: Config, data: UserData) -> None:
    """Reject a config without data loaders, or with a pipeline that needs more than ``data`` has.

    Raises:
        UsageError: With the transform, and the input that it lacks.
    """
    if not any(list_dataset_nodes(cfg, key) for key in _LOADER_KEYS):
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR,
            '--data does not apply: the config has no data loader to take the pipelines from',
        )
    transforms = [node for key in _LOADER_KEYS for node in list_transforms(cfg, key)]
    for node in transforms:
        name = get_type_name(node.cfg)
        has_seg = node.cfg.get('with_seg')
        if inputs := _INPUTS_BY_TRANSFORM.get(name, has_seg and 'semantic segmentation maps'):
            raise UsageError(
                Reason.UNSUPPORTED_DETECTOR,
                f'--data does not apply: {name} in {node.key_path[0]} needs {inputs}',
            )
    for node in transforms:
        if (node.cfg.get('backend_args') or {}).get('backend', 'local') != 'local':
            raise UsageError(
                Reason.UNSUPPORTED_DETECTOR,
                f'--data is a local directory, but {node.key}.backend_args needs remote storage; '
                'set it to None in the base config',
            )
        split = data.train if node.key_path[0] == 'train_dataloader' else data.val
        if node.cfg.get('with_mask') and (problem := split.describe_missing_masks()):
            raise UsageError(
                Reason.INVALID_DATASET,
                f'the config needs instance masks ({node.key}.with_mask=True), but {problem}; '
                'choose a config that detects only boxes',
            )


def add_dataloader_overrides(
    overrides: Overrides, data: UserData, classes: Expression, split_path: Path | None
) -> None:
    """Replace the dataset of each data loader. The test loader gets the validation set.

    Args:
        overrides: The overrides to add to.
        data: The user's dataset.
        classes: The variable with the class names.
        split_path: The file that will store the split of an unsplit dataset. Without one, the
            config has only the seed.
    """
    cfg = overrides.base_cfg
    shared_options: dict[str, Any] = dict(
        data_root=overrides.define_variable('data_root', data.train.cfg['data_root']),
        metainfo=dict(classes=classes),
    )
    if split_path is not None:
        shared_options['split_file'] = overrides.define_variable('split_file', str(split_path))
    for loader_key in _LOADER_KEYS:
        is_training = loader_key == 'train_dataloader'
        # The same source lets the two loaders share one assignment.
        is_shared = not is_training and cfg.get(loader_key) == cfg.get('val_dataloader')
        nodes = list_dataset_nodes(cfg, 'val_dataloader' if is_shared else loader_key)
        if not nodes:
            continue
        dataset_cfg = (data.train if is_training else data.val).cfg | shared_options
        if split_path is not None:
            del dataset_cfg['split_seed']
        if not is_training and not nodes[-1].cfg.get('test_mode'):
            dataset_cfg['test_mode'] = True
        if cfg.model.get('language_model') and not nodes[-1].cfg.get('return_classes'):
            dataset_cfg['return_classes'] = True  # the class names are the prompt
        overrides.set_value((loader_key, 'dataset'), _wrap_dataset(overrides, nodes, dataset_cfg))
        if get_type_name(cfg[loader_key].get('sampler') or {}) in _MULTI_SOURCE_SAMPLERS:
            sampler = dict(_delete_=True, type='DefaultSampler', shuffle=is_training)
            overrides.set_value((loader_key, 'sampler'), sampler)


def _wrap_dataset(
    overrides: Overrides,
    nodes: list[ConfigNode],
    dataset_cfg: dict[str, Any],
    is_merged: bool = True,
) -> dict[str, Any]:
    """Build the override of ``nodes[0]``. With ``is_merged``, it inherits the base's keys."""
    node, *inner_nodes = nodes
    can_merge = 'datasets' not in node.key_path and (
        bool(inner_nodes) or not _has_stale_options(node, dataset_cfg)
    )
    value: dict[str, Any] = dict(_delete_=True) if is_merged and not can_merge else {}
    is_merged = is_merged and can_merge
    if inner_nodes:
        value['dataset'] = _wrap_dataset(overrides, inner_nodes, dataset_cfg, is_merged)
    else:
        value.update(dataset_cfg)
    if not is_merged:
        for key, item in remove_mmdet_scope(node.cfg).items():
            if key == 'pipeline':
                value[key] = overrides.get_base_expression((*node.key_path, key))
            elif item is not None and (inner_nodes or key in _INHERITED_KEYS):
                value.setdefault(key, item)
    return value


def _has_stale_options(node: ConfigNode, dataset_cfg: dict[str, Any]) -> bool:
    """Check whether merging ``dataset_cfg`` into ``node`` would keep a value of the old dataset."""
    return any(
        key not in dataset_cfg
        or (isinstance(value, dict) and not value.keys() <= dataset_cfg[key].keys())
        for key, value in node.cfg.items()
        if key not in _INHERITED_KEYS
    )


def count_iters_per_epoch(cfg: Config, data: UserData | None) -> int:
    """Count the training batches of one epoch on one GPU.

    Args:
        cfg: The base config, with a ``train_dataloader``.
        data: The dataset that replaces the config's own, if any.

    Returns:
        The number of batches, after the dataset's filter and its wrappers.

    Raises:
        UsageError: If ``filter_cfg`` or ``drop_last`` leaves no batch.
        OSError: If the config's own dataset is not readable.
    """
    loader = cfg['train_dataloader']
    if data is None:
        loader = copy.deepcopy(loader)
        for node in ConfigNode((), loader).iterate_nodes():
            if 'pipeline' in node.cfg:
                node.cfg['pipeline'] = [
                    dict(type='LoadImageFromFile', color_type=get_color_type(cfg))
                ]
        with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            dataset = DATASETS.build(loader['dataset'])
    else:
        dataset = _wrap_training_set(list_dataset_nodes(cfg, 'train_dataloader'), data)
    batch_size = loader.get('batch_size', 1)
    iter_count = (math.floor if loader.get('drop_last') else math.ceil)(len(dataset) / batch_size)
    if not iter_count:
        raise UsageError(
            Reason.INVALID_DATASET,
            f'train_dataloader has no batch: {len(dataset)} images pass its filter_cfg, and '
            f'batch_size={batch_size}',
        )
    return iter_count


def _wrap_training_set(nodes: list[ConfigNode], data: UserData) -> BaseDataset:
    """Apply the filter and the wrappers of ``nodes`` to the training set that is already loaded."""
    dataset = copy.copy(data.train.dataset)
    dataset.filter_cfg = nodes[-1].cfg.get('filter_cfg')
    dataset.data_list = dataset.filter_data()
    for node in reversed(nodes[:-1]):
        if len(dataset) and 'pipeline' not in node.cfg:  # one that mixes images keeps the length
            dataset = DATASETS.build({**node.cfg, 'dataset': dataset})
    return dataset
