"""Small detectors whose detections are distinct enough to compare between runtimes."""

import torch
from mmdet.structures import DetDataSample

from tests.utils.models import (
    build_with_embedding_head,
    build_with_mmdet_head,
    set_batch_norm_momentum_to_one,
)

SHAPE = 64, 96
# Small networks, because the time of an export grows with the number of layers
_ONE_CONV = {'bbox_head.stacked_convs': 1}
_OVERRIDES = {
    'RTMDetSepBNHead': {**_ONE_CONV, 'backbone.widen_factor': 0.125}
    | {'neck.in_channels': [32, 64, 128], 'neck.out_channels': 32}
    | {'bbox_head.in_channels': 32, 'bbox_head.feat_channels': 32},
    'StandardRoIHead': {'test_cfg.rpn.max_per_img': 30},
}


def make_images(count, shape=SHAPE):
    return torch.randn(count, 3, *shape, generator=torch.Generator().manual_seed(count))


def build_case(head_name, nms, with_embeddings=False, overrides=()):
    """Build a detector in evaluation mode, with ``nms`` and at most 20 detections."""
    test_cfg_key = 'test_cfg.rcnn' if 'RoI' in head_name else 'test_cfg'
    overrides = {
        **_OVERRIDES.get(head_name, _ONE_CONV),
        f'{test_cfg_key}.nms': dict(nms, _delete_=True),
        f'{test_cfg_key}.max_per_img': 20,
        **dict(overrides),
    }
    build = build_with_embedding_head if with_embeddings else build_with_mmdet_head
    return calibrate_batch_norm(build(head_name, overrides))


@torch.no_grad()
def calibrate_batch_norm(detector):
    """Set the statistics from a batch. With the initial ones, all scores are almost equal."""
    set_batch_norm_momentum_to_one(detector)
    for module in detector.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
        if module.training:  # almost linear activations, which do not amplify rounding errors
            module.weight.fill_(0.5)
            module.bias.fill_(1)
    features = detector.extract_feat(make_images(8))
    if hasattr(detector, 'bbox_head'):
        detector.bbox_head(features)
    return detector.eval()


@torch.no_grad()
def assert_matches_prediction(outputs, detector, images):
    """Compare ``dets`` and ``labels`` with the detector's own prediction, including the padding."""
    shape = tuple(images.shape[2:])
    meta = dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))
    samples = detector(images, [DetDataSample(metainfo=meta) for _ in images], mode='predict')
    expected_dets = torch.zeros(len(images), 20, 5)
    expected_labels = torch.full((len(images), 20), -1)
    for dets, labels, sample in zip(expected_dets, expected_labels, samples):
        instances = sample.pred_instances[:20]
        assert len(instances) > 0
        dets[: len(instances)] = torch.cat([instances.bboxes, instances.scores[:, None]], dim=1)
        labels[: len(instances)] = instances.labels
    torch.testing.assert_close(outputs[0][..., :4], expected_dets[..., :4], rtol=1e-4, atol=0.02)
    # The slope of a soft rule amplifies the rounding errors of the network.
    torch.testing.assert_close(outputs[0][..., 4], expected_dets[..., 4], rtol=0, atol=5e-4)
    assert torch.equal(outputs[1], expected_labels)
