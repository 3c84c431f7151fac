import pytest
import torch
from mmdet import registry as mmdet_registry
from mmdet.models import losses as mmdet_losses
from mmdet.registry import MODELS
from mmengine.registry import Registry
from torch.testing import assert_close

import mmdet_diou
from mmdet_diou import MarginLoss, ops, registry
from tests.utils.processes import run_python

LOSS_NAMES = ['IoULoss', 'GIoULoss', 'DIoULoss', 'CIoULoss']
REGISTRY_NAMES = [
    name
    for name, value in vars(registry).items()
    if isinstance(value, Registry) and value.parent is not None
]


def make_random_boxes(*shape):
    top_left = torch.rand(*shape, 2) * 50
    return torch.cat([top_left, top_left + 20 + torch.rand(*shape, 2) * 50], dim=-1)


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_registry_overrides_mmdet_loss_only_with_prefix(name):
    assert type(MODELS.build(dict(type=name))) is getattr(mmdet_losses, name)
    loss = MODELS.build(dict(type=f'mmdet_diou.{name}', reduction='none'))
    assert type(loss) is getattr(mmdet_diou, name)
    pred = make_random_boxes(9)
    target = make_random_boxes(9)
    assert_close(loss(pred, target), getattr(ops, f'{name[:-4].lower()}_loss')(pred, target))


def test_registry_resolves_unique_name_without_prefix():
    assert type(MODELS.build(dict(type='MarginLoss'))) is MarginLoss


def test_registry_reports_bare_name_as_available():
    assert 'MarginLoss' not in MODELS
    assert 'mmdet_diou.MarginLoss' in MODELS and 'L1Loss' in MODELS


def test_registry_rejects_prefixed_mmdet_box_loss():
    with pytest.raises(KeyError, match='mmdet_diou has no EIoULoss'):
        MODELS.build(dict(type='mmdet_diou.EIoULoss'))


@pytest.mark.parametrize('registry_name', REGISTRY_NAMES)
@pytest.mark.parametrize('parent_scope', ['mmengine', 'mmdet', None])
def test_registry_resolves_prefixed_name_from_downstream_scope(registry_name, parent_scope):
    plugin_registry = getattr(registry, registry_name)
    downstream = Registry('downstream', scope='downstream')
    downstream.parent = dict(mmengine=plugin_registry.root, mmdet=plugin_registry.parent).get(
        parent_scope
    )
    for name, cls in plugin_registry.module_dict.items():
        assert downstream.get(f'mmdet_diou.{name}') is cls


@pytest.mark.parametrize('registry_name', REGISTRY_NAMES)
@pytest.mark.parametrize('user_scope', ['mmengine', 'mmdet'])
def test_registry_prefers_user_class_registered_after_import(
    monkeypatch, registry_name, user_scope
):
    plugin_registry = getattr(registry, registry_name)
    mmdet_parent = getattr(mmdet_registry, registry_name)
    user_registry = mmdet_parent if user_scope == 'mmdet' else mmdet_parent.root
    monkeypatch.setattr(user_registry, '_module_dict', dict(user_registry.module_dict))
    for name in plugin_registry.module_dict.keys() - LOSS_NAMES:
        plugin_class = plugin_registry.module_dict[name]
        assert mmdet_parent.get(name) is mmdet_parent.get(f'mmdet.{name}') is plugin_class
        user_class = user_registry.register_module(module=type(name, (), {}))
        assert mmdet_parent.get(name) is user_class
        assert mmdet_parent.get(f'mmdet_diou.{name}') is plugin_class


def test_registry_gives_no_bare_name_to_sibling_scope():
    sibling = Registry('sibling', scope='sibling')
    sibling.parent = MODELS.root
    assert sibling.get('CIoULoss') is sibling.get('MarginLoss') is None
    assert sibling.get('mmdet.CIoULoss') is mmdet_losses.CIoULoss


def test_registry_prefers_earlier_user_class_when_downstream_type_triggers_import():
    script = """
import sys, torch
from mmdet import registry as mmdet_registry
from mmengine import registry as root
from mmengine.optim import build_optim_wrapper

@root.OPTIMIZERS.register_module()
class Lamb(torch.optim.SGD): pass

@mmdet_registry.MODELS.register_module()
class MarginLoss: pass

downstream = root.Registry('optimizer', parent=root.OPTIMIZERS, scope='downstream')
params = [torch.nn.Parameter(torch.ones(1))]
assert 'mmdet_diou' not in sys.modules
# A saved import path, which only the package's registry can resolve
optimizer = downstream.build(dict(type='mmdet_diou.engine.old.Lamb', params=params))
assert type(optimizer) is sys.modules['mmdet_diou'].Lamb

root.init_default_scope('mmdet')
wrapper = build_optim_wrapper(torch.nn.Linear(1, 1), dict(optimizer=dict(type='Lamb', lr=1)))
assert type(wrapper.optimizer) is Lamb
assert type(mmdet_registry.MODELS.build(dict(type='MarginLoss'))) is MarginLoss
"""
    run_python('-c', script)
