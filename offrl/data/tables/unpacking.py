"""From a log's records, once they are in order and its schema is settled, to the blocks of an `Incoming`."""

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.ingest.episodes import FLAGS
from offrl.data.ingest.incoming import Reading
from offrl.data.schema.encoding import NO_LABEL, spread
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.tables.choices import Actions, MultiActions
from offrl.data.tables.columns.names import FILE
from offrl.data.tables.columns.roles import Roles
from offrl.data.tables.contents.cells import Vocabulary
from offrl.data.tables.parsing import Parser


def _stored_ids(vocabulary: Vocabulary) -> np.ndarray:
    """List each label's id in a store, and last that of a gap. Records number labels as they turned up, not sorted."""
    ranks = np.argsort(np.argsort(np.array(list(vocabulary.ids), object)))
    return np.append(ranks, NO_LABEL)


class Unpacker:
    """Turns batches of records into blocks.

    `termination_key` is the key that the termination column gets in a block: "terminated" or "done".
    """

    def __init__(
        self,
        schema: Schema,
        parser: Parser,
        actions: Actions | MultiActions,
        roles: Roles,
        termination_key: str,
        reading: Reading,
    ) -> None:
        self._schema = schema
        self._actions = actions
        self._roles = roles
        self._termination_key = termination_key
        self._reading = reading
        self._sizes = parser.sizes
        features = [reader for _, reader in parser.readers["obs"]]
        self._is_label = np.array([isinstance(reader, Vocabulary) for reader in features for _ in range(reader.size)])
        self._stored_ids = [_stored_ids(reader) for reader in features if isinstance(reader, Vocabulary)]

        # Of the last row of the batch before.
        self._last_file = 0
        self._has_ended = True

    def __call__(self, records: np.ndarray, first: np.ndarray | None) -> Columns:
        """Turn records into a block. `first` marks the rows that begin an episode, if the log says."""
        block = {name: records[name] for name in ("row", "incomplete", "has_next", "obs_only")}
        if first is not None:
            block["first"] = first
        for name in {"obs", "next_obs"} & self._sizes.keys():
            block |= self._observations(records[name], name)
        block |= spread(self._schema.action_space, self._actions.encode(records["action"]), "action")
        if self._schema.has_reward:
            block["reward"] = records["reward"][:, 0]

        if self._schema.has_propensity:
            listed = records["propensity"]
            place = self._places(block["action"], listed.shape[1]) if listed.shape[1] > 1 else 0
            block["propensity"] = listed[np.arange(len(listed)), place]
        if self._schema.has_mask:
            block["action_mask"] = self._masks(records, self._places(block["action"], self._sizes["mask"]))
        if "next_mask" in self._sizes:
            block["next_action_mask"] = records["next_mask"]

        if self._reading.options.one_step:
            return block | {"terminated": np.ones(len(records), bool), "truncated": np.zeros(len(records), bool)}
        if self._roles["terminated"]:
            block[self._termination_key] = records["terminated"]
        if self._roles["truncated"]:
            block["truncated"] = records["truncated"]
        if not self._roles["order"]:
            self._report_spans(block)
        return block

    def _observations(self, values: np.ndarray, name: str) -> Columns:
        """Split a matrix of numbers and label ids into the leaves of the observation space."""
        encoding = self._schema.encoding
        space = self._schema.observation_space
        assert encoding is not None
        if not encoding.texts:
            return encoding.observations(space, values, values[:, :0], name)

        record_ids = np.nan_to_num(values[:, self._is_label], nan=-1).astype(np.int64).T
        ids = np.stack([stored[column] for stored, column in zip(self._stored_ids, record_ids, strict=True)], axis=1)
        return encoding.observations(space, values[:, ~self._is_label], ids, name)

    def _places(self, actions: np.ndarray, count: int) -> np.ndarray:
        """Return actions as places in a list. One that has none is refused later, with its row."""
        assert isinstance(self._schema.action_space, Discrete)
        return (actions - self._schema.action_space.start).astype(np.int64).clip(0, count - 1)

    def _masks(self, records: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the rows' masks, each of which must allow the action at its row's place."""
        has_action = ~records["obs_only"] & ~records["incomplete"]
        allows_none = has_action & ~records["mask"].any(axis=1)
        self._reading.notes.remark("the mask allows no action, and was taken to allow all", records["row"][allows_none])
        masks = records["mask"] | allows_none[:, None]

        forbidden = has_action & ~masks[np.arange(len(masks)), places]
        if forbidden.any():
            raise self._reading.error(
                records["row"][forbidden.argmax()],
                "the mask forbids the action that was taken. It must be 1 for legal actions: "
                "correct it, or pass --mask none.",
            )
        return masks

    def _report_spans(self, block: Columns) -> None:
        """Report episodes that run on from one file of a folder into the next."""
        file = self._reading.notes.file_number(block["row"])
        if not file[0]:  # the source is no folder
            return
        ended = np.logical_or.reduce([block[name] for name in ("obs_only", *FLAGS) if name in block])
        begins = np.append(self._has_ended, ended[:-1]) | block.get("first", False)
        begins_file = np.diff(file, prepend=self._last_file) != 0
        what = f"its episode goes on from another file; if each file has its own, add {FILE} to --episode"
        self._reading.notes.remark(what, block["row"][begins_file & ~begins])

        self._last_file = file[-1]
        self._has_ended = ended[-1]
