import { enableButtons } from "./buttons.js";
import { Charts } from "./charts.js";
import { Log } from "./log.js";
import { start } from "./page.js";

enableButtons();
start({ metrics: Charts, log: Log });
