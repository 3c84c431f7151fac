"""Adapts one built-in config, and checks that the result builds, trains and predicts."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from mmdet.models import BaseDetector, TridentRoIHead
from mmdet.models.backbones.trident_resnet import TridentConv
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmdet.utils import ConfigType
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.model import revert_sync_batchnorm
from mmengine.runner import set_random_seed
from mmengine.structures import InstanceData, PixelData
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmdet_diou.models import IoUFamilyLoss
from mmdet_diou.registry import NMS
from mmdet_diou.tools.adapt.command import adapt_config
from mmdet_diou.tools.adapt.nms import NMS_CFGS
from mmdet_diou.tools.config.inspection import find_detector
from mmdet_diou.tools.config.loading import MMDET_CONFIG_DIRECTORY

_BATCH_SIZE = 2
_IMAGE_SIZE = 288  # mmcv's deformable convolution needs a 3 x 3 feature map at stride 128
_GT_BOXES = [[20, 24, 140, 180], [80, 60, 220, 200], [150, 10, 190, 60]]
# An untrained model has low scores, empty boxes and large activations. These values keep it
# producing candidates, and reduce the number of proposals so that it runs quickly on a CPU.
UNTRAINED_MODEL_OPTIONS: dict[str, Any] = dict(
    exp_on_reg=True,
    num_proposals=10,
    score_thr=0.0,
    conf_thr=-1,
    max_per_img=10,
    nms_pre=50,
    num=32,
    batch_augments=None,
)
# An untrained corner detector seldom pairs two corners with the default options.
CORNER_MODEL_OPTIONS = dict(distance_threshold=1e9, stage_blocks=[1] * 6)
_CORNER_IMAGE_SIZE = 256  # `HourglassNet` halves its input seven times
_DOWNLOAD_KEYS = ('pretrained', 'teacher_ckpt', 'postprocess_model')


def load_adapted_config(cfg: Config, loss: str | None, nms: str | None, **options: Any) -> Config:
    """Adapt a config, and load the result from a file as a user would.

    Args:
        cfg: The base config.
        loss: The value of ``--loss``, if any.
        nms: The value of ``--nms``, if any.
        **options: The keyword arguments of ``adapt_config``.

    Returns:
        The adapted config, merged with its base.

    Raises:
        UsageError: If the detector does not support the change.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, 'adapted.py')
        path.write_text(adapt_config(cfg, loss, nms, **options))
        return Config.fromfile(path)


def check_model_builds(cfg: Config) -> None:
    """Build the model of ``cfg``, skipping the random initialization that dominates the time."""
    with ExitStack() as stack:
        for name in ('kaiming_uniform_', 'kaiming_normal_', 'xavier_uniform_'):
            stack.enter_context(mock.patch.object(nn.init, name, lambda x, *args, **kwargs: x))
        MODELS.build(prepare_model_cfg(cfg.model, {}))


def check_model_runs(cfg: Config, loss: str | None = None, nms: str | None = None) -> None:
    """Run one training step and one prediction of an untrained detector on random images.

    Args:
        cfg: The config of the detector.
        loss: The ``--loss`` with which ``cfg`` was adapted, if any.
        nms: The ``--nms`` with which ``cfg`` was adapted, if any.

    Raises:
        AssertionError: If the loss or a gradient is not finite, or if the requested loss or NMS
            receives no boxes.
    """
    set_random_seed(0)
    MessageHub.get_current_instance().update_info_dict(dict(iter=0, epoch=0))
    is_corner_model = 'Hourglass' in str(cfg.model)
    image_size = _CORNER_IMAGE_SIZE if is_corner_model else _IMAGE_SIZE
    options = UNTRAINED_MODEL_OPTIONS | (
        dict(CORNER_MODEL_OPTIONS, num_classes=1) if is_corner_model else {}
    )
    # A tracker or a teacher-student model needs other inputs, so only its detector runs.
    model = build_untrained_model(prepare_model_cfg(find_detector(cfg).cfg, options))

    plugin_losses = {module for module in model.modules() if isinstance(module, IoUFamilyLoss)}
    called_losses: set[nn.Module] = set()
    for module in plugin_losses:
        module.register_forward_hook(partial(_record_loss_call, called_losses), with_kwargs=True)
    model.train()  # not chained, because `LAD.train` returns None
    batch = _make_batch(model, image_size, training=True)
    total_loss, losses = model.parse_losses(model(**batch, mode='loss'))
    total_loss.backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert total_loss.isfinite(), 'the loss is not finite'
    assert all(gradient.isfinite().all() for gradient in gradients), 'a gradient is not finite'
    if loss is not None:
        assert plugin_losses and called_losses == plugin_losses, 'the loss did not run on boxes'
    assert nms != 'feature' or 'loss_embedding' in losses, 'loss_embedding is missing'

    nms_class = NMS.module_dict[NMS_CFGS[nms or 'greedy']['type']]
    with _record_candidate_counts(nms_class) as candidate_counts, torch.no_grad():
        model.eval()
        predictions = model(**_make_batch(model, image_size, training=False), mode='predict')
    assert len(predictions) == _BATCH_SIZE, 'the number of predictions is not the batch size'
    assert nms is None or any(candidate_counts), 'the NMS received no boxes'


def build_untrained_model(model_cfg: ConfigType) -> BaseDetector:
    model = MODELS.build(model_cfg)
    model.init_weights()
    model = revert_sync_batchnorm(model)
    for module in model.modules():
        if hasattr(module, 'norm_eval'):
            module.norm_eval = False
        if isinstance(module, _BatchNorm):
            # A deep untrained network overflows unless it predicts with the batch's statistics.
            module.momentum = 1.0
        elif isinstance(module, TridentConv):
            nn.init.kaiming_normal_(module.weight)  # otherwise only a checkpoint initializes it
        elif isinstance(module, TridentRoIHead):
            module.bbox_sampler.add_gt_as_proposals = True  # random proposals are seldom positive
    return model


def _record_loss_call(
    called_losses: set[nn.Module], module: nn.Module, args: tuple, kwargs: dict, output: Tensor
) -> None:
    """A forward hook that adds ``module`` to ``called_losses`` if it trains on at least one box."""
    target = args[1]
    weight = args[2] if len(args) > 2 else kwargs.get('weight')
    if weight is not None and len(target):
        target = target[weight.reshape(len(target), -1).sum(dim=1) > 0]
    assert (target[..., 2:] > target[..., :2]).all(), 'the loss targets are not xyxy boxes'
    if len(target) and output.requires_grad:
        called_losses.add(module)


@contextmanager
def _record_candidate_counts(nms_class: type) -> Iterator[list[int]]:
    """Collect the number of candidates in each call of an ``nms_class`` instance."""
    candidate_counts = []
    original_call = nms_class.__call__

    def record_call(self: object, candidates: InstanceData, *args: Any, **kwargs: Any) -> Any:
        candidate_counts.append(len(candidates))
        return original_call(self, candidates, *args, **kwargs)

    with mock.patch.object(nms_class, '__call__', record_call):
        yield candidate_counts


def prepare_model_cfg(model_cfg: ConfigType, options: Mapping[str, Any]) -> ConfigType:
    """Copy ``model_cfg`` for offline CPU use, replacing the keys in ``options`` at any depth."""

    def update_node(node: object) -> None:
        if isinstance(node, MutableMapping):
            for key in list(node):
                if key in _DOWNLOAD_KEYS or (key == 'init_cfg' and 'checkpoint' in str(node[key])):
                    node[key] = False if node[key] is True else None
                elif key == 'teacher_config':  # relative to MMDetection's root
                    node[key] = str(MMDET_CONFIG_DIRECTORY.parent / node[key])
                elif key == 'type' and node[key] == 'MMSyncBN':  # requires several GPUs
                    node[key] = 'BN'
                elif key in options:
                    node[key] = options[key]
                update_node(node[key])
        elif isinstance(node, (list, tuple)):
            for item in node:
                update_node(item)

    model_cfg = copy.deepcopy(model_cfg)
    model_cfg.setdefault('data_preprocessor', dict(type='DetDataPreprocessor'))
    update_node(model_cfg)
    return model_cfg


def _make_batch(model: BaseDetector, image_size: int, training: bool) -> dict[str, Any]:
    """Preprocess the same random images on every call, with the annotations of any detector."""
    boxes = torch.tensor(_GT_BOXES).float()
    shape = (image_size, image_size)
    masks = np.zeros((len(boxes), *shape), np.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, _GT_BOXES):
        mask[y1:y2, x1:x2] = 1
    data_samples = []
    for index in range(_BATCH_SIZE):
        metainfo = dict(img_id=index, img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))
        sample = DetDataSample(metainfo=dict(metainfo, border=[0] * 4, custom_entities=True))
        sample.gt_instances = InstanceData(
            bboxes=boxes.clone(),
            labels=torch.zeros(len(boxes), dtype=torch.long),
        )
        if any('mask' in name for name, _ in model.named_modules()):
            sample.gt_instances.masks = BitmapMasks(masks, *shape)
        sample.ignored_instances = sample.gt_instances[:0]
        sample.gt_sem_seg = PixelData(sem_seg=torch.ones(1, *shape, dtype=torch.uint8))
        if not getattr(model, 'with_rpn', True):  # Fast R-CNN
            sample.proposals = InstanceData(bboxes=boxes + 2, scores=torch.ones(len(boxes)))
        sample.text = ('person', 'car')
        data_samples.append(sample)
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (_BATCH_SIZE, 3, *shape), dtype=torch.uint8, generator=generator)
    return model.data_preprocessor(dict(inputs=list(images), data_samples=data_samples), training)
