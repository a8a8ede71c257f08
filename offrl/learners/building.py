"""Making a learner's networks from its settings and the user's own modules, and checking the latter."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from offrl.errors import OffrlError
from offrl.nets.choices import MixedCritic
from offrl.nets.distributions import Categorical, Gaussian, Mixed
from offrl.nets.ensembles import Ensemble, Stacked, ensemble_mlp
from offrl.nets.networks import Encoder, Joined, Twins, mlp


@dataclass(frozen=True)
class Task:
    """What a learner is told about its problem, from which it sizes its networks."""

    example_obs: Any
    """A preprocessed batch of two observations."""
    action_size: int
    """How many scores a policy gives: one for each discrete action, level of a part, or continuous dimension.

    With action chunks, the dimensions of all their steps count.
    """
    discrete: bool
    """True for discrete and for factored actions."""
    parts: Mapping[str, Any]
    """Modules and functions that the user passed in place of the built-in ones."""
    bounded: bool = True
    """False for continuous actions of which some dimension lacks a bound."""
    levels: tuple[int, ...] = ()
    """For factored and mixed actions, how many levels each discrete part has. Their scores come first, in order."""
    shared_weights: tuple[Tensor, ...] = ()
    """With `shared_encoder`, the weights of the encoder whose features are the observations. One loss trains them."""


def make_distribution(task: Task, std: float) -> Categorical | Gaussian | Mixed:
    """Make the distribution around a policy's scores. Continuous dimensions begin with the deviation `std`."""
    if task.discrete:
        return Categorical(task.levels)
    if task.levels:
        return Mixed(task.levels, task.action_size - sum(task.levels), std)
    return Gaussian(task.action_size, std)


@dataclass(frozen=True)
class Builder:
    """Makes the networks for a task. The user's own parts are tried on the example observations first."""

    task: Task
    settings: Any
    dropout: float = 0.0

    def shared_encoder(self) -> tuple[nn.Module, Task]:
        """Make one encoder for all networks, and the task of a learner that sees its features."""
        encoder, features = self._encoder()
        parts = {name: part for name, part in self.task.parts.items() if name != "encoder"}
        weights = tuple(self._initialized(encoder).parameters())
        return encoder, replace(self.task, example_obs=torch.zeros(2, features), parts=parts, shared_weights=weights)

    def network(self, part: str, outputs: int) -> nn.Module:
        """Make a network from observations to `outputs` values."""
        if part in self.task.parts:
            return self._checked(part, self._user_module(part), [(2, outputs)])
        encoder, features = self._encoder()
        return self._initialized(nn.Sequential(encoder, self._mlp(part, features, outputs)))

    def joined(self, part: str, inputs: int, outputs: int) -> nn.Module:
        """Make a network from observations, and a vector of so many more `inputs`, to `outputs` values."""
        encoder, features = self._encoder()
        return self._initialized(Joined(encoder, self._mlp(part, features + inputs, outputs)))

    def critics(self) -> Twins:
        """Make two critics with different initial weights."""
        return Twins(self._separate_critics(2))

    def ensemble(self, members: int) -> nn.Module:
        """Make critics that answer together: in batched layers, unless the user's parts need ordinary ones."""
        if {"critic", "init"} & self.task.parts.keys():
            return Stacked(self._separate_critics(members))
        settings = self.settings
        size = self.task.action_size
        encoder, features = self._encoder()
        sizes = [features, *settings.hidden, size] if self.task.discrete else [features + size, *settings.hidden, 1]
        layers = ensemble_mlp(members, sizes, settings.activation, settings.layer_norm, self.dropout)
        return self._for_mixed_actions(Ensemble(members, encoder, layers))

    def _separate_critics(self, count: int) -> list[nn.Module]:
        critics = [self.critic() for _ in range(count)]
        if not isinstance(self.task.parts.get("critic"), nn.Module):
            return critics
        for critic in critics[1:]:  # copies of one module would never differ
            for layer in critic.modules():
                reset = getattr(layer, "reset_parameters", None)
                if callable(reset):
                    reset()
            self._initialized(critic)
        return critics

    def critic(self) -> nn.Module:
        """Make a network that values every discrete action, or one continuous action that it is given."""
        size = self.task.action_size
        if self.task.discrete:
            return self.network("critic", size)
        if "critic" in self.task.parts:
            critic = self._checked("critic", self._user_module("critic"), [(2, 1), (2,)], torch.zeros(2, size))
        else:
            critic = self.joined("critic", size, 1)
        return self._for_mixed_actions(critic)

    def _for_mixed_actions(self, critic: nn.Module) -> nn.Module:
        is_mixed = self.task.levels and not self.task.discrete
        return MixedCritic(critic, self.task.levels) if is_mixed else critic

    def _mlp(self, part: str, inputs: int, outputs: int) -> nn.Module:
        settings = self.settings
        has_layer_norm = settings.layer_norm and part != "actor"
        return mlp([inputs, *settings.hidden, outputs], settings.activation, has_layer_norm, self.dropout)

    def _encoder(self) -> tuple[nn.Module, int]:
        """Make an encoder, and count the features that it gives."""
        encoder = self._user_module("encoder") if "encoder" in self.task.parts else Encoder(self.task.example_obs)
        features = self._probe("encoder", encoder)
        if features.dim() != 2:
            raise OffrlError(f"encoder gives the shape {tuple(features.shape)}, and must give a vector a row.")
        return encoder, features.shape[1]

    def _initialized(self, network: nn.Module) -> nn.Module:
        """Apply the user's `init` function, if there is one, to every layer."""
        if "init" not in self.task.parts:
            return network
        with torch.no_grad():
            return network.apply(self.task.parts["init"])

    def _user_module(self, part: str) -> nn.Module:
        """Return a copy of the module that the user passed, or what their function builds."""
        given = self.task.parts[part]
        rule = f"{part} must be an nn.Module, or a function without arguments that makes one."
        try:
            module = copy.deepcopy(given) if isinstance(given, nn.Module) else given()
        except TypeError as error:
            raise OffrlError(f"{rule} This one failed: {error}") from error
        if not isinstance(module, nn.Module):
            raise OffrlError(rule)
        return module.cpu()

    def _checked(self, part: str, module: nn.Module, shapes: list[tuple[int, ...]], *more: Tensor) -> nn.Module:
        """Return the user's module, initialised, if its output has one of these `shapes`."""
        shape = tuple(self._probe(part, module, *more).shape)
        if shape not in shapes:
            raise OffrlError(f"{part} gives the shape {shape} for 2 observations, and must give {shapes[0]}.")
        return self._initialized(module)

    def _probe(self, part: str, module: nn.Module, *more: Tensor) -> Tensor:
        """Run a module on the example observations, and any `more` inputs."""
        try:
            with torch.no_grad():
                output = module.eval()(self.task.example_obs, *more)
        except (RuntimeError, TypeError) as error:
            raise OffrlError(f"{part} cannot take a batch of these observations: {error}") from error
        if not isinstance(output, Tensor):
            raise OffrlError(f"{part} returns a {type(output).__name__}, and must return one tensor.")
        return output
