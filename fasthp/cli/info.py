"""Describe a map, a model or a compressed file."""

import argparse
from collections.abc import Sequence

from fasthp.cli.parser import Parser
from fasthp.io.files import is_model


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("info", __doc__)
    parser.add_argument("file", metavar="FILE", help="any input, a model or an .fhz file")
    parser.run(_info, argv)


def _info(arguments: argparse.Namespace) -> None:
    from fasthp.codec.reader import is_compressed

    if is_model(arguments.file):
        from fasthp.models.facts import describe
    elif is_compressed(arguments.file):
        from fasthp.codec.reader import describe
    else:
        from fasthp.io.inputs import describe
    print(*describe(arguments.file), sep="\n")
