"""What a learner sees of the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch import Tensor

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema


@dataclass(slots=True)
class Batch:
    """The rows of one update. Each is a window of k steps: `n_step` of them, or fewer where its episode ends.

    Floats arrive as float32 and ids as int64; images stay uint8. Values of Dict and Tuple spaces are dicts
    and tuples of tensors. The tensors stay valid for as long as you keep them.

    In a batch of sequences, each step is such a window, and every field but `index` has the leading axes (B, T).
    """

    obs: Any
    action: Any
    reward: Tensor
    """The discounted sum over the k steps."""
    next_obs: Any
    """The observation k steps later."""
    next_action: Any
    """The action logged at `next_obs`. Where there is none, a valid action that means nothing."""
    has_next_action: Tensor
    discount: Tensor
    """gamma**k, or 0 if the episode terminated. A time limit is not a termination."""
    weight: Tensor
    """Importance weights of prioritised sampling, otherwise 1. In the padding of sequences, 0."""
    index: Tensor
    """The drawn rows' positions in the source, for `Loader.update_priorities`. A sequence has one."""
    truncated: Tensor
    """Whether the window ends at a time limit or other cut, even if the episode also terminated there."""
    action_mask: Tensor | None = None
    """True for the legal actions, where the data has masks."""
    next_action_mask: Tensor | None = None
    return_to_go: Tensor | None = None
    """If asked for: the discounted sum of the rewards from this step to the last that its episode has."""
    valid: Tensor | None = None
    """In sequences, false for the padding."""
    step: Tensor | None = None
    """In sequences, the step's number in its episode, from 0."""
    last_action: Any = None
    """In sequences, the action of the step before. Like `last_reward`, it is 0 at an episode's first step."""
    last_reward: Tensor | None = None


def assemble(schema: Schema, fields: Mapping[str, Tensor]) -> Batch:
    """Make a batch from flat tensors that are named as columns are."""
    return Batch(
        obs=spaces.unflatten(schema.observation_space, fields, "obs"),
        action=spaces.unflatten(schema.action_space, fields, "action"),
        reward=fields["reward"],
        next_obs=spaces.unflatten(schema.observation_space, fields, "next_obs"),
        next_action=spaces.unflatten(schema.action_space, fields, "next_action"),
        has_next_action=fields["has_next_action"],
        discount=fields["discount"],
        weight=fields["weight"],
        index=fields["index"],
        truncated=fields["truncated"],
        action_mask=fields.get("action_mask"),
        next_action_mask=fields.get("next_action_mask"),
        return_to_go=fields.get("return_to_go"),
        valid=fields.get("valid"),
        step=fields.get("step"),
        last_action=spaces.unflatten(schema.action_space, fields, "last_action") if "valid" in fields else None,
        last_reward=fields.get("last_reward"),
    )


def assemble_many(schema: Schema, fields: Mapping[str, Tensor], size: int) -> list[Batch]:
    """Make batches of `size` rows, from tensors that hold them one after another."""
    # The parts do not overlap, so autograd need not track them as views, which is slower.
    parts = {name: tensor.unsafe_split(size) for name, tensor in fields.items()}
    if "obs" in fields and "action" in fields:  # nothing is nested, so each field of a batch has a column of its name
        columns: list[Any] = [parts.get(name, repeat(None)) for name in Batch.__dataclass_fields__]
        return list(map(Batch, *columns))  # passing keywords would make a loader about a tenth slower
    return [assemble(schema, dict(zip(parts, tensors, strict=True))) for tensors in zip(*parts.values(), strict=True)]
