"""Samples that a language model writes itself, as in LLM-QAT."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from afe_onnx.analysis.caches import Dims, past_dims
from afe_onnx.errors import DataError
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.storage.text import read_config
from afe_onnx.ir.weight import Array
from afe_onnx.runtime.execute.replay import Run
from afe_onnx.runtime.execute.runs import Progress
from afe_onnx.runtime.execute.session import Feeds
from afe_onnx.runtime.samples.inputs import Input, empty_past, model_inputs
from afe_onnx.runtime.samples.text import files_beside, token_feeds

# All texts grow in one batch, so they cost only as many passes over the weights as one has tokens.
TEXTS, TOKENS = 24, 96
_CONFIGS = ("genai_config.json", "generation_config.json", "config.json")
_LOGITS = "logits"


@dataclass(frozen=True)
class Decoder:
    """A model that gives the next token from the last one and its cache."""

    inputs: list[Input]
    past: dict[str, Dims]
    present: list[str]  # the output that each of `past` takes next
    first_token: int

    @staticmethod
    def of(graph: Graph) -> Decoder | None:
        """None for any other model, and where no configuration beside it says how a text starts."""
        inputs, outputs = model_inputs(graph), [tensor.name for tensor in graph.main.outputs]
        past = graph.fact(past_dims)
        present = [name for name in outputs if name != _LOGITS]
        required = {fed.name for fed in inputs if fed.is_required}
        is_fed = required <= {*token_feeds(inputs, [0], 1, 0), *past}
        if not past or not is_fed or len(past) != len(present) or _LOGITS not in outputs:
            return None
        first_token = _first_token(graph)
        return None if first_token is None else Decoder(inputs, past, present, first_token)

    def samples(self, run: Run, progress: Progress | None) -> list[Feeds]:
        """Texts that are drawn from the model's own probabilities, with a fixed seed."""
        random, tokens = np.random.default_rng(0), np.full((TEXTS, 1), self.first_token)
        cache: Feeds = {}
        while (length := tokens.shape[1]) < TOKENS:
            feeds = self._last_token(tokens)
            cache = cache or {n: empty_past(d, self.inputs, feeds) for n, d in self.past.items()}
            outputs = run(feeds | cache)
            cache = {n: outputs[made] for n, made in zip(self.past, self.present, strict=True)}
            logits = outputs[_LOGITS][:, -1]
            drawn = (logits + random.gumbel(size=logits.shape)).argmax(1)
            tokens = np.column_stack([tokens, drawn])
            if progress:
                progress("writing sample texts", length + 1, TOKENS)
        return [token_feeds(self.inputs, text.tolist(), 1, 0) for text in tokens]

    def _last_token(self, tokens: Array) -> Feeds:
        """What a step takes beside the cache. Only the mask spans the whole text."""
        feeds = {}
        for name, values in token_feeds(self.inputs, tokens[0].tolist(), TEXTS, 0).items():
            if name.endswith("input_ids"):
                feeds[name] = tokens[:, -1:]
            elif name.endswith("use_cache_branch"):
                feeds[name] = np.array([tokens.shape[1] > 1])
            elif name not in self.past:
                feeds[name] = values if name.endswith("mask") else values[..., -1:]
        return {f.name: feeds[f.name].astype(f.dtype) for f in self.inputs if f.name in feeds}


def _first_token(graph: Graph) -> int | None:
    """A model without a token for the start has seen texts begin behind the one for the end."""
    for path in files_beside(graph, *_CONFIGS):
        with suppress(DataError, ValueError, AttributeError):
            config = read_config(path, DataError)
            section = config.get("model", config)
            for key in ("bos_token_id", "eos_token_id"):
                if isinstance(token := np.ravel(section.get(key)).tolist()[0], int):
                    return token
    return None
