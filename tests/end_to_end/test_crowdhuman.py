"""The FeatureNMS paper's config, on COCO-format data converted to CrowdHuman's format."""

import json
import re
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import CheckpointLoader, Runner
from torch.nn import functional

from mmdet_diou import config_path
from mmdet_diou.tools.demo.scenes import write_scenes
from tests.end_to_end.ground_truth_injection import (
    load_coco_instances,
    run_test_loop_with_ground_truth,
)
from tests.utils import models
from tests.utils.processes import run_python

PAPER_CONFIG = config_path('feature_nms/retinanet_r50_fpn_feature-nms_1xb4-800k_crowdhuman.py')
MMDET_TOOLS = models.MMDET_CONFIG_DIRECTORY.parent / 'tools'
SMALL_MODEL_OPTIONS = [
    'model.backbone.depth=18',
    'model.backbone.base_channels=8',
    'model.neck.in_channels=[8,16,32,64]',
    'model.neck.out_channels=16',
    'model.bbox_head.in_channels=16',
    'model.bbox_head.feat_channels=16',
]


def convert_to_odgt(coco_directory, output_directory, image_count):
    """Write the first images of both splits in CrowdHuman's layout."""
    (output_directory / 'Images').mkdir(parents=True)
    for split in ('train', 'val'):
        content = json.loads((coco_directory / f'{split}.json').read_bytes())
        lines = []
        for image in content['images'][:image_count]:
            image_id = f'{split}_{image["id"]}'
            image_path = output_directory / f'Images/{image_id}.jpg'
            image_path.symlink_to(coco_directory / image['file_name'])
            boxes = [
                dict(tag='mask' if annotation['iscrowd'] else 'person', vbox=annotation['bbox'])
                for annotation in content['annotations']
                if annotation['image_id'] == image['id']
            ]
            lines.append(json.dumps(dict(ID=image_id, gtboxes=boxes)))
        (output_directory / f'annotation_{split}.odgt').write_text('\n'.join(lines))


@pytest.fixture
def coco_directory(request, tmp_path):
    if request.param == 'real':
        return request.getfixturevalue('real_data_directory') / 'mot_crowd'
    for seed, split in enumerate(('train', 'val')):
        write_scenes(tmp_path / 'scenes', split, 2, seed)
    return tmp_path / 'scenes'


@pytest.mark.parametrize(
    ('coco_directory', 'model_options'),
    [
        pytest.param('generated', SMALL_MODEL_OPTIONS, id='generated-small'),
        pytest.param('real', SMALL_MODEL_OPTIONS, id='real-small', marks=pytest.mark.slow),
        pytest.param('real', [], id='real-full', marks=pytest.mark.slow),
    ],
    indirect=['coco_directory'],
)
def test_crowdhuman_config_trains_resumes_and_evaluates(tmp_path, coco_directory, model_options):
    convert_to_odgt(coco_directory, tmp_path / 'data', image_count=2)

    def run_training(max_iters, *args):
        options = [
            *model_options,
            'model.backbone.init_cfg=None',
            'train_dataloader.batch_size=1',
            f'train_cfg.max_iters={max_iters}',
            'train_cfg.switch_iter=2',
            'train_cfg.val_interval=3',
            'optim_wrapper.optimizer.lr=0.01',
            'default_hooks.logger.interval=1',
        ]
        arguments = PAPER_CONFIG, *args, '--work-dir', tmp_path, '--cfg-options', *options
        stdout = run_python(MMDET_TOOLS / 'train.py', *arguments, DATA_ROOT=str(tmp_path / 'data'))
        checkpoint = CheckpointLoader.load_checkpoint(str(tmp_path / f'iter_{max_iters}.pth'))
        return stdout, checkpoint['state_dict']

    _, initial_state = run_training(2)
    stdout, resumed_state = run_training(3, '--resume')
    assert re.findall(r'Iter\(train\) \[(\d)/3\]', stdout) == ['3']
    assert re.search(r'crowd/AP50: \S+ +crowd/AP75: \S+ +crowd/MR', stdout)
    for key in initial_state:
        if key.startswith(('backbone.conv1', 'backbone.bn1')):
            assert initial_state[key].equal(resumed_state[key])
    assert not initial_state['backbone.layer1.0.bn1.running_mean'].equal(
        resumed_state['backbone.layer1.0.bn1.running_mean']
    )
    # The resumed step ran with the weights that the first run had learned.
    names = 'cls', 'bbox', 'embedding'
    logged_sigmas = [float(re.search(rf'sigma_{name}: (\S+)', stdout)[1]) for name in names]
    saved_sigmas = [
        initial_state[f'bbox_head.loss_weighting.sigma.loss_{name}'].item() for name in names
    ]
    assert logged_sigmas == pytest.approx(saved_sigmas, abs=1e-4)
    assert logged_sigmas != pytest.approx([1, 1, 1], abs=1e-3)

    cfg = Config.fromfile(tmp_path / Path(PAPER_CONFIG).name)  # as the training has saved it
    cfg.update(load_from=str(tmp_path / 'iter_3.pth'), resume=False, log_level='ERROR')
    cfg.test_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.model.test_cfg.score_thr = 0
    instances_by_image_id = {
        f'val_{image_id}': instances
        for image_id, instances in load_coco_instances(coco_directory / 'val.json').items()
    }
    runner = Runner.from_cfg(cfg)
    metrics, predictions = run_test_loop_with_ground_truth(runner, instances_by_image_id)
    assert metrics == pytest.approx({'crowd/AP50': 1, 'crowd/AP75': 1, 'crowd/MR': 0}, abs=1e-9)
    assert [len(pred_instances) > 0 for pred_instances in predictions] == [True, True]


def test_crowdhuman_config_has_paper_learning_rates():
    cfg = Config.fromfile(PAPER_CONFIG)
    optimizer = OptimWrapper(torch.optim.SGD([torch.zeros(1)], cfg.optim_wrapper.optimizer.lr))
    # A thousandth of the schedule, whose iterations then stand for the paper's in thousands
    warmup_cfg, *decay_cfgs = cfg.param_scheduler
    scheduler_cfgs = [dict(warmup_cfg, end=warmup_cfg.end // 1000)] + [
        dict(decay_cfg, milestones=[step // 1000 for step in decay_cfg.milestones])
        for decay_cfg in decay_cfgs
    ]
    schedulers = [
        PARAM_SCHEDULERS.build(scheduler_cfg, default_args=dict(optimizer=optimizer))
        for scheduler_cfg in scheduler_cfgs
    ]
    learning_rates = []
    for _ in range(cfg.train_cfg.max_iters // 1000):
        learning_rates += optimizer.get_lr()['lr']
        optimizer.optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    expected = [1e-5] + [1e-4] * 99 + [5e-5] * 100 + [1e-5] * 200 + [5e-6] * 400
    assert learning_rates == pytest.approx(expected)


def test_crowdhuman_config_follows_released_code():
    cfg = Config.fromfile(PAPER_CONFIG)
    model = models.build_detector(cfg)
    head = model.bbox_head
    logits = torch.randn(6, 1)
    labels = torch.tensor([0, 1, 1, 0, 1, 1])  # 0 is the person, 1 the background
    expected = functional.binary_cross_entropy_with_logits(logits, (labels == 0).float()[:, None])
    torch.testing.assert_close(head.loss_cls(logits, labels), expected)
    deltas = torch.randn(6, 4) * 0.05
    expected = functional.huber_loss(deltas, torch.zeros(6, 4), delta=0.05)
    torch.testing.assert_close(head.loss_bbox(deltas, torch.zeros(6, 4)), expected)
    assert head.assigner.neg_iou_thr == head.assigner.pos_iou_thr == 0.5
    assert all(isinstance(conv.norm, torch.nn.BatchNorm2d) for conv in model.neck.fpn_convs)

    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    decays = {parameter: group['weight_decay'] for group in groups for parameter in group['params']}
    assert not any(group['decoupled_weight_decay'] for group in groups)
    assert decays[head.retina_cls.weight] == 1e-4
    assert decays[model.neck.fpn_convs[0].norm.weight] == 0
    assert decays[head.loss_weighting.sigma['loss_cls']] == 0

    for pipeline in (cfg.train_dataloader.dataset.pipeline, cfg.train_cfg.switch_pipeline):
        assert pipeline[2]['ratio_range'] == (0.9, 1.1)
    for split in ('train', 'val', 'test'):
        assert cfg[f'{split}_dataloader'].dataset.ignore_regions is False
