"""The target tensorrt, held to NVIDIA's guide to explicit quantization. TensorRT is not run."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from afe_onnx import annotate_model, compare_models
from afe_onnx.driver.compare.toolchain import open_runner
from afe_onnx.driver.conformance import departures
from afe_onnx.driver.search.search import search_list
from afe_onnx.targets.registry import load_target
from tests.helpers import (
    EXPORTS,
    MCT,
    annotated,
    mlp,
    nodes,
    normal,
    parse,
    run,
    weights,
)
from tests.networks import IMAGES, dequantized, network, networks, sqnr, transformer_block

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
ANY_SIZE = "kernels=[{min_channels=0, min_width=0, min_rows=0, min_head_size=0}]"
HALF_REST, FP8 = TARGETS = [load_target(name, settings=[ANY_SIZE]) for name in ("tensorrt", "fp8")]
# Without Casts, each pair reads the tensor of the model's own name.
INT8, WIDE_FP8 = (load_target(each, settings=["operators.rest=float32"]) for each in TARGETS)


def check_rules(output, is_export=False):
    """Only int8 with zero points of 0, channels only for weights, and float biases."""
    stored = weights(output)
    for node in nodes(output, "QuantizeLinear") + nodes(output, "DequantizeLinear"):
        scale, zero_point = (stored[name] for name in node.input[1:])
        assert zero_point.dtype == np.int8 and not zero_point.any()
        assert scale.dtype in (np.float16, np.float32) and (scale > 0).all()
        assert scale.ndim == 0 or node.input[0] in stored
    for node in nodes(output):
        if node.op_type in PRODUCTS:
            data, weight, *bias = dequantized(output, node.name)
            # A holder also rounds what a float layer reads.
            assert (bool(data) == bool(weight) or (is_export and data)) and not any(bias)
    onnx.checker.check_model(output, full_check=True)


def quantized(output):
    return {node.input[0].removesuffix("_barrier") for node in nodes(output, "QuantizeLinear")}


@settings(max_examples=30)
@given(networks())
def test_any_network_keeps_the_rules(model):
    output = annotated(model, INT8, data=IMAGES)
    check_rules(output)
    assert output.opset_import[0].version >= 21 or not nodes(output, "Sum")  # a barrier


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("target", ["tensorrt", HALF_REST], ids=["usual", "any size"])
def test_an_export_becomes_symmetric_with_fp16_around_its_pairs(name, target):
    source, data = MCT / f"{name}.onnx", MCT / f"{name}.npz"
    result = annotate_model(source, target)
    check_rules(output := result.to_proto(), is_export=True)
    assert len(nodes(output, "Cast")) == len(output.graph.input) + len(output.graph.output)
    own = compare_models(source, annotate_model(source, "qdq"), data).sqnr_db
    assert compare_models(source, result, data).sqnr_db > own - 7  # a Relu's grid loses one bit


def test_the_inputs_of_products_are_quantized_and_their_results_are_not():
    model = network("a = Conv(x, point, bias) s = Sigmoid(a) m = Mul(a, s) y = MatMul(m, matrix)")
    assert quantized(annotated(model, INT8, data=IMAGES)) == {"x", "m"}


@pytest.mark.parametrize(
    ("skip", "expected"),
    [("s = Add(b, x)", {"x", "r"}), ("d = Conv(x, point) s = Add(b, d)", {"x", "r", "d"})],
)
def test_a_skip_connection_is_quantized_on_its_residual_input_alone(skip, expected):
    model = network(
        f"a = Conv(x, kernel2) r = Relu(a) b = Conv(r, point) {skip} y = Relu(s)",
        kernel2=normal(4, 4, 1, 1),
    )
    output = annotated(model, INT8, data=IMAGES)
    assert [bool(pair) for pair in dequantized(output, "s")] == [False, True]
    assert quantized(output) == expected


def test_a_result_that_its_own_kernel_adds_is_never_rounded(tmp_path):
    (path := tmp_path / "adding.toml").write_text(
        'format = 1\nextends = "qdq"\n[[kernels]]\nfloat_result = true\nadds_residual = true\n'
    )
    model = network("b = Conv(x, point) s = Add(b, x) y = Conv(s, point)")
    assert quantized(annotated(model, path, data=IMAGES, plain=True)) == {"x", "s"}


def test_the_add_after_a_float_layer_is_not_quantized():
    model = network("b = Conv(x, point) y = Add(b, x)")
    assert quantized(annotated(model, INT8, ["b float16"], data=IMAGES)) == set()


@pytest.mark.parametrize("target", [INT8, "qnn", "encodings"])
@pytest.mark.parametrize(("group", "axis"), [(1, 1), (2, None)])
def test_a_grouped_conv_transpose_has_one_scale(target, group, axis):
    model = network(f"y = ConvTranspose<group = {group}>(x, w)", w=normal(4, 4 // group, 1, 1))
    plan = annotate_model(model, target, data=IMAGES).plan
    assert plan.grid((plan.graph.tensors["y"].producer, 1)).axis == axis


def test_a_weight_that_is_also_read_transposed_is_stored_for_each_reader():
    body = "f = Reshape(x, rows) g = Gemm<transB = 1>(f, matrix) t = Transpose(matrix)"
    output = annotated(network(f"{body} y = MatMul(g, t)", shape="16,4"), INT8, data=IMAGES)
    check_rules(output)
    assert not nodes(output, "Transpose")


def test_a_table_stays_float():
    text = "g (int64[3] ids) => (float[3,512] y) { y = Gather(table, ids) }"
    result = annotate_model(
        parse(text, table=normal(600, 512)), "tensorrt", data={"ids": np.arange(3)}
    )
    assert not nodes(result.to_proto(), "DequantizeLinear")


def test_fp8_rounds_to_the_values_of_e4m3():
    model = network("y = MatMul(x, matrix)")
    result = annotate_model(model, WIDE_FP8, data=IMAGES)
    output = result.to_proto()
    assert {t.data_type for t in output.graph.initializer} == {TensorProto.FLOAT8E4M3FN, 1}

    def rounded(values, peak):
        scale = np.float32(peak / 448)
        return (values / scale).astype(ml_dtypes.float8_e4m3fn).astype("f") * scale

    x, matrix = IMAGES[0]["x"], weights(model)["matrix"]
    peak = max(abs(feeds["x"]).max() for feeds in IMAGES)
    expected = rounded(x, peak) @ rounded(matrix, abs(matrix).max(0))
    np.testing.assert_allclose(run(output, IMAGES[0])[0], expected, atol=1e-5)
    assert compare_models(model, output, IMAGES[0], target="fp8").sqnr_db == pytest.approx(
        sqnr(x @ matrix, expected), abs=0.01
    )


@settings(max_examples=20)
@given(networks())
def test_fp8_has_its_pairs_where_tensorrt_has(model):
    targets = (load_target(target, plain=True) for target in (INT8, WIDE_FP8))
    int8, fp8 = (annotate_model(model, target, data=IMAGES) for target in targets)
    assert quantized(fp8.to_proto()) == quantized(int8.to_proto()) and departures(fp8.job) == []


@pytest.mark.parametrize(
    ("body", "shape", "precision"),
    [
        ("Conv<pads = [1, 1, 1, 1]>", (32, 32, 3, 3), "float8"),
        ("Conv<pads = [3, 3, 3, 3]>", (32, 32, 7, 7), "float16"),
        ("Conv<group = 2>", (32, 16, 1, 1), "float16"),
        ("Conv", (16, 32, 1, 1), "float16"),
        ("MatMul", (16, 16), "float8"),
        ("MatMul", (16, 15), "float16"),
    ],
)
def test_fp8_leaves_out_the_sizes_that_have_no_kernel(body, shape, precision):
    text = f"g (float[1,32,4,16] x) => (float[A,B,C,D] y) {{ y = {body}(x, w) }}"
    result = annotate_model(parse(text, w=normal(*shape)), "fp8", data={"x": normal(1, 32, 4, 16)})
    assert result.plan.precision("y") == precision


@pytest.mark.parametrize(
    ("body", "x", "w", "precision"),
    [
        ("Conv", (1, 3, 4, 4), (16, 3, 1, 1), "int8"),
        ("Conv", (1, 8, 4, 4), (8, 8, 1, 1), "float16"),
        ("Conv<group = 16>", (1, 16, 4, 4), (16, 1, 3, 3), "int8"),
        ("MatMul", (1, 32), (32, 32), "float16"),
        ("MatMul", (1, 1, 32), (32, 32), "float16"),
        ("MatMul", (4, 1, 32), (32, 32), "int8"),
        ("MatMul", (32,), (32, 32), "float16"),
        ("MatMul", (4, 32), (32,), "float16"),
        ("MatMul", (4, 32), (32, 1), "float16"),
        ("Gemm<transA = 1>", (32, 1), (32, 32), "float16"),
        ("Gemm<transB = 1>", (2, 32), (16, 32), "int8"),
    ],
)
def test_int8_leaves_out_the_sizes_that_have_no_fast_kernel(body, x, w, precision):
    text = f"g (float{list(x)} x) => (float[] y) {{ y = {body}(x, w) }}"
    model = onnx.shape_inference.infer_shapes(parse(text, w=normal(*w)))
    assert (
        annotate_model(model, "tensorrt", data={"x": normal(*x)}).plan.precision("y") == precision
    )


def test_an_open_batch_is_not_taken_for_one_row():
    model = parse("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=normal(32, 32))
    assert (
        annotate_model(model, "tensorrt", data={"x": normal(1, 32)}).plan.precision("y") == "int8"
    )


@pytest.mark.parametrize(
    ("target", "tokens", "head", "precision"),
    [
        ("tensorrt", 512, 8, "int8"),
        ("tensorrt", 513, 8, "float16"),
        ("fp8", 513, 16, "float8"),
        ("fp8", 16, 8, "float16"),
        ("fp8", 16, 256, "float8"),
        ("fp8", 16, 257, "float16"),
    ],
)
def test_both_products_of_an_attention_keep_its_limits(target, tokens, head, precision):
    text = f"""g (float[2,{tokens},{head}] x) => (float[2,{tokens},{head}] y) {{
        k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x) }}"""
    data = {"x": normal(2, tokens, head)}
    plan = annotate_model(parse(text), load_target(target, plain=True), data=data).plan
    assert [plan.precision(name) for name in "sy"] == [precision] * 2


@pytest.mark.parametrize("rest", ["float32", "float16"])
@pytest.mark.parametrize("target", TARGETS, ids=["int8", "fp8"])
@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(x, matrix) r = Relu(m) y = MatMul(r, matrix)",
        "c = Conv(x, point) r = Clip(c, low, high) y = Conv(r, point)",
        "c = Conv(x, point) r = Relu(c) p = MaxPool<kernel_shape = [1, 1]>(r) y = Conv(p, point)",
        "m = MatMul(x, matrix) y = Add(m, bias)",
        "c = Conv(x, faint, bias) y = Conv(c, point)",
    ],
)
def test_the_output_is_right_in_onnxruntimes_default_session(body, target, rest):
    # In float32 the session makes integer kernels, which saturate on an x86 without VNNI.
    settings = [f"operators.rest={rest}", *["quantization.reduce_range=true"] * (rest == "float32")]
    model, target = network(body, 21), load_target(target, settings=settings)
    session = open_runner("onnxruntime", annotate_model(model, target, data=IMAGES).job)
    assert sqnr(run(model, IMAGES[0])[0], session.run(IMAGES[0])["y"]) > 22


def test_fp8_is_refined_and_searched():
    model, data = mlp(64), {"x": normal(256, 1, 8) @ normal(8, 64)}
    data = [{"x": rows} for rows in data["x"].reshape(16, 16, 64)]
    plain, full = (
        annotate_model(model, load_target("fp8", plain=plain), data=data) for plain in (True, False)
    )
    scores = [compare_models(model, each, data).sqnr_db for each in (plain, full)]
    assert scores[1] > scores[0] + 1
    found = search_list(model, "fp8", data, scores[1] + 1)
    assert found.reached and 0 < found.share < 1


def test_an_output_with_float16_and_no_integers_obeys_its_plan():
    result = annotate_model(network("y = Conv(x, point)"), "tensorrt", ["y float16"], IMAGES)
    assert [node.op_type for node in nodes(result.to_proto())] == ["Cast", "Conv", "Cast"]
    assert departures(result.job) == []


def test_fp16_around_the_pairs_needs_a_cast_at_each_end_alone():
    model = network("m = MatMul(x, matrix) a = Add(m, bias) s = Softmax(a) y = MatMul(s, matrix)")
    result = annotate_model(model, HALF_REST, data=IMAGES)
    output = result.to_proto()
    assert len(nodes(output, "Cast")) == 2 and len(nodes(output, "QuantizeLinear")) == 2
    assert {values.dtype.name for values in weights(output).values()} == {"int8", "float16"}
    scale = weights(output)[nodes(output, "QuantizeLinear")[0].input[1]]
    assert scale == result.plan.grid((result.plan.graph.tensors["m"].producer, 0)).scale
    assert (result.plan.precision("m"), result.plan.precision("s")) == ("int8", "float16")


def test_the_rules_of_fp16_apply_around_the_pairs():
    model = network(
        "m = MatMul(x, huge) y = Mul(m, tiny)", huge=normal(4, 4) * 1e6, tiny=np.float32(1e-3)
    )
    result = annotate_model(model, HALF_REST, data=IMAGES)
    assert (result.plan.precision("m"), result.plan.precision("y")) == ("int8", "float32")
    assert compare_models(model, result, IMAGES).sqnr_db > 30


@settings(max_examples=40)
@given(networks(), st.sampled_from(TARGETS), st.data())
def test_any_network_and_list_with_fp16_around_the_pairs(model, target, data):
    wide = load_target(target, settings=["operators.rest=float32"])
    names = st.sampled_from(["x", *(node.name for node in model.graph.node)])
    lines = st.tuples(names, st.sampled_from(target.precisions)).map(" ".join)
    lines = data.draw(st.lists(lines, max_size=2))
    result = annotate_model(model, target, lines, IMAGES)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert departures(result.job) == []
    usual = compare_models(model, annotate_model(model, wide, lines, IMAGES), IMAGES).sqnr_db
    assert compare_models(model, result, IMAGES).sqnr_db > min(usual - 6, 40)


def test_a_resize_with_an_empty_roi_in_fp16():
    constants = {"roi": np.zeros(0, "f"), "twice": np.float32([1, 1, 2, 2])}
    model = network("a = Conv(x, point) y = Resize(a, roi, twice)", 12, "1,4,8,8", **constants)
    output = annotated(model, "tensorrt", ["y float16"], data=IMAGES)
    assert sqnr(run(model, IMAGES[0])[0], run(output, IMAGES[0])[0]) > 30


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_a_layer_that_stays_float32_keeps_its_scales(size):
    constants = {"w": normal(4, 4) * np.float32(size), "back": np.float32(1 / size)}
    model = network("m = MatMul(x, w) n = MatMul(m, matrix) y = Mul(n, back)", **constants)
    result = annotate_model(model, load_target(HALF_REST, plain=True), data=IMAGES)
    assert compare_models(model, result, IMAGES).sqnr_db > 30


@pytest.mark.parametrize("peak", [2.0**-24, 2.0**24])
def test_an_export_stays_float32_where_a_holders_range_does_not_fit(peak):
    holder = f"mct_quantizers.ActivationPOTQuantizer<num_bits = 8, signed = 1, threshold = {peak}>"
    text = f"""<ir_version: 9, opset_import: ["" : 19, "mct_quantizers" : 1]>
        g (float[4,4] x) => (float[4,4] y) {{ h = {holder}(x) a = Abs(h) y = {holder}(a) }}"""
    x = np.linspace(-0.9 * peak, 0.9 * peak, 16, dtype="f").reshape(4, 4)
    output = annotated(onnx.parser.parse_model(text), "tensorrt")
    assert sqnr(abs(x), run(output, {"x": x})[0]) > 40


@pytest.mark.parametrize("target", ["fp8", FP8, WIDE_FP8], ids=["usual", "any size", "float32"])
def test_a_pair_has_the_type_of_what_it_reads(target):
    lines, plain = ["before:role:attention"], load_target(target, plain=True)
    output = annotated(transformer_block(), plain, lines, data=IMAGES)
    onnx.checker.check_model(output, full_check=True)


def test_an_old_opset_that_the_user_chose_keeps_the_pairs_in_float32():
    model = network("m = MatMul(x, matrix) s = Sigmoid(m) y = Tanh(s)", 13)
    result = annotate_model(model, HALF_REST, data=IMAGES, opset=13)
    check_rules(output := result.to_proto())
    assert output.opset_import[0].version == 13 and result.plan.precision("m") == "int8"
    assert sqnr(run(model, IMAGES[0])[0], run(output, IMAGES[0])[0]) > 30
