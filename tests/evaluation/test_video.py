import sys

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import offrl
from offrl.cli import main
from offrl.evaluation import video
from tests.toys import Walk


class Drawn(Walk):
    """Its picture brightens with time. With `rolls`, drawing uses up the random numbers that the rewards come from."""

    metadata, render_mode = {"render_modes": ["rgb_array"], "render_fps": 10}, "rgb_array"

    def __init__(self, rolls=False, breaks_at=None):
        super().__init__()
        self.rolls, self.breaks_at = rolls, breaks_at

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(obs[0]), *rest

    def render(self):
        if self.time == self.breaks_at:
            raise RuntimeError("no screen")
        self.np_random.random(int(self.rolls))
        return np.full((15, 21, 3), 40 * self.time, np.uint8)


def untrained(env, out):
    return offrl.Agent("dqn", env.observation_space, env.action_space, hidden="8", engine="eager").save(out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return untrained(Walk, tmp_path_factory.mktemp("video") / "run")


def test_a_gif_shows_the_first_episode_and_leaves_the_scores_alone(run, tmp_path):
    path, plain = tmp_path / "a.gif", offrl.evaluate(run, env=Drawn(), episodes=3)
    with pytest.warns(offrl.OffrlWarning, match="From the same seed"):
        assert offrl.evaluate(run, env=Drawn(rolls=True), episodes=3, video=path) == plain | {"video": str(path)}
    with Image.open(path) as gif:
        frames = [(each.convert("L").getpixel((0, 0)), each.info["duration"]) for each in ImageSequence.Iterator(gif)]
    assert frames == [(40 * time, 100) for time in range(6)]
    with pytest.raises(offrl.OffrlError, match="exists"):
        offrl.evaluate(run, env=Drawn, video=path)


def test_an_mp4_is_padded_to_even_sides_and_stops_at_the_limit(run, tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MOST_FRAMES", 4)
    (path := tmp_path / "a.mp4").write_text("old")
    with pytest.warns(offrl.OffrlWarning, match="first 4 of the episode's 6 frames"):
        offrl.evaluate(run, env=Drawn, episodes=1, video=path, overwrite=True)
    about, *frames = imageio_ffmpeg.read_frames(str(path))
    assert (about["size"], about["fps"]) == ((22, 16), 10)
    assert [frame[0] for frame in frames] == pytest.approx([0, 40, 80, 120], abs=4)


def test_an_environment_s_id_is_enough_if_pygame_is_there(tmp_path, monkeypatch, capsys):
    run = untrained(gym.make("CartPole-v1"), tmp_path / "run")
    options = ["evaluate", str(run.path), "--env", "CartPole-v1", "--episodes", "1", "--video"]
    main([*options, str(tmp_path / "a.gif")])
    with Image.open(tmp_path / "a.gif") as gif:
        assert capsys.readouterr().out.startswith(f"return {gif.n_frames - 1}")
        assert gif.size == (600, 400)
    with pytest.raises(offrl.OffrlError, match='render_mode="rgb_array"'):
        offrl.evaluate(run, env=gym.make("CartPole-v1"), video=tmp_path / "b.gif")
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(offrl.OffrlError, match="needs pygame. Run `pip install"):
        offrl.evaluate(run, env="CartPole-v1", video=tmp_path / "b.gif")


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (Walk(), "a.gif", "render_modes"),
        (Drawn(), "a.avi", ".gif or .mp4"),
        (Drawn(breaks_at=3), "a.gif", "no screen"),
        (Drawn(breaks_at=3), "a.mp4", "no screen"),
    ],
)
def test_a_video_that_cannot_be_made_leaves_no_file(run, tmp_path, env, name, message):
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.evaluate(run, env=env, episodes=1, video=tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_a_missing_or_failing_ffmpeg_is_reported(run, tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "false")
    with pytest.raises(offrl.OffrlError, match="ffmpeg failed"):
        offrl.evaluate(run, env=Drawn, episodes=1, video=tmp_path / "a.mp4")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(offrl.OffrlError, match="pip install imageio-ffmpeg"):
        offrl.evaluate(run, env=Drawn, video=tmp_path / "a.mp4")
    assert not any(tmp_path.iterdir())
