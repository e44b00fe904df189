"""What every command shares: one-line errors and exit status 2."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fasthp.errors import InputError, Interrupted, explaining_memory_errors


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"fasthp {command}".strip(), description=description, allow_abbrev=False)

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
            help=f"columns or variables, by name or index from 0 (default: {field_default})",
        )
        self.add_argument(
            "--select",
            action="append",
            type=_selection,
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
        arguments = self.parse_args(argv)
        previous = signal.signal(signal.SIGTERM, _stop)
        try:
            with explaining_memory_errors():
                command(arguments)
        except (InputError, OSError) as error:
            self.error(str(error))
        except Interrupted as stop:
            self.exit(128 + stop.signal_number, f"{self.prog}: {stop}\n")
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            signal.signal(signal.SIGTERM, previous)


def map_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `open_map` that the flags of `add_map_choices` give."""
    select = dict(arguments.select or ())
    if len(select) < len(arguments.select or ()):
        raise InputError("--select names a dimension twice: it takes one value of each")
    others = {name: getattr(arguments, name) for name in ("hdu", "ordering", "multiorder_nside")}
    return {"fields": arguments.field or (), "select": select} | others


def _selection(text: str) -> tuple[str, str]:
    dim, _, value = (part.strip() for part in text.partition("="))
    if not (dim and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not DIM=VALUE, such as level=850")
    return dim, value


def _stop(number: int, _: object) -> NoReturn:
    """Unwind, unlike the default action, so that unfinished outputs are removed."""
    raise Interrupted("stopped", number)
