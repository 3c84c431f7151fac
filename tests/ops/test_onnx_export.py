"""The NMS functions in ONNX Runtime, against their kernels."""

import io
import math

import pytest
import torch

from mmdet_diou import ops
from tests.utils.nms_cases import AllNMSFunctions, make_module_inputs
from tests.utils.onnx_models import list_operators, load_session, onnx


def export_module(module, inputs):
    """Export with a dynamic number of boxes, by the default exporter of this torch."""
    names = [f'input_{index}' for index in range(len(inputs))]
    if torch.__version__ < '2.9':
        file = io.BytesIO()
        dynamic_axes = {name: {0: 'num_boxes'} for name in names}
        torch.onnx.export(module, inputs, file, input_names=names, dynamic_axes=dynamic_axes)
        return file.getvalue()
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    program = torch.onnx.export(module.eval(), inputs, dynamic_shapes=shapes, verbose=False)
    return program.model_proto.SerializeToString()


@pytest.fixture(scope='module')
def model():
    return export_module(AllNMSFunctions(), make_module_inputs(30))


@pytest.fixture(scope='module')
def run_session(model):
    return load_session(model)


def test_exported_model_has_one_loop_for_each_nms_and_only_standard_operators(model):
    onnx.checker.check_model(model, full_check=True)
    operators = list_operators(model)
    assert operators.count('Loop') == 6
    assert all(map(onnx.defs.has, operators))


@pytest.mark.parametrize('num_boxes', [0, 1, 2, 19, 30, 400])
def test_onnx_runtime_matches_kernels_for_any_box_count(run_session, num_boxes):
    for seed in range(3):
        inputs = make_module_inputs(num_boxes, seed)
        expected = AllNMSFunctions()(*inputs)
        torch.testing.assert_close(run_session(*inputs), expected, rtol=1e-5, atol=1e-4)


def test_onnx_runtime_ignores_box_with_nan_score(run_session):
    inputs = make_module_inputs(30)
    expected = AllNMSFunctions()(*(tensor[:-1] for tensor in inputs))
    inputs[1][-1] = math.nan
    torch.testing.assert_close(run_session(*inputs), expected, rtol=1e-5, atol=1e-4)


class BoundaryCases(torch.nn.Module):
    def forward(self, boxes, scores):
        is_valid = scores > 0
        boxes, scores = boxes[is_valid], scores[is_valid]
        return (
            ops.greedy_nms(boxes, scores, 0.1, max_num=9),
            *ops.soft_iou_nms(boxes, scores, 0.1, method='linear', min_score=0, max_num=9),
        )


def test_onnx_runtime_keeps_float64_precision_on_masked_boxes():
    # With box 0, box 1 has an IoU of exactly 0.1, box 2 of 1e-10 more, and box 3 of 1.
    boxes = [[0, 0, 10, 1], [0, 0, 1, 1], [9 - 1e-9, 0, 10, 1], [0, 0, 10, 1], [0, 0, 9, 9]]
    inputs = torch.tensor(boxes, dtype=torch.float64), torch.tensor([1.0, 0.5, 0.25, 0.75, -1])
    keep, soft_keep, soft_scores = load_session(export_module(BoundaryCases(), inputs))(*inputs)
    assert keep.tolist() == [0, 1]
    assert soft_keep.tolist() == [0, 1, 2, 3]
    assert soft_scores.tolist() == pytest.approx([1, 0.5 * 0.9, 0.25 * 0.9, 0])
