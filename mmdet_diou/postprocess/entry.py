"""The base class of the NMS registry's entries."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.utils.options import check_unknown_options, get_option_names
from mmdet_diou.utils.validation import check_choice, validate_number

from .common_options import make_missing_field_error, normalize_max_num, wrap_call, wrap_constructor
from .voting import apply_box_voting, validate_vote_iou_threshold


class NMSTraits(NamedTuple):
    """What callers may assume about an NMS type. The defaults are safe for any type.

    An entry declares them as its ``traits`` attribute. They are not inherited, because a subclass
    may change the behavior that they describe.

    Attributes:
        supports_early_stop: With ``max_num=k``, the result is the first ``k`` boxes of the full
            result, so a caller that keeps no more may pass its limit.
        supports_view_merging: The type may be named for merging augmented views or tiles after
            FeatureNMS, where boxes are matched with a plain IoU threshold.
        may_read_embeddings: The result may depend on the ``embeddings`` field.
    """

    supports_early_stop: bool = False
    supports_view_merging: bool = False
    may_read_embeddings: bool = True


def _sort_by_score(boxes: Tensor, scores: Tensor, *fields: Any, **options: Any) -> Tensor:
    """Suppress nothing. It is the ``function`` of an entry whose ``__call__`` has the rule."""
    return scores.argsort(descending=True, stable=True)


class NMSEntry:
    """Base class of the NMS types that take the common options. A subclass has one of two forms.

    It sets ``function`` to a static method, which is called as ``function(boxes, scores,
    labels=..., max_num=..., **options)`` and returns the indices to keep by descending score, or a
    tuple of those and their new scores. If it also sets ``required_field`` or ``optional_field``,
    that field of the candidates is passed after ``scores``; a missing optional one as ``None``. An
    override of ``__call__`` must then call ``super().__call__``, which applies the options.

    Or it sets no ``function``, and overrides ``__call__``. The options are then applied around the
    override, whether or not it or the constructor calls ``super()``, and ``super().__call__`` only
    sorts by descending score. An ``iou_threshold`` that the constructor does not take is accepted
    and stored in ``options``.

    Args:
        class_agnostic: Suppress boxes across labels.
        max_num: The maximum number of boxes to keep. As in mmcv, 0 or less sets no limit.
        score_threshold: If positive, boxes that do not score higher are dropped first.
        split_thr: Accepted for compatibility with mmcv; it has no effect.
        vote_iou_threshold: If set, the kept boxes are refined by ``ops.vote_boxes`` with this
            threshold.
        **options: Keyword arguments of ``function``.

    Raises:
        TypeError: If an option is unknown or has the wrong type, or the subclass has neither form.
        ValueError: If an option is out of range.
    """

    function: ClassVar[Callable[..., Tensor | tuple[Tensor, Tensor]]] = staticmethod(_sort_by_score)
    required_field: ClassVar[str | None] = None
    optional_field: ClassVar[str | None] = None
    missing_field_hint: ClassVar[str] = 'have the head add that field'

    # For a subclass whose constructor does not call this one
    class_agnostic = False
    max_num: int | None = None
    score_threshold = 0.0
    vote_iou_threshold: float | None = None
    options: Mapping[str, Any] = MappingProxyType({})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.function is _sort_by_score:
            for name, wrap_method in ('__init__', wrap_constructor), ('__call__', wrap_call):
                method = getattr(cls, name)
                if method is not getattr(NMSEntry, name):
                    setattr(cls, name, wrap_method(method))

    def __init__(
        self,
        *,
        class_agnostic: bool = False,
        max_num: int | None = None,
        score_threshold: float = 0.0,
        split_thr: int | None = None,
        vote_iou_threshold: float | None = None,
        **options: Any,
    ) -> None:
        function = self.function
        if function is _sort_by_score and type(self).__call__ is NMSEntry.__call__:
            raise TypeError(f'{type(self).__name__} must set function or override __call__')
        owner = type(self) if function is _sort_by_score else function
        check_unknown_options(owner.__name__, options, self.get_option_names())
        check_choice('class_agnostic', class_agnostic, (False, True))
        self.class_agnostic = class_agnostic
        self.max_num = normalize_max_num(max_num)
        self.score_threshold = validate_number('score_threshold', score_threshold, 0, 1)
        self.vote_iou_threshold = validate_vote_iou_threshold(vote_iou_threshold)
        self.options = options

    @classmethod
    @cache
    def get_option_names(cls) -> tuple[str, ...]:
        """List the keys that an ``nms`` dict of this type may have.

        Returns:
            The options of ``function`` and of the constructor.
        """
        names = *get_option_names(cls, 'function'), *get_option_names(cls)
        if cls.function is _sort_by_score:  # an override inherits this key from the base config
            names = *names, 'iou_threshold'
        return tuple(name for name in dict.fromkeys(names) if name != 'labels')

    def __call__(self, candidates: InstanceData) -> InstanceData:
        """Run the NMS on one image.

        Args:
            candidates: ``bboxes`` of shape ``(N, 4)``, ``scores`` of shape ``(N,)``, optionally
                ``labels`` of shape ``(N,)``, and any other per-box fields.

        Returns:
            The kept boxes by descending score, with all their fields.

        Raises:
            ValueError: If ``candidates`` lacks ``required_field``, or a value is not finite.
        """
        if self.required_field is not None and self.required_field not in candidates:
            raise make_missing_field_error(self, self.function.__name__)
        if self.score_threshold > 0:
            # The negation keeps a NaN score, which `function` then rejects.
            candidates = candidates[~(candidates.scores <= self.score_threshold)]
        field = self.required_field or self.optional_field
        labels = None if self.class_agnostic else candidates.get('labels')
        keep, new_scores = self.call_function(
            get_box_tensor(candidates.bboxes),
            candidates.scores,
            labels,
            None if field is None else candidates.get(field),
        )
        kept = candidates[keep]
        if new_scores is not None:
            kept.scores = new_scores
        # Without a `function`, `wrap_call` votes, after the subclass has selected the boxes.
        if self.vote_iou_threshold is not None and self.function is not _sort_by_score:
            apply_box_voting(kept, candidates, keep, labels, self.vote_iou_threshold)
        return kept

    def call_function(
        self, boxes: Tensor, scores: Tensor, labels: Tensor | None, field: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the indices that ``function`` keeps, and their new scores if it has any."""
        fields = [field] if self.required_field or self.optional_field else []
        result = self.function(
            boxes, scores, *fields, labels=labels, max_num=self.max_num, **self.options
        )
        return result if isinstance(result, tuple) else (result, None)
