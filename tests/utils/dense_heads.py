"""Dense heads with this package's NMS, and random outputs for them."""

import torch

from tests.utils import models

CONFIGS = dict(
    retinanet=models.RETINANET,
    atss='atss/atss_r50_fpn_1x_coco.py',
    fcos='fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    gfl='gfl/gfl_r50_fpn_1x_coco.py',
    rpn='faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    yolox='yolox/yolox_tiny_8xb8-300e_coco.py',
)
FEATMAP_SIZES = [(19, 25), (10, 13), (5, 7), (3, 4), (2, 2)]


def build_head(name, overrides=None, **test_cfg):
    """Build the head of ``CONFIGS[name]``, with 7 classes and ``diou_nms`` unless overridden."""
    prefix = 'test_cfg.rpn' if name == 'rpn' else 'test_cfg'
    defaults = {f'{prefix}.nms.type': 'diou_nms'}
    if name != 'rpn':
        defaults['bbox_head.num_classes'] = 7
    detector = models.build_detector(CONFIGS[name], defaults | (overrides or {}))
    head = detector.rpn_head if name == 'rpn' else detector.bbox_head
    head.test_cfg.update(test_cfg)
    return head.eval()


def make_img_metas(batch_size):
    return [
        dict(img_shape=(150 - 11 * index, 200 - 7 * index), scale_factor=(0.3 + index / 7, 0.8))
        for index in range(batch_size)
    ]


def make_random_outputs(head, batch_size):
    """Make maps whose class logits are distinct within an image, and at most 1."""
    sizes = FEATMAP_SIZES[: head.prior_generator.num_levels]
    with torch.no_grad():
        outputs = head([torch.zeros(batch_size, head.in_channels, *size) for size in sizes])
    maps = [[torch.rand_like(level) for level in output] for output in outputs]
    counts = [level.numel() for level in maps[0]]
    logits = torch.randperm(sum(counts)) / sum(counts) * 12 - 11
    for level, values in zip(maps[0], logits.split(counts)):
        level.copy_(values.view_as(level))
    maps[0][1][-1] -= 20  # a level without candidates, in one image only
    return maps
