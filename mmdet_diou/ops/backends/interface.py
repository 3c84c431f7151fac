"""What a backend must implement, and the validated arguments that it takes.

A backend is a module. mypy checks each one against its protocol where ``dispatch.py`` returns it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from mmdet_diou.ops.formulas import geometry


class OverlapSpec(NamedTuple):
    """Which overlap to compute. The last two fields are the formulas' ``ciou_options``.

    Attributes:
        overlap_type: ``IOU``, ``GIOU``, ``DIOU`` or ``CIOU`` of ``geometry``.
        alpha_gate: CIoU's ``α`` is 0 up to this IoU. The default is below every IoU.
        paper_gradient: Whether CIoU's aspect-ratio gradient omits ``1 / (w² + h²)``.
    """

    overlap_type: int
    alpha_gate: float = -1.0
    paper_gradient: bool = False


class SuppressionRule(NamedTuple):
    """The condition under which a kept box suppresses a box later in the score order.

    Attributes:
        rule_type: One of the ``*_RULE`` constants of ``geometry``.
        iou_threshold: The IoU threshold. For FeatureNMS this is ``iou_low``.
        beta: The exponent of DIoU-NMS's distance penalty.
        iou_high: The IoU above which FeatureNMS always suppresses.
        distance_threshold: The embedding distance below which FeatureNMS suppresses.
    """

    rule_type: int
    iou_threshold: float
    beta: float = 1.0
    iou_high: float = 1.0
    distance_threshold: float = 0.0

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The ``thresholds`` argument of ``geometry.is_suppressed``, then the prefilter IoU.

        The rule suppresses no pair whose IoU is at or below the prefilter IoU. The backends run
        that cheap test first, and evaluate the full rule on the few pairs that pass it.
        """
        prefilter_iou = self.iou_threshold
        if self.rule_type == geometry.DIOU_RULE:
            # This rule also suppresses at equality, so the prefilter must be lower than its
            # threshold. At threshold 0 it can suppress a pair whose IoU is 0.
            prefilter_iou = 0.999 * prefilter_iou if prefilter_iou > 1e-30 else -1.0
        return self.iou_threshold, self.beta, self.iou_high, self.distance_threshold, prefilter_iou


class DecayRule(NamedTuple):
    """How a kept box lowers the score of a remaining one in soft suppression.

    Attributes:
        decay_type: One of the ``*_DECAY`` constants of ``decay``.
        min_score: The score below which a box is dropped, at least 0.
        iou_threshold: The IoU at or above which the linear decay applies.
        sigma: The width of the Gaussian decay.
        midpoint: The IoU at which the logistic decay is one half, at embedding distance 1.
        slope: The steepness of the logistic decay.
        embedding_weight: The shift of ``midpoint`` per unit of embedding distance.
    """

    decay_type: int
    min_score: float
    iou_threshold: float = 0.0
    sigma: float = 1.0
    midpoint: float = 0.0
    slope: float = 1.0
    embedding_weight: float = 0.0

    @property
    def parameters(self) -> tuple[float, ...]:
        """The ``parameters`` argument of ``decay.compute_decay``."""
        return self[2:]


class NMSInput(NamedTuple):
    """The tensors of an NMS call: contiguous, detached and on one device.

    Attributes:
        boxes: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, float32 or float64.
        scores: Shape ``(N,)``, float32 or float64.
        labels: Shape ``(N,)``, int64, or ``None`` for a single class.
        features: Shape ``(N, D)``, with the dtype of ``boxes``: the embeddings, or the density as
            one column. ``None`` if the rule needs neither.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor | None
    features: Tensor | None

    def to_cpu(self) -> NMSInput:
        """Copy the tensors to the CPU."""
        labels, features = (None if tensor is None else tensor.cpu() for tensor in self[2:])
        return NMSInput(self.boxes.cpu(), self.scores.cpu(), labels, features)


class Backend(Protocol):
    """The operations of every backend. Each implementation documents their arguments."""

    def compute_pairwise_overlaps(self, overlap_spec: OverlapSpec, a: Tensor, b: Tensor) -> Tensor:
        """Compute the ``(N, M)`` overlaps of ``(N, 4)`` and ``(M, 4)`` boxes."""

    def run_nms(self, rule: SuppressionRule, nms_input: NMSInput, max_num: int) -> Tensor | None:
        """Return the indices of the kept boxes, or ``None`` if the input is not finite."""

    def run_soft_nms(
        self, rule: DecayRule, nms_input: NMSInput, max_num: int
    ) -> tuple[Tensor, Tensor] | None:
        """Return the kept indices and their scores, or ``None`` if the input is not finite."""

    def vote_boxes(self, nms_input: NMSInput, keep: Tensor, iou_threshold: float) -> Tensor | None:
        """Return the ``(K, 4)`` refined boxes, or ``None`` if a value or an index is invalid."""


class EagerBackend(Backend, Protocol):
    """The backend of plain PyTorch operations, whose loss autograd differentiates."""

    @property
    def IS_COMPILED(self) -> Literal[False]:
        """Distinguishes this protocol from ``CompiledBackend``, at run time and for mypy."""

    def compute_loss(
        self, overlap_spec: OverlapSpec, pred: Tensor, target: Tensor, weight: Tensor | None
    ) -> Tensor:
        """Compute the weighted loss of each pair of ``(N, 4)`` boxes."""


class CompiledBackend(Backend, Protocol):
    """A backend of Numba or Triton kernels, which compute the gradient of the loss themselves."""

    @property
    def IS_COMPILED(self) -> Literal[True]:
        """Distinguishes this protocol from ``EagerBackend``, at run time and for mypy."""

    def compute_loss_and_gradient(
        self,
        overlap_spec: OverlapSpec,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        """Compute the weighted loss of each pair, and its gradient with respect to ``pred``."""


class CPUBackend(CompiledBackend, Protocol):
    """The Numba backend, which also selects the candidates of dense heads."""

    def find_topk_above_threshold(
        self, values: np.ndarray, threshold: float, max_num: int
    ) -> np.ndarray:
        """Return the indices of the ``max_num`` largest values above ``threshold``."""

    def find_best_classes(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the maximum over the classes at each position of the maps, and its class."""

    def gather_priors(
        self, maps: Sequence[Tensor], dim: int, image_inds: Tensor, prior_inds: Tensor
    ) -> Tensor:
        """Read the ``(N, dim)`` values of some priors from a dense head's output maps."""
