"""AP50, AP75 and the log-average miss rate: the columns of the FeatureNMS paper's Table I."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from mmdet_diou.utils.validation import check_choice, validate_integer

from .coco_files import read_annotations, read_results
from .curves import INTERPOLATIONS, Ranking
from .matching import Matcher, Matches, PackedMatches

THRESHOLDS = (0.5, 0.75)
_NO_OBJECTS_MESSAGE = 'the ground truth has no objects, so AP and miss rate are undefined'


def evaluate(
    annotation_file: str | Path,
    results_file: str | Path,
    *,
    interpolation: str = 'area',
    max_detections: int | None = None,
    clip_to_image: bool = False,
) -> dict[str, float]:
    """Compute AP50, AP75 and the log-average miss rate from two COCO JSON files.

    Every annotated image counts, including one without objects or detections. A box with
    ``iscrowd`` or ``ignore`` set is an ignore region.

    Args:
        annotation_file: The path of the ground truth.
        results_file: The path of the detections.
        interpolation: ``'area'`` for the area under the precision envelope, or ``'coco'`` for its
            mean at pycocotools' 101 recalls.
        max_detections: Only this many detections count in each image and class, or all for
            ``None``. pycocotools uses 100.
        clip_to_image: Clip the ground truth and the detections to the image, as CrowdHuman's
            benchmark does. pycocotools does not.

    Returns:
        ``AP50``, ``AP75`` and ``MR`` as fractions, each the mean over the classes with objects.

    Raises:
        ValueError: If a file is not in COCO format, an image or category id is undeclared,
            the ground truth has no objects, or an option is out of range.
    """
    check_metric_options(interpolation, max_detections, clip_to_image)
    annotations = read_annotations(annotation_file, clip_to_image=clip_to_image)
    detections = read_results(results_file, annotations)
    ground_truth = list(annotations.ground_truth.values())
    if not ground_truth:
        raise ValueError(_NO_OBJECTS_MESSAGE)
    matches = Matcher(ground_truth, THRESHOLDS).match_detections(*detections)
    return summarize_matches(matches, interpolation, max_detections)


def check_metric_options(
    interpolation: str, max_detections: int | None, clip_to_image: bool
) -> None:
    """Raise a ``TypeError`` or ``ValueError`` for an invalid option of ``evaluate``."""
    check_choice('clip_to_image', clip_to_image, (False, True))
    check_choice('interpolation', interpolation, INTERPOLATIONS)
    if max_detections is not None:
        validate_integer('max_detections', max_detections, low=1)


def summarize_matches(
    images: PackedMatches | Sequence[Matches], interpolation: str, max_detections: int | None
) -> dict[str, float]:
    """Compute the metrics of ``evaluate`` from matched detections.

    Args:
        images: The matches of each image at ``THRESHOLDS``, in the order that ranks equal scores.
        interpolation: ``'area'`` or ``'coco'``.
        max_detections: The number of detections that count in each image and class, or ``None``.

    Returns:
        ``AP50``, ``AP75`` and ``MR`` as fractions.

    Raises:
        ValueError: If no image has an object.
    """
    if images and not isinstance(images, PackedMatches):
        images = PackedMatches.from_images(images)
    if not isinstance(images, PackedMatches) or not images.gt_counts.any():
        raise ValueError(_NO_OBJECTS_MESSAGE)
    ranking = Ranking(images)
    # The metric type, and the index into THRESHOLDS
    metric_specs = dict(AP50=(interpolation, 0), AP75=(interpolation, 1), MR=('MR', 0))
    return {
        name: ranking.compute_metric(*spec, max_detections=max_detections or math.inf).item()
        for name, spec in metric_specs.items()
    }
