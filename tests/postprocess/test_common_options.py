"""Subclasses of ``NMSEntry`` that override ``__call__``, in each form that a user may write."""

import re
from pathlib import Path

import mmcv.ops
import pytest
import torch
from mmengine.structures import InstanceData

from mmdet_diou import ops
from mmdet_diou.models import NMSEntry
from mmdet_diou.registry import NMS
from tests.utils import models


def keep_best_per_label(candidates, count=1):
    candidates = candidates[candidates.scores.argsort(descending=True)]
    return candidates[(candidates.labels[:, None] == candidates.labels).tril().sum(dim=1) <= count]


class WithoutConstructor(NMSEntry):
    def __call__(self, candidates):
        return keep_best_per_label(candidates)


class CallsSuperFirst(NMSEntry):
    def __call__(self, candidates):
        return keep_best_per_label(super().__call__(candidates))


class CallsSuperLast(NMSEntry):
    def __call__(self, candidates):
        return super().__call__(keep_best_per_label(candidates))


class ForwardsOptions(NMSEntry):
    def __init__(self, count=1, **options):
        super().__init__(**options)
        self.count = count

    def __call__(self, candidates):
        return keep_best_per_label(candidates, self.count)


class SkipsSuperConstructor(NMSEntry):
    def __init__(self, count=1):
        self.count = count

    def __call__(self, candidates):
        return keep_best_per_label(candidates, self.count)


class DropsOptions(WithoutConstructor):
    def __init__(self, **options):
        super().__init__()


class ExtendsUserEntry(SkipsSuperConstructor):
    def __init__(self, **options):
        super().__init__(count=2, **options)

    def __call__(self, candidates):
        return keep_best_per_label(super().__call__(candidates))


ENTRY_CLASSES = [
    WithoutConstructor,
    CallsSuperFirst,
    CallsSuperLast,
    ForwardsOptions,
    SkipsSuperConstructor,
    DropsOptions,
    ExtendsUserEntry,
]


def make_candidates():
    """Make four candidates with the same box, which any IoU threshold would reduce."""
    return InstanceData(
        bboxes=torch.tensor([[0.0, 0, 10, 10]] * 4),
        scores=torch.tensor([0.8, 0.9, 0.2, 0.5]),
        labels=torch.tensor([1, 1, 2, 3]),
    )


@pytest.mark.parametrize('entry_class', ENTRY_CLASSES)
@pytest.mark.parametrize(
    ('options', 'expected_inds'),
    [
        ({}, [1, 3, 2]),
        (dict(iou_threshold=0.5, split_thr=2, max_num=-1), [1, 3, 2]),
        (dict(max_num=2), [1, 3]),
        (dict(score_threshold=0.2), [1, 3]),
        (dict(class_agnostic=True), [1]),
        (dict(class_agnostic=True, score_threshold=1), []),
    ],
)
def test_subclass_gets_common_options(entry_class, options, expected_inds):
    candidates = make_candidates()
    expected = make_candidates()[torch.tensor(expected_inds, dtype=torch.long)]
    torch.testing.assert_close(entry_class(**options)(candidates).to_dict(), expected.to_dict())
    torch.testing.assert_close(candidates.to_dict(), make_candidates().to_dict())


@pytest.mark.parametrize(
    'entry_class', [WithoutConstructor, ForwardsOptions, SkipsSuperConstructor]
)
@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(max_nun=2), "has no option 'max_nun'.*Did you mean 'max_num'"),
        (dict(max_num='2'), '^max_num must'),
        (dict(score_threshold=2), '^score_threshold must'),
        (dict(class_agnostic='no'), '^class_agnostic must'),
    ],
)
def test_subclass_rejects_invalid_options(entry_class, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        entry_class(**options)


def test_subclass_receives_mmcv_option_that_it_declares():
    class WithThreshold(WithoutConstructor):
        def __init__(self, iou_threshold):
            self.threshold = iou_threshold

    assert WithThreshold(iou_threshold=0.3, max_num=1).threshold == 0.3


def test_subclass_with_function_gets_common_options():
    class WithFunction(NMSEntry):
        function = staticmethod(ops.greedy_nms)

    assert WithFunction(max_num=2)(make_candidates()).labels.tolist() == [1, 3]
    assert WithFunction(class_agnostic=True)(make_candidates()).labels.tolist() == [1]


def test_subclass_without_rule_is_rejected():
    with pytest.raises(TypeError, match='Empty must set function or override __call__'):
        type('Empty', (NMSEntry,), {})()


def test_subclass_rejects_candidates_without_required_field():
    entry_class = type('DepthNMS', (WithoutConstructor,), dict(required_field='depth'))
    with pytest.raises(ValueError, match='DepthNMS needs depth for each box'):
        entry_class()(make_candidates())


def test_subclass_must_return_every_field_when_class_agnostic():
    class DropsFields(NMSEntry):
        def __call__(self, candidates):
            return InstanceData(scores=candidates.scores, labels=candidates.labels)

    with pytest.raises(TypeError, match=r'DropsFields.__call__ must return candidates\[keep\]'):
        DropsFields(class_agnostic=True)(make_candidates())


@pytest.fixture
def _register_documented_entries(monkeypatch):
    monkeypatch.setattr(NMS, '_module_dict', dict(NMS.module_dict))
    page = (Path(__file__).parents[2] / 'docs/nms.md').read_text(encoding='utf-8')
    for example in re.findall(r'(?s)```python\n(.*?)```', page):
        exec(example, {})


@pytest.mark.usefixtures('_register_documented_entries')
@pytest.mark.parametrize(
    ('config', 'nms_key'), [(models.RETINANET, 'nms'), (models.FASTER_RCNN, 'rcnn.nms')]
)
def test_documented_subclass_runs_in_detector(config, nms_key):
    nms_cfg = dict(type='top_k_per_label', k=3, max_num=5)  # inherits `iou_threshold`
    model = models.build_detector(config, {f'test_cfg.{nms_key}': nms_cfg})
    models.run_train_step(model)
    for pred_instances in models.run_prediction(model):
        assert sorted(pred_instances.labels.bincount().tolist()) == [2, 3]


@pytest.mark.usefixtures('_register_documented_entries')
@pytest.mark.parametrize(
    ('nms_cfg', 'expected_inds'),
    [
        (dict(type='top_k', k=2), [1, 0]),
        (dict(type='top_k_per_label', k=1), [1, 3, 2]),
        (dict(type='top_k_per_label', k=2, class_agnostic=True), [1, 0]),
    ],
)
def test_documented_entries_run_in_batched_nms(nms_cfg, expected_inds):
    candidates = make_candidates()
    _, keep = mmcv.ops.batched_nms(candidates.bboxes, candidates.scores, candidates.labels, nms_cfg)
    assert keep.tolist() == expected_inds
