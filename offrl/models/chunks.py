"""Acting by chunks: a policy plans several steps at once, and those are then played without a second look."""

import torch
from torch import Tensor

from offrl.errors import OffrlError
from offrl.learners.learner import Learner
from offrl.nets.actions import Codec

QUEUE = "queue"  # the entry of the acting state, (chunk, dimensions), whose first row is the next action


def check_takes_chunks(codec: Codec) -> None:
    if codec.ids:
        raise OffrlError(f"chunk is for continuous actions, and these are {codec.kind}. Leave it at 1.")


def check_learns_chunks(learner: Learner) -> None:
    if learner._own_acting_state is not None or learner._batch_needs.get("sequence_length"):
        raise OffrlError(f"{type(learner).__name__} keeps state or learns from sequences. Leave chunk at 1.")


def play_chunk(planned: Tensor, queue: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Return a step's action, and the queue after it. The `planned` chunk replaces a queue that has been played."""
    is_played = step % queue.shape[1] == 0
    queue = torch.where(is_played[:, None, None], planned.reshape(queue.shape), queue)
    return queue[:, 0], torch.cat([queue[:, 1:], queue[:, :1]], dim=1)
