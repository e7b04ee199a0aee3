"""Give a language model that came without samples some that it has written itself."""

from __future__ import annotations

from dataclasses import replace

from afe_onnx.driver.job import Job
from afe_onnx.driver.reading import graph_of
from afe_onnx.driver.stages import annotate, calibrate, lower
from afe_onnx.errors import DataError, ModelError
from afe_onnx.runtime.execute.outputs import default_session
from afe_onnx.runtime.execute.session import THREADS
from afe_onnx.runtime.samples import Samples
from afe_onnx.runtime.samples.generated import TEXTS, Decoder


def with_own_samples(job: Job) -> Job:
    """A plainly rounded draft writes them, so the float model need not fit in memory."""
    if not (decoder := Decoder.of(job.source)):
        return job
    draft = graph_of(lower(annotate(calibrate(job))), job.source)
    try:
        run = default_session(draft, job.options.providers, THREADS)
        texts = decoder.samples(run, job.options.progress)
    except (ModelError, DataError) as error:
        return job.warning(f"the model cannot write its own samples ({error}); give --text")
    job = replace(job, samples=Samples(texts, job.graph, job.source))
    return job.warning(f"the samples are {TEXTS} texts by the model itself; --text gives your own")
