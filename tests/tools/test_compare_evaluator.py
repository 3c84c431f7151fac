import tempfile
from unittest.mock import Mock

import pytest
from mmdet.evaluation import CocoMetric
from mmengine.config import ConfigDict

from tests.tools.compare_runs import (
    annotate_detections,
    get_greedy_ap,
    read_results,
    run_coco_test_loop,
    run_compare,
    run_test_loop,
    write_json,
)


def test_compare_follows_proposal_nums(
    demo_cfg, demo_checkpoint, compare_config, annotations, tmp_path
):
    demo_cfg.model.test_cfg.update(score_thr=0, max_per_img=150, nms=dict(iou_threshold=0.7))
    demo_cfg.test_dataloader.dataset.indices = 2
    annotate_detections(demo_cfg, demo_checkpoint, annotations, tmp_path)
    assert len(annotations['annotations']) == 2 * 150
    limited = round(67 / 101, 3)  # a recall of 100 / 150 reaches 67 of COCO's 101 recall points
    for proposal_nums, ap, ap50, mim_test_ap in [
        ((300, 500, 1000), 1, 1, -1),
        ((1, 10, 100, 1000), limited, limited, limited),
        ((1000, 100, 300), limited, 1, limited),
    ]:
        demo_cfg.test_evaluator.proposal_nums = proposal_nums
        results = compare_config(demo_cfg)
        assert get_greedy_ap(results) == dict(AP=ap, AP50=ap50, AP75=ap50)
        check = results['evaluator_check']
        assert check['mim_test'] == dict(AP=mim_test_ap, AP50=ap50, AP75=ap50)
        assert check['status'] == ('verified' if mim_test_ap == ap else 'different')


def test_compare_reports_both_values_for_subset_of_ann_file(
    demo_cfg, demo_directory, demo_checkpoint, disable_tuning, tmp_path, capsys
):
    ann_file = str(demo_directory / 'scenes/val.json')
    demo_cfg.test_dataloader.dataset.indices = 3
    expected = run_coco_test_loop(demo_cfg, demo_checkpoint)
    demo_cfg.test_evaluator.ann_file = ann_file
    mim_test = run_coco_test_loop(demo_cfg, demo_checkpoint)
    options = 'test_dataloader.dataset.indices=3', f'test_evaluator.ann_file={ann_file}'
    run_compare(demo_directory, tmp_path, '--cfg-options', 'model.test_cfg.nms.type=nms', *options)
    results = read_results(tmp_path)
    assert get_greedy_ap(results) == expected and mim_test['AP50'] < expected['AP50'] / 2
    check = results['evaluator_check']
    assert (check['status'], check['mim_test']) == ('different', mim_test)
    for text in (capsys.readouterr().out, (tmp_path / 'report.html').read_text(encoding='utf-8')):
        assert '`mim test` differs' in text and 'Verified' not in text
        assert all(f'AP50 {100 * metrics["AP50"]:.1f}' in text for metrics in (expected, mim_test))
        assert '12 images that are not in the test set' in text


@pytest.mark.parametrize(
    ('nms', 'method'),
    [
        (dict(type='feature_nms', iou_threshold=0.5), 'FeatureNMS'),
        (dict(type='soft_nms', iou_threshold=0.4), "The config's NMS"),
    ],
)
def test_compare_verifies_row_of_configured_nms(
    demo_cfg, demo_checkpoint, compare_config, nms, method
):
    demo_cfg.model.test_cfg.nms = nms
    demo_cfg.test_evaluator = dict(type='mmdet_diou.CrowdMetric', prefix='test')
    check = compare_config(demo_cfg)['evaluator_check']
    assert (check['status'], check['method']) == ('verified', method)
    expected = run_test_loop(demo_cfg, demo_checkpoint)
    assert {f'test/{name}': value for name, value in check['mim_test'].items()} == expected


def test_compare_clips_boxes_like_crowd_metric(demo_cfg, compare_config, annotations, tmp_path):
    # Each box near the bottom extends far below its image, like a truncated full-body box.
    heights = {image['id']: image['height'] for image in annotations['images']}
    for annotation in annotations['annotations']:
        _, y, _, height = annotation['bbox']
        if y + height > 0.8 * heights[annotation['image_id']]:
            annotation['bbox'][3] = 1000
    demo_cfg.test_dataloader.dataset.ann_file = write_json(tmp_path / 'val.json', annotations)
    ap50 = {}
    for clip_to_image in (False, True):
        demo_cfg.test_evaluator = dict(type='mmdet_diou.CrowdMetric', clip_to_image=clip_to_image)
        check = compare_config(demo_cfg)['evaluator_check']
        assert check['status'] == 'verified'
        ap50[clip_to_image] = check['compare']['AP50']
    assert ap50[True] > ap50[False] + 0.02


def test_compare_reads_no_ignore_key_like_coco_metric(
    demo_cfg, compare_config, annotations, tmp_path
):
    for annotation in annotations['annotations'][::2]:
        annotation['ignore'] = 1
    ann_file = write_json(tmp_path / 'val.json', annotations)
    demo_cfg.test_evaluator = dict(type='CocoMetric', ann_file=ann_file)
    assert compare_config(demo_cfg)['evaluator_check']['status'] == 'verified'


def test_compare_reads_threshold_from_iou_thr(demo_cfg, compare_config):
    demo_cfg.model.test_cfg.nms = dict(type='nms', iou_thr=0.7)
    assert compare_config(demo_cfg)['defaults'][0]['nms']['iou_threshold'] == 0.7


@pytest.mark.parametrize(
    ('options', 'reason'),
    [
        ({'test_evaluator.metric': ['segm', 'bbox']}, None),
        ({'test_evaluator.format_only': True}, 'format_only=True'),
        ({'test_evaluator.metric': 'proposal'}, "metric='proposal'"),
        ({'test_evaluator.metric_items': ['mAP_s']}, 'returned none of AP'),
        ({'test_evaluator.proposal_nums': (100,)}, 'failed with IndexError'),
        ({'test_evaluator.type': 'DumpProposals'}, 'has none of CocoMetric'),
        ({'test_cfg.type': 'ValLoop'}, "test_cfg.type='ValLoop'"),
    ],
)
def test_evaluator_check_leaves_no_files_and_explains_missing_result(
    demo_cfg, compare_config, tmp_path, monkeypatch, capsys, options, reason
):
    (tmp_path / 'output').mkdir()
    monkeypatch.setattr(tempfile, 'tempdir', str(tmp_path / 'output'))
    demo_cfg.test_dataloader.dataset.indices = 2
    demo_cfg.merge_from_dict(
        {'test_evaluator.outfile_prefix': str(tmp_path / 'output/results'), **options}
    )
    check = compare_config(demo_cfg)['evaluator_check']
    assert not [*tmp_path.glob('output/*'), *tmp_path.glob('compare/cache/*/*/**')]
    output = capsys.readouterr().out
    assert 'Average Precision' not in output
    assert check['status'] == ('unchecked' if reason else 'verified')
    assert not reason or ('Not verified against `mim test`' in output and reason in output)


@pytest.mark.parametrize('uses_ann_file', [False, True])
def test_evaluator_result_is_cached_until_its_inputs_change(
    demo_cfg, compare_config, annotations, tmp_path, monkeypatch, capsys, uses_ann_file
):
    compute_metrics = Mock(wraps=CocoMetric.compute_metrics)
    monkeypatch.setattr(CocoMetric, 'compute_metrics', lambda *args: compute_metrics(*args))
    annotations['images'] = annotations['images'][:2]
    annotations['annotations'] = [a for a in annotations['annotations'] if a['image_id'] < 2]
    node = demo_cfg.test_evaluator if uses_ann_file else demo_cfg.test_dataloader.dataset
    node.ann_file = write_json(tmp_path / 'val.json', annotations)
    demo_cfg.test_dataloader.dataset.indices = 2

    def runs_evaluator():
        compute_metrics.reset_mock()
        assert compare_config(demo_cfg)['evaluator_check']['status'] == 'verified'
        return compute_metrics.called

    assert runs_evaluator()
    capsys.readouterr()
    assert not runs_evaluator()
    assert 'Using the cached result of test_evaluator' in capsys.readouterr().out
    annotations['annotations'][0]['bbox'][2] += 10
    write_json(tmp_path / 'val.json', annotations)
    assert runs_evaluator()
    demo_cfg.model.test_cfg.nms.iou_threshold = 0.3
    assert runs_evaluator()
    demo_cfg.model.test_cfg.max_per_img = 2
    assert runs_evaluator()
    assert capsys.readouterr().out.count('Using the cached candidates') == 3


def test_compare_pairs_images_of_concat_dataset_with_repeated_and_mixed_ids(
    demo_cfg, demo_directory, compare_config, annotations, tmp_path
):
    datasets = []
    for part, convert_id in enumerate([int, int, 'image_{}'.format]):
        ids = {5 * part + index: convert_id(index) for index in range(5)}
        content = dict(
            annotations,
            images=[dict(i, id=ids[i['id']]) for i in annotations['images'] if i['id'] in ids],
            annotations=[
                dict(item, image_id=ids[item['image_id']])
                for item in annotations['annotations']
                if item['image_id'] in ids
            ],
        )
        ann_file = write_json(tmp_path / f'{part}.json', content)
        datasets.append(dict(demo_cfg.test_dataloader.dataset, ann_file=ann_file))
    demo_cfg.test_dataloader.dataset = ConfigDict(type='ConcatDataset', datasets=datasets)
    demo_cfg.test_dataloader.sampler.shuffle = True
    results = compare_config(demo_cfg)
    assert get_greedy_ap(results) == get_greedy_ap(read_results(demo_directory))
    assert results['evaluator_check']['status'] != 'verified'
