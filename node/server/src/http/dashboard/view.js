// Builds the page's elements, and formats amounts and times. Data only ever becomes text, and never markup.

const SVG_TAGS = new Set(["svg", "rect", "path", "line", "text"]);
// Control characters, and the characters that would reorder the text around them. They are shown escaped.
const UNPRINTABLE = /[\p{Cc}\p{Bidi_Control}]/gu;

const plain = (text) => String(text).replace(UNPRINTABLE, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);

// Creates an element. Attributes and children that are null or false are left out, and children may be nested
// arrays.
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : plain(child));
  }
  return element;
}

// Makes the element `old` look like `fresh`. It changes only what differs, so that focus, selection and typed
// text outlast an update. Children with an id are matched by it, and the others by position.
export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) return void (old.data = fresh.data);
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const kept = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !kept.has(child.id)) child.remove();
  const present = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? present.get(child.id) : next?.id ? null : next;
    if (match && match === next) next = next.nextSibling;
    else old.insertBefore(match ?? child, next);
    if (match) morph(match, child);
  }
  while (next) {
    const spare = next;
    next = next.nextSibling;
    spare.remove();
  }
}

export const section = (title, ...body) => h("section", {}, h("h2", {}, title), body);
export const note = (...text) => h("p", { class: "note" }, text);
export const code = (text) => h("code", {}, text);
export const badge = (word) => h("span", { class: `badge ${word}` }, word);
export const jobLink = (id, text = id) => h("a", { href: `#/job/${id}` }, text);
export const separated = (items, separator = ", ") => items.flatMap((item, index) => (index ? [separator, item] : [item]));

// A table of items. `columns` maps each heading to a function that gives an item's cell, `key` gives a row's
// id, and `none` is the text for no items.
export function table(items, columns, { none, key }) {
  if (!items.length) return note(none);
  const row = (item) => h("tr", { id: key(item) }, Object.values(columns).map((cell) => h("td", {}, cell(item))));
  const head = h("tr", {}, Object.keys(columns).map((title) => h("th", { scope: "col" }, title)));
  return h("div", { class: "wide" }, h("table", {}, h("thead", {}, head), h("tbody", {}, items.map(row))));
}

// A list of names and values. The names without a value are left out.
export function facts(all) {
  const known = Object.entries(all).filter(([, value]) => value != null && value !== false && value.length !== 0);
  return h("dl", {}, known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });
export const percent = (fraction) => `${Math.ceil(100 * fraction - 1e-9)}%`;

// Formats an amount of a resource type. Memory and SSD come in GiB, and are shown in a fitting unit.
export function amount(kind, number) {
  if (kind !== "memory" && kind !== "ssd") return count(number);
  const power = Math.min(2, Math.max(-1, Math.floor(Math.log2(number || 1) / 10)));
  return `${count(number / 1024 ** power)} ${["MiB", "GiB", "TiB", "PiB"][power + 1]}`;
}

export const amounts = (all) => Object.entries(all).map(([kind, number]) => `${amount(kind, number)} ${kind}`).join(", ");

// Formats a duration with its two largest units, as in `1h 30m`.
export function duration(seconds) {
  let rest = Math.max(0, Math.round(seconds));
  const parts = Object.entries({ d: 86400, h: 3600, m: 60, s: 1 }).map(([unit, size]) => {
    const whole = Math.floor(rest / size);
    rest %= size;
    return whole ? whole + unit : "";
  });
  const first = parts.findIndex(Boolean);
  return first < 0 ? "0s" : parts.slice(first, first + 2).join(" ").trim();
}

// Formats a Unix time as a local date and time. The Swedish locale is used because it writes ISO dates.
export function moment(seconds) {
  const date = new Date(1000 * seconds);
  return seconds == null ? null : isNaN(date) ? "never" : date.toLocaleString("sv");
}
