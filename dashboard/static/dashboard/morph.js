// Changes an element's children to match new ones, touching only what differs.
// So focus, scroll, selected text and open folds survive an update.

const isAlike = (old, fresh) => old.nodeName === fresh.nodeName && (old.id ?? "") === (fresh.id ?? "");

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && name !== "open") old.setAttribute(name, value);
  }
  morph(old, fresh);
}

export function morph(parent, model) {
  // An element with an id is only ever matched with its namesake, and is never moved, which would reset it.
  const wanted = new Set([...model.children].map((child) => child.id));
  for (const child of [...parent.children]) {
    if (child.id && !wanted.has(child.id)) child.remove();
  }
  let next = parent.firstChild;
  for (const fresh of [...model.childNodes]) {
    const namesake = fresh.id && parent.children.namedItem(fresh.id);
    while (namesake && next && next !== namesake) next = drop(next);
    if (next && isAlike(next, fresh)) {
      update(next, fresh);
      next = next.nextSibling;
    } else {
      namesake?.remove?.();
      parent.insertBefore(fresh, next);
    }
  }
  while (next) next = drop(next);
}

function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}
