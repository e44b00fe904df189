"""Draw error against time from results files that hold the `convergence` benchmark, one panel each."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/error_against_time.png"))
    arguments = parser.parse_args()
    figure = Figure(figsize=(5 * len(arguments.results), 3.2), layout="constrained")
    (panels,) = figure.subplots(1, len(arguments.results), sharey=True, squeeze=False)
    for panel, path in zip(panels, arguments.results, strict=True):
        results = json.loads(path.read_text())
        for row in (row for row in results["rows"] if "curve" in row):
            factor, unit = (1e6, "uK") if row["unit"] == "K_CMB" else (1, row["unit"])
            seconds, errors = np.transpose(row["curve"])
            panel.loglog(seconds, factor * errors, ".-", label=row["case"])
            panels[0].set_ylabel(f"RMSE ({unit})")
        panel.set(title=results["environment"]["device"], xlabel="seconds of training", yticks=[10, 20, 50, 100])
        panel.yaxis.set_major_formatter(ScalarFormatter())
        panel.yaxis.set_minor_formatter(NullFormatter())
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
