import torch

from mmdet_diou.deploy.candidates import select_class_scores
from mmdet_diou.deploy.detector import export_to_onnx
from tests.utils.onnx_models import load_session


class BestClassScore(torch.nn.Module):
    def forward(self, scores):
        return select_class_scores(scores, max_num=1)[1:]


def test_exported_selection_is_exact_for_index_that_float32_cannot_hold():
    scores = torch.zeros(1, 14_000, 1203)  # more than 2**24 values
    scores[0, 13_999, 1202] = 1
    model = export_to_onnx(BestClassScore().eval(), scores, dynamic_batch=False)
    assert [output.item() for output in load_session(model)(scores)] == [13_999, 1202]
