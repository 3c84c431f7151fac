"""The LAMB optimizer (You et al., ICLR 2020).

timm's implementation would require torchvision, and pytorch-optimizer's clamps a layer's norm to
10, which the 512-channel towers exceed from the start.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mmdet_diou.registry import OPTIMIZERS, register_class
from mmdet_diou.utils.validation import check_choice, validate_number


@register_class(OPTIMIZERS)
class Lamb(torch.optim.Optimizer):
    """LAMB: AdamW's update, scaled for each tensor to ``lr`` times the norm of that tensor.

    Args:
        params: The parameters or parameter groups to optimize.
        lr: The learning rate.
        betas: The decay rates of the first and second moment estimates.
        eps: Added to the denominator of the update.
        weight_decay: The factor of the weight that is added to the update before scaling.
        decoupled_weight_decay: If ``False``, ``weight_decay`` is an L2 penalty instead: the weight
            is added to the gradient, as in ``torch.optim.Adam``.

    Raises:
        TypeError: If an option is not a number.
        ValueError: If an option is out of range.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
    ) -> None:
        for name, value in dict(lr=lr, eps=eps, weight_decay=weight_decay).items():
            validate_number(name, value)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f'betas must be two numbers from 0 to below 1, not {betas}')
        check_choice('decoupled_weight_decay', decoupled_weight_decay, (False, True))
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(defaults, decoupled_weight_decay=decoupled_weight_decay))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that recomputes the loss, as in ``torch.optim``.

        Returns:
            The result of ``closure``, or ``None``.
        """
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group['params']:
                if weight.grad is not None:
                    self._update_weight(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update_weight(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        beta1, beta2 = group['betas']
        if not state:
            state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        state['step'] += 1
        is_decoupled = group.get('decoupled_weight_decay', True)  # a saved group may lack the key
        if not is_decoupled:
            gradient = gradient.add(weight, alpha=group['weight_decay'])
        mean = state['mean'].lerp_(gradient, 1 - beta1)
        square = state['square'].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        denominator = (square / (1 - beta2 ** state['step'])).sqrt_().add_(group['eps'])
        update = (mean / (1 - beta1 ** state['step'])).div_(denominator)
        if is_decoupled:
            update.add_(weight, alpha=group['weight_decay'])
        weight_norm = weight.norm()
        update_norm = update.norm()
        trust_ratio = torch.where(
            (weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0
        )
        weight.addcmul_(update, trust_ratio, value=-group['lr'])
