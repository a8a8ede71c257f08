"""Turns a traced policy into the bytes of a file.

Each of the `WRITERS` also loads those bytes again and returns a function that runs them, so that they can be checked.
"""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch.export import ExportedProgram

from offrl.errors import OffrlError, missing_extra

if TYPE_CHECKING:
    import onnx

Runner: TypeAlias = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
OPSET = 18
_LOG_ONLY_FATAL = 4  # a severity level of onnxruntime


def require_onnx() -> None:
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]
    if missing:
        raise missing_extra("Writing ONNX needs more packages; a .pt2 file does not", " ".join(missing), "onnx")


@contextmanager
def quietly() -> Iterator[None]:
    """Silence PyTorch's exporters, which print, log and warn about their own workings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def trace(graph: torch.nn.Module, example: tuple[torch.Tensor, ...]) -> ExportedProgram:
    """Trace the graph for batches of any size."""
    batch = torch.export.Dim("batch", min=1)
    program = torch.export.export(graph, example, dynamic_shapes=(tuple({0: batch} for _ in example),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the paths of the exporting machine
    return program


def to_pt2(program: ExportedProgram, description: dict[str, Any]) -> tuple[bytes, Runner]:
    """Save the program without any pickle, and with the description as its extra file `offrl.json`."""
    file = io.BytesIO()
    example = program.example_inputs
    program.example_inputs = None  # they would be pickled
    torch.export.save(program, file, extra_files={"offrl.json": json.dumps(description)})
    program.example_inputs = example

    with zipfile.ZipFile(file) as archive:
        configs = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("_config.json")]
    pickled = [name for config in configs for name, entry in config["config"].items() if entry["use_pickle"]]
    if pickled:
        raise OffrlError(f'"{pickled[0]}" could only be saved as a pickle. Make it a plain tensor.')

    content = file.getvalue()
    module = torch.export.load(io.BytesIO(content)).module()
    return content, lambda inputs: [part.numpy(force=True) for part in module(*map(torch.tensor, inputs))]


def to_onnx(program: ExportedProgram, description: dict[str, Any]) -> tuple[bytes, Runner]:
    """Convert the program to ONNX, with the description as its metadata entry `offrl`."""
    inputs = [entry["name"] for entry in description["inputs"]]
    outputs = [entry["name"] for entry in description["outputs"]]
    content = onnx_bytes(onnx_model(program, inputs, outputs), description)
    return content, onnx_runner(content)


def onnx_model(program: ExportedProgram, inputs: list[str], outputs: list[str]) -> "onnx.ModelProto":
    exported = torch.onnx.export(program, input_names=inputs, output_names=outputs, opset_version=OPSET, verbose=False)
    assert exported is not None
    proto = exported.model_proto
    _tidy_onnx(proto.graph)
    return proto


def onnx_bytes(proto: "onnx.ModelProto", description: dict[str, Any]) -> bytes:
    import onnx

    onnx.helper.set_model_props(proto, {"offrl": json.dumps(description)})
    content = proto.SerializeToString()
    onnx.checker.check_model(content)
    return content


def onnx_runner(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    inputs = [value.name for value in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(inputs, arrays, strict=True)))


def _tidy_onnx(graph: "onnx.GraphProto") -> None:
    """Name the batch axis `batch`, and remove the exporter's notes for debugging."""
    values = [*graph.input, *graph.output, *graph.value_info]
    generated_name = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in values:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == generated_name:
                axis.dim_param = "batch"
    for part in [graph, *graph.node, *values]:
        part.ClearField("metadata_props")


WRITERS = {".pt2": to_pt2, ".onnx": to_onnx}
