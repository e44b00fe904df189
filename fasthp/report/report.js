// Draws the report's maps from the rasters in the page, and its charts, one after another.
"use strict";

const NO_VALUE = -32768;

// Undo `pack` of rasters.py.
async function unpack({ codes, centre, size, gain }) {
  const packed = new Blob([Uint8Array.from(atob(codes), (letter) => letter.charCodeAt(0))]);
  const stream = packed.stream().pipeThrough(new DecompressionStream("deflate"));
  const whole = new Int16Array(await new Response(stream).arrayBuffer());
  return (at) => (whole[at] === NO_VALUE ? NaN : centre + size * Math.sinh(whole[at] / gain));
}

async function openRaster(raster) {
  const [original, error, beyond] = await Promise.all([raster.original, raster.error, raster.beyond].map(unpack));
  const { west, east, south, north, rows, columns } = raster;
  return {
    Original: original,
    Result: (at) => (Number.isNaN(original(at)) ? beyond(at) : original(at) + error(at)),
    Error: error,
    // The sample that holds a place, or -1.
    find(lon, lat) {
      const across = ((((lon - west) % 360) + 360) % 360) / (east - west), up = (lat - south) / (north - south);
      if (across >= 1 || up < -1e-6 || up > 1 + 1e-6) return -1;
      return clamp(Math.floor(up * rows), 0, rows - 1) * columns + Math.floor(across * columns);
    },
  };
}

async function showMaps(root, maps) {
  const rasters = await Promise.all(maps.rasters.map(openRaster)); // the finest first
  const supply = ({ offsets, index, lon, lat }, layers) => {
    const values = layers.map(() => new Float64Array(index.length).fill(NaN));
    for (let dot = 0; dot < index.length; dot++) {
      for (const raster of rasters) {
        const at = raster.find(lon + offsets[2 * dot], lat + offsets[2 * dot + 1]);
        if (at < 0) continue;
        for (let place = 0; place < layers.length; place++) values[place][dot] = raster[layers[place]](at);
        break;
      }
    }
    return Object.fromEntries(layers.map((layer, place) => [layer, { values: values[place], scale: maps.scales[layer] }]));
  };
  const viewer = new Viewer(root, supply, { flat: true });
  viewer.open(maps.box);
  if (!maps.worst) return;
  const onclick = () => {
    viewer.arrange({ ...maps.worst, flat: false });
    viewer.point([0.5, 0.5]);
  };
  viewer.tools.append(element("button", { onclick }, "Largest error"));
}

(async () => {
  for (const target of document.querySelectorAll(".viewer, .chart")) {
    const content = JSON.parse(target.querySelector("script").textContent);
    target.replaceChildren();
    await (target.matches(".viewer") ? showMaps : drawChart)(target, content);
    await sleep(0);
  }
  document.body.ariaBusy = false;
})();
