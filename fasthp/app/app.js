// The cards: choosing from the map, the budget, training, and the runs.
"use strict";

const CHART_MS = 2500; // between drawings of a chart, which take time from the fit
const GRID_WORDS = { nside_grid: (nside) => `Nside ${nside}`, grid_rows: (rows) => `${rows} rows` };
const form = $("#form");

// The map.

function choiceMenu(name, options, value, choose) {
  const select = fillSelect(element("select"), options, value);
  select.onchange = async () => {
    const choice = choose(select.value);
    if (choice) await act("open", { ...state.map.choice, ...choice });
    select.value = value; // if it opened, this menu has been replaced
    [...document.querySelectorAll("#choices select")].find((other) => other.ariaLabel === name)?.focus();
  };
  select.ariaLabel = name;
  return element("label", {}, name, select);
}

function showChoices({ choice, fields, masks, dimensions }) {
  const field = choiceMenu("Field", fields.map((name, place) => [name, place]), choice.field, (place) => ({ field: Number(place), select: {} }));
  const maskOptions = [["none", ""], ...masks.map((name) => [name, `column ${name}`]), ["a file…", "pick"]];
  if (choice.mask_file) maskOptions.push([choice.mask_file, "file"]);
  const mask = choiceMenu("Mask", maskOptions, choice.mask_file ? "file" : choice.mask ? `column ${choice.mask}` : "", (value) => {
    if (value !== "pick") return { mask: value.slice("column ".length) || null, mask_file: null };
    pickFile("Choose a mask", (name) => ({ ...choice, mask: null, mask_file: name }), false);
  });
  const others = dimensions.map(({ name, values }) =>
    choiceMenu(sentence(name), [["all", ""], ...values.map((value) => [value, value])], choice.select[name] ?? "", (value) => ({
      select: Object.fromEntries(Object.entries({ ...choice.select, [name]: value }).filter(([, chosen]) => chosen)),
    })),
  );
  $("#choices").replaceChildren(field, mask, ...others);
}

watch(({ map }) => map.number, () => {
  const { map } = state, fittable = map.kind === "map";
  document.title = `${map.name} · fasthp`;
  $("#name").textContent = map.choice.file === null ? "Demo sky" : map.name;
  $("#about").textContent = fittable ? map.about : `${map.kind}, ${map.about}`;
  $("#notes").textContent = fittable ? map.notes.join("\n") : `This is a ${map.kind}. Open a map to fit one.`;
  for (const card of ["#choices", "#budget", "#training", "#compare"]) $(card).hidden = !fittable;
  for (const unit of document.querySelectorAll(".error-unit")) unit.textContent = map.error_unit ? `RMSE in ${map.error_unit}` : "RMSE, unit not stated";
  if (!fittable) return;
  showChoices(map);
  // The form stays as it is while only the field, the level or the mask changes.
  fillForm(memory.form?.of === formKey() ? memory.form.values : map.defaults);
});

watch(({ unordered }) => unordered, (choice) => {
  $("#ordering").hidden = !choice;
  $("#ordering span").textContent = `${choice?.file} does not say how its pixels are ordered.`;
  $("#ordering").querySelectorAll("button").forEach((button, nested) => (button.onclick = () => act("open", { ...choice, nest: Boolean(nested) })));
});

// The budget.

function formKey() {
  return JSON.stringify([state.map.name, state.map.defaults]);
}

function formValues() {
  const { grid, ...values } = Object.fromEntries(new FormData(form));
  return grid ? { ...Object.fromEntries([grid.split("=")]), ...values } : values;
}

function fillForm(values) {
  for (const control of form.elements) control.value = values[control.name] ?? "";
  const grid = Object.keys(GRID_WORDS).find((name) => values[name]);
  offerGrids(grid ? `${grid}=${values[grid]}` : "");
  showCost();
}

function offerGrids(chosen) {
  const { model, preset, grid } = form.elements;
  const names = preset.value.startsWith("fourier") ? [] : ({ "": ["nside_grid", "grid_rows"], healpix: ["nside_grid"], equirect: ["grid_rows"] }[model.value] ?? []);
  const grids = names.flatMap((name) => (state.map.grids[name] ?? []).map((size) => [GRID_WORDS[name](size), `${name}=${size}`]));
  fillSelect(grid, [["automatic", ""], ...grids], chosen).disabled = !names.length;
}

async function showCost() {
  const list = $("#cost");
  if (list.ariaBusy === "true") return; // the answer under way is checked against the form
  list.ariaBusy = true;
  const asked = () => JSON.stringify([state.map.number, formValues()]), before = asked();
  const { reply, error } = await ask("plan", { form: formValues() });
  list.ariaBusy = false;
  if (asked() !== before) return showCost();
  const base = state.map.value_bytes, ratio = reply && `${formatNumber(base / reply.bytes, 3)} : 1`;
  showFigures(list, { Parameters: reply?.parameters.toLocaleString("en"), Size: reply && formatSize(reply.bytes), Ratio: ratio });
  if (error) return tell($("#design"), sentence(error), true);
  const exact = reply.exact ? ["On the map's own grid the model is exact, and nothing is trained."] : [];
  tell($("#design"), [...exact, ...reply.lines.map(sentence), `The ratio is to ${formatSize(base)} of values`].join("\n"));
}

form.oninput = ({ target }) => {
  const { grid, max_size } = form.elements;
  if (target === grid && grid.value) max_size.value = "";
  offerGrids(target === max_size && max_size.value ? "" : grid.value);
  remember({ form: { of: formKey(), values: formValues() } });
  clearTimeout(form.typing);
  form.typing = setTimeout(showCost, 250);
};

// Training.

const activeRun = () => state.runs.find((run) => ["running", "paused"].includes(run.status));

form.onsubmit = (event) => {
  event.preventDefault();
  act("start", { form: formValues() });
};
$("#sweep").onclick = () => act("sweep", { form: formValues() });
$("#pause").onclick = () => act(activeRun()?.wish === "pause" ? "resume" : "pause");
$("#stop").onclick = () => act("stop");
$("#trouble button").onclick = () => complain("");

function statusOf({ kind, status, wish, progress, message }) {
  if (status === "failed") return `failed: ${message}`;
  if (status !== "running") return status;
  if (wish === "stop") return "finishing";
  if (!progress) return kind === "fit" ? "starting" : "compressing";
  const share = progress.total ? ` ${Math.floor((100 * progress.done) / progress.total)}%` : "";
  const step = progress.step < progress.steps && progress.steps > 1 ? `, step ${progress.step + 1} of ${progress.steps}` : "";
  return `${progress.stage}${share}${step}`;
}

watch(({ runs, shown, map }) => [runs, shown?.number, map.kind], () => {
  const active = activeRun(), told = active ?? state.shown, waiting = state.runs.filter((run) => run.status === "queued").length;
  $("#control").hidden = state.map.kind !== "map" && !active;
  $("#start").disabled = state.map.kind !== "map";
  $("#start").textContent = active ? "Queue" : "Start";
  $("#pause").disabled = active?.kind !== "fit" || active.wish === "stop";
  $("#pause").textContent = active?.wish === "pause" ? "Go on" : "Pause";
  $("#stop").disabled = !active && !waiting;
  const { done = 0, total = 0 } = active?.progress ?? {};
  $("#progress").value = total ? Math.min(done / total, 1) : Number(told?.status === "finished");
  const more = waiting ? `; ${waiting} more waiting` : "";
  tell($("#status"), told ? `Run ${told.number}: ${statusOf(told)}${more}` : "Ready", told?.status === "failed");
});

watch(({ shown }) => [shown?.latest, shown?.rate], ([latest, rate]) => {
  const error = (value) => (typeof value === "number" ? formatNumber(value) : null);
  showFigures($("#errors"), {
    Trained: error(latest?.trained),
    "Held out": error(latest?.held_out),
    "Neighbour mean": error(latest?.baseline),
    "Samples a second": rate ? `${formatNumber(rate / 1e6, 3)} M` : null,
  });
});

// The runs.

function runRow(number) {
  const show = element("button", { className: "run", onclick: () => act("show", { run: number }) });
  const remove = element("button", { className: "quiet", ariaLabel: `Remove run ${number}`, onclick: () => act("remove", { run: number }) }, "✕");
  return element("li", { id: `run-${number}` }, show, remove);
}

// Rows are kept, so that the focus stays where it is.
watch(({ runs, shown }) => [runs, shown?.number], ([runs, shown]) => {
  $("#list").hidden = !runs.length;
  for (const row of [...$("#runs").children]) if (!runs.some((run) => row.id === `run-${run.number}`)) row.remove();
  for (const run of runs) {
    const [show, remove] = ($(`#run-${run.number}`) ?? $("#runs").insertBefore(runRow(run.number), $("#runs").firstChild)).children;
    const figures = [
      run.size && formatSize(run.size),
      run.ratio && `${formatNumber(run.ratio, 3)} : 1`,
      run.rmse === 0 ? "exact" : run.rmse && `RMSE ${formatNumber(run.rmse, 3)} ${run.unit === "standard deviations" ? "σ" : run.unit}`,
    ];
    const outcome = run.status === "finished"
      ? figures.filter(Boolean).map((text) => element("span", { className: "figure" }, text))
      : [element("span", { className: run.status === "failed" ? "wrong" : "aside" }, statusOf(run))];
    const title = element("span", {}, sentence(run.title), run.here ? "" : element("small", { className: "aside" }, run.map));
    const parts = [element("b", {}, run.number), title, element("span", { className: "outcome" }, ...outcome)];
    if (parts.map((part) => part.textContent).join("") !== show.textContent) show.replaceChildren(...parts);
    show.ariaCurrent = run.number === shown;
    remove.disabled = run.kind === "file" ? run.here : !["finished", "failed", "cancelled"].includes(run.status);
  }
});

// Plotly is large, so the maps do not wait for it.
const plotlyLoaded = new Promise((onload) => document.head.append(element("script", { src: address("/assets/plotly.js"), onload })));

function followChart(name, target, clicked) {
  let due = false;
  watch((state) => state[name], async () => {
    if (due) return;
    due = true;
    await Promise.all([plotlyLoaded, sleep(viewer.live ? CHART_MS : 0)]);
    due = false;
    if (!state[name]) return Plotly.purge(target), target.replaceChildren();
    const fresh = !target.firstChild;
    await drawChart(target, state[name]);
    if (fresh && clicked) target.on("plotly_click", clicked);
  });
}

followChart("curve", $("#curve"));
followChart("comparison", $("#comparison"), ({ points }) => act("show", { run: points[0].customdata }));
connect();
