"""Cut a model into consecutive pieces, so that only one need be in memory at a time."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from onnx import ModelProto

from afe_onnx.analysis.ops import CONV_PRODUCTS
from afe_onnx.analysis.quantized import PACKED
from afe_onnx.analysis.walks import reach
from afe_onnx.ir.graph import ABSENT, SHAPE_READERS, Graph, Node, Tensor
from afe_onnx.ir.model import Model, copy_except
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import FLOAT32, shapeless_proto
from afe_onnx.ir.weight import CHUNK, bits_of
from afe_onnx.runtime.execute.noise import RANDOM, seed_noise
from afe_onnx.runtime.execute.subgraphs import Exposer

PIECE_BYTES = 48 << 20  # of weights and of what the taps cost, in one stage
_FUSED = (*CONV_PRODUCTS, *PACKED, "DequantizeLinear")
_MOST_TAPS = 20  # in one piece; each is a whole activation
_MOST_PIECES = 24  # in one stage; each has its threads
_STAGES_FOR_VARIANTS, _WORTH_A_STAGE = 8, 4 << 20  # and the bytes of each
_WORTH_KEEPING = 1 << 18  # bytes of a weight


class Piece(NamedTuple):
    """Some nodes of the main graph, as a model whose inputs earlier pieces have made."""

    model: Model
    inputs: list[str]
    outputs: list[str]
    taps: list[Tensor]  # among its outputs, or among its inputs if no node makes them
    exposed: dict[Tensor, str]  # for each tap in a subgraph, the output that holds its values
    passed_on: list[str]  # what later pieces read, whether it is made here or earlier
    gains_by_optimizing: bool = False
    has_noise: bool = False
    has_integers: bool = False  # weights, whose kernels are others unless they are prepacked
    is_tail: bool = False  # it leads only to taps that few runs need
    weights: Model | None = None  # gives some of its inputs, which are the same in every run


def stages(
    graph: Graph,
    taps: Mapping[Tensor, int],
    excerpts: Container[Tensor] = (),
    rare: Container[Tensor] = (),
    is_as_written: bool = False,
    is_for_variants: bool = False,
) -> Iterator[list[Piece]]:
    """The pieces, in groups that fit in memory together.

    `taps` are the tensors to return, each with the bytes that it will cost. Nodes that lead to no
    tap are left out, and so are taps on what is stored. In a subgraph, an excerpt is enough of
    those in `excerpts`. Few runs need those in `rare`. Where a piece runs as it is written, no
    runtime folds what it makes of its weights, so that gets a model of its own.
    """
    cutter = _Cutter(graph, taps, excerpts, rare)
    fed = [tensor for tensor in taps if tensor.is_model_input]
    costs = list(map(cutter.cost_of, cutter.nodes))
    stage: list[Piece] = []
    run: list[Node] = []
    held, left, count = sum(taps[tensor] for tensor in fed), sum(costs), len(fed)
    # Dequantized weights lie on the heap, where they take more room than mapped ones.
    dequantizes = is_as_written and any(graph.nodes_of("DequantizeLinear"))
    room = PIECE_BYTES // 2 if dequantizes else PIECE_BYTES
    if is_for_variants:  # each of which skips the stages ahead of its first change
        room = min(room, max(left // _STAGES_FOR_VARIANTS, _WORTH_A_STAGE))
    for node, cost in zip(cutter.nodes, costs, strict=True):
        # Each sample goes to disk between two stages, which a few small nodes would not repay.
        is_full = held + cost >= room and min(held, left) >= room // 16
        starts_tail = bool(run) and run[0] not in cutter.tail and node in cutter.tail
        is_due = is_full or starts_tail or count >= _MOST_TAPS
        if run and is_due and cutter.can_cut_after(run[-1]):
            stage.append(cutter.piece(run, fed, is_as_written))
            run, fed, count = [], [], 0
            if is_full or len(stage) == _MOST_PIECES:
                yield stage
                stage, held = [], 0
        run.append(node)
        cutter.advance(node)
        held, left, count = held + cost, left - cost, count + len(cutter.taps_of(node))
    if run or fed:
        yield [*stage, cutter.piece(run, fed, is_as_written)]


def weight_bytes(graph: Graph) -> int:
    """The size of all weights, once they are floats."""
    return _float_bytes(graph.tensors.values())


def _float_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(max(t.weight.nbytes, 4 * t.weight.size) for t in tensors if t.weight)


def constant_tensors(graph: Graph) -> set[Tensor]:
    """What the main graph makes of constants alone. Each piece computes those for itself."""
    stored = (*graph.main.initializers, *graph.main.sparse)
    constant = {ABSENT, *(tensor for tensor in stored if not tensor.is_model_input)}
    for node in graph.main.nodes:
        is_fixed = node.output.is_static and node.op not in SHAPE_READERS
        if is_fixed and constant.issuperset(node.inputs):
            constant.update(node.outputs)
    return constant


def _reads(node: Node) -> Iterator[Tensor]:
    """Its inputs, and all that its subgraphs read."""
    yield from node.inputs
    for body in node.bodies:
        for inner in [*body.nodes, body.exit]:
            yield from _reads(inner)


def _draws_noise(node: Node) -> bool:
    inner = (each for body in node.bodies for each in body.nodes)
    return node.op in RANDOM or any(map(_draws_noise, inner))


def _gains_by_optimizing(nodes: list[Node], makers: list[Node]) -> bool:
    """Convs and integers get faster kernels, and what is made of a weight is made only once."""
    if any(node.op in _FUSED and node.output.type == FLOAT32 for node in nodes):
        return True
    return any(t.weight and t.weight.size > CHUNK for node in makers for t in node.inputs)


def _is_quantized_next(node: Node) -> bool:
    """A runtime makes one kernel of a node, its Relu or Clip, and the Q/DQ around them."""
    return any(
        reader.op == "QuantizeLinear"
        or (reader.op in ("Relu", "Clip") and _is_quantized_next(reader))
        for reader in node.output.readers
    )


class _Cutter:
    def __init__(
        self,
        graph: Graph,
        taps: Mapping[Tensor, int],
        excerpts: Container[Tensor],
        rare: Container[Tensor],
    ) -> None:
        self.taps, main = taps, graph.main
        seed_noise(rewrite := Rewrite(graph))
        self.whole = rewrite.finish()
        proto = self.whole.proto.graph
        self.protos = dict(zip(main.nodes, proto.node, strict=True))
        inner = {tensor.name for tensor in taps if tensor.scope is not main}
        short = {name for name in inner if graph.tensors[name] in excerpts}
        self.exposer = Exposer(inner, short, rewrite.fresh_name)
        self.exposed = {
            node: {graph.tensors[name]: result for name, result in results.items()}
            for node in main.nodes
            if inner and node.bodies and (results := self.exposer.expose(self.protos[node]))
        }
        self.stored = {tensor.name: tensor for tensor in proto.initializer}
        self.sparse = {sparse.values.name: sparse for sparse in proto.sparse_initializer}
        self.reads = {
            n: [t for t in dict.fromkeys(_reads(n)) if t.scope is main] for n in main.nodes
        }
        self.constant = graph.fact(constant_tensors)
        self.nodes = self._needed(main.nodes)
        self.tail = set(
            takewhile(lambda node: all(t in rare for t in self.taps_of(node)), reversed(self.nodes))
        )
        self.last_reader = {t: node for node in self.nodes for t in self.reads[node]}
        self.live = {
            t: None for t in main.inputs if t in self.last_reader and t not in self.constant
        }

    def _needed(self, nodes: list[Node]) -> list[Node]:
        wanted, needed = set(self.taps), []
        for node in reversed(nodes):
            is_read = not wanted.isdisjoint(node.outputs) and node.output not in self.constant
            if is_read or node in self.exposed or not self.taps.keys().isdisjoint(node.outputs):
                wanted.update(self.reads[node])
                needed.append(node)
        return needed[::-1]

    def taps_of(self, node: Node) -> list[Tensor]:
        return [*filter(self.taps.__contains__, node.outputs), *self.exposed.get(node, ())]

    def cost_of(self, node: Node) -> int:
        weights = _float_bytes(self._constants_of(self.reads[node])[1])
        return weights + sum(map(self.taps.__getitem__, self.taps_of(node)))

    def advance(self, node: Node) -> None:
        for tensor in self.reads[node]:
            if self.last_reader[tensor] is node:
                self.live.pop(tensor, None)
        if node.output not in self.constant:
            self.live.update((t, None) for t in node.outputs if t in self.last_reader)

    def can_cut_after(self, node: Node) -> bool:
        is_in_kernel = node.op == "DequantizeLinear" or _is_quantized_next(node)
        return not is_in_kernel and all(tensor.type.startswith("tensor") for tensor in self.live)

    def _constants_of(self, read: Iterable[Tensor]) -> tuple[list[Node], list[Tensor]]:
        """The nodes that make the constants among these, and all the constants on the way."""
        constants = filter(self.constant.__contains__, read)
        found = list(reach(constants, lambda t: self.reads[t.producer] if t.producer else ()))
        makers = {tensor.producer for tensor in found if tensor.producer}
        return sorted(makers, key=lambda node: node.position), found

    def _model(self, nodes: list[Node], held: list[Tensor]) -> Model:
        """Some nodes, with those of the tensors `held` that are stored."""
        proto = copy_except(self.whole.proto, ModelProto(), ["graph"])
        proto.ir_version = max(proto.ir_version, 4)  # before it, weights had to be inputs
        graph, names = proto.graph, [tensor.name for tensor in held]
        graph.name = "piece"
        graph.node.extend(self.protos[node] for node in dict.fromkeys(nodes))
        graph.initializer.extend(self.stored[name] for name in names if name in self.stored)
        graph.sparse_initializer.extend(self.sparse[name] for name in names if name in self.sparse)
        return Model(proto, self.whole.weights, self.whole.files)

    def _is_costly(self, tensor: Tensor) -> bool:
        """Whether it is a constant that nodes make of a large weight, such as by dequantizing."""
        if tensor not in self.constant or tensor.weight or tensor.type != FLOAT32:
            return False
        makers, constants = self._constants_of([tensor])
        return _float_bytes(constants) >= _WORTH_KEEPING and not any(map(_draws_noise, makers))

    def _maker_of(self, constants: list[Tensor]) -> Model:
        model = self._model(*self._constants_of(constants))
        for tensor in constants:
            model.proto.graph.output.add(name=tensor.name)
        return model

    def piece(self, nodes: list[Node], fed_taps: list[Tensor], is_as_written: bool) -> Piece:
        made = dict.fromkeys(t for node in nodes for t in node.outputs)
        defaults = [tensor for tensor in fed_taps if tensor.name in self.stored]
        read = dict.fromkeys([*(t for node in nodes for t in self.reads[node]), *defaults])
        inputs = [t for t in read if t not in made and t not in self.constant]
        costly = {tensor for tensor in read if is_as_written and self._is_costly(tensor)}
        makers, constants = self._constants_of(t for t in read if t not in costly)
        weights = [t for t in read if t in costly and t not in made and t.producer not in makers]
        model = self._model([*makers, *nodes], [*constants, *inputs])  # an input may have a default
        graph, outputs = model.proto.graph, [t for t in made if t in self.live or t in self.taps]
        for tensor in (*inputs, *weights):
            graph.input.add(name=tensor.name, type=shapeless_proto(tensor.type))
        inner = (each for node in nodes for each in self.exposed.get(node, {}).items())
        exposed = {t: self.exposer.joined(graph, t.name, results) for t, results in inner}
        graph.initializer.extend(self.exposer.constants if exposed else ())
        for name in (
            names := [*(tensor.name for tensor in (*defaults, *outputs)), *exposed.values()]
        ):
            graph.output.add(name=name)
        return Piece(
            model,
            [tensor.name for tensor in inputs],
            names,
            [*fed_taps, *(tensor for tensor in outputs if tensor in self.taps), *exposed],
            exposed,
            [tensor.name for tensor in self.live],
            _gains_by_optimizing(nodes, makers),
            any(map(_draws_noise, [*makers, *nodes])),
            any(t.weight and bits_of(t.weight.element) <= 8 for t in constants),
            not fed_taps and self.tail.issuperset(nodes),
            self._maker_of(weights) if weights else None,
        )
