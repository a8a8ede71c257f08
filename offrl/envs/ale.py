"""Follows the games in ALE's own vector environment, which can end an episode and not reset it."""

from typing import Any

import numpy as np


class AleGames:
    """Tells which lanes began a new game. With `life_loss_info`, a lost life is a termination, and the game goes on."""

    def __init__(self, info: dict[str, Any]) -> None:
        self._first_frames = _first_frames(info)

    @staticmethod
    def of(info: dict[str, Any]) -> "AleGames | None":
        """Follow the games from the info of the first reset. Return None if that is not from ALE."""
        return AleGames(info) if {"env_id", "lives", "frame_number", "episode_frame_number"} <= info.keys() else None

    def were_reset(self, info: dict[str, Any]) -> np.ndarray:
        """Flag the lanes that the step with this info has reset. Call it after every step."""
        before = self._first_frames
        self._first_frames = _first_frames(info)
        return self._first_frames != before


def _first_frames(info: dict[str, Any]) -> np.ndarray:
    """Return the frame at which each lane's game began."""
    return info["frame_number"] - info["episode_frame_number"]
