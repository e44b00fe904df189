"""The shape of the source: imports point down, and a default fit is short to read."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import healpy as hp
import numpy as np

# A module imports only from its own layer and from those before it.
LAYERS = [
    "errors progress compiling kernels",
    "sphere",
    "ops",
    "io",
    "priors",
    "models summary",
    "field labelled rendering regridding",
    "evaluation",
    "fitting codec",
    "report",
    "app",
    "cli",
]
TRACED_FIT = """
import sys, threading
import fasthp.cli.batch, fasthp.fitting.fit, fasthp.io.fits.fits_map, fasthp.ops.backend
from fasthp.cli.fit import main

fasthp.ops.backend.cpu_backend()
modules = set()
def note(frame, event, _):
    modules.add(frame.f_globals.get("__name__", "") if frame.f_code.co_filename.endswith(".py") else "")
sys.setprofile(note)
threading.setprofile(note)
main(["sky.fits", "--device=cpu"])
print(*sorted(name for name in modules if name.startswith("fasthp")))
"""


def imports(root):
    """Return what each module imports of the package, wherever in the file it does so."""
    paths = {*(root / "fasthp").rglob("*.py"), *(root / "fasthp/kernels").glob("*.py")}
    sources = {".".join(path.relative_to(root).with_suffix("").parts): path for path in paths}
    found = {}
    for module, path in sources.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {name for node in nodes for name in (node.module, *(f"{node.module}.{a.name}" for a in node.names))}
        found[module] = names & sources.keys()
    return found


def test_imports_point_down_and_have_no_cycle(pytestconfig):
    graph = imports(pytestconfig.rootpath)
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)
    height = {name: place for place, layer in enumerate(LAYERS) for name in layer.split()}
    for module, imported in graph.items():
        own = len(LAYERS) if module.endswith("__main__") else height.get(module.split(".")[1], len(LAYERS))
        assert not [name for name in imported if height[name.split(".")[1]] > own], module


def test_a_default_fit_runs_through_few_files(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    hp.write_map(tmp_path / "sky.fits", np.sin(np.arange(3072.0)), nest=True, dtype="f4")
    said = subprocess.check_output([sys.executable, "-c", TRACED_FIT], cwd=tmp_path, text=True)
    modules = said.splitlines()[-1].split()
    assert "fasthp.fitting.fit" in modules and len(modules) <= 35, modules
