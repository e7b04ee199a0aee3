"""Compile a model with its tables. This runs in TPU-MLIR's Python, which has no afe.

python toolchain.py model.sophgo.onnx      writes model.bmodel into the working folder
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import onnx
import tpu_mlir

_TOOLS = Path(tpu_mlir.__file__).parent / "python/tools"
_PRODUCTS = ("Attention", "Conv2D", "Conv3D", "Deconv", "Deconv3D", "MatMul")
_model = {}


def compile_model(path):
    """Returns the precision of each compiled product, by the name of its result."""
    tensors = _import(path)
    # The compiler renames what it fuses or moves, but each name still starts with a tensor's.
    layers = {name: tensors.get(_tensor_of(name)) for name, _, _ in _layers("model.mlir")}
    for suffix in (".cali_table", ".qtable"):
        lines = Path(path).with_suffix(suffix).read_text().splitlines()
        rows = dict(line.split(" ", 1) for line in lines)
        text = "".join(f"{name} {rows[own]}\n" for name, own in layers.items() if own in rows)
        Path("model" + suffix).write_text(text)
    _deploy(quantize_table="model.qtable")
    (lowered,) = Path().glob("model_bm1684x_*_tpu.mlir")
    found = (layer for layer in _layers(lowered) if layer[1] in _PRODUCTS)
    return {_tensor_of(name): precision for name, _, precision in found}


def compile_without_afe(path, samples, method):
    """Compile with the compiler's own calibration. Returns the seconds that calibration took."""
    _import(path)
    start, count = time.monotonic(), len(list(Path(samples).iterdir()))
    options = {"dataset": samples, "input_num": count, "cali_method": method}
    _tool("run_calibration", "model.mlir", calibration_table="model.cali_table", **options)
    seconds = time.monotonic() - start
    _deploy()
    return seconds


def run(feeds):
    """The outputs, in the model's order."""
    from tools.model_runner import model_inference

    found = {_tensor_of(k): v for k, v in model_inference(feeds, "model.bmodel", False).items()}
    return [found[name] for name in _model["outputs"]]


def _import(path):
    """Writes model.mlir. Returns the name that each tensor has in afe's tables."""
    graph = onnx.load(path, load_external_data=False).graph
    tensors = {name: f"{name}_{node.op_type}" for node in graph.node for name in node.output}
    tensors |= {info.name: info.name for info in graph.input}
    _model.update(tensors=tensors, outputs=[info.name for info in graph.output])
    _tool("model_transform", model_name="model", model_def=path, mlir="model.mlir")
    return tensors


def _deploy(**more):
    """From model.mlir and model.cali_table to model.bmodel."""
    files = {"mlir": "model.mlir", "calibration_table": "model.cali_table", "model": "model.bmodel"}
    _tool("model_deploy", processor="bm1684x", quantize="INT8", **files, **more)


def _tensor_of(layer):
    while layer and layer not in _model["tensors"]:
        layer = layer.rpartition("_")[0]
    return layer


def _layers(mlir):
    """The name, the operator and the type of the first input of each layer."""
    text = Path(mlir).read_text()
    names = dict(re.findall(r'^(#loc\d*) = loc\("(.*)"\)$', text, re.MULTILINE))
    pattern = r'"t(?:op|pu)\.(\w+)".* : \(tensor<(?:\d+x)*([^>]*).* loc\((#loc\d*)\)$'
    for op, element, place in re.findall(pattern, text, re.MULTILINE):
        kind = "int8" if "uniform" in element else "float16" if "f16" in element else "float32"
        yield names.get(place, ""), op, kind


def _tool(name, *words, **options):
    flags = (f"--{key}={value}" for key, value in options.items())
    command = [sys.executable, _TOOLS / f"{name}.py", *words, *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        said = done.stdout.strip().splitlines()
        cause = next((line for line in said if re.search("error|assert", line, re.I)), said[-1])
        raise RuntimeError(f"{name} fails: {cause[:300]}")


if __name__ == "__main__":
    compile_model(sys.argv[1])
