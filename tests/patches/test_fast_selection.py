"""Compares the fast path with MMDetection's ``predict_by_feat``, on logits without ties."""

import math
from functools import wraps
from unittest.mock import Mock

import pytest
import torch
from mmdet.models import RetinaHead, RPNHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine.config import ConfigDict
from torch.testing import assert_close

from mmdet_diou.ops import recording, transfer
from mmdet_diou.patches import fast_selection
from mmdet_diou.postprocess import batch, nms_config, priors
from tests.utils import models
from tests.utils.dense_heads import CONFIGS, build_head, make_img_metas, make_random_outputs

IMG_METAS = make_img_metas(2)


def assert_matches_mmdet(
    monkeypatch, head, outputs, expect_fast_path=True, expect_batch_nms=None, **options
):
    options = dict(batch_img_metas=IMG_METAS, rescale=True) | options
    if expect_batch_nms is None:
        has_nms = options.get('with_nms', True) or isinstance(head, RPNHead)
        expect_batch_nms = expect_fast_path and has_nms
    with monkeypatch.context() as patch:
        selection_spy = Mock(wraps=fast_selection.decode_candidates)
        patch.setattr(fast_selection, 'decode_candidates', selection_spy)
        nms_spy = Mock(wraps=batch.run_batch_nms)
        patch.setattr(batch, 'run_batch_nms', nms_spy)
        actual = head.predict_by_feat(*outputs, **options)
        assert (selection_spy.called, nms_spy.called) == (expect_fast_path, expect_batch_nms)
    with monkeypatch.context() as patch:
        patch.setattr(nms_config, 'limit_max_num', lambda cfg, max_num: cfg)
        patch.setattr(fast_selection, '_can_use_fast_path', lambda head, cfg: False)
        expected = head.predict_by_feat(*outputs, **options)
    # The CPU and CUDA kernels round a decayed score and a voted box differently.
    is_exact = outputs[0][0].is_cpu or head.test_cfg.nms.type == 'diou_nms'
    for actual_image, expected_image in zip(actual, expected, strict=True):
        assert actual_image.metainfo == expected_image.metainfo
        assert_close(
            dict(actual_image.items()),
            dict(expected_image.items()),
            rtol=3e-7 if is_exact else 1e-5,
            # GFL's matrix product rounds differently with another number of rows.
            atol=1e-4 if hasattr(head, 'integral') else 0,
            check_dtype=len(expected_image) > 0,  # without proposals, the RPN has float labels
        )
    return actual


@pytest.mark.parametrize('with_nms', [True, False])
@pytest.mark.parametrize(('score_thr', 'nms_pre'), [(0.05, 1000), (0, 30), (0.5, 100), (0.9, 100)])
@pytest.mark.parametrize('name', CONFIGS)
@pytest.mark.parametrize('backend', ['numba', 'eager'], indirect=True)
def test_fast_path_equals_mmdet(monkeypatch, backend, name, score_thr, nms_pre, with_nms):
    head = build_head(name, score_thr=score_thr, nms_pre=nms_pre)
    outputs = make_random_outputs(head, 2)
    predictions = assert_matches_mmdet(monkeypatch, head, outputs, with_nms=with_nms)
    assert (len(predictions[0]) > 0) == (score_thr < 0.9 or name == 'rpn')


@pytest.mark.parametrize(
    'test_cfg',
    [
        dict(nms=dict(type='greedy_nms', class_agnostic=True, max_num=20), min_bbox_size=9),
        dict(nms=dict(type='greedy_nms', score_threshold=0.3, vote_iou_threshold=0.3)),
        dict(nms=dict(type='soft_iou_nms'), max_per_img=15, min_bbox_size=-1),
        dict(nms=dict(type='soft_feature_nms', class_agnostic=True, vote_iou_threshold=0.4)),
    ],
)
@pytest.mark.parametrize('name', ['retinanet', 'atss', 'rpn', 'yolox'])
@pytest.mark.parametrize('backend', ['numba', 'eager'], indirect=True)
def test_fast_path_applies_nms_options(monkeypatch, backend, name, test_cfg):
    head = build_head(name, nms_pre=60, **test_cfg)
    outputs = make_random_outputs(head, 3)
    for level in outputs[0]:
        level[1] -= 30  # an image without candidates
    predictions = assert_matches_mmdet(
        monkeypatch, head, outputs, batch_img_metas=make_img_metas(3), rescale=name != 'atss'
    )
    assert len(predictions[0]) > 0 and len(predictions[2]) > 0


@pytest.mark.parametrize(
    'coder',
    [
        dict(target_means=(0.1, 0, -0.2, 0), target_stds=(0.1, 0.2, 9, 9)),
        dict(clip_border=False),
        dict(add_ctr_clamp=True, ctr_clamp=2),
        dict(type='LegacyDeltaXYWHBBoxCoder'),
        dict(_delete_=True, type='TBLRBBoxCoder'),
    ],
)
def test_fast_path_decodes_as_the_coder_does(monkeypatch, coder):
    head = build_head('retinanet', {'bbox_head.bbox_coder': coder})
    assert_matches_mmdet(monkeypatch, head, make_random_outputs(head, 2))


def test_fast_path_handles_changing_image_size(monkeypatch):
    head = build_head('retinanet')
    outputs = make_random_outputs(head, 2)
    transposed = [[level.transpose(2, 3) for level in maps] for maps in outputs]
    for maps in (outputs, outputs, transposed, outputs):
        assert_matches_mmdet(monkeypatch, head, maps)


@pytest.mark.parametrize('name', ['retinanet', 'yolox'])
@pytest.mark.parametrize('memory_format', [torch.contiguous_format, torch.channels_last])
def test_fast_path_handles_nan_logits_in_each_memory_format(monkeypatch, name, memory_format):
    head = build_head(name)
    outputs = make_random_outputs(head, 2)
    outputs[0][0][:, ::2, ::2] = math.nan
    outputs = [[level.to(memory_format=memory_format) for level in maps] for maps in outputs]
    assert_matches_mmdet(monkeypatch, head, outputs)
    assert outputs[0][0].isnan().any()


@pytest.mark.parametrize('name', ['retinanet', 'rpn', 'yolox'])
def test_fast_path_returns_bfloat16_for_bfloat16(name):
    head = build_head(name)
    outputs = [[level.bfloat16() for level in maps] for maps in make_random_outputs(head, 2)]
    options = dict(batch_img_metas=IMG_METAS, rescale=True)
    for image in head.predict_by_feat(*outputs, **options):
        assert len(image) > 0
        assert image.bboxes.dtype == image.scores.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ('name', 'overrides'),
    [
        ('retinanet', {'test_cfg.nms.type': 'nms'}),
        ('yolox', {'test_cfg.nms.type': 'nms'}),
        ('retinanet', {'test_cfg.nms_pre': -1}),
        ('retinanet', {'bbox_head.loss_cls': dict(_delete_=True, type='CrossEntropyLoss')}),
        ('rpn', {'rpn_head.loss_cls.use_sigmoid': False}),
    ],
)
def test_fast_path_is_skipped_for_unsupported_heads(monkeypatch, name, overrides):
    head = build_head(name, overrides)
    assert_matches_mmdet(monkeypatch, head, make_random_outputs(head, 2), expect_fast_path=False)


def test_fast_path_calls_overridden_post_processing(monkeypatch):
    head = build_head('retinanet')
    monkeypatch.setattr(RetinaHead, '_bbox_post_process', lambda self, results, **_: results[:3])
    outputs = make_random_outputs(head, 2)
    assert len(assert_matches_mmdet(monkeypatch, head, outputs, expect_batch_nms=False)[0]) == 3


def test_fast_path_calls_wrapped_post_processing(monkeypatch):
    head = build_head('retinanet')
    method = BaseDenseHead._bbox_post_process
    wrapper = wraps(method)(lambda *args, **kwargs: method(*args, **kwargs)[:3])
    monkeypatch.setattr(BaseDenseHead, '_bbox_post_process', wrapper)
    outputs = make_random_outputs(head, 2)
    assert len(assert_matches_mmdet(monkeypatch, head, outputs, expect_batch_nms=False)[0]) == 3


def test_fast_path_is_skipped_for_overridden_rpn_post_processing(monkeypatch):
    class CustomRPNHead(RPNHead):
        def _bbox_post_process(self, results, cfg, rescale, img_meta):
            return results[:3]

    head = build_head('rpn')
    head.__class__ = CustomRPNHead
    assert_matches_mmdet(monkeypatch, head, make_random_outputs(head, 2), expect_fast_path=False)


@pytest.mark.parametrize('name', ['retinanet', 'fcos'])
def test_fast_path_does_not_clip_without_img_shape(monkeypatch, name):
    head = build_head(name)
    img_metas = [meta | dict(img_shape=None) for meta in IMG_METAS]
    assert_matches_mmdet(monkeypatch, head, make_random_outputs(head, 2), batch_img_metas=img_metas)


def test_yolox_detections_have_the_gradient_of_mmdet(monkeypatch):
    def compute_gradients():
        detections = head.predict_by_feat(*outputs, batch_img_metas=IMG_METAS)
        total = sum(image.scores.sum() + image.bboxes.sum() for image in detections)
        return torch.autograd.grad(total, [level for maps in outputs for level in maps])

    head = build_head('yolox', score_thr=0.05)
    outputs = [[level.requires_grad_() for level in maps] for maps in make_random_outputs(head, 2)]
    actual = compute_gradients()
    monkeypatch.setattr(fast_selection, '_can_use_fast_path', lambda head, cfg: False)
    assert_close(actual, compute_gradients())


def test_recording_uses_neither_the_fast_path_nor_its_caches(monkeypatch):
    head = build_head('retinanet')
    outputs = make_random_outputs(head, 2)
    monkeypatch.setattr(fast_selection, 'is_recording', lambda: True)
    assert_matches_mmdet(monkeypatch, head, outputs, expect_fast_path=False)
    # The FeatureNMS heads have no other path.
    caches = priors._make_priors, transfer._copy_with_cache
    cache_states = [cache.cache_info() for cache in caches]
    monkeypatch.setattr(recording, 'is_compiling', lambda: True)
    fast_selection.decode_candidates(head, outputs, IMG_METAS, head.test_cfg)
    assert [cache.cache_info() for cache in caches] == cache_states


def test_embedding_head_equals_its_per_image_post_processing(monkeypatch):
    overrides = {'bbox_head.type': 'mmdet_diou.FeatureNMSRetinaHead', 'bbox_head.num_classes': 2}
    head = models.build_detector(models.RETINANET, overrides).bbox_head.eval()
    cfg = ConfigDict(head.test_cfg, nms=dict(type='feature_nms', distance_threshold=0.7))
    outputs = make_random_outputs(head, 2)
    actual = head.predict_by_feat(*outputs, IMG_METAS, cfg, True)
    monkeypatch.setattr(batch, '_can_process_at_once', lambda *args: False)
    expected = head.predict_by_feat(*outputs, IMG_METAS, cfg, True)
    assert_close([image.to_dict() for image in actual], [image.to_dict() for image in expected])
    assert len(actual[0]) > 0 and actual[0].embeddings.shape[1] == 32
