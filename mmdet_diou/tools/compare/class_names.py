"""Finds the class name of each label of a dataset, an evaluator and a detector.

``CocoDataset`` and ``CocoMetric`` number the classes in the order of their annotation file, and
ignore the order of ``metainfo.classes``. A detector has the labels of its training set.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset, Objects365V1Dataset, Objects365V2Dataset
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.dataset import BaseDataset

from mmdet_diou.datasets import CocoFolderDataset
from mmdet_diou.utils.coco import CocoCategory, read_coco_categories

from .image_loader import list_dataset_cfgs

ClassNames = tuple[Any, ...]  # indexed by label

_FILE_ORDER_LOADERS = (CocoDataset.load_data_list, Objects365V2Dataset.load_data_list)


def list_source_datasets(dataset: BaseDataset) -> list[BaseDataset]:
    """List, for each image of a dataset, the dataset inside any wrappers that it comes from."""
    if hasattr(dataset, 'datasets'):
        return [source for child in dataset.datasets for source in list_source_datasets(child)]
    if hasattr(getattr(dataset, 'dataset', None), 'get_data_info'):
        sources = list_source_datasets(dataset.dataset)
        inds = getattr(dataset, 'repeat_indices', range(len(dataset)))
        return [sources[index % len(sources)] for index in inds]
    return [dataset] * len(dataset)


def get_declared_names(dataset: BaseDataset) -> ClassNames:
    """Get the ``metainfo.classes`` of a dataset that is not a wrapper."""
    return tuple(dataset.metainfo.get('classes') or ())


def has_file_order(dataset: BaseDataset) -> bool:
    """Check whether the labels of a dataset depend on the ``categories`` of its annotation file."""
    return isinstance(dataset, CocoDataset) and not isinstance(dataset, CocoFolderDataset)


def find_dataset_names(dataset: BaseDataset) -> ClassNames:
    """Find the class name of each ``bbox_label`` of an initialized dataset that is no wrapper."""
    declared_names = get_declared_names(dataset)
    if has_file_order(dataset) and len(declared_names) > 1:
        names = {category.id: category.name for category in _read_categories(dataset.ann_file)}
        category_ids = getattr(dataset, 'cat_ids', ())
        if category_ids and all(category_id in names for category_id in category_ids):
            return tuple(names[category_id] for category_id in category_ids)
    return declared_names


def find_detector_names(
    cfg: Config, declared_names: ClassNames, test_names: ClassNames, num_classes: int | None
) -> ClassNames:
    """Find the class name of each label that a detector predicts.

    Args:
        cfg: The config of the detector.
        declared_names: The ``metainfo.classes`` of the test set.
        test_names: The names that the test set gives to the labels.
        num_classes: The number of classes of the detector's head, if it is known.

    Returns:
        The names of the training set if it is readable and has the test set's classes, and else
        ``test_names``. Any other names of ``declared_names`` follow.
    """
    if len(declared_names) < 2 and num_classes == 1:
        return declared_names
    names = _find_training_names(cfg)
    is_subset = set(names) <= set(declared_names)
    is_superset = set(names) >= set(declared_names) and len(names) == num_classes
    if not names or not (is_subset or is_superset):
        # If the test file lacks a class of the detector, its order says nothing about the labels.
        lacks_class = len(test_names) < len(declared_names) == num_classes
        names = declared_names if lacks_class else test_names
    return *names, *(name for name in declared_names if name not in names)


def map_labels(source_names: ClassNames, detector_names: ClassNames) -> np.ndarray:
    """Map the labels of a dataset or an annotation file to those of a detector.

    Args:
        source_names: The name of each label of the source.
        detector_names: The name of each label of the detector.

    Returns:
        The detector's label for each label of the source. A name that the detector lacks keeps its
        label if no other name of the source takes it, and else gets one that is never predicted.
    """
    labels_by_name: dict[Any, list[int]] = {}
    for label, name in enumerate(detector_names):
        labels_by_name.setdefault(name, []).append(label)
    labels = np.arange(len(source_names))
    occurrences: Counter = Counter()
    for label, name in enumerate(source_names):
        if matches := labels_by_name.get(name):
            # `CocoDataset` gives separate labels to categories that have the same name.
            labels[label] = matches[min(occurrences[name], len(matches) - 1)]
            occurrences[name] += 1
        elif label < len(detector_names) and detector_names[label] in source_names:
            labels[label] += max(len(detector_names), len(source_names))
    return labels


def order_like_coco(
    names_by_id: Sequence[tuple[Any, Any]], declared_names: ClassNames, sort_by_id: bool
) -> ClassNames:
    """Order class names as ``CocoDataset`` and ``CocoMetric`` do.

    Args:
        names_by_id: The id and the name of each category, in the order of the file.
        declared_names: The classes to keep.
        sort_by_id: Whether to sort the categories, as ``sort_categories=True`` does.

    Returns:
        The name of each label.
    """
    if sort_by_id:
        names_by_id = sorted(names_by_id, key=lambda item: (isinstance(item[0], str), item[0]))
    return tuple(name for _, name in names_by_id if name in declared_names)


def _find_training_names(cfg: Config) -> ClassNames:
    """Return the names of the training labels, or none if they are unknown or inconsistent."""
    dataset_cfg = (cfg.get('train_dataloader') or {}).get('dataset')
    if not isinstance(dataset_cfg, Mapping):
        return ()
    orders = set(map(_read_label_names, list_dataset_cfgs(dataset_cfg)))
    return orders.pop() if len(orders) == 1 else ()


def _read_label_names(dataset_cfg: Mapping[str, Any]) -> ClassNames:
    try:
        dataset = DATASETS.build(dict(dataset_cfg, lazy_init=True, pipeline=[]))
    except Exception:  # testing must not require a training set that can be built
        return ()
    if not has_file_order(dataset):
        return get_declared_names(dataset)
    load_data_list = type(dataset).load_data_list
    sort_by_id = load_data_list is Objects365V1Dataset.load_data_list
    if not sort_by_id and load_data_list not in _FILE_ORDER_LOADERS:
        return ()
    names_by_id = [(category.id, category.name) for category in _read_categories(dataset.ann_file)]
    return order_like_coco(names_by_id, get_declared_names(dataset), sort_by_id)


def _read_categories(path: str) -> list[CocoCategory]:
    """Read the categories of an annotation file. An unreadable file has none."""
    try:
        return read_coco_categories(path)
    except (OSError, ValueError):
        return []
