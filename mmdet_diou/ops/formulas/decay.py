"""The score decay of soft suppression, written once for every backend.

The restrictions listed in ``geometry.py`` apply here too.
"""

from torch import divide, exp, where, zeros_like

from .geometry import ONE, ZERO, Value

# Values of decay_type
GAUSSIAN_DECAY = 0
LINEAR_DECAY = 1
LOGISTIC_DECAY = 2


def compute_decay(decay_type: int, iou: Value, distance: Value, parameters: Value) -> Value:
    """Compute the factor by which a kept box multiplies the score of a remaining one.

    Args:
        decay_type: ``GAUSSIAN_DECAY``, ``LINEAR_DECAY`` or ``LOGISTIC_DECAY``.
        iou: The IoU of the two boxes.
        distance: The distance between their embeddings. Only ``LOGISTIC_DECAY`` reads it.
        parameters: ``(iou_threshold, sigma, midpoint, slope, embedding_weight)``, as in
            ``DecayRule``.

    Returns:
        A factor in ``[0, 1]``, which is 1 if the boxes do not overlap.
    """
    iou_threshold, sigma, midpoint, slope, embedding_weight = parameters
    if decay_type == GAUSSIAN_DECAY:
        decay = exp(-divide(iou * iou, sigma))
    elif decay_type == LINEAR_DECAY:
        decay = where(iou >= iou_threshold, ONE - iou, ONE)
    else:
        shifted_midpoint = midpoint + embedding_weight * (distance - ONE)
        decay = divide(zeros_like(iou) + ONE, ONE + exp(slope * (iou - shifted_midpoint)))
    return where(iou > ZERO, decay, ONE)
