"""Reads and checks the dataset that ``--data`` names."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmcv.transforms import LoadImageFromFile
from mmdet.registry import DATASETS
from mmengine.dataset import BaseDataset

from mmdet_diou.datasets import OdgtDataset, describe_folder
from mmdet_diou.datasets.odgt import describe_odgt_directory
from mmdet_diou.tools.errors import Reason, UsageError


@dataclass(frozen=True)
class DataSplit:
    """The training or the validation set.

    Attributes:
        cfg: The config of the dataset, without a pipeline.
        dataset: The dataset, with its ``data_list`` unfiltered and not serialized.
    """

    cfg: dict[str, Any]
    dataset: BaseDataset

    def list_labels(self) -> list[list[int]]:
        """List the labels of the objects in each image, without the ignore regions."""
        return [
            [item['bbox_label'] for item in image['instances'] if not item['ignore_flag']]
            for image in self.dataset.data_list
        ]

    def describe_missing_masks(self) -> str | None:
        """State how many annotations have no mask, or return ``None`` if all have one."""
        instances = [item for image in self.dataset.data_list for item in image['instances']]
        missing_count = sum('mask' not in instance for instance in instances)
        if not missing_count:
            return None
        return (
            f'{missing_count} of {len(instances)} annotations in {self.dataset.ann_file} have no '
            'segmentation'
        )


@dataclass(frozen=True)
class UserData:
    """A dataset with its two splits."""

    train: DataSplit
    val: DataSplit

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their labels."""
        return self.train.cfg['metainfo']['classes']

    @property
    def is_unsplit(self) -> bool:
        """Whether both splits come from one annotation file."""
        return 'split' in self.train.cfg

    @property
    def is_odgt(self) -> bool:
        """Whether the annotations are in CrowdHuman's format."""
        return isinstance(self.train.dataset, OdgtDataset)

    def list_summary_lines(self) -> list[str]:
        """Describe the classes and the size of each split, and any class that a split lacks."""
        lines = [f'Classes ({len(self.classes)}): {_format_names(self.classes)}']
        for title, split in dict(Training=self.train, Validation=self.val).items():
            image_labels = split.list_labels()
            counts = Counter(label for labels in image_labels for label in labels)
            line = f'{title} set: {len(image_labels)} images, {counts.total()} objects'
            absent_names = [name for label, name in enumerate(self.classes) if not counts[label]]
            lines.append(
                line + (f', none of {_format_names(absent_names)}' if absent_names else '')
            )
        return lines


def read_user_data(
    directory: Path, split_seed: int = 0, odgt_box: str = 'visible', color_type: str = 'color'
) -> UserData:
    """Read the annotations of a dataset, and check them against its images.

    Args:
        directory: A directory in a layout of ``describe_folder``, or with ``.odgt`` files.
        split_seed: The seed with which a single annotation file is split.
        odgt_box: The ``box`` option of ``OdgtDataset``.
        color_type: The ``color_type`` with which the detector's pipeline loads images.

    Returns:
        The two splits. Their configs have an absolute ``data_root``.

    Raises:
        UsageError: If the layout is unknown, the annotations are invalid, an image is missing or
            corrupt, or a split has no objects.
    """
    root = Path(os.path.abspath(directory.expanduser()))
    if not root.is_dir():
        problem = 'is not a directory' if root.exists() else 'does not exist'
        raise UsageError(Reason.INVALID_DATASET, f'--data {directory} {problem}')
    try:
        dataset_cfgs = _describe_directory(root, odgt_box)
        if 'split' in dataset_cfgs[0]:
            for dataset_cfg in dataset_cfgs:
                dataset_cfg['split_seed'] = split_seed
        return UserData(*(_read_split(dataset_cfg, color_type) for dataset_cfg in dataset_cfgs))
    except (OSError, ValueError) as error:
        raise UsageError(Reason.INVALID_DATASET, f'--data: {error}') from error


def _describe_directory(root: Path, odgt_box: str) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        return describe_folder(root)
    except FileNotFoundError as error:
        if not any(root.glob('*.odgt')):
            raise FileNotFoundError(f'{error}; or .odgt files') from None
    return describe_odgt_directory(root, odgt_box)


def _read_split(dataset_cfg: dict[str, Any], color_type: str) -> DataSplit:
    pipeline = [LoadImageFromFile(color_type=color_type)]
    dataset = DATASETS.build(dict(dataset_cfg, pipeline=pipeline, serialize_data=False))
    paths = [image['img_path'] for image in dataset.data_list]
    if missing_paths := [path for path in paths if not os.path.exists(path)]:
        raise FileNotFoundError(
            f'{len(missing_paths)} of {len(paths)} images of {dataset.ann_file} do not exist, '
            f'such as {missing_paths[0]}'
        )
    split = DataSplit(dataset_cfg, dataset)
    if not any(split.list_labels()):
        suffix = f' in split={dataset_cfg["split"]!r}' if 'split' in dataset_cfg else ''
        raise ValueError(f'{dataset.ann_file} has no objects{suffix}')
    return split


def _format_names(names: list[str] | tuple[str, ...], max_count: int = 10) -> str:
    suffix = f' and {len(names) - max_count} more' if len(names) > max_count else ''
    return ', '.join(map(repr, names[:max_count])) + suffix
