// Brings a page to life. A part is HTML for the element of its name, unless the page has a widget of that name.

import { morph } from "./morph.js";
import { connect } from "./socket.js";
import { localise } from "./times.js";

function showFragment(part, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  localise(template.content);
  morph(document.getElementById(part), template.content);
}

// A widget is made from its element and `ask(wish)`. It has `show(news)`, and may have `connected()`.
export function start(classes = {}) {
  localise(document);
  const widgets = new Map();
  const ask = connect(
    (part, news) => (widgets.has(part) ? widgets.get(part).show(news) : showFragment(part, news)),
    () => widgets.forEach((widget) => widget.connected?.()),
  );
  for (const [part, Widget] of Object.entries(classes)) {
    widgets.set(part, new Widget(document.getElementById(part), (wish) => ask(part, wish)));
  }
}
