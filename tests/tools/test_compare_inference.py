from unittest.mock import Mock

import pytest
import torch
from mmcv.transforms import Resize
from mmdet.models import FPN, RetinaHead
from mmdet.registry import MODELS
from mmengine.config import Config
from PIL import Image, ImageOps
from torch import nn

from mmdet_diou import FeatureNMSRetinaHead, config_path
from mmdet_diou.tools.checkpoint import read_weights
from mmdet_diou.tools.compare.forward_reuse import reuse_forward_outputs
from mmdet_diou.tools.compare.inference import CandidatePredictor
from mmdet_diou.tools.errors import UsageError
from tests.tools.compare_runs import (
    annotate_detections,
    capture_error,
    get_greedy_ap,
    read_results,
    run_coco_test_loop,
    run_test_loop,
    write_json,
)
from tests.utils import models


@pytest.mark.parametrize(
    'options',
    [dict(batch_sampler=dict(type='AspectRatioBatchSampler')), dict(sampler=dict(shuffle=True))],
    ids=['batch_sampler', 'shuffle'],
)
def test_compare_matches_test_loop_for_sampler_that_reorders_images(
    demo_cfg, demo_directory, demo_checkpoint, compare_config, annotations, tmp_path, options
):
    for record in annotations['images']:
        border = (0, 0, 0, 32) if record['id'] % 2 else (0, 0, 32, 0)
        with Image.open(demo_directory / 'scenes' / record['file_name']) as image:
            image = ImageOps.expand(image, border, 'lightgray')
        record.update(file_name=str(tmp_path / f'{record["id"]}.png'))
        record.update(width=image.width, height=image.height)
        image.save(record['file_name'])
    demo_cfg.test_dataloader.update(batch_size=4, **options)
    demo_cfg.test_dataloader.dataset.ann_file = write_json(tmp_path / 'val.json', annotations)
    demo_cfg.test_dataloader.dataset.pipeline[1].scale = (160, 128)
    results = compare_config(demo_cfg)
    expected = run_coco_test_loop(demo_cfg, demo_checkpoint)
    assert get_greedy_ap(results) == expected and expected['AP50'] > 0.2
    assert results['evaluator_check']['status'] == 'verified'


def test_compare_evaluates_images_that_test_loop_drops(
    demo_cfg, demo_directory, demo_checkpoint, compare_config
):
    demo_cfg.test_dataloader.update(batch_size=8, drop_last=True)
    results = compare_config(demo_cfg)
    assert get_greedy_ap(results) == get_greedy_ap(read_results(demo_directory))
    check = results['evaluator_check']
    assert check['mim_test'] == run_coco_test_loop(demo_cfg, demo_checkpoint)
    assert check['reasons'] == ['the sampler of test_dataloader skips 7 images']


def test_compare_stops_infinite_sampler(demo_cfg, demo_directory, compare_config):
    demo_cfg.test_dataloader.sampler = dict(type='InfiniteSampler')
    assert get_greedy_ap(compare_config(demo_cfg)) == get_greedy_ap(read_results(demo_directory))


def test_compare_rejects_dataset_that_substitutes_images(
    demo_cfg, compare_config, monkeypatch, capsys
):
    resize = Resize.__call__
    monkeypatch.setattr(
        Resize, '__call__', lambda self, data: None if data['img_id'] == 3 else resize(self, data)
    )
    demo_cfg.test_dataloader.dataset.test_mode = False
    assert '00003.png; remove the transform' in capture_error(capsys, compare_config, demo_cfg)


def test_compare_clips_after_nms_for_yolov3_recipe(demo_cfg, compare_config, annotations, tmp_path):
    recipe = Config.fromfile(config_path('diou_yolov3/yolov3_d53_ciou_8xb8-50k_voc0712.py'))
    head = recipe.model.bbox_head
    head.update(num_classes=1, in_channels=[48, 48], out_channels=[8, 8], featmap_strides=[8, 16])
    head.anchor_generator.update(base_sizes=[[(60, 90)], [(150, 120)]], strides=[8, 16])
    demo_cfg.model.update(type='YOLOV3', train_cfg=None)
    demo_cfg.model.bbox_head = head
    demo_cfg.model.test_cfg = dict(recipe.model.test_cfg, max_per_img=50)
    demo_cfg.test_dataloader.update(batch_size=1, dataset=dict(indices=3))
    checkpoint = tmp_path / 'yolov3.pth'
    torch.save(MODELS.build(demo_cfg.model).state_dict(), checkpoint)
    annotate_detections(demo_cfg, checkpoint, annotations, tmp_path)
    assert any(item['bbox'][0] == 0 for item in annotations['annotations'])
    results = compare_config(demo_cfg, checkpoint)
    assert get_greedy_ap(results) == dict(AP=1, AP50=1, AP75=1)
    assert results['evaluator_check']['status'] == 'verified'

    demo_cfg.test_evaluator = recipe.test_evaluator
    demo_cfg.test_dataloader.dataset.pipeline.insert(2, dict(type='LoadAnnotations'))
    check = compare_config(demo_cfg, checkpoint)['evaluator_check']
    expected = run_test_loop(demo_cfg, checkpoint)
    assert check['evaluator'] == 'VOCRangeMetric' and len(check['mim_test']) == 3
    assert all(value == expected[f'pascal_voc/{name}'] for name, value in check['mim_test'].items())


@pytest.mark.parametrize('field', ['bboxes', 'scores'])
def test_compare_rejects_step_after_nms_in_any_image(
    demo_cfg, compare_config, monkeypatch, capsys, field
):
    def post_process(head, results, cfg, rescale, with_nms, img_meta):
        results = RetinaHead._bbox_post_process(head, results, cfg, rescale, with_nms, img_meta)
        if img_meta['img_id'] == 11:
            results[field] = results[field] * (1 - 1 / len(results))
        return results

    monkeypatch.setattr(FeatureNMSRetinaHead, '_bbox_post_process', post_process, raising=False)
    demo_cfg.test_dataloader.batch_size = 2
    message = capture_error(capsys, compare_config, demo_cfg)
    assert 'after NMS in' in message and '00011.png' in message


def predict_candidates(config):
    cfg = Config(dict(model=models.make_model_config(config)))
    weights = models.build_detector(config).state_dict()
    batch = dict(inputs=list(models.make_images(1)), data_samples=[models.make_data_sample()])
    (prediction,) = CandidatePredictor(cfg, weights, torch.device('cpu')).predict_batch(batch)
    return prediction.candidates


def test_candidate_predictor_returns_every_box_of_last_cascade_stage():
    candidates = predict_candidates('cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py')
    assert len(candidates) == 100 * 2  # proposals times classes


# An RPN runs NMS on each level separately, and then discards the level indices.
@pytest.mark.parametrize('config', ['paa/paa_r50_fpn_1x_coco.py', 'rpn/rpn_r50_fpn_1x_coco.py'])
def test_candidate_predictor_rejects_head_that_it_cannot_reproduce(config):
    with pytest.raises(UsageError, match='after NMS'):
        predict_candidates(config)


def test_compare_runs_network_once_per_batch(demo_cfg, compare_config, monkeypatch):
    forward = Mock(wraps=FPN.forward)
    monkeypatch.setattr(FPN, 'forward', lambda *args: forward(*args))
    demo_cfg.test_dataloader.batch_size = 5
    compare_config(demo_cfg)
    assert forward.call_count == 3


def test_compare_uses_mixed_precision_of_test_loop(demo_cfg, compare_config, monkeypatch):
    dtypes = set()
    forward = FPN.forward

    def record_dtype(neck, inputs):
        outputs = forward(neck, inputs)
        dtypes.add(outputs[0].dtype)
        return outputs

    monkeypatch.setattr(FPN, 'forward', record_dtype)
    demo_cfg.test_cfg.fp16 = True
    demo_cfg.test_dataloader.dataset.indices = 2
    compare_config(demo_cfg)
    assert dtypes == {torch.float16 if torch.cuda.is_available() else torch.bfloat16}


def test_compare_rejects_feature_nms_without_embedding_weights(
    demo_cfg, demo_checkpoint, compare_config, tmp_path, capsys
):
    weights = read_weights(str(demo_checkpoint))
    checkpoint = tmp_path / 'plain.pth'
    torch.save({key: value for key, value in weights.items() if 'embed' not in key}, checkpoint)
    demo_cfg.test_dataloader.dataset.indices = 2
    demo_cfg.model.test_cfg.nms = dict(type='feature_nms')
    assert 'bbox_head.embedding.' in capture_error(capsys, compare_config, demo_cfg, checkpoint)

    demo_cfg.model.bbox_head.type = 'RetinaHead'
    for options in ({}, dict(iou_low=0.2)):
        demo_cfg.model.test_cfg.nms.update(options)
        message = capture_error(capsys, compare_config, demo_cfg, checkpoint)
        assert "nms.type='feature_nms' needs embeddings" in message


@torch.no_grad()
def test_reuse_forward_outputs_recomputes_after_change():
    model = nn.Sequential(nn.Linear(2, 2))
    inputs = torch.ones(2)
    with reuse_forward_outputs(model):
        output = model(inputs)
        expected = output.clone()
        assert model(inputs.clone()) is output and model(2 * inputs) is not output
        output.zero_()
        assert model(inputs).equal(expected)
        assert not model(inputs.add_(1)).equal(expected)
    assert model(inputs) is not model(inputs)
