import { Charts } from "./charts.js";
import { Log } from "./log.js";
import { start } from "./page.js";

start({ metrics: Charts, log: Log });
