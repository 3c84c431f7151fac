"""FeatureNMS for the dense heads that assign only the priors inside the image."""

from __future__ import annotations

from inspect import signature
from typing import Any

from mmdet.models import dense_heads
from mmdet.models.task_modules import anchor_inside_flags
from mmdet.utils import ConfigType

from mmdet_diou.registry import MODELS, register_class

from .dense_embedding_branch import DenseEmbeddingBranch


class AnchorEmbeddingBranch(DenseEmbeddingBranch):
    """Mixin that adds embeddings to a head that computes its targets as ``AnchorHead`` does.

    It precedes the head among the base classes. The head's ``_get_targets_single`` must take
    ``flat_anchors``, ``valid_flags`` and ``img_meta``, and return a sampling result last.

    Args:
        *args: The arguments of the head.
        **kwargs: The options of the head and of ``EmbeddingBranch``.

    Attributes:
        num_stock_outputs: The number of outputs of the head's own ``forward``; 2 by default.
    """

    train_cfg: ConfigType

    def _get_targets_single(self, *args: Any, **kwargs: Any) -> tuple:
        get_targets = super()._get_targets_single  # type: ignore[misc]
        targets = get_targets(*args, **kwargs)
        arguments = signature(get_targets).bind(*args, **kwargs).arguments
        # `pos_inds` index only the anchors inside the image, which in a padded one are not all.
        inside_flags = anchor_inside_flags(
            arguments['flat_anchors'],
            arguments['valid_flags'],
            arguments['img_meta']['img_shape'][:2],
            self.train_cfg['allowed_border'],
        )
        sampling_result = targets[-1]
        prior_inds = inside_flags.nonzero()[sampling_result.pos_inds, 0]
        self._record_positive_samples(prior_inds, sampling_result.pos_assigned_gt_inds)
        return targets


@register_class(MODELS)
class FeatureNMSRetinaHead(AnchorEmbeddingBranch, dense_heads.RetinaHead):
    """``RetinaHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    Args:
        *args: The arguments of ``RetinaHead``, whose checkpoints it loads.
        **kwargs: The options of ``RetinaHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """


@register_class(MODELS)
class FeatureNMSRetinaSepBNHead(AnchorEmbeddingBranch, dense_heads.RetinaSepBNHead):
    """``RetinaSepBNHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    This is the FeatureNMS paper's head: each level has its own norm layers in all three towers.

    Args:
        *args: The arguments of ``RetinaSepBNHead``, whose checkpoints it loads.
        **kwargs: The options of ``RetinaSepBNHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """


@register_class(MODELS)
class FeatureNMSATSSHead(AnchorEmbeddingBranch, dense_heads.ATSSHead):
    """``ATSSHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    Args:
        *args: The arguments of ``ATSSHead``, whose checkpoints it loads.
        **kwargs: The options of ``ATSSHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """

    num_stock_outputs = 3


@register_class(MODELS)
class FeatureNMSRTMDetHead(AnchorEmbeddingBranch, dense_heads.RTMDetHead):
    """``RTMDetHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    Args:
        *args: The arguments of ``RTMDetHead``, whose checkpoints it loads.
        **kwargs: The options of ``RTMDetHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """


@register_class(MODELS)
class FeatureNMSRTMDetSepBNHead(AnchorEmbeddingBranch, dense_heads.RTMDetSepBNHead):
    """``RTMDetSepBNHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    MMDetection's RTMDet configs use this head.

    Args:
        *args: The arguments of ``RTMDetSepBNHead``, whose checkpoints it loads.
        **kwargs: The options of ``RTMDetSepBNHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """


@register_class(MODELS)
class FeatureNMSGFLHead(AnchorEmbeddingBranch, dense_heads.GFLHead):
    """``GFLHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    Args:
        *args: The arguments of ``GFLHead``, whose checkpoints it loads.
        **kwargs: The options of ``GFLHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """
