import dataclasses
from functools import cache
from importlib.util import find_spec
from unittest import mock

import pytest


@pytest.fixture(scope="package", autouse=bool(find_spec("triton")))
def quicker_interpreter():
    """Triton's interpreter patches its language anew at every call of a function, which takes most of its time.

    It also works out whether each integer operation overflows, and then ignores the answer.
    """
    from triton.runtime import interpreter

    launch, builder = interpreter.GridExecutor.__call__, interpreter.interpreter_builder

    def launch_patching_once(*arguments, **options):
        with mock.patch.object(interpreter, "_patch_lang", cache(interpreter._patch_lang)):
            return launch(*arguments, **options)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_patching_once),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield
