"""Runs `compare`, and the test loop that gives its expected metrics."""

import json
from unittest import mock

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from mmdet_diou.tools import cli

_COCO_KEYS = dict(AP='coco/bbox_mAP', AP50='coco/bbox_mAP_50', AP75='coco/bbox_mAP_75')


def read_results(work_dir):
    return json.loads((work_dir / 'results.json').read_text())


def write_json(path, content):
    path.write_text(json.dumps(content))
    return str(path)


def run_compare(demo_directory, work_dir, *options, checkpoint=None):
    checkpoint = checkpoint or demo_directory / 'iter_80.pth'
    args = demo_directory / 'demo.py', checkpoint, '--work-dir', work_dir, *options
    cli.main(['compare', *map(str, args)])


def run_test_loop(cfg, checkpoint):
    """Return the metrics that `mim test` prints."""
    cfg = Config(cfg.to_dict())
    cfg.load_from = str(checkpoint)
    with mock.patch.multiple(Runner, dump_config=mock.DEFAULT, _log_env=mock.DEFAULT):  # both slow
        return Runner.from_cfg(cfg).test()


def run_coco_test_loop(cfg, checkpoint):
    metrics = run_test_loop(cfg, checkpoint)
    return {name: metrics[key] for name, key in _COCO_KEYS.items()}


def get_greedy_ap(results):
    """Get AP, AP50 and AP75 of default greedy NMS, with the rounding of `CocoMetric`."""
    return {name: round(results['defaults'][0][name], 3) for name in _COCO_KEYS}


def annotate_detections(cfg, checkpoint, annotations, directory):
    """Make the detections of the real test loop the ground truth of `cfg`, so that its AP is 1."""
    cfg.test_evaluator = dict(type='CocoMetric', outfile_prefix=str(directory / 'test_loop'))
    run_test_loop(cfg, checkpoint)
    detections = json.loads((directory / 'test_loop.bbox.json').read_text())
    annotations['annotations'] = [
        dict(item, id=index, category_id=1, iscrowd=0, area=item['bbox'][2] * item['bbox'][3])
        for index, item in enumerate(detections, 1)
    ]
    image_ids = {item['image_id'] for item in detections}
    annotations['images'] = [image for image in annotations['images'] if image['id'] in image_ids]
    ann_file = write_json(directory / 'detections.json', annotations)
    cfg.test_dataloader.dataset.ann_file = ann_file
    cfg.test_evaluator = dict(type='CocoMetric', ann_file=ann_file)


def capture_error(capsys, function, *args, **kwargs):
    """Return the message of a command that must exit with status 2 and one line on stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exc_info:
        function(*args, **kwargs)
    stderr = capsys.readouterr().err
    assert exc_info.value.code == 2 and stderr.count('\n') == 1, stderr
    return stderr
