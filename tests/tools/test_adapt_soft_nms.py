"""The values of ``--nms`` that write soft suppression or FeatureNMS."""

import pytest

from tests.tools.adapt_runs import load_adapt_output, write_config
from tests.utils import models

EXPECTED_NMS_CFGS = {
    'soft': dict(type='soft_feature_nms', embedding_weight=0, vote_iou_threshold=0.6),
    'feature': dict(type='soft_feature_nms', vote_iou_threshold=0.6),
    'feature-paper': dict(type='feature_nms'),
}


@pytest.mark.parametrize('nms_name', EXPECTED_NMS_CFGS)
def test_adapt_writes_nms_and_head_that_predict(tmp_path, nms_name):
    cfg = load_adapt_output(write_config(tmp_path / 'base.py'), '--nms', nms_name)
    assert cfg.model.test_cfg.nms == dict(EXPECTED_NMS_CFGS[nms_name], iou_threshold=0.5)
    assert cfg.tta_model.tta_cfg.nms.type == 'nms'
    [predictions] = models.run_prediction(models.build_detector(cfg), count=1)
    assert len(predictions) > 0 and ('embeddings' in predictions) == (nms_name != 'soft')
    assert ('--nms feature-paper' in cfg.text.replace('\n        # ', ' ')) == (
        nms_name == 'feature'
    )


@pytest.mark.parametrize('nms_name', ['feature', 'feature-paper'])
def test_adapt_drops_options_of_earlier_soft_nms_that_contradict_choice(tmp_path, nms_name):
    source = f'model = dict(test_cfg=dict(nms={EXPECTED_NMS_CFGS["soft"]!r}))'
    cfg = load_adapt_output(write_config(tmp_path / 'base.py', source), '--nms', nms_name)
    assert cfg.model.test_cfg.nms == dict(EXPECTED_NMS_CFGS[nms_name], iou_threshold=0.5)


def test_adapt_replaces_tta_nms_that_cannot_merge_soft_results(tmp_path):
    source = "tta_model = dict(tta_cfg=dict(nms=dict(type='diou_nms', beta=0.6)))"
    cfg = load_adapt_output(write_config(tmp_path / 'base.py', source), '--nms', 'soft')
    assert cfg.tta_model.tta_cfg.nms == dict(type='greedy_nms', iou_threshold=0.5)
