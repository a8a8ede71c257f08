"""Writes a policy as a file that runs without offrl."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from offrl import files
from offrl.data.export import check_export
from offrl.data.schema import spaces
from offrl.data.schema.encoding import NO_LABEL
from offrl.data.store.writer import check_outside_stores
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.models.gaps import Gaps
from offrl.models.loading import load_model
from offrl.models.ranges import load_ranges
from offrl.runs.folder import RunFolder
from offrl.runs.run import Run, open_folder
from offrl.shipping import agreement, formats
from offrl.shipping.graph import Graph
from offrl.shipping.predict import check_takes_rows

MOST_CAUSE_CHARACTERS = 200


def export(
    run: Run | PathLike,
    out: PathLike,
    *,
    checkpoint: str | int = "last",
    raw: bool = False,
    overwrite: bool = False,
    **parts: Any,
) -> dict[str, Any]:
    """Write a run's greedy policy as ONNX (`.onnx`), a `torch.export` program (`.pt2`), or both into any other `out`.

    The graph takes a batch of raw observations, and a mask if the policy has masks. It gives the action, then Q-values
    or probabilities where the learner has them. A policy's state goes in as `state.NAME`, and comes back as
    `next_state.NAME`. Random numbers that it draws go in as `draw.N`. Nothing is written unless each file agrees
    with the policy.

    With `raw`, an ONNX file takes the log's own columns, labels and gaps, answers in its labels, and also says which
    rows are `unfamiliar`.

    Return the `inputs`, the `outputs`, and under `files` how closely each agreed. `parts` are as for `load_policy`.
    """
    files.check_writable(out)
    folder = open_folder(run)
    out = Path(out)
    if raw and out.suffix.lower() != ".onnx":
        raise OffrlError(f"Only ONNX can take text, so with --raw the output cannot be {out}. End its name in .onnx.")
    is_folder = out.suffix.lower() not in formats.WRITERS
    paths = [out / f"policy{suffix}" for suffix in formats.WRITERS] if is_folder else [out]
    _check_out(out, paths, overwrite)
    if any(path.suffix.lower() == ".onnx" for path in paths):
        formats.require_onnx()

    number = folder.checkpoints.find(checkpoint)
    reference = load_model(folder, number, parts)
    if raw:
        check_takes_rows(reference, folder, "export --raw")
    graph = Graph(load_model(folder, number, parts))  # a second copy, as `drop_unused` alters it
    graph.lift_draws()
    state = agreement.random_state(reference, agreement.EXAMPLE_ROWS, graph.draws)
    example = tuple(torch.tensor(state[name]) for name in graph.inputs)
    description = _description(graph, state, number)

    contents = {}
    checks = []
    with _explain_failure(folder), formats.quietly():
        graph.drop_unused(example)
        program = formats.trace(graph, example)
        for path in paths:
            write = formats.WRITERS[path.suffix.lower()]
            contents[path], exported = write(program, description)
            closeness = agreement.check(exported, reference, path)
            if raw:
                from offrl.shipping.raw import with_raw_columns  # imports onnx, which is optional

                ranges = load_ranges(folder.path, reference)
                contents[path], description = with_raw_columns(contents[path], description, graph, ranges, path)
            checks.append({"path": str(path), "bytes": len(contents[path]), **closeness})

    with files.sole_writer(out):
        _check_out(out, paths, overwrite)  # again, as another process may have written it meanwhile
        with files.drafting(out) as draft:
            if is_folder:
                draft.mkdir()
                for path, content in contents.items():
                    (draft / path.name).write_bytes(content)
            else:
                draft.write_bytes(contents[out])
    return {"files": checks} | {name: description[name] for name in ("checkpoint", "inputs", "outputs")}


def _check_out(out: Path, paths: list[Path], overwrite: bool) -> None:
    """Raise unless `out` may be written. It is either the only one of `paths`, or the folder that holds them."""
    if paths == [out]:
        check_export(out, "policy", overwrite)
        return
    check_outside_stores(out)
    if Path.cwd().is_relative_to(out.resolve()):  # a folder is put in place by renaming
        raise OffrlError(f"The output cannot be {out}, because you are working in it. Name a new folder or a file.")
    if out.exists() and not (out.is_dir() and set(out.iterdir()) <= set(paths)):
        raise OffrlError(f"{out} is not an exported policy, so offrl will not replace it. Choose another name.")
    if any(path.exists() for path in paths) and not overwrite:
        raise OffrlError(f"{out} exists. Choose another name, or pass --overwrite to replace it.")


@contextmanager
def _explain_failure(folder: RunFolder) -> Iterator[None]:
    """Turn an exporter's error into a short one that says what to do."""
    try:
        yield
    except OffrlError:
        raise
    except Exception as error:  # the exporters and onnxruntime share no narrower class
        first_line = str(error.__cause__ or error).strip().partition("\n")[0]
        cause = textwrap.shorten(first_line, MOST_CAUSE_CHARACTERS).rstrip(".")
        raise OffrlError(
            f"Cannot export {folder.path}: {cause}. Modules of your own must suit torch.export: "
            "no branching on a tensor's values or on the batch size, and for ONNX, only operations that it has."
        ) from error


def _description(graph: Graph, state: spaces.Columns, checkpoint: int) -> dict[str, Any]:
    """Return all that a server needs to know. docs/shipping.md is the reference."""

    def signature(columns: spaces.Columns) -> list[dict[str, Any]]:
        return [
            {"name": name.replace("/", "."), "dtype": str(part.dtype), "shape": ["batch", *part.shape[1:]]}
            for name, part in columns.items()
        ]

    model = graph.model
    schema = {name: part for name, part in model.schema.to_json().items() if name != "has_propensity"}
    gaps = Gaps(model.schema)
    markers = {name.replace("/", "."): gaps.marker(name) for name in state}
    missing = {name: "NaN" if math.isnan(marker) else marker for name, marker in markers.items() if marker is not None}
    initial_state = {f"state.{name}": value.tolist() for name, value in model.initial_state.items()}
    return {
        "format_version": 1,
        "offrl": version("offrl"),
        "algo": model.algorithm.name,
        "checkpoint": checkpoint,
        "inputs": signature(state),
        "outputs": signature(graph.answer(state)),
        "missing": missing,  # by input, the value to pass for a gap
        "new_label": NO_LABEL if NO_LABEL in missing.values() else None,
        "frame_stack": model.settings.frame_stack,
        "initial_state": initial_state if model.keeps_state else {},
        "draws": {name.replace("/", "."): draw.distribution for name, draw in graph.draws.items()},
        **schema,
    }
