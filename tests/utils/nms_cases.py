"""Random inputs for the NMS functions, and a module that calls them all."""

import random

import torch
from torch.nn.functional import normalize

from mmdet_diou import ops


def make_random_case(nms_type, seed, num_boxes):
    """Return boxes, scores, the rule's input and options for one NMS call.

    The boxes form clusters of mixed sizes with tied scores. One is very large, three are inverted.
    """
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    object_ids = torch.randint(num_boxes // 3, (num_boxes,))
    center = torch.rand(num_boxes, 2)[object_ids] * 200 - 50
    size = torch.rand(num_boxes, 2)[object_ids] * 50 + 2
    boxes = torch.cat([center - size / 2, center + size / 2], dim=1)
    boxes += torch.randn(num_boxes, 4) * size.repeat(1, 2) * 0.1
    boxes[0] = torch.tensor([-900, -900, 900, 900])
    boxes[1:4] = boxes[1:4].flip(1)
    options = dict(
        labels=choose([None, torch.randint(3, (num_boxes,))]), max_num=choose([None, None, 7, 40])
    )
    rule_input = None
    if nms_type == 'feature':
        rule_input = normalize(
            torch.randn(num_boxes, 3)[object_ids] + 0.5 * torch.randn(num_boxes, 3)
        )
        options.update(
            iou_low=choose([-0.1, 0.0, 0.1, 0.3]),
            iou_high=choose([0.6, 0.9, 1.0]),
            distance_threshold=choose([0.3, 1.0]),
        )
    else:
        options.update(iou_threshold=choose([0.0, 0.2, 0.5, 0.7, 1.0]))
    if nms_type == 'adaptive':
        rule_input = torch.rand(num_boxes)
    if nms_type == 'diou':
        options.update(beta=choose([0.6, 1.0, 2.0]))
    return boxes, (torch.randn(num_boxes) * 20).round() / 20, rule_input, options


class AllNMSFunctions(torch.nn.Module):
    """Calls each NMS function and ``vote_boxes``, with options that differ from the defaults."""

    def forward(self, boxes, scores, labels, embeddings, density):
        options = dict(labels=labels, max_num=20)
        keep = ops.diou_nms(boxes, scores, 0.3, beta=0.6, **options)
        return (
            keep,
            ops.greedy_nms(boxes, scores - 0.5, 0.4),
            ops.adaptive_nms(boxes, scores, density, 0.2, **options),
            ops.feature_nms(boxes, scores, embeddings, iou_high=0.8, **options),
            *ops.soft_iou_nms(boxes, scores, sigma=0.3, min_score=0.2, **options),
            *ops.soft_feature_nms(boxes, scores, embeddings, embedding_weight=0.3, **options),
            ops.vote_boxes(boxes, scores, keep, 0.5, labels=labels),
        )


def make_module_inputs(num_boxes, seed=0):
    """Return the arguments of ``AllNMSFunctions``: a prefix of a random case."""
    boxes, scores, embeddings, _ = make_random_case('feature', seed, max(num_boxes, 12))
    labels = torch.randint(2, scores.shape)
    inputs = boxes, scores.sigmoid(), labels, embeddings, torch.rand_like(scores)
    return tuple(tensor[:num_boxes].clone() for tensor in inputs)
