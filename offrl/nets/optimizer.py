"""The optimiser step: gradients, clipping, and a change of weights, all as tensor operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from offrl.errors import OffrlError

MOMENTS = {"adam": 2, "rmsprop": 1, "sgd": 0}

Average: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Averages tensors over the processes that share a batch. In one process, they stay as they are."""


class Optimizer(nn.Module):
    """An optimiser that keeps its state in buffers, so that engines can replay it and checkpoints hold it.

    `rule` is "adam", "rmsprop" or "sgd", each as in `torch.optim` with its defaults, or else a `torch.optim`
    class, or a function from parameters to such an optimiser, whose own learning rates then stand for `lr`.
    `weight_decay` is apart from the gradient, as in AdamW.
    """

    step: Tensor

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        rule: str | Callable[..., torch.optim.Optimizer] = "adam",
        *,
        clip_grad_norm: float = 0.0,
        clip_grad_value: float = 0.0,
        weight_decay: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        self._average: Average = list
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        if not self._trained:
            raise OffrlError("The network has no trainable parameters. Check that they require gradients.")
        self._lr = lr
        self._rule = rule
        self._eps = eps
        self._weight_decay = weight_decay
        self._clip_norm = clip_grad_norm
        self._clip_value = clip_grad_value
        self.external: torch.optim.Optimizer | None = None
        if isinstance(rule, str):
            self.register_buffer("step", torch.zeros(()))
            for order in range(MOMENTS[rule]):
                for i, parameter in enumerate(self._trained):
                    self.register_buffer(f"moment{order + 1}_{i}", torch.zeros_like(parameter))
        else:
            is_class = isinstance(rule, type) and issubclass(rule, torch.optim.Optimizer)
            self.external = rule(self._trained, lr=lr) if is_class else rule(self._trained)
            if not isinstance(self.external, torch.optim.Optimizer):
                raise OffrlError("optimizer must be a torch.optim class, or a function from parameters to one.")
            self._external_lrs = [group["lr"] for group in self.external.param_groups]

    def _moments(self, order: int) -> list[Tensor]:
        return [getattr(self, f"moment{order}_{i}") for i in range(len(self._trained))]

    def minimize(
        self, loss: Tensor, lr_scale: Tensor | None = None, measured: Mapping[str, Iterable[nn.Module]] | None = None
    ) -> dict[str, Tensor]:
        """Take one step down the gradient of `loss`. Return its unclipped norm in each `measured` set of modules."""
        found = self._average(torch.autograd.grad(loss, self._trained, materialize_grads=True))
        with torch.no_grad():
            gradients = [_laid_out_as(*pair) for pair in zip(found, self._trained, strict=True)]
            norms = {}
            for name, modules in (measured or {}).items():
                members = {weight for module in modules for weight in module.parameters()}
                norms[name] = _norm(
                    [g for g, weight in zip(gradients, self._trained, strict=True) if weight in members]
                )
            if self._clip_value:
                gradients = [gradient.clamp(-self._clip_value, self._clip_value) for gradient in gradients]
            if self._clip_norm:
                scale = (self._clip_norm / (_norm(gradients) + 1e-6)).clamp(max=1.0)
                gradients = list(torch._foreach_mul(gradients, scale))
            self._apply_rule(gradients, 1.0 if lr_scale is None else lr_scale)
        return norms

    def _apply_rule(self, gradients: list[Tensor], lr_scale: Any) -> None:
        lr = self._lr * lr_scale
        if self._weight_decay:
            share_kept = 1 - lr * self._weight_decay
            for parameter in self._trained:
                parameter.mul_(share_kept)
        if self.external is not None:
            self._step_external(self.external, gradients, float(lr_scale))
            return
        self.step += 1
        if self._rule == "adam":
            self._step_adam(gradients, lr)
            return
        if self._rule == "rmsprop":
            gradients = [
                gradient / (square.lerp_(gradient * gradient, 0.01).sqrt() + self._eps)
                for gradient, square in zip(gradients, self._moments(1), strict=True)
            ]
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.sub_(gradient * lr)

    def _step_adam(self, gradients: list[Tensor], lr: Any) -> None:
        torch._fused_adam_(
            self._trained,
            gradients,
            exp_avgs=self._moments(1),
            exp_avg_sqs=self._moments(2),
            max_exp_avg_sqs=[],
            state_steps=[self.step] * len(gradients),
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            eps=self._eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

    def _step_external(self, external: torch.optim.Optimizer, gradients: list[Tensor], lr_scale: float) -> None:
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = gradient
        for group, lr in zip(external.param_groups, self._external_lrs, strict=True):
            group["lr"] = lr * lr_scale
        external.step()

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """Follow a move of the model. Loading a `torch.optim` optimiser's state puts it where its weights now are."""
        super()._apply(*arguments, **options)
        if self.external is not None:
            self.external.load_state_dict(self.external.state_dict())
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.external is None:
            return
        kind = type(self.external).__name__
        for i, state in self.external.state_dict()["state"].items():
            tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
            destination.update({f"{prefix}{kind}.{i}.{name}": value for name, value in tensors.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **options: Any) -> None:
        """Load the state, unless it is another rule's: Adam's mean gradient would be RMSprop's mean square."""
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if self.external is not None:
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in saved.items():
                if key.startswith(f"{type(self.external).__name__}."):
                    _, i, name = key.split(".", 2)
                    state.setdefault(int(i), {})[name] = value
            self.external.load_state_dict(self.external.state_dict() | {"state": state})
        elif saved.keys() == self._buffers.keys():
            super()._load_from_state_dict(state_dict, prefix, *rest, **options)


def _laid_out_as(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Return the gradient with the parameter's strides, because fused Adam pairs values by their place in memory."""
    return gradient.contiguous() if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)


def _norm(gradients: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) if gradients else torch.zeros(())
