"""MMDetection's built-in models, shrunk so that they run quickly, and batches for them."""

import copy
from functools import cache
from pathlib import Path

import mmdet
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

MMDET_CONFIG_DIRECTORY = Path(mmdet.__file__).parent / '.mim/configs'
RETINANET = 'retinanet/retinanet_r50_fpn_1x_coco.py'
FASTER_RCNN = 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
MASK_RCNN = 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'
YOLOX = 'yolox/yolox_tiny_8xb8-300e_coco.py'
GT_BOXES = [[10, 12, 70, 90], [40, 30, 110, 100]]
# For the base class of each FeatureNMS head, a built-in config and the overrides that it needs
EMBEDDING_HEADS = {
    'RetinaHead': (RETINANET, {}),
    'RetinaSepBNHead': (
        RETINANET,
        {
            'bbox_head': dict(
                type='RetinaSepBNHead', num_ins=5, norm_cfg=dict(type='GN', num_groups=4)
            )
        },
    ),
    'ATSSHead': ('atss/atss_r50_fpn_1x_coco.py', {}),
    'GFLHead': ('gfl/gfl_r50_fpn_1x_coco.py', {}),
    'FCOSHead': ('fcos/fcos_r50-caffe_fpn_gn-head-center_1x_coco.py', {}),
    'RTMDetSepBNHead': (
        'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
        {f'{module}.norm_cfg.type': 'BN' for module in ('backbone', 'neck', 'bbox_head')}
        # As in the larger RTMDet models. It gives the untrained boxes a positive size.
        | {'bbox_head.exp_on_reg': True},
    ),
    'YOLOXHead': ('yolox/yolox_nano_8xb8-300e_coco.py', {}),
    'StandardRoIHead': (FASTER_RCNN, {}),
}
_PRETRAINED_WEIGHT_KEYS = ('init_cfg', 'pretrained', 'use_torchvision')


@cache
def _load_mmdet_config(name):
    return Config.fromfile(MMDET_CONFIG_DIRECTORY / name)


def _shrink_config_node(node, key=None):
    """Reduce the class, proposal and channel counts; remove downloads and score thresholds."""
    if isinstance(node, dict):
        return {
            child_key: _shrink_config_node(child, child_key)
            for child_key, child in node.items()
            if child_key not in _PRETRAINED_WEIGHT_KEYS
        }
    if isinstance(node, list):
        return [_shrink_config_node(item) for item in node]
    if key == 'num_classes' and node == 80:
        return 2
    if key in ('in_channels', 'out_channels', 'feat_channels') and node == 256:
        return 64
    if key in ('nms_pre', 'max_per_img', 'num', 'fc_out_channels') and node > 100:
        return 100
    return 0.0 if key == 'score_thr' else node


def make_model_config(config, overrides=(), shrink=True):
    """Return the ``model`` node of a ``Config`` or a built-in config, with dotted overrides."""
    base_cfg = _load_mmdet_config(config) if isinstance(config, str) else config
    model = copy.deepcopy(base_cfg.model)
    if shrink:
        model = _shrink_config_node(model.to_dict())
        if model['backbone']['type'] == 'ResNet' and model['backbone']['depth'] == 50:
            model['backbone'].update(depth=18, base_channels=16)
            channels = model['neck']['in_channels']
            model['neck']['in_channels'] = (
                [count // 16 for count in channels]
                if isinstance(channels, list)
                else channels // 16
            )
    cfg = Config(dict(model=model))
    cfg.merge_from_dict({f'model.{key}': value for key, value in dict(overrides).items()})
    return cfg.model


def build_detector(config, overrides=(), shrink=True):
    init_default_scope('mmdet')
    cfg = make_model_config(config, overrides, shrink)
    torch.manual_seed(0)
    return MODELS.build(cfg)


def build_with_mmdet_head(name, overrides=()):
    config, base_overrides = EMBEDDING_HEADS[name]
    return build_detector(config, {**base_overrides, **dict(overrides)})


def build_with_embedding_head(name, overrides=(), nms='feature_nms'):
    head_key = 'roi_head' if 'RoI' in name else 'bbox_head'
    test_cfg_key = 'test_cfg.rcnn' if 'RoI' in name else 'test_cfg'
    plugin_overrides = {
        f'{head_key}.type': f'mmdet_diou.FeatureNMS{name}',
        f'{test_cfg_key}.nms.type': nms,
    }
    return build_with_mmdet_head(name, {**plugin_overrides, **dict(overrides)})


def get_output_head(model):
    return model.roi_head if hasattr(model, 'roi_head') else model.bbox_head


def make_data_sample(boxes=GT_BOXES, shape=(128, 128), batch_shape=(128, 128)):
    meta = dict(img_shape=shape, ori_shape=shape, pad_shape=shape, batch_input_shape=batch_shape)
    sample = DetDataSample(metainfo=dict(meta, scale_factor=(1.0, 1.0), border=[0, 0, 0, 0]))
    boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=int))
    sample.ignored_instances = sample.gt_instances[:0]
    return sample


def make_images(count=2):
    return torch.randn(count, 3, 128, 128, generator=torch.Generator().manual_seed(0))


def run_train_step(model, samples=None):
    """Run a forward and a backward pass without an optimizer, and return the logged values."""
    samples = samples or [make_data_sample(), make_data_sample(GT_BOXES[:1])]
    total_loss, log_vars = model.parse_losses(
        model.train()(make_images(len(samples)), samples, mode='loss')
    )
    total_loss.backward()
    return {name: value.item() for name, value in log_vars.items()}


@torch.no_grad()
def run_prediction(model, meta=None, count=2):
    """Return the ``pred_instances`` of ``count`` images, whose metainfo ``meta`` overrides."""
    samples = [make_data_sample() for _ in range(count)]
    for sample in samples:
        sample.set_metainfo(meta or {})
    results = model.eval()(make_images(count), samples, mode='predict')
    return [sample.pred_instances for sample in results]


def set_batch_norm_momentum_to_one(model):
    """Make the running statistics equal those of the last training batch."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1


def flatten_level_maps(maps, dim):
    """Flatten ``(B, A * dim, H, W)`` maps to ``(B, anchors, dim)``, in MMDetection's order."""
    return torch.cat(
        [level.permute(0, 2, 3, 1).reshape(len(level), -1, dim) for level in maps], dim=1
    )
