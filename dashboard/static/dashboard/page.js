// Brings a page to life. A part is HTML for the element of its name, unless the page has a widget of that name.

import { enableButtons } from "./buttons.js";
import { morph } from "./morph.js";
import { connect } from "./socket.js";
import { localise } from "./times.js";

function showFragment(root, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  localise(template.content);
  morph(root, template.content);
}

// A widget is made from its element and `ask(wish)`, and has `show(news)`. Returns `ask(part, wish)`.
// A part's element gets the event `news` after each update.
export function start(classes = {}) {
  localise(document);
  setInterval(() => localise(document), 60_000); // after midnight, a time of day needs its date
  enableButtons();
  const widgets = new Map();
  const wishes = new Map();

  function onMessage({ part, wish, news, failed }) {
    const wanted = Object.entries(wishes.get(part) ?? {});
    if (wanted.some(([name, value]) => JSON.stringify(wish[name]) !== JSON.stringify(value))) return; // to an older wish
    const root = document.getElementById(part);
    root.classList.toggle("unread", Boolean(failed));
    root.removeAttribute("aria-busy");
    if (failed) return;
    if (widgets.has(part)) widgets.get(part).show(news);
    else showFragment(root, news);
    root.dispatchEvent(new CustomEvent("news"));
  }

  function ask(part, wish) {
    wishes.set(part, wish);
    document.getElementById(part).setAttribute("aria-busy", "true");
    send({ part, wish });
  }

  const send = connect(onMessage, () => wishes.forEach((wish, part) => send({ part, wish })));
  for (const [part, Widget] of Object.entries(classes)) {
    document.getElementById(part).setAttribute("aria-busy", "true");
    widgets.set(part, new Widget(document.getElementById(part), (wish) => ask(part, wish)));
  }
  return ask;
}
