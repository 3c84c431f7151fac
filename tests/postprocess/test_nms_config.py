import pytest
import torch
from mmengine.structures import InstanceData

from mmdet_diou.postprocess import GreedyNMS, NMSTraits
from mmdet_diou.postprocess.nms_config import apply_nms, get_nms_traits
from mmdet_diou.registry import NMS


class RescoringNMS(GreedyNMS):
    """Reverses the ranking of the kept boxes, so an early stop would change its first boxes."""

    def __call__(self, candidates):
        kept = super().__call__(candidates)
        kept.scores = 1 - kept.scores
        return kept[kept.scores.argsort(descending=True)]


class RescoringNMSWithTraits(RescoringNMS):
    traits = NMSTraits(supports_early_stop=True)


def test_get_nms_traits_returns_defaults_for_subclass(monkeypatch):
    monkeypatch.setitem(NMS.module_dict, 'rescoring_nms', RescoringNMS)
    assert get_nms_traits(dict(type='greedy_nms')) == (True, True, False)
    assert get_nms_traits(dict(type='rescoring_nms')) == (False, False, True)


@pytest.mark.parametrize(
    ('entry', 'expected_names'), [(RescoringNMS, ['d', 'c']), (RescoringNMSWithTraits, ['b', 'a'])]
)
def test_apply_nms_stops_subclass_early_only_with_declared_traits(
    monkeypatch, entry, expected_names
):
    monkeypatch.setitem(NMS.module_dict, 'rescoring_nms', entry)
    disjoint_candidates = InstanceData(
        bboxes=torch.tensor([[x, 0.0, x + 10, 10] for x in (0, 20, 40, 60)]),
        scores=torch.tensor([0.9, 0.8, 0.7, 0.6]),
        names=list('abcd'),
    )
    kept = apply_nms(disjoint_candidates, dict(type='rescoring_nms'), max_num=2)
    assert kept.names == expected_names
