"""The configs of the cells, and which changes give a cell another directory."""

import os
import sys
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.config.utils import _is_builtin_module

from mmdet_diou.tools.ablate.cells import plan_cells
from mmdet_diou.tools.ablate.inputs import hash_input_files
from mmdet_diou.tools.ablate.variants import build_base_values, build_variants
from mmdet_diou.tools.config.loading import load_config
from tests.tools.ablate_runs import run_ablate, write_config
from tests.tools.compare_runs import capture_error


def write_cell_configs(config, directory, loss='ciou', weights=()):
    """Return each cell of one seed with its configs, which are loaded from their files."""
    variants = build_variants(build_base_values(load_config(str(config))), [loss], weights)
    configs = {}
    for cell in plan_cells(variants, 1, 1, directory):
        cell.write_configs()
        paths = cell.directory.glob('*.py')
        configs[cell.variant.name] = {path.stem: Config.fromfile(path) for path in paths}
    return configs


def get_cell_name(config, *options):
    options = '--losses', 'baseline', '--seeds', 1, '--report-only', *options
    return Path(run_ablate(config, config.parent / 'work', *options)['cells'][0]['directory']).name


def test_loss_weights_apply_to_every_cascade_stage(tmp_path):
    config = 'mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py'
    cells = write_cell_configs(config, tmp_path, 'diou', [0.5, 10.0])
    assert list(cells) == ['diou_w0.5', 'diou_w10']
    for configs, weight in zip(cells.values(), [0.5, 10]):
        for cfg in configs.values():
            assert [
                (head.loss_bbox.type, head.loss_bbox.loss_weight, head.reg_decoded_bbox)
                for head in cfg.model.roi_head.bbox_head
            ] == [('mmdet_diou.DIoULoss', weight, True)] * 3
            assert cfg.model.rpn_head.loss_bbox.type == 'SmoothL1Loss'
        assert {stage: cfg.model.test_cfg.rcnn.nms.type for stage, cfg in configs.items()} == dict(
            train='nms', test_greedy_nms='greedy_nms', test_diou_nms='diou_nms'
        )


def test_loss_weights_apply_to_ssd_head(tmp_path):
    cells = write_cell_configs('mmdet::ssd/ssd300_coco.py', tmp_path, 'giou', [3.0])
    head = cells['giou_w3']['train'].model.bbox_head
    assert head.type == 'mmdet_diou.IoUSSDHead' and head.loss_bbox.loss_weight == 3


def test_detector_without_nms_is_tested_once(tmp_path):
    configs = write_cell_configs('mmdet::detr/detr_r50_8xb2-150e_coco.py', tmp_path)['ciou']
    assert configs.keys() == {'train', 'test_unchanged_nms'}
    assert configs['train'].model.bbox_head.loss_iou.type == 'mmdet_diou.CIoULoss'


@pytest.mark.skipif(
    _is_builtin_module('mmdet'),
    reason='mmengine does not import a package lazily from elsewhere in the environment',
)
def test_pure_python_config_is_supported(tmp_path_factory, tmp_path):
    config = write_config(tmp_path_factory, tmp_path / 'pure_python.py')
    values = Config.fromfile(config).to_dict()
    source = ''.join(f'{key} = {value!r}\n' for key, value in values.items())
    source = source.replace("'RetinaHead'", 'RetinaHead').replace("'L1Loss'", 'L1Loss')
    config.write_text(f'from mmdet.models import L1Loss, RetinaHead\n{source}')
    cfg = write_cell_configs(config, tmp_path)['ciou']['test_diou_nms']
    assert cfg.model.bbox_head.loss_bbox.type == 'mmdet_diou.CIoULoss'
    assert cfg.model.test_cfg.nms.type == 'diou_nms'


def test_cell_does_not_share_files_with_earlier_run(tmp_path_factory, tmp_path):
    source = """
work_dir, resume, load_from, launcher = 'run', True, 'run/iter_8.pth', 'pytorch'
default_hooks = dict(checkpoint=dict(out_dir='run', save_last=False))
test_evaluator = dict(outfile_prefix='run/detections')
randomness = dict(seed=7, deterministic=True)
"""
    config = write_config(tmp_path_factory, tmp_path / 'saved.py', source)
    cfg = write_cell_configs(config, tmp_path, 'baseline')['baseline']['train']
    assert not any(map(cfg.get, ('work_dir', 'resume', 'load_from', 'launcher')))
    assert not cfg.default_hooks.checkpoint.keys() & {'out_dir', 'save_last'}
    assert 'outfile_prefix' not in cfg.test_evaluator
    assert cfg.randomness == dict(seed=0, deterministic=True)


def test_text_in_config_stays_text(tmp_path_factory, tmp_path):
    text = 'a\'b"c\\d\n{{fileDirname}} {{_base_.model}} Größe'
    source = f'note = {text!r}'.replace('{', r'\x7b')
    config = write_config(tmp_path_factory, tmp_path / 'text.py', source)
    for cfg in write_cell_configs(config, tmp_path)['ciou'].values():
        assert cfg.note == text


@pytest.mark.parametrize('value', ["__import__('pathlib').Path('a')", "type('Head', (), {})"])
def test_ablate_rejects_value_without_source(tmp_path_factory, tmp_path, capsys, value):
    config = write_config(tmp_path_factory, tmp_path / 'object.py', f'extra = dict(a={value})')
    assert 'cannot copy extra' in capture_error(capsys, get_cell_name, config)


def test_cell_directory_depends_on_world_size_only_of_launcher(tmp_path_factory, tmp_path):
    config = write_config(tmp_path_factory, tmp_path / 'detector.py')
    name = get_cell_name(config)
    assert get_cell_name(config, '--launcher', 'pytorch', '--port', 12345) == name
    assert get_cell_name(config, '--launcher', 'pytorch', '--gpus', 2) != name


@pytest.mark.parametrize('file_name', ['train.json', 'initial.pth', 'ablate_plugin.py'])
def test_cell_directory_depends_on_file_content(tmp_path_factory, tmp_path, monkeypatch, file_name):
    source = f"""
train_dataloader = dict(dataset=dict(data_root={str(tmp_path)!r}))
load_from = {str(tmp_path / 'initial.pth')!r}
custom_imports = dict(imports=['ablate_plugin'])
"""
    config = write_config(tmp_path_factory, tmp_path / 'detector.py', source)
    for name in ('train.json', 'initial.pth', 'ablate_plugin.py'):
        (tmp_path / name).write_text('1')
    monkeypatch.syspath_prepend(tmp_path)
    try:
        cell_name = get_cell_name(config)
        os.utime(tmp_path / file_name, (0, 0))
        assert get_cell_name(config) == cell_name
        (tmp_path / file_name).write_text('2')
        assert get_cell_name(config) != cell_name
    finally:
        sys.modules.pop('ablate_plugin', None)


def test_input_hashes_change_with_split_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = dict(data_root='data', split_file='my.split.json')
    values = dict(custom_imports=dict(imports=[]), train_dataloader=dict(dataset=dataset))
    hashes = []
    for name in ('a.jpg', 'b.jpg', 'a.jpg'):
        Path('my.split.json').write_text(f'{{"val": ["{name}"]}}')
        hashes.append(hash_input_files(values))
    assert hashes[0] == hashes[2] != hashes[1]
