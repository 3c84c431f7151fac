"""The configs for the Distance-IoU paper's Tables 1 to 3."""

import math
import re
from pathlib import Path

import pytest
from mmengine import load
from mmengine.config import Config
from mmengine.runner import Runner

from tests.end_to_end.ground_truth_injection import run_test_loop_with_ground_truth

ROOT = Path(__file__).parents[2]
RECIPE_PATHS = sorted(ROOT.glob('configs/diou_*/*.py'))
COCO_1X_PATHS = sorted(ROOT.glob('configs/*/*_1x_coco.py'))
# Total batch size, learning rate, weight decay, iterations, milestones, NMS IoU threshold
PAPER_SETTINGS = {
    'diou_yolov3': (64, 1e-3, 5e-4, 50_000, [40_000, 45_000], 0.45),
    'diou_ssd': (32, 1e-3, 5e-4, 120_000, [80_000, 100_000], 0.45),
    'diou_faster_rcnn': (16, 0.02, 1e-4, 90_000, [60_000, 80_000], 0.5),
}


@pytest.mark.parametrize('path', RECIPE_PATHS, ids=lambda path: path.stem)
def test_recipe_has_paper_settings(path):
    cfg = Config.fromfile(path)
    family = path.parent.name
    loss_name, diou_nms, gpu_count = re.search(r'_(.?iou)(_diou-nms)?_(\d)xb', path.name).groups()
    optimizer = cfg.optim_wrapper.optimizer
    nms = cfg.model.test_cfg.get('rcnn', cfg.model.test_cfg).nms
    assert PAPER_SETTINGS[family] == (
        int(gpu_count) * cfg.train_dataloader.batch_size,
        optimizer.lr,
        optimizer.weight_decay,
        cfg.train_cfg.max_iters,
        cfg.param_scheduler[-1].milestones,
        nms.iou_threshold,
    )
    loss_bbox = cfg.model.get('roi_head', cfg.model).bbox_head.loss_bbox
    assert loss_bbox.type.lower() == f'mmdet_diou.{loss_name}loss'
    loss_weights = dict(
        diou_yolov3=1 if loss_name == 'diou' else 0.5, diou_ssd=5, diou_faster_rcnn=12
    )
    assert loss_bbox.loss_weight == loss_weights[family]
    assert cfg.model.backbone.norm_eval == (family == 'diou_faster_rcnn')
    assert nms.type == ('diou_nms' if diou_nms else 'greedy_nms')
    assert nms.get('beta', 1) == (0.6 if diou_nms and family == 'diou_yolov3' else 1)


def test_model_index_and_readmes_list_all_configs():
    metafiles = [load(ROOT / name) for name in load(ROOT / 'mmdet_diou/model-index.yml')['Import']]
    indexed_paths = [
        ROOT / model['Config'] for metafile in metafiles for model in metafile['Models']
    ]
    assert sorted(indexed_paths) == sorted(ROOT.glob('configs/*/*.py')) and len(RECIPE_PATHS) == 15
    assert all(
        f'({path.name})' in (path.parent / 'README.md').read_text() for path in indexed_paths
    )


@pytest.fixture
def default_data_layout(real_data_directory, tmp_path, monkeypatch):
    """Link the small real datasets to the paths at which the configs expect VOC and COCO."""
    voc = real_data_directory / 'voc100/VOCdevkit/VOC2012'
    coco = real_data_directory / 'coco100'
    links = {}
    for year in ('VOCdevkit/VOC2007', 'VOCdevkit/VOC2012'):
        links.update({f'{year}/{name}': voc / name for name in ('JPEGImages', 'Annotations')})
        for name, source in dict(trainval='train', test='val').items():
            links[f'{year}/ImageSets/Main/{name}.txt'] = voc / f'ImageSets/Main/{source}.txt'
    for split in ('train', 'val'):
        links[f'coco/{split}2017'] = coco
        links[f'coco/annotations/instances_{split}2017.json'] = coco / f'{split}.json'
    for name, source in links.items():
        (tmp_path / 'data' / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / 'data' / name).symlink_to(source)
    monkeypatch.chdir(tmp_path)


def make_config_param(path):
    is_fast = path.parent.name in ('diou_ssd', 'diou_yolov3') and '_diou-nms' in path.name
    return pytest.param(path, id=path.stem, marks=[] if is_fast else [pytest.mark.slow])


@pytest.mark.parametrize('path', [make_config_param(path) for path in RECIPE_PATHS + COCO_1X_PATHS])
def test_recipe_trains_and_evaluates_on_real_images(default_data_layout, path):
    cfg = Config.fromfile(path)
    cfg.merge_from_dict(
        {
            'work_dir': 'out',
            'log_level': 'ERROR',
            'randomness.seed': 0,
            'model.backbone.init_cfg': None,
        }
    )
    # Without pretrained weights, batch norm has to learn its statistics.
    cfg.model.backbone.norm_eval = False
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=2)
    cfg.param_scheduler = cfg.default_hooks.checkpoint = None
    cfg.optim_wrapper.optimizer.lr = 1e-5
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.update(batch_size=2, num_workers=0, persistent_workers=False)
    cfg.test_dataloader.dataset.indices = 2
    # An untrained model has no scores above the thresholds.
    test_cfg = cfg.model.test_cfg.get('rcnn', cfg.model.test_cfg)
    test_cfg.score_thr = 0
    if 'conf_thr' in test_cfg:
        test_cfg.conf_thr = test_cfg.nms.score_threshold = 0
    if is_coco := 'coco' in path.name:
        pipelines = cfg.train_dataloader.dataset.pipeline + cfg.test_dataloader.dataset.pipeline
        for transform in pipelines:
            if transform.type == 'Resize':
                transform.scale = (333, 200)

    runner = Runner.from_cfg(cfg)
    runner.train()
    assert 0 < runner.message_hub.get_scalar('train/loss_bbox').mean() < math.inf

    dataset = runner.test_dataloader.dataset
    data_infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    instances_by_image_id = {info['img_id']: info['instances'] for info in data_infos}
    if is_coco:  # by default, CocoMetric evaluates every image of the annotation file
        runner.test_evaluator.metrics[0].img_ids = list(instances_by_image_id)
    metrics, predictions = run_test_loop_with_ground_truth(runner, instances_by_image_id)
    assert metrics['coco/bbox_mAP' if is_coco else 'pascal_voc/AP'] == pytest.approx(1)
    assert metrics['coco/bbox_mAP_75' if is_coco else 'pascal_voc/AP75'] == pytest.approx(1)
    assert len(predictions) == 2
    for pred_instances, info in zip(predictions, data_infos):
        assert 0 < len(pred_instances) <= test_cfg.max_per_img
        assert pred_instances.bboxes.min() >= 0
        assert pred_instances.bboxes[:, 2].max() <= info['width'] + 0.01
        assert pred_instances.bboxes[:, 3].max() <= info['height'] + 0.01
