"""Runs built-in configs before and after importing the package, and compares every result.

Usage: python -m tests.patches.bit_identity_worker
"""

import random
import sys
from importlib import import_module

import numpy as np
import torch
from mmdet.models import DetTTAModel
from mmengine.config import ConfigDict
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmengine.runner import set_random_seed
from torch.testing import assert_close

from tests.utils import models

STEP_COUNT = 3
CONFIGS = {
    'RetinaNet with CIoULoss': (
        models.RETINANET,
        {'bbox_head.reg_decoded_bbox': True, 'bbox_head.loss_bbox.type': 'CIoULoss'},
    ),
    'RetinaNet with Soft-NMS': (models.RETINANET, {'test_cfg.nms.type': 'soft_nms'}),
    # Its samplers draw from PyTorch's generator.
    'Faster R-CNN': (models.FASTER_RCNN, {}),
    # Its preprocessor draws the size of the next batch from Python's generator.
    'YOLOX': (
        'yolox/yolox_nano_8xb8-300e_coco.py',
        {'data_preprocessor.batch_augments.0': dict(random_size_range=(96, 160), interval=1)},
    ),
}


def get_rng_states():
    _, numpy_key, numpy_position, *_ = np.random.get_state()
    return dict(
        torch=torch.get_rng_state(),
        numpy=(numpy_key.tolist(), numpy_position),
        python=random.getstate()[1],
    )


def make_batch(flip_direction=None):
    images = models.make_images() * 50 + 128
    if flip_direction is not None:
        images = images.flip(-1 if flip_direction == 'horizontal' else -2)
    samples = [models.make_data_sample(), models.make_data_sample(models.GT_BOXES[:1])]
    for sample in samples:
        sample.set_metainfo(dict(flip=flip_direction is not None, flip_direction=flip_direction))
    return dict(inputs=list(images), data_samples=samples)


def train_detector(detector):
    """Run ``STEP_COUNT`` optimizer steps, and return the losses of each."""
    models.set_batch_norm_momentum_to_one(detector)
    optimizer = OptimWrapper(torch.optim.SGD(detector.parameters(), lr=1e-4, momentum=0.9))
    losses = [detector.train().train_step(make_batch(), optimizer) for _ in range(STEP_COUNT)]
    assert len({step_losses['loss'].item() for step_losses in losses}) == STEP_COUNT
    return losses


@torch.no_grad()
def predict_batch(model, batch):
    predictions = [sample.pred_instances for sample in model.eval().test_step(batch)]
    assert all(len(pred_instances) > 0 for pred_instances in predictions)
    return [pred_instances.to_dict() for pred_instances in predictions]


def predict_with_tta(detector):
    tta_cfg = ConfigDict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
    views = [make_batch(direction) for direction in (None, 'horizontal', 'vertical')]
    batch = {key: [view[key] for view in views] for key in ('inputs', 'data_samples')}
    return predict_batch(DetTTAModel(tta_cfg, module=detector), batch)


def run_config(config, overrides):
    set_random_seed(0)
    detector = models.build_detector(config, overrides)
    return dict(
        losses=train_detector(detector),
        predictions=predict_batch(detector, make_batch()),
        tta_predictions=predict_with_tta(detector),
        weights=detector.state_dict(),
        rng_states=get_rng_states(),
    )


def run_all_configs():
    return {name: run_config(config, overrides) for name, (config, overrides) in CONFIGS.items()}


def main():
    MessageHub.get_current_instance().update_info('iter', 0)  # YOLOX's preprocessor reads it
    expected = run_all_configs()
    diou_overrides = {'test_cfg.rcnn.nms.type': 'diou_nms', 'test_cfg.rpn.nms.type': 'diou_nms'}
    detector_built_before_import = models.build_detector(models.FASTER_RCNN, diou_overrides)

    assert 'mmdet_diou' not in sys.modules
    rng_states = get_rng_states()
    import_module('mmdet_diou')
    assert_close(get_rng_states(), rng_states, rtol=0, atol=0)

    assert_close(run_all_configs(), expected, rtol=0, atol=0)
    assert len(models.run_prediction(detector_built_before_import)[0]) > 0


if __name__ == '__main__':
    main()
