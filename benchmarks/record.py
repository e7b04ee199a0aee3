"""What `afe record` adds to the run time of Whisper. Given a model, this is that program."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks.timing import OUT, afe, heading, model, row, side_by_side

CLIPS, TOKENS = 16, 24


def transcribe(encoder_file: Path) -> None:
    """A greedy decode with a cache. What the clips say makes no difference to the time."""
    import numpy as np
    from onnxruntime import InferenceSession

    encoder, decoder = map(InferenceSession, (encoder_file, encoder_file.with_name("decoder.onnx")))
    cache = [output.name for output in decoder.get_outputs() if output.name.startswith("present")]
    names = [name.replace("present", "past_key_values") for name in cache]
    for clip in np.random.default_rng(0).random((CLIPS, 1, 80, 3000), np.float32):
        feeds = dict.fromkeys(names, np.zeros((1, 6, 0, 64), np.float32))
        feeds["encoder_hidden_states"] = encoder.run(None, {"input_features": clip})[0]
        feeds["input_ids"] = np.array([[50258, 50259, 50359, 50363]])
        for step in range(TOKENS):
            feeds["use_cache_branch"] = np.array([step > 0])
            logits, *past = decoder.run(["logits", *cache], feeds)
            pairs = zip(names, past, strict=True)
            feeds |= {name: value for name, value in pairs if not step or ".decoder." in name}
            feeds["input_ids"] = logits[:, -1:].argmax(-1)


if __name__ == "__main__":
    if sys.argv[1:]:
        transcribe(Path(sys.argv[1]))
    else:
        program = [sys.executable, "-m", "benchmarks.record", model("whisper")]
        plain, recorded = side_by_side(program, afe("record", "-o", OUT, "--", *program))
        heading("program", "s", "recorded, time / plain", "memory / plain")
        row("Whisper", plain.seconds, recorded.seconds / plain.seconds, recorded.mib / plain.mib)
