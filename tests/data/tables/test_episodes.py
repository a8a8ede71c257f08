"""Where a log's episodes end, how they end, and what follows each row."""

import errno
import os

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data.schema import limits
from offrl.data.store.writer import Writer
from offrl.data.tables import log

LIMIT = 6


def episodes_of(data):
    """Each as its observations, the final one included, and whether it terminated."""
    rows = data.transitions()
    return [
        ([*rows["obs"][start : start + length, 0].tolist(), rows["next_obs"][start + length - 1, 0].item()], ended)
        for start, length, ended in data.episodes[["start", "length", "terminated"]].itertuples(index=False)
    ]


def remarks(data):
    return {entry["what"]: entry["rows"] for entry in offrl.info(data)["reading"]["rows"]}


def made_up_log(rng, successors, flags, has_ids):
    """Observations are 100 x episode + step. Returns the rows, and the episodes worked out naively."""
    rows, expected = [], []
    for episode in range(25):
        length = int(rng.choice([1, 2, 3, LIMIT, LIMIT]))
        ended, first = length < LIMIT, 100.5 * episode
        for step in range(length):
            is_last = step == length - 1
            row = {"episode": f"e{episode}", "step": step, "x": first + step, "action": step % 2, "reward": 1.0}
            row |= {"terminated": is_last and ended, "truncated": is_last and not ended, "done": is_last}
            rows.append(row | {"next_x": first + step + 1})
        if successors == "trailing":
            rows.append({"episode": f"e{episode}", "step": length, "x": first + length})
        seen = [first + step for step in range(length + (successors != "following"))]
        expected.append(([*seen, seen[-1]] if successors == "following" and ended else seen, ended))
    columns = ["x", "action", "reward", *flags, *["episode", "step"] * has_ids, *["next_x"] * (successors == "next")]
    return pd.DataFrame(rows)[columns], expected


@pytest.mark.parametrize("successors", ["next", "trailing", "following"])
@pytest.mark.parametrize(
    ("flags", "has_ids"),
    [
        (flags, has_ids)
        for flags in ["terminated truncated", "terminated", "done", "done truncated"]
        for has_ids in (0, 1)
    ]
    + [("", 1)],
)
def test_every_way_to_log_episodes_gives_the_same_ones(convert, monkeypatch, successors, flags, has_ids):
    rng = np.random.default_rng([len(successors), len(flags), has_ids])
    frame, expected = made_up_log(rng, successors, flags.split(), has_ids)
    limit = {} if "truncated" in flags else {"time_limit": LIMIT}
    for block_bytes in (100, 700, 1 << 20):
        monkeypatch.setattr(limits, "BLOCK_BYTES", block_bytes)
        assert episodes_of(convert(frame, **limit)) == expected
    if has_ids:
        monkeypatch.setattr(limits, "BLOCK_BYTES", 700)
        mixed = (
            frame.sample(frac=1, random_state=0) if successors != "next" else frame.sort_values("step", kind="stable")
        )
        assert episodes_of(convert(mixed, **limit)) == expected


def test_an_episode_longer_than_a_block_is_passed_on_in_pieces(convert, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 400)
    frame = pd.DataFrame({"x": np.arange(250.0), "action": 0, "reward": 1, "done": np.arange(250) == 219})
    expected = [
        ([*range(100)], False),
        ([*range(100, 200)], False),
        ([*range(200, 220), 219], True),
        ([*range(220, 250)], False),
    ]
    assert episodes_of(convert(frame, time_limit=100)) == expected


def test_rows_that_give_no_transition_are_reported_and_warned_of(tmp_path):
    (tmp_path / "log.csv").write_text("user,x,action,reward,terminated\na,1,0,1,0\na,2,1,1,0\n\nb,3,0,1,0\nc,4,1,1,1\n")
    with pytest.warns(offrl.OffrlWarning) as caught:
        data = offrl.convert(tmp_path / "log.csv", tmp_path / "log.zarr")
    assert episodes_of(data) == [([1, 2], False), ([4, 4], True)]
    assert sorted(remarks(data).values()) == [[3], [4], [5]]
    assert any("became its final observation (3)" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("header", ["episode,x,action,reward,other", "user,x,action,reward,done"])
def test_a_log_that_does_not_tell_a_time_limit_from_an_ending_needs_an_option(convert, header):
    text = f"{header}\n1,1,0,1,0\n1,2,0,1,1\n2,3,0,1,0\n2,4,0,1,1\n"
    with pytest.raises(offrl.OffrlError, match=r"2 of the first 2 have exactly 2 steps.*--time-limit.*--episode-end"):
        convert(text)
    for options, ended in [
        ({"episode_end": "terminated"}, 2),
        ({"episode_end": "truncated"}, 0),
        ({"time_limit": 3}, 2),
        ({"time_limit": 2}, 0),
    ]:
        assert convert(text, **options).episodes["terminated"].sum() == ended
    with pytest.raises(offrl.OffrlError, match="row 3: its episode goes on past the time limit of 1"):
        convert(text, time_limit=1)


def test_a_log_with_no_sign_of_episodes_needs_an_option(convert):
    text = "x,action,reward\n1,0,1\n2,1,0\n3,0,1\n"
    with pytest.raises(offrl.OffrlError, match="does not say where episodes end.*--one-step"):
        convert(text)
    assert episodes_of(convert(text, one_step=True)) == [([1, 1], True), ([2, 2], True), ([3, 3], True)]
    assert episodes_of(convert(text, episode_end="truncated")) == [([1, 2, 3], False)]


def test_terminals_in_a_row_are_one_step_episodes(convert):
    data = convert("x,action,reward,terminal\n1,0,1,1\n2,0,1,1\n3,0,1,0\n4,0,1,1\n")
    assert list(data.episodes["length"]) == [1, 1, 2]


def test_a_termination_at_the_limit_is_terminal(convert):
    assert convert("x,action,reward,terminated\n1,0,1,0\n2,0,1,1\n", time_limit=2).episodes["terminated"].all()


@pytest.mark.parametrize(
    ("name", "option"), [("not_terminal", None), ("not_terminal", "not_terminal"), ("alive", "not:alive")]
)
def test_an_inverted_flag(convert, name, option):
    data = convert(f"x,action,reward,{name}\n1,0,1,1\n2,0,1,0\n", terminated=option)
    assert episodes_of(data) == [([1, 2, 2], True)]


def test_a_step_count_that_restarts_marks_episodes(convert):
    data = convert("step,x,action,reward\n0,1,0,1\n1,2,0,1\n0,3,0,1\n0,4,0,1\n", episode_end="terminated")
    assert list(data.episodes["length"]) == [2, 1, 1]


def test_sessions_are_counted_for_each_user(convert):
    data = convert("user,session,x,action,reward\na,1,1,0,1\nb,1,2,0,1\na,1,3,0,1\n", episode_end="terminated")
    assert episodes_of(data) == [([1, 3, 3], True), ([2, 2], True)]


def test_a_missing_row_cuts_the_episode_if_successors_are_logged_and_is_reported_if_not(convert):
    frame = pd.DataFrame({"episode": 1, "step": [0, 1, 2, 4], "x": [0, 1, 2, 4], "action": 0, "reward": 1})
    data = convert(frame.assign(next_x=frame["x"] + 1), episode_end="terminated")
    assert (episodes_of(data), list(remarks(data).values())) == ([([0, 1, 2, 3], False), ([4, 5], True)], [[2]])
    assert "skips ahead" in str(remarks(convert(frame, episode_end="terminated")))


def test_rows_whose_order_is_not_known_are_refused(convert):
    text = "user,{},x,action,reward\na,1,1,0,1\na,1,2,0,1\na,{},3,0,1\n"
    for column, last in [("step", 2), ("timestamp", 0)]:
        with pytest.raises(offrl.OffrlError, match=r"row 3: .* is the same as in .* row 2.*--order none"):
            convert(text.format(column, last), episode_end="terminated")
    assert episodes_of(convert(text.format("timestamp", 2), episode_end="terminated")) == [([1, 2, 3, 3], True)]


def test_times_in_nanoseconds_keep_their_order(convert):
    text = "user,ts,x,action,reward\na,1700000000000000002,2,0,1\na,1700000000000000001,1,0,1\n"
    assert episodes_of(convert(text, episode_end="terminated")) == [([1, 2, 2], True)]


def test_incomplete_episodes_can_be_skipped_whole(convert):
    text = "user,x,action,reward\na,1,0,1\na,,1,1\nb,3,0,1\nb,4,1,1\nc,5,,\nc,6,1,1\n"
    data = convert(text, episode_end="terminated", drop_incomplete=True)
    assert (episodes_of(data), list(remarks(data).values())) == ([([3, 4, 4], True)], [[6], [2, 3, 6, 7]])


@pytest.mark.parametrize(
    "text",
    [
        "time,x,action,reward,terminated\n0.1,1,0,1,0\n0.5,2,0,1,1\n0.2,3,0,1,0\n0.6,4,0,1,1\n",
        "user,time,x,action,reward,terminated\na,23:58,1,0,1,0\na,23:59,2,0,1,0\na,00:01,3,0,1,1\n",
        "user,time,x,action,reward,terminated\na,23:58,1,0,1,0\nb,23:59,2,0,1,1\na,00:01,3,0,1,1\n",
    ],
)
def test_a_column_that_is_only_named_like_a_time_does_not_scramble_a_log(convert, text):
    with pytest.raises(offrl.OffrlError, match="may not give the rows' order.*--order none"):
        convert(text)


def interleaved(times):
    """Two episodes that take turns, with x counting each one's rows in the file."""
    rows = [f"{episode},{time},{x},0,1\n" for x, time in enumerate(times) for episode in "ab"]
    return "episode,timestamp,x,action,reward\n" + "".join(rows)


@pytest.mark.parametrize(("summer", "winter"), [("GMT+0200", "GMT+0100"), ("UTC-4", "UTC-5"), ("+02:00", "+01:00")])
def test_times_keep_their_order_when_the_clocks_go_back(convert, summer, winter):
    times = [f"Sun Oct 27 2024 02:50:00 {summer}", f"Sun Oct 27 2024 02:10:00 {winter}"]
    assert episodes_of(convert(interleaved(times), episode_end="terminated")) == [([0, 1, 1], True)] * 2


def test_a_time_of_day_is_not_sorted_across_midnight_unless_asked(convert):
    overnight = interleaved(["23:50", "00:10"])
    with pytest.raises(offrl.OffrlError, match="seems to pass midnight.*--order none"):
        convert(overnight, episode_end="terminated")
    for text, order, expected in [
        (overnight, "none", [0, 1, 1]),
        (overnight, "timestamp", [1, 0, 0]),
        (interleaved(["00:10", "23:50"]), None, [0, 1, 1]),
        (interleaved(["17:00", "09:00"]), None, [1, 0, 0]),
    ]:
        assert episodes_of(convert(text, order=order, episode_end="terminated")) == [(expected, True)] * 2


def test_episodes_that_span_files_are_reported_and_can_be_kept_apart(convert, tmp_path):
    (tmp_path / "logs").mkdir()
    for name, text in [("a", "x,action,reward\n1,0,1\n2,0,1\n"), ("b", "X,Action,Reward\n3,0,1\n4,0,1\n")]:
        (tmp_path / "logs" / f"{name}.csv").write_text(text)
    assert "add FILE to --episode" in str(remarks(convert(tmp_path / "logs", episode_end="truncated")))
    assert episodes_of(convert(tmp_path / "logs", episode="FILE", episode_end="truncated")) == [
        ([1, 2], False),
        ([3, 4], False),
    ]


def test_episode_end_speaks_of_the_episodes_that_no_flag_ends(convert):
    text = "user,x,action,reward,died\na,1,0,1,1\nb,2,0,1,0\nb,3,0,1,0\n"
    for meaning, expected in [("truncated", [True, False]), ("terminated", [True, True])]:
        assert list(convert(text, terminated="died", episode_end=meaning).episodes["terminated"]) == expected


def test_terminations_that_pile_up_at_one_length_are_pointed_out(convert):
    data = convert("x,action,reward,done\n" + "1,0,1,0\n2,0,1,1\n" * 6, terminated="done")
    assert "6 of the first 6 have exactly 2 steps" in str(offrl.info(data)["reading"]["notes"])


@pytest.fixture
def frame():
    return made_up_log(np.random.default_rng(0), "following", ["terminated", "truncated"], True)[0]


def treat_as_large(monkeypatch):
    """Logs are tried in one pass, from a sample of one small batch. Returns `one_pass` for each reading of one."""
    readings, read_log = [], log.read_log

    def recorded(source, reading, one_pass):
        readings.append(one_pass)
        return read_log(source, reading, one_pass=one_pass)

    monkeypatch.setattr(log, "read_log", recorded)
    monkeypatch.setattr("offrl.data.open.LARGE_LOG_BYTES", 0)
    monkeypatch.setattr("offrl.data.tables.columns.sample.SAMPLE_ROWS", 1)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 2000)
    return readings


LATER_ROWS = {
    "nothing new": lambda frame: frame,
    "wider actions": lambda frame: frame.assign(action=np.linspace(0.01, 9, len(frame))),
    "a new action": lambda frame: frame.assign(action=np.where(frame.index < 70, 2, 0)),
    "fractions after ids": lambda frame: frame.assign(action=np.where(frame.index < 40, 0, frame.index / 7)),
    "fractions after doses": lambda frame: frame.assign(action=np.where(frame.index < 60, 250, frame.index / 7)),
    "a new label": lambda frame: frame.assign(city=np.where(frame.index < 70, "Rome", "Bern")),
    "a row out of place": lambda frame: pd.concat([frame.drop(3), frame[3:4]]),
    "no ids": lambda frame: frame.drop(columns="episode"),
}


@pytest.mark.parametrize("later", LATER_ROWS)
def test_a_large_log_whose_first_rows_mislead_is_still_read_right(convert, monkeypatch, frame, later):
    text = LATER_ROWS[later](frame).to_csv(index=False)
    expected = convert(text).fingerprint
    treat_as_large(monkeypatch)
    if later in ("nothing new", "wider actions", "no ids"):  # these need no second reading
        monkeypatch.delattr("offrl.data.tables.ordering.Ordering.keep")
    assert convert(text).fingerprint == expected


def test_an_error_that_only_disorder_causes_does_not_stop_a_large_log(convert, monkeypatch):
    """Until the last row turns up, the first episode seems to stop with no flag, and nothing says how it ended."""
    rows = [f"{index // 3},{index % 3},{index / 4},{index % 2},1,{index % 3 == 2}" for index in range(900)]
    text = "\n".join(["episode,step,x,action,reward,truncated", *rows[:2], *rows[3:], rows[2]])
    expected = convert(text).fingerprint
    readings = treat_as_large(monkeypatch)
    assert convert(text).fingerprint == expected
    assert readings == [True, False]
    with pytest.raises(offrl.OffrlError, match="terminated or hit a time limit"):
        convert(text.removesuffix(rows[2]))


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [(80, "x", "oops", 'row 82: column "x"'), (1, "step", 0, 'row 3: "step" is the same as in')],
)
def test_a_bad_cell_is_raised_from_the_first_reading(convert, monkeypatch, frame, row, column, value, message):
    frame = frame.astype({column: object})
    frame.loc[row, column] = value
    readings = treat_as_large(monkeypatch)
    monkeypatch.setattr("offrl.data.tables.columns.survey._FEW_NUMBERS", 2)  # as the sample is so small
    with pytest.raises(offrl.OffrlError, match=message):
        convert(frame.to_csv(index=False))
    assert readings == [True]


def test_a_full_disk_is_raised_from_the_first_reading(convert, monkeypatch, frame):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    readings = treat_as_large(monkeypatch)
    monkeypatch.setattr(Writer, "_extend", fail)
    with pytest.raises(offrl.OffrlError, match="No space left on device"):
        convert(pd.concat([frame, frame[3:4]]).to_csv(index=False))  # even if later rows are out of order
    assert readings == [True]


def test_a_destination_that_appears_meanwhile_is_raised_from_the_first_reading(convert, monkeypatch, frame, tmp_path):
    readings = treat_as_large(monkeypatch)
    monkeypatch.setattr("offrl.workflows.convert.facts_about", lambda *env: (tmp_path / "0.h5").touch())
    with pytest.raises(offrl.OffrlError, match=r"0\.h5.* exists"):
        convert(frame.to_csv(index=False))
    assert readings == [True]
