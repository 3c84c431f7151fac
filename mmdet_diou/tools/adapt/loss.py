"""The overrides that give a detector an IoU-family box loss, and the weight of that loss."""

from __future__ import annotations

from mmdet.models import BBoxHead
from mmdet.models import losses as mmdet_losses
from mmdet.registry import MODELS
from mmdet.utils import ConfigType

from mmdet_diou.models import IoUFamilyLoss, IoUSSDHead
from mmdet_diou.models.head_capabilities import (
    declares_decoded_boxes,
    get_head_capabilities,
    requires_reg_decoded_bbox,
)
from mmdet_diou.models.losses import paper_weights
from mmdet_diou.tools.config.inspection import ConfigNode, find_box_heads, find_output_head
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError

from .custom_code import list_names_by_custom_method

# The loss class for each value of `--loss`
LOSS_TYPES = dict(iou='IoULoss', giou='GIoULoss', diou='DIoULoss', ciou='CIoULoss')

_IOU_BASED_LOSSES = (
    IoUFamilyLoss,
    mmdet_losses.IoULoss,
    mmdet_losses.GIoULoss,
    mmdet_losses.DIoULoss,
    mmdet_losses.CIoULoss,
    mmdet_losses.EIoULoss,
    mmdet_losses.SIoULoss,
)
_INHERITABLE_KEYS = ('type', 'loss_weight', 'reduction', 'eps', '_scope_')
# The methods that lead to a head's box loss
_LOSS_METHODS = {'bbox_loss', 'loss', 'loss_and_target', 'loss_by_feat', 'loss_by_feat_single'}


def add_loss_overrides(overrides: Overrides, detector: ConfigNode, loss_name: str) -> None:
    """Replace the box loss of each head that regresses a detector's final boxes.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        loss_name: ``'iou'``, ``'giou'``, ``'diou'`` or ``'ciou'``.

    Raises:
        UsageError: If a head has no box loss or does not support a loss on decoded boxes, or if it
            is unknown whether a custom head passes boxes to its loss.
    """
    loss_type = f'mmdet_diou.{LOSS_TYPES[loss_name]}'
    output_head = find_output_head(detector)
    if output_head.key_path[-1] == 'roi_head':
        _check_supports_iou_loss(output_head)
    box_heads = find_box_heads(detector)
    if not box_heads:
        raise UsageError(
            Reason.NO_BOX_LOSS, f'--loss does not apply: {detector.format_type()} has no box loss'
        )
    for head in box_heads:
        iou_head_class = get_head_capabilities(head.cls).iou_head
        # Replacing a subclass of the built-in head would discard the methods that it overrides.
        if iou_head_class is not None and head.cls in iou_head_class.__bases__:
            _add_iou_head_overrides(overrides, head, iou_head_class, loss_type)
            continue
        losses = _find_box_losses(head)
        needs_option = _needs_reg_decoded_bbox(head, output_head, losses)
        if needs_option and not head.get_option('reg_decoded_bbox'):
            comment = 'The loss needs boxes, not encoded deltas.'
            overrides.set_value((*head.key_path, 'reg_decoded_bbox'), True, comment)
        for loss in losses:
            overrides.set_value(loss.key_path, *_build_loss_override(head, loss, loss_type))


def _needs_reg_decoded_bbox(
    head: ConfigNode, output_head: ConfigNode, losses: list[ConfigNode]
) -> bool:
    """Decide whether ``losses`` receive boxes only with ``reg_decoded_bbox=True``."""
    if declares_decoded_boxes(head.cls):
        return False
    loss_keys = {loss.key_path[len(head.key_path)] for loss in losses}
    # A RoI head may call the loss of its box head.
    names_by_method = list_names_by_custom_method(head.cls)
    names_by_method |= list_names_by_custom_method(output_head.cls)
    reads_option_by_method = {
        method: 'reg_decoded_bbox' in names
        for method, names in names_by_method.items()
        if names & loss_keys
    }
    if not reads_option_by_method:
        _check_custom_methods_reach_loss(head, names_by_method)
        return requires_reg_decoded_bbox(head.cls) and 'loss_iou' not in loss_keys
    if all(reads_option_by_method.values()):
        return True
    # An IoU-based loss shows that the method passes boxes with the current options.
    if all(issubclass(loss.cls, _IOU_BASED_LOSSES) for loss in losses):
        return False
    method = next(name for name, reads_option in reads_option_by_method.items() if not reads_option)
    raise UsageError(
        Reason.UNSUPPORTED_BOX_LOSS,
        f'--loss does not apply: {method} of {head.format_type()} calls its box loss without '
        'reading reg_decoded_bbox, so it may pass encoded values; if it passes xyxy boxes, set '
        'passes_boxes_to_loss = True on the class',
    )


def _check_custom_methods_reach_loss(
    head: ConfigNode, names_by_method: dict[str, set[str]]
) -> None:
    """Reject an override of a loss method that computes its box loss itself."""
    for method, names in names_by_method.items():
        if method.rpartition('.')[2] in _LOSS_METHODS and not names & _LOSS_METHODS:
            raise UsageError(
                Reason.UNSUPPORTED_BOX_LOSS,
                f'--loss does not apply: {method} calls neither the box loss of '
                f'{head.format_type()} nor another loss method, so a new loss would not be used',
            )


def _check_supports_iou_loss(head: ConfigNode) -> None:
    unsupported_reason = get_head_capabilities(head.cls).unsupported_loss_reason
    if unsupported_reason and not declares_decoded_boxes(head.cls):
        raise UsageError(
            Reason.UNSUPPORTED_BOX_LOSS,
            f'--loss does not apply: {head.format_type()} {unsupported_reason}',
        )


def _find_box_losses(head: ConfigNode) -> list[ConfigNode]:
    _check_supports_iou_loss(head)
    loss_keys = get_head_capabilities(head.cls).box_losses
    losses = [loss for key in loss_keys for loss in head.get_children(key)]
    if not losses or head.get_option('with_reg') is False:
        raise UsageError(
            Reason.NO_BOX_LOSS, f'--loss does not apply: {head.format_type()} has no box loss'
        )
    return losses


def _build_loss_override(
    head: ConfigNode, loss: ConfigNode, loss_type: str
) -> tuple[ConfigType, str]:
    """Return the dict that replaces ``loss``, and a comment that explains its ``loss_weight``."""
    original_name = loss.cls.__name__
    reduction = loss.get_option('reduction') or 'mean'
    if issubclass(loss.cls, _IOU_BASED_LOSSES):
        loss_weight = loss.get_option('loss_weight')
        comment = f'It keeps the weight of the {original_name} that it replaces.'
    elif issubclass(head.cls, BBoxHead):
        loss_weight = paper_weights.RCNN_LOSS_WEIGHT
        comment = f"{loss_weight:g} is the Distance-IoU paper's weight for an R-CNN head."
    else:
        loss_weight = 2.0
        comment = f'{original_name} has a different scale. 2 is the GIoU weight in ATSS and GFL.'

    # MMEngine merges the override neither with a constructor's default nor with an item of a list.
    is_in_list = any(isinstance(key, int) for key in loss.key_path)
    is_merged = loss.key_path[-1] in head.cfg and not is_in_list
    inherits_keys = is_merged and loss.cfg.keys() <= set(_INHERITABLE_KEYS)
    override: ConfigType = dict(_delete_=True) if is_merged and not inherits_keys else {}
    override['type'] = loss_type
    if not inherits_keys or loss.cfg.get('loss_weight') != loss_weight:
        override['loss_weight'] = loss_weight
    if reduction != 'mean' and not (inherits_keys and 'reduction' in loss.cfg):
        override['reduction'] = reduction
    if loss.cls is MODELS.get(loss_type):  # the same loss, which keeps options such as `alpha_gate`
        override.update({key: loss.cfg[key] for key in loss.cfg if key not in _INHERITABLE_KEYS})
    return override, comment


def _add_iou_head_overrides(
    overrides: Overrides, head: ConfigNode, iou_head_class: type, loss_type: str
) -> None:
    """Replace ``SSDHead`` or ``YOLOV3Head`` with its subclass that has a ``loss_bbox``."""
    comment = f'{head.cls.__name__} has no loss_bbox.'
    overrides.set_value((*head.key_path, 'type'), f'mmdet_diou.{iou_head_class.__name__}', comment)
    if head.cfg.get('reg_decoded_bbox') is False:
        overrides.set_value((*head.key_path, 'reg_decoded_bbox'), True)
    if iou_head_class is IoUSSDHead:
        loss_weight = paper_weights.SSD_LOSS_WEIGHT
        comment = f"{loss_weight:g} is the Distance-IoU paper's weight for SSD."
    elif loss_type.endswith('DIoULoss'):
        loss_weight = paper_weights.YOLOV3_DIOU_LOSS_WEIGHT
        comment = f"{loss_weight:g} is the Distance-IoU authors' weight for DIoU in YOLOv3."
    else:
        loss_weight = paper_weights.YOLOV3_CIOU_LOSS_WEIGHT
        comment = f"{loss_weight:g} is the Distance-IoU authors' weight for CIoU in YOLOv3."
    loss_cfg = dict(type=loss_type, loss_weight=loss_weight)
    overrides.set_value((*head.key_path, 'loss_bbox'), loss_cfg, comment)
