"""The config that ``adapt`` writes loads, and replaces no file that it depends on."""

import math
import os
import sys
from pathlib import Path

import pytest
from mmengine.config import Config

from mmdet_diou.tools import cli
from mmdet_diou.tools.config import overrides
from mmdet_diou.tools.config.loading import load_config
from mmdet_diou.tools.errors import Reason
from scripts.adapt_sweep import checks
from tests.tools.adapt_runs import RETINANET, load_adapt_output, run_rejected_adapt, write_config
from tests.utils.processes import run_python


def test_adapt_overwrites_output_only_with_force_and_never_base_config(tmp_path, capsys):
    output = tmp_path / 'output.py'
    output.write_text('original content')
    args = RETINANET, '--nms', 'diou', '-o', output
    assert '--force' in run_rejected_adapt(capsys, Reason.INVALID_ARGUMENT, *args)
    assert output.read_text() == 'original content'
    cli.main(['adapt', RETINANET, '--nms', 'diou', '-o', str(output), '--force'])
    args = output, '--loss', 'iou', '-o', output, '--force'
    assert 'extends' in run_rejected_adapt(capsys, Reason.INVALID_ARGUMENT, *args)
    assert Config.fromfile(output).model.test_cfg.nms.type == 'diou_nms'


def test_adapted_config_keeps_custom_imports_after_project_is_moved(tmp_path, monkeypatch):
    (tmp_path / "it's here").mkdir()
    monkeypatch.chdir(tmp_path / "it's here")
    base_path = tmp_path / "it's here" / "bob's {{fileDirname}}.py"
    base_path.write_text(f"_base_ = '{RETINANET}'\ncustom_imports = dict(imports=['json'])\n")
    cli.main(['adapt', str(base_path), '--loss', 'giou', '-o', 'new/giou.py'])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's here").rename('moved')
    cfg = Config.fromfile('moved/new/giou.py')
    assert cfg.custom_imports.imports == ['json', 'mmdet_diou']
    assert cfg.model.bbox_head.loss_bbox.type == 'mmdet_diou.GIoULoss'


def test_adapt_extends_mmdet_config_with_symbol_in_directory_name():
    base_cfg = load_config('mmdet::gn+ws/faster-rcnn_r50_fpn_gn-ws-all_1x_coco.py')
    cfg = checks.load_adapted_config(base_cfg, None, 'diou')
    assert cfg.model.backbone == base_cfg.model.backbone
    assert cfg.model.test_cfg.rcnn.nms.type == 'diou_nms'


@pytest.mark.parametrize('output', ['mine.py', 'symlink.py', 'hard_link.py', 'alias/mine.py'])
def test_adapt_never_overwrites_ancestor(tmp_path, capsys, output):
    ancestor = write_config(tmp_path / 'mine.py')
    expected = ancestor.read_text()
    (tmp_path / 'symlink.py').symlink_to(ancestor)
    os.link(ancestor, tmp_path / 'hard_link.py')
    (tmp_path / 'alias').symlink_to(tmp_path)
    write_config(tmp_path / 'child.py', base='{{fileDirname}}/mine.py')
    base_path = write_config(tmp_path / 'grandchild.py', base='child.py')
    args = base_path, '--nms', 'diou', '-o', tmp_path / output, '--force'
    assert 'extends' in run_rejected_adapt(capsys, Reason.INVALID_ARGUMENT, *args)
    assert ancestor.read_text() == (tmp_path / output).read_text() == expected


def test_adapt_never_overwrites_module_in_custom_imports(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / 'my_module.py').write_text('VALUE = 1')
    base_path = write_config(tmp_path / 'base.py', "custom_imports = dict(imports='my_module')")
    args = base_path, '--nms', 'diou', '-o', tmp_path / 'my_module.py', '--force'
    assert 'imports' in run_rejected_adapt(capsys, Reason.INVALID_ARGUMENT, *args)
    del sys.modules['my_module']


@pytest.mark.parametrize('output', ['directory_link/new.py', 'file_link.py'])
def test_adapt_output_loads_through_symlink_and_directly(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    Path('a/b').mkdir(parents=True)
    Path('directory_link').symlink_to('a/b')
    Path('file_link.py').symlink_to('a/b/new.py')
    cfg = load_adapt_output(write_config(Path('base.py')), '--nms', 'diou', output_path=output)
    assert cfg.model.test_cfg.nms.type == 'diou_nms'
    assert Config.fromfile('a/b/new.py').model == cfg.model
    assert os.listdir('a/b') == ['new.py']


def test_adapt_resolves_bases_of_symlinked_config_next_to_link(tmp_path):
    write_config(tmp_path / 'shared/data.py', "name = 'shared'")
    write_config(tmp_path / 'project/data.py', "name = 'project'")
    link = tmp_path / 'project/model.py'
    link.symlink_to(write_config(tmp_path / 'shared/model.py', base='data.py'))
    assert load_adapt_output(link, '--nms', 'diou').name == Config.fromfile(link).name == 'project'


def test_adapt_avoids_or_rejects_double_colon_in_base_path(tmp_path, capsys):
    base_path = write_config(tmp_path / 'a::b/base.py')
    assert load_adapt_output(base_path, '--nms', 'diou').model.test_cfg.nms.type == 'diou_nms'
    args = base_path, '--nms', 'diou', '-o', tmp_path / 'new.py'
    assert "contains '::'" in run_rejected_adapt(capsys, Reason.INVALID_ARGUMENT, *args)
    assert not (tmp_path / 'new.py').exists()


@pytest.mark.parametrize(
    'value',
    [
        [math.inf, (-math.inf,), (), {math.inf}, set(), range(3)],
        {'layer1.0': 1, 'nested': {'class': 2}},
        {0: {1: 'a'}, (1, 2): None},
        ('{{fileDirname}}', {'{{$HOME:a}}': b'{{fileDirname}}'}),
        {'\N{MICRO SIGN}': 1},  # Python would normalize this key as a keyword argument
    ],
    ids=['builtin_types', 'string_keys', 'other_keys', 'templates', 'unicode_key'],
)
def test_overrides_render_value_that_loads_unchanged(value):
    changes = overrides.Overrides(Config())
    changes.set_value(('direct',), value)
    changes.set_value(('in_list',), [dict(value=value)])
    cfg = Config.fromstring(changes.render_source(), '.py')
    assert cfg.direct == cfg.in_list[0].value == value


def test_adapt_replaces_none_with_dict(tmp_path):
    base_path = write_config(tmp_path / 'base.py', 'custom_imports = tta_model = None')
    assert load_adapt_output(base_path, '--nms', 'diou').custom_imports == dict(
        imports=['mmdet_diou']
    )


@pytest.mark.parametrize(
    ('old_text', 'new_text', 'message'),
    [
        ('2.0', 'inf', "name 'inf' is not defined"),
        ('2.0', '3.0', 'model.bbox_head.loss_bbox.loss_weight'),
        ('reg_decoded_bbox=True,', '', 'model.bbox_head.reg_decoded_bbox'),
    ],
)
def test_adapt_keeps_output_if_generated_config_is_wrong(
    tmp_path, capsys, monkeypatch, old_text, new_text, message
):
    render_source = overrides.Overrides.render_source
    monkeypatch.setattr(
        overrides.Overrides,
        'render_source',
        lambda self: render_source(self).replace(old_text, new_text),
    )
    output = tmp_path / 'output.py'
    output.write_text('original content')
    args = RETINANET, '--loss', 'ciou', '-o', output, '--force'
    assert message in run_rejected_adapt(capsys, Reason.INVALID_OUTPUT, *args)
    assert output.read_text() == 'original content' and os.listdir(tmp_path) == ['output.py']


def test_adapt_reports_unwritable_output(tmp_path, capsys):
    (tmp_path / 'directory.py').mkdir()
    args = RETINANET, '--nms', 'diou', '-o', tmp_path / 'directory.py', '--force'
    assert 'directory.py' in run_rejected_adapt(capsys, Reason.INVALID_OUTPUT, *args)


def test_adapt_prints_only_config_to_stdout(tmp_path):
    base_path = write_config(tmp_path / 'base.py', "print('text'); root = '{{$DATA_ROOT:data}}'")
    script = """
import contextlib, sys
with contextlib.redirect_stdout(sys.stderr):  # the onedl fork prints when it is imported
    from mmdet_diou.tools.cli import main
main()
"""
    stdout = run_python('-c', script, 'adapt', base_path, '--nms', 'diou', DATA_ROOT='other')
    assert stdout.startswith('_base_')
    assert Config.fromstring(stdout, '.py').model.test_cfg.nms.type == 'diou_nms'


@pytest.mark.parametrize('source', ['', "work_dir = './work_dirs/my'"])
def test_adapt_sets_work_dir_if_default_belongs_to_base_config(tmp_path, source):
    base_path = write_config(tmp_path / 'base/my.py', source)
    cfg = load_adapt_output(base_path, '--loss', 'ciou', output_path=tmp_path / 'my.py')
    assert cfg.work_dir == 'work_dirs/my_adapted'
