"""All that the app holds, which every tab shares, and what the page can ask of it."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fasthp.app.budget import SWEPT_BITS, Options, cost, default_options, grid_menus, read_options, within_bits
from fasthp.app.folder import Folder, save
from fasthp.app.frames import Dots, Frame, Wanted, make_frame
from fasthp.app.maps import Choice, Opened, Values, open_result
from fasthp.app.runs import Run, Worker, score
from fasthp.errors import InputError, require_choice
from fasthp.field import Field
from fasthp.fitting.settings import Settings
from fasthp.io.source import Source
from fasthp.io.table import UnknownOrderingError
from fasthp.report.writing import write_report
from fasthp.sphere.grids import Scattered

DEMO = "demo_sky.fits"
_NO_RESULT = {"failed": "This run failed", "cancelled": "This run was stopped before it had a result"}
_WAITING = "Getting ready. The very first run also compiles, for about a minute"

Reply = dict[str, Any] | None


class Session:
    """Results wait in `scratch`. `named` is the FILE of the command line, which alone may lie outside the folder."""

    ACTIONS = "browse open show plan start sweep pause resume stop remove remember export".split()  # noqa: SIM905

    def __init__(
        self, root: Path, scratch: Path, write_demo: Callable[[Path], None], device: torch.device, named: str | None
    ) -> None:
        self.folder, self.device = Folder(root), device
        self._scratch, self._write_demo, self._named = scratch, write_demo, named
        self.maps: dict[Opened, dict[str, Any]] = {}  # each with its number, its menus of grids and its defaults
        self.runs: list[Run] = []
        self.shown: Run | None = None
        self.unordered: Choice | None = None  # a map whose ordering the user is being asked for
        self.memory: dict[str, Any] = {}  # the page's own: its form and its view
        self.saved: list[str] = []
        self._numbers, self._map_numbers, self._exports = itertools.count(1), itertools.count(), itertools.count()
        self.worker = Worker(device, self._follow)
        self.open(file=named)
        if self.unordered:
            self._switch(self._opened(Choice()))

    def browse(self, name: str) -> Reply:
        return self.folder.listing(name)

    def open(self, select: Mapping[str, str] | None = None, **chosen: Any) -> None:
        choice = Choice(**chosen, select=tuple(sorted((select or {}).items())))
        try:
            self._switch(self._opened(choice))
            self.unordered = None
        except UnknownOrderingError:
            self.unordered = choice

    def show(self, run: int) -> None:
        self.shown = self._run(run)
        self.opened = self.shown.opened

    def plan(self, form: Mapping[str, object]) -> Reply:
        with self.worker.turns.guest():
            return cost(self._original(), read_options(form), self.device)

    def start(self, form: Mapping[str, object]) -> None:
        self._submit("fit", self._checked(form))

    def sweep(self, form: Mapping[str, object]) -> None:
        """Fit at several sizes, and compress to the same. The compressor sees every pixel, so the fits do too."""
        replaced = ("nside_grid", "grid_rows", "max_size", "precision", "holdout")
        options = self._checked({name: value for name, value in form.items() if name not in replaced})
        opened, info = self.opened, self.opened.info
        with self.worker.turns.guest():
            fits = within_bits(opened, options, SWEPT_BITS, self.device)
        for sized in fits:
            self._submit("fit", sized)
        if not isinstance(info.grid, Scattered):
            share = 1 if info.partial else opened.counts.sum() / (len(info.columns) * info.steps * info.npix)
            for bits in SWEPT_BITS:
                self._submit("compression", {"bpp": float(f"{bits * share:.3g}")})
        if not fits:
            raise InputError(f"no model of this map is as small as {max(SWEPT_BITS):g} bits a value")

    def pause(self) -> None:
        self._wish("pause")

    def resume(self) -> None:
        self._wish("go")

    def stop(self) -> None:
        for run in self.runs:
            if run.status == "queued":
                run.status = "cancelled"
        self._wish("stop")

    def remove(self, run: int) -> None:
        removed = self._run(run)
        if not removed.is_over:
            raise InputError("stop this run first")
        self.runs = [other for other in self.runs if other is not removed]
        if removed.kind != "file":
            removed.path.unlink(missing_ok=True)
        self._switch(self.opened, keep=self.shown is not removed)

    def remember(self, **entries: Any) -> None:
        self.memory = self.memory | entries

    def export(self, kind: str, name: str, run: int | None = None, precision: str = "", replace: bool = False) -> Reply:
        """Save a run's "result" or its "report" in the folder, or the "demo" sky."""
        require_choice("export", kind, ("result", "report", "demo"))
        chosen = None if kind == "demo" else self._run(run)
        if chosen is not None and chosen.status != "finished":
            raise InputError("this run has no finished result")
        made = self._demo() if chosen is None else chosen.path
        suffix = ".html" if kind == "report" else ".safetensors" if chosen and chosen.precisions else made.suffix
        inputs = [path for opened in (self.opened, *(run.opened for run in self.runs)) for path in opened.inputs]
        target = self.folder.target(name, suffix, replace=replace is True, inputs=inputs)
        new, rmse = self._scratch / f"export-{next(self._exports)}{suffix}", None
        with self.worker.turns.guest():
            if chosen is not None and kind == "report":
                self._original(chosen.opened)
                write_report(chosen.opened.path, made, new, **chosen.opened.keywords, device=self.device)
            elif chosen is not None and precision not in ("", *chosen.precisions[:1]):
                rmse = self._round(chosen, precision, new)
        save(new if new.exists() else made, target, replace=replace is True)
        new.unlink(missing_ok=True)
        self.saved.append(name)
        return {"bytes": target.stat().st_size, "rmse": rmse}

    def frame(self, number: int, run: int | None, dots: Dots, wanted: Wanted) -> Frame | None:
        """Return None if the page asks about a map or a run that is no longer shown."""
        opened, shown = self.opened, self.shown
        if (number, run) != (self.maps[opened]["number"], shown and shown.number):
            return None
        if wanted.layers == ["Original"] or shown is None or not (shown.snapshot or shown.status == "finished"):
            why = "" if shown is None else _NO_RESULT.get(shown.status, _WAITING)
            return make_frame(opened, why, np.zeros(len(opened.info.columns)), dots, wanted)
        with self.worker.turns.guest():
            result: Values | str = shown.snapshot or _NO_RESULT.get(shown.status) or self._result(shown)
            reaches = np.zeros(len(opened.info.columns)) if shown.reaches is None else shown.reaches
            return make_frame(opened, result, reaches, dots, wanted)

    def _opened(self, choice: Choice) -> Opened:
        """A choice that has runs is the same map as before. Any other is read afresh."""
        if known := next((run.opened for run in self.runs if run.opened.choice == choice and run.kind != "file"), None):
            return known
        path: str | Path = self._demo() if choice.file is None else choice.file
        if choice.file not in (None, self._named):
            path = self.folder.readable(str(choice.file))
        mask = None if choice.mask_file is None else self.folder.readable(choice.mask_file)
        with self.worker.turns.guest():
            opened = Opened(choice, path, mask, self.device)
        grids = grid_menus(opened.original) if opened.original else {}
        defaults = default_options(opened, grids, self.device) if opened.original else {}
        self.maps[opened] = {"number": next(self._map_numbers), "grids": grids, "defaults": defaults}
        if opened.original is None:
            run = Run(next(self._numbers), opened, "file", {}, Path(path))
            run.finish(opened.values)
            self.runs = [*(other for other in self.runs if other.opened.choice != choice), run]
        return opened

    def _switch(self, opened: Opened, *, keep: bool = False) -> None:
        """Show a map with its latest run, and forget the maps that nothing refers to."""
        if not keep:
            begun = [run for run in self.runs if run.opened is opened and run.status not in ("queued", "cancelled")]
            self.opened, self.shown = opened, begun[-1] if begun else None
        used = {opened, *(run.opened for run in self.runs)}
        self.maps = {each: about for each, about in self.maps.items() if each in used}

    def _demo(self) -> Path:
        path = self._scratch / DEMO
        if not path.exists():
            self._write_demo(path)
        return path

    def _original(self, opened: Opened | None = None) -> Source:
        original = (opened or self.opened).original
        if original is None:
            raise InputError("this needs an original map, not a model or a compressed file")
        return original

    def _checked(self, form: Mapping[str, object]) -> Options:
        options = read_options(form)
        Settings(**options).resolved(self._original().info.grid)
        return options

    def _submit(self, kind: str, options: Options) -> None:
        number = next(self._numbers)
        path = self._scratch / f"run-{number}{'.safetensors' if kind == 'fit' else '.fhz'}"
        run = Run(number, self.opened, kind, options, path)
        self.runs = [*self.runs, run]
        self.worker.submit(run)

    def _follow(self, run: Run) -> None:
        if run.opened is self.opened:
            self.shown = run

    def _run(self, number: int | None) -> Run:
        for run in self.runs:
            if run.number == number:
                return run
        raise InputError(f"there is no run {number}")

    def _wish(self, wish: str) -> None:
        for run in self.runs:
            if run.status in ("running", "paused") and run.wish != "stop":
                run.wish = wish
        self.worker.turns.wake()

    def _result(self, run: Run) -> Values:
        return run.opened.values if run.kind == "file" else open_result(run.path, self.device)

    def _round(self, run: Run, precision: str, path: Path) -> float | None:
        """Write a run's model in another precision. Return its error then, if there is an original."""
        require_choice("precision", precision, run.precisions)
        model = self._result(run)
        assert isinstance(model, Field)
        model.rounded(precision).save(path)
        if run.opened.original is None:
            return None
        errors, _ = score(run.opened, open_result(path, self.device))
        return run.opened.overall([each.rmse for each in errors])
