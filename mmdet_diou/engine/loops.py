"""A training loop whose data pipeline changes at a given step."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.runner import IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from mmdet_diou.registry import LOOPS, register_class
from mmdet_diou.utils.validation import validate_integer


class _PlaceholderIterator(Iterator):
    """Yields ``None`` endlessly, in place of mmengine's iterator over the data loader."""

    def __next__(self) -> None:
        return None

    def skip_iter(self, num_iters: int) -> None:
        """Do nothing. onedl-mmengine calls it on resuming, where mmengine calls ``next``."""


@register_class(LOOPS)
class TwoStageTrainLoop(IterBasedTrainLoop):
    """``IterBasedTrainLoop`` that switches to another data pipeline at a given iteration.

    On resuming, it skips the indices of past iterations without loading their images.

    Args:
        runner: The runner.
        dataloader: The config of the training data loader, with an ``InfiniteSampler`` and no
            ``batch_sampler``.
        switch_iter: The number of iterations with the dataset's own pipeline.
        switch_pipeline: The pipeline of the remaining iterations.
        **options: The options of ``IterBasedTrainLoop``, such as ``max_iters``.

    Raises:
        ValueError: If the dataset has no single pipeline, or the sampler is of another type.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: dict,
        switch_iter: int,
        switch_pipeline: list,
        **options: Any,
    ) -> None:
        self._switch_iter = validate_integer('switch_iter', switch_iter, low=0)
        self._dataloader_cfgs = dataloader, copy.deepcopy(dataloader)
        dataset = self._dataloader_cfgs[1]['dataset']
        while 'pipeline' not in dataset and 'dataset' in dataset:  # a wrapper such as RepeatDataset
            dataset = dataset['dataset']
        if 'pipeline' not in dataset:
            raise ValueError('TwoStageTrainLoop needs a dataset with one pipeline to replace')
        dataset['pipeline'] = switch_pipeline
        super().__init__(runner, dataloader, **options)
        if not isinstance(self.dataloader.sampler, InfiniteSampler):
            raise ValueError(
                "TwoStageTrainLoop needs sampler=dict(type='InfiniteSampler') and no batch_sampler"
            )
        # `run` draws from this, also for past iterations; `run_iter` loads the real batches.
        self.dataloader_iterator = _PlaceholderIterator()
        self._batches: Iterator | None = None

    def run_iter(self, data_batch: None) -> None:
        """Train on the next batch of the current stage.

        Args:
            data_batch: The placeholder that ``run`` draws from ``dataloader_iterator``.
        """
        if self._batches is None or self.iter == self._switch_iter:
            self._batches = self._build_batch_iterator()
        super().run_iter(next(self._batches))

    def _build_batch_iterator(self) -> Iterator:
        dataloader_cfg = self._dataloader_cfgs[self.iter >= self._switch_iter]
        runner = self.runner
        diff_rank_seed = runner._randomness_cfg.get('diff_rank_seed', False)
        self.dataloader: DataLoader = runner.build_dataloader(
            dataloader_cfg, runner.seed, diff_rank_seed
        )
        sampler: InfiniteSampler = self.dataloader.sampler
        sampler.indices = islice(
            sampler.indices, self.iter * dataloader_cfg.get('batch_size', 1), None
        )
        return iter(self.dataloader)
