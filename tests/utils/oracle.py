"""Reference implementations of the papers' formulas, in plain Python floats.

They share no code with the package. A box is a sequence ``(x1, y1, x2, y2)``.
"""

import math


def compute_area(box):
    """Compute the area of ``box``, which is 0 if it is inverted."""
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _compute_intersection_and_union(a, b):
    intersection = compute_area([*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])])
    return intersection, compute_area(a) + compute_area(b) - intersection


def _compute_enclosing_box(a, b):
    return [*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:])]


def compute_iou(a, b):
    """Compute the IoU of two boxes, which is 0 if their union is empty."""
    intersection, union = _compute_intersection_and_union(a, b)
    return intersection / union if union else 0.0


def compute_distance_penalty(a, b):
    """Compute DIoU's penalty ``ρ²/c²``."""
    x1, y1, x2, y2 = _compute_enclosing_box(a, b)
    diagonal = math.hypot(max(x2 - x1, 0), max(y2 - y1, 0))
    centers = [((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in (a, b)]
    return (math.dist(*centers) / diagonal) ** 2 if diagonal else 0.0


def compute_aspect_penalty(a, b):
    """Compute CIoU's aspect-ratio term ``v``."""
    angles = [math.atan2(max(x2 - x1, 0), max(y2 - y1, 0)) for x1, y1, x2, y2 in (a, b)]
    return 4 / math.pi**2 * (angles[0] - angles[1]) ** 2


def compute_alpha(a, b):
    """Compute CIoU's weight ``α``."""
    v = compute_aspect_penalty(a, b)
    return v / (1 - compute_iou(a, b) + v) if v else 0.0


def compute_loss(loss_type, a, b, fixed_alpha=None):
    """Compute the loss of one pair of boxes.

    Args:
        loss_type: ``'iou'``, ``'giou'``, ``'diou'`` or ``'ciou'``.
        a: The predicted box.
        b: The target box.
        fixed_alpha: A value to use for CIoU's ``α`` instead of computing it.

    Returns:
        The loss.
    """
    value = 1 - compute_iou(a, b)
    if loss_type == 'giou' and (enclosing_area := compute_area(_compute_enclosing_box(a, b))):
        value += 1 - _compute_intersection_and_union(a, b)[1] / enclosing_area
    if loss_type in ('diou', 'ciou'):
        value += compute_distance_penalty(a, b)
    if loss_type == 'ciou':
        alpha = compute_alpha(a, b) if fixed_alpha is None else fixed_alpha
        value += alpha * compute_aspect_penalty(a, b)
    return value


def compute_gradient(loss_type, a, b, step=1e-6):
    """Differentiate the loss by central differences, with ``α`` held constant.

    Args:
        loss_type: ``'iou'``, ``'giou'``, ``'diou'`` or ``'ciou'``.
        a: The predicted box.
        b: The target box.
        step: The offset on each side of a coordinate.

    Returns:
        The four derivatives with respect to ``a``.
    """

    def compute_shifted_loss(edge, offset):
        shifted = [x + offset * (i == edge) for i, x in enumerate(a)]
        return compute_loss(loss_type, shifted, b, compute_alpha(a, b))

    return [
        (compute_shifted_loss(edge, step) - compute_shifted_loss(edge, -step)) / (2 * step)
        for edge in range(4)
    ]


def compute_margin_loss(embeddings, object_ids, alpha=0.2, beta=1.0):
    """Compute the margin loss of FeatureNMS.

    Args:
        embeddings: A list of at least two vectors.
        object_ids: The object ID of each vector.
        alpha: The margin on each side of ``beta``.
        beta: The distance that separates pairs of the same object from other pairs.

    Returns:
        The mean over all pairs.
    """
    terms = [
        max(0, math.dist(f, g) - (beta - alpha))
        if object_ids[i] == object_ids[j]
        else max(0, beta + alpha - math.dist(f, g))
        for i, f in enumerate(embeddings)
        for j, g in enumerate(embeddings)
        if i != j
    ]
    return sum(terms) / len(terms)


class AmbiguousThresholdError(Exception):
    """A value is within rounding error of a threshold, so float32 and float64 may disagree."""


def _exceeds_threshold(value, threshold):
    if value != 0 and abs(value - threshold) < 2e-6:
        raise AmbiguousThresholdError
    return value > threshold


def is_suppressed(nms_type, a, b, rule_input_a, rule_input_b, iou_threshold=0.5, **options):
    """Test whether kept box ``a`` suppresses ``b``, given their densities or embeddings."""
    iou = compute_iou(a, b)
    if nms_type == 'greedy':
        return _exceeds_threshold(iou, iou_threshold)
    if nms_type == 'diou':
        value = iou - compute_distance_penalty(a, b) ** options.get('beta', 1.0)
        return _exceeds_threshold(value, iou_threshold) or value == iou_threshold
    if nms_type == 'adaptive':
        return _exceeds_threshold(iou, max(iou_threshold, rule_input_a))
    return _exceeds_threshold(iou, options.get('iou_high', 0.9)) or (
        _exceeds_threshold(iou, options.get('iou_low', 0.1))
        and _exceeds_threshold(
            options.get('distance_threshold', 1.0), math.dist(rule_input_a, rule_input_b)
        )
    )


def run_nms(nms_type, boxes, scores, rule_input=None, labels=None, max_num=None, **options):
    """Run greedy NMS as in Algorithm 1 of the FeatureNMS paper.

    Args:
        nms_type: ``'greedy'``, ``'diou'``, ``'adaptive'`` or ``'feature'``.
        boxes: A tensor of shape ``(N, 4)``.
        scores: A tensor of shape ``(N,)``.
        rule_input: The densities, shape ``(N,)``, or the embeddings, shape ``(N, D)``.
        labels: A tensor of shape ``(N,)``, or ``None`` for a single class.
        max_num: The maximum number of boxes to keep.
        **options: The thresholds, named as in ``mmdet_diou.ops``.

    Returns:
        A list of the kept indices, by descending score.

    Raises:
        AmbiguousThresholdError: If a compared value is within 2e-6 of its threshold.
    """
    boxes = boxes.tolist()
    scores = scores.tolist()
    rule_input = [None] * len(boxes) if rule_input is None else rule_input.tolist()
    labels = [0] * len(boxes) if labels is None else labels.tolist()
    keep = []
    for j in sorted(range(len(boxes)), key=lambda index: -scores[index]):
        if not any(
            labels[i] == labels[j]
            and is_suppressed(nms_type, boxes[i], boxes[j], rule_input[i], rule_input[j], **options)
            for i in keep
        ):
            keep.append(j)
    return keep[:max_num]


def compute_decay(iou, distance, method, iou_threshold=0.3, sigma=0.5, **options):
    """Compute the factor of soft suppression for ``'gaussian'``, ``'linear'`` or ``'logistic'``."""
    if iou == 0:
        return 1.0
    if method == 'gaussian':
        return math.exp(-(iou**2) / sigma)
    if method == 'linear':
        return 1 - iou if iou >= iou_threshold else 1.0
    shift = options.get('embedding_weight', 0.1) * (distance - 1)
    logit = options.get('slope', 10) * (options.get('midpoint', 0.67) + shift - iou)
    return (1 + math.tanh(logit / 2)) / 2


def run_soft_nms(
    boxes, scores, embeddings=None, labels=None, max_num=None, min_score=1e-3, **options
):
    """Run Soft-NMS as in Figure 2 of its paper.

    Returns:
        A list of the kept indices, and a list of their decayed scores.
    """
    boxes = boxes.tolist()
    labels = [0] * len(boxes) if labels is None else labels.tolist()
    embeddings = None if embeddings is None else embeddings.tolist()
    remaining = dict(enumerate(scores.tolist()))
    kept = {}
    while len(kept) != max_num:
        remaining = {index: score for index, score in remaining.items() if score >= min_score}
        if not remaining:
            break
        i = max(remaining, key=remaining.get)
        kept[i] = remaining.pop(i)
        for j in remaining:
            if labels[i] == labels[j]:
                distance = math.dist(embeddings[i], embeddings[j]) if embeddings else 1.0
                remaining[j] *= compute_decay(compute_iou(boxes[i], boxes[j]), distance, **options)
    return list(kept), list(kept.values())


def vote_boxes(boxes, scores, keep, iou_threshold=0.6, labels=None):
    """Return the mean box of each kept box's neighbors, weighted by squared score, as lists."""
    boxes = boxes.tolist()
    labels = [0] * len(boxes) if labels is None else labels.tolist()
    voted_boxes = []
    for i in keep:
        voters = [
            (score**2, box)
            for box, score, label in zip(boxes, scores.tolist(), labels)
            if label == labels[i] and compute_iou(boxes[i], box) > iou_threshold
        ]
        total = sum(weight for weight, _ in voters)
        mean = [sum(weight * box[edge] for weight, box in voters) for edge in range(4)]
        voted_boxes.append([value / total for value in mean] if total else boxes[i])
    return voted_boxes
