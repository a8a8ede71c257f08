"""Compares the episodes that `--drop-incomplete` keeps with those it drops, which tend to be the long ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offrl.data.ingest.notes import Notes


@dataclass
class _Totals:
    episodes: int = 0
    steps: int = 0
    reward: float = 0.0


class DroppedEpisodes:
    """Sums up the kept episodes, the dropped ones and all of them. A reward that is not finite counts as 0."""

    def __init__(self, has_reward: bool) -> None:
        self._has_reward = has_reward
        self._totals = {"kept": _Totals(), "dropped": _Totals(), "all": _Totals()}

    def add(self, episode: np.ndarray, reward: np.ndarray, dropped: np.ndarray) -> None:
        """Count whole episodes, given each step's episode, its reward, and whether it is dropped."""
        reward = np.where(np.isfinite(reward), reward, 0)
        for group, steps in [("kept", ~dropped), ("dropped", dropped), ("all", np.ones_like(dropped))]:
            totals = self._totals[group]
            totals.episodes += len(np.unique(episode[steps]))
            totals.steps += int(steps.sum())
            totals.reward += float(reward[steps].sum())

    def report(self, notes: Notes) -> None:
        """Put the comparison into the account, if some episodes were dropped and some kept."""
        if not all(totals.episodes for totals in self._totals.values()):
            return
        groups = {group: self._means(totals) for group, totals in self._totals.items()}
        notes.figures["incomplete"] = groups

        def compared(measure: str) -> str:
            kept, dropped, whole = (f"{means[f'mean_{measure}']:,.6g}" for means in groups.values())
            return f"Their mean {measure} is {kept}, against {dropped} for those dropped and {whole} for all."

        kept = groups["kept"]["episodes"]
        whole = groups["all"]["episodes"]
        sentences = [f"--drop-incomplete kept {kept:,} of {whole:,} episodes ({kept / whole:.1%}).", compared("length")]
        if self._has_reward:
            sentences.append(compared("return"))
        notes.add(" ".join([*sentences, "Without it, gaps in features are kept as gaps."]))

    def _means(self, totals: _Totals) -> dict[str, Any]:
        return {
            "episodes": totals.episodes,
            "mean_length": totals.steps / totals.episodes,
            "mean_return": totals.reward / totals.episodes if self._has_reward else None,
        }
