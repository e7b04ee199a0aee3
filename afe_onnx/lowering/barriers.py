"""Keep a runtime's optimizer from changing a Q/DQ model. Nothing here changes a value.

onnxruntime quantizes any float product that stands between Q/DQ pairs, and fuses any other
operator there, whether or not its integer kernel is right. It also moves pairs through layout
operators, and from opset 21 on then fails to load signed ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from onnx import TensorProto

from afe_onnx.analysis.ops import BARE_PRODUCTS, DENSE_PRODUCTS, MOVES, PRODUCTS
from afe_onnx.ir.graph import Node, Operand, Tensor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.plan import Place, Plan
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.target import Target

_SEEN_THROUGH = MOVES | {"Add", "Clip", "MaxPool", "Relu"}
_TYPED_PAIRS = 21  # the opset from which a pair that onnxruntime adds names its type


def separated_inputs(plan: Plan, target: Target) -> Iterator[Operand]:
    """The inputs of float nodes that must not be seen to come from a DequantizeLinear."""
    fussy = [op for row in target.kernels if row.lacks for op in row.ops]
    for node in plan.graph.nodes_of(*dict.fromkeys([*PRODUCTS, *fussy])):
        if (node, 0) not in plan.operands and _is_dequantized(node.inputs[0], plan):
            yield node, 0


def unshared_pairs(plan: Plan) -> Iterator[tuple[Operand, Grid]]:
    """The signed second inputs of products that need a Q/DQ pair which nothing else reads.

    On x86 onnxruntime makes such a pair unsigned, as it does that of the first input. Without
    VNNI, unsigned times signed integers would saturate.
    """
    for node in plan.graph.nodes_of(*DENSE_PRODUCTS):
        tensor, grid = node.inputs[1], plan.grid((node, 1))
        is_shared = tensor.is_activation and len(tensor.uses) > 1 and (node, 1) in plan.operands
        if is_shared and grid and grid.element == TensorProto.INT8:
            yield (node, 1), grid


def separated_results(plan: Plan) -> Iterator[Tensor]:
    """The float results of integer products that must not be seen to lead where they do."""
    for node in plan.graph.nodes_of(*DENSE_PRODUCTS):
        if (node, 0) in plan.operands and (_is_misfused(node, plan) or _is_widened(node, plan)):
            yield node.output


def _is_misfused(product: Node, plan: Plan) -> bool:
    def next_of(tensor: Tensor, *ops: str) -> Tensor | None:
        is_next = tensor not in plan.grids and len(tensor.uses) == 1 and tensor.readers[0].op in ops
        return tensor.readers[0].output if is_next else None

    # With its Add a MatMul becomes a Gemm, between new Reshapes.
    gemm = next_of(product.output, "Add") if product.op in BARE_PRODUCTS else product.output
    if gemm is None:
        return False
    if product.op in BARE_PRODUCTS and _is_at_risk(plan.grid((product, 0)), plan):
        return True
    # Ahead of a Relu that nothing rounds, a Gemm becomes a float kernel.
    clipped = next_of(gemm, "Relu", "Clip")
    return (
        clipped is not None
        and clipped not in plan.grids
        and plan.runs_at(product) is Precision.INT8
    )


def _is_widened(product: Node, plan: Plan) -> bool:
    """Whether a 16-bit QuantizeLinear comes next, which would keep the product from fusing."""
    tensor = product.output
    if plan.runs_at(product) is not Precision.INT8:
        return False
    while not (grid := plan.grids.get(tensor)):
        grids = [plan.grids[operand] for operand in tensor.uses if operand in plan.grids]
        if grids or len(tensor.uses) != 1 or tensor.readers[0].op not in _SEEN_THROUGH:
            return any(grid.storage_bits == 16 for grid in grids)
        tensor = tensor.readers[0].output
    return grid.storage_bits == 16


def _is_dequantized(tensor: Tensor, plan: Plan) -> bool:
    while tensor not in plan.grids and (node := tensor.producer):
        if (node, 0) in plan.grids and node.op in MOVES:
            return True
        if node.op not in _SEEN_THROUGH or node.op == "Add":
            return node.op == "DequantizeLinear"
        tensor = node.inputs[0]
    return tensor in plan.grids


def _is_at_risk(grid: Grid | None, plan: Plan) -> bool:
    is_signed = grid is not None and grid.low < 0 and grid.storage_bits == 8
    return is_signed and plan.graph.opset >= _TYPED_PAIRS


def moved_results(plan: Plan, target: Target) -> dict[Place, Grid]:
    """The results of layout operators that need the pair that onnxruntime would get wrong."""
    found: dict[Place, Grid] = {}
    moved: dict[Tensor, Grid] = {}
    for node in plan.graph.nodes:
        if node.op not in target.operators.layout or not node.inputs[0].is_activation:
            continue
        if grid := plan.grid((node, 0)) or moved.get(node.inputs[0]):
            for result in (t for t in node.outputs if t.type == node.inputs[0].type):
                moved[result] = grid
                # It aborts where it moves a pair to a tensor that a subgraph reads.
                if _is_at_risk(grid, plan) or any(
                    r.scope is not node.scope for r in result.readers
                ):
                    found[result] = grid
    return found


def unsigned_twins(plan: Plan, target: Target) -> dict[Place, Grid]:
    """Unsigned forms of the signed 8-bit grids that have several readers.

    On x86 onnxruntime makes signed integers unsigned by itself, but only for a single reader.
    It then leaves an activation's neighbours in float, and may fail to load a weight.
    """
    readers: Counter[Grid] = Counter()
    for node in plan.graph.nodes_of(*PRODUCTS):
        if node.inputs[1].is_static and (node, 1) in plan.grids:
            readers[plan.grids[node, 1]] += 1
    if target.quantization.activations == "asymmetric":  # but MCT's holders may be signed
        readers.update({plan.grids[t]: len(t.uses) for t in plan.held if t.is_activation})
    twins = {g: g.unsigned() for g, n in readers.items() if n > 1 and g.element == TensorProto.INT8}
    return {place: twins[grid] for place, grid in plan.grids.items() if grid in twins}
