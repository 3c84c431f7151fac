import pickle
from inspect import signature

import numpy as np
import pytest
import torch
from mmdet.registry import PARAM_SCHEDULERS
from mmengine.config import Config
from mmengine.logging import HistoryBuffer
from mmengine.model import BaseModel
from mmengine.optim import OneCycleParamScheduler, StepLR
from mmengine.runner import CheckpointLoader, Runner, checkpoint

requires_weights_only_default = pytest.mark.skipif(
    torch.__version__ < '2.6', reason='needs torch 2.6'
)
IS_ONEDL = hasattr(checkpoint, '_safe_torch_load')
SCHEDULER_OPTIONS = dict(
    param_name='lr',
    step_size=2,
    milestones=[1, 3],
    gamma=0.9,
    eta_min=0.01,
    eta_max=0.1,
    periods=[2, 4],
    restart_weights=[1, 0.5],
)


class LinearModel(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, numbers, mode):
        return dict(loss=self.weight * sum(numbers))


class UserScheduler(StepLR):
    @staticmethod
    def compute_decay(step):
        return 0.5**step


class CallOnUnpickle:
    def __init__(self, function, *args):
        self.function = function
        self.args = args

    def __reduce__(self):
        return self.function, self.args


@requires_weights_only_default
def test_checkpoint_loader_allows_runner_history_only_during_call(tmp_path):
    path = str(tmp_path / 'a.pth')
    torch.save(dict(loss=HistoryBuffer([1.0, 3.0], [1, 1]), best=np.float32(0.5)), path)
    content = CheckpointLoader.load_checkpoint(path)
    assert content['loss'].statistics('mean') == 2 and content['best'] == 0.5
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)


@requires_weights_only_default
@pytest.mark.skipif(IS_ONEDL, reason="onedl's loader turns weights_only off itself")
@pytest.mark.parametrize(
    'content',
    [
        CallOnUnpickle(print, 'ran'),
        CallOnUnpickle(getattr, HistoryBuffer, '__init__'),
        CallOnUnpickle(getattr, OneCycleParamScheduler, '__init__'),
        CallOnUnpickle(getattr, [], 'append'),
        UserScheduler.compute_decay,
    ],
)
def test_checkpoint_loader_rejects_other_globals(tmp_path, content):
    torch.save(content, tmp_path / 'a.pth')
    with pytest.raises(pickle.UnpicklingError, match=r'print|not plain data|UserScheduler'):
        CheckpointLoader.load_checkpoint(str(tmp_path / 'a.pth'))


@pytest.fixture
def _forbid_unrestricted_load(monkeypatch):
    """Fail where onedl's loader would fall back to ``weights_only=False``."""
    original_load = torch.load

    def load_restricted(*args, **kwargs):
        assert kwargs.get('weights_only') is not False
        return original_load(*args, **kwargs)

    monkeypatch.setattr(torch, 'load', load_restricted)


def make_scheduler_cfgs():
    """Make a config for every scheduler of mmengine and MMDetection."""
    scheduler_classes = PARAM_SCHEDULERS.root.module_dict | PARAM_SCHEDULERS.module_dict
    cfgs = [dict(type='OneCycleLR', eta_max=0.1, anneal_strategy='linear', by_epoch=False, end=6)]
    for name, cls in scheduler_classes.items():
        parameters = {key for base in cls.__mro__ for key in signature(base.__init__).parameters}
        options = {key: value for key, value in SCHEDULER_OPTIONS.items() if key in parameters}
        if name.endswith(('LR', 'Momentum')):
            del options['param_name']
        if 'Plateau' not in name:  # it steps only after validation
            options.update(by_epoch=False, end=6)
        cfgs.append(dict(type=name, **options))
    return cfgs


def run_training(work_directory, **options):
    runner = Runner(
        LinearModel(),
        str(work_directory),
        train_dataloader=dict(dataset=[dict(numbers=1.0)], sampler=dict(type='InfiniteSampler')),
        train_cfg=dict(by_epoch=False, max_iters=6),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9)),
        param_scheduler=Config(dict(schedulers=make_scheduler_cfgs())).schedulers,
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3)),
        default_scope='mmdet',
        log_level='ERROR',
        **options,
    )
    runner.train()
    return runner


@pytest.mark.usefixtures('_forbid_unrestricted_load')
def test_training_resumes_with_every_built_in_scheduler(tmp_path):
    expected = run_training(tmp_path)
    actual = run_training(tmp_path / 'resumed', resume=True, load_from=str(tmp_path / 'iter_3.pth'))
    assert len(actual.param_schedulers) > 30
    assert actual.model.weight == expected.model.weight
    for scheduler, expected_scheduler in zip(actual.param_schedulers, expected.param_schedulers):
        assert scheduler.state_dict() == expected_scheduler.state_dict()


@pytest.mark.usefixtures('_forbid_unrestricted_load')
def test_checkpoint_loader_allows_static_method_of_registered_scheduler(tmp_path, monkeypatch):
    monkeypatch.setitem(PARAM_SCHEDULERS.module_dict, 'UserScheduler', UserScheduler)
    torch.save(UserScheduler.compute_decay, tmp_path / 'a.pth')
    assert CheckpointLoader.load_checkpoint(str(tmp_path / 'a.pth')) is UserScheduler.compute_decay


@requires_weights_only_default
def test_checkpoint_loader_keeps_globals_that_user_has_allowed(tmp_path):
    torch.save(HistoryBuffer.update, tmp_path / 'a.pth')
    with torch.serialization.safe_globals([getattr]):
        assert CheckpointLoader.load_checkpoint(str(tmp_path / 'a.pth')) is HistoryBuffer.update


@pytest.mark.skipif(not IS_ONEDL, reason='needs onedl-mmengine')
def test_onedl_loader_unpickles_other_globals_as_documented(tmp_path):
    torch.save(CallOnUnpickle(getattr, HistoryBuffer, '__name__'), tmp_path / 'a.pth')
    torch.save(CallOnUnpickle(len, 'abc'), tmp_path / 'b.pth')
    assert CheckpointLoader.load_checkpoint(str(tmp_path / 'a.pth')) == 'HistoryBuffer'
    assert CheckpointLoader.load_checkpoint(str(tmp_path / 'b.pth')) == 3
