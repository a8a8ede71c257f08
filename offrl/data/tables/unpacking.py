"""From a log's records, once they are in order and its schema is settled, to the blocks of an `Incoming`."""

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.ingest.episodes import FLAGS
from offrl.data.ingest.incoming import Reading
from offrl.data.schema.encoding import spread
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.tables.cells import Vocabulary
from offrl.data.tables.choices import Actions
from offrl.data.tables.parsing import Parser
from offrl.data.tables.roles import FILE, Roles


class Unpacker:
    """`flag` is the key that the termination column gets in a block: "terminated" or "done"."""

    def __init__(
        self, schema: Schema, parser: Parser, actions: Actions, roles: Roles, flag: str, reading: Reading
    ) -> None:
        self._schema, self._actions, self._roles, self._reading = schema, actions, roles, reading
        self._sizes, self._features = parser.sizes, [reader for _, reader in parser.readers["obs"]]
        self._flags = {key: role for key, role in [(flag, "terminated"), ("truncated", "truncated")] if roles[role]}
        self._last_file, self._has_ended = 0, True  # of the row before

    def __call__(self, records: np.ndarray, first: np.ndarray | None) -> Columns:
        block = {name: records[name] for name in ("row", "incomplete", "has_next", "obs_only")}
        if first is not None:
            block["first"] = first
        for name in {"obs", "next_obs"} & self._sizes.keys():
            block |= self._observations(records[name], name)
        block |= spread(self._schema.action_space, self._actions.encode(records["action"]), "action")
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
        block |= {key: records[role] for key, role in self._flags.items()}
        if not self._roles["order"]:
            self._report_spans(block)
        return block

    def _observations(self, values: np.ndarray, name: str) -> Columns:
        encoding, space = self._schema.encoding, self._schema.observation_space
        assert encoding is not None
        if not encoding.texts:
            return encoding.observations(space, values, values[:, :0], name)
        is_label = np.array([isinstance(reader, Vocabulary) for reader in self._features for _ in range(reader.size)])
        # Records number labels as they turned up, and a store in sorted order.
        vocabularies = [reader for reader in self._features if isinstance(reader, Vocabulary)]
        ranks = [np.argsort(np.argsort(np.array(list(vocabulary.ids), object))) for vocabulary in vocabularies]
        arrivals = np.nan_to_num(values[:, is_label]).astype(np.int64).T
        ids = np.stack([rank[arrival] for rank, arrival in zip(ranks, arrivals, strict=True)], axis=1)
        return encoding.observations(space, values[:, ~is_label], ids, name)

    def _places(self, actions: np.ndarray, count: int) -> np.ndarray:
        """Actions as places in a list. One that has none is refused later, with its row."""
        assert isinstance(self._schema.action_space, Discrete)
        return (actions - self._schema.action_space.start).astype(np.int64).clip(0, count - 1)

    def _masks(self, records: np.ndarray, places: np.ndarray) -> np.ndarray:
        acts = ~records["obs_only"] & ~records["incomplete"]
        unknown = acts & ~records["mask"].any(axis=1)
        self._reading.remark("the mask allows no action, and was taken to allow all", records["row"][unknown])
        masks = records["mask"] | unknown[:, None]
        if (forbidden := acts & ~masks[np.arange(len(masks)), places]).any():
            raise self._reading.error(
                records["row"][forbidden.argmax()],
                "the mask forbids the action that was taken. It must be 1 for legal actions: "
                "correct it, or pass --mask none.",
            )
        return masks

    def _report_spans(self, block: Columns) -> None:
        """Episodes that run on from one file of a folder into the next."""
        file = self._reading.part_of(block["row"])
        if not file[0]:
            return
        ended = np.logical_or.reduce([block[name] for name in ("obs_only", *FLAGS) if name in block])
        begins = np.append(self._has_ended, ended[:-1]) | block.get("first", False)
        what = f"its episode goes on from another file; if each file has its own, add {FILE} to --episode"
        self._reading.remark(what, block["row"][~begins & (np.diff(file, prepend=self._last_file) != 0)])
        self._last_file, self._has_ended = file[-1], ended[-1]
