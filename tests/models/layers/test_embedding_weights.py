"""FeatureNMS rejects an embedding tower that a checkpoint has left randomly initialized."""

import copy

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from mmengine.runner import Runner, load_state_dict

from mmdet_diou import config_path
from mmdet_diou.tools.config.loading import load_config_with_data_root
from mmdet_diou.tools.demo.scenes import write_scenes
from tests.utils import models

MESSAGE = 'checkpoint has no weights for .*embedding.*--retrofit'
IMAGE = np.zeros((128, 128, 3), np.uint8)


def remove_embedding_weights(state_dict):
    return {key: value for key, value in state_dict.items() if '.embedding.' not in key}


@pytest.fixture
def cfg(tmp_path):
    """Return a FeatureNMS config whose ``load_from`` has no embedding weights."""
    for seed, split in enumerate(('train', 'val')):
        write_scenes(tmp_path, split, 2, seed)
    cfg = load_config_with_data_root(config_path('small/demo.py'), tmp_path)
    init_default_scope('mmdet')
    weights = remove_embedding_weights(MODELS.build(cfg.model).state_dict())
    cfg.update(load_from=str(tmp_path / 'detector.pth'), work_dir=str(tmp_path), log_level='ERROR')
    torch.save(dict(state_dict=weights), cfg.load_from)
    return cfg


@pytest.mark.parametrize('hooks', [[], [dict(type='EMAHook')]])
def test_runner_test_rejects_missing_embedding_weights(cfg, hooks):
    cfg.custom_hooks = hooks
    with pytest.raises(ValueError, match=MESSAGE):
        Runner.from_cfg(cfg).test()


def test_inference_apis_reject_missing_embedding_weights(cfg):
    with pytest.raises(ValueError, match=MESSAGE):
        inference_detector(init_detector(copy.deepcopy(cfg), cfg.load_from, 'random', 'cpu'), IMAGE)
    with pytest.raises(ValueError, match=MESSAGE):
        DetInferencer(cfg, cfg.load_from, 'cpu', show_progress=False)(IMAGE)


@pytest.mark.parametrize(
    'options',
    [
        dict(custom_hooks=[dict(type='EMAHook', update_buffers=True)]),
        dict(model=dict(type='mmdet_diou.Retrofit', detector='RetinaNet')),
    ],
)
def test_training_validates_after_loading_no_embedding_weights(cfg, options):
    cfg.update(val_cfg={}, val_dataloader=cfg.test_dataloader, val_evaluator=cfg.test_evaluator)
    cfg.merge_from_dict({**options, 'train_cfg.max_iters': 1, 'model.test_cfg.score_thr': 0})
    runner = Runner.from_cfg(cfg)
    runner.train()
    assert 'val/coco/bbox_mAP' in runner.message_hub.log_scalars


@pytest.mark.parametrize('head_name', ['RetinaHead', 'YOLOXHead', 'StandardRoIHead'])
def test_head_requires_embedding_weights_only_for_feature_nms(head_name):
    model = models.build_with_embedding_head(head_name)
    models.run_prediction(model)
    load_state_dict(model, remove_embedding_weights(model.state_dict()))
    with pytest.raises(ValueError, match=MESSAGE):
        models.run_prediction(model)
    for nms_type in ('nms', 'diou_nms'):
        models.get_output_head(model).test_cfg.nms.type = nms_type
        assert len(models.run_prediction(model)[0]) > 0


@pytest.mark.parametrize('option', ['dim', 'stacked_convs'])
def test_head_rejects_weights_of_different_tower(option):
    other = models.build_with_embedding_head('RetinaHead', {f'bbox_head.embedding.{option}': 1})
    model = models.build_with_embedding_head('RetinaHead')
    load_state_dict(model, other.state_dict())
    with pytest.raises(ValueError, match=MESSAGE):
        models.run_prediction(model)


@pytest.mark.parametrize('loads_embedding_first', [False, True])
def test_head_accepts_embedding_weights_from_second_checkpoint(loads_embedding_first):
    model = models.build_with_embedding_head('RetinaHead')
    state_dicts = [remove_embedding_weights(model.state_dict()), model.state_dict()]
    for state_dict in reversed(state_dicts) if loads_embedding_first else state_dicts:
        model.load_state_dict(state_dict, strict=False)
    models.run_prediction(model)


def test_head_accepts_embedding_weights_updated_in_place():
    """``MeanTeacherHook`` updates a teacher, which never computes a loss, in this way."""
    model = models.build_with_embedding_head('RetinaHead')
    model.load_state_dict(remove_embedding_weights(model.state_dict()), strict=False)
    for parameter in model.parameters():
        parameter.data.add_(1e-4)
    models.run_prediction(model)


def test_soft_feature_nms_rejects_missing_weights_only_if_it_reads_embeddings():
    model = models.build_with_embedding_head('RetinaHead', nms='soft_feature_nms')
    load_state_dict(model, remove_embedding_weights(model.state_dict()))
    with pytest.raises(ValueError, match=MESSAGE):
        models.run_prediction(model)
    model.bbox_head.test_cfg.nms.embedding_weight = 0
    assert len(models.run_prediction(model)[0]) > 0
