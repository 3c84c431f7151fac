"""Heads as a user would write them. This module does not import the plugin."""

import torch
from mmdet.models import FoveaHead, GFLHead, RetinaHead, Shared2FCBBoxHead
from mmdet.registry import MODELS
from torchvision.ops import batched_nms, nms


def flatten_regression_inputs(bbox_pred, anchors, labels, label_weights, targets, weights, **_):
    deltas = bbox_pred.permute(0, 2, 3, 1)
    return [tensor.reshape(-1, 4) for tensor in (deltas, anchors, targets, weights)]


@MODELS.register_module()
class SuperCallingHead(RetinaHead):
    def loss_by_feat_single(self, *args, **kwargs):
        loss_cls, loss_bbox = super().loss_by_feat_single(*args, **kwargs)
        return loss_cls, loss_bbox / 4


@MODELS.register_module()
class ConditionallyDecodingHead(RetinaHead):
    def loss_by_feat_single(self, cls_score, *args, **kwargs):
        pred, anchors, targets, weights = flatten_regression_inputs(*args, **kwargs)
        if self.reg_decoded_bbox:
            pred = self.bbox_coder.decode(anchors, pred)
        return cls_score.mean(), self.loss_bbox(pred, targets, weights)


@MODELS.register_module()
class NeverDecodingHead(RetinaHead):
    def loss_by_feat_single(self, cls_score, *args, **kwargs):
        pred, _, targets, weights = flatten_regression_inputs(*args, **kwargs)
        return cls_score.mean(), self.loss_bbox(pred=pred, target=targets, weight=weights)


@MODELS.register_module()
class AlwaysDecodingHead(RetinaHead):
    def loss_by_feat_single(self, cls_score, *args, **kwargs):
        pred, anchors, targets, weights = flatten_regression_inputs(*args, **kwargs)
        boxes = [self.bbox_coder.decode(anchors, deltas) for deltas in (pred, targets)]
        return cls_score.mean(), self.loss_bbox(*boxes, weights)


@MODELS.register_module()
class DeclaredDecodingHead(AlwaysDecodingHead):
    passes_boxes_to_loss = True


@MODELS.register_module()
class DeclaredSuperCallingHead(RetinaHead):
    """Decodes before it calls ``super``, which the guard would reject without the declaration."""

    passes_boxes_to_loss = True

    def loss_by_feat_single(self, cls_score, bbox_pred, anchors, *args, **kwargs):
        pred, flat_anchors, targets, _ = flatten_regression_inputs(bbox_pred, anchors, *args)
        pred, targets = (self.bbox_coder.decode(flat_anchors, item) for item in (pred, targets))
        return super().loss_by_feat_single(
            cls_score, pred[..., None, None], anchors, *args[:2], targets, args[3], **kwargs
        )


@MODELS.register_module()
class UnweightedHead(RetinaHead):
    """Passes the zero targets of the negative anchors to the loss, and masks the result."""

    def loss_by_feat_single(self, cls_score, *args, **kwargs):
        pred, anchors, targets, weights = flatten_regression_inputs(*args, **kwargs)
        boxes = self.bbox_coder.decode(anchors, pred)
        losses = self.loss_bbox(boxes, targets, reduction_override='none')
        return cls_score.mean(), (losses * weights[:, 0]).sum()


@MODELS.register_module()
class CustomGFLHead(GFLHead):
    def loss_by_feat_single(self, *args, **kwargs):
        return super().loss_by_feat_single(*args, **kwargs)


@MODELS.register_module()
class CustomFoveaHead(FoveaHead):
    def loss_by_feat(self, cls_scores, bbox_preds, batch_gt_instances, *args):
        sizes = [level.shape[-2:] for level in cls_scores]
        priors = self.prior_generator.grid_priors(sizes, device='cpu')
        labels, targets = self.get_targets(batch_gt_instances, sizes, priors)
        pred = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, 4) for level in bbox_preds])
        pos_mask = labels < self.num_classes
        return dict(loss_bbox=self.loss_bbox(pred[pos_mask], targets[pos_mask]))


@MODELS.register_module()
class ConditionallyDecodingBBoxHead(Shared2FCBBoxHead):
    def loss(self, cls_score, bbox_pred, rois, labels, label_weights, targets, weights, **kwargs):
        pred = bbox_pred[:, :4]
        if self.reg_decoded_bbox:
            pred = self.bbox_coder.decode(rois[:, 1:], pred)
        return dict(loss_bbox=self.loss_bbox(pred, targets, weights))


@MODELS.register_module()
class FixedNMSHead(RetinaHead):
    def _bbox_post_process(self, results, cfg, *args, **kwargs):
        return results[nms(results.bboxes, results.scores, cfg.nms.iou_threshold)]


@MODELS.register_module()
class DelegatingNMSHead(RetinaHead):
    def _bbox_post_process(self, results, *args, **kwargs):
        return self._suppress(results[results.labels == 0], *args, **kwargs)

    def _suppress(self, *args, **kwargs):
        return super()._bbox_post_process(*args, **kwargs)


@MODELS.register_module()
class TorchvisionNMSHead(RetinaHead):
    def _bbox_post_process(self, results, cfg, *args, **kwargs):
        return results[batched_nms(results.bboxes, results.scores, results.labels, 0.5)]


@MODELS.register_module()
class InlineLossHead(RetinaHead):
    def loss_by_feat_single(self, cls_score, *args, **kwargs):
        deltas, _, targets, weights = flatten_regression_inputs(*args, **kwargs)
        return cls_score.mean(), ((deltas - targets).abs() * weights).mean()
