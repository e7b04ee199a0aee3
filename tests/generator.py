"""Random valid models, for property-based tests. Every float tensor has the shape [2, 4]."""

import numpy as np
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.helpers import normal

NAMES = ("t{}", "/block.{0}/Op_{0}", "a b #{}", "выход,{}", "x*[{}]", "</b>\x1b{}", "{}")
STEPS = (
    "product",
    "product",
    "unary",
    "binary",
    "bias",
    "layout",
    "split",
    "integer",
    "double",
    "half",
    "if",
    "loop",
    "norm",
    "recurrent",
    "einsum",
    "wide",
)
# Weights whose size matters. All steps that draw one share it, in whichever subgraph they stand.
LARGE = {
    "up": normal(4, 1100, scale=0.3),
    "down": normal(1100, 4, scale=0.03, seed=1),
    "heads": normal(2, 4, 550, scale=0.3, seed=2),
    "left": normal(2100, 2, scale=0.3, seed=3),
    "gates": normal(1, 160, 4, scale=0.3, seed=4),
    "memory": normal(1, 160, 40, scale=0.1, seed=5),
    "narrow": normal(40, 4, scale=0.2, seed=6),
}


def info(name, element=TensorProto.FLOAT, shape=(2, 4)):
    return helper.make_tensor_value_info(name, element, shape)


class Builder:
    def __init__(self, draw, opset):
        self.draw, self.opset, self.count = draw, opset, 0
        self.read = set()
        self.style = draw(st.sampled_from(NAMES))
        self.initializers = [
            numpy_helper.from_array(normal(4, 4, scale=0.3, seed=i), f"w{i}") for i in range(2)
        ]
        self.initializers.append(numpy_helper.from_array(normal(4), "bias"))
        self.initializers += (numpy_helper.from_array(w, name) for name, w in LARGE.items())

    def op(self, nodes, op, *inputs, outputs=1, **attributes):
        self.count += 1
        self.read.update(inputs)
        names = [self.style.format(self.count) + "'" * index for index in range(outputs)]
        name = self.draw(st.sampled_from(["", "same", f"n{names[0]}"]))
        nodes.append(helper.make_node(op, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, nodes, values):
        return self.op(nodes, "Constant", value=numpy_helper.from_array(np.asarray(values)))

    def body(self, nodes, known, depth, most):
        known = list(known)
        for _ in range(self.draw(st.integers(1, most))):
            known.append(self.step(nodes, known, depth))
        return known

    def step(self, nodes, known, depth):
        def op(*arguments, **attributes):
            return self.op(nodes, *arguments, **attributes)

        def pick(choices):
            return self.draw(st.sampled_from(choices))

        x, other = pick(known[::-1]), pick(known)
        match pick(STEPS):
            case "product":
                weight = pick(["w0", "w1"])
                weight = pick(
                    [
                        lambda: weight,
                        lambda: op("Identity", weight),
                        lambda: op("Transpose", weight),
                    ]
                )()
                return (
                    op("Gemm", x, weight, "bias")
                    if pick([False, True])
                    else op("MatMul", x, weight)
                )
            case "recurrent":
                steps = op("Reshape", x, self.constant(nodes, np.int64([2, 1, 4])))
                states = op("LSTM", steps, "gates", "memory", hidden_size=40)
                rows = op("Reshape", states, self.constant(nodes, np.int64([2, 40])))
                return op("MatMul", rows, "narrow")
            case "einsum" if self.opset >= 12:
                spread = op("Einsum", x, "heads", equation="bd,hdn->bhn")
                return op("MatMul", op("Flatten", spread), "down")
            case "wide" if pick([False, True]):
                return op("MatMul", op("Relu", op("MatMul", x, "up")), "down")
            case "wide":
                return op("Add", x, op("ReduceMean", op("MatMul", "left", other)))
            case "binary":
                return op(pick(["Add", "Max"]), x, other)
            case "bias":
                return op(
                    "Add", x, pick([lambda: "bias", lambda: self.constant(nodes, normal(4))])()
                )
            case "layout":
                return op("Reshape", op("Transpose", x), op("Shape", other))
            case "split":
                parts = op(
                    "Split",
                    x,
                    outputs=2,
                    axis=1,
                    **({"num_outputs": 2} if self.opset >= 18 else {}),
                )
                return op("Concat", *parts[::-1], axis=1)
            case "integer":
                return op("Add", x, op("Cast", self.constant(nodes, np.int64([1, 0, 1, 0])), to=1))
            case "double":
                return op("Cast", op("Neg", op("Cast", x, to=TensorProto.DOUBLE)), to=1)
            case "half":
                return op(
                    "Cast",
                    pick([lambda: op("Neg", x), lambda: op("Cast", op("Neg", x), to=10)])(),
                    to=1,
                )
            case "norm":
                root = op(
                    "Sqrt",
                    op(
                        "Add",
                        op("ReduceMean", op("Mul", x, x)),
                        self.constant(nodes, np.float32(1)),
                    ),
                )
                return op("Div", x, root)
            case "if" if depth < 2:
                branches = {}
                for key in ("then_branch", "else_branch"):
                    inner = []
                    result = self.body(inner, known, depth + 1, 2)[-1]
                    branches[key] = helper.make_graph(inner, key, [], [info(result)])
                return op("If", "flag", **branches)
            case "loop" if depth < 1:
                tag, inner = self.count, []
                self.count += 1
                state = self.body(inner, [*known, f"state{tag}"], depth + 1, 2)[-1]
                inputs = [
                    info(f"i{tag}", TensorProto.INT64, ()),
                    info(f"go{tag}", TensorProto.BOOL, ()),
                    info(f"state{tag}"),
                ]
                outputs = [
                    info(self.op(inner, "Identity", f"go{tag}"), TensorProto.BOOL, ()),
                    info(state),
                ]
                trips = self.constant(nodes, np.int64(2))
                return op(
                    "Loop", trips, "", x, body=helper.make_graph(inner, "body", inputs, outputs)
                )
        return op(pick(["Relu", "Tanh", "Sigmoid", "Neg", "Identity", "Softmax"]), x)


@st.composite
def models(draw):
    builder, nodes = Builder(draw, draw(st.sampled_from([11, 13, 17, 21]))), []
    made = builder.body(nodes, ["x"], 0, 7)[1:]
    outputs = dict.fromkeys([made[-1], *draw(st.lists(st.sampled_from(made), max_size=2))])
    inputs = [info("x"), info("flag", TensorProto.BOOL, ())]
    used = [t for t in builder.initializers if t.name not in LARGE or t.name in builder.read]
    graph = helper.make_graph(nodes, "random", inputs, list(map(info, outputs)), used)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", builder.opset)], ir_version=10
    )
