from typing import ClassVar

import pytest
import torch
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel
from mmengine.runner import Runner


class NumberDataset(BaseDataset):
    def load_data_list(self):
        return [dict(number=number) for number in range(7)]


class RecordLoadedItem:
    loaded_items: ClassVar = []

    def __init__(self, stage):
        self.stage = stage

    def __call__(self, item):
        self.loaded_items.append((self.stage, item['number']))
        return dict(numbers=item['number'])


class LinearModel(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, numbers, mode):
        return dict(loss=self.weight * sum(numbers))


def run_training(work_directory, max_iters, sampler_type='InfiniteSampler', **options):
    """Train, and return the ``(stage, number)`` of each item that the pipeline has loaded."""
    RecordLoadedItem.loaded_items.clear()
    Runner(
        LinearModel(),
        str(work_directory),
        train_dataloader=dict(
            dataset=dict(
                type='RepeatDataset',
                times=1,
                dataset=dict(
                    type=NumberDataset, pipeline=[dict(type=RecordLoadedItem, stage='first')]
                ),
            ),
            sampler=dict(type=sampler_type),
            batch_size=2,
        ),
        train_cfg=dict(
            type='mmdet_diou.TwoStageTrainLoop',
            max_iters=max_iters,
            switch_iter=3,
            switch_pipeline=[dict(type=RecordLoadedItem, stage='second')],
        ),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False)),
        log_processor=dict(by_epoch=False),
        default_scope='mmdet',
        log_level='ERROR',
        randomness=dict(seed=1),
        **options,
    ).train()
    return list(RecordLoadedItem.loaded_items)


@pytest.mark.parametrize('resume_iter', [2, 3, 4])
def test_two_stage_loop_switches_once_and_resumes_without_reloading(tmp_path, resume_iter):
    uninterrupted = run_training(tmp_path / 'uninterrupted', 6)
    assert [stage for stage, _ in uninterrupted] == ['first'] * 6 + ['second'] * 6
    assert sorted(number for _, number in uninterrupted[:7]) == list(range(7))
    before_resume = run_training(tmp_path, resume_iter)
    assert before_resume + run_training(tmp_path, 6, resume=True) == uninterrupted


def test_two_stage_loop_requires_infinite_sampler(tmp_path):
    with pytest.raises(ValueError, match='InfiniteSampler'):
        run_training(tmp_path, 1, 'DefaultSampler')
