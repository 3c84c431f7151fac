import pytest
import torch
from mmdet.structures.bbox import bbox_overlaps
from torch.nn.functional import normalize
from torch.testing import assert_close

from tests.utils import models, oracle

HEAD_OVERRIDES = {'bbox_head.type': 'mmdet_diou.FeatureNMSRetinaHead'}


def build_retinanet(**overrides):
    return models.build_detector(models.RETINANET, {**HEAD_OVERRIDES, **overrides})


def test_retina_head_tower_shares_convs_and_has_per_level_norms():
    tower = build_retinanet().bbox_head.embedding
    assert [conv.weight.shape for conv in tower.convs] == [(64, 64, 3, 3)] * 4
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in tower.modules()) == 5 * 4
    assert tower.output.weight.shape == (9 * 32, 64, 3, 3)


def test_retina_head_passes_options_to_tower_and_loss():
    options = dict(dim=8, stacked_convs=1, feat_channels=16, norm_cfg=None)
    model = models.build_detector(
        models.RETINANET,
        {
            **HEAD_OVERRIDES,
            'bbox_head.embedding': options,
            'bbox_head.loss_embedding': dict(loss_weight=0),
        },
    )
    assert models.run_prediction(model)[0].embeddings.shape[1] == 8
    assert models.run_train_step(model)['loss_embedding'] == 0
    with pytest.raises(TypeError, match="Did you mean 'dim'"):
        build_retinanet(**{'bbox_head.embedding': dict(dims=8)})


@pytest.mark.parametrize('allowed_border', [-1, 8])
def test_retina_head_assigns_object_ids_in_padded_batch(allowed_border):
    overrides = {
        'train_cfg.allowed_border': allowed_border,
        'train_cfg.assigner.match_low_quality': False,
        'bbox_head.loss_embedding': dict(max_pairs=None),
    }
    head = build_retinanet(**overrides).bbox_head
    samples = [
        # The batch pads this image on the right.
        models.make_data_sample([[4, 40, 40, 80], [20, 50, 60, 100]], shape=(128, 64)),
        models.make_data_sample([]),
        models.make_data_sample([[30, 10, 70, 50]], shape=(64, 96)),
    ]
    features = [torch.randn(3, 64, side, side) for side in (16, 8, 4, 2, 1)]
    embeddings = normalize(models.flatten_level_maps(head(features)[2], 32), dim=2)
    featmap_sizes = [level.shape[2:] for level in features]
    anchors = torch.cat(head.prior_generator.grid_priors(featmap_sizes, device='cpu'))

    expected = 0
    for image_index in (0, 2):
        height, width = shape = samples[image_index].img_shape
        is_valid = torch.cat(head.prior_generator.valid_flags(featmap_sizes, shape, device='cpu'))
        if allowed_border >= 0:
            upper_bound = torch.tensor([width, height]) + allowed_border
            is_inside = (anchors[:, :2] >= -allowed_border) & (anchors[:, 2:] < upper_bound)
            is_valid &= is_inside.all(dim=1)
        gt_boxes = samples[image_index].gt_instances.bboxes
        iou, object_ids = bbox_overlaps(anchors, gt_boxes).max(dim=1)
        is_positive = is_valid & (iou >= 0.5)
        assert len(object_ids[is_positive].unique()) == len(gt_boxes)
        positive_embeddings = embeddings[image_index, is_positive].tolist()
        expected += (
            oracle.compute_margin_loss(positive_embeddings, object_ids[is_positive].tolist()) / 3
        )
    assert head.loss(features, samples)['loss_embedding'].item() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize('gt_boxes', [[], models.GT_BOXES[:1]])
def test_retina_head_has_finite_gradients_with_one_image(gt_boxes):
    model = build_retinanet()
    losses = models.run_train_step(model, [models.make_data_sample(gt_boxes)])
    assert (losses['loss_embedding'] > 0) == bool(gt_boxes)
    assert all(parameter.grad.isfinite().all() for parameter in model.bbox_head.parameters())


@pytest.mark.parametrize(
    'overrides',
    [
        {},
        {'test_cfg.min_bbox_size': 20, 'test_cfg.score_thr': 0.5},
        {'test_cfg.score_thr': 1.0},
        {'bbox_head.loss_cls': dict(_delete_=True, type='CrossEntropyLoss')},
    ],
)
def test_retina_head_equals_mmdet_head_with_mmdet_checkpoint(overrides):
    mmdet_model = models.build_detector(models.RETINANET, overrides)
    plugin_model = build_retinanet(**overrides)
    missing, unexpected = plugin_model.load_state_dict(mmdet_model.state_dict(), strict=False)
    assert not unexpected and all(key.startswith('bbox_head.embedding.') for key in missing)
    meta = dict(scale_factor=(0.5, 2.0))
    predictions = [models.run_prediction(model, meta) for model in (plugin_model, mmdet_model)]
    for actual, expected in zip(*predictions):
        assert_close(
            actual.to_dict(), dict(expected.to_dict(), embeddings=actual.embeddings), rtol=0, atol=0
        )
    plugin_losses = models.run_train_step(plugin_model)
    assert plugin_losses['loss_bbox'] == models.run_train_step(mmdet_model)['loss_bbox']


@torch.no_grad()
def test_retina_head_returns_embedding_of_each_detection_anchor():
    overrides = {'test_cfg.nms.type': 'feature_nms', 'test_cfg.min_bbox_size': 30}
    head = build_retinanet(**overrides).bbox_head
    img_metas = [models.make_data_sample().metainfo] * 2
    logits, deltas, maps = (
        [torch.randn(2, 9 * dim, side, side) for side in (16, 8, 4, 2, 1)] for dim in (2, 4, 32)
    )
    scores = models.flatten_level_maps(logits, 2).sigmoid()
    embeddings = normalize(models.flatten_level_maps(maps, 32), dim=2)
    results = head.predict_by_feat(logits, deltas, maps, batch_img_metas=img_metas)
    for image_index, pred_instances in enumerate(results):
        anchor_inds = (pred_instances.embeddings @ embeddings[image_index].T).argmax(dim=1)
        assert len(pred_instances) > 50
        assert_close(pred_instances.embeddings, embeddings[image_index, anchor_inds])
        assert_close(pred_instances.scores, scores[image_index, anchor_inds, pred_instances.labels])
