import pytest
import torch
from mmdet.models import DetTTAModel
from mmdet.structures import DetDataSample
from mmdet.utils import large_image
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData

from mmdet_diou.models import FeatureNMS, GreedyNMS, SoftFeatureNMS
from tests.utils import models

LEFT_BOX = [10.0, 10, 50, 90]
RIGHT_BOX = [18.0, 10, 58, 90]  # IoU 2/3 with the left box
MERGE_NMS_CFG = dict(type='nms', iou_threshold=0.5)


def make_view(boxes, scores, nms=None, flip=False, **fields):
    """Make a sample with the result of ``nms`` on boxes that have orthogonal embeddings."""
    candidates = InstanceData(
        bboxes=torch.tensor(boxes).view(-1, 4),
        scores=torch.tensor(scores),
        labels=torch.zeros(len(scores), dtype=int),
        embeddings=torch.eye(4)[: len(scores)],
        **fields,
    )
    sample = DetDataSample(
        metainfo=dict(ori_shape=(100, 100), flip=flip, flip_direction='horizontal')
    )
    sample.pred_instances = (nms or FeatureNMS())(candidates)
    return sample


def merge_with_tta(*views, nms=MERGE_NMS_CFG):
    model = DetTTAModel(ConfigDict(nms=nms, max_per_img=100), module=StubDetector())
    return model.merge_preds([list(views)])[0].pred_instances


class StubDetector(torch.nn.Module):
    test_step = None


def flip_box(box):
    return [100 - box[2], box[1], 100 - box[0], box[3]]


def test_tta_merge_keeps_each_object_once():
    merged = merge_with_tta(
        make_view([LEFT_BOX, RIGHT_BOX], [0.9, 0.6]),
        make_view([flip_box(RIGHT_BOX), flip_box(LEFT_BOX)], [0.8, 0.7], flip=True),
        make_view([], []),
    )
    assert merged.bboxes.tolist() == [LEFT_BOX, RIGHT_BOX]
    assert merged.scores.tolist() == pytest.approx([0.9, 0.8])


def test_tta_merge_keeps_object_missing_from_one_view():
    merged = merge_with_tta(
        make_view([LEFT_BOX], [0.9]), make_view([RIGHT_BOX, LEFT_BOX], [0.8, 0.7])
    )
    assert merged.bboxes.tolist() == [LEFT_BOX, RIGHT_BOX]


def test_tta_merge_is_unchanged_after_other_nms_types():
    view = make_view([LEFT_BOX, RIGHT_BOX], [0.9, 0.6], GreedyNMS(iou_threshold=0.9))
    assert merge_with_tta(view).bboxes.tolist() == [LEFT_BOX]


def test_tta_merge_rejects_nms_type_that_undoes_feature_nms():
    with pytest.raises(ValueError, match="'soft_nms' would undo FeatureNMS"):
        merge_with_tta(make_view([LEFT_BOX], [0.9]), nms=dict(type='soft_nms'))


@pytest.mark.parametrize('head_name', ['RetinaHead', 'StandardRoIHead', 'YOLOXHead'])
def test_tta_merge_of_identical_views_equals_single_view(head_name):
    detector = models.build_with_embedding_head(head_name).eval()
    models.get_output_head(detector).test_cfg.nms.distance_threshold = 1e-3
    sample = models.make_data_sample()
    sample.set_metainfo(dict(flip=False, flip_direction=None))
    image = torch.randint(256, (3, 128, 128), dtype=torch.uint8)
    model = DetTTAModel(
        ConfigDict(nms=dict(MERGE_NMS_CFG, iou_threshold=0.1), max_per_img=999), module=detector
    )
    with torch.no_grad():
        single_view = detector.test_step(dict(inputs=[image], data_samples=[sample.clone()]))[0]
        merged = model.test_step(
            dict(inputs=[[image]] * 2, data_samples=[[sample], [sample.clone()]])
        )[0]
    assert len(single_view.pred_instances) > 10
    assert torch.equal(merged.pred_instances.bboxes, single_view.pred_instances.bboxes)


def test_tile_merge_keeps_each_object_once_with_its_mask():
    def make_tile(x_offset, scores):
        boxes = [[x1 - x_offset, y1, x2 - x_offset, y2] for x1, y1, x2, y2 in (LEFT_BOX, RIGHT_BOX)]
        masks = torch.zeros(2, 100, 100, dtype=bool)
        for mask, (x1, y1, x2, y2) in zip(masks, torch.tensor(boxes).int()):
            mask[y1:y2, x1:x2] = True
        return make_view(boxes, scores, masks=masks)

    tiles = [make_tile(0, [0.9, 0.6]), make_tile(8, [0.7, 0.8]), make_tile(0, [0.5, 0.4])]
    offsets = [(0, 0), (8, 0), (200, 5)]
    sample = large_image.merge_results_by_nms(tiles, offsets, (120, 290), MERGE_NMS_CFG)
    merged = sample.pred_instances
    assert merged.bboxes.tolist() == [LEFT_BOX, RIGHT_BOX, [210, 15, 250, 95], [218, 15, 258, 95]]
    assert merged.masks.shape == (4, 120, 290)
    for mask, (x1, y1, x2, y2) in zip(merged.masks, merged.bboxes.int()):
        assert mask[y1:y2, x1:x2].all() and mask.sum() == 40 * 80


def test_tta_merge_keeps_decayed_neighbor_after_soft_feature_nms():
    views = [make_view([LEFT_BOX, RIGHT_BOX], [0.9, 0.6], SoftFeatureNMS()) for _ in range(2)]
    expected_scores = views[0].pred_instances.scores.tolist()
    merged = merge_with_tta(*views)
    assert merged.bboxes.tolist() == [LEFT_BOX, RIGHT_BOX]
    assert merged.scores.tolist() == expected_scores and expected_scores[1] < 0.6


def test_tta_merge_votes_across_views():
    views = make_view([LEFT_BOX], [0.8]), make_view([RIGHT_BOX], [0.4])
    merged = merge_with_tta(*views, nms=dict(type='feature_nms', vote_iou_threshold=0.6))
    # The weights are 4 to 1, and the boxes are 8 apart.
    assert merged.bboxes.tolist() == [pytest.approx([11.6, 10, 51.6, 90])]


@pytest.mark.parametrize('merges_tiles', [False, True])
def test_merge_returns_decayed_scores_and_voted_boxes(merges_tiles):
    views = [make_view([LEFT_BOX], [0.8], GreedyNMS()), make_view([RIGHT_BOX], [0.4], GreedyNMS())]
    nms = dict(type='soft_iou_nms', method='linear', vote_iou_threshold=0.6)
    if merges_tiles:
        sample = large_image.merge_results_by_nms(views, [(0, 0)] * 2, (100, 100), nms)
        merged = sample.pred_instances
    else:
        merged = merge_with_tta(*views, nms=nms)
    assert merged.scores.tolist() == pytest.approx([0.8, 0.4 / 3])
    assert merged.bboxes.tolist() == [pytest.approx([11.6, 10, 51.6, 90])] * 2


def test_tta_merge_removes_confident_match_before_closer_duplicate():
    shifted_box = [12.0, 10, 52, 90]
    merged = merge_with_tta(
        make_view([LEFT_BOX], [0.9], SoftFeatureNMS()),
        make_view([shifted_box, LEFT_BOX], [0.8, 0.7], SoftFeatureNMS()),
    )
    assert merged.bboxes.tolist() == [LEFT_BOX, LEFT_BOX] and merged.scores[1] < 0.2
