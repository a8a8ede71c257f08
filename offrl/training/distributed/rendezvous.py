"""Finding out whether the ranks that torchrun started mean to train one run, and ending together if one fails.

Ranks train together if they all name the same run folder. They compare folders in torchrun's key-value store, where
nobody has to answer, because a script may as well give each rank a run of its own, or train on only one.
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
from functools import cache
from pathlib import Path
from typing import Any

from torch import distributed as dist

from offrl import files
from offrl.errors import DivergedError, OffrlError, OffrlWarning, notify
from offrl.training.distributed.ranks import ALONE, LostRankError, Ranks

PATIENCE = 60.0  # seconds to wait for the other ranks' calls
ECHOED = {kind.__name__: kind for kind in (DivergedError, KeyboardInterrupt)}  # any other failure is an OffrlError
_ECHO = "Another rank reports this too."
_current: ContextVar[tuple[str, Ranks] | None] = ContextVar("meeting", default=None)

if "TORCHELASTIC_RUN_ID" in os.environ:  # tells the processes that a rank starts, such as a sweep's, from the rank
    os.environ.setdefault("_OFFRL_RANK_PID", str(os.getpid()))


@contextmanager
def rendezvous(run: object) -> Iterator[Ranks]:
    """The ranks that work on the folder `run`. They leave together, and if one raises then all do.

    Within it, the same folder gives the same ranks, and another one, as from a callback, is this process's alone.
    """
    if not _is_a_rank() or not isinstance(run, str | os.PathLike):
        yield ALONE
        return
    folder = os.path.realpath(run)
    if outer := _current.get():
        yield outer[1] if outer[0] == folder else ALONE
        return
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = _find_others(folder, rank, size)
    ranks = Ranks(rank, size, store) if store else ALONE
    if store and not _is_on_shared_storage(folder, ranks):
        notify(f"Training alone, because {folder} is not the same folder for all ranks. To share a run, share that.")
        ranks.close()
        store, ranks = None, ALONE
    token = _current.set((folder, ranks))
    try:
        with warnings.catch_warnings():
            if not ranks.leads:
                warnings.simplefilter("ignore", OffrlWarning)
            yield ranks
        ranks.any(False)  # rank 0 has finished writing
    except BaseException as error:
        if store:
            _share_failure(store, rank, error)
        raise
    finally:
        _current.reset(token)
        ranks.close()


def is_echo(error: BaseException) -> bool:
    """Whether another rank failed first, so that a command can leave the message to that one."""
    return _ECHO in getattr(error, "__notes__", ())


def _share_failure(store: Any, rank: int, error: BaseException) -> None:
    """Post `error` if it is the first. If it only follows from the first, raise that in its place."""
    kind = type(error).__name__
    own = [rank, kind, str(error) if isinstance(error, OffrlError | KeyboardInterrupt) else f"{kind}: {error}"]
    try:
        first, kind, message = json.loads(store.compare_set("failure", "", json.dumps(own)))
    except dist.DistError:  # torchrun itself is gone
        return
    if first != rank and isinstance(error, LostRankError):
        echo = ECHOED.get(kind, OffrlError)(f"On rank {first}: {message}")
        echo.add_note(_ECHO)
        raise echo from None
    if first != rank:
        error.add_note(_ECHO)


def _is_a_rank() -> bool:
    """Other launchers set RANK and WORLD_SIZE too, and a rank's child processes inherit all of its variables."""
    return (
        {"TORCHELASTIC_RUN_ID", "RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        and os.environ.get("WORLD_SIZE", "1") != "1"
        and os.environ.get("_OFFRL_RANK_PID") == str(os.getpid())
        and multiprocessing.parent_process() is None
        and _patience() > 0
    )


def _patience() -> float:
    text = os.environ.get("OFFRL_RANK_WAIT")
    try:
        return float(text or PATIENCE)
    except ValueError:
        raise OffrlError(f'OFFRL_RANK_WAIT is "{text}". Set it to a number of seconds, or unset it.') from None


def _find_others(folder: str, rank: int, size: int) -> Any:
    """A store for this call only, if every rank has come with `folder`."""
    try:
        store = _connect(rank)
        while _verdict(store, call := store.add(f"calls/{rank}", 1)) == "absent":
            pass  # others gave up waiting for this rank there, and have gone on to their next call
        store.set(f"{call}/folder/{rank}", folder)
        # In a script that is known to train together, rank 0 may be busy with the last run's results.
        patience = math.inf if rank and _verdict(store, call - 1) == "together" else _patience()
        if (verdict := _await_verdict(store, call, size, patience)) != "together":
            _take_alone(store, folder, rank)
    except dist.DistError as error:
        notify(f"Training alone, because torchrun does not answer: {str(error).splitlines()[0]}")
        return None
    return dist.PrefixStore(str(call), store) if verdict == "together" else None


def _take_alone(store: Any, folder: str, rank: int) -> None:
    """A rank that missed the others must not train their run again, or replace it."""
    if (first := int(store.compare_set(f"alone/{folder}", "", str(rank)))) != rank:
        raise OffrlError(
            f"Rank {first} has taken {folder} alone, because the ranks did not come to it together. Raise "
            "OFFRL_RANK_WAIT if they arrive far apart, and set it to 0 around calls that not all ranks make."
        )


def _is_on_shared_storage(folder: str, ranks: Ranks) -> bool:
    """Machines may each have a folder of that name. Rank 0 leaves a token beside it, for the others to find."""
    with ExitStack() as stack:
        token = None
        with suppress(OSError):  # writing the run will say what is wrong
            if ranks.leads:
                place = next(filter(Path.is_dir, Path(folder).parents), Path(folder))
                token = stack.enter_context(tempfile.NamedTemporaryFile(dir=place, prefix=".shared-")).name
        token = ranks.gather(token)[0]
        return not ranks.any(token is not None and not files.comes_true(Path(token).exists))


def _await_verdict(store: Any, call: int, size: int, patience: float) -> str:
    """The first rank that can tell decides for all: "together", "apart", or "absent" if some rank does not come."""
    keys, start = [f"{call}/folder/{rank}" for rank in range(size)], time.monotonic()
    has_told = False
    while not (verdict := _verdict(store, call)):
        someone_exited, waited = store.check(["exited"]), time.monotonic() - start
        folders = [store.get(key) for key in keys if store.check([key])]
        if len(set(folders)) > 1 or len(folders) == size:
            store.compare_set(f"{call}/verdict", "", "apart" if len(set(folders)) > 1 else "together")
        elif someone_exited:
            store.compare_set(f"{call}/verdict", "", "absent")
        elif waited < patience:
            if patience == math.inf and waited > _patience() and not has_told:
                notify("Still waiting for the other ranks. If they make no such call, set OFFRL_RANK_WAIT=0 around it.")
                has_told = True
            time.sleep(min(0.002 + waited / 10, 0.5))
        elif store.compare_set(f"{call}/verdict", "", "absent") == b"absent":
            notify(
                f"Training alone, because only {len(folders)} of torchrun's {size} ranks came within {patience:g} s. "
                "Set OFFRL_RANK_WAIT to more seconds to wait longer, or to 0 to train alone at once."
            )
    return verdict


def _verdict(store: Any, call: int) -> str:
    return store.get(f"{call}/verdict").decode() if store.check([f"{call}/verdict"]) else ""


@cache
def _connect(rank: int) -> Any:
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    timeout = timedelta(seconds=PATIENCE)
    server = dist.TCPStore(*address, is_master=hosts, timeout=timeout, wait_for_workers=False, multi_tenant=True)
    store = dist.PrefixStore(f"offrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)

    @atexit.register
    def say_so() -> None:
        if os.getsid(0) == os.getpid():  # else the rank is a shell script, whose next command may come too
            with suppress(dist.DistError):
                store.set("exited", "")

    return store
