"""The types of ``results.json``. Every metric is a fraction, and the keys are a public format."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, get_args

MetricName = Literal['AP', 'AP50', 'AP75', 'MR']
METRIC_NAMES: tuple[MetricName, ...] = get_args(MetricName)

Decision = Literal[
    'change', 'current_is_best', 'not_significant', 'too_costly', 'too_few_images', 'no_detections'
]
Setting = dict[str, Any]  # the value of an `nms` key in a config


class Metrics(TypedDict):
    """Average precision over IoU 0.5 to 0.95, at 0.5 and at 0.75, and the log-average miss rate."""

    AP: float
    AP50: float
    AP75: float
    MR: float


class MethodRecord(Metrics):
    """The metrics of one method at one setting.

    Attributes:
        method: The name of the method.
        uses_ground_truth: Whether the method reads the annotations.
        nms: The setting.
        ms_per_image: The median duration of the NMS, in milliseconds.
    """

    method: str
    uses_ground_truth: bool
    nms: Setting
    ms_per_image: float


class DifferenceRecord(TypedDict):
    """A metric difference (``value``), and the bounds of its 95 % confidence interval.

    The bounds are ``None`` if there are too few held-out images for an interval.
    """

    value: float
    low: float | None
    high: float | None


class HeldOutRecord(MethodRecord):
    """The metrics of one method on the held-out images.

    Attributes:
        tuned: Whether ``nms`` is the final tuned setting, as opposed to the default one.
        gap: The objective minus that of tuned greedy NMS.
        gain: The objective minus that of the config's NMS.
        fold_nms: The setting that each fold was evaluated with.
    """

    tuned: bool
    gap: DifferenceRecord
    gain: DifferenceRecord
    fold_nms: list[Setting]


class SelectionRecord(HeldOutRecord):
    """The held-out metrics when tuning selects the method as well as its setting.

    Attributes:
        gains: Each metric minus that of the config's NMS.
        decision: ``'change'`` if ``nms`` is recommended, and otherwise the reason why it is not.
    """

    gains: dict[MetricName, DifferenceRecord]
    decision: Decision


class Recommendation(TypedDict):
    """A change of the NMS that has a significant gain on held-out images.

    Attributes:
        method: The name of the method.
        nms: The new setting.
        gains: Each held-out metric of the selection minus that of the config's NMS.
        metrics: The metrics of ``nms`` on all images, which include those that it was tuned on.
        config: The absolute path of a complete config with that setting.
        command: The ``mim test`` command for that config.
    """

    method: str
    nms: Setting
    gains: dict[MetricName, DifferenceRecord]
    metrics: Metrics
    config: str
    command: str


class PairAUC(TypedDict):
    """How well each signal tells whether two overlapping boxes show different objects.

    Attributes:
        iou: The area under the ROC curve of the IoU, or ``None`` unless both counts are positive.
        embedding: The same for the embedding distance. It is also ``None`` without embeddings.
        different_pairs: The number of pairs that show two objects.
        same_pairs: The number of pairs that show one.
    """

    iou: float | None
    embedding: float | None
    different_pairs: int
    same_pairs: int


class EmbeddingRecord(TypedDict):
    """The quality of the detector's embedding on the held-out images.

    Attributes:
        pair_auc: Its pair AUC, and that of the IoU.
        gain: The objective of tuned ``soft_feature_nms`` with the embedding, minus that of the
            final setting without it. Neither votes. It is ``None`` if either was not compared.
    """

    pair_auc: PairAUC
    gain: DifferenceRecord | None


class ImageCounts(TypedDict):
    """The number of images that select the final settings, and that are evaluated.

    With cross-validation, both are the size of the test set.
    """

    tuning: int
    held_out: int


class ThresholdSweep(TypedDict):
    """By method name, the held-out ``objective`` at each of the NMS IoU ``thresholds``."""

    thresholds: list[float]
    objective: dict[str, list[float]]


class PrecisionRecallCurves(TypedDict):
    """By method name, the held-out ``precision`` at each ``recall``, with the tuned setting."""

    recall: list[float]
    precision: dict[str, list[float]]


class DensityHistogram(TypedDict):
    """The held-out objects, binned by their largest IoU with another object of their class.

    Attributes:
        edges: The edges of the bins.
        objects: The number of objects in each bin.
        found: By method name, the number of true positives in each bin, with the tuned setting.
    """

    edges: list[float]
    objects: list[int]
    found: dict[str, list[int]]


class EvaluatorCheck(TypedDict):
    """One row of ``defaults``, compared with the output of the config's own evaluator.

    Attributes:
        status: Whether the evaluator gave the same metrics, different ones, or none.
        evaluator: The class name of the config's metric, if it has one that ``compare`` can run.
        method: The name of the row, which is the one with the config's NMS.
        compare: The metrics of that row.
        mim_test: The same metrics from the evaluator. Empty if the status is ``'unchecked'``.
        reasons: The known causes of a difference, or why the row is unchecked.
    """

    status: Literal['verified', 'different', 'unchecked']
    evaluator: str | None
    method: str
    compare: dict[MetricName, float]
    mim_test: dict[MetricName, float]
    reasons: list[str]


class Results(TypedDict):
    """The content of ``results.json``.

    Attributes:
        config: The path of the config, if it was loaded from a file.
        checkpoint: The path or URL of the checkpoint.
        rules: A description of the evaluation protocol.
        objective: The metric that tuning optimized.
        images: The size of each split.
        folds: The number of cross-validation folds, or 1 with ``--tuning-images``.
        network_ms_per_image: The mean inference time, in milliseconds.
        choice: The name of the recommended method, or ``None`` if the data support no change.
        recommendation: That change, or ``None``.
        current: The config's NMS on the held-out images.
        selection: The best of all methods on the held-out images.
        embedding: What the embedding contributes, or ``None`` if the detector has none.
        defaults: Each method at its default setting, on all images.
        held_out: Each tunable method at its default and its tuned setting, on the held-out images.
        config_lines: By method name, the config source that selects the tuned setting.
        sweep: The data of the IoU threshold chart.
        curves: The data of the precision-recall chart.
        crowdedness: The data of the recall-by-density chart.
        evaluator_check: Whether ``mim test`` prints the metrics of the config's NMS.
    """

    config: str | None
    checkpoint: str
    rules: str
    objective: MetricName
    images: ImageCounts
    folds: int
    network_ms_per_image: float
    choice: str | None
    recommendation: Recommendation | None
    current: HeldOutRecord
    selection: SelectionRecord
    embedding: EmbeddingRecord | None
    defaults: list[MethodRecord]
    held_out: list[HeldOutRecord]
    config_lines: dict[str, str]
    sweep: ThresholdSweep
    curves: PrecisionRecallCurves
    crowdedness: DensityHistogram
    evaluator_check: EvaluatorCheck
