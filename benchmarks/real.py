"""Download pretrained models, with samples: `python -m benchmarks.real NAME FOLDER`."""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto

from benchmarks.builder import Builder

Samples = list[dict[str, np.ndarray]]

SENTENCES = (
    "The bridge was closed for repairs until the end of March.",
    "How many moons does Jupiter have?",
    "Fold the flour in gently, then bake for twenty minutes at a low heat.",
    "Shares fell 3% after the company cut its forecast.",
    "Nobody had told him that the meeting was moved.",
    "A cache keeps recent results close to the processor, where they are quick to reach.",
    "It snowed all night.",
    "The second violin came in a bar too early, and the conductor stopped.",
)


def vocabulary_of(model: str) -> Any:
    tokenizer = Path(hf_hub_download(model, "tokenizer.json"))
    return json.loads(tokenizer.read_text("utf-8"))["model"]["vocab"]


def minilm(path: Path) -> Samples:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    vocabulary = vocabulary_of("sentence-transformers/all-MiniLM-L6-v2")

    def encoded(sentence: str) -> list[int]:
        words = ["[CLS]", *re.findall(r"\w+|\S", sentence.lower()), "[SEP]"]
        return [vocabulary.get(word, vocabulary["[UNK]"]) for word in words]

    samples = []
    for start in range(4):  # pairs, padded with zeros to the longer sentence
        rows = list(map(encoded, SENTENCES[start::4]))
        ids = np.int64([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
        samples.append(
            {"input_ids": ids, "attention_mask": ids.clip(0, 1), "token_type_ids": ids * 0}
        )
    return samples


def whisper(path: Path) -> Samples:
    for name, file in {"encoder_model": path.name, "decoder_model_merged": "decoder.onnx"}.items():
        published = hf_hub_download("Xenova/whisper-tiny", f"onnx/{name}.onnx")
        shutil.copyfile(published, path.with_name(file))
    return []  # a program feeds it


def piper(path: Path) -> Samples:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)
    settings = json.loads(
        Path(hf_hub_download("rhasspy/piper-voices", f"{voice}.json")).read_text("utf-8")
    )
    samples = []
    for sentence in SENTENCES[:4]:  # letters stand in for phonemes
        sounds = "_".join(
            ["^", *(c for c in sentence.lower()[:24] if c.isalpha() or c == " "), "$"]
        )
        ids = [settings["phoneme_id_map"][sound][0] for sound in sounds]
        samples.append(
            {
                "input": np.int64([ids]),
                "input_lengths": np.int64([len(ids)]),
                "scales": np.float32([0, 1, 0]),
            }
        )
    return samples


def kokoro(path: Path) -> Samples:
    shutil.copyfile(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), path)
    return []


def distilgpt2(path: Path) -> Samples:
    """Built from the published weights, since onnxconverter-common fails on an export's Casts."""
    from safetensors.numpy import load_file

    stored, net = (
        load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors")),
        Builder(),
    )
    tokens, heads = 12, 12

    def weight(name: str) -> str:
        return net.weight(stored[f"transformer.{name}"])

    def norm(x: str, module: str) -> str:
        return net.add(
            "LayerNormalization", x, weight(f"{module}.weight"), weight(f"{module}.bias")
        )

    def dense(x: str, module: str) -> str:
        return net.add("Gemm", x, weight(f"{module}.weight"), weight(f"{module}.bias"))

    def attention(x: str, module: str) -> str:
        joined = dense(x, f"{module}.c_attn")
        joined = net.add("Reshape", joined, net.weight(np.int64([tokens, 3, heads, -1])))
        parts = (net.add("Gather", joined, net.weight(np.array(i)), axis=1) for i in range(3))
        orders = ([1, 0, 2], [1, 2, 0], [1, 0, 2])
        q, k, v = (net.add("Transpose", p, perm=o) for p, o in zip(parts, orders, strict=True))
        scores = net.add("Mul", net.add("MatMul", q, k), net.weight(np.array(1 / 8, np.float32)))
        mask = net.weight(np.triu(np.full((tokens, tokens), -1e4, np.float32), 1))
        y = net.add("MatMul", net.add("Softmax", net.add("Add", scores, mask)), v)
        y = net.add("Transpose", y, perm=[1, 0, 2])
        return dense(net.add("Reshape", y, net.weight(np.int64([tokens, -1]))), f"{module}.c_proj")

    table, positions = weight("wte.weight"), net.weight(stored["transformer.wpe.weight"][:tokens])
    x = net.add("Add", net.add("Gather", table, "x"), positions)
    for block in (f"h.{index}" for index in range(6)):
        x = net.add("Add", x, attention(norm(x, f"{block}.ln_1"), f"{block}.attn"))
        y = net.add(
            "Gelu", dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"), approximate="tanh"
        )
        x = net.add("Add", x, dense(y, f"{block}.mlp.c_proj"))
    logits = net.add("Gemm", norm(x, "ln_f"), table, transB=1)
    net.save(path, logits, [tokens], [tokens, 50257], takes=TensorProto.INT64, opset=20)
    vocabulary = vocabulary_of("distilbert/distilgpt2")
    words = re.findall(r"\w+", " ".join(SENTENCES))
    ids = [vocabulary[key] for word in words if (key := f"\u0120{word}") in vocabulary]
    return [{"x": row} for row in np.int64(ids[: 4 * tokens]).reshape(4, tokens)]


def flan_t5_small(path: Path) -> Samples:
    """Its encoder, built from the published weights, with norms written out as exporters do."""
    from safetensors.numpy import load_file

    name, net, tokens, heads = "google/flan-t5-small", Builder(), 8, 6
    stored = load_file(hf_hub_download(name, "model.safetensors"))

    def dense(x: str, module: str) -> str:
        return net.add("MatMul", x, net.weight(stored[f"encoder.{module}.weight"].T.copy()))

    def norm(x: str, module: str) -> str:
        square = net.add("Pow", x, net.weight(np.array(2, np.float32)))
        mean = net.add("ReduceMean", square, net.weight(np.int64([-1])))
        root = net.add("Sqrt", net.add("Add", mean, net.weight(np.array(1e-6, np.float32))))
        gain = net.weight(stored[f"encoder.{module}.weight"])
        return net.add("Mul", net.add("Div", x, root), gain)

    def by_head(x: str, module: str, order: list[int]) -> str:
        split = net.add("Reshape", dense(x, module), net.weight(np.int64([tokens, heads, -1])))
        return net.add("Transpose", split, perm=order)

    # Up to eight tokens apart, each distance has a bucket of its own.
    distance = np.arange(tokens) - np.arange(tokens)[:, None]
    biases = stored["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    bias = net.weight(biases[16 * (distance > 0) + abs(distance)].transpose(2, 0, 1).copy())
    x = net.add("Gather", net.weight(stored["shared.weight"]), "x")
    for layer in (f"block.{index}.layer" for index in range(8)):
        y, module = norm(x, f"{layer}.0.layer_norm"), f"{layer}.0.SelfAttention"
        q, k = by_head(y, f"{module}.q", [1, 0, 2]), by_head(y, f"{module}.k", [1, 2, 0])
        shares = net.add("Softmax", net.add("Add", net.add("MatMul", q, k), bias))
        y = net.add("MatMul", shares, by_head(y, f"{module}.v", [1, 0, 2]))
        y = net.add("Transpose", y, perm=[1, 0, 2])
        y = net.add("Reshape", y, net.weight(np.int64([tokens, -1])))
        x = net.add("Add", x, dense(y, f"{module}.o"))
        y, module = norm(x, f"{layer}.1.layer_norm"), f"{layer}.1.DenseReluDense"
        gate = net.add("Gelu", dense(y, f"{module}.wi_0"), approximate="tanh")
        y = net.add("Mul", gate, dense(y, f"{module}.wi_1"))
        x = net.add("Add", x, dense(y, f"{module}.wo"))
    output = norm(x, "final_layer_norm")
    net.save(path, output, [tokens], [tokens, 512], takes=TensorProto.INT64, opset=20)
    vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary_of(name))}
    words = re.findall(r"\w+", " ".join(SENTENCES))
    ids = [vocabulary[key] for word in words if (key := f"\u2581{word}") in vocabulary]
    rows = np.int64(ids[: 4 * (tokens - 1)]).reshape(4, -1)
    return [{"x": np.append(row, vocabulary["</s>"])} for row in rows]


def resnet50(path: Path) -> Samples:
    """Built from the published weights, with batch norms folded, so that PyTorch is not needed."""
    from safetensors.numpy import load_file
    from skimage import data, transform

    stored, net = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors")), Builder()

    def conv(x: str, module: str, stride: int = 1, relu: bool = True) -> str:
        norm = {
            key: stored[f"{module}.normalization.{key}"]
            for key in ("weight", "bias", "running_mean", "running_var")
        }
        gain = norm["weight"] / np.sqrt(norm["running_var"] + np.float32(1e-5))
        kernel = stored[f"{module}.convolution.weight"] * gain[:, None, None, None]
        operands = net.weight(kernel), net.weight(norm["bias"] - norm["running_mean"] * gain)
        y = net.add("Conv", x, *operands, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)
        return net.add("Relu", y) if relu else y

    x = conv("x", "resnet.embedder.embedder", 2)
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            block = f"resnet.encoder.stages.{stage}.layers.{index}"
            stride = 2 if stage and not index else 1
            y = conv(
                conv(conv(x, f"{block}.layer.0"), f"{block}.layer.1", stride),
                f"{block}.layer.2",
                relu=False,
            )
            x = net.add(
                "Relu",
                net.add("Add", y, x if index else conv(x, f"{block}.shortcut", stride, False)),
            )
    head = (net.weight(stored[f"classifier.1.{key}"]) for key in ("weight", "bias"))
    pooled = net.add("Flatten", net.add("GlobalAveragePool", x))
    net.save(path, net.add("Gemm", pooled, *head, transB=1), [1, 3, 224, 224], [1, 1000])
    photos = (
        transform.resize(photo(), (224, 224))
        for photo in (data.coffee, data.astronaut, data.rocket, data.chelsea)
    )
    centred = ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225] for photo in photos)
    return [{"x": np.float32(photo.transpose(2, 0, 1)[None])} for photo in centred]


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    for number, sample in enumerate(globals()[sys.argv[1]](folder / "model.onnx")):
        (part := folder / ("calibration" if number < 2 else "test")).mkdir(exist_ok=True)
        np.savez(part / f"{number}.npz", **sample)
