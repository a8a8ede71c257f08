"""Wraps an ONNX policy so that it takes a log's own columns, and answers in the log's labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper, numpy_helper

from offrl.data.schema import spaces
from offrl.data.schema.encoding import NO_LABEL, Field
from offrl.data.schema.schema import Schema
from offrl.data.tables.raw_rows import mask_columns
from offrl.data.tables.writing import feature_table
from offrl.files import PathLike
from offrl.models.ranges import Ranges
from offrl.shipping import agreement, formats
from offrl.shipping.answers import rename_clashes
from offrl.shipping.graph import Graph
from offrl.shipping.intake import NEW_LABEL, Intake

# These go before the names inside the graph, which no column's name may then be mistaken for.
INTAKE = "offrl:intake:"
POLICY = "offrl:policy:"
ML_OPSET = helper.make_opsetid("ai.onnx.ml", 2)  # has LabelEncoder


def with_raw_columns(
    plain: bytes, description: dict[str, Any], graph: Graph, ranges: Ranges | None, path: PathLike
) -> tuple[bytes, dict[str, Any]]:
    """Return the new file and its description, once it is seen to answer as the `plain` one does."""
    schema = graph.model.schema
    intake = Intake(graph, ranges)
    policy = onnx.load_from_string(plain)
    passed_on = policy.graph.input[len(schema.observed()) :]  # random numbers
    own_names = [*(value.name for value in (*passed_on, *policy.graph.output)), "unfamiliar"]
    names = rename_clashes([field.name for field in intake.fields], own_names)

    joined = _joined(intake, policy)
    inputs = [_column_input(name, field) for name, field in zip(names, intake.fields, strict=True)]
    first = [_reader(name, field, place) for place, (name, field) in enumerate(zip(names, intake.fields, strict=True))]
    first += [_identity(value.name, POLICY + value.name) for value in passed_on]
    last = [node for value in policy.graph.output for node in _writer(value.name, schema)]
    last.append(_identity(f"{INTAKE}unfamiliar", "unfamiliar"))
    outputs = [_output(value, schema) for value in policy.graph.output]
    outputs.append(helper.make_tensor_value_info("unfamiliar", TensorProto.BOOL, ["batch"]))

    nodes = [*first, *joined.graph.node, *last]
    whole = helper.make_graph(nodes, "policy", [*inputs, *passed_on], outputs, joined.graph.initializer)
    proto = helper.make_model(whole, opset_imports=[*policy.opset_import, ML_OPSET], ir_version=policy.ir_version)
    missing = {name: "NaN" if field.size else "" for name, field in zip(names, intake.fields, strict=True)}
    description = description | {"inputs": _signature(whole.input), "outputs": _signature(whole.output)}
    description |= {"raw": True, "missing": missing, "new_label": None}
    content = formats.onnx_bytes(proto, description)
    _check(content, plain, graph, intake, path)
    return content, description


def _joined(intake: Intake, policy: onnx.ModelProto) -> onnx.ModelProto:
    """Feed the policy from the intake, whose inputs are named by their places."""
    shapes = [(agreement.EXAMPLE_ROWS, *_row_shape(field)) for field in intake.fields]
    dtypes = [torch.float64 if field.size else torch.int64 for field in intake.fields]
    example = tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    outputs = [name.replace("/", ".") for name in intake.outputs]
    front = formats.onnx_model(formats.trace(intake, example), list(map(str, range(len(example)))), outputs)
    links = [(INTAKE + name, POLICY + name) for name in outputs[:-1]]
    return compose.merge_models(compose.add_prefix(front, INTAKE), compose.add_prefix(policy, POLICY), links)


def _row_shape(field: Field) -> list[int]:
    return [field.width] if field.width else []


def _column_input(name: str, field: Field) -> onnx.ValueInfoProto:
    kind = TensorProto.DOUBLE if field.size else TensorProto.STRING
    return helper.make_tensor_value_info(name, kind, ["batch", *_row_shape(field)])


def _identity(source: str, target: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [target])


def _reader(name: str, field: Field, place: int) -> onnx.NodeProto:
    if field.size:
        return _identity(name, f"{INTAKE}{place}")
    ids = {"": NO_LABEL} | field.seen_labels()
    table: dict[str, Any] = {"keys_strings": [*ids], "values_int64s": [*ids.values()], "default_int64": NEW_LABEL}
    return helper.make_node("LabelEncoder", [name], [f"{INTAKE}{place}"], domain=ML_OPSET.domain, **table)


def _labels(schema: Schema) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a table of what the log calls its actions, and the row at which each part's ids begin in it."""
    encoding = schema.encoding
    if encoding and encoding.choices:
        table = encoding.logged_actions(np.arange(len(encoding.choices)))
        return _as_onnx_type(table), np.array(0)
    if encoding and encoding.levels:
        table = np.array([value for values in encoding.levels for value in values])
        return _as_onnx_type(table), np.cumsum([0, *map(len, encoding.levels[:-1])])
    return None


def _as_onnx_type(values: np.ndarray) -> np.ndarray:
    """Make all values text if some are."""
    return values.astype(str).astype(object) if values.dtype.kind in "OU" else values


def _writer(name: str, schema: Schema) -> Iterator[onnx.NodeProto]:
    labels = _labels(schema) if name == "action" else None
    if labels is None:
        yield _identity(POLICY + name, name)
        return
    for part, values in zip(("offrl:labels", "offrl:starts"), labels, strict=True):
        yield helper.make_node("Constant", [], [part], value=numpy_helper.from_array(values))
    yield helper.make_node("Add", [POLICY + name, "offrl:starts"], ["offrl:rows"])
    yield helper.make_node("Gather", ["offrl:labels", "offrl:rows"], [name])


def _output(plain: onnx.ValueInfoProto, schema: Schema) -> onnx.ValueInfoProto:
    labels = _labels(schema) if plain.name == "action" else None
    if labels is None:
        return plain
    table, starts = labels
    shape = ["batch", *starts.shape, *table.shape[1:]]
    return helper.make_tensor_value_info(plain.name, helper.np_dtype_to_tensor_dtype(table.dtype), shape)


def _signature(values: Any) -> list[dict[str, Any]]:
    entries = []
    for value in values:
        tensor = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = ["batch", *(axis.dim_value for axis in tensor.shape.dim[1:])]
        entries.append({"name": value.name, "dtype": "string" if dtype.kind == "O" else str(dtype), "shape": shape})
    return entries


def _check(content: bytes, plain: bytes, graph: Graph, intake: Intake, path: PathLike) -> None:
    """Give both files the same made-up rows, each in its own terms."""
    schema = graph.model.schema
    rows = max(agreement.BATCH_SIZES)
    state = agreement.random_state(graph.model, rows, graph.draws)
    state = {name: state[name].astype(dtype) for name, dtype in graph.dtypes.items()}
    if schema.has_mask:
        state["action_mask"][:, 0] |= ~state["action_mask"].any(axis=1)  # the two files differ where none is allowed
    expected = formats.onnx_runner(plain)(list(state.values()))
    columns = _as_columns(schema, state, intake.fields)
    *found, _ = formats.onnx_runner(content)([*columns, *(state[name] for name in graph.draws)])
    for name, own, other in zip(graph.outputs, found, expected, strict=True):
        if name == "action" and schema.encoding and _labels(schema):
            other = _as_onnx_type(schema.encoding.logged_actions(other))
        if not (np.allclose(own, other, agreement.TOLERANCE) if own.dtype.kind == "f" else np.array_equal(own, other)):
            raise agreement.disagreement(path, name, rows, "differs when it is given the log's columns")


def _as_columns(schema: Schema, state: spaces.Columns, fields: list[Field]) -> Iterator[np.ndarray]:
    cells = {name: column.to_pylist() for name, column in feature_table(schema, state).items()}
    cells |= mask_columns(schema, state)
    for field in fields:
        values = cells[field.name]
        yield np.array(values, float) if field.size else np.array([value or "" for value in values], object)
