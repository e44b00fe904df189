// An original, a result and the error, which turn and zoom together, by mouse, touch and keyboard.
"use strict";

const LAYERS = ["Original", "Result", "Error"];
const HURRIED_MS = 45; // for a frame while the view moves
const LIVE_MS = 18; // for one of a running fit, which waits meanwhile
const CALM_MS = 700; // for one that stays
const SETTLING_MS = 160;
const COARSEST_STEP = 4; // CSS pixels between dots
const MOST_DOTS = 1e6;
const KEY_STEP = 0.08; // of a panel's height

class Viewer {
  // `supply(dots, layers)` promises what `Panel.show` takes for each of those layers.
  // Unless the viewer `ownsWheel`, the wheel scrolls the page until a map has the focus.
  constructor(root, supply, { flat = false, ownsWheel = false, changed = () => {} } = {}) {
    Object.assign(this, { root, supply, ownsWheel, changed });
    this.view = { lon: 0, lat: 0, zoom: 1, flat };
    this.style = { graticule: true, relief: false, only: null };
    this.layers = LAYERS;
    this.limits = {}; // by layer, while the colours are fitted to a view
    this.live = false; // whether a fit is running, from which frames must take little time
    this.frames = 0;
    this.stale = new Set();
    this.msAPixel = 2e-4; // of a frame with a dot for each
    this.panels = LAYERS.map((layer) => new Panel(layer));
    this.toggles = [];
    this.position = element("span", { className: "position" });
    this.key = element("span", { className: "key", hidden: true }, "missing or masked");
    this.side = element("span");
    this.grid = element("div", { className: "panels" }, ...this.panels.map((panel) => panel.root));
    this.tools = element("div", { className: "tools" }, ...this.makeTools());
    root.append(this.tools, this.grid, element("div", { className: "legend" }, this.position, this.key, this.side));
    const resizing = new ResizeObserver(() => this.move(this.view));
    for (const { stage } of this.panels) {
      this.listen(stage);
      resizing.observe(stage);
    }
  }

  makeTools() {
    const group = (...buttons) => element("span", { className: "group" }, ...buttons);
    const restyle = (style) => this.arrange(this.view, { ...this.style, ...style });
    const shape = (text, flat) => this.toggle(text, () => this.view.flat === flat, () => this.arrange({ ...this.view, flat }));
    const only = (text, layer) => this.toggle(text, () => this.style.only === layer, () => restyle({ only: layer }));
    const flag = (text, name) => this.toggle(text, () => this.style[name], () => restyle({ [name]: !this.style[name] }));
    const button = (text, ariaLabel, onclick) => element("button", { ariaLabel, title: ariaLabel, onclick }, text);
    this.chooser = group(only("All", null), ...LAYERS.map((layer) => only(layer, layer)));
    return [
      group(shape("Globe", false), shape("Flat", true)),
      this.chooser,
      group(
        button("−", "Zoom out", () => this.move(this.projection().zoomed(1 / 2))),
        button("+", "Zoom in", () => this.move(this.projection().zoomed(2))),
        button("Reset", "Reset the view", () => this.reset()),
      ),
      group(
        flag("Graticule", "graticule"),
        flag("Relief", "relief"),
        this.toggle("Fit colours", () => "Error" in this.limits, () => this.fitColours(!("Error" in this.limits))),
      ),
    ];
  }

  // A button that shows whether `isOn()`.
  toggle(text, isOn, act) {
    const button = element("button", { onclick: () => (act(), this.markToggles()) }, text);
    this.toggles.push(() => (button.ariaPressed = Boolean(isOn())));
    return button;
  }

  markToggles() {
    this.toggles.forEach((mark) => mark());
  }

  // Show another map, which lies in `box`.
  open(box, layers = LAYERS) {
    const moved = JSON.stringify(box) !== JSON.stringify(this.box);
    Object.assign(this, { box, layers, limits: {} });
    this.side.textContent = box.sky ? "East is to the left, as the sky is seen" : "";
    this.arrange(moved ? this.home() : this.view);
  }

  home() {
    const { west, east, south, north } = this.box;
    return { ...this.view, lon: (west + east) / 2, lat: (south + north) / 2, zoom: 1 };
  }

  reset() {
    this.fitColours(false);
    this.move(this.home());
  }

  arrange(view, style = this.style) {
    this.style = style;
    const shown = this.layers.includes(style.only) ? [style.only] : this.layers;
    for (const panel of this.panels) panel.root.hidden = !shown.includes(panel.layer);
    this.chooser.hidden = this.layers.length === 1;
    this.grid.classList.toggle("single", shown.length === 1);
    this.grid.classList.toggle("wide", view.flat && this.box.whole);
    this.move(view);
    this.markToggles();
  }

  shown() {
    return this.panels.filter((panel) => !panel.root.hidden);
  }

  // All panels have one shape. On a phone they differ in size, and the largest sets the dots.
  projection() {
    const [stage] = this.shown().map((panel) => panel.stage).sort((one, other) => other.clientWidth - one.clientWidth);
    return new Projection(this.view, this.box, stage.clientWidth, stage.clientHeight);
  }

  move(view) {
    if (!this.box) return;
    this.view = { ...view, lon: wrapped(view.lon) };
    this.grid.classList.toggle("zoomed", view.zoom > 1.3);
    this.drawn = null;
    this.hurry();
    this.changed();
  }

  // Draw all quickly, and again in full once nothing has changed for a moment.
  hurry() {
    this.hurried = true;
    clearTimeout(this.settling);
    this.settling = setTimeout(() => {
      this.hurried = false;
      this.refresh();
    }, SETTLING_MS);
    this.refresh();
  }

  // Ask for these layers again. Only one request is ever under way.
  refresh(layers = LAYERS) {
    layers.forEach((layer) => this.stale.add(layer));
    this.root.ariaBusy = true;
    this.drawing ??= this.drawStale().finally(() => {
      this.drawing = null;
      this.root.ariaBusy = this.hurried;
    });
  }

  async drawStale() {
    do {
      await new Promise(requestAnimationFrame);
      const panels = this.shown().filter((panel) => this.stale.has(panel.layer));
      // An original does not change during a fit, so it can be drawn once, in full.
      const apart = this.live && !this.hurried && panels[0]?.layer === "Original";
      if (apart) this.stale.delete("Original");
      else this.stale.clear();
      if (!panels.length || !this.grid.clientWidth) continue;
      const allowed = this.hurried ? HURRIED_MS : this.live && !apart ? LIVE_MS : CALM_MS;
      const took = await this.draw(apart ? panels.slice(0, 1) : panels, allowed);
      if (this.live && this.hurried) await sleep(Math.min(took, HURRIED_MS));
    } while (this.stale.size);
  }

  // The dots are as fine as `allowed` milliseconds afford.
  async draw(panels, allowed) {
    const began = performance.now(), quickly = allowed < CALM_MS;
    const drawn = (this.drawn ??= { projection: this.projection(), dots: new Map() });
    const area = drawn.projection.width * drawn.projection.height;
    const affordable = Math.sqrt((area * this.msAPixel) / allowed);
    const finest = Math.max(quickly ? 1 : 1 / devicePixelRatio, Math.sqrt(area / MOST_DOTS));
    const step = Math.ceil(4 * Math.max(finest, Math.min(affordable, quickly ? COARSEST_STEP : 1))) / 4;
    if (!drawn.dots.has(step)) drawn.dots.set(step, drawn.projection.dots(step));
    const dots = drawn.dots.get(step), frame = await this.supply(dots, panels.map((panel) => panel.layer));
    panels.forEach((panel) => panel.show(frame[panel.layer], dots));
    this.paint(panels);
    const ruled = this.shown().map((panel) => this.style.graticule && Boolean(panel.values));
    if (drawn.ruled !== String(ruled)) this.drawLines(drawn.projection.view, ruled);
    drawn.ruled = String(ruled);
    this.frames++;
    const took = performance.now() - began, cost = (took * step ** 2) / area;
    this.msAPixel = (this.msAPixel + Math.min(cost, 4 * this.msAPixel)) / 2; // one slow frame may have read a file
    return took;
  }

  paint(panels) {
    for (const panel of panels) panel.paint(this.limits[panel.layer], this.style.relief && panel.layer !== "Error");
    this.key.hidden = !this.shown().some((panel) => panel.gaps);
    this.point(this.pointed);
  }

  // `ruled` tells which of the panels get a graticule.
  drawLines(view, ruled) {
    const drawn = new Map(); // panels that are alike share one drawing
    this.shown().forEach(({ stage, lines }, place) => {
      const { clientWidth: width, clientHeight: height } = stage, kind = `${width} ${ruled[place]}`;
      if (!width) return;
      const pen = penFor(lines, width, height), projection = new Projection(view, this.box, width, height);
      if (drawn.has(kind)) pen.drawImage(drawn.get(kind), 0, 0, width, height);
      else if (ruled[place]) projection.drawGraticule(pen);
      else projection.drawRim(pen);
      drawn.set(kind, lines);
    });
  }

  // The original and the result keep one scale, so that they can be compared.
  fitColours(fitted) {
    const [original, result, error] = this.panels.map((panel) => (fitted && !panel.root.hidden ? panel.fittedLimits() : null));
    this.limits = fitted ? { Original: original ?? result, Result: original ?? result, Error: error } : {};
    this.paint(this.shown().filter((panel) => panel.dots));
    this.markToggles();
  }

  // Tell the place and the values at a position, given as shares of a panel's width and height.
  point(shares) {
    this.pointed = shares;
    const projection = shares && (this.drawn?.projection ?? this.projection());
    const { columns, rows } = this.shown()[0].dots ?? {};
    const middle = (share, count) => (Math.floor(share * count) + 0.5) / count; // of the dot whose values are told
    const place = shares && columns && projection.place(middle(shares[0], columns) * projection.width, middle(shares[1], rows) * projection.height);
    this.shown().forEach((panel) => panel.point(place ? shares : null));
    const zooming = this.ownsWheel ? "Scroll" : "Click and scroll,";
    if (!place) return (this.position.textContent = `Drag or use the arrow keys to turn. ${zooming} or pinch to zoom.`);
    const decimals = Math.max(Math.ceil(Math.log10(projection.scale * RADIAN)), 0) + 1;
    const lon = projection.longitudeText(projection.view.lon + place[0], decimals);
    this.position.textContent = `longitude ${lon}, latitude ${projection.latitudeText(place[1], decimals)}`;
  }

  listen(stage) {
    const fingers = new Map();
    const sharesOf = (event) => {
      const { left, top, width, height } = stage.getBoundingClientRect();
      return [(event.clientX - left) / width, (event.clientY - top) / height];
    };
    const zoom = (factor, [x, y]) => {
      const projection = this.projection();
      this.move(projection.zoomed(factor, x * projection.width, y * projection.height));
    };
    const drag = (right, down) => {
      const projection = this.projection();
      this.move(projection.dragged(right * projection.width, down * projection.height));
    };
    stage.onpointerdown = (event) => {
      stage.setPointerCapture(event.pointerId);
      fingers.set(event.pointerId, sharesOf(event));
      this.point(sharesOf(event));
    };
    stage.onpointermove = (event) => {
      const now = sharesOf(event), before = fingers.get(event.pointerId);
      this.point(now.every((share) => share >= 0 && share < 1) ? now : null);
      if (!before) return;
      const [, other] = [...fingers].find(([finger]) => finger !== event.pointerId) ?? [];
      fingers.set(event.pointerId, now);
      drag((now[0] - before[0]) / fingers.size, (now[1] - before[1]) / fingers.size);
      const apart = ([x, y]) => Math.hypot((x - other[0]) * stage.clientWidth, (y - other[1]) * stage.clientHeight) + 1;
      if (other) zoom(apart(now) / apart(before), [(now[0] + other[0]) / 2, (now[1] + other[1]) / 2]);
    };
    stage.onpointerup = stage.onpointercancel = (event) => fingers.delete(event.pointerId);
    stage.onpointerleave = (event) => event.pointerType === "mouse" && this.point(null);
    stage.ondblclick = (event) => zoom(2, sharesOf(event));
    const wheel = (event) => {
      if (!(this.ownsWheel || event.ctrlKey || document.activeElement === stage)) return;
      event.preventDefault();
      zoom(Math.exp(-clamp(event.deltaY * (event.deltaMode ? 30 : 1), -300, 300) / 400), sharesOf(event));
    };
    stage.addEventListener("wheel", wheel, { passive: false });
    const across = () => (KEY_STEP * stage.clientHeight) / stage.clientWidth;
    const keys = {
      ArrowLeft: () => drag(across(), 0),
      ArrowRight: () => drag(-across(), 0),
      ArrowUp: () => drag(0, KEY_STEP),
      ArrowDown: () => drag(0, -KEY_STEP),
      "+": () => zoom(1.5, [0.5, 0.5]),
      "=": () => zoom(1.5, [0.5, 0.5]),
      "-": () => zoom(1 / 1.5, [0.5, 0.5]),
      0: () => this.reset(),
    };
    stage.onkeydown = (event) => {
      if (!(event.key in keys) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key]();
      this.point([0.5, 0.5]);
    };
  }

  // Promise a PNG of the panels, under a title.
  picture(title) {
    const panels = this.shown(), { width, height } = this.projection(), gap = 16, canvas = element("canvas");
    const size = [panels.length * (width + gap) + gap, height + 130], pen = penFor(canvas, ...size);
    pen.fillStyle = themeColour("card");
    pen.fillRect(0, 0, ...size);
    Object.assign(pen, { fillStyle: themeColour("ink"), font: pen.font.replace("11px", "14px") });
    pen.fillText(title + (this.key.hidden ? "" : " (grey is missing)"), gap, 26, size[0] - 2 * gap);
    panels.forEach(({ layer, map, lines, bar }, place) => {
      const left = gap + place * (width + gap);
      pen.fillText(layer, left, 56);
      for (const canvas of [map, lines]) pen.drawImage(canvas, left, 64, width, height);
      pen.drawImage(bar, left + (width - bar.clientWidth) / 2, height + 72, bar.clientWidth, bar.clientHeight);
    });
    return new Promise((resolve) => canvas.toBlob(resolve));
  }
}
