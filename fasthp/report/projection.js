// Between places on the sphere, in degrees, and positions in a panel, in CSS pixels; and the graticule.
"use strict";

const RADIAN = Math.PI / 180;
const FILLED = 0.97; // of a panel, by the whole map
const MOST_ZOOM = 1e7; // where float64 begins to blur longitudes
const wrapped = (degrees) => degrees - 360 * Math.round(degrees / 360);

// Each shape maps (longitude east of the middle, latitude), in radians, to a plane and back. `reach` is its half size.
function globe(middle) {
  const sine = Math.sin(middle), cosine = Math.cos(middle);
  return {
    reach: [1, 1],
    round: true,
    forward(lon, lat) {
      const outward = Math.cos(lat) * Math.cos(lon), z = Math.sin(lat);
      return outward * cosine + z * sine < 0 ? null : [Math.cos(lat) * Math.sin(lon), z * cosine - outward * sine];
    },
    inverse(x, y, place) {
      const facing = Math.sqrt(Math.max(1 - x * x - y * y, 0)), outward = facing * cosine - y * sine;
      place[0] = Math.atan2(x, outward);
      place[1] = Math.atan2(facing * sine + y * cosine, Math.sqrt(x * x + outward * outward));
    },
  };
}

const mollweide = {
  reach: [2 * Math.SQRT2, Math.SQRT2],
  round: true,
  forward(lon, lat) {
    // Newton's method, from a start that is right at the poles, where it would be slow.
    const rest = Math.PI * (1 - Math.abs(Math.sin(lat)));
    let gap = Math.cbrt(6 * rest);
    for (let turn = 0; turn < 6 && gap > 1e-3; turn++) gap -= (gap - Math.sin(gap) - rest) / (1 - Math.cos(gap));
    return [(2 * Math.SQRT2 * lon * Math.sin(gap / 2)) / Math.PI, Math.sign(lat) * Math.SQRT2 * Math.cos(gap / 2)];
  },
  inverse(x, y, place) {
    const angle = Math.asin(clamp(y / Math.SQRT2, -1, 1));
    place[0] = clamp((Math.PI * x) / (2 * Math.SQRT2 * Math.cos(angle)), -Math.PI, Math.PI);
    place[1] = Math.asin(clamp((2 * angle + Math.sin(2 * angle)) / Math.PI, -1, 1));
  },
};

function rectangle(stretch) {
  return {
    reach: [Math.PI * stretch, Math.PI / 2],
    round: false,
    forward: (lon, lat) => [lon * stretch, lat],
    inverse(x, y, place) {
      place[0] = x / stretch;
      place[1] = clamp(y, -Math.PI / 2, Math.PI / 2);
    },
  };
}

class Projection {
  // `view` is {lon, lat, zoom, flat}. At zoom 1 the panel holds `box`, the Extent of views.py.
  constructor(view, box, width, height) {
    Object.assign(this, { view, box, width, height, east: box.sky ? -1 : 1 });
    const stretch = Math.max(Math.cos(((box.south + box.north) / 2) * RADIAN), 0.25);
    let half = [((box.east - box.west) / 2) * RADIAN * stretch, ((box.north - box.south) / 2) * RADIAN];
    if (!view.flat) {
      this.shape = globe(view.lat * RADIAN);
      half = half.map((angle) => Math.sin(Math.min(1.1 * angle, Math.PI / 2)));
    } else if (box.sky && box.whole) {
      this.shape = mollweide;
      half = mollweide.reach;
    } else {
      this.shape = rectangle(stretch);
    }
    const fitting = ([x, y]) => FILLED * Math.min(width / 2 / x, height / 2 / y);
    this.leastZoom = fitting(this.shape.reach) / fitting(half);
    this.scale = fitting(half) * clamp(view.zoom, this.leastZoom, MOST_ZOOM); // pixels a radian, in the middle
    const room = Math.max(this.shape.reach[1] - height / 2 / this.scale, 0);
    this.raised = view.flat ? clamp(this.shape.forward(0, view.lat * RADIAN)[1], -room, room) : 0;
  }

  // Return [x, y], or null on the far side. `east` is the longitude less that of the view.
  position(east, lat) {
    const point = this.shape.forward(east * RADIAN, lat * RADIAN), { width, height, scale } = this;
    return point && [width / 2 + this.east * point[0] * scale, height / 2 - (point[1] - this.raised) * scale];
  }

  // Set `place` to [east, lat] and return it, or return null more than `slack` pixels off the map.
  place(left, top, slack = 0, place = [0, 0]) {
    const x = (this.east * (left - this.width / 2)) / this.scale, y = (this.height / 2 - top) / this.scale + this.raised;
    const across = x / (this.shape.reach[0] + slack / this.scale), up = y / (this.shape.reach[1] + slack / this.scale);
    if (this.shape.round ? across * across + up * up > 1 : Math.abs(across) > 1 || Math.abs(up) > 1) return null;
    this.shape.inverse(x, y, place);
    place[0] /= RADIAN;
    place[1] /= RADIAN;
    return place;
  }

  // The dots of a picture, `step` pixels apart, that are on the map. `offsets` has each one's longitude and latitude
  // less the view's: that keeps float32 fine enough at any zoom. `index` has its place in the picture.
  dots(step) {
    const columns = Math.ceil(this.width / step), rows = Math.ceil(this.height / step), place = [0, 0];
    const index = new Int32Array(columns * rows), offsets = new Float32Array(2 * columns * rows);
    let count = 0;
    for (let row = 0; row < rows; row++) {
      const top = ((row + 0.5) * this.height) / rows;
      for (let column = 0; column < columns; column++) {
        if (!this.place(((column + 0.5) * this.width) / columns, top, 1.5 * step, place)) continue;
        offsets[2 * count] = place[0];
        offsets[2 * count + 1] = place[1] - this.view.lat;
        index[count++] = row * columns + column;
      }
    }
    const size = step / this.scale / RADIAN, { lon, lat } = this.view;
    return { columns, rows, size, lon, lat, index: index.subarray(0, count), offsets: offsets.subarray(0, 2 * count) };
  }

  // The view after the map is dragged by so many pixels.
  dragged(right, down) {
    const { view, scale } = this, [x, y] = [this.width / 2, this.height / 2];
    if (!view.flat) {
      const parallel = Math.max(Math.cos(view.lat * RADIAN), Math.min(x / 2 / scale, 1));
      const lat = clamp(view.lat + down / scale / RADIAN, -90, 90);
      return { ...view, lon: view.lon - (this.east * right) / scale / parallel / RADIAN, lat };
    }
    const lat = (this.place(x, y - down) ?? [0, view.lat])[1];
    return { ...view, lon: view.lon + (this.place(x - right, y) ?? [0])[0], lat };
  }

  // The view after zooming, with what lies at a position kept about there.
  zoomed(factor, left = this.width / 2, top = this.height / 2) {
    const before = clamp(this.view.zoom, this.leastZoom, MOST_ZOOM), zoom = clamp(before * factor, this.leastZoom, MOST_ZOOM);
    const closer = new Projection({ ...this.view, zoom }, this.box, this.width, this.height), pull = 1 - zoom / before;
    return this.place(left, top) ? closer.dragged((left - this.width / 2) * pull, (top - this.height / 2) * pull) : closer.view;
  }

  longitudeText(lon, decimals) {
    const rounded = Number(lon.toFixed(decimals));
    if (this.box.sky) return `${(((rounded % 360) + 360) % 360).toFixed(decimals)}°`;
    const east = wrapped(rounded), side = east % 180 ? (east > 0 ? "E" : "W") : "";
    return `${Math.abs(east).toFixed(decimals)}°${side}`;
  }

  latitudeText(lat, decimals) {
    const side = Math.sign(Number(lat.toFixed(decimals))) + 1, size = Math.abs(lat).toFixed(decimals);
    return this.box.sky ? `${["−", "", "+"][side]}${size}°` : `${size}°${["S", "", "N"][side]}`;
  }

  // The ranges of longitude, less the view's, and of latitude that the panel shows.
  visible() {
    const shares = multiples(1 / 16, 0, 1), lons = [], lats = [];
    for (const place of shares.flatMap((x) => shares.map((y) => this.place(x * this.width, y * this.height)))) {
      if (place) lons.push(place[0]), lats.push(place[1]);
    }
    for (const pole of [-90, 90]) {
      const at = this.position(0, pole);
      if (at && at[1] >= 0 && at[1] <= this.height) lats.push(pole), this.shape.round && lons.push(-180, 180);
    }
    return [lons, lats].map((values, axis) => {
      const low = Math.min(...values), high = Math.max(...values), limit = axis ? 90 : 180;
      return [Math.max(low - (high - low) / 12, -limit), Math.min(high + (high - low) / 12, limit)];
    });
  }

  // Paint over all that is off the map, which gives it a smooth rim.
  drawRim(pen) {
    const [across, up] = this.shape.reach.map((reach) => reach * this.scale), rim = new Path2D();
    const x = this.width / 2, y = this.height / 2 + this.raised * this.scale;
    if (this.shape.round) rim.ellipse(x, y, across, up, 0, 0, 2 * Math.PI);
    else rim.rect(x - across, y - up, 2 * across, 2 * up);
    if (up > 1e5) return; // too large to draw, and nowhere near
    const outside = new Path2D(rim);
    outside.rect(0, 0, this.width, this.height);
    Object.assign(pen, { fillStyle: themeColour("card"), strokeStyle: themeColour("line"), lineWidth: 1 });
    pen.fill(outside, "evenodd");
    pen.stroke(rim);
  }

  // Return the lines, each as its points, and where its label would best stand.
  graticule() {
    const { view, width, height } = this, [lons, lats] = this.visible(), shares = multiples(1 / 64, 0, 1);
    const stepFor = ([low, high], size) => {
      const least = ((high - low) * 55) / size;
      return least > 15 ? 30 : least > 10 ? 15 : roundStep(least);
    };
    const along = ([low, high], place) => shares.map((share) => place(low + share * (high - low)));
    const decimals = (step) => Math.max(Math.ceil(-Math.log10(step) - 1e-9), 0);
    const lonStep = stepFor(lons, 0.8 * width), latStep = stepFor(lats, height);
    // Labels stand at the left and the bottom, unless those are round: then they cross in the middle.
    const crossed = this.shape.round && !this.place(0, height);
    const inside = (point) => point && point[0] > 0 && point[0] < width && point[1] > 0 && point[1] < height;
    const parallels = multiples(latStep, ...lats).filter((lat) => Math.abs(lat) < 90).map((lat) => {
      const points = along(lons, (east) => this.position(east, lat));
      const middle = (Math.floor(view.lon / lonStep) + 0.5) * lonStep - view.lon;
      const at = crossed ? this.position(middle, lat) : (this.box.sky ? points.toReversed() : points).find(inside);
      return { points, at, text: this.latitudeText(lat, decimals(latStep)) };
    });
    const meridians = multiples(lonStep, view.lon + lons[0], view.lon + lons[1]).map((lon) => {
      const points = along(lats, (lat) => this.position(lon - view.lon, lat));
      const middle = (Math.ceil(clamp((view.flat ? 0 : view.lat) / latStep, -2, 1)) - 0.5) * latStep;
      const at = crossed ? this.position(lon - view.lon, middle) : points.find(inside);
      return { points, at, text: this.longitudeText(lon, decimals(lonStep)) };
    });
    const outward = (line) => Math.abs((line.at?.[0] ?? 0) - width / 2);
    return [...parallels, ...meridians.sort((one, other) => outward(one) - outward(other))];
  }

  drawGraticule(pen) {
    const lines = this.graticule(), taken = [];
    pen.beginPath();
    for (const { points } of lines) {
      points.forEach((point, at) => point && (points[at - 1] ? pen.lineTo(...point) : pen.moveTo(...point)));
    }
    Object.assign(pen, { strokeStyle: "#10182055", lineWidth: 0.8, textAlign: "center", textBaseline: "middle" });
    pen.stroke();
    this.drawRim(pen);
    for (const { at, text } of lines.filter((line) => line.at)) {
      const half = pen.measureText(text).width / 2 + 3;
      const x = clamp(at[0], half + 1, this.width - half - 1), y = clamp(at[1], 8, this.height - 8);
      const crowded = taken.some((other) => Math.abs(other.x - x) < other.half + half + 8 && Math.abs(other.y - y) < 16);
      if (crowded || Math.abs(x - at[0]) > 2 * half || Math.abs(y - at[1]) > 9) continue;
      taken.push({ x, y, half });
      pen.fillStyle = "#101820a8";
      pen.beginPath();
      pen.roundRect(x - half, y - 7, 2 * half, 14, 3);
      pen.fill();
      pen.fillStyle = "white";
      pen.fillText(text, x, y + 0.5);
    }
  }
}
