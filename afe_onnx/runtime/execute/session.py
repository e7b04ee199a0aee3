"""Run a Model in onnxruntime, by default node by node as it is written."""

from __future__ import annotations

import io
import shutil
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from afe_onnx.errors import AfeError, DataError, ModelError, first_line
from afe_onnx.ir.model import Model
from afe_onnx.ir.storage.scratch import explained_scratch, scratch_folder
from afe_onnx.ir.storage.stream import external_pieces, inline_pieces, write_pieces
from afe_onnx.ir.storage.wire import length_of

Feeds = dict[str, Any]
THREADS = 4  # on any machine, since their number decides the order of sums
_WORTH_MAPPING = 1 << 20  # bytes; the weights are then neither parsed nor held twice
_MODEL, _DATA = "model.onnx", "model.data"
_SHORT_NAMES = {"trt": "tensorrt"}


class Session:
    """With `optimizes`, onnxruntime may rewrite the graph, as it does in its default session.

    With `keeps_memory`, what one run has allocated stays with the session for the next. With
    `prepacks`, it copies weights into the layout of its kernels. With 0 `threads`, it has one for
    each core.
    """

    def __init__(
        self,
        model: Model,
        providers: Sequence[str] = (),
        threads: int = THREADS,
        optimizes: bool = False,
        keeps_memory: bool = True,
        prepacks: bool = True,
    ) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        if not optimizes:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The default order may put off small nodes to the end, and so keep their inputs alive.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.enable_cpu_mem_arena = keeps_memory
        options.intra_op_num_threads = threads
        # Threads that spin while they wait would take the cores from numpy's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_prepacking", str(int(not prepacks)))
        options.log_severity_level = 4
        chosen = [_provider(name, ort.get_available_providers()) for name in providers or ["cpu"]]

        def load() -> Any:
            pieces, data = external_pieces(model, {_DATA: 1})
            if length_of(data[_DATA]) <= _WORTH_MAPPING:
                write_pieces(inline_pieces(model), buffer := io.BytesIO())
                return ort.InferenceSession(buffer.getvalue(), options, chosen)
            with scratch_folder() as folder:
                # Windows cannot remove a mapped file while the session lives.
                weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                for name, content in {_MODEL: pieces, **data}.items():
                    with explained_scratch(), (folder / name).open("wb") as file:
                        write_pieces(content, file)
                return ort.InferenceSession(str(folder / _MODEL), options, chosen)

        self._session = _load_at_known_opset(model, load)

    def run(self, outputs: list[str] | None, feeds: Feeds) -> list[Any]:
        """The named outputs, or else all of them."""
        try:
            return list(self._session.run(outputs, feeds))
        except Exception as error:  # onnxruntime's errors have no common base
            raise DataError(f"the model fails on a sample: {_cause(error)}") from error


def _load_at_known_opset(model: Model, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except AfeError:
        raise
    except Exception as error:
        is_too_new = "ValidateOpsetForDomain" in str(error)
        lacks_kernel = is_too_new or "NOT_IMPLEMENTED" in str(error)
        for opset in model.proto.opset_import:
            # Opset 22 only adds BF16, and onnxruntime's kernels for some operators end at 21.
            if (opset.domain, opset.version) == ("", 22) and lacks_kernel:
                opset.version = 21
                return _load_at_known_opset(model, load)
        cause = "its opset is too new; upgrade onnxruntime" if is_too_new else _cause(error)
        raise ModelError(f"onnxruntime cannot load the model: {cause}") from error


def _cause(error: Exception) -> str:
    text = str(error).rpartition(f"{_MODEL} failed:")[2].removeprefix("[ONNXRuntimeError] : ")
    return first_line(RuntimeError(text))


def is_available(provider: str) -> bool:
    """Whether this onnxruntime has a provider."""
    import onnxruntime as ort

    try:
        return bool(_provider(provider, ort.get_available_providers()))
    except DataError:
        return False


def _provider(name: str, available: list[str]) -> tuple[str, dict[str, str]]:
    """A provider's own name, or a short one such as cpu, cuda:1 or trt."""
    word, _, device = name.lower().removesuffix("executionprovider").partition(":")
    for provider in available:
        if provider.lower() == f"{_SHORT_NAMES.get(word, word)}executionprovider":
            return provider, {"device_id": device} if device else {}
    raise DataError(
        f"this onnxruntime has no provider {name!r}; choose from {', '.join(available)}"
    )
