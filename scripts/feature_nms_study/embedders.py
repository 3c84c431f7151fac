"""The ways of learning an embedding that the study compares."""

from __future__ import annotations

import math

import torch
from mmcv.ops import roi_align
from mmdet.models import AnchorHead
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor, nn
from torch.nn import functional

from mmdet_diou import ops
from mmdet_diou.models import EmbeddingTower, RoIEmbeddingTower
from mmdet_diou.postprocess import flatten_batch, gather_priors

from .views import View

_MAX_SAMPLES_PER_VIEW = 128
_MIN_SAMPLE_SCORE = 0.15


class Embedder(nn.Module):
    """Base class. Its loss is a balanced logistic loss on the distances of overlapping candidates.

    Args:
        head: The detector's head, which gives the number of channels, levels and anchors.
    """

    def __init__(self, head: AnchorHead) -> None:
        super().__init__()

    def embed(self, view: View, candidate_inds: Tensor) -> Tensor:
        """Compute the embeddings of some candidates of ``view``, with unit length."""
        raise NotImplementedError

    def compute_loss(self, view: View) -> Tensor:
        """Compute the training loss of one view."""
        inds = _sample_candidates(view)
        embeddings = self.embed(view, inds)
        iou = bbox_overlaps(view.boxes[inds], view.boxes[inds]).triu(1)
        first, second = ((iou > 0.4) & (iou <= 0.9)).nonzero(as_tuple=True)
        logits = 4 * (functional.pairwise_distance(embeddings[first], embeddings[second]) - 1)
        is_different = view.object_ids[inds][first] != view.object_ids[inds][second]
        # Pairs of two people are rare, so each class gets half of the weight. The floor on the
        # count keeps a few such pairs from dominating a step.
        class_losses = (
            functional.softplus(-logits[is_different]),
            functional.softplus(logits[~is_different]),
        )
        return torch.stack([loss.sum() / max(len(loss), 20) for loss in class_losses]).mean()


class CandidatePairEmbedder(Embedder):
    """The package's tower, trained on overlapping candidates."""

    def __init__(self, head: AnchorHead) -> None:
        super().__init__(head)
        self.tower = _build_tower(head, dim=32)

    def embed(self, view: View, candidate_inds: Tensor) -> Tensor:
        """Compute the embeddings of some candidates of ``view``, with unit length."""
        return self.tower.from_features(_get_features(view), [view.prior_inds[candidate_inds]])[0]


class PaperEmbedder(CandidatePairEmbedder):
    """The package's tower, trained with the paper's margin loss on the positive anchors."""

    def compute_loss(self, view: View) -> Tensor:
        """Compute the training loss of one view."""
        [embeddings] = self.tower.from_features(_get_features(view), [view.positive_prior_inds])
        return ops.margin_loss(embeddings, view.positive_object_ids)


class RoIEmbedder(Embedder):
    """The package's RoI tower, on the finest level's features within each candidate."""

    def __init__(self, head: AnchorHead) -> None:
        super().__init__(head)
        self.stride = head.prior_generator.strides[0][0]
        self.tower = RoIEmbeddingTower(head.in_channels, (7, 7))

    def embed(self, view: View, candidate_inds: Tensor) -> Tensor:
        """Compute the embeddings of some candidates of ``view``, with unit length."""
        rois = functional.pad(view.boxes[candidate_inds], (1, 0))  # column 0 is the image index
        features = view.features[0].float().contiguous()
        return self.tower(roi_align(features, rois, (7, 7), 1 / self.stride, 1))


class HeadOffsetEmbedder(Embedder):
    """Regresses the center of the person's head, and encodes that point as the embedding."""

    def __init__(self, head: AnchorHead) -> None:
        super().__init__(head)
        self.tower = _build_tower(head, dim=2)
        nn.init.zeros_(self.tower.output.weight)

    def embed(self, view: View, candidate_inds: Tensor) -> Tensor:
        """Encode each point with sinusoids whose periods are near the size of its box.

        The distance between two embeddings then depends on the distance between the points relative
        to that size.
        """
        points, sizes = self._predict_head_centers(view, candidate_inds)
        periods = torch.logspace(3, 11, 17, base=2)
        weights = torch.exp(-(periods / sizes).log().square())
        angles = 2 * math.pi * points[:, :, None] / periods
        codes = torch.cat([angles.cos(), angles.sin()], dim=1) * weights[:, None]
        return functional.normalize(codes.flatten(1))

    def compute_loss(self, view: View) -> Tensor:
        """Compute the L1 error of the head centers, relative to the size of each box."""
        inds = _sample_candidates(view)
        inds = inds[view.head_centers[view.object_ids[inds], 0].isfinite()]
        points, sizes = self._predict_head_centers(view, inds)
        errors = (points - view.head_centers[view.object_ids[inds]]).abs() / sizes
        return errors.sum() / max(len(errors), 1)

    def _predict_head_centers(self, view: View, candidate_inds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points, shape ``(N, 2)``, and the root of each box's area, ``(N, 1)``."""
        maps = self.tower(_get_features(view))
        offsets = gather_priors(maps, 2, *flatten_batch([view.prior_inds[candidate_inds]]))
        x1, y1, x2, y2 = view.boxes[candidate_inds].unbind(1)
        sizes = ((x2 - x1) * (y2 - y1)).clamp(min=1).sqrt()[:, None]
        top_centers = torch.stack([(x1 + x2) / 2, y1], dim=1)
        return top_centers + 0.1 * offsets * sizes, sizes


def _build_tower(head: AnchorHead, dim: int) -> EmbeddingTower:
    # Group norm, because a step passes one image at a time.
    return EmbeddingTower(
        head.in_channels,
        head.prior_generator.num_levels,
        head.prior_generator.num_base_priors[0],
        dim=dim,
        stacked_convs=head.stacked_convs,
        feat_channels=head.feat_channels,
        norm_cfg=dict(type='GN', num_groups=8),
    )


def _get_features(view: View) -> list[Tensor]:
    return [level.float() for level in view.features]


def _sample_candidates(view: View) -> Tensor:
    """Draw the indices of some candidates that match a person."""
    (inds,) = ((view.object_ids >= 0) & (view.scores > _MIN_SAMPLE_SCORE)).nonzero(as_tuple=True)
    return inds[torch.randperm(len(inds))[:_MAX_SAMPLES_PER_VIEW]]
