"""``adapt`` changes a user's class only as far as its code shows that to be safe."""

import sys

import pytest
from mmdet.registry import MODELS
from mmengine.registry import Registry, init_default_scope

from mmdet_diou.tools.errors import Reason
from tests.models import custom_heads
from tests.tools.adapt_runs import load_adapt_output, run_rejected_adapt, write_config
from tests.utils import models

GFL = 'gfl/gfl_r50_fpn_1x_coco.py'


def write_head_config(directory, head_source, config=models.RETINANET):
    source = f'bbox_head=dict({head_source})'
    if config == models.FASTER_RCNN:
        source = f'roi_head=dict({source})'
    imports = f'custom_imports = dict(imports=[{custom_heads.__name__!r}])'
    return write_config(
        directory / 'base.py', f'{imports}\nmodel = dict({source})', f'mmdet::{config}'
    )


@pytest.mark.parametrize(
    ('head_source', 'config', 'expected'),
    [
        ("type='ConditionallyDecodingHead'", models.RETINANET, True),
        ("type='SuperCallingHead'", models.RETINANET, True),
        ("type='ConditionallyDecodingBBoxHead'", models.FASTER_RCNN, True),
        ("type='DeclaredDecodingHead'", models.RETINANET, False),
        ("type='DeclaredSuperCallingHead'", models.RETINANET, False),
        ("type='AlwaysDecodingHead', loss_bbox=dict(type='GIoULoss')", models.RETINANET, False),
        ("type='CustomGFLHead'", GFL, False),
    ],
)
def test_adapt_sets_reg_decoded_bbox_if_custom_head_needs_it(
    tmp_path, head_source, config, expected
):
    cfg = load_adapt_output(write_head_config(tmp_path, head_source, config), '--loss', 'ciou')
    model = models.build_detector(cfg)
    assert getattr(model, 'roi_head', model).bbox_head.reg_decoded_bbox is expected
    assert models.run_train_step(model)['loss_bbox'] > 0


@pytest.mark.parametrize('head_type', ['NeverDecodingHead', 'AlwaysDecodingHead'])
def test_adapt_rejects_loss_if_custom_head_ignores_reg_decoded_bbox(tmp_path, capsys, head_type):
    base_path = write_head_config(tmp_path, f'type={head_type!r}')
    stderr = run_rejected_adapt(capsys, Reason.UNSUPPORTED_BOX_LOSS, base_path, '--loss', 'ciou')
    assert f'{head_type}.loss_by_feat_single' in stderr and 'passes_boxes_to_loss' in stderr


def test_adapt_rejects_loss_if_custom_head_never_calls_it(tmp_path, capsys):
    base_path = write_head_config(tmp_path, "type='InlineLossHead'")
    stderr = run_rejected_adapt(capsys, Reason.UNSUPPORTED_BOX_LOSS, base_path, '--loss', 'ciou')
    assert 'InlineLossHead.loss_by_feat_single calls neither' in stderr


@pytest.mark.parametrize('head_type', ['FixedNMSHead', 'TorchvisionNMSHead'])
def test_adapt_rejects_nms_if_custom_head_runs_its_own(tmp_path, capsys, head_type):
    base_path = write_head_config(tmp_path, f'type={head_type!r}')
    stderr = run_rejected_adapt(capsys, Reason.FIXED_NMS, base_path, '--nms', 'diou')
    assert f'{head_type}._bbox_post_process' in stderr


def test_adapt_changes_nms_if_custom_head_delegates_it(tmp_path):
    base_path = write_head_config(tmp_path, "type='DelegatingNMSHead'")
    assert load_adapt_output(base_path, '--nms', 'diou').model.test_cfg.nms.type == 'diou_nms'


@pytest.mark.parametrize('options', ['--loss ciou', '--nms diou'])
def test_adapt_suggests_custom_imports_for_unregistered_detector(tmp_path, capsys, options):
    base_path = write_config(tmp_path / 'base.py', "model = dict(type='MyDetector')")
    stderr = run_rejected_adapt(capsys, Reason.UNKNOWN_TYPE, base_path, *options.split())
    assert "model.type='MyDetector'" in stderr and 'custom_imports' in stderr


@pytest.fixture
def downstream_registry(monkeypatch):
    monkeypatch.setitem(sys.modules, 'downstream.registry', custom_heads)  # MMEngine imports it
    yield Registry('model', parent=MODELS.root, scope='downstream')
    del MODELS.root.children['downstream']
    init_default_scope('mmdet')


@pytest.mark.parametrize(
    'source', ["default_scope = 'downstream'", "model = dict(_scope_='downstream')"]
)
def test_adapt_resolves_types_in_scope_of_config(tmp_path, capsys, downstream_registry, source):
    downstream_registry.register_module('RetinaHead', module=custom_heads.NeverDecodingHead)
    for name in ('RetinaNet', 'L1Loss'):
        downstream_registry.register_module(module=MODELS.get(name))
    base = models.MMDET_CONFIG_DIRECTORY / models.RETINANET
    args = write_config(tmp_path / 'base.py', source, base), '--loss', 'ciou'
    assert 'NeverDecodingHead' in run_rejected_adapt(capsys, Reason.UNSUPPORTED_BOX_LOSS, *args)
