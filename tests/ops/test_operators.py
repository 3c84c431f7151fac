"""The NMS functions under torch.compile and torch.export."""

import io
import math

import pytest
import torch

from mmdet_diou import ops
from mmdet_diou.ops import operators
from mmdet_diou.ops.backends import dispatch
from tests.utils.nms_cases import AllNMSFunctions, make_module_inputs

requires_operators = pytest.mark.skipif(not operators.IS_SUPPORTED, reason='requires torch 2.4')


@pytest.fixture(autouse=True)
def _reset_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture(scope='module')
def program():
    num_boxes = torch.export.Dim('num_boxes')
    return torch.export.export(
        AllNMSFunctions(), make_module_inputs(30), dynamic_shapes=[{0: num_boxes}] * 5
    )


def list_operator_nodes(program):
    return [node for node in program.graph.nodes if str(node.target).startswith('mmdet_diou.')]


@requires_operators
def test_export_records_one_operator_for_each_call(program):
    names = [node.target.__name__.partition('.')[0] for node in list_operator_nodes(program)]
    assert names == ['nms'] * 4 + ['soft_nms'] * 2 + ['vote_boxes']


@requires_operators
def test_saved_program_matches_eager_call_for_any_box_count(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    module = torch.export.load(file).module()
    for num_boxes in (0, 1, 150):
        inputs = make_module_inputs(num_boxes, seed=1)
        torch.testing.assert_close(module(*inputs), AllNMSFunctions()(*inputs), rtol=0, atol=0)


@requires_operators
def test_operators_pass_opcheck():
    boxes, scores, labels, embeddings, _ = make_module_inputs(30)
    boxes.requires_grad_()
    namespace = torch.ops.mmdet_diou
    for operator, arguments in [
        (namespace.nms, (boxes, scores, labels, embeddings, 3, [0.1, 1.0, 0.9, 1.0], 9)),
        (namespace.soft_nms, (boxes, scores.half(), None, None, 0, [0.1, 0.3, 0.5], None)),
        (namespace.soft_nms, (boxes[:0], scores[:0], None, None, 0, [0.1, 0.3, 0.5], None)),
        (namespace.vote_boxes, (boxes.detach().int(), scores, labels, torch.arange(4), 0.5)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {'SUCCESS'}


@requires_operators
def test_compile_fullgraph_matches_eager_call_with_dynamic_shapes():
    compiled = torch.compile(AllNMSFunctions(), fullgraph=True, dynamic=True, backend='aot_eager')
    for num_boxes in (30, 150):
        inputs = make_module_inputs(num_boxes)
        torch.testing.assert_close(compiled(*inputs), AllNMSFunctions()(*inputs), rtol=0, atol=0)


@requires_operators
def test_compile_runs_nms_on_masked_boxes_and_checks_their_values():
    def select_boxes(boxes, scores):
        is_valid = ~(scores < 0.3)
        return ops.diou_nms(boxes[is_valid], scores[is_valid], max_num=9)

    boxes, scores, *_ = make_module_inputs(30)
    compiled = torch.compile(select_boxes, fullgraph=True, backend='aot_eager')
    assert compiled(boxes, scores).tolist() == select_boxes(boxes, scores).tolist()
    with pytest.raises(ValueError, match=r'^scores must be finite'):
        compiled(boxes, scores * math.nan)


def test_compile_runs_cpu_kernel_with_graph_breaks_allowed(monkeypatch):
    backend = dispatch._load_backend(torch.device('cpu'))
    run_nms = backend.run_nms
    rules = []
    monkeypatch.setattr(backend, 'run_nms', lambda *args: rules.append(args[0]) or run_nms(*args))
    boxes, scores, *_ = make_module_inputs(30)
    compiled = torch.compile(lambda: ops.diou_nms(boxes, scores, 0.3) + 1, backend='eager')
    actual = compiled()
    assert [rule.iou_threshold for rule in rules] == [0.3]
    assert actual.tolist() == (ops.diou_nms(boxes, scores, 0.3) + 1).tolist()


@requires_operators
def test_export_rejects_wrong_shape():
    boxes, scores, *other_inputs = make_module_inputs(30)
    with pytest.raises(ValueError, match=r'^scores must have shape \(30,\)'):
        torch.export.export(AllNMSFunctions(), (boxes, scores[:5], *other_inputs), strict=False)


@pytest.mark.skipif(operators.IS_SUPPORTED, reason='requires a torch older than 2.4')
def test_fullgraph_and_export_name_required_torch_version():
    inputs = make_module_inputs(30)
    with pytest.raises(RuntimeError, match=r'requires torch 2\.4 or later'):
        torch.compile(AllNMSFunctions(), fullgraph=True, backend='eager')(*inputs)
    with pytest.raises(RuntimeError, match=r'requires torch 2\.4 or later'):
        torch.export.export(AllNMSFunctions(), inputs)
