"""The behavior that all FeatureNMS heads have in common."""

import copy

import pytest
import torch
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from torch.testing import assert_close

from tests.utils import models

parametrize_heads = pytest.mark.parametrize('head_name', models.EMBEDDING_HEADS)
OVERLAPPING_BOXES = [[10, 14, 58, 78], [19, 14, 67, 78]]  # IoU 0.68


@parametrize_heads
def test_embedding_head_equals_mmdet_head_with_mmdet_checkpoint(head_name):
    mmdet_model = models.build_with_mmdet_head(head_name)
    plugin_model = models.build_with_embedding_head(head_name, nms='nms')
    # With the statistics of this batch the scores are distinct, so tie-breaking has no effect.
    models.set_batch_norm_momentum_to_one(mmdet_model)
    models.run_train_step(mmdet_model)
    missing, unexpected = plugin_model.load_state_dict(mmdet_model.state_dict(), strict=False)
    assert not unexpected and all('_head.embedding.' in key for key in missing)
    meta = dict(scale_factor=(0.5, 2.0))
    predictions = [models.run_prediction(model, meta) for model in (plugin_model, mmdet_model)]
    for actual, expected in zip(*predictions):
        assert len(actual) > 0 and torch.equal(actual.labels, expected.labels)
        assert_close((actual.bboxes, actual.scores), (expected.bboxes, expected.scores))
        assert_close(actual.embeddings.norm(dim=1), torch.ones(len(actual)))

    losses = []
    for model in (mmdet_model, plugin_model):
        torch.manual_seed(0)
        losses.append(models.run_train_step(model))
    assert losses[1].pop('loss_embedding') > 0
    assert {**losses[1], 'loss': 0} == {**losses[0], 'loss': 0}


@parametrize_heads
def test_embedding_head_learns_to_keep_overlapping_objects_in_padded_batch(head_name):
    model = models.build_with_embedding_head(head_name, get_small_head_overrides(head_name))
    head = models.get_output_head(model)
    head.init_weights()
    # Start from large boxes. With tiny ones, a dynamic assigner picks the same prior for both
    # objects, and training never changes that.
    for conv in getattr(head, 'multi_level_conv_reg', []):
        conv.bias.data[2:] = 1.8
    for conv in getattr(head, 'rtm_reg', []):
        conv.bias.data[:] = 1.2
    models.set_batch_norm_momentum_to_one(head)
    # The pair is in the padded image, where the assigner's indices differ from the prior indices.
    samples = [
        models.make_data_sample([[60, 50, 110, 120]]),
        models.make_data_sample(OVERLAPPING_BOXES, shape=(96, 72)),
    ]
    with torch.no_grad():
        features = [torch.randn_like(level) for level in model.extract_feat(models.make_images())]
    proposals = [make_proposals(sample.gt_instances.bboxes) for sample in samples]

    def make_head_inputs():
        if 'RoI' in head_name:
            return features, copy.deepcopy(proposals), samples
        return features, samples

    step_count = 100
    optimizer = torch.optim.Adam(head.parameters())
    for step in range(step_count):
        optimizer.param_groups[0]['lr'] = 6e-3 * (1 - step / step_count)
        optimizer.zero_grad()
        model.parse_losses(head.train().loss(*make_head_inputs()))[0].backward()
        optimizer.step()

    @torch.no_grad()
    def count_detections_per_object(nms_type):
        head.test_cfg.nms.update(type=nms_type, iou_threshold=0.5)
        pred_instances = head.eval().predict(*make_head_inputs())[1]
        pred_boxes = pred_instances.bboxes[pred_instances.scores > 0.3]
        iou = bbox_overlaps(torch.tensor(OVERLAPPING_BOXES).float(), pred_boxes)
        return (iou > 0.85).sum(dim=1).tolist()

    assert count_detections_per_object('feature_nms') == [1, 1]
    assert sorted(count_detections_per_object('greedy_nms')) == [0, 1]


def get_small_head_overrides(head_name):
    if 'RoI' in head_name:
        return {'roi_head.bbox_head.num_classes': 1, 'train_cfg.rcnn.sampler.num': 32}
    return {'bbox_head.stacked_convs': 1, 'bbox_head.num_classes': 1}


def make_proposals(gt_boxes):
    boxes = torch.cat([gt_boxes + 1, gt_boxes - 1, torch.tensor([[0.0, 0, 12, 12]])])
    return InstanceData(bboxes=boxes, scores=torch.ones(len(boxes)))


@parametrize_heads
def test_embedding_head_has_finite_gradients_without_objects(head_name):
    model = models.build_with_embedding_head(head_name)
    assert models.run_train_step(model, [models.make_data_sample([])] * 2)['loss_embedding'] == 0
    tower = models.get_output_head(model).embedding
    assert all(parameter.grad.isfinite().all() for parameter in tower.parameters())


@parametrize_heads
def test_embedding_head_returns_empty_embeddings_without_candidates(head_name):
    model = models.build_with_embedding_head(head_name)
    models.get_output_head(model).test_cfg.score_thr = 1.1
    assert models.run_prediction(model)[0].embeddings.shape == (0, 32)
