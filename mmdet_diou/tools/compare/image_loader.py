"""Loads the test images in the config's batches, and records the dataset index of each."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import cv2
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.runner import Runner
from torch.utils.data import Dataset

from mmdet_diou.tools.errors import Reason, UsageError

# The metainfo key of a sample's index. Neither `img_id` nor `sample_idx` is unique in a
# `ConcatDataset`.
IMAGE_INDEX_KEY = 'compare_image_index'
# Options of a data loader that do not affect its batches
_WORKER_KEYS = ('num_workers', 'persistent_workers', 'pin_memory', 'prefetch_factor', 'timeout')


def build_test_dataset(cfg: Config) -> BaseDataset:
    """Build the dataset of ``test_dataloader``, and read its annotations.

    Args:
        cfg: The config of the detector.

    Returns:
        The initialized dataset.

    Raises:
        UsageError: If there is no such dataset, or its options or files are invalid.
    """
    dataset_cfg = (cfg.get('test_dataloader') or {}).get('dataset')
    if not dataset_cfg:
        raise UsageError(Reason.INVALID_DATASET, 'the config has no test_dataloader.dataset')
    try:
        dataset = DATASETS.build(dataset_cfg)
        dataset.full_init()
    # MMDetection's datasets do not validate their files, and name none in an error.
    except (AssertionError, KeyError, OSError, TypeError, ValueError) as error:
        ann_files = [item.get('ann_file') for item in list_dataset_cfgs(dataset_cfg)]
        raise UsageError(
            Reason.INVALID_DATASET,
            f'cannot load test_dataloader.dataset with ann_file {", ".join(map(repr, ann_files))}: '
            f'{type(error).__name__}: {error}',
        ) from error
    return dataset


def list_dataset_cfgs(dataset_cfg: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List the configs inside any wrappers such as ``ConcatDataset``, or else ``dataset_cfg``."""
    children = dataset_cfg.get('datasets') or [dataset_cfg.get('dataset')]
    if not all(isinstance(child, Mapping) for child in children):
        return [dataset_cfg]
    return [item for child in children for item in list_dataset_cfgs(child)]


class ImageLoader:
    """Iterates over batches that contain each test image once.

    The batches are those of ``mim test``, because their padding affects the predictions. Images
    that its sampler skips follow in batches of one. Every data sample has ``IMAGE_INDEX_KEY``.

    Args:
        cfg: A config with a ``test_dataloader``.
        dataset: The dataset of that data loader.

    Attributes:
        dataset: The same dataset.
        batch_options: The config values that determine the batches.
    """

    def __init__(self, cfg: Config, dataset: BaseDataset) -> None:
        self.dataset = dataset
        self._dataloader_cfg = dict(cfg.test_dataloader)
        self._seed = (cfg.get('randomness') or {}).get('seed') or 0
        self._samples: dict[int, dict] = {}
        self.batch_options = dict(
            {key: value for key, value in cfg.test_dataloader.items() if key not in _WORKER_KEYS},
            seed=self._seed,
        )

    @cached_property
    def sampled_batches(self) -> list[list[int]]:
        """The dataset indices of each batch that ``mim test`` evaluates."""
        defaults = dict(sampler=dict(type='DefaultSampler', shuffle=False))
        dataloader = Runner.build_dataloader(
            {**defaults, **self._dataloader_cfg, 'dataset': self.dataset}, self._seed
        )
        batches = []
        # An evaluator discards the results beyond the size of the dataset.
        remaining_count = len(dataloader.dataset)
        for batch in dataloader.batch_sampler:
            batches.append([int(index) for index in batch[:remaining_count]])
            remaining_count -= len(batches[-1])
            if remaining_count == 0:
                break
        return batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[dict]:
        return self.load_batches(self.batches)

    def load_batches(self, batches: list[list[int]]) -> Iterator[dict]:
        """Load some of ``batches``, in order."""
        if not batches:
            return
        dataset = _IndexedDataset(self.dataset)
        options = dict(self._dataloader_cfg, dataset=dataset, persistent_workers=False)
        for key in ('batch_size', 'drop_last', 'num_batch_per_epoch'):
            options.pop(key, None)
        options.update(sampler=None, batch_sampler=batches)
        if options.get('num_workers'):
            dataset[0]  # so that `snapshot_sources` finds the modules that a transform imports
        iterator = iter(Runner.build_dataloader(options, self._seed))
        for image_inds in batches:
            try:
                batch = next(iterator)
            except Exception as error:
                # Stop the workers now. In the garbage collector, that waits for a timeout.
                traceback.clear_frames(error.__traceback__)
                del iterator
                # A worker's error has its traceback as the message, so raise it again from here.
                for index in image_inds:
                    dataset[index]
                raise
            for sample in batch['data_samples']:
                self._samples[sample.get(IMAGE_INDEX_KEY)] = _copy_annotations(sample)
            yield batch

    @property
    def has_samples(self) -> bool:
        """Whether every image has been loaded, as ``get_sample`` requires."""
        return len(self._samples) == len(self.dataset)

    def get_sample(self, image_index: int) -> dict:
        """Get an image's metainfo and boxes in the format of a metric, or ``{}`` until loaded."""
        return self._samples.get(image_index, {})

    def add_sample(self, image_index: int, sample: dict) -> None:
        """Store the output of ``get_sample`` for an image that another rank has loaded."""
        self._samples[image_index] = sample

    @cached_property
    def batches(self) -> list[list[int]]:
        """The dataset indices of each batch that is loaded."""
        remaining_inds = set(range(len(self.dataset)))
        batches = []
        for batch in self.sampled_batches:
            batches.append([index for index in dict.fromkeys(batch) if index in remaining_inds])
            remaining_inds.difference_update(batch)
        return [*filter(None, batches), *([index] for index in sorted(remaining_inds))]


class _IndexedDataset(Dataset):
    """Adds ``IMAGE_INDEX_KEY`` to each sample, and names the image in an error."""

    def __init__(self, dataset: BaseDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict:
        data_info = self.dataset.get_data_info(index)
        try:
            item = self.dataset[index]
        except (AssertionError, OSError, ValueError, cv2.error) as error:
            raise UsageError(
                Reason.INVALID_DATASET,
                f'cannot load the test image {data_info["img_path"]}: '
                f'{type(error).__name__}: {error}',
            ) from error
        sample = item['data_samples']
        # Outside of test mode, a dataset substitutes a random image if its pipeline returns `None`.
        key = 'img_id' if 'img_id' in sample and 'img_id' in data_info else 'img_path'
        if sample.get(key, data_info[key]) != data_info[key]:
            raise UsageError(
                Reason.INVALID_DATASET,
                f'the test dataset returned {key}={sample.get(key)!r} for the image '
                f'{data_info["img_path"]}; remove the transform that filters images from its '
                'pipeline',
            )
        sample.set_metainfo({IMAGE_INDEX_KEY: index})
        return item


def _copy_annotations(sample: DetDataSample) -> dict:
    """Copy a sample without its masks. The clones release the shared memory of a worker."""
    fields = sample.metainfo
    for name in ('gt_instances', 'ignored_instances'):
        instances = sample.get(name)
        if instances is not None and 'bboxes' in instances and 'labels' in instances:
            boxes = get_box_tensor(instances.bboxes)
            fields[name] = dict(bboxes=boxes.clone(), labels=instances.labels.clone())
    return fields
