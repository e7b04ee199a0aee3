"""Integer inputs and outputs: the program does the model's first and last rounding itself."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from onnx import TensorProto

from afe_onnx.errors import ModelError
from afe_onnx.frontend.index import index_model
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.model import Model
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import FLOAT32, element_of
from afe_onnx.ir.weight import dtype_of

IO_KEY = "afe.io_grids"  # in the model's metadata: the grid of each integer input and output


def with_integer_io(model: Model) -> Model:
    """The model without its inputs' QuantizeLinear and its outputs' DequantizeLinear nodes."""
    graph = index_model(model)
    rewrite, grids = Rewrite(graph), {}
    for tensor in (t for t in graph.inputs if t.type == FLOAT32):
        if [reader.op for reader in tensor.readers] == ["QuantizeLinear"]:
            grids[tensor.name] = _grid_of(node := tensor.readers[0])
            rewrite.bypass(node)
            rewrite.retype(tensor.name, element_of(node.output.type))
    for index, tensor in enumerate(graph.main.outputs):
        if (maker := tensor.producer) and maker.op == "DequantizeLinear" and tensor.is_activation:
            grids[tensor.name] = _grid_of(maker)
            _put_behind(rewrite, index, "Identity", [maker.inputs[0].name], maker.inputs[0].type)
            if all(reader is graph.main.exit for reader in tensor.readers):
                rewrite.remove(maker)
    rewrite.edits.metadata[IO_KEY] = json.dumps(grids)
    return rewrite.finish()


def io_grids(model: Model) -> dict[str, dict[str, Any]]:
    """The `type`, `scale` and `zero_point` of each integer input and output."""
    try:
        return dict(json.loads(model.metadata.get(IO_KEY) or "{}"))
    except (ValueError, TypeError) as error:
        raise ModelError(f"the model's {IO_KEY} is damaged; convert it again") from error


def with_float_io(graph: Graph) -> Graph:
    """The same model for float samples, which it rounds as its program would."""
    if not (grids := io_grids(graph.model)):
        return graph
    rewrite = Rewrite(graph)
    for tensor in (t for t in [*graph.inputs, *graph.main.outputs] if t.name in grids):
        grid, dtype = grids[tensor.name], dtype_of(element_of(tensor.type))
        values = np.array(grid["scale"], np.float32), np.array(grid["zero_point"], dtype)
        inputs = [tensor.name, *(rewrite.add_weight("io_grid", value) for value in values)]
        if tensor.is_model_input:
            rewrite.redirect(tensor, rewrite.insert(tensor, "QuantizeLinear", inputs, "integers"))
            rewrite.retype(tensor.name, TensorProto.FLOAT)
        else:
            index = graph.main.outputs.index(tensor)
            if (maker := tensor.producer) and maker.op == "Identity":  # so that the pair is whole
                rewrite.bypass(maker)
            _put_behind(rewrite, index, "DequantizeLinear", inputs, FLOAT32)
    rewrite.edits.metadata[IO_KEY] = ""
    return index_model(rewrite.finish())


def _put_behind(rewrite: Rewrite, index: int, op: str, inputs: list[str], kind: str) -> None:
    """Let a new node make one of the model's outputs."""
    main = rewrite.graph.main
    tensor = main.outputs[index]
    name = rewrite.insert(tensor, op, inputs, f"{tensor.name}_io")
    rewrite.rewire((main.exit, index), name)
    rewrite.retype(name, element_of(kind))


def _grid_of(node: Node) -> dict[str, Any]:
    scale, zero_point = (tensor.weight.array() for tensor in node.inputs[1:] if tensor.weight)
    return {"type": zero_point.dtype.name, "scale": scale.item(), "zero_point": zero_point.item()}
