"""Learned loss weights, after Kendall, Gal and Cipolla (CVPR 2018)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmdet_diou.registry import MODELS, register_class
from mmdet_diou.utils.options import check_unknown_options, get_option_names
from mmdet_diou.utils.validation import validate_number


@register_class(MODELS)
class UncertaintyWeighting(nn.Module):
    """Learned loss weights: each loss L becomes L / (2σ²) + log σ, with a σ that starts at 1.

    Args:
        losses: The names of the losses to weight.
        min_sigma: The lower bound of σ. σ converges to √L, so the weight of a loss near zero would
            otherwise grow without bound.
        **unknown: Any other option, which is an error.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option is out of range.
    """

    def __init__(
        self,
        losses: Sequence[str] = ('loss_cls', 'loss_bbox', 'loss_embedding'),
        min_sigma: float = 0.01,
        **unknown: Any,
    ) -> None:
        super().__init__()
        check_unknown_options(
            'UncertaintyWeighting', unknown, get_option_names(UncertaintyWeighting)
        )
        self.min_sigma = validate_number('min_sigma', min_sigma, 1e-6, 1)
        self.sigma = nn.ParameterDict({name: nn.Parameter(torch.ones(())) for name in losses})

    def forward(self, losses: Mapping[str, Tensor | Sequence[Tensor]]) -> dict[str, Any]:
        """Reweight the losses of a head.

        Args:
            losses: By name, a tensor or a list with one tensor per level.

        Returns:
            ``losses`` with the weighted ones replaced by scalars. For the log, it also has each
            unweighted value and σ, such as ``raw_cls`` and ``sigma_cls``.

        Raises:
            ValueError: If a name to weight is not in ``losses``.
        """
        weighted: dict[str, Any] = dict(losses)
        for name, sigma in self.sigma.items():
            if name not in losses:
                raise ValueError(f'the head has no {name!r} to weight, only {", ".join(losses)}')
            # In place: with a clamp in the graph, a σ below the bound would get no gradient.
            sigma.data.clamp_(min=self.min_sigma)
            terms = losses[name]  # a dense head has a term for each level
            loss = sum(term.mean() for term in ([terms] if isinstance(terms, Tensor) else terms))
            weighted[name] = loss / (2 * sigma**2) + sigma.log()
            # mmengine trains on every key that contains 'loss'.
            weighted[name.replace('loss', 'raw')] = torch.as_tensor(loss).detach()
            weighted[name.replace('loss', 'sigma')] = sigma.detach().clone()
        return weighted
