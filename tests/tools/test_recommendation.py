import shlex
from pathlib import Path

import numpy as np
import pytest
from mmdet.models import RetinaNet
from mmdet.registry import MODELS
from mmengine.config import Config

from mmdet_diou.tools import cli
from mmdet_diou.tools.compare.recommendation import decide_change, format_recommendation
from mmdet_diou.tools.compare.recommended_config import render_recommended_config
from mmdet_diou.tools.config.loading import load_config
from mmdet_diou.tools.demo import command as demo
from mmdet_diou.tools.errors import UsageError
from tests.tools.compare_runs import capture_error, read_results, run_coco_test_loop, run_compare

SETTING = dict(type='soft_iou_nms', sigma=0.3, vote_iou_threshold=0.6)
# It suppresses almost nothing, so that nearly any other NMS is significantly better.
POOR_NMS_OPTIONS = ['model.test_cfg.nms.type=nms', 'model.test_cfg.nms.iou_threshold=0.99']


def make_gains(**points):
    """Make a difference for each metric from `(value, low, high)` in points, or else zero."""
    return {
        name: dict(zip(['value', 'low', 'high'], np.divide(points.get(name, [0, 0, 0]), 100)))
        for name in ('AP', 'AP50', 'AP75', 'MR')
    }


@pytest.mark.parametrize(
    ('objective', 'points', 'expected'),
    [
        ('AP50', dict(AP50=(2, 1, 3)), 'change'),
        ('AP50', dict(AP50=(2, 0, 3)), 'not_significant'),
        ('AP50', dict(AP50=(-2, -3, -1)), 'not_significant'),
        ('MR', dict(MR=(-2, -3, -1)), 'change'),
        ('MR', dict(MR=(-2, -3, 1)), 'not_significant'),
        ('MR', dict(MR=(2, 1, 3)), 'not_significant'),
        ('MR', dict(MR=(-2, -3, -1), AP50=(-0.9, -2, 0)), 'change'),
        ('MR', dict(MR=(-2, -3, -1), AP50=(-1.1, -2, 0)), 'too_costly'),
        ('AP50', dict(AP50=(2, 1, 3), MR=(1.1, 0, 2)), 'too_costly'),
    ],
)
def test_decide_change_requires_significant_gain_at_acceptable_cost(objective, points, expected):
    gains = make_gains(**points)
    assert decide_change(objective, gains, False, True) == expected
    selection = dict(method='Soft-NMS', gains=gains, decision=expected)
    text = format_recommendation(dict(objective=objective, selection=selection))
    assert text.startswith('Change the NMS to Soft' if expected == 'change' else 'Keep the current')
    if expected != 'not_significant':
        assert all(f'{values[0]:+.1f} ({values[1]:+.1f} to' in text for values in points.values())


def test_recommended_config_reproduces_reported_metrics(
    demo_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    work_dir = Path("it's <b>")
    options = [*POOR_NMS_OPTIONS, 'model.test_cfg.max_per_img=7', 'model.test_cfg.score_thr=0.1']
    run_compare(demo_directory, work_dir, '--cfg-options', *options)
    results = read_results(work_dir)
    recommendation = results['recommendation']
    assert capsys.readouterr().out.endswith(f'{recommendation["command"]}\n')
    assert '<b>' not in (work_dir / 'report.html').read_text(encoding='utf-8')
    assert f"type='{recommendation['nms']['type']}'" in results['config_lines'][results['choice']]

    (tmp_path / 'other').mkdir()
    monkeypatch.chdir(tmp_path / 'other')
    *program, config_path, flag, checkpoint = shlex.split(recommendation['command'])
    assert (program, flag) == (['mim', 'test', 'mmdet'], '--checkpoint')
    assert config_path == recommendation['config'] == str(tmp_path / work_dir / 'recommended.py')
    cfg = Config.fromfile(config_path)
    assert (cfg.model.test_cfg.nms, cfg.model.test_cfg.max_per_img) == (recommendation['nms'], 7)
    for name, expected in run_coco_test_loop(cfg, checkpoint).items():
        assert recommendation['metrics'][name] == pytest.approx(expected, abs=5.1e-4)
        assert expected > results['current'][name] or name != 'AP50'


def test_demo_ends_with_recommendation_that_needs_no_data_root(
    disable_report, disable_tuning, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(demo, 'NUM_SCENES_BY_SPLIT', dict(train=100, val=10))
    monkeypatch.setenv('DATA_ROOT', 'unrelated')
    monkeypatch.chdir(tmp_path)
    options = 'train_cfg.max_iters=60', 'train_dataloader.batch_size=2', *POOR_NMS_OPTIONS
    cli.main(['demo', '--work-dir', 'demo', '--cfg-options', *options])
    recommendation = read_results(tmp_path / 'demo')['recommendation']
    assert capsys.readouterr().out.endswith(f'{recommendation["command"]}\n')
    dataset = Config.fromfile(recommendation['config']).test_dataloader.dataset
    assert Path(dataset.data_root) == tmp_path / 'demo/scenes'


def test_compare_deletes_stale_recommendation_but_not_its_own_input(
    demo_directory, demo_checkpoint, disable_report, disable_tuning, tmp_path, capsys
):
    run_compare(demo_directory, tmp_path, '--cfg-options', *POOR_NMS_OPTIONS)
    path = tmp_path / 'recommended.py'
    (tmp_path / 'child.py').write_text("_base_ = 'recommended.py'")
    for name in ('recommended.py', 'child.py'):
        args = ['compare', str(tmp_path / name), str(demo_checkpoint), '--work-dir', str(tmp_path)]
        assert 'choose another --work-dir' in capture_error(capsys, cli.main, args)
        assert path.exists()
    run_compare(demo_directory, tmp_path, '--cfg-options', 'test_dataloader.dataset.indices=2')
    assert read_results(tmp_path)['recommendation'] is None and not path.exists()


def load_recommended_config(cfg, directory):
    path = directory / 'recommended.py'
    path.write_text(render_recommended_config(cfg, SETTING, path), encoding='utf-8')
    return Config.fromfile(path)


def test_recommended_config_keeps_values_and_text_of_cascade(tmp_path, monkeypatch):
    (tmp_path / 'user.py').write_text(
        "_base_ = 'mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py'\n"
        "data_root = '{{$TEST_ROOT:default}}'\n"
    )
    monkeypatch.setenv('TEST_ROOT', 'from_environment')
    text = 'it\'s "{{ fileDirname }}"\n\\ é'
    options = {'model.roi_head.bbox_head.1.num_classes': 3, 'note': text}
    cfg = load_config(str(tmp_path / 'user.py'), options)
    original = cfg.to_dict()
    monkeypatch.delenv('TEST_ROOT')
    actual = load_recommended_config(cfg, tmp_path)
    assert cfg.to_dict() == original
    assert (actual.note, actual.data_root) == (text, 'from_environment')
    original['model']['test_cfg']['rcnn']['nms'] = SETTING
    added = dict(
        custom_imports=dict(imports=['mmdet_diou']), work_dir=str(tmp_path / 'recommended')
    )
    assert actual.to_dict() == {**original, **added}


def test_recommended_config_inherits_code_and_objects(tmp_path):
    (tmp_path / 'user.py').write_text(
        "_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'\n"
        'import numpy\n'
        'class Transform: pass\n'
        'test_evaluator = dict(iou_thrs=numpy.array([0.5]))\n'
        'steps = [Transform(), 1]\n'
    )
    cfg = load_config(str(tmp_path / 'user.py'), {'test_evaluator.classwise': True})
    actual = load_recommended_config(cfg, tmp_path)
    assert actual.test_evaluator.iou_thrs.tolist() == [0.5] and actual.test_evaluator.classwise
    assert type(actual.steps[0]).__name__ == 'Transform' and actual.model.test_cfg.nms == SETTING
    cfg.steps[1] = 2
    with pytest.raises(UsageError, match='cannot write steps='):
        load_recommended_config(cfg, tmp_path)


def test_recommended_config_converts_pure_python_config(tmp_path):
    (tmp_path / 'user.py').write_text(
        'from mmdet.models import RetinaHead, RetinaNet\n'
        'model = dict(type=RetinaNet, bbox_head=dict(type=RetinaHead), test_cfg=dict(nms={}))\n'
    )
    model = load_recommended_config(load_config(str(tmp_path / 'user.py')), tmp_path).model
    # The onedl fork does not load this config lazily, so the class itself is inherited.
    model_class = MODELS.get(model.type) if isinstance(model.type, str) else model.type
    assert model_class is RetinaNet and model.test_cfg.nms == SETTING
