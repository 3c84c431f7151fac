"""Runs and inspects ONNX models. Importing this module skips a test file without the extra."""

import pytest
import torch

onnx = pytest.importorskip('onnx')
onnxruntime = pytest.importorskip('onnxruntime')


def load_session(model):
    """Return a function that runs a serialized model on tensors, in ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=['CPUExecutionProvider'])

    def run_session(*tensors):
        inputs = {item.name: tensor.numpy() for item, tensor in zip(session.get_inputs(), tensors)}
        return tuple(map(torch.from_numpy, session.run(None, inputs)))

    return run_session


def list_operators(model):
    """List the operator of each node in a serialized model, prefixed by any domain."""
    graphs = [onnx.load_from_string(model).graph]
    names = []
    while graphs:
        for node in graphs.pop().node:
            names.append(f'{node.domain}.{node.op_type}' if node.domain else node.op_type)
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField('g')]
    return names
