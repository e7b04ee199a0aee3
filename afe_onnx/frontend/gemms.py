"""Write a Gemm as a MatMul and an Add, where something must come between the two."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from onnx import helper

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.ops import BARE_PRODUCTS, DENSE_PRODUCTS
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.builder import Builder
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.rewrite import Rewrite


def with_gemms_split(graph: Graph, products: Container[str] | None = None) -> Graph:
    """Split these Gemms, by default all that are a plain product with a stored matrix."""
    rewrite = Rewrite(graph)
    for node in graph.nodes_of(*DENSE_PRODUCTS):
        layer = Linear.of(graph, node) if node.op not in BARE_PRODUCTS else None
        if not layer or not layer.is_matrix or layer.is_scaled:
            continue
        if products is None or node.name in products:
            build, weight, bias = Builder(rewrite, node), node.inputs[1].name, node.input(2).name
            if layer.axes.inputs == 1:
                weight = layer.view.tensor.name
                weight = build.add("Transpose", weight) if layer.stored_axes.inputs == 1 else weight
            result = (
                rewrite.fresh_name(f"{node.output.name}_unbiased") if bias else node.output.name
            )
            build.finish(BARE_PRODUCTS[0], node.inputs[0].name, weight, outputs=[result])
            if bias:
                name = rewrite.fresh_node_name(f"{node.name}_Add")
                build.append(helper.make_node("Add", [result, bias], [node.output.name], name))
    return replace(rebuilt(rewrite), ranges=graph.ranges) if rewrite.edits.replaced else graph
