"""The content of ``ablation.json``. Metrics are fractions, as the evaluator returns them."""

from __future__ import annotations

from typing import Any, Literal, TypedDict


class Difference(TypedDict):
    """A row's metric minus that of another row.

    Attributes:
        value: The difference of the means.
        relative_improvement: ``value`` over the other row's mean, negated for a miss rate. ``None``
            if that mean is 0.
        p_value: The result of the t-test, or ``None`` with fewer than two seeds.
        adjusted_p_value: ``p_value`` after Holm's correction.
        exceeds_noise: Whether ``adjusted_p_value`` is below the significance level.
    """

    value: float
    relative_improvement: float | None
    p_value: float | None
    adjusted_p_value: float | None
    exceeds_noise: bool | None


class MetricSummary(TypedDict):
    """One metric of a row.

    Attributes:
        values: The value for each of the row's seeds.
        mean: Their mean.
        std: Their sample standard deviation, or ``None`` for one seed.
        vs_reference: The difference from the first row.
        vs_greedy: The difference from greedy NMS on the same checkpoints.
    """

    values: list[float]
    mean: float
    std: float | None
    vs_reference: Difference | None
    vs_greedy: Difference | None


class Row(TypedDict):
    """One variant, tested with one NMS. ``metrics`` is empty if no seed has finished."""

    variant: str
    description: str
    nms: str
    seeds: list[int]
    metrics: dict[str, MetricSummary]


class Failure(TypedDict):
    """The stage at which a cell's last attempt failed, the cause, and the path of the log."""

    stage: str
    message: str
    log: str


class CellRecord(TypedDict):
    """One cell, with all metrics of the evaluator by NMS, and those of each validation."""

    variant: str
    seed: int
    status: Literal['finished', 'failed', 'pending']
    directory: str
    failure: Failure | None
    metrics: dict[str, dict[str, float]]
    validation: list[dict[str, Any]]


class Results(TypedDict):
    """The whole file. ``metric_keys`` has the evaluator's key for each metric of the rows."""

    config: str
    cfg_options: dict[str, Any]
    significance_level: float
    metric_keys: dict[str, str]
    rows: list[Row]
    cells: list[CellRecord]
