// One layer of a viewer: its picture, its colour bar, and its value under the pointer.
"use strict";

const PALETTES = embedded("palettes"); // 256 colours each, as [red, green, blue]
const MISSING = [153, 153, 153];
const RELIEF = 0.16; // of the brightness, on a slope of the usual steepness

// Return a canvas's pen, cleared, that draws in CSS pixels and is as sharp as the screen.
function penFor(canvas, width, height) {
  Object.assign(canvas, { width: Math.ceil(width * devicePixelRatio), height: Math.ceil(height * devicePixelRatio) });
  const pen = canvas.getContext("2d");
  pen.scale(canvas.width / width, canvas.height / height);
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  return pen;
}

class Panel {
  constructor(layer) {
    this.layer = layer;
    this.map = element("canvas", { className: "map" });
    this.lines = element("canvas");
    this.message = element("p");
    this.marker = element("i", { hidden: true });
    this.value = element("output", { ariaLive: "off" });
    this.bar = element("canvas", { className: "bar", role: "img" });
    const ariaLabel = `${layer} map. Arrow keys turn it, plus and minus zoom, and 0 shows all.`;
    const parts = [this.map, this.lines, this.message, this.marker];
    this.stage = element("div", { className: "stage", tabIndex: 0, role: "application", ariaLabel }, ...parts);
    this.root = element("figure", { className: "panel" }, element("figcaption", {}, layer, this.value), this.stage, this.bar);
    this.root.dataset.layer = layer;
  }

  // `shown` is {values, scale} for these dots, with a scale of {palette, low, high, unit}; or a text that says why not.
  show(shown, dots) {
    const blank = typeof shown === "string";
    this.message.textContent = blank ? shown : "";
    this.dots = dots;
    this.values = blank ? null : new Float64Array(dots.columns * dots.rows).fill(NaN);
    this.ownScale = blank ? null : shown.scale;
    this.gaps = false;
    for (let dot = 0; !blank && dot < dots.index.length; dot++) {
      this.values[dots.index[dot]] = shown.values[dot];
      this.gaps ||= Number.isNaN(shown.values[dot]);
    }
  }

  // `limits` replace those of the layer's own scale.
  paint(limits, relief) {
    const { columns, rows, index } = this.dots, values = this.values;
    if (this.map.width !== columns || this.map.height !== rows) Object.assign(this.map, { width: columns, height: rows });
    const pen = this.map.getContext("2d");
    this.scale = values && { ...this.ownScale, ...limits };
    this.drawBar();
    if (!values) {
      pen.fillStyle = themeColour("raised");
      return pen.fillRect(0, 0, columns, rows);
    }
    const image = pen.createImageData(columns, rows), bytes = image.data, { low, high } = this.scale;
    const colours = PALETTES[this.scale.palette], levels = 256 / (high - low);
    const slope = (at) => values[at + columns + 1] - values[at - columns - 1] || 0; // lit from the upper left
    let steepness = 0;
    if (relief) for (const at of index) steepness += Math.abs(slope(at)) / index.length;
    for (let dot = 0; dot < index.length; dot++) {
      const at = index[dot], value = values[at], missing = Number.isNaN(value);
      const colour = missing ? MISSING : colours[clamp((value - low) * levels, 0, 255) | 0];
      const light = steepness && !missing ? 0.94 + RELIEF * clamp(slope(at) / steepness, -3, 2) : 1;
      bytes[4 * at] = colour[0] * light;
      bytes[4 * at + 1] = colour[1] * light;
      bytes[4 * at + 2] = colour[2] * light;
      bytes[4 * at + 3] = 255;
    }
    pen.putImageData(image, 0, 0);
  }

  drawBar() {
    const width = this.stage.clientWidth && Math.min(this.stage.clientWidth, 420), drawn = JSON.stringify([this.scale, width]);
    if (drawn === this.barDrawn || !width) return;
    this.barDrawn = drawn;
    const pen = penFor(this.bar, width, 46), left = 0.08 * width, length = 0.84 * width;
    this.bar.ariaLabel = "No colour scale";
    if (!this.scale) return;
    const { palette, low, high } = this.scale, unit = this.scale.unit || "unit not stated";
    const gradient = pen.createLinearGradient(left, 0, left + length, 0);
    PALETTES[palette].forEach((colour, level) => gradient.addColorStop(level / 255, `rgb(${colour})`));
    pen.fillStyle = gradient;
    pen.fillRect(left, 0, length, 9);
    Object.assign(pen, { fillStyle: themeColour("faint"), textAlign: "center" });
    const step = roundStep((high - low) / clamp(length / 55, 3, 6));
    for (const tick of multiples(step, low, high)) {
      const x = left + (length * (tick - low)) / (high - low);
      pen.fillRect(x - 0.5, 9, 1, 4);
      pen.fillText(formatNumber(tick, digitsFor(tick, step)), x, 25);
    }
    pen.fillText(unit, width / 2, 40, width);
    this.bar.ariaLabel = `Colours from ${formatNumber(low)} to ${formatNumber(high)}, ${unit}`;
  }

  // Mark a position, given as shares of the width and the height, and tell the value there. null clears both.
  point(shares) {
    this.marker.hidden = !(shares && this.values);
    this.value.textContent = "";
    if (this.marker.hidden) return;
    Object.assign(this.marker.style, { left: `${100 * shares[0]}%`, top: `${100 * shares[1]}%` });
    const { columns, rows } = this.dots, { low, high, unit } = this.scale;
    const value = this.values[Math.floor(shares[1] * rows) * columns + Math.floor(shares[0] * columns)];
    const digits = Math.max(digitsFor(value, (high - low) / 1000), 3);
    this.value.textContent = Number.isFinite(value) ? `${formatNumber(value, digits)} ${unit}` : "missing";
  }

  // Limits for what is in view, which a few extreme values do not stretch; or null if it is all one value.
  fittedLimits() {
    const known = this.values?.filter((value, at) => at % 7 === 0 && Number.isFinite(value)).sort() ?? [];
    const [low, high] = [0.01, 0.99].map((share) => known[Math.floor(share * known.length)]);
    if (!(low < high)) return null;
    return this.layer === "Error" ? { low: Math.min(low, -high), high: Math.max(-low, high) } : { low, high };
  }
}
