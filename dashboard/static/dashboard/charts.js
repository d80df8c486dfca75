// A chart for each metric, over the time since the job started. They zoom together.

import { element } from "./elements.js";

const HEIGHT = 200;
const DASHES = [[], [8, 4], [2, 3], [10, 3, 2, 3], [5, 5], [14, 4]]; // so that colour is not all that tells ranks apart
const SECONDS = [1e-5, 1e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20];
const TIME_STEPS = [
  ...SECONDS,
  ...[1, 2, 5, 10, 20].map((minutes) => 60 * minutes),
  ...[1, 2, 6, 12, 24, 48, 120, 240, 720, 2400].map((hours) => 3600 * hours),
];
const FAR_OUT = 1e4; // in units, for values outside the zoom

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);

function number(value, digits = 5) {
  if (value == null) return "not finite";
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size >= 1e6 || (size > 0 && size < 1e-4) ? rounded.toExponential() : String(rounded);
}

function timeLabels(plot, ticks) {
  const [size, unit] = [[3600, "h"], [60, "min"]].find(([size]) => ticks.every((tick) => tick % size === 0)) ?? [1, "s"];
  return ticks.map((tick) => (tick ? `${number(tick / size, 9)} ${unit}` : "0"));
}

// uPlot's axes give up on very large and very small numbers, and a diverging loss reaches both.
// So it gets the values in a unit of about the size of the largest that is in view.
function unitOf(curves, zoom) {
  const inView = (at) => !zoom || (zoom[0] <= at && at <= zoom[1]);
  const sizes = curves.flatMap(({ times, values }) => values.filter((value, index) => inView(times[index])).map(Math.abs));
  return 10 ** Math.floor(Math.log10(Math.max(...sizes))) || 1;
}

const widthOfLabels = (plot, labels) => 12 + 8 * Math.max(2, ...(labels ?? []).map((label) => label.length));

function valueRange(plot, low, high) {
  if (low == null) return [0, 1];
  const margin = Math.max(0.06 * (high - low), 1e-4 * Math.abs(high)) || 1;
  return [low - margin, high + margin];
}

// A value between two gaps has no line to show it.
function lonePoints(plot, series, shown) {
  if (shown) return null;
  const values = plot.data[series];
  const own = [...values.keys()].filter((index) => values[index] !== undefined);
  return own.filter((index, at) => values[index] !== null && values[own[at - 1]] == null && values[own[at + 1]] == null);
}

// Ranks log at slightly different times, so most have no value exactly under the cursor.
function valueNear({ times, values }, at) {
  const after = times.findIndex((time) => time >= at);
  if (after < 0) return values.at(-1);
  return values[after > 0 && at - times[after - 1] < times[after] - at ? after - 1 : after];
}

class Chart {
  constructor(name, group) {
    this.group = group;
    this.note = element("span", "muted");
    this.area = element("div", "plot");
    this.figure = element("figure", "", element("figcaption", "", element("strong", "", name), this.note), this.area);
    new ResizeObserver(() => requestAnimationFrame(() => this.plot?.setSize(this.size()))).observe(this.area);
  }

  size() {
    return { width: this.area.clientWidth, height: HEIGHT };
  }

  show({ note, curves }) {
    this.note.textContent = note;
    this.versions = new Map(curves.flatMap(({ times, versions }) => times.map((at, index) => [at, versions[index]])));
    this.curves = curves;
    this.draw();
  }

  draw() {
    this.unit = unitOf(this.curves, this.group.zoom);
    const scaled = (value) => value && Math.max(-FAR_OUT, Math.min(value / this.unit, FAR_OUT));
    const data = uPlot.join(this.curves.map(({ times, values }) => [times, values.map(scaled)]));
    const ranks = this.curves.map((curve) => curve.rank);
    if (String(ranks) === String(this.ranks)) {
      this.plot.setData(data);
      return;
    }
    this.ranks = ranks;
    this.plot?.destroy();
    this.plot = new uPlot(this.options(), data, this.area);
    this.plot.over.addEventListener("dblclick", () => this.group.zoomTo(null));
  }

  options() {
    const axis = { stroke: colour("--muted"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
    const when = (plot, at) => (at == null ? "latest" : `${number(at)} s, version ${this.versions.get(at)}`);
    const curve = (rank, index) => ({
      label: `rank ${rank}`,
      stroke: colour(`--curve-${index}`),
      dash: DASHES[index],
      width: 1.5,
      points: { size: 5, fill: colour(`--curve-${index}`), filter: lonePoints },
      value: (plot, value, series, at) => number(valueNear(this.curves[index], plot.data[0][at] ?? Infinity), 4),
    });
    return {
      ...this.size(),
      scales: {
        x: { time: false, range: (plot) => this.group.zoom ?? [0, Math.max(plot.data[0].at(-1), 0.001)] },
        y: { range: valueRange },
      },
      axes: [
        { ...axis, size: 30, space: 56, incrs: TIME_STEPS, values: timeLabels },
        { ...axis, size: widthOfLabels, values: (plot, ticks) => ticks.map((tick) => number(tick * this.unit)) },
      ],
      series: [{ label: "when", value: when }, ...this.ranks.map(curve)],
      cursor: { drag: { setScale: false }, points: { show: false } },
      hooks: { setSelect: [(plot) => this.zoomToSelection(plot)], drawAxes: [(plot) => this.drawFaults(plot)] },
    };
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    const range = [left, left + width].map((place) => plot.posToVal(place, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 4 && range[1] - range[0] > 1e-4) this.group.zoomTo(range);
  }

  drawFaults({ ctx, bbox, valToPos }) {
    ctx.save();
    ctx.fillStyle = colour("--bad")();
    ctx.globalAlpha = 0.55;
    for (const at of this.group.faults) {
      const x = Math.round(valToPos(at, "x", true));
      if (x >= bbox.left && x <= bbox.left + bbox.width) ctx.fillRect(x, bbox.top, devicePixelRatio, bbox.height);
    }
    ctx.restore();
  }
}

export class Charts {
  constructor(root) {
    this.grid = root.querySelector(".charts");
    this.note = root.querySelector(".note");
    this.reset = root.querySelector("button");
    this.charts = new Map();
    this.faults = [];
    this.zoom = null;
    this.reset.addEventListener("click", () => this.zoomTo(null));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }

  zoomTo(range) {
    this.zoom = range;
    this.reset.hidden = !range;
    this.redraw();
  }

  redraw() {
    for (const chart of this.charts.values()) chart.draw();
  }

  show({ charts, faults, note }) {
    this.note.textContent = note;
    if (String(faults) !== String(this.faults)) {
      this.faults = faults;
      this.redraw();
    }
    for (const news of charts) {
      if (!this.charts.has(news.name)) {
        const chart = new Chart(news.name, this);
        this.charts.set(news.name, chart);
        this.grid.append(chart.figure);
      }
      this.charts.get(news.name).show(news);
    }
  }
}
