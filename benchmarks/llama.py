"""`weights` beside llama.cpp on SmolLM2-135M, by KL and bytes. Its tools must be on the PATH.

Both learn from the same tokens, and are scored on the later half of each window of other tokens.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto

from benchmarks.builder import Builder
from benchmarks.timing import afe, heading, once, row

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS, HEADS, SHARED_HEADS, HEAD, TOKENS, WINDOWS = 30, 9, 3, 64, 64, 32
THETA, EPSILON = 1e5, 1e-5
Weights = dict[str, np.ndarray]
GGUF_NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
}


def published() -> Weights:
    import ml_dtypes  # noqa: F401  (it teaches numpy the file's bfloat16)
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    return {name: values.astype(np.float32) for name, values in stored.items()}


def save_onnx(stored: Weights, path: Path) -> None:
    net = Builder()
    add, angles = net.add, np.outer(np.arange(TOKENS), THETA ** -np.arange(0, 1, 2 / HEAD))
    cos = net.weight(np.float32(np.hstack([np.cos(angles)] * 2)))
    sin = net.weight(np.float32(np.hstack([-np.sin(angles), np.sin(angles)])))
    swapped = net.weight(np.roll(np.arange(HEAD), HEAD // 2))
    mask = net.weight(np.triu(np.full((TOKENS, TOKENS), -1e9, np.float32), 1))

    def dense(x: str, module: str) -> str:
        return add("MatMul", x, net.weight(stored[f"{module}.weight"].T.copy()))

    def norm(x: str, module: str) -> str:
        mean = add("ReduceMean", add("Mul", x, x), axes=[-1])
        root = add("Sqrt", add("Add", mean, net.weight(np.array(EPSILON, np.float32))))
        return add("Mul", add("Div", x, root), net.weight(stored[f"{module}.weight"]))

    def heads(x: str, module: str, turns: bool = True) -> str:
        shape = net.weight(np.int64([TOKENS, SHARED_HEADS, -1, HEAD]))
        y = add("Transpose", add("Reshape", dense(x, module), shape), perm=[1, 2, 0, 3])
        if not turns:
            return y
        return add("Add", add("Mul", y, cos), add("Mul", add("Gather", y, swapped, axis=3), sin))

    x = add("Gather", net.weight(stored["model.embed_tokens.weight"]), "x")
    for block in (f"model.layers.{index}" for index in range(BLOCKS)):
        y = norm(x, f"{block}.input_layernorm")
        q, k, v = (heads(y, f"{block}.self_attn.{part}_proj", part != "v") for part in "qkv")
        scores = add("MatMul", q, add("Transpose", k, perm=[0, 1, 3, 2]))
        scores = add("Add", add("Mul", scores, net.weight(np.array(1 / 8, np.float32))), mask)
        y = add("Transpose", add("MatMul", add("Softmax", scores), v), perm=[2, 0, 1, 3])
        y = add("Reshape", y, net.weight(np.int64([TOKENS, -1])))
        x = add("Add", x, dense(y, f"{block}.self_attn.o_proj"))
        y = norm(x, f"{block}.post_attention_layernorm")
        gate, up = (dense(y, f"{block}.mlp.{part}_proj") for part in ("gate", "up"))
        y = add("Mul", add("Mul", gate, add("Sigmoid", gate)), up)
        x = add("Add", x, dense(y, f"{block}.mlp.down_proj"))
    logits = dense(norm(x, "model.norm"), "model.embed_tokens")
    net.save(path, logits, [TOKENS], [TOKENS, None], takes=TensorProto.INT64)


def save_gguf(stored: Weights, path: Path) -> None:
    from gguf import GGUFWriter

    tokenizer = json.loads(Path(hf_hub_download(NAME, "tokenizer.json")).read_bytes())["model"]
    file = GGUFWriter(path, "llama")
    file.add_block_count(BLOCKS)
    file.add_context_length(8192)
    file.add_embedding_length(HEADS * HEAD)
    file.add_feed_forward_length(len(stored["model.layers.0.mlp.up_proj.weight"]))
    file.add_head_count(HEADS)
    file.add_head_count_kv(SHARED_HEADS)
    file.add_rope_freq_base(THETA)
    file.add_layer_norm_rms_eps(EPSILON)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    file.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    file.add_add_bos_token(False)
    for name, values in stored.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring channels together
            values = (
                values.reshape(-1, 2, HEAD // 2, HEADS * HEAD).swapaxes(1, 2).reshape(values.shape)
            )
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        file.add_tensor(name, values)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def windows(text: Path, is_unseen: bool) -> np.ndarray:
    from tokenizers import Tokenizer

    words = " ".join(topics[key][:1000] for key in sorted(topics)[is_unseen::2]).split()
    text.write_text(" ".join(words), "utf-8")
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()
    ids = tokenizer.encode(" ".join(words)).ids
    return np.int64(ids[: WINDOWS * TOKENS]).reshape(WINDOWS, TOKENS)


def divergence(original: Path, output: Path, rows: np.ndarray) -> float:
    from onnxruntime import InferenceSession

    sessions, found = list(map(InferenceSession, (original, output))), []
    for ids in rows:
        logits = (np.float64(s.run(None, {"x": ids})[0][TOKENS // 2 : -1]) for s in sessions)
        p, q = (each - np.logaddexp.reduce(each, 1, keepdims=True) for each in logits)
        found.append((np.exp(p) * (p - q)).sum(1).mean())
    return float(np.mean(found))


def tool(line: str, folder: Path) -> str:
    done = subprocess.run(f"llama-{line}".split(), cwd=folder, capture_output=True, check=True)
    return (done.stdout + done.stderr).decode(errors="replace")


def main(folder: Path) -> None:
    source, output = folder / "model.onnx", folder / "out.onnx"
    save_onnx(stored := published(), source)
    save_gguf(stored, folder / "model.gguf")
    np.savez(folder / "seen.npz", x=windows(folder / "seen.txt", False))
    unseen = windows(folder / "unseen.txt", True)
    heading("SmolLM2-135M", "KL", "MB")
    once(afe("annotate", "-t", "weights", "-d", folder / "seen.npz", source, "-o", output))
    row("afe", f"{divergence(source, output, unseen):.3f}", round(output.stat().st_size / 1e6))
    sizes = f"-c {TOKENS} -b {TOKENS} --chunks {WINDOWS}"
    tool(f"imatrix -m model.gguf -f seen.txt -o seen.gguf {sizes}", folder)
    tool(f"perplexity -m model.gguf -f unseen.txt --kl-divergence-base base {sizes}", folder)
    for kind in ("IQ4_XS", "Q4_K_M"):
        tool(f"quantize --imatrix seen.gguf model.gguf small.gguf {kind}", folder)
        said = tool(
            f"perplexity -m small.gguf --kl-divergence-base base --kl-divergence {sizes}", folder
        )
        figure = float(re.findall(r"Mean +KLD: +([\d.]+)", said)[0])
        row(
            f"llama.cpp, {kind}",
            f"{figure:.3f}",
            round((folder / "small.gguf").stat().st_size / 1e6),
        )


if __name__ == "__main__":
    if shutil.which("llama-quantize") is None:
        print("llama.cpp is not on the PATH, so its table is left out", file=sys.stderr)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
