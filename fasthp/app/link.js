// The page's link to the server, which holds all the state, and small tools for showing it.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const { memory, state: firstState } = embedded("start-with");
const listeners = [];
let state = firstState;
let ended = false;

const address = (path, query = {}) => `${path}?${new URLSearchParams({ token: TOKEN, ...query })}`;
const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}`;

function formatSize(bytes) {
  const [scale, unit] = bytes >= 1e9 ? [1e9, "GB"] : bytes >= 1e6 ? [1e6, "MB"] : [1e3, "kB"];
  return `${(bytes / scale).toFixed(1)} ${unit}`;
}

// Call `show` with what `pick` takes from the state: now, and whenever that changes.
function watch(pick, show) {
  let last;
  const listener = () => {
    const picked = pick(state), text = JSON.stringify([picked]);
    if (text !== last) (last = text), show(picked);
  };
  listeners.push(listener);
  listener();
}

function adopt(next) {
  state = next;
  listeners.forEach((listener) => listener());
}

function complain(text) {
  $("#trouble span").textContent = text;
  $("#trouble").hidden = !text;
}

// Promise the response, or null if the server has gone.
const post = (url, body) => (ended ? null : fetch(url, { method: "POST", body }).catch(() => null));

// Promise {reply} or {error} for one of the session's actions.
async function ask(action, parts = {}) {
  const response = await post(address(`/do/${action}`), JSON.stringify(parts));
  if (!response?.ok) return { error: "The app has ended. Start it again with fasthp app." };
  const answer = await response.json();
  adopt(answer.state);
  return answer;
}

// As `ask`, with any error in the banner.
async function act(action, parts) {
  complain((await ask(action, parts)).error ?? "");
}

// Leave something with the server, from which a reload or another tab starts.
let remembering;
function remember(entries) {
  Object.assign(memory, entries);
  clearTimeout(remembering);
  remembering = setTimeout(() => ask("remember", memory), 300);
}

function connect() {
  const socket = new WebSocket(`ws://${location.host}${address("/state")}`);
  socket.onmessage = (message) => adopt(JSON.parse(message.data));
  socket.onclose = ({ wasClean }) => {
    if (!wasClean && !ended) return setTimeout(reconnect, 1000);
    ended = true;
    complain("The app has ended. Start it again with fasthp app.");
  };
}

// After a laptop's sleep, or a broken tunnel.
async function reconnect() {
  const { error } = await ask("remember");
  complain(error ?? "");
  if (error) addEventListener("focus", reconnect, { once: true });
  else connect();
}

function fillSelect(select, options, value) {
  select.replaceChildren(...options.map(([text, value]) => new Option(text, value)));
  select.value = value;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
  return select;
}

function showFigures(list, figures) {
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value ?? "–"));
  list.replaceChildren(...Object.entries(figures).map(figure));
}
