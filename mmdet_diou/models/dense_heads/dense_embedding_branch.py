"""The embedding branch of a dense head, which computes embeddings only for the priors in use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from mmdet.models.task_modules import AnchorGenerator, MlvlPointGenerator
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from mmdet.utils import ConfigType, InstanceList, OptConfigType
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.models.layers import EmbeddingBranch, EmbeddingTower
from mmdet_diou.postprocess import (
    CandidateBatch,
    HeadOutputs,
    decode_candidates,
    post_process_batch,
)

# One map per level, or a function from each image's prior indices to their embeddings
EmbeddingSource = Sequence[Tensor] | Callable[[Sequence[Tensor]], list[Tensor]]


class DenseEmbeddingBranch(EmbeddingBranch):
    """Mixin that adds embeddings to a dense head. It precedes that head among the base classes.

    The embeddings follow the head's own outputs, both in the result of ``forward`` and in the
    arguments of ``loss_by_feat`` and ``predict_by_feat``. A subclass calls
    ``_record_positive_samples`` once per image while the head computes its targets.

    Args:
        *args: The arguments of the head.
        **kwargs: The options of the head and of ``EmbeddingBranch``. ``embedding`` has the options
            of ``EmbeddingTower``, where ``stacked_convs`` and ``feat_channels`` default to the
            head's.

    Attributes:
        num_stock_outputs: The number of outputs of the head's own ``forward``.
    """

    num_stock_outputs: ClassVar[int] = 2
    _positive_samples: list[tuple[Tensor, Tensor]] | None = None

    # Defined by the MMDetection head
    feat_channels: int
    in_channels: int
    prior_generator: AnchorGenerator | MlvlPointGenerator
    stacked_convs: int
    test_cfg: ConfigType
    _bbox_post_process: Callable[..., InstanceData]

    embedding: EmbeddingTower

    def _build_tower(self, **options: Any) -> EmbeddingTower:
        # As in the paper, all towers have the same depth and width.
        defaults = dict(stacked_convs=self.stacked_convs, feat_channels=self.feat_channels)
        return EmbeddingTower(
            self.in_channels,
            self.prior_generator.num_levels,
            self.prior_generator.num_base_priors[0],
            **{**defaults, **options},
        )

    def forward(self, x: Sequence[Tensor], deferred: bool = False) -> tuple:
        """Compute the head's outputs and the embeddings.

        Args:
            x: One feature map of shape ``(B, C, H, W)`` per level.
            deferred: Return a function that computes the embeddings of given priors, instead of
                whole maps.

        Returns:
            The head's outputs, followed by that function or by one map of shape
            ``(B, A * dim, H, W)`` per level.
        """
        embeddings = partial(self.embedding.from_features, x) if deferred else self.embedding(x)
        return *super().forward(x), embeddings

    def loss(self, x: Sequence[Tensor], batch_data_samples: SampleList) -> dict[str, Any]:
        """Compute the losses from features.

        Args:
            x: One feature map of shape ``(B, C, H, W)`` per level.
            batch_data_samples: The ground truth and meta information of each image.

        Returns:
            The head's losses and ``loss_embedding``.
        """
        gt_instances, ignored_instances, img_metas = unpack_gt_instances(batch_data_samples)
        outputs = self(x, deferred=True)
        return self.loss_by_feat(*outputs, gt_instances, img_metas, ignored_instances)

    def predict(
        self, x: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
    ) -> InstanceList:
        """Compute the detections from features.

        Args:
            x: One feature map of shape ``(B, C, H, W)`` per level.
            batch_data_samples: The meta information of each image.
            rescale: Return boxes in the coordinates of the original image.

        Returns:
            The detections of each image, with ``embeddings`` of shape ``(K, dim)``.
        """
        img_metas = [sample.metainfo for sample in batch_data_samples]
        # Finding the positions that need an embedding would synchronize a GPU for each level.
        return self.predict_by_feat(*self(x, deferred=x[0].is_cpu), img_metas, rescale=rescale)

    def loss_by_feat(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Compute the losses from the outputs of ``forward``.

        Args:
            *args: The outputs of ``forward``, then the head's other arguments.
            **kwargs: The head's keyword arguments.

        Returns:
            The head's losses and ``loss_embedding``.
        """
        outputs, embedding_source, other_args = self._split_head_outputs(args)
        with self._collect_positive_samples() as positive_samples:
            losses = super().loss_by_feat(*outputs, *other_args, **kwargs)  # type: ignore[misc]
        prior_inds, object_ids = zip(*positive_samples)
        embeddings = self._gather_embeddings(embedding_source, prior_inds)
        return self._add_embedding_loss(losses, embeddings, object_ids)

    def predict_by_feat(self, *args: Any, **kwargs: Any) -> InstanceList:
        """Compute the detections from the outputs of ``forward``.

        Args:
            *args: The outputs of ``forward``, then ``batch_img_metas``, ``cfg``, ``rescale`` and
                ``with_nms`` as in MMDetection.
            **kwargs: Any of those four by name.

        Returns:
            The detections of each image, with ``embeddings`` of shape ``(K, dim)``.
        """
        outputs, embedding_source, other_args = self._split_head_outputs(args)
        return self._predict_with_embeddings(outputs, embedding_source, *other_args, **kwargs)

    @contextmanager
    def _collect_positive_samples(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Collect the arguments of each ``_record_positive_samples`` call within the block."""
        self._positive_samples = []
        try:
            yield self._positive_samples
        finally:
            self._positive_samples = None

    def _record_positive_samples(self, prior_inds: Tensor, object_ids: Tensor) -> None:
        """Record the positive samples of one image. Outside ``loss_by_feat`` it does nothing.

        Args:
            prior_inds: ``(P,)``, indices into the concatenated priors of all levels, including
                the priors in the padding of the image.
            object_ids: ``(P,)``, the ground-truth index of each sample.
        """
        if self._positive_samples is not None:
            self._positive_samples.append((prior_inds, object_ids))

    def _decode_candidates(
        self, outputs: HeadOutputs, batch_img_metas: list[dict], cfg: ConfigType
    ) -> tuple[InstanceList, list[Tensor]]:
        """Compute each image's input to ``_bbox_post_process``, and the indices of its priors.

        A head with its own decoding overrides this, and is then post-processed image by image.
        """
        return decode_candidates(self, outputs, batch_img_metas, cfg).split_by_image()

    def _predict_with_embeddings(
        self,
        outputs: HeadOutputs,
        embedding_source: EmbeddingSource,
        batch_img_metas: list[dict],
        cfg: OptConfigType = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> InstanceList:
        cfg = self.test_cfg if cfg is None else cfg
        if with_nms:
            self._check_embedding_weights(cfg.get('nms'))
        if not self._overrides_prediction():
            batch = decode_candidates(self, outputs, batch_img_metas, cfg)
            batch = self._add_embeddings(batch, embedding_source)
            return post_process_batch(self, batch, batch_img_metas, cfg, rescale, with_nms)
        batch_candidates, prior_inds = self._decode_candidates(outputs, batch_img_metas, cfg)
        with torch.no_grad():
            batch_embeddings = self._gather_embeddings(embedding_source, prior_inds)
        for candidates, embeddings in zip(batch_candidates, batch_embeddings):
            candidates.embeddings = embeddings
        return [
            self._bbox_post_process(candidates, cfg, rescale, with_nms, img_meta)
            for candidates, img_meta in zip(batch_candidates, batch_img_metas)
        ]

    def _overrides_prediction(self) -> bool:
        """Return whether a subclass changes a method that the batched prediction bypasses."""
        return (
            type(self)._decode_candidates is not DenseEmbeddingBranch._decode_candidates
            or type(self)._gather_embeddings is not DenseEmbeddingBranch._gather_embeddings
            or type(self.embedding).from_maps is not EmbeddingTower.from_maps
        )

    @torch.no_grad()
    def _add_embeddings(self, batch: CandidateBatch, source: EmbeddingSource) -> CandidateBatch:
        if callable(source):
            batch = batch.drop_invalid_rows()
            prior_inds = batch.selection.prior_inds.split(batch.count_rows_by_image())
            embeddings = torch.cat(source(prior_inds))
        else:
            _, _, image_inds, flat_prior_inds, _ = batch.selection
            embeddings = self.embedding.gather_embeddings(source, image_inds, flat_prior_inds)
        return batch._replace(fields=dict(batch.fields, embeddings=embeddings))

    def _split_head_outputs(self, args: tuple) -> tuple[HeadOutputs, EmbeddingSource, tuple]:
        output_count = self.num_stock_outputs
        return args[:output_count], args[output_count], args[output_count + 1 :]

    def _gather_embeddings(
        self, source: EmbeddingSource, prior_inds: Sequence[Tensor]
    ) -> list[Tensor]:
        if callable(source):
            return source(prior_inds)
        return self.embedding.from_maps(source, prior_inds)
