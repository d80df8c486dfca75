// For a page whose parts are all HTML.

import { start } from "./page.js";

start();
