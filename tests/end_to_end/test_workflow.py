"""Train, resume, test and infer through MMDetection's scripts."""

import json
import re
from pathlib import Path

import pytest
import torch
from mmdet.apis import DetInferencer
from mmengine import Config, load
from mmengine.runner import Runner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.testing import assert_close

from mmdet_diou import config_path
from mmdet_diou.tools.demo.scenes import write_scenes
from tests.end_to_end.ground_truth_injection import (
    load_coco_instances,
    run_test_loop_with_ground_truth,
)
from tests.utils import models
from tests.utils.processes import run_python

CONFIG = config_path('small/retinanet_r18_ciou_feature-nms.py')
MMDET_TOOLS = models.MMDET_CONFIG_DIRECTORY.parent / 'tools'


@pytest.fixture(params=['generated', pytest.param('real', marks=pytest.mark.slow)])
def data_root(request, tmp_path):
    if request.param == 'real':
        return request.getfixturevalue('real_data_directory') / 'bccd'
    for seed, split in enumerate(('train', 'val')):
        write_scenes(tmp_path / 'scenes', split, 4, seed)
    return tmp_path / 'scenes'


def compute_ap50_with_pycocotools(annotation_file, samples):
    """Evaluate the samples that ``test.py --out`` has saved against the annotation file."""
    ground_truth = COCO(annotation_file)
    category_ids = [category['id'] for category in ground_truth.dataset['categories']]
    results = [
        dict(
            image_id=sample['img_id'],
            category_id=category_ids[label],
            bbox=[x1, y1, x2 - x1, y2 - y1],
            score=score,
        )
        for sample in samples
        for (x1, y1, x2, y2), score, label in zip(
            *(sample['pred_instances'][name].tolist() for name in ('bboxes', 'scores', 'labels'))
        )
    ]
    ground_truth.dataset.setdefault('info', {})  # `loadRes` requires it
    coco_eval = COCOeval(ground_truth, ground_truth.loadRes(results), 'bbox')
    coco_eval.params.imgIds = [sample['img_id'] for sample in samples]
    coco_eval.params.maxDets = [1000]
    coco_eval.evaluate()
    coco_eval.accumulate()
    precision = coco_eval.eval['precision'][0, :, :, 0, 0]
    return precision[precision >= 0].mean()


def test_workflow_trains_resumes_tests_and_infers(tmp_path, data_root):
    def run_script(script, *args, max_iters):
        options = [
            'model.backbone.init_cfg=None',
            'model.test_cfg.score_thr=0',
            'train_dataloader.batch_size=1',
            'val_dataloader.dataset.indices=2',
            'test_dataloader.dataset.indices=2',
            f'train_cfg.max_iters={max_iters}',
            'default_hooks.logger.interval=1',
        ]
        arguments = CONFIG, *args, '--work-dir', tmp_path, '--cfg-options', *options
        return run_python(MMDET_TOOLS / script, *arguments, DATA_ROOT=str(data_root))

    run_script('train.py', max_iters=2)
    stdout = run_script('train.py', '--resume', max_iters=4)
    assert re.findall(r'Iter\(train\) \[ *(\d)/4\].*loss_embedding', stdout) == ['3', '4']

    checkpoint = str(tmp_path / 'iter_4.pth')
    stdout = run_script('test.py', checkpoint, '--out', tmp_path / 'samples.pkl', max_iters=4)
    samples = load(tmp_path / 'samples.pkl')
    logged_ap50 = float(re.search(r'coco/bbox_mAP_50: (\S+)', stdout)[1])
    expected_ap50 = compute_ap50_with_pycocotools(data_root / 'val.json', samples)
    assert logged_ap50 == pytest.approx(expected_ap50, abs=5e-4)  # the log has three decimals

    # That AP is close to 0 after four steps, so check the evaluator on a known result too.
    cfg = Config.fromfile(tmp_path / Path(CONFIG).name)  # as test.py has saved it
    cfg.log_level = 'ERROR'
    instances_by_image_id = load_coco_instances(data_root / 'val.json')
    metrics, _ = run_test_loop_with_ground_truth(Runner.from_cfg(cfg), instances_by_image_id)
    assert metrics['coco/bbox_mAP'] == 1

    inferencer = DetInferencer(weights=checkpoint, device='cpu', show_progress=False)
    categories = load(data_root / 'train.json')['categories']
    class_names = tuple(category['name'] for category in categories)
    assert inferencer.model.dataset_meta['classes'] == class_names
    image_path = samples[0]['img_path']
    inferencer(image_path, out_dir=str(tmp_path), no_save_pred=False, no_save_vis=True)
    (saved_prediction,) = (json.loads(path.read_text()) for path in tmp_path.glob('preds/*.json'))
    (sample,) = inferencer(image_path, return_datasamples=True)['predictions']
    pred_instances = sample.pred_instances
    assert len(pred_instances) > 0 and saved_prediction['bboxes'] == pred_instances.bboxes.tolist()
    assert_close(pred_instances.scores, samples[0]['pred_instances']['scores'])
    assert_close(pred_instances.embeddings.norm(dim=1), torch.ones(len(pred_instances)))
