"""The algorithms that have a name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from gymnasium import Space

from offrl.errors import OffrlError, unknown
from offrl.importing import import_file, import_named
from offrl.learners.bc import BC
from offrl.learners.bcq import BCQ
from offrl.learners.continuous_cql import ContinuousCQL
from offrl.learners.dqn import DQN
from offrl.learners.flow import Flow
from offrl.learners.fql import FQL
from offrl.learners.iql import IQL
from offrl.learners.learner import Learner
from offrl.learners.ppo import PPO
from offrl.learners.rebrac import ReBRAC
from offrl.learners.sac import SAC
from offrl.learners.td3 import TD3
from offrl.nets.actions import find_codec

AlgoLike: TypeAlias = str | type[Learner]


@dataclass(frozen=True)
class Algorithm:
    """A learner under a name, with the defaults that go with that name."""

    name: str
    learner: type[Learner]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The defaults that differ from its learner's."""
    defining: tuple[str, ...] = ()
    """Settings that make it this algorithm, and so do not carry over when fine-tuning switches to or from it."""
    unused: tuple[str, ...] = ()
    """Common settings that it accepts, and that have no effect on it."""
    fine_tuned_as: str | None = None
    """The algorithm that its runs go on with online, if it cannot explore itself."""
    handover: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for going online from another algorithm's run, which keep it from losing what that had learned."""
    restraint: str | None = None
    """The setting that keeps such a policy near its data. The source's value of it is a handover's `anchor_weight`."""
    offline_relative: str | None = None
    """What to train offline in its place, if nothing in its defaults keeps it near the data."""
    pretrains: bool = True
    """Whether, given data and steps, it first learns offline by default."""
    continuous: "Algorithm | None" = None
    """What goes by the same name for continuous actions, if its own learner takes none."""
    import_name: str | None = field(default=None, compare=False)
    """The `module:Class` by which a command can name a user's own learner, if there is one."""

    @property
    def is_on_policy(self) -> bool:
        return bool(self.learner.ROLLOUT_INPUTS)

    @property
    def can_explore(self) -> bool:
        return self.learner.explore is not Learner.explore

    @property
    def is_built_in(self) -> bool:
        return self.name in ALGORITHMS and self in ALGORITHMS[self.name].forms

    @property
    def is_scaled_to_data(self) -> bool:
        return self.is_built_in or self.learner.SCALED_TO_DATA

    @property
    def forms(self) -> tuple["Algorithm", ...]:
        """All that go by its name."""
        return (self, self.continuous) if self.continuous else (self,)

    def for_actions(self, space: Space) -> "Algorithm":
        """Return the first of its forms that takes these actions, or itself if none does."""
        return next((form for form in self.forms if find_codec(space, form.learner.ACTIONS)), self)

    def check_goes_online(self) -> None:
        if self.can_explore:
            return
        if not self.fine_tuned_as:
            remedy = "Leave out steps" if self.is_built_in else "Define its explore(), or leave out steps"
            raise OffrlError(f"{self.name} cannot train online. {remedy}.")
        raise OffrlError(
            f"{self.name} learns from data only. Train it without --steps, "
            f"then go online with `offrl finetune RUN --algo {self.fine_tuned_as}`."
        )

    def own_code(self, parts: Iterable[str]) -> list[str]:
        """Return the names of what the user supplied as code, and so must supply again to load the run."""
        names = list(parts)
        if not self.is_built_in:
            names.append("algo")
        return sorted(names)


_UNUSED_BY_CLONING = (
    "gamma",
    "layer_norm",
    "n_step",
    "reward_scale",
    "reward_shift",
    "buffer_size",
    "warmup",
    "updates_per_step",
    "train_every",
)
_ACTORS_HANDOVER = {"anchor_weight": 0.4, "average_over": 2000}

ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in [
        Algorithm(
            "dqn",
            DQN,
            defining=("anchor_weight",),
            handover={"anchor_weight": 1.0},
            restraint="cql_alpha",
            offline_relative="cql",
        ),
        Algorithm(
            "cql",
            DQN,
            defaults={"cql_alpha": 1.0, "normalize_obs": True, "n_step": 3, "clip_grad_norm": 1.0},
            defining=("cql_alpha",),
            restraint="cql_alpha",
            continuous=Algorithm("cql", ContinuousCQL, restraint="cql_alpha"),
        ),
        Algorithm("bcq", BCQ, restraint="threshold"),
        Algorithm(
            "td3",
            TD3,
            defining=("anchor_weight",),
            handover=_ACTORS_HANDOVER | {"tau": 0.01},
            restraint="bc_weight",
            offline_relative="rebrac",
        ),
        # Without LayerNorm, the critics overrate actions that narrow data lacks, and the policy collapses.
        Algorithm(
            "td3bc",
            TD3,
            defaults={
                "bc_weight": 0.4,
                "limit_reward_offset": True,
                "normalize_obs": True,
                "layer_norm": True,
                "tau": 0.02,
                "lr": 1e-3,
                "lr_end_factor": 0.0,
                "average_over": 2000,
            },
            defining=("bc_weight", "critic_penalty"),
            restraint="bc_weight",
        ),
        Algorithm("rebrac", ReBRAC, defining=("bc_weight", "critic_penalty"), restraint="bc_weight"),
        Algorithm(
            "sac",
            SAC,
            handover=_ACTORS_HANDOVER | {"actor_warmup": 1000},
            restraint="bc_weight",
            offline_relative="rebrac",
            pretrains=False,
        ),
        Algorithm("fql", FQL, restraint="bc_weight"),
        Algorithm("iql", IQL, defaults={"beta": None, "average_over": 2000}),
        Algorithm("bc", BC, unused=_UNUSED_BY_CLONING, fine_tuned_as="ppo"),
        Algorithm("flow", Flow, defaults={"lr": 3e-3, "flow_steps": 20}, unused=_UNUSED_BY_CLONING),
        Algorithm("ppo", PPO),
    ]
}


def names_code(algo: object) -> bool:
    """Say whether `algo` is a class or `module:Class`, rather than the name of a built-in algorithm."""
    return isinstance(algo, type) or (isinstance(algo, str) and ":" in algo)


def find_algorithm(algo: AlgoLike) -> Algorithm:
    """Return the built-in algorithm of a name, or make one of the user's own learner.

    It imports `module:Class` and `file.py:Class`, so `algo` must come from the caller, and never from a file.
    """
    if isinstance(algo, type) and issubclass(algo, Learner):
        is_importable = algo.__module__ != "__main__" and algo.__qualname__ == algo.__name__
        return _own_algorithm(algo, f"{algo.__module__}:{algo.__name__}" if is_importable else None)
    if not isinstance(algo, str):
        raise OffrlError(f"algo must be a name or a subclass of offrl.Learner, not {algo!r}.")
    if names_code(algo):
        return _own_algorithm(_import_learner(algo), algo)
    return built_in_algorithm(algo)


def built_in_algorithm(name: str) -> Algorithm:
    """Return the built-in algorithm of a name. It imports nothing."""
    if name not in ALGORITHMS:
        remedy = f"Choose from: {', '.join(ALGORITHMS)}. Name your own as module:Class."
        raise unknown("algorithm", name, ALGORITHMS, remedy)
    return ALGORITHMS[name]


def _own_algorithm(learner: type[Learner], import_name: str | None) -> Algorithm:
    if "__dataclass_fields__" not in vars(learner.Settings):
        raise OffrlError(f"{learner.Settings.__name__} is no dataclass. Put @dataclass(frozen=True) above it.")
    return Algorithm(learner.__name__, learner, import_name=import_name)


def _import_learner(name: str) -> type[Learner]:
    place, _, attribute = name.rpartition(":")
    module = import_file(Path(place)) if place.endswith(".py") else import_named(place)
    learner = getattr(module, attribute, None)
    if not (isinstance(learner, type) and issubclass(learner, Learner)) or learner is Learner:
        raise OffrlError(
            f'{place} has no subclass of offrl.Learner called "{attribute}". Check the name after the colon.'
        )
    return learner
