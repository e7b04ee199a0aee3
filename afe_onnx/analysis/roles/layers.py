"""Sort a graph's nodes into the kinds of layer that roles are made of."""

from __future__ import annotations

from typing import NamedTuple

from afe_onnx.analysis.composites import Kind, composites
from afe_onnx.analysis.composites.composite import operands, sole_user
from afe_onnx.analysis.flow import Flow
from afe_onnx.analysis.linear import axes_of
from afe_onnx.analysis.ops import (
    ALL_PRODUCTS,
    ATTENTIONS,
    CONVOLUTIONS,
    FUSED_GELUS,
    INTEGER_PRODUCTS,
    MATRIX_PRODUCTS,
    NORMS,
    RECTIFIERS,
    SATURATING,
    UPSAMPLING,
    contrib,
)
from afe_onnx.analysis.walks import scalar
from afe_onnx.ir.graph import Graph, Node, Tensor

COPIES = ("Cast", "CastLike", "Dropout", "Identity")
FUSED_ATTENTION = (
    *(*ATTENTIONS, *contrib("DecoderAttention DecoderMaskedMultiHeadAttention")),
    *contrib("PackedMultiHeadAttention SparseAttention"),
)
FUSED_EMBEDDING = contrib("EmbedLayerNormalization")
FUSED_FEED_FORWARD = contrib("MoE")
FUSED_RESIDUAL = contrib("SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization")
_PRODUCTS = (*ALL_PRODUCTS, *FUSED_ATTENTION, *INTEGER_PRODUCTS)
_NORMS = (*NORMS, *FUSED_RESIDUAL, "LRN")
_ACTIVATIONS = (
    *(*RECTIFIERS, *SATURATING, *FUSED_GELUS, *contrib("BiasSplitGelu")),
    *("Celu", "PRelu", "ThresholdedRelu"),
)


class Widths(NamedTuple):
    """The features that a projection reads, and those that it gives."""

    reads: int
    gives: int


class Layers:
    """The products, norms, activations and Softmaxes of a graph, fused or written out."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.flow = graph.fact(Flow)
        self.composites = graph.fact(composites)
        self.products = {n for n in self.of(*_PRODUCTS) if n.op != "Einsum" or len(n.inputs) > 1}
        self.after_products = self.flow.after(self.products)
        self.softmaxes = self.of("Softmax", *contrib("BiasSoftmax"))
        self.norms = self.of(*_NORMS)
        self.norms.update(*map(_group_norm_affine, self.of("InstanceNormalization")))
        curves = self.of(*_ACTIVATIONS) | set(filter(_is_rectifier, self.of("Clip")))
        self.activations = {node for node in curves if node not in self.composites}
        for node, composite in self.composites.items():
            if composite.kind is Kind.SOFTMAX:
                self.softmaxes.add(node)
            else:
                (self.norms if composite.kind.is_norm else self.activations).add(node)

    def of(self, *ops: str) -> set[Node]:
        """The nodes of these operators that compute on the model's inputs."""
        return {node for node in self.graph.nodes_of(*ops) if node in self.flow.feeds}


def with_bias(product: Node) -> list[Node]:
    """A product, and the nodes up to the Add of its bias if that stands apart."""
    nodes = [product]
    while (node := sole_user(nodes[-1])) and len(nodes) < 3:
        nodes.append(node)
        if node.op == "Add" and len(operands(node)) == 1 and not adds_table(node):
            return nodes
        if node.op != "Reshape":
            break
    return [product]


def adds_table(node: Node) -> bool:
    """Whether an Add has a stored operand that is more than a bias: it varies along two axes."""
    return any(sum(size > 1 for size in stored_shape(t) or ()) > 1 for t in node.inputs)


def widths(node: Node) -> Widths | None:
    """The widths of a product with a stored matrix, or of a Conv without groups."""
    if node.op.endswith("MatMulNBits"):
        return Widths(node.attribute("K", 0), node.attribute("N", 0))
    shape = stored_shape(node.input(1)) or ()
    axes = axes_of(node, 1, len(shape))
    is_dense = node.op in MATRIX_PRODUCTS and len(shape) == 2
    is_conv = node.op in CONVOLUTIONS and node.op not in UPSAMPLING
    if axes and (is_dense or (is_conv and node.attribute("group", 1) == 1)):
        return Widths(shape[axes.inputs], shape[axes.outputs])
    return None


def stored_shape(tensor: Tensor) -> tuple[int, ...] | None:
    """The shape of a weight, as its reader sees it through copies and a matrix's Transpose."""
    order = 1
    while tensor.is_static and not tensor.weight and (node := tensor.producer):
        if node.op not in (*COPIES, "Transpose"):
            return None
        order *= -1 if node.op == "Transpose" else 1
        tensor = node.inputs[0]
    return tensor.weight.shape[::order] if tensor.weight else None


def _is_rectifier(clip: Node) -> bool:
    low = scalar(clip.input(1)) if clip.input(1).name else clip.attribute("min")
    return low == 0 and clip.output.is_activation


def _group_norm_affine(norm: Node) -> list[Node]:
    """PyTorch writes a GroupNorm as Reshape, InstanceNormalization, Reshape, Mul and Add."""
    nodes = [norm]
    for op in ("Reshape", "Mul", "Add"):
        node = sole_user(nodes[-1])
        if not node or node.op != op or len(operands(node)) > 1:
            break
        nodes.append(node)
    return nodes if len(nodes) > 2 else []
