import shutil

import pytest
import torch
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.runner import Runner

from mmdet_diou import config_path
from mmdet_diou.datasets import describe_folder
from mmdet_diou.evaluation.functional.matching import GroundTruth
from mmdet_diou.tools import cli
from mmdet_diou.tools.checkpoint import read_weights
from mmdet_diou.tools.compare import command as compare
from mmdet_diou.tools.compare import report
from mmdet_diou.tools.compare.evaluation_set import EvaluationSet
from mmdet_diou.tools.compare.methods import compute_gt_density
from mmdet_diou.tools.demo.scenes import write_scenes
from tests.tools.compare_runs import read_results, run_compare, run_test_loop, write_json
from tests.utils import models


def run_test_loop_with_miss_rate(cfg, checkpoint, nms):
    cfg = Config(cfg.to_dict())
    cfg.model.test_cfg.get('rcnn', cfg.model.test_cfg).nms = nms
    cfg.test_evaluator = [cfg.test_evaluator, dict(type='mmdet_diou.CrowdMetric')]
    metrics = run_test_loop(cfg, checkpoint)
    names = 'coco/bbox_mAP', 'coco/bbox_mAP_50', 'coco/bbox_mAP_75', 'crowd/MR'
    return dict(zip(('AP', 'AP50', 'AP75', 'MR'), map(metrics.get, names)))


@pytest.mark.parametrize(
    'method', ['Greedy NMS', 'DIoU-NMS', 'Soft-NMS', 'FeatureNMS', 'Soft FeatureNMS + voting']
)
def test_compare_metrics_match_test_loop_at_default_setting(demo_directory, method):
    (record,) = (
        record for record in read_results(demo_directory)['defaults'] if record['method'] == method
    )
    cfg = Config.fromfile(demo_directory / 'demo.py')
    expected = run_test_loop_with_miss_rate(cfg, demo_directory / 'iter_80.pth', record['nms'])
    assert {name: record[name] for name in expected} == pytest.approx(expected, abs=5.1e-4)
    assert expected['AP50'] > 0.2  # so that the metrics above are not all zero


def test_compare_includes_paper_ablations_for_head_with_embeddings(demo_directory):
    records = {record['method']: record for record in read_results(demo_directory)['defaults']}
    oracle_names = [name for name, record in records.items() if record['uses_ground_truth']]
    assert oracle_names == ['AdaptiveNMS']
    ablations = [
        records[f'FeatureNMS{suffix}']['nms'] for suffix in ('', ', any overlap', ', any pair')
    ]
    assert [(nms['iou_low'], nms['iou_high']) for nms in ablations] == [(0.1, 0.9), (0, 1), (-1, 1)]


def test_results_json_has_documented_keys(demo_directory):
    results = read_results(demo_directory)
    keys = 'config checkpoint rules objective images folds network_ms_per_image choice'
    keys += ' recommendation current selection embedding defaults held_out'
    keys += ' config_lines sweep curves crowdedness evaluator_check'
    assert (results['images'], results['folds']) == (dict(tuning=15, held_out=15), 5)
    assert list(results) == keys.split()
    check_keys = ['status', 'evaluator', 'method', 'compare', 'mim_test', 'reasons']
    assert list(results['evaluator_check']) == check_keys
    record_keys = ['method', 'uses_ground_truth', 'nms', 'AP', 'AP50', 'AP75', 'MR', 'ms_per_image']
    assert list(results['defaults'][0]) == record_keys
    record_keys += ['tuned', 'gap', 'gain', 'fold_nms']
    assert list(results['held_out'][0]) == list(results['current']) == record_keys
    assert list(results['selection']) == [*record_keys, 'gains', 'decision']
    assert list(results['embedding']) == ['pair_auc', 'gain']
    assert list(results['sweep']) == ['thresholds', 'objective']
    assert list(results['curves']) == ['recall', 'precision']
    assert list(results['crowdedness']) == ['edges', 'objects', 'found']


def test_config_lines_reproduce_held_out_metrics_in_test_loop(
    demo_directory, tmp_path, disable_report
):
    run_compare(demo_directory, tmp_path, '--tuning-images', '5')
    results = read_results(tmp_path)
    assert results['images'] == dict(tuning=5, held_out=10)
    records = {record['method']: record for record in results['held_out'] if record['tuned']}
    assert records['Greedy NMS']['gap'] == dict(value=0, low=0, high=0)
    record = records['FeatureNMS']
    assert record['gap']['value'] == pytest.approx(record['AP50'] - records['Greedy NMS']['AP50'])
    assert record['gain']['value'] == pytest.approx(record['AP50'] - results['current']['AP50'])
    assert record['gap']['low'] < record['gap']['value'] < record['gap']['high']

    lines = (
        f'_base_ = {str(demo_directory / "demo.py")!r}\n' + results['config_lines']['FeatureNMS']
    )
    (tmp_path / 'tuned.py').write_text(lines)
    cfg = Config.fromfile(tmp_path / 'tuned.py')
    cfg.test_dataloader.dataset.indices = list(range(5, 15))
    expected = run_test_loop_with_miss_rate(
        cfg, demo_directory / 'iter_80.pth', cfg.model.test_cfg.nms
    )
    assert {name: record[name] for name in expected} == pytest.approx(expected, abs=5.1e-4)


def test_report_is_self_contained_and_escapes_file_names(demo_directory, tmp_path, capsys):
    checkpoint = shutil.copy(demo_directory / 'iter_80.pth', tmp_path / '<b>[red]&.pth')
    options = '--metric', 'MR'
    run_compare(demo_directory, tmp_path, *options, checkpoint=checkpoint)
    page = (tmp_path / 'report.html').read_text(encoding='utf-8')
    assert '<b>' not in page and '&lt;b&gt;[red]&amp;.pth' in page
    assert page.count('src="') == page.count('src="data:image/') == 4 and 'href' not in page
    assert 'Verified with the config&#39;s CocoMetric' in page
    assert 'Pair AUC: embedding 0.' in page and 'MR minus current' in capsys.readouterr().out


def test_compare_recommends_nothing_for_two_images(demo_directory, tmp_path, capsys):
    run_compare(demo_directory, tmp_path, '--cfg-options', 'test_dataloader.dataset.indices=2')
    results = read_results(tmp_path)
    assert results['choice'] is results['recommendation'] is None
    assert {(r['gap']['low'], r['gap']['high']) for r in results['held_out']} == {(None, None)}
    for text in (capsys.readouterr().out, (tmp_path / 'report.html').read_text(encoding='utf-8')):
        assert 'Soft-NMS' in text and 'too few images to recommend anything' in text
        assert (
            'Change the NMS' not in text and 'mim test mmdet' not in text and '0.0 to' not in text
        )


@pytest.mark.parametrize(
    ('edit_annotation', 'message'),
    [
        (lambda item: item if item['image_id'] in (0, 9) else None, 'too few images'),
        (lambda item: dict(item, bbox=[0, 0, 2, 2]), 'No method detects an annotated object'),
    ],
    ids=['objects_in_one_held_out_image', 'no_true_positive'],
)
def test_compare_recommends_nothing_without_evidence(
    demo_cfg, compare_config, annotations, tmp_path, capsys, edit_annotation, message
):
    annotations['annotations'] = [*filter(None, map(edit_annotation, annotations['annotations']))]
    demo_cfg.test_dataloader.dataset.ann_file = write_json(tmp_path / 'val.json', annotations)
    assert compare_config(demo_cfg)['choice'] is None
    assert message in capsys.readouterr().out


def test_compare_metrics_match_test_loop_for_two_stage_detector(
    tmp_path, monkeypatch, disable_report
):
    write_scenes(tmp_path, 'train', 20, 0)
    write_scenes(tmp_path, 'val', 3, 1)
    monkeypatch.setenv('DATA_ROOT', str(tmp_path))
    cfg = Config.fromfile(config_path('small/demo.py'))
    cfg.merge_from_dict(dict(work_dir=str(tmp_path), log_level='ERROR'))
    cfg.model = models.make_model_config(models.FASTER_RCNN, {'roi_head.bbox_head.num_classes': 1})
    cfg.merge_from_dict({'train_cfg.max_iters': 40, 'train_dataloader.batch_size': 2})
    torch.save(Runner.from_cfg(cfg).train().state_dict(), tmp_path / 'weights.pth')
    results = compare.run_comparison(cfg, str(tmp_path / 'weights.pth'), tmp_path).default_results
    assert 'Logistic Soft-NMS' in results and not any('FeatureNMS' in name for name in results)
    expected = run_test_loop_with_miss_rate(
        cfg, tmp_path / 'weights.pth', dict(type='nms', iou_threshold=0.5)
    )
    assert results['Greedy NMS'].metrics_all_images == pytest.approx(expected, abs=5.1e-4)
    assert expected['AP50'] > 0.02


def test_evaluation_set_keeps_annotations_apart_for_concat_dataset(tmp_path):
    dataset_cfgs = []
    for seed in range(2):  # with the same image ids
        write_scenes(tmp_path / str(seed), 'train', 1, seed)
        write_scenes(tmp_path / str(seed), 'val', 2, seed)
        dataset_cfgs.append(describe_folder(tmp_path / str(seed))[1])
    ann_files = [f'{item["data_root"]}/{item["ann_file"]}' for item in dataset_cfgs]
    metrics = [dict(type='CocoMetric', ann_file=ann_file) for ann_file in ann_files]
    cfg = Config(dict(test_evaluator=dict(metrics=metrics, dataset_prefixes=['a', 'b'])))
    dataset = DATASETS.build(dict(type='ConcatDataset', datasets=dataset_cfgs))
    evaluation_set = EvaluationSet(cfg, dataset)
    boxes = [instance['bbox'] for instance in dataset.get_data_info(2)['instances']]
    assert evaluation_set.ground_truth[2].boxes.tolist() == boxes
    assert evaluation_set.ground_truth[0].boxes.tolist() != boxes
    assert "not the config's evaluator" in evaluation_set.protocol.description


def test_compute_gt_density_skips_other_classes_and_ignore_regions():
    boxes = [[0, 0, 4, 1], [1, 0, 5, 1], [0, 0, 4, 1], [0, 0, 4, 1]]
    ground_truth = GroundTruth.from_arrays(boxes, [0, 0, 1, 0], [False, False, False, True])
    assert compute_gt_density(ground_truth)[:3] == pytest.approx([3 / 5, 3 / 5, 0])


def test_retrofit_keeps_weights_and_metrics_of_base_detector(demo_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base_cfg = Config.fromfile(demo_directory / 'demo.py')
    base_cfg.merge_from_dict(
        {'model.bbox_head.type': 'RetinaHead', 'model.test_cfg.nms.type': 'nms'}
    )
    for key in ('embedding', 'loss_embedding'):
        base_cfg.model.bbox_head.pop(key, None)
    base_cfg.dump('base.py')
    weights = read_weights(str(demo_directory / 'iter_80.pth'))
    weights = {key: value for key, value in weights.items() if '.embedding.' not in key}
    torch.save(weights, 'base.pth')

    cli.main(['adapt', 'base.py', '--nms', 'feature', '--retrofit', 'base.pth', '-o', 'new.py'])
    cfg = Config.fromfile('new.py')
    assert base_cfg.work_dir and cfg.work_dir is None
    cfg.merge_from_dict({'train_cfg.max_iters': 3, 'work_dir': 'run'})
    Runner.from_cfg(cfg).train()
    retrofit_weights = read_weights('run/iter_3.pth')
    assert len(retrofit_weights) > len(weights)
    assert all(retrofit_weights[key].equal(weights[key]) for key in weights)

    monkeypatch.setattr(report, 'write_report', lambda *args: None)
    dumped_cfg = Config.fromfile('run/new.py')
    results = compare.run_comparison(dumped_cfg, 'run/iter_3.pth', tmp_path).default_results
    assert 'FeatureNMS' in results
    expected_ap = read_results(demo_directory)['defaults'][0]['AP']
    assert results['Greedy NMS'].metrics_all_images['AP'] == expected_ap
