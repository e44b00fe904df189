import os
import resource
import subprocess
import sys

import numba
import pytest

import fasthp.compiling  # noqa: F401
from fasthp import progress

CALLER = """
from pathlib import Path
from fasthp.compiling import cached_jit, digest_of
from constants import VALUE

@cached_jit(digest_of(Path(__file__).parent.glob("*.py")))
def value():
    return VALUE

print(value(), sum(value.stats.cache_hits.values()))
"""


def test_cached_code_follows_a_constant_in_another_file(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    (tmp_path / "caller.py").write_text(CALLER)
    printed = []
    for value in 1, 1, 22:
        (tmp_path / "constants.py").write_text(f"VALUE = {value}")
        printed.append(subprocess.check_output([sys.executable, tmp_path / "caller.py"], text=True).split())
    assert printed == [["1", "0"], ["1", "1"], ["22", "0"]]


@pytest.mark.parametrize("folder", ["writable", "impossible", "full"])
def test_code_is_cached_in_the_users_folder_or_not_at_all(tmp_path, pytestconfig, folder):
    (tmp_path / "caller.py").write_text(CALLER)
    (tmp_path / "constants.py").write_text("VALUE = 5")
    cache = tmp_path / ("caller.py/cache" if folder == "impossible" else "cache")
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(pytestconfig.rootpath), "XDG_CACHE_HOME": str(cache), "HOME": str(cache)}

    def limit_files():
        if folder == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    command = [sys.executable, "-B", tmp_path / "caller.py"]
    assert subprocess.check_output(command, env=environment, preexec_fn=limit_files).split() == [b"5", b"0"]
    cached = list(tmp_path.rglob("*.nbc"))
    assert len(cached) == (folder == "writable") and all(path.is_relative_to(cache) for path in cached)


def test_only_a_first_compilation_with_an_audience_is_announced(monkeypatch, capsys):
    def compile_one():
        function = numba.njit(eval("lambda: 1", {"__name__": "fasthp.example"}))
        assert function() == 1
        return function

    monkeypatch.setattr(progress, "_said_compiling", False)
    with progress.Progress("work", 1, shown=False):
        compiled = compile_one()
    with progress.Progress("work", 1, shown=True):
        assert compiled() == numba.njit(lambda: 1)() and not capsys.readouterr().err
        compile_one(), compile_one()
    assert capsys.readouterr() == ("", progress.COMPILING + "\n")
