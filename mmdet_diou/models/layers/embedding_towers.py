"""The layers that turn features into embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import build_norm_layer
from mmdet.utils import OptConfigType
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from mmdet_diou.postprocess import flatten_batch, gather_priors
from mmdet_diou.utils.options import check_unknown_options, get_option_names
from mmdet_diou.utils.validation import cast_to_dtype, get_compute_dtype, validate_integer

_DEFAULT_NORM_CFG = dict(type='BN')
# Above this fraction of a level's positions, a dense convolution is faster than gathering patches.
_MAX_SPARSE_FRACTION = 0.25


class EmbeddingTower(nn.Module):
    """The FeatureNMS paper's tower: blocks of 3×3 convolution, norm and ReLU, and an output layer.

    The pyramid levels share the convolutions, and each has its own norm layers. In the
    ``embedding`` of a head, ``stacked_convs`` and ``feat_channels`` default to those of the head.

    Args:
        in_channels: The number of channels of the features.
        num_levels: The number of pyramid levels.
        num_base_priors: The number of priors at each position, ``A``.
        dim: The length of an embedding.
        stacked_convs: The number of blocks.
        feat_channels: The number of channels in the blocks.
        norm_cfg: mmcv's config of the norm layer, or ``None`` for none.
        **unknown: Any other option, which is an error.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option is out of range.
    """

    def __init__(
        self,
        in_channels: int,
        num_levels: int,
        num_base_priors: int,
        /,
        *,
        dim: int = 32,
        stacked_convs: int = 4,
        feat_channels: int = 512,
        norm_cfg: OptConfigType = _DEFAULT_NORM_CFG,
        **unknown: Any,
    ) -> None:
        super().__init__()
        check_unknown_options('embedding', unknown, get_option_names(EmbeddingTower))
        self.dim = validate_integer('embedding.dim', dim, low=1)
        validate_integer('embedding.stacked_convs', stacked_convs, low=0)
        validate_integer('embedding.feat_channels', feat_channels, low=1)

        def build_norm() -> nn.Module:
            if norm_cfg is None:
                return nn.Identity()
            return build_norm_layer(dict(norm_cfg), feat_channels)[1]

        channel_counts = [in_channels] + [feat_channels] * stacked_convs
        self.convs = nn.ModuleList(
            nn.Conv2d(channel_count, feat_channels, 3, padding=1, bias=norm_cfg is None)
            for channel_count in channel_counts[:-1]
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(build_norm() for _ in range(stacked_convs)) for _ in range(num_levels)
        )
        self.output = nn.Conv2d(channel_counts[-1], num_base_priors * dim, 3, padding=1)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Compute the embeddings of all priors, without normalizing them.

        Args:
            features: One map of shape ``(B, in_channels, H, W)`` per level.

        Returns:
            One map of shape ``(B, A * dim, H, W)`` per level.
        """
        return [self.output(self._run_blocks(level, x)) for level, x in enumerate(features)]

    def from_maps(self, maps: Sequence[Tensor], prior_inds: Sequence[Tensor]) -> list[Tensor]:
        """Read the embeddings of some priors from the result of ``forward``.

        Args:
            maps: One map of shape ``(B, A * dim, H, W)`` per level.
            prior_inds: For each image, ``(P,)`` indices into the concatenated priors of all levels.

        Returns:
            For each image, embeddings of unit length and shape ``(P, dim)``.
        """
        embeddings = self.gather_embeddings(maps, *flatten_batch(prior_inds))
        return list(embeddings.split([len(inds) for inds in prior_inds]))

    def gather_embeddings(
        self, maps: Sequence[Tensor], image_inds: Tensor, prior_inds: Tensor
    ) -> Tensor:
        """Do the work of ``from_maps`` for ``(N,)`` indices of all images; return ``(N, dim)``."""
        return _l2_normalize(gather_priors(maps, self.dim, image_inds, prior_inds))

    def from_features(
        self, features: Sequence[Tensor], prior_inds: Sequence[Tensor]
    ) -> list[Tensor]:
        """Compute the embeddings of some priors, running the output layer only at their positions.

        Args:
            features: One map of shape ``(B, in_channels, H, W)`` per level.
            prior_inds: For each image, ``(P,)`` indices into the concatenated priors of all levels.

        Returns:
            For each image, embeddings of unit length and shape ``(P, dim)``.
        """
        image_inds, flat_prior_inds = flatten_batch(prior_inds)
        num_base_priors = self.output.out_channels // self.dim
        positions = flat_prior_inds // num_base_priors
        level_embeddings = []
        level_sample_inds = []
        level_start = 0
        for level, x in enumerate(features):
            level_size = x.shape[2] * x.shape[3]
            in_level = (positions >= level_start) & (positions < level_start + level_size)
            (sample_inds,) = in_level.nonzero(as_tuple=True)
            # In training, batch norm has to see every level, and every parameter needs a gradient.
            if len(sample_inds) or self.training or level == len(features) - 1:
                cells = image_inds[sample_inds] * level_size + positions[sample_inds] - level_start
                unique_cells, cell_inds = cells.unique(return_inverse=True)
                values = self._compute_sparse_output(self._run_blocks(level, x), unique_cells)
                values = values.unflatten(1, (num_base_priors, self.dim))
                base_prior_inds = flat_prior_inds[sample_inds] % num_base_priors
                level_embeddings.append(values[cell_inds, base_prior_inds])
                level_sample_inds.append(sample_inds)
            level_start += level_size
        original_order = torch.cat(level_sample_inds).argsort()
        embeddings = _l2_normalize(torch.cat(level_embeddings)[original_order])
        return list(embeddings.split([len(inds) for inds in prior_inds]))

    def _run_blocks(self, level: int, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms[level].children()):
            x = _apply_norm_layer(norm, conv(x)).relu_()
        return x

    def _compute_sparse_output(self, x: Tensor, cells: Tensor) -> Tensor:
        """Compute ``self.output(x)`` as ``(N, A * dim)``, at flat indices into ``(B, H, W)``."""
        batch_size, _, height, width = x.shape
        image_inds = cells // (height * width)
        rows, columns = cells // width % height, cells % width
        if len(cells) > _MAX_SPARSE_FRACTION * batch_size * height * width:
            return self.output(x)[image_inds, :, rows, columns]
        kernel_offsets = torch.arange(3, device=x.device)
        patch_rows = rows[:, None, None] + kernel_offsets[:, None]
        patch_columns = columns[:, None, None] + kernel_offsets
        padded = functional.pad(x, (1, 1, 1, 1))
        patches = padded[image_inds[:, None, None], :, patch_rows, patch_columns]
        patches = patches.permute(0, 3, 1, 2).flatten(1)  # in the order of the weights
        return functional.linear(patches, self.output.weight.flatten(1), self.output.bias)


class RoIEmbeddingTower(nn.Module):
    """Fully connected layers from the features of a proposal to its embedding.

    Args:
        in_channels: The number of channels of the RoI features.
        size: Their height and width, or ``(1, 1)`` to average them first.
        dim: The length of an embedding.
        num_fcs: The number of hidden layers.
        fc_out_channels: The width of the hidden layers.
        **unknown: Any other option, which is an error.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option is out of range.
    """

    def __init__(
        self,
        in_channels: int,
        size: tuple[int, int],
        /,
        *,
        dim: int = 32,
        num_fcs: int = 2,
        fc_out_channels: int = 256,
        **unknown: Any,
    ) -> None:
        super().__init__()
        check_unknown_options('embedding', unknown, get_option_names(RoIEmbeddingTower))
        self.dim = validate_integer('embedding.dim', dim, low=1)
        self.size = tuple(size)
        validate_integer('embedding.num_fcs', num_fcs, low=0)
        validate_integer('embedding.fc_out_channels', fc_out_channels, low=1)
        widths = [in_channels * size[0] * size[1]] + [fc_out_channels] * num_fcs
        self.fcs = nn.ModuleList(nn.Linear(width, fc_out_channels) for width in widths[:-1])
        self.output = nn.Linear(widths[-1], dim)

    def forward(self, features: Tensor) -> Tensor:
        """Compute one embedding per proposal.

        Args:
            features: RoI features of shape ``(N, in_channels, H, W)``.

        Returns:
            Embeddings of unit length and shape ``(N, dim)``.
        """
        x = features.mean(dim=(2, 3)) if self.size == (1, 1) else features.flatten(1)
        for fc in self.fcs:
            x = fc(x).relu_()
        return _l2_normalize(self.output(x))


def _l2_normalize(values: Tensor) -> Tensor:
    return functional.normalize(cast_to_dtype(values, get_compute_dtype(values)), dim=1)


def _apply_norm_layer(norm: nn.Module, x: Tensor) -> Tensor:
    # One small image leaves one value per channel at the top level, and batch norm raises an error
    # for that in training. SyncBatchNorm is exempt: it pools the ranks, and all must take part.
    has_one_value = x.numel() == x.shape[1]
    if has_one_value and isinstance(norm, _BatchNorm) and not isinstance(norm, nn.SyncBatchNorm):
        return functional.batch_norm(
            x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
        )
    return norm(x)
