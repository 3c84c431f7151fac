import math

import pytest
import torch
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.structures import InstanceData

from mmdet_diou.postprocess import apply_nms
from mmdet_diou.registry import NMS


def make_candidates():
    """Make four candidates. Boxes 0, 1 and 3 overlap, but box 3 has a different label."""
    return InstanceData(
        bboxes=torch.tensor([[0.0, 0, 10, 10], [2, 0, 12, 10], [50, 0, 60, 10], [0, 0, 10, 10]]),
        scores=torch.tensor([0.8, 0.9, 0.2, 0.5]),
        labels=torch.tensor([0, 0, 0, 1]),
        embeddings=torch.eye(4),
        density=torch.tensor([0, 0.7, 0, 0]),
        names=list('abcd'),
    )


@pytest.mark.parametrize(
    ('cfg', 'expected_names'),
    [
        (dict(type='greedy_nms'), 'bdc'),
        (dict(type='greedy_nms', iou_threshold=0.7), 'badc'),
        (dict(type='diou_nms', class_agnostic=True), 'bc'),
        (dict(type='diou_nms', beta=0.3), 'badc'),
        (dict(type='diou_nms', max_num=2), 'bd'),
        (dict(type='diou_nms', max_num=-1, split_thr=2), 'bdc'),
        (dict(type='diou_nms', score_threshold=0.5), 'b'),
        (dict(type='adaptive_nms'), 'badc'),
        (dict(type='feature_nms', iou_threshold=0.5), 'badc'),
        (dict(type='feature_nms', distance_threshold=1.5), 'bdc'),
    ],
)
def test_nms_entry_applies_options_and_indexes_all_fields(cfg, expected_names):
    kept = NMS.build(cfg)(make_candidates())
    assert ''.join(kept.names) == expected_names
    assert kept.embeddings.argmax(dim=1).tolist() == ['abcd'.index(name) for name in expected_names]


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(type='diou_nms', iou_thr=0.5), "Did you mean 'iou_threshold'"),
        (dict(type='feature_nms', min_score=0.05), "no option 'min_score'.*_delete_=True"),
        (dict(type='greedy_nms', beta=1), "no option 'beta'"),
        (dict(type='diou_nms', iou_threshold=50), '^iou_threshold must'),
        (dict(type='diou_nms', max_num='5'), '^max_num must'),
        (dict(type='diou_nms', class_agnostic='no'), '^class_agnostic must'),
    ],
)
def test_nms_entry_rejects_invalid_options(cfg, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NMS.build(cfg)(make_candidates())


def test_nms_entry_rejects_nan_score_despite_score_threshold():
    candidates = make_candidates()
    candidates.scores[0] = math.nan
    with pytest.raises(ValueError, match=r'^scores must be finite'):
        NMS.build(dict(type='diou_nms', score_threshold=0.1))(candidates)


def make_overlapping_candidates(**fields):
    """Make three boxes. The second has IoU 0.8 with the first, and the third another label."""
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 9]])
    scores = torch.tensor([1.0, 0.5, 0.25])
    return InstanceData(bboxes=boxes, scores=scores, labels=torch.tensor([0, 0, 1]), **fields)


@pytest.mark.parametrize('nms_type', sorted(NMS.module_dict))
@pytest.mark.parametrize('class_agnostic', [False, True])
def test_each_type_votes_with_undecayed_scores(nms_type, class_agnostic):
    candidates = make_overlapping_candidates(embeddings=torch.ones(3, 2), density=torch.zeros(3))
    nms_cfg = dict(type=nms_type, vote_iou_threshold=0.6, class_agnostic=class_agnostic)
    kept = apply_nms(candidates, nms_cfg)
    weighted_sum, total_weight = 10 + 8 / 4 + class_agnostic * 9 / 16, 1.25 + class_agnostic / 16
    assert kept.bboxes[0].tolist() == pytest.approx([0, 0, 10, weighted_sum / total_weight])
    assert set(kept.keys()) == set(candidates.keys())
    assert candidates.bboxes[0].tolist() == [0, 0, 10, 10]


def test_voting_preserves_box_type():
    candidates = make_overlapping_candidates()
    candidates.bboxes = HorizontalBoxes(candidates.bboxes)
    kept = apply_nms(candidates, dict(type='greedy_nms', vote_iou_threshold=0.6))
    assert kept.bboxes.tensor[0, 3] == pytest.approx(9.6)


@pytest.mark.parametrize(('fields', 'distance'), [({}, 1), (dict(embeddings=torch.ones(3, 2)), 0)])
def test_soft_feature_nms_reads_embeddings_if_present(fields, distance):
    nms_cfg = dict(type='soft_feature_nms', iou_threshold=0.5)
    kept = apply_nms(make_overlapping_candidates(**fields), nms_cfg)
    decay = 1 / (1 + math.exp(-10 * (0.67 + 0.1 * (distance - 1) - 0.8)))
    assert kept.scores.tolist() == pytest.approx([1, 0.25, 0.5 * decay], rel=1e-5)
