"""Writes a tiny detector's config, and runs `ablate` on it."""

import json
from functools import cache

from mmengine.config import Config

from mmdet_diou import config_path
from mmdet_diou.tools import cli
from mmdet_diou.tools.config.loading import load_config_with_data_root
from mmdet_diou.tools.demo.scenes import write_scenes

NUM_ITERS = 8


@cache
def _write_base_config(directory):
    data_root = directory / 'scenes'
    write_scenes(data_root, 'train', 8, seed=0)
    write_scenes(data_root, 'val', 4, seed=1)
    cfg = load_config_with_data_root(config_path('small/retinanet_r18_ciou_diou-nms.py'), data_root)
    demo_cfg = load_config_with_data_root(config_path('small/demo.py'), data_root)
    cfg.model.update(backbone=demo_cfg.model.backbone, neck=demo_cfg.model.neck)
    cfg.val_dataloader = cfg.test_dataloader = demo_cfg.test_dataloader
    cfg.train_dataloader = demo_cfg.train_dataloader
    cfg.merge_from_dict(
        {
            'model.bbox_head': dict(in_channels=48, feat_channels=16, reg_decoded_bbox=False),
            'model.bbox_head.anchor_generator': demo_cfg.model.bbox_head.anchor_generator,
            'model.bbox_head.loss_bbox': dict(type='L1Loss', loss_weight=1.0),
            'model.test_cfg': dict(score_thr=0, nms=dict(type='nms', iou_threshold=0.3)),
            'train_cfg': dict(max_iters=NUM_ITERS, val_interval=2),
            'train_dataloader.batch_size': 2,
            'param_scheduler': None,
            # A process has one visualizer per name, which keeps the directory of its first run.
            'visualizer': dict(name='without_backends', vis_backends=[]),
            'default_hooks.checkpoint.interval': 2,
            # Serializing runs the garbage collector, which takes longer than the training.
            **{
                f'{split}_dataloader.dataset.serialize_data': False
                for split in ('train', 'val', 'test')
            },
        }
    )
    path = directory / 'tiny.py'
    path.write_text('\n'.join(f'{key} = {value!r}' for key, value in cfg.to_dict().items()))
    return path


def write_config(tmp_path_factory, path, source=''):
    """Write a config that trains in a second with L1 loss, followed by `source`."""
    base_path = _write_base_config(tmp_path_factory.getbasetemp() / 'ablate')
    path.write_text(f'_base_ = {str(base_path)!r}\n{source}', encoding='utf-8')
    return path


def run_ablate(config, work_dir, *options):
    """Run the command, and return the content of `ablation.json`."""
    cli.main(['ablate', str(config), '--work-dir', str(work_dir), *map(str, options)])
    return read_results(work_dir)


def read_results(work_dir):
    return json.loads((work_dir / 'ablation.json').read_text())


def load_cell_config(cell):
    return Config.fromfile(f'{cell["directory"]}/train.py')
