// Makes and updates elements. Key names are clients' text, so everything enters the page as a
// text node, never as markup.

export const UNKNOWN = "–";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// An element with a key is matched by it, not by its place, when the page is updated.
export function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

// Changes only what differs, so that selections, scroll positions and spoken alerts survive.
export function fill(id, ...children) {
  update(document.getElementById(id), element("div", "", ...children));
}

function update(shown, wanted) {
  const identity = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;
  const old = new Map([...shown.childNodes].map((node, place) => [identity(node, place), node]));
  const children = [...wanted.childNodes].map((node, place) => {
    const kept = old.get(identity(node, place));
    old.delete(identity(node, place));
    if (kept && !kept.isEqualNode(node)) copy(node, kept);
    return kept ?? node;
  });
  if (sameNodes(children, shown.childNodes)) return;
  for (const node of [...shown.childNodes]) if (!children.includes(node)) node.remove();
  // Moving a node ends a selection in it, so the others move around that one.
  const fixed = children.findIndex((node) => node.contains(getSelection().anchorNode));
  if (fixed < 0) return shown.append(...children);
  children[fixed].before(...children.slice(0, fixed));
  children[fixed].after(...children.slice(fixed + 1));
}

function sameNodes(left, right) {
  return left.length === right.length && left.every((node, place) => node === right[place]);
}

function copy(from, to) {
  if (from.nodeType === Node.TEXT_NODE) return void (to.data = from.data);
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    // The content policy allows a style to be set only as a property.
    if (name === "style") to.style.cssText = value;
    else to.setAttribute(name, value);
  }
  update(to, from);
}

// A column is [title, cell of a row, classes]. A phone leaves out those of class "extra", and
// gives those of class "below" a line of their own.
export function table(columns, rows, keyOf, ifEmpty) {
  if (rows.length === 0) return element("p", "quiet", ifEmpty);
  const titles = columns.map(([title, , kind]) => element("th", kind, title));
  const cells = (row) => columns.map(([, cell, kind]) => element("td", kind, cell(row)));
  const lines = rows.map((row) => keyed(keyOf(row), element("tr", "", ...cells(row))));
  const head = element("thead", "", element("tr", "", ...titles));
  return element("table", "", head, element("tbody", "", ...lines));
}

export function whole(value) {
  return Number.isFinite(value) ? Math.round(value).toLocaleString("en") : UNKNOWN;
}

export function counted(count, noun, plural = `${noun}s`) {
  return `${whole(count)} ${count === 1 ? noun : plural}`;
}

export function bytes(value) {
  if (!Number.isFinite(value)) return UNKNOWN;
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(value || 1) / 10), units.length - 1);
  return `${(value / 1024 ** power).toFixed(power && 1)} ${units[power]}`;
}

export function milliseconds(seconds) {
  return Number.isFinite(seconds) ? `${(seconds * 1000).toFixed(2)} ms` : UNKNOWN;
}
