// Elements, numbers and charts, for the report and the app. Text only ever enters a page as text.
"use strict";

const $ = (selector) => document.querySelector(selector);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const embedded = (id) => JSON.parse(document.getElementById(id).textContent);
const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function formatNumber(value, digits = 4) {
  const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
  const text = size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
  return text.replace(/^-/, "−");
}

// How many digits tell `value` from one that is `step` away.
const digitsFor = (value, step) => clamp(Math.ceil(Math.log10(Math.abs(value) / step)) + 1, 1, 16);

// The smallest of 1, 2 or 5 times a power of ten that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least * (1 - 1e-9));
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step - 1e-9), count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length: clamp(count, 0, 100) }, (_, place) => (first + place) * step);
}

// Draw a figure of charts.py. Where a finger scrolls the page, dragging a chart must do the same.
function drawChart(target, { data, layout }) {
  const scrolls = matchMedia("(pointer: coarse), (max-width: 700px)").matches;
  const axis = { gridcolor: themeColour("raised"), zerolinecolor: themeColour("line"), fixedrange: scrolls };
  const themed = {
    ...layout,
    xaxis: { ...layout.xaxis, ...axis },
    yaxis: { ...layout.yaxis, ...axis },
    ...(layout.yaxis2 && { yaxis2: { ...layout.yaxis2, ...axis, zeroline: false } }),
    dragmode: scrolls ? false : "zoom",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: themeColour("faint") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
  };
  return Plotly.react(target, structuredClone(data), themed, { displayModeBar: false, responsive: true });
}
