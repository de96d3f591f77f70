// The timeline page: running jobs, the planned starts of waiting jobs, and reservations, along a time axis.

import { get } from "./api.js";
import { count, duration, h, jobLink, moment, note, section } from "./view.js";

const MINUTE = 60;
const HOUR = 3600;
const DAY = 86400;
// The intervals between the axis's ticks to choose from, in seconds.
const INTERVALS = [10, 30, MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY];
const INTERVAL_COUNT = 10;

// Chooses the time axis. It starts two intervals before now, and reaches the last known time, or as far as
// the largest interval allows. Returns its ticks, and `at`, which maps a time to a percentage of its width.
function axis(now, spans) {
  const last = Math.max(now, ...spans.map(({ start, end }) => end ?? start));
  const first = Math.min(now, ...spans.map(({ start }) => start));
  const interval = INTERVALS.find((interval) => last - now <= (INTERVAL_COUNT - 2) * interval && (last > now || now - first <= 2 * interval)) ?? INTERVALS.at(-1);
  const at = (time) => Math.min(100, Math.max(0, (100 * (2 + (time - now) / interval)) / INTERVAL_COUNT));
  const ticks = Array.from({ length: INTERVAL_COUNT - 1 }, (_, index) => (index - 1) * interval);
  return { at, ticks: ticks.map((offset) => ({ offset, x: `${at(now + offset)}%` })) };
}

function chart(now, spans) {
  const { at, ticks } = axis(now, spans);
  const word = (offset) => (offset ? (offset < 0 ? "−" : "+") + duration(Math.abs(offset)) : "now");
  const lines = () => ticks.map(({ offset, x }) => h("line", { class: offset ? null : "now", x1: x, x2: x, y2: "100%" }));
  const row = ({ id, label, kind, start, end }) => {
    const title = `${kind} from ${moment(start)}, ${end == null ? "with no limit" : `until ${moment(end)}`}`;
    const left = Math.min(at(start), 99.5);
    const right = at(end ?? Infinity);
    const span = h("rect", { class: kind, x: `${left}%`, width: `${Math.max(0.5, right - left)}%`, y: "20%", height: "60%", rx: 3 });
    return h("div", { id, title }, h("span", {}, label), h("svg", { role: "img", "aria-label": title }, lines(), span));
  };
  const labels = ticks.map(({ offset, x }) => h("text", { x, y: "70%" }, word(offset)));
  return h("div", { class: "timeline" }, h("div", {}, h("span"), h("svg", { "aria-hidden": true }, labels)), spans.map(row));
}

export const timelinePage = {
  title: () => "Timeline",
  // Under the `easy` policy, only the first pending job has a planned start, and that takes a forecast to
  // learn.
  async load(_, { waiting }) {
    const first = waiting.find((job) => job.state === "pending");
    return first && first.start == null ? { ...first, start: (await get(`jobs/${first.id}/why`)).start } : null;
  },
  draw({ overview, detail }) {
    if (!overview) return null;
    const { now, counts, running, waiting, reservations } = overview;
    const ofJob = (kind) => ({ id, name, start, time_limit }) =>
      ({ id: `span-${id}`, label: jobLink(id, `${id} ${name}`), kind, start, end: time_limit == null ? null : start + time_limit });
    const spans = [
      ...reservations.map(({ name, nodes, start, end }) => ({ id: `window-${name}`, label: `${name}, ${count(nodes)} nodes`, kind: "reserved", start, end })),
      ...waiting.map((job) => (job.id === detail?.id ? detail : job)).map(ofJob("planned")),
      ...running.map(ofJob("running")),
    ].filter(({ start }) => start != null);
    if (!spans.length) return note("Nothing runs, and nothing is reserved.");
    const key = (name, word) => h("span", { class: `key ${name}` }, word);
    return section(
      "Until each job's limit",
      note(key("running", "running"), key("planned", "waiting, with a planned start"), key("reserved", "reservation")),
      chart(now, spans),
      counts.running > running.length && note(`These are ${running.length} of ${count(counts.running)} running jobs.`),
    );
  },
};
