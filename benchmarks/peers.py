"""Each peer as its users run it: `python peers.py NAME MODEL OUT [SAMPLES [GOAL]]`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any


def copy(source: Path, output: Path) -> None:
    for path in source.parent.glob(f"{source.name}*"):
        shutil.copyfile(path, output.with_name(path.name))


def fp16(source: Path, output: Path) -> None:
    import onnx
    from onnxruntime.transformers import float16, onnx_model

    is_external = source.with_name(f"{source.name}.data").exists()
    converted = float16.convert_float_to_float16(
        str(source) if is_external else onnx.load(source), keep_io_types=True
    )
    onnx_model.OnnxModel(converted).save_model_to_file(str(output), is_external)


def _inputs(source: Path, samples: Path, opset: int) -> tuple[Any, list[dict[str, Any]], bool]:
    """The model at an opset that its output needs, its samples, and whether it is a transformer."""
    import numpy as np
    import onnx

    model = onnx.load(source)
    if model.opset_import[0].version < opset:
        model = onnx.version_converter.convert_version(model, opset)
        model.ir_version = max(model.ir_version, 10 if opset > 20 else 7)
    runs = [dict(np.load(path)) for path in sorted(samples.iterdir())]
    return model, runs, any(node.op_type == "Softmax" for node in model.graph.node)


def int8(source: Path, output: Path, samples: Path) -> None:
    from onnxruntime import quantization

    model, runs, is_transformer = _inputs(source, samples, 13)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, object] | None:
            return runs.pop() if runs else None

    products = ["Gemm", "MatMul"] if is_transformer else []
    quantization.quantize_static(
        model,
        output,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=products or None,
        extra_options={"OpTypesToExcludeOutputQuantization": products},
    )


def dynamic(source: Path, output: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    # Its integer Conv is slower than float, so its users leave that out.
    quantize_dynamic(source, output, ["MatMul", "Gemm", "Gather"], per_channel=True)


def int4(source: Path, output: Path, samples: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        _inputs(source, samples, 21)[0], block_size=32, accuracy_level=4
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def nncf_int8(source: Path, output: Path, samples: Path) -> None:
    import nncf
    import onnx

    model, runs, is_transformer = _inputs(source, samples, 13)
    options = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
    onnx.save(nncf.quantize(model, nncf.Dataset(runs), subset_size=len(runs), **options), output)


def nncf_int4(source: Path, output: Path, samples: Path) -> None:
    import nncf
    import onnx

    model, runs, _ = _inputs(source, samples, 21)
    compressed = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=32,
        dataset=nncf.Dataset(runs),
        subset_size=len(runs),
        awq=True,
        scale_estimation=True,
    )
    onnx.save(compressed, output)


def mixed(source: Path, output: Path, sample: Path, goal: Path) -> None:
    import numpy as np
    import onnx
    from onnxconverter_common import auto_mixed_precision

    def holds(expected: list[np.ndarray], actual: list[np.ndarray]) -> bool:
        want, got = expected[0].astype(np.float64), actual[0]
        most = np.square(want).sum() / 10 ** (float(goal.name) / 10)
        return want.shape == got.shape and bool(np.square(want - got).sum() <= most)

    search = auto_mixed_precision.auto_convert_mixed_precision
    onnx.save(search(onnx.load(source), dict(np.load(sample)), holds, keep_io_types=True), output)


if __name__ == "__main__":
    os.environ.update(NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")  # neither is to send telemetry
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
