"""The Python around the kernels keeps a GPU's rules."""

import os
import subprocess
import sys

import pytest
import torch


def test_everything_runs_on_the_standin(pytestconfig):
    pytest.importorskip("triton")
    if torch.version.cuda and torch.cuda.is_available():
        pytest.skip("the other tests run on the real GPU")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.standin.gpu", "tests/standin/cases.py"]
    environment = os.environ.copy()
    if "FASTHP_DATA" in environment:
        environment["FASTHP_DATA"] = str(pytestconfig.invocation_params.dir / environment["FASTHP_DATA"])
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
