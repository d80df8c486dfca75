// The demo's button. Its jobs show by themselves, so this only says that it has begun, or why it has failed.

import { call, complain } from "./buttons.js";
import { start } from "./page.js";

const LOOK_MS = 1000;

async function follow(url) {
  const { running, problem } = await call(url).catch((error) => ({ running: false, problem: error.message }));
  document.getElementById("demonstrating").hidden = !running;
  if (running) setTimeout(follow, LOOK_MS, url);
  else complain(problem);
}

start();
document.addEventListener("answered", ({ target }) => target.id === "demo" && follow(target.dataset.post));
