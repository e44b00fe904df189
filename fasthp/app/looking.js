// The viewer, fed with frames by the server, and the sliders that say which of a file's maps it shows.
"use strict";

const BETWEEN = 0.125; // a slider's step, where a model may be seen between the map's own times and levels

// `wanted` is the class Wanted of frames.py, less its layers.
const look = { wanted: null, between: false, controls: [] };
const viewer = new Viewer($("#viewer"), fetchFrame, { ownsWheel: true, changed: rememberLook });
const fill = viewer.toggle("Fill gaps", () => look.wanted?.fill, () => want({ fill: !look.wanted.fill }));
viewer.tools.lastChild.append(fill);

async function fetchFrame({ offsets, index, lon, lat, size }, layers) {
  const asked = { map: state.map.number, run: state.shown?.number ?? null, dots: { lon, lat, size }, wanted: { ...look.wanted, layers } };
  const response = await post(address("/frame", { asked: JSON.stringify(asked) }), offsets);
  const header = response?.ok ? JSON.parse(response.headers.get("X-Frame")) : { error: "" };
  const body = await response?.arrayBuffer().catch(() => null);
  if ("error" in header || !body) return Object.fromEntries(layers.map((layer) => [layer, header.error ?? ""]));
  look.labels = header.labels;
  look.controls.forEach((update) => update());
  const values = new (header.size === 4 ? Float32Array : Float64Array)(body);
  let taken = 0;
  const next = (layer) => ({ values: values.subarray(taken, (taken += index.length)), scale: header.scales[layer] });
  return Object.fromEntries(layers.map((layer) => [layer, header.texts[layer] ?? next(layer)]));
}

function layersOf({ map, shown }) {
  return map.kind !== "map" ? ["Result"] : shown ? LAYERS : ["Original"];
}

function rememberLook() {
  const { wanted, between } = look;
  remember({ look: { map: state.map.number, view: viewer.view, style: viewer.style, wanted, between } });
}

function want(changes) {
  look.wanted = { ...look.wanted, ...changes };
  look.controls.forEach((update) => update());
  viewer.hurry();
  rememberLook();
}

// `read` and `write` reach its place in `look.wanted`.
function slider(name, count, { read, write, label, blends, applies = () => true }) {
  const input = element("input", { type: "range", min: 0, max: count - 1, ariaLabel: name, oninput: () => write(Number(input.value)) });
  const output = element("output", { ariaLive: "off" }), root = element("label", { className: "slider" }, element("span", {}, name, output), input);
  look.controls.push(() => {
    root.hidden = !applies();
    input.step = blends && look.between ? BETWEEN : 1;
    input.value = read();
    input.ariaValueText = output.textContent = (look.labels && label(look.labels)) ?? "";
  });
  return root;
}

function makeSliders({ variables, axes, steps }) {
  Object.assign(look, { controls: [], labels: null });
  const parts = [];
  if (variables.length > 1) {
    const select = element("select", { onchange: () => want({ variable: Number(select.value) }) });
    fillSelect(select, variables.map(({ name }, place) => [name, place]), look.wanted.variable);
    parts.push(element("label", {}, "Show", select));
  }
  if (steps > 1) {
    parts.push(slider("time", steps, { read: () => look.wanted.step, write: (step) => want({ step }), label: ({ time }) => time, blends: true }));
  }
  axes.forEach(({ name, count, blends }, axis) => {
    const read = () => look.wanted.places[axis], write = (place) => want({ places: look.wanted.places.with(axis, place) });
    const applies = () => variables[look.wanted.variable].axes.includes(axis);
    parts.push(slider(name, count, { read, write, label: (labels) => labels.axes[axis], blends, applies }));
  });
  const onclick = () => {
    look.between = !look.between;
    want({ step: Math.round(look.wanted.step), places: look.wanted.places.map(Math.round) });
  };
  const between = element("button", { onclick, title: "Show the model between the map's own times and levels" }, "In between");
  look.controls.push(() => {
    between.ariaPressed = look.between;
    between.hidden = !(steps > 1 || axes.some((axis) => axis.blends)) || !(look.between || state.shown?.is_model);
  });
  $("#sliders").replaceChildren(...parts, between);
  look.controls.forEach((update) => update());
}

watch(({ map }) => map.number, () => {
  const { map } = state, kept = memory.look?.map === map.number ? memory.look : null;
  const first = { variable: 0, places: map.axes.map((axis) => Math.floor(axis.count / 2)), step: 0, fill: false };
  Object.assign(look, { wanted: kept?.wanted ?? first, between: kept?.between ?? false });
  makeSliders(map);
  viewer.open(map.box, layersOf(state));
  if (kept) viewer.arrange(kept.view, kept.style);
});

watch(layersOf, (layers) => viewer.open(state.map.box, layers));

watch(({ shown, runs }) => [shown?.number, shown?.version, shown?.status, runs.some((run) => run.status === "running")], ([, , , running]) => {
  viewer.live = running;
  fill.disabled = !state.shown?.is_model;
  look.controls.forEach((update) => update());
  viewer.refresh(["Result", "Error"]);
});

// A series is fitted a step at a time, and the viewer goes along.
watch(({ shown }) => (shown?.progress?.stage === "training" && shown.progress.steps > 1 ? shown.progress.step : null), (step) => {
  if (step !== null) want({ step });
});
