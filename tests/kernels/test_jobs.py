"""On a real GPU, every kind of fit gives the CPU's results."""

import pytest
import torch

from perf.bench_paths import JOBS, NSIDE


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", JOBS)
def test_cuda_gives_the_cpus_results(name):
    job = JOBS[name](NSIDE // 2)
    field = job.fit("cuda")
    figures = job.compare(field, job.use(field))
    assert figures["agrees"], figures
