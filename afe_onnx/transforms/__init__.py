"""Transforms turn a float model into an equivalent one that is easier to round."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from afe_onnx.errors import blaming_plugin
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.targets.target import PluginTransform, Target, TransformName, step_name
from afe_onnx.transforms.arithmetic_masks import arithmetic_masks
from afe_onnx.transforms.center import center
from afe_onnx.transforms.equalize import equalize
from afe_onnx.transforms.estimate_ranges import estimate_ranges
from afe_onnx.transforms.expand_tables import expand_tables
from afe_onnx.transforms.fold_scalars import fold_scalars
from afe_onnx.transforms.fold_variances import fold_variances
from afe_onnx.transforms.fuse_gelu import fuse_gelu
from afe_onnx.transforms.fuse_norms import fuse_norms
from afe_onnx.transforms.fuse_softmax import fuse_softmax
from afe_onnx.transforms.plain_reshapes import plain_reshapes
from afe_onnx.transforms.regions import Region
from afe_onnx.transforms.rotate import rotate
from afe_onnx.transforms.scale_norms import scale_norms
from afe_onnx.transforms.scale_rows import scale_rows
from afe_onnx.transforms.scale_spectra import scale_spectra
from afe_onnx.transforms.scale_streams import scale_streams
from afe_onnx.transforms.shorten_hard_swish import shorten_hard_swish
from afe_onnx.transforms.smooth import smooth
from afe_onnx.transforms.tie_weights import tie_weights


class Transform(NamedTuple):
    """`apply` returns the same graph if it has nothing to do."""

    apply: Callable[[Graph], Graph]
    reads_ranges: bool = False  # `graph.ranges` is then measured first, where there are samples


TRANSFORMS: dict[TransformName, Transform] = {
    "estimate_ranges": Transform(estimate_ranges, reads_ranges=True),
    "expand_tables": Transform(expand_tables),
    "fuse_gelu": Transform(fuse_gelu),
    "fuse_norms": Transform(fuse_norms),
    "shorten_hard_swish": Transform(shorten_hard_swish),
    "fold_scalars": Transform(fold_scalars),
    "fp16_masks": Transform(partial(arithmetic_masks, limit=1e4)),
    "fold_variances": Transform(fold_variances),
    "tie_weights": Transform(tie_weights),
    "fuse_softmax": Transform(fuse_softmax),
    "scale_streams": Transform(scale_streams, reads_ranges=True),
    "scale_norms": Transform(scale_norms, reads_ranges=True),
    "scale_spectra": Transform(scale_spectra, reads_ranges=True),
    "small_masks": Transform(arithmetic_masks),
    "plain_reshapes": Transform(plain_reshapes),
    "rotate": Transform(rotate),
    "scale_rows": Transform(scale_rows),
}
# These name regions, whose channels `balance.py` then measures and rescales together.
BALANCERS: dict[TransformName, Callable[[Graph], Iterator[Region]]] = {
    "equalize": equalize,
    "smooth": smooth,
    "center": center,
}
# With samples these are chosen for each region too, and not applied by structure.
SHAPERS = ("rotate", "scale_rows")


def transform_of(step: TransformName | PluginTransform, target: Target) -> Transform | None:
    """The transform of a step of a target; None for one of the BALANCERS."""
    if isinstance(step, str):
        return TRANSFORMS.get(step)

    def apply(graph: Graph) -> Graph:
        with blaming_plugin(f"the transform {step_name(step)}", target.name):
            result = step(graph) or graph
            if not isinstance(result, Graph | Rewrite):
                raise TypeError(f"it gives {type(result).__name__}, not a Rewrite or the graph")
            return rebuilt(result) if isinstance(result, Rewrite) else result

    return Transform(apply, reads_ranges=True)
