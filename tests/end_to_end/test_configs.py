import math
import re
import shlex
from argparse import ArgumentParser
from pathlib import Path

import pytest
from mmengine.config import Config, DictAction

import mmdet_diou
from mmdet_diou.postprocess import get_nms_class
from tests.utils import models
from tests.utils.processes import run_python

ROOT = Path(__file__).parents[2]
# test_recipes.py covers the configs of the Distance-IoU paper.
CONFIG_NAMES = [
    f'{family}/{path.name}'
    for family in ('diou', 'feature_nms', 'small')
    for path in sorted(ROOT.glob(f'configs/{family}/*.py'))
]


def find_code_block(page, substring):
    blocks = re.findall(r'```\w+\n(.*?)```', (ROOT / page).read_text(), re.DOTALL)
    return next(block for block in blocks if substring in block)


def assert_trains_and_predicts(model):
    assert math.isfinite(models.run_train_step(model)['loss'])
    assert len(models.run_prediction(model)[0]) > 0


@pytest.mark.parametrize('name', CONFIG_NAMES)
def test_shipped_config_uses_loss_and_nms_in_its_name(name):
    cfg = Config.fromfile(mmdet_diou.config_path(name))
    model = models.build_detector(cfg)
    assert_trains_and_predicts(model)
    head = getattr(model, 'roi_head', model).bbox_head
    if loss_match := re.search(r'_(.?iou)_', name):
        assert isinstance(head.loss_bbox, mmdet_diou.models.IoUFamilyLoss)
        assert type(head.loss_bbox).__name__.lower() == f'{loss_match[1]}loss'
    if nms_match := re.search(r'_([a-z]+)-nms', name):
        assert model.test_cfg.get('rcnn', model.test_cfg).nms.type == f'{nms_match[1]}_nms'


def test_config_path_lists_configs_for_unknown_name():
    with pytest.raises(FileNotFoundError, match=re.escape(CONFIG_NAMES[0])):
        mmdet_diou.config_path('ciou.py')


@pytest.mark.parametrize(
    ('page', 'substring'),
    [
        ('README.md', '_base_'),
        ('docs/configs.md', 'config_path'),
        ('docs/configs.md', 'read_base'),
    ],
)
def test_documented_config_runs_before_and_after_dump(tmp_path, page, substring):
    Config.fromfile(models.MMDET_CONFIG_DIRECTORY / models.RETINANET).dump(
        tmp_path / Path(models.RETINANET).name
    )
    (tmp_path / 'config.py').write_text(find_code_block(page, substring))
    cfg = Config.fromfile(tmp_path / 'config.py')
    cfg.dump(tmp_path / 'dumped.py')
    for loaded_cfg in (cfg, Config.fromfile(tmp_path / 'dumped.py')):
        model = models.build_detector(loaded_cfg, {'test_cfg.score_thr': 0.0}, shrink=False)
        assert type(model.bbox_head.loss_bbox) is mmdet_diou.CIoULoss
        assert get_nms_class(model.test_cfg.nms) is mmdet_diou.models.DIoUNMS
        assert_trains_and_predicts(model)


@pytest.mark.parametrize(
    ('page', 'substring', 'loss_name'),
    [('README.md', '--cfg-options', 'CIoULoss'), ('docs/nms.md', '--cfg-options', 'L1Loss')],
)
def test_documented_cfg_options_work_without_explicit_import(page, substring, loss_name):
    parser = ArgumentParser()
    parser.add_argument('--cfg-options', nargs='+', action=DictAction)
    argv = shlex.split(find_code_block(page, substring).replace('\\\n', ''))
    options = parser.parse_known_args(argv)[0].cfg_options
    overrides = {key.removeprefix('model.'): value for key, value in options.items()}
    script = f"""
from tests.utils import models
model = models.build_detector(models.RETINANET, {overrides!r})
models.run_train_step(model)
print(type(model.bbox_head.loss_bbox).__name__, model.test_cfg.nms.type)
print(len(models.run_prediction(model)[0]) > 0)
"""
    stdout = run_python('-c', script, cwd=ROOT)
    assert stdout.split()[-3:] == [loss_name, 'diou_nms', 'True']
