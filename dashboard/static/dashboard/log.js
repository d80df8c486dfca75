// The tail of a job's log. It follows the end unless the reader has scrolled away from it.

import { element } from "./elements.js";
import { timeOfDay } from "./times.js";

const KEPT = 2000;

function row([at, rank, attempt, stream, text]) {
  const source = element("span", "source", `${timeOfDay(new Date(1000 * at))} rank ${rank}`);
  source.title = `attempt ${attempt}, ${stream === "out" ? "stdout" : "stderr"}`;
  return element("div", stream, source, element("span", "", text));
}

export class Log {
  constructor(root, ask) {
    this.box = root.querySelector(".lines");
    this.note = root.querySelector(".note");
    this.held = [];
    this.box.addEventListener("scroll", () => this.held.length && this.isAtEnd() && this.append([], true, true));
    root.querySelector("input").addEventListener("input", ({ target }) => {
      if (!target.validity.valid) return;
      this.last = null;
      this.held = [];
      this.box.replaceChildren();
      this.box.dataset.empty = "Loading.";
      this.note.hidden = true;
      ask({ rank: target.value === "" ? null : target.valueAsNumber });
    });
  }

  isAtEnd() {
    return this.box.scrollHeight - this.box.scrollTop - this.box.clientHeight < 8;
  }

  show({ lines: all, cut, more }) {
    const { box } = this;
    // The whole tail comes again after a lost connection, and what follows the last line that we have is new.
    const known = more ? -1 : all.findLastIndex((line) => String(line) === this.last);
    const lines = more ?? all.slice(known + 1);
    const skipped = Boolean(cut) && known < 0;
    if (lines.length) this.last = String(lines.at(-1));
    box.dataset.empty = "Nothing has been printed.";

    const following = this.isAtEnd();
    const full = this.held.length || box.childElementCount + lines.length > 2 * KEPT;
    if (!following && full) {
      // Dropping old lines would take away what is being read, so new ones wait until the reader is back at the end.
      this.held = [...this.held, ...lines].slice(-KEPT / 2);
      return;
    }
    this.append(lines, skipped, following);
  }

  append(lines, skipped, following) {
    const { box } = this;
    if (skipped || this.held.length) {
      box.append(element("div", "gap", "Lines are left out here."));
      this.note.hidden = false;
    }
    box.append(...[...this.held.splice(0), ...lines].map(row));
    if (!following) return;
    while (box.childElementCount > KEPT) {
      box.firstChild.remove();
      this.note.hidden = false;
    }
    box.scrollTop = box.scrollHeight;
  }
}
