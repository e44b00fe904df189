"""The check of a report's outputs, which needs none of the slow imports."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fasthp.errors import InputError
from fasthp.io.files import check_output


def check_outputs(page: str | Path, json_path: str | Path | None, *, overwrite: bool, inputs: Iterable[Any]) -> None:
    """Those of `inputs` that are not paths are passed over."""
    if Path(page).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is an HTML page: end its name in .html, not {Path(page).name!r}")
    if json_path is not None and os.path.realpath(json_path) == os.path.realpath(page):
        raise InputError("the page and the JSON file need different names")
    paths = [str(given) for given in inputs if isinstance(given, str | os.PathLike)]
    for path in filter(None, (page, json_path)):
        check_output(path, overwrite=overwrite, inputs=paths)
