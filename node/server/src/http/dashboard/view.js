// Building elements, and the words for amounts and times. Data only ever becomes text, never markup.

const DRAWN = new Set(["svg", "rect", "path", "line", "text"]);
// Control characters, and those that would reorder the text around them.
const UNSEEN = /[\p{Cc}\p{Bidi_Control}]/gu;

const plain = (text) => String(text).replace(UNSEEN, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);

export function h(tag, attributes = {}, ...children) {
  const element = DRAWN.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : plain(child));
  }
  return element;
}

// Changes only what differs, so that focus, selection and typed text outlast an update.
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
    const own = child.id ? present.get(child.id) : next?.id ? null : next;
    if (own && own === next) next = next.nextSibling;
    else old.insertBefore(own ?? child, next);
    if (own) morph(own, child);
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

// `columns` maps each heading to what its cell shows of an item.
export function table(items, columns, { none, key }) {
  if (!items.length) return note(none);
  const row = (item) => h("tr", { id: key(item) }, Object.values(columns).map((cell) => h("td", {}, cell(item))));
  const head = h("tr", {}, Object.keys(columns).map((title) => h("th", { scope: "col" }, title)));
  return h("div", { class: "wide" }, h("table", {}, h("thead", {}, head), h("tbody", {}, items.map(row))));
}

// Those without a value are left out.
export function facts(all) {
  const known = Object.entries(all).filter(([, value]) => value != null && value !== false && value.length !== 0);
  return h("dl", {}, known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });
export const percent = (fraction) => `${Math.ceil(100 * fraction - 1e-9)}%`;

export function amount(kind, number) {
  if (kind !== "memory" && kind !== "ssd") return count(number);
  const power = Math.min(2, Math.max(-1, Math.floor(Math.log2(number || 1) / 10)));
  return `${count(number / 1024 ** power)} ${["MiB", "GiB", "TiB", "PiB"][power + 1]}`;
}

export const amounts = (all) => Object.entries(all).map(([kind, number]) => `${amount(kind, number)} ${kind}`).join(", ");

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

// Swedish is the locale that writes ISO dates.
export function moment(seconds) {
  const date = new Date(1000 * seconds);
  return seconds == null ? null : isNaN(date) ? "never" : date.toLocaleString("sv");
}
