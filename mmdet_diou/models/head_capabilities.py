"""The one table of what each MMDetection head supports.

The guards in ``mmdet_diou.patches`` and the ``adapt`` and ``compare`` commands all read it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mmdet.models import dense_heads, roi_heads

from .dense_heads import IoUSSDHead, IoUYOLOV3Head


class HeadCapabilities(NamedTuple):
    """How a head treats box losses and NMS. The defaults describe a head that supports both.

    A reason completes a sentence that starts with the head's class name.

    Attributes:
        box_losses: The config keys of the losses that an IoU-family loss can replace.
        unsupported_loss_reason: Why no IoU-family loss can be used, if none can.
        iou_head: For a head without a ``loss_bbox``, the subclass that adds one.
        decoding_method: A method that passes boxes to the loss only with ``reg_decoded_bbox=True``,
            and encoded deltas otherwise.
        encoded_losses: The config keys of the losses that always receive encoded values.
        encoded_loss_hint: What to do instead of setting one of ``encoded_losses``.
        loss_method: The method that calls ``encoded_losses``.
        nms_ignore_reason: Why the ``nms`` of the config has no effect, if it has none.
        predict_method: The method that predicts while ignoring that ``nms``.
        empty_input_method: A method that skips NMS for an image without candidates, and so hides
            the errors of an invalid ``nms`` dict.
        ignores_max_per_img: The head returns every box that NMS keeps.
        predicts_masks_with_boxes: The head itself computes a mask for each box that NMS keeps.
        supports_roi_embedding: The FeatureNMS RoI head can use it as its ``bbox_head``.
    """

    box_losses: tuple[str, ...] = ('loss_bbox', 'loss_bbox_init', 'loss_bbox_refine')
    unsupported_loss_reason: str | None = None
    iou_head: type | None = None
    decoding_method: str | None = None
    encoded_losses: tuple[str, ...] = ()
    encoded_loss_hint: str = 'keep its built-in loss'
    loss_method: str = 'loss_by_feat'
    nms_ignore_reason: str | None = None
    predict_method: str = 'predict_by_feat'
    empty_input_method: str | None = None
    ignores_max_per_img: bool = False
    predicts_masks_with_boxes: bool = False
    supports_roi_embedding: bool = True


NO_NMS_REASON = 'runs no NMS'
_BUILTIN_PACKAGES = ('abc', 'builtins', 'mmcv', 'mmdet', 'mmdet_diou', 'mmengine', 'torch')
_ENCODED = dict(unsupported_loss_reason='computes its box loss on encoded values, never on boxes')

# Each row has the fields that differ from those of the head's base classes.
_CAPABILITIES: dict[type, dict[str, Any]] = {
    dense_heads.AnchorHead: dict(decoding_method='loss_by_feat_single'),
    dense_heads.ATSSHead: dict(decoding_method='loss_by_feat_single'),
    dense_heads.ATSSVLFusionHead: dict(decoding_method='loss_by_feat'),
    dense_heads.CenterNetHead: dict(
        _ENCODED,
        encoded_losses=('loss_wh', 'loss_offset'),
        nms_ignore_reason=NO_NMS_REASON,
        predict_method='_predict_by_feat_single',
    ),
    dense_heads.CornerHead: dict(box_losses=()),
    dense_heads.DETRHead: dict(
        box_losses=('loss_iou',),
        encoded_losses=('loss_bbox',),
        encoded_loss_hint='set loss_iou instead',
        nms_ignore_reason=NO_NMS_REASON,
    ),
    dense_heads.FoveaHead: dict(_ENCODED, encoded_losses=('loss_bbox',)),
    dense_heads.FreeAnchorRetinaHead: dict(_ENCODED, encoded_losses=('loss_bbox',)),
    dense_heads.GARPNHead: dict(nms_ignore_reason="always runs mmcv's NMS"),
    dense_heads.LADHead: dict(decoding_method='loss_by_feat'),
    dense_heads.MaskFormerHead: dict(
        box_losses=(), nms_ignore_reason=NO_NMS_REASON, predict_method='predict'
    ),
    dense_heads.PAAHead: dict(
        decoding_method='get_pos_loss', empty_input_method='_bbox_post_process'
    ),
    dense_heads.PISARetinaHead: dict(_ENCODED, encoded_losses=('loss_bbox',)),
    dense_heads.PISASSDHead: _ENCODED,
    dense_heads.RepPointsHead: dict(box_losses=('loss_bbox_init', 'loss_bbox_refine')),
    dense_heads.RTMDetInsHead: dict(
        empty_input_method='_bbox_mask_post_process', predicts_masks_with_boxes=True
    ),
    dense_heads.SABLRetinaHead: dict(_ENCODED, encoded_losses=('loss_bbox_cls', 'loss_bbox_reg')),
    dense_heads.SOLOHead: dict(nms_ignore_reason='always runs Matrix NMS'),
    dense_heads.SSDHead: dict(iou_head=IoUSSDHead),
    dense_heads.StageCascadeRPNHead: dict(decoding_method='loss_by_feat_single'),
    dense_heads.TOODHead: dict(decoding_method='loss_by_feat_single'),
    dense_heads.VFNetHead: dict(decoding_method='get_atss_targets'),
    dense_heads.YOLACTHead: dict(
        decoding_method='OHEMloss_by_feat_single', nms_ignore_reason='always runs Fast NMS'
    ),
    dense_heads.YOLOV3Head: dict(
        _ENCODED, encoded_losses=('loss_xy', 'loss_wh'), iou_head=IoUYOLOV3Head
    ),
    dense_heads.YOLOXHead: dict(
        encoded_losses=('loss_l1',),
        encoded_loss_hint='set loss_bbox instead',
        ignores_max_per_img=True,
    ),
    roi_heads.BBoxHead: dict(decoding_method='loss', empty_input_method='predict_by_feat'),
    roi_heads.DIIHead: dict(box_losses=('loss_iou',)),
    roi_heads.DynamicRoIHead: dict(
        unsupported_loss_reason='tunes the `beta` of a smooth L1 loss, and needs that loss'
    ),
    roi_heads.bbox_heads.MultiInstanceBBoxHead: dict(
        _ENCODED,
        encoded_losses=('loss_bbox',),
        loss_method='loss',
        nms_ignore_reason='always runs Set NMS',
    ),
    roi_heads.PISARoIHead: dict(
        unsupported_loss_reason='passes encoded deltas to the box loss for `carl` and `isr`'
    ),
    roi_heads.SABLHead: dict(
        _ENCODED,
        encoded_losses=('loss_bbox_cls', 'loss_bbox_reg'),
        loss_method='loss',
        supports_roi_embedding=False,
    ),
    roi_heads.SparseRoIHead: dict(nms_ignore_reason=NO_NMS_REASON, predict_method='predict_bbox'),
    IoUYOLOV3Head: dict(unsupported_loss_reason=None),
}


def get_head_capabilities(head_class: type) -> HeadCapabilities:
    """Look up the capabilities of a head, including those that it inherits.

    Args:
        head_class: A dense head, RoI head or box head class, which need not be in the table.

    Returns:
        For each field, the value of the nearest base class that sets it, or the default.
    """
    fields: dict[str, Any] = {}
    for base in reversed(head_class.__mro__):
        fields.update(_CAPABILITIES.get(base, {}))
    return HeadCapabilities(**fields)


def find_heads_declaring(field_name: str) -> dict[type, HeadCapabilities]:
    """Find the heads whose own row of the table sets a field.

    Args:
        field_name: A field of ``HeadCapabilities``.

    Returns:
        The capabilities of each such head class, in the order of the table.
    """
    return {
        head_class: get_head_capabilities(head_class)
        for head_class, fields in _CAPABILITIES.items()
        if field_name in fields
    }


def requires_reg_decoded_bbox(head_class: type) -> bool:
    """Check whether a head decodes boxes for its loss only with ``reg_decoded_bbox=True``.

    Args:
        head_class: A dense head or box head class.

    Returns:
        Whether its built-in classes use a ``decoding_method`` of the table. One that overrides the
        method, as ``GFLHead`` does, handles the decoding itself. Custom overrides are not examined.
    """
    builtin_classes = list(filter(is_builtin, head_class.__mro__))
    return any(
        base is next(cls for cls in builtin_classes if capabilities.decoding_method in vars(cls))
        for base, capabilities in find_heads_declaring('decoding_method').items()
        if issubclass(head_class, base)
    )


def declares_decoded_boxes(head_class: type) -> bool:
    """Check whether a head sets ``passes_boxes_to_loss``, which overrules the table and the guard.

    Args:
        head_class: A dense head or box head class.

    Returns:
        Whether the class states that its box losses receive xyxy boxes, as it is configured.
    """
    return bool(getattr(head_class, 'passes_boxes_to_loss', False))


def is_builtin(definition: Callable) -> bool:
    """Check whether a class or function is from MMDetection, its dependencies or this package.

    Args:
        definition: A class or a function.

    Returns:
        ``False`` for the code of a user or of a downstream package, which the table does not cover.
    """
    return str(definition.__module__).partition('.')[0] in _BUILTIN_PACKAGES
