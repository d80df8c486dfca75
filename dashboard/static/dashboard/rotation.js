// The server draws everything. This turns the controls into wishes, and keeps the address in step with them.

import { start } from "./page.js";

const REPLAY_STEP_MS = 900;

const ask = start();
const root = document.getElementById("rotation");
const shown = (name) => Number(document.getElementById("view").dataset[name]);
let firstRank = Number(new URLSearchParams(location.search).get("first_rank"));
let replay;
let lastMarked;

function show(epoch, step = 0) {
  const asked = { epoch, step, first_rank: firstRank };
  ask("rotation", asked);
  const worthKeeping = Object.entries(asked).filter(([name, value]) => value || (name === "epoch" && value === 0));
  history.replaceState(null, "", `${location.pathname}?${new URLSearchParams(worthKeeping)}`.replace(/\?$/, ""));
}

function replayFrom(epoch, step) {
  show(epoch, step);
  if (step < shown("lastStep")) replay = setTimeout(() => replayFrom(epoch, step + 1), REPLAY_STEP_MS);
}

root.addEventListener("click", ({ target }) => {
  const control = target.closest("button, [data-to-epoch]");
  if (!control || control.ariaDisabled === "true") return;
  clearTimeout(replay);
  const { toEpoch, toStep, toRank } = control.dataset;
  const follows = document.getElementById("follow").ariaPressed === "true";
  if (toEpoch) show(Number(toEpoch));
  else if (toStep) show(shown("epoch"), Number(toStep));
  else if (toRank) {
    firstRank = Number(toRank);
    show(follows ? null : shown("epoch"), follows ? 0 : shown("step"));
  } else if (control.id === "replay") replayFrom(shown("epoch"), 0);
  else if (follows) show(shown("ringEpoch"), shown("step"));
  else show(null);
});

root.addEventListener("input", ({ target }) => {
  if (!target.value || !target.validity.valid) return;
  clearTimeout(replay);
  if (target.id === "step") show(shown("ringEpoch"), target.valueAsNumber);
  else show(target.valueAsNumber);
});
root.addEventListener("submit", (event) => event.preventDefault());

root.addEventListener("news", () => {
  // An input that has been touched no longer follows its attribute.
  for (const input of root.querySelectorAll("input")) {
    if (input.type === "range" || input !== document.activeElement) input.value = input.defaultValue;
  }
  const marked = root.querySelector("#grid [aria-current]");
  if (marked && marked !== lastMarked) {
    const frame = marked.closest(".scroll");
    frame.scrollLeft = marked.offsetLeft + (marked.offsetWidth - frame.clientWidth) / 2;
  }
  lastMarked = marked;
});
