"""The margin loss as a ``loss_embedding`` module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mmdet_diou.ops.margin import check_margin_options, compute_batch_margin_loss
from mmdet_diou.registry import MODELS, register_class
from mmdet_diou.utils.options import check_unknown_options, get_option_names
from mmdet_diou.utils.validation import validate_number


@register_class(MODELS)
class MarginLoss(nn.Module):
    """The FeatureNMS paper's loss on embeddings: the mean over pairs in an image, then over images.

    Samples of one object are pulled to within ``beta - alpha`` of each other, and samples of
    different objects are pushed ``beta + alpha`` apart. An image with fewer than two samples
    contributes 0.

    Args:
        alpha: The margin on each side of ``beta``.
        beta: The distance that separates objects.
        max_pairs: If an image has more unordered pairs, this many are drawn uniformly with
            replacement. ``None`` uses all pairs.
        loss_weight: The factor by which the loss is multiplied.
        **unknown: Any other option, which is an error.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option is out of range.
    """

    def __init__(
        self,
        alpha: float = 0.2,
        beta: float = 1.0,
        max_pairs: int | None = 5000,
        loss_weight: float = 1.0,
        **unknown: Any,
    ) -> None:
        super().__init__()
        check_unknown_options('MarginLoss', unknown, get_option_names(MarginLoss))
        check_margin_options(alpha, beta, max_pairs)
        self.alpha = alpha
        self.beta = beta
        self.max_pairs = max_pairs
        self.loss_weight = validate_number('loss_weight', loss_weight)

    def forward(
        self, embeddings: Tensor | Sequence[Tensor], object_ids: Tensor | Sequence[Tensor]
    ) -> Tensor:
        """Compute the loss of one image or of a batch.

        Args:
            embeddings: Embeddings of unit length and shape ``(N, D)``, or a list with those of each
                image.
            object_ids: The object of each sample, shape ``(N,)``, or a list with those of each
                image.

        Returns:
            A scalar.

        Raises:
            ValueError: If the lists are empty or differ in length, or the shapes do not match.
        """
        batch_embeddings = [embeddings] if isinstance(embeddings, Tensor) else embeddings
        batch_ids = [object_ids] if isinstance(object_ids, Tensor) else object_ids
        if len(batch_embeddings) != len(batch_ids) or not batch_embeddings:
            raise ValueError(
                'embeddings and object_ids must cover the same images, at least one, '
                f'not {len(batch_embeddings)} and {len(batch_ids)}'
            )
        loss = compute_batch_margin_loss(
            batch_embeddings, batch_ids, self.alpha, self.beta, self.max_pairs
        )
        return loss * self.loss_weight
