"""The launches and synchronizations of ``predict_by_feat``, which are its cost on a GPU."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from tests.utils.dense_heads import CONFIGS, build_head, make_img_metas, make_random_outputs
from tests.utils.simulated_device import DEVICE, DeviceTensor, OperatorCounter


def count_operators(head, outputs, simulates_gpu):
    """Return the counter of a second call, when the priors are cached, and its detections."""
    img_metas = make_img_metas(len(outputs[0][0]))
    if simulates_gpu:
        outputs = [list(map(DeviceTensor, maps)) for maps in outputs]
    for _ in range(2):
        with OperatorCounter() as counter:
            detections = head.predict_by_feat(*outputs, batch_img_metas=img_metas, rescale=True)
    return counter, detections


def build_device_head(name, **test_cfg):
    head = build_head(name, **test_cfg)
    if name == 'gfl':
        head.integral._buffers['project'] = DeviceTensor(head.integral.project)
    return head


@pytest.mark.parametrize('name', CONFIGS)
def test_gpu_path_synchronizes_once_and_equals_cpu_path(name):
    cpu_head, device_head = (
        build_head(name, score_thr=0.05),
        build_device_head(name, score_thr=0.05),
    )
    operator_counts = []
    for batch_size in (2, 8):
        outputs = make_random_outputs(cpu_head, batch_size)
        counter, actual = count_operators(device_head, outputs, simulates_gpu=True)
        assert len(counter.synchronizations) == 1
        operator_counts.append(len(counter.operators))
        _, expected = count_operators(cpu_head, outputs, simulates_gpu=False)
        assert actual[0].bboxes.device == DEVICE and len(expected[0]) > 0
        assert_close(
            [{key: values.host_data for key, values in image.items()} for image in actual],
            [dict(image.items()) for image in expected],
        )
    assert operator_counts[0] == operator_counts[1]


@pytest.mark.parametrize('simulates_gpu', [True, False])
@pytest.mark.parametrize(('batch_size', 'max_ratio'), [(1, 0.5), (8, 0.1)])
def test_retinanet_issues_fewer_operators_than_mmdet(batch_size, max_ratio, simulates_gpu):
    head = build_head('retinanet', score_thr=0.05)
    outputs = make_random_outputs(head, batch_size)
    counter, _ = count_operators(head, outputs, simulates_gpu)
    head.test_cfg.nms.type = 'nms'
    mmdet_counter, _ = count_operators(head, outputs, simulates_gpu=False)
    assert len(counter.operators) <= max_ratio * len(mmdet_counter.operators)


def test_counter_detects_synchronizations():
    values = DeviceTensor(torch.arange(3.0))
    with OperatorCounter() as counter:
        values[values > 0].nonzero().cpu().to(DEVICE)
    assert len(counter.synchronizations) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
@pytest.mark.parametrize('name', CONFIGS)
def test_cuda_reports_one_synchronization(name):
    head = build_head(name)
    outputs = [[level.cuda() for level in maps] for maps in make_random_outputs(head, 8)]
    head.cuda().predict_by_feat(*outputs, batch_img_metas=make_img_metas(8))
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter('always')
        torch.cuda.set_sync_debug_mode('warn')
        try:
            head.predict_by_feat(*outputs, batch_img_metas=make_img_metas(8), rescale=True)
        finally:
            torch.cuda.set_sync_debug_mode('default')
    assert sum('called a synchronizing' in str(record.message) for record in records) == 1
