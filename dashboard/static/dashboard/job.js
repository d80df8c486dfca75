import { Charts } from "./charts.js";
import { Log } from "./log.js";
import { start } from "./page.js";
import { enableZoom, timeAxis } from "./zoom.js";

const ask = start({ metrics: Charts, log: Log });
enableZoom(document.getElementById("timeline"));
timeAxis.addEventListener("zoom", () => ask("lanes", { span: timeAxis.zoom }));

document.getElementById("summary").addEventListener("answered", ({ target, detail }) => {
  if (target.id === "again") location.assign(String(detail.id));
});
