// A chart for each metric, on the time axis of the lanes.

import { element } from "./elements.js";
import { timeAxis } from "./zoom.js";

const HEIGHT = 136;
const LABELS_WIDTH = 56; // job.css hangs this much of a plot out to the left of the track
const DASHES = [[], [8, 4], [2, 3], [10, 3, 2, 3], [5, 5], [14, 4]]; // so that colour is not all that tells ranks apart
const FAR_OUT = 1e4; // in units, for values outside the zoom

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);

function number(value, digits = 5) {
  if (value == null) return "not finite";
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size >= 1e6 || (size > 0 && size < 1e-4) ? rounded.toExponential() : String(rounded);
}

// uPlot's axes give up on very large and very small numbers, and a diverging loss reaches both.
// So it gets the values in a unit of about the size of the largest that is in view.
function unitOf(curves, zoom) {
  const inView = (at) => !zoom || (zoom[0] <= at && at <= zoom[1]);
  const sizes = curves.flatMap(({ times, values }) => values.filter((value, index) => inView(times[index])).map(Math.abs));
  return 10 ** Math.floor(Math.log10(Math.max(...sizes))) || 1;
}

function valueRange(plot, low, high) {
  if (low == null) return [0, 1];
  const margin = Math.max(0.06 * (high - low), 3e-4 * Math.abs(high)) || 1; // or two labels would read the same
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

// Uprights at places of the axis, which are in percent of its width.
function drawUprights({ ctx, bbox }, places, stroke, alpha) {
  ctx.save();
  ctx.fillStyle = stroke();
  ctx.globalAlpha = alpha;
  for (const place of places) ctx.fillRect(Math.round(bbox.left + (bbox.width * place) / 100), bbox.top, devicePixelRatio, bbox.height);
  ctx.restore();
}

class Chart {
  constructor(name) {
    this.note = element("span", "muted");
    this.area = element("div", "plot");
    this.caption = element("figcaption", "", element("strong", "", name), this.note);
    this.figure = element("figure", "lane", this.caption, this.area);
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
    if (!timeAxis.frame) return;
    this.unit = unitOf(this.curves, timeAxis.zoom);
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
  }

  options() {
    const when = (plot, at) => (at == null ? "latest" : `${number(at - timeAxis.frame.whole[0])} s, version ${this.versions.get(at)}`);
    const curve = (rank, index) => ({
      label: `rank ${rank}`,
      stroke: colour(`--curve-${index}`),
      dash: DASHES[index],
      width: 1.6,
      points: { size: 5, fill: colour(`--curve-${index}`), filter: lonePoints },
      value: (plot, value, series, at) => number(valueNear(this.curves[index], plot.data[0][at] ?? Infinity), 4),
    });
    const drawFrame = (plot) => {
      drawUprights(plot, timeAxis.frame.ticks, colour("--line"), 1);
      drawUprights(plot, timeAxis.frame.faults, colour("--bad"), timeAxis.frame.faults.length > 10 ? 0.2 : 0.55);
    };
    return {
      ...this.size(),
      padding: [8, 0, 8, 0],
      scales: { x: { time: false, range: () => [timeAxis.timeAt(0), timeAxis.timeAt(1)] }, y: { range: valueRange } },
      axes: [
        { show: false },
        {
          stroke: colour("--muted"),
          grid: { stroke: colour("--line"), width: 1 },
          ticks: { show: false },
          font: `11px ${colour("--sans")()}`,
          size: LABELS_WIDTH,
          space: 26,
          values: (plot, ticks) => ticks.map((tick) => number(tick * this.unit)),
        },
      ],
      series: [{ label: "when", value: when }, ...this.ranks.map(curve)],
      legend: { mount: (plot, legend) => this.caption.append(legend) },
      cursor: { y: false, drag: { x: false, setScale: false }, points: { show: false }, sync: { key: "time" } },
      hooks: { drawAxes: [drawFrame] },
    };
  }
}

export class Charts {
  constructor(root, ask) {
    this.root = root;
    this.charts = new Map();
    this.all = false;
    const wish = () => ask({ span: timeAxis.zoom, all: this.all });
    const redraw = () => this.charts.forEach((chart) => chart.draw());
    root.querySelector(".more button").addEventListener("click", () => {
      this.all = true;
      wish();
    });
    timeAxis.addEventListener("zoom", wish);
    timeAxis.addEventListener("frame", redraw);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  }

  show({ charts, left_out: leftOut }) {
    const { root } = this;
    root.querySelector(".none").hidden = charts.length > 0;
    root.querySelector(".more").hidden = !leftOut;
    root.querySelector(".more button").hidden = this.all;
    root.querySelector(".more span").textContent = `Metrics left out: ${leftOut}.${this.all ? " The API has them all." : ""}`;
    for (const [name, chart] of this.charts) {
      if (charts.some((news) => news.name === name)) continue;
      chart.plot?.destroy();
      chart.figure.remove();
      this.charts.delete(name);
    }
    const list = root.querySelector(".charts");
    for (const [place, news] of charts.entries()) {
      if (!this.charts.has(news.name)) {
        this.charts.set(news.name, new Chart(news.name));
        list.insertBefore(this.charts.get(news.name).figure, list.children[place] ?? null);
      }
      this.charts.get(news.name).show(news);
    }
  }
}
