import os
from pathlib import Path

import pytest
import torch

# Triton reads this when a kernel is defined. On a GPU the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from fasthp.ops.backend import cpu_backend, triton_backend


@pytest.fixture(scope="session")
def data_dir():
    if "FASTHP_DATA" not in os.environ:
        pytest.skip("FASTHP_DATA does not name a folder of real maps")
    return Path(os.environ["FASTHP_DATA"]).resolve()


@pytest.fixture(scope="session")
def triton():
    """The Triton back end and the device that it runs on."""
    pytest.importorskip("triton")
    return triton_backend(), torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["cpu", "triton"])
def each_backend(request):
    return (cpu_backend(), torch.device("cpu")) if request.param == "cpu" else request.getfixturevalue("triton")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture(scope="session")
def sky():
    """A NESTED map at Nside 32."""
    from fasthp.jobs.demo import simulate_sky

    values = simulate_sky(32, 0)
    values.flags.writeable = False
    return values
