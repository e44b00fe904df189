"""What every command shares: one-line errors and exit status 2."""

import argparse
import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn, TextIO, cast

from fasthp.errors import InputError, Interrupted, explaining_memory_errors
from fasthp.io.files import Command, running


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"fasthp {command}".strip(), description=description, allow_abbrev=False)
        self._name = command

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")

    def add_output(self, description: str, *, required: bool = True) -> None:
        self.add_argument("-o", "--output", required=required, metavar="FILE", help=description)
        self.add_overwrite()

    def add_overwrite(self) -> None:
        self.add_argument("--overwrite", action="store_true", help="replace an existing output, on success only")

    def add_map_choices(self, field_default: str) -> None:
        """Add the flags that pick a map out of a file."""
        self.add_argument(
            "--field",
            nargs="+",
            metavar="NAME",
            help=f"columns or variables, by name or index from 0, or all (default: {field_default})",
        )
        self.add_argument(
            "--axis",
            type=assignment,
            metavar="NAME=V,V,...",
            help="the chosen columns lie along one axis, such as frequency=23,33,41",
        )
        self.add_argument(
            "--select",
            action="append",
            type=assignment,
            metavar="DIM=VALUE",
            help="one value of an extra dimension, such as level=850 or time=2024-01-31T18:00; repeatable",
        )
        self.add_argument("--hdu", type=int, metavar="N", help="FITS extension (default: the first that is a map)")
        self.add_argument("--ordering", choices=["ring", "nested"], help="for an input that does not say")
        self.add_argument(
            "--multiorder-nside",
            type=int,
            metavar="N",
            help="to flatten a multi-order map at (default: finest, to 512)",
        )

    def run(self, command: Callable[[argparse.Namespace], None], argv: Sequence[str] | None) -> None:
        """Parse `argv` and call `command`, turning the user's mistakes into one line."""
        if argv is None:
            own_process()
        with _outliving_readers():
            self._run(command, self.parse_args(argv))

    def _run(self, command: Callable[[argparse.Namespace], None], arguments: argparse.Namespace) -> None:
        from fasthp.progress import with_audience

        previous = signal.signal(signal.SIGTERM, _stop)
        try:
            facts = Command(self._name, getattr(arguments, "overwrite", False))
            with explaining_memory_errors(), with_audience(), running(facts):
                command(arguments)
        except (InputError, OSError) as error:
            self.error(str(error))
        except Interrupted as stop:
            self.exit(128 + stop.signal_number, f"{self.prog}: {stop}\n")
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            signal.signal(signal.SIGTERM, previous)


def own_process() -> None:
    """Keep the garbage collector off torch's million objects, which would take a third of a short command's time."""
    young, older, _ = gc.get_threshold()
    gc.set_threshold(young, older, 10_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # its bindings would list what is left as leaks
        gc.freeze()


class _Messages:
    """A standard stream that drops its text once nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())  # or Python's own last flush would fail too
            if error.errno not in (errno.EPIPE, errno.EBADF, errno.EIO):
                raise
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _outliving_readers() -> Iterator[None]:
    """Let the work go on where stdout or stderr is closed, from the start or by a reader such as `head`."""
    # An output that took the number of a closed stream would get the messages of C libraries.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    with os.fdopen(descriptor, "w", errors="replace") as nowhere:
        out, err = (cast(TextIO, _Messages(stream or nowhere)) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(out), redirect_stderr(err):
            yield


def map_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `open_map` that the flags of `add_map_choices` give."""
    select = _by_name("--select", arguments.select)
    axis = {"axis": lists_by_name("--axis", [arguments.axis])} if arguments.axis else {}
    others = {name: getattr(arguments, name) for name in ("hdu", "ordering", "multiorder_nside")}
    return {"fields": arguments.field or (), "select": select} | others | axis


def lists_by_name(flag: str, assignments: Sequence[tuple[str, str]] | None) -> dict[str, list[str]]:
    return {name: [part.strip() for part in text.split(",")] for name, text in _by_name(flag, assignments).items()}


def _by_name(flag: str, assignments: Sequence[tuple[str, str]] | None) -> dict[str, str]:
    texts = dict(assignments or ())
    if len(texts) < len(assignments or ()):
        raise InputError(f"{flag} names a dimension twice: name each once")
    return texts


def assignment(text: str) -> tuple[str, str]:
    dim, _, value = (part.strip() for part in text.partition("="))
    if not (dim and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not DIM=VALUE, such as level=850")
    return dim, value


def _stop(number: int, _: object) -> NoReturn:
    """Unwind, unlike the default action, so that unfinished outputs are removed."""
    raise Interrupted("stopped", number)
