"""The rendezvous finds out whether torchrun's ranks mean to train one run, and ends all of them if one fails.

Ranks train together if they all name the same run folder. torch's own rendezvous waits for every rank, but a script may
as well give each rank a run of its own, or train on only one. So ranks compare folders in torchrun's key-value store,
where nobody has to answer. Each rank numbers its calls from 1, and the keys are:

    calls/RANK        how many calls that rank has made
    CALL/folder/RANK  the folder that it named in that call
    CALL/verdict      the `_Verdict` on that call
    CALL/...          what the `Ranks` of that call need, if they train together
    alone/FOLDER      the rank that has taken that folder alone
    exited            set once any rank's process has ended
"""

import atexit
import json
import math
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import distributed as dist

from offrl import files
from offrl.errors import DivergedError, OffrlError, OffrlWarning, notify
from offrl.training.distributed.ranks import ALONE, FAILURE_KEY, LostRankError, Ranks

DEFAULT_WAIT = 60.0  # seconds to wait for the other ranks' calls
SHORTEST_POLL = 0.002  # seconds
LONGEST_POLL = 0.5
_KEEP_THEIR_TYPE = {kind.__name__: kind for kind in (DivergedError, KeyboardInterrupt)}  # when raised on other ranks
_ECHO_NOTE = "Another rank reports this too."


class _Verdict(StrEnum):
    """Says how one call of the ranks turned out."""

    TOGETHER = "together"  # all named the same folder
    APART = "apart"  # they named different folders
    ABSENT = "absent"  # some rank did not come


class _Joined(NamedTuple):
    """The rendezvous that this process is within."""

    folder: str
    ranks: Ranks


_current: ContextVar[_Joined | None] = ContextVar("rendezvous", default=None)

if "TORCHELASTIC_RUN_ID" in os.environ:  # tells the processes that a rank starts, such as a sweep's, from the rank
    os.environ.setdefault("_OFFRL_RANK_PID", str(os.getpid()))


@contextmanager
def rendezvous(run: object) -> Iterator[Ranks]:
    """Yield the ranks that work on the folder `run`. They leave together, and if one raises then all do.

    Within it, the same folder gives the same ranks, and another one, as from a callback, is this process's alone.
    """
    if not _is_a_rank() or not isinstance(run, str | os.PathLike):
        yield ALONE
        return
    folder = os.path.realpath(run)
    outer = _current.get()
    if outer is not None:
        yield outer.ranks if outer.folder == folder else ALONE
        return

    ranks, store = _join(folder)
    token = _current.set(_Joined(folder, ranks))
    try:
        with warnings.catch_warnings():
            if not ranks.leads:
                warnings.simplefilter("ignore", OffrlWarning)
            yield ranks
        ranks.any(False)  # a barrier: after it, rank 0 has finished writing
    except BaseException as error:
        if store is not None:
            _share_failure(store, ranks.rank, error)
        raise
    finally:
        _current.reset(token)
        ranks.close()


def is_echo(error: BaseException) -> bool:
    """Say whether another rank failed first, so that a command can leave the message to that one."""
    return _ECHO_NOTE in getattr(error, "__notes__", ())


def _share_failure(store: dist.Store, rank: int, error: BaseException) -> None:
    """Post `error` if it is the first. If it only follows from the first, raise that in its place."""
    kind = type(error).__name__
    message = str(error) if isinstance(error, OffrlError | KeyboardInterrupt) else f"{kind}: {error}"
    try:
        posted = _set_once(store, FAILURE_KEY, json.dumps([rank, kind, message]))
    except dist.DistError:  # torchrun itself is gone
        return

    first_rank, first_kind, first_message = json.loads(posted)
    if first_rank == rank:
        return
    if isinstance(error, LostRankError):
        echo = _KEEP_THEIR_TYPE.get(first_kind, OffrlError)(f"On rank {first_rank}: {first_message}")
        echo.add_note(_ECHO_NOTE)
        raise echo from None
    error.add_note(_ECHO_NOTE)


def _is_a_rank() -> bool:
    """Say whether torchrun itself started this process, as one of several that are willing to wait for each other.

    Other launchers set RANK and WORLD_SIZE too, and a rank's child processes inherit all of its variables.
    """
    return (
        {"TORCHELASTIC_RUN_ID", "RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        and os.environ.get("WORLD_SIZE", "1") != "1"
        and os.environ.get("_OFFRL_RANK_PID") == str(os.getpid())
        and multiprocessing.parent_process() is None
        and _seconds_to_wait() > 0
    )


def _seconds_to_wait() -> float:
    text = os.environ.get("OFFRL_RANK_WAIT")
    try:
        return float(text or DEFAULT_WAIT)
    except ValueError:
        raise OffrlError(f'OFFRL_RANK_WAIT is "{text}". Set it to a number of seconds, or unset it.') from None


def _join(folder: str) -> tuple[Ranks, dist.Store | None]:
    """Return the ranks that share `folder` and their store, or else `ALONE` and None."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    store = _find_others(folder, rank, size)
    if store is None:
        return ALONE, None

    ranks = Ranks(rank, size, store)
    if not _is_on_shared_storage(folder, ranks):
        notify(f"Training alone, because {folder} is not the same folder for all ranks. To share a run, share that.")
        ranks.close()
        return ALONE, None
    return ranks, store


def _find_others(folder: str, rank: int, size: int) -> dist.Store | None:
    """Return a store for this call only, if every rank has come with `folder`."""
    try:
        store = _connect(rank)
        call = _next_call(store, rank)
        store.set(f"{call}/folder/{rank}", folder)

        timeout = _seconds_to_wait()
        if rank != 0 and _read_verdict(store, call - 1) == _Verdict.TOGETHER:
            timeout = math.inf  # this script trains together, and rank 0 may be busy with the last run's results
        if _await_verdict(store, call, size, timeout) == _Verdict.TOGETHER:
            return dist.PrefixStore(str(call), store)
        _take_alone(store, folder, rank)
    except dist.DistError as error:
        notify(f"Training alone, because torchrun does not answer: {str(error).splitlines()[0]}")
    return None


def _next_call(store: dist.Store, rank: int) -> int:
    """Give this rank's call a number.

    Skip any at which the others gave up waiting for it, as they have gone on since.
    """
    while True:
        call = store.add(f"calls/{rank}", 1)
        if _read_verdict(store, call) != _Verdict.ABSENT:
            return call


def _await_verdict(store: dist.Store, call: int, size: int, timeout: float) -> _Verdict:
    """Wait for the verdict on a call. The first rank that can tell decides for all."""
    # It polls, because Store.wait returns only when all of its keys are set, and here any one of several may decide.
    start = time.monotonic()
    note_after = _seconds_to_wait() if timeout == math.inf else math.inf
    key = f"{call}/verdict"
    while (verdict := _read_verdict(store, call)) is None:
        someone_exited = store.check(["exited"])  # before the folders are read, as that rank may have named its own
        waited = time.monotonic() - start
        folders = _read_folders(store, call, size)

        if len(set(folders)) > 1:
            _set_once(store, key, _Verdict.APART)
        elif len(folders) == size:
            _set_once(store, key, _Verdict.TOGETHER)
        elif someone_exited:
            _set_once(store, key, _Verdict.ABSENT)
        elif waited < timeout:
            if waited > note_after:
                notify("Still waiting for the other ranks. If they make no such call, set OFFRL_RANK_WAIT=0 around it.")
                note_after = math.inf
            time.sleep(min(SHORTEST_POLL + waited / 10, LONGEST_POLL))
        elif _set_once(store, key, _Verdict.ABSENT) == _Verdict.ABSENT:
            notify(
                f"Training alone, because only {len(folders)} of torchrun's {size} ranks came within {timeout:g} s. "
                "Set OFFRL_RANK_WAIT to more seconds to wait longer, or to 0 to train alone at once."
            )
    return verdict


def _read_verdict(store: dist.Store, call: int) -> _Verdict | None:
    key = f"{call}/verdict"
    return _Verdict(store.get(key).decode()) if store.check([key]) else None


def _read_folders(store: dist.Store, call: int, size: int) -> list[bytes]:
    """Return the folder of each rank that has come to this call so far."""
    keys = [f"{call}/folder/{rank}" for rank in range(size)]
    return [store.get(key) for key in keys if store.check([key])]


def _set_once(store: dist.Store, key: str, value: str) -> str:
    """Set a key unless another rank has done so, and return the value that it then has."""
    return store.compare_set(key, "", value).decode()


def _take_alone(store: dist.Store, folder: str, rank: int) -> None:
    """Claim `folder` for this rank. A rank that missed the others must not train their run again, or replace it."""
    owner = int(_set_once(store, f"alone/{folder}", str(rank)))
    if owner != rank:
        raise OffrlError(
            f"Rank {owner} has taken {folder} alone, because the ranks did not come to it together. Raise "
            "OFFRL_RANK_WAIT if they arrive far apart, and set it to 0 around calls that not all ranks make."
        )


def _is_on_shared_storage(folder: str, ranks: Ranks) -> bool:
    """Say whether all ranks find a token that rank 0 leaves beside `folder`, as machines may each have their own."""
    with ExitStack() as stack:
        own_token = None
        if ranks.leads:
            with suppress(OSError):  # writing the run will say what is wrong
                nearest_parent = next(filter(Path.is_dir, Path(folder).parents), Path(folder))
                own_token = stack.enter_context(tempfile.NamedTemporaryFile(dir=nearest_parent, prefix=".shared-")).name

        token = ranks.gather(own_token)[0]
        is_missing = token is not None and not files.wait_until(Path(token).exists)
        return not ranks.any(is_missing)


@cache
def _connect(rank: int) -> dist.Store:
    """Connect to torchrun's store, once in a process. Each restart of the job gets keys of its own."""
    # Not dist.rendezvous("env://"): where rank 0 hosts the store, that blocks until every rank has connected.
    server = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=timedelta(seconds=DEFAULT_WAIT),
        wait_for_workers=False,
        multi_tenant=True,
    )
    store = dist.PrefixStore(f"offrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)

    @atexit.register
    def announce_exit() -> None:
        if os.getsid(0) == os.getpid():  # else the rank is a shell script, whose next command may come too
            with suppress(dist.DistError):
                store.set("exited", "")

    return store
