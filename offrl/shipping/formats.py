"""A traced policy as the bytes of a file, and those bytes as something to call."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import ExportedProgram

from offrl.errors import OffrlError, missing_extra
from offrl.shipping.graph import Graph

Runner: TypeAlias = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
OPSET = 18


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise missing_extra("Writing ONNX needs more packages; a .pt2 file does not", " ".join(missing), "onnx")


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch's exporters print, log and warn about their own workings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def trace(graph: Graph, example: tuple[torch.Tensor, ...]) -> ExportedProgram:
    batch = torch.export.Dim("batch", min=1)
    program = torch.export.export(graph, example, dynamic_shapes=(tuple({0: batch} for _ in example),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the paths of the exporting machine
    return program


def to_pt2(program: ExportedProgram, description: dict[str, Any]) -> tuple[bytes, Runner]:
    file, example = io.BytesIO(), program.example_inputs
    program.example_inputs = None  # they would be pickled
    torch.export.save(program, file, extra_files={"offrl.json": json.dumps(description)})
    program.example_inputs = example
    with zipfile.ZipFile(file) as archive:
        configs = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("_config.json")]
    if pickled := [name for config in configs for name, entry in config["config"].items() if entry["use_pickle"]]:
        raise OffrlError(f'"{pickled[0]}" could only be saved as a pickle. Make it a plain tensor.')
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda inputs: [part.numpy(force=True) for part in module(*map(torch.tensor, inputs))]


def to_onnx(program: ExportedProgram, description: dict[str, Any]) -> tuple[bytes, Runner]:
    import onnx
    import onnxruntime

    inputs, outputs = ([entry["name"] for entry in description[side]] for side in ("inputs", "outputs"))
    exported = torch.onnx.export(program, input_names=inputs, output_names=outputs, opset_version=OPSET, verbose=False)
    assert exported is not None
    proto = exported.model_proto
    graph = proto.graph
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in [*graph.input, *graph.output, *graph.value_info]:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == batch:
                axis.dim_param = "batch"
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.value_info]:
        part.ClearField("metadata_props")  # the exporter's notes for debugging
    onnx.helper.set_model_props(proto, {"offrl": json.dumps(description)})
    onnx.checker.check_model(content := proto.SerializeToString())

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda arrays: session.run(outputs, dict(zip(inputs, arrays, strict=True)))


WRITERS = {".pt2": to_pt2, ".onnx": to_onnx}
