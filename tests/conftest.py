import os

# Test processes share the cores, and threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

# Triton reads this when a kernel is defined. On a GPU the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from fasthp import progress
from fasthp.cli.parser import own_process
from fasthp.ops.backend import cpu_backend, triton_backend

own_process()
progress._said_compiling = True  # or a cold cache would add a line to what some test reads on stderr


@pytest.fixture(scope="session")
def data_dir(pytestconfig):
    if "FASTHP_DATA" not in os.environ:
        pytest.skip("FASTHP_DATA does not name a folder of real maps")
    return (pytestconfig.invocation_params.dir / os.environ["FASTHP_DATA"]).resolve()


def mend_old_interpreter():
    """Under NumPy 2.4, Triton 3.6's interpreter cannot loop over a range that a kernel's argument bounds."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended


@pytest.fixture(scope="session")
def triton():
    """The Triton back end and the device that it runs on."""
    if pytest.importorskip("triton").__version__.startswith("3.6"):
        mend_old_interpreter()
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
    from fasthp.cli.demo import simulate_sky

    values = simulate_sky(32, 0)
    values.flags.writeable = False
    return values
