"""Compare a model, a compressed file or a map with its original, in one HTML page that works offline."""

import argparse
from collections.abc import Sequence
from typing import Any

from fasthp.cli.parser import Parser, map_choices


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("report", __doc__)
    parser.add_argument("input", metavar="INPUT", help="the original map or series")
    parser.add_argument("result", metavar="RESULT", help="a model, a compressed file, or a map on INPUT's grid")
    parser.add_output("the page, ending in .html")
    parser.add_argument("--json", metavar="FILE", help="also write the page's figures")
    parser.add_map_choices("those that RESULT holds")
    parser.add_argument("--mask", metavar="NAME|FILE", help="compare only where this column or map is above zero")
    parser.add_argument("--time", metavar="T", help="the step that the maps and spectra show (default: the first)")
    parser.add_argument("--fill-gaps", action="store_true", help="also score a model where its own input was missing")
    parser.add_argument("--device", metavar="cpu|cuda[:N]", help="for a model (default: the GPU if there is one)")
    parser.run(_report, argv)


def _report(arguments: argparse.Namespace) -> None:
    from fasthp.report.destinations import check_outputs

    inputs, choices = [arguments.input, arguments.result, arguments.mask], map_choices(arguments)
    check_outputs(arguments.output, arguments.json, overwrite=arguments.overwrite, inputs=inputs)

    from fasthp.report.writing import write_report

    fields, ordering = choices.pop("fields"), choices.pop("ordering")
    figures = write_report(
        arguments.input,
        arguments.result,
        arguments.output,
        json_path=arguments.json,
        field=fields,
        nest=ordering and ordering == "nested",
        **choices,
        **{name: getattr(arguments, name) for name in ("mask", "time", "fill_gaps", "device", "overwrite")},
        progress=True,
    )
    lines = [f"note: {note}" for note in figures["notes"]] + [_line(*field) for field in figures["fields"].items()]
    print(*lines, f"wrote {arguments.output}", sep="\n")


def _line(name: str, figures: dict[str, Any]) -> str:
    if not figures["pixels"]:
        return f"{name}: no value to compare"
    parts = [f"RMSE {figures['rmse']:.4g} {figures['unit']}".rstrip(), f"maximum error {figures['max_error']:.4g}"]
    if figures["exact"]:
        parts.append("exact to rounding" if figures["rmse"] else "exact")
    elif figures["psnr"] is not None:
        parts.append(f"PSNR {figures['psnr']:.2f} dB")
    if worst := figures["worst_region"]:
        place = f"lon {worst['longitude']:.0f}, lat {worst['latitude']:.0f}"
        parts.append(f"worst region's RMSE {100 * worst['relative_rmse']:.4g}% of its own spread (at {place})")
    if figures["spectrum"] and not figures["spectrum"]["hides_worst_region"]:
        multipole = figures["spectrum"]["right_to_multipole"]
        parts.append(f"spectrum right to 1% up to l = {multipole}" if multipole else "spectrum over 1% off at l = 2")
    return f"{name}: {', '.join(parts)}"
