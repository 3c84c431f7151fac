import math

import pytest
import torch

from mmdet_diou import ops

BOXES = torch.tensor([[0.0, 0, 9, 9]] * 3)
SCORES = torch.ones(3)
EMBEDDINGS = torch.eye(3)
IDS = torch.arange(3)
VALID_ARGUMENTS = {
    ops.ciou_loss: dict(pred=BOXES, target=BOXES),
    ops.box_diou: dict(a=BOXES, b=BOXES),
    ops.margin_loss: dict(embeddings=EMBEDDINGS, object_ids=IDS),
    ops.greedy_nms: dict(boxes=BOXES, scores=SCORES),
    ops.diou_nms: dict(boxes=BOXES, scores=SCORES),
    ops.adaptive_nms: dict(boxes=BOXES, scores=SCORES, density=SCORES),
    ops.feature_nms: dict(boxes=BOXES, scores=SCORES, embeddings=EMBEDDINGS),
}
INVALID_ARGUMENTS = [
    (ops.ciou_loss, 'pred', [BOXES.tolist(), BOXES[:, :3], torch.tensor(1.0), BOXES.cfloat()]),
    (ops.ciou_loss, 'target', [BOXES[:1], BOXES.to('meta'), BOXES.numpy()]),
    (ops.ciou_loss, 'alpha_gate', [-0.1, 2, math.nan, True]),
    (ops.ciou_loss, 'aspect_gradient', ['papers', None]),
    (ops.ciou_loss, 'alpha_gaet', [0.5]),
    (ops.box_diou, 'a', [BOXES[0]]),
    (ops.box_diou, 'b', [BOXES[None], BOXES.to('meta')]),
    (ops.margin_loss, 'embeddings', [SCORES]),
    (ops.margin_loss, 'object_ids', [IDS[:2], IDS / 2, IDS.to('meta')]),
    (ops.margin_loss, 'alpha', [-1]),
    (ops.margin_loss, 'beta', [math.inf]),
    (ops.margin_loss, 'max_pairs', [0, 1.5]),
    (ops.greedy_nms, 'boxes', [BOXES[0], torch.ones(3, 5), None, BOXES[:1].expand(2**31, 4)]),
    (ops.greedy_nms, 'scores', [SCORES[:2], SCORES[:, None], SCORES.to('meta')]),
    (ops.greedy_nms, 'labels', [IDS[:2], IDS / 2, [0, 1, 2]]),
    (ops.greedy_nms, 'iou_threshold', [-0.1, 50, math.nan, '0.5']),
    (ops.greedy_nms, 'max_num', [-1, 2.0]),
    (ops.diou_nms, 'iou_threshold', [1.1]),
    (ops.diou_nms, 'beta', [0, -1, math.inf]),
    (ops.adaptive_nms, 'density', [EMBEDDINGS, SCORES[:1], None]),
    (
        ops.feature_nms,
        'embeddings',
        [SCORES, EMBEDDINGS[:2], EMBEDDINGS[:, :0], EMBEDDINGS.to('meta')],
    ),
    (ops.feature_nms, 'iou_low', [0.95, math.nan]),
    (ops.feature_nms, 'iou_high', [1.5]),
    (ops.feature_nms, 'distance_threshold', [-1]),
]


@pytest.mark.parametrize(('function', 'name', 'values'), INVALID_ARGUMENTS)
def test_ops_name_invalid_argument_in_one_line_error(function, name, values):
    function(**VALID_ARGUMENTS[function])
    for value in values:
        with pytest.raises((TypeError, ValueError), match=rf"^{name} |'{name}'") as error_info:
            function(**{**VALID_ARGUMENTS[function], name: value})
        assert '\n' not in str(error_info.value)


@pytest.mark.filterwarnings('ignore::RuntimeWarning')
@pytest.mark.parametrize('nonfinite_value', [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ('function', 'name'),
    [
        (ops.greedy_nms, 'boxes'),
        (ops.feature_nms, 'scores'),
        (ops.feature_nms, 'embeddings'),
        (ops.adaptive_nms, 'density'),
    ],
)
def test_nms_rejects_nonfinite_values(backend, function, name, nonfinite_value):
    arguments = {
        key: torch.tensor(value.tolist()) for key, value in VALID_ARGUMENTS[function].items()
    }
    arguments[name].view(-1)[-1] = nonfinite_value
    with pytest.raises(ValueError, match=f'^{name} must be finite'):
        function(**arguments, max_num=1)


@pytest.mark.filterwarnings('ignore::RuntimeWarning')
def test_nms_rejects_coordinates_that_overflow_float32_area(backend):
    boxes = torch.tensor([[-1.0, -1, 1, 1]] * 2)
    assert ops.diou_nms(boxes * 9e17, torch.ones(2)).tolist() == [0]
    with pytest.raises(ValueError, match=r'^boxes .* within ±1e\+18'):
        ops.diou_nms(boxes * 1e20, torch.ones(2))


@pytest.mark.skipif(not hasattr(torch.jit, 'trace'), reason='requires torch.jit.trace')
def test_nms_raises_under_jit_trace():
    with pytest.raises(RuntimeError, match=r'^torch\.jit\.trace cannot record NMS'):
        torch.jit.trace(ops.greedy_nms, (BOXES, SCORES))
