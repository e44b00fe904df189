import subprocess
import sys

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
    (tmp_path / "caller.py").write_text(CALLER)
    printed = []
    for value in 1, 1, 22:
        (tmp_path / "constants.py").write_text(f"VALUE = {value}")
        printed.append(subprocess.check_output([sys.executable, tmp_path / "caller.py"], text=True).split())
    assert printed == [["1", "0"], ["1", "1"], ["22", "0"]]
