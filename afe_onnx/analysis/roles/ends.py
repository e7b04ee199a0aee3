"""Find the two ends of a network: its embeddings and stem, and its head."""

from __future__ import annotations

from afe_onnx.analysis.composites.composite import operands
from afe_onnx.analysis.ops import MOVES, contrib
from afe_onnx.analysis.roles.layers import (
    FUSED_EMBEDDING,
    Layers,
    adds_table,
    stored_shape,
    widths,
    with_bias,
)
from afe_onnx.analysis.walks import source
from afe_onnx.ir.graph import Node

_LOOKUPS = ("Gather", *contrib("GatherBlockQuantized"))
_COMBINE = ("Add", "Mul", "Sum")


def stem(layers: Layers) -> set[Node]:
    """The products that no other product feeds, with their biases."""
    first = layers.products - layers.after_products
    return {node for product in first for node in with_bias(product)}


def head(layers: Layers, attention: set[Node], residual: set[Node]) -> set[Node]:
    """The last products ahead of each output, and all from there to the outputs."""
    flow = layers.flow
    # A detector decodes a box as the mean of a distribution, which it writes as a product.
    decoders = flow.after(layers.softmaxes, lambda node: node.op in MOVES) & layers.products
    products = layers.products - {node for node in decoders if _gives_one_value(node)}
    results = {tensor.producer for tensor in layers.graph.main.outputs if tensor.producer}
    live = results | flow.before(results)
    last = (products & live) - flow.before(products & live)

    def is_plain(node: Node) -> bool:
        return node not in products and node not in residual

    # One output may feed the layers of another. A cache of keys and values is no head.
    tapping = products - attention - flow.before(attention, is_plain)
    taps = flow.paths(tapping, set(filter(is_plain, results)), is_plain)
    return last.union(flow.after(last) & live, tapping & results, *taps)


def _gives_one_value(product: Node) -> bool:
    sizes = widths(product)
    return sizes.gives == 1 if sizes else len(stored_shape(product.input(1)) or ()) == 1


def embeddings(layers: Layers, first: set[Node], blocks: set[Node]) -> set[Node]:
    """Lookups in a table, projections of patches, and what sums them or adds positions."""
    flow = layers.flow
    starts = set(filter(_is_lookup, layers.of(*_LOOKUPS))) | set(filter(_cuts_patches, first))
    inside = blocks | flow.after(blocks)
    embedded = set(starts)
    for node in flow.nodes if starts else ():
        if node.op in _COMBINE or node.op in MOVES:
            makers = [t.producer for t in operands(node) if t.is_activation]
            if makers and node not in inside and embedded.issuperset(makers):
                embedded.add(node)
    sums = {n for n in embedded if n.op in _COMBINE and n not in layers.composites}
    early = layers.of("Add") - inside - layers.norms
    sums.update(node for node in early if adds_table(node) or _positions(node))
    positions = [lookup for node in sums for lookup in _positions(node)]
    between = flow.paths(starts, sums, embedded.__contains__).inner
    return layers.of(*FUSED_EMBEDDING).union(starts, between, sums, positions)


def _positions(node: Node) -> list[Node]:
    """The lookups of position embeddings that a node reads: their indices are constant."""
    makers = (source(tensor).producer for tensor in node.inputs if tensor.is_static)
    return [maker for maker in makers if maker and _is_lookup(maker)]


def _is_lookup(node: Node) -> bool:
    if node.op not in _LOOKUPS or node.attribute("axis", 0):
        return False
    is_float = not node.output.type or "float" in node.output.type
    return is_float and len(stored_shape(node.input(0)) or ()) == 2


def _cuts_patches(node: Node) -> bool:
    kernel = list((stored_shape(node.input(1)) or ())[2:]) if widths(node) else []
    return sum(size > 1 for size in kernel) > 1 and kernel == node.attribute("strides")
