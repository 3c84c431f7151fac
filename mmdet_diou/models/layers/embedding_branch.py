"""What every FeatureNMS head adds to its MMDetection head, whether dense or RoI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.registry import MODELS
from mmdet.utils import OptConfigType
from torch import Tensor, nn

from mmdet_diou.postprocess import uses_embeddings


class EmbeddingBranch(nn.Module):
    """Base mixin of the FeatureNMS heads: an embedding tower and its loss.

    Args:
        *args: The arguments of the MMDetection head.
        embedding: The options of the tower, ``EmbeddingTower`` or ``RoIEmbeddingTower``.
        loss_embedding: The config of the embedding loss. Its default type is ``MarginLoss``.
        loss_weighting: The config of a module that reweights all losses of the head, such as
            ``UncertaintyWeighting``, or ``None``.
        **kwargs: The options of the MMDetection head.
    """

    # The parameters of the tower that neither a checkpoint nor training has set
    _unloaded_names: frozenset[str] = frozenset()
    # After a checkpoint has been loaded, the name and the value of one of them
    _unloaded_parameter: tuple[str, Tensor] | None = None

    def __init__(
        self,
        *args: Any,
        embedding: OptConfigType = None,
        loss_embedding: OptConfigType = None,
        loss_weighting: OptConfigType = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.embedding = self._build_tower(**(embedding or {}))
        self._unloaded_names = frozenset(name for name, _ in self.embedding.named_parameters())
        self.loss_embedding = MODELS.build(
            {'type': 'mmdet_diou.MarginLoss', **(loss_embedding or {})}
        )
        self.loss_weighting = None if loss_weighting is None else MODELS.build(loss_weighting)

    def _build_tower(self, **options: Any) -> nn.Module:
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        unloaded_parameters = {
            name: parameter
            for name, parameter in self.embedding.named_parameters()
            if name in self._unloaded_names
            and getattr(state_dict.get(f'{prefix}embedding.{name}'), 'shape', ()) != parameter.shape
        }
        self._unloaded_names = frozenset(unloaded_parameters)
        self._unloaded_parameter = None
        if unloaded_parameters:
            name, parameter = unloaded_parameters.popitem()
            self._unloaded_parameter = name, parameter.detach().clone()

    def _check_embedding_weights(self, nms_cfg: OptConfigType) -> None:
        """Reject an NMS on embeddings if a checkpoint has left the tower randomly initialized.

        Args:
            nms_cfg: The value of the ``nms`` key with which the head is about to predict.

        Raises:
            ValueError: If that type reads ``embeddings``, and a parameter of the tower was missing
                from the checkpoint and has not changed since.
        """
        if self._unloaded_parameter is None:
            return
        if not uses_embeddings(nms_cfg):
            return
        name, initial_value = self._unloaded_parameter
        parameter = self.embedding.get_parameter(name)
        # A teacher model gets its weights by in-place updates, and never computes a loss.
        if parameter.equal(initial_value.to(parameter)):
            raise ValueError(
                f'the checkpoint has no weights for embedding.{name} of {type(self).__name__}, so '
                'FeatureNMS would compare random embeddings: train them '
                '(`mmdet-diou adapt CONFIG --nms feature --retrofit CHECKPOINT` writes the '
                'config), or choose another nms type'
            )
        self._unloaded_names, self._unloaded_parameter = frozenset(), None

    def _add_embedding_loss(
        self, losses: dict[str, Any], embeddings: Sequence[Tensor], object_ids: Sequence[Tensor]
    ) -> dict[str, Any]:
        """Extend the head's losses with ``loss_embedding``, and reweight them if configured.

        Args:
            losses: The losses of the MMDetection head, which are not modified.
            embeddings: For each image, the ``(P, dim)`` embeddings of its positive samples.
            object_ids: For each image, the ``(P,)`` ground-truth indices of those samples.

        Returns:
            All losses by name.
        """
        if self._unloaded_names and self.embedding.training:
            self._unloaded_names, self._unloaded_parameter = frozenset(), None
        losses = dict(losses, loss_embedding=self.loss_embedding(embeddings, object_ids))
        return losses if self.loss_weighting is None else self.loss_weighting(losses)
