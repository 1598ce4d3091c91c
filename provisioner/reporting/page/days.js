// Usage on each day, or in each month of a long period, as stacked bars.
import { MEASURES } from "./budgets.js";
import { svg } from "./dom.js";
import { isoDate, sum, utcDate, utcDay, utcMonth } from "./format.js";
import { at, axisTop, plot, tip } from "./plot.js";

export const DAY = 86400;
const MOST_DAYS = 100;

// One bar for each day or month, with its start, its end and its rows.
function bars({ start, end, rows }, isLong) {
  const all = new Map();
  const key = (date) => date.slice(0, isLong ? 7 : 10);
  for (let time = start; time < end; time += DAY) {
    all.set(key(isoDate(time)), { start: time, rows: [], ...all.get(key(isoDate(time))), end: time + DAY });
  }
  for (const row of rows) all.get(key(row.name))?.rows.push(row);
  return [...all.values()];
}

export function daysChart(usage, measure) {
  const { name, text } = MEASURES.get(measure);
  const isLong = usage.end - usage.start > MOST_DAYS * DAY || usage.rows.some((row) => row.name.length < 10);
  const x = (time) => (time - usage.start) / (usage.end - usage.start);
  const all = bars(usage, isLong).map((bar) => {
    const [used, idle, unknown] = ["used", "idle", "unknown"].map((part) => sum(bar.rows.map((row) => row[part]?.[measure] ?? 0)));
    return { ...bar, used, idle, unknown, hasGap: usage.gaps.some((gap) => gap.start < bar.end && gap.end > bar.start) };
  });
  const top = axisTop(all.map((bar) => bar.used + bar.idle + bar.unknown), 0.01);
  const told = (bar) => {
    const amounts = `${text(bar.used)} used${usage.idle ? `, ${text(bar.idle)} idle` : ""}${bar.unknown ? `, ${text(bar.unknown)} not known` : ""}`;
    return `${(isLong ? utcMonth : utcDate)(bar.start)}: ${!bar.hasGap ? amounts : bar.rows.length ? `${amounts}, with a gap` : "not recorded"}`;
  };
  const marks = all.map((bar) => {
    const [left, width] = [x(bar.start), x(bar.end) - x(bar.start)];
    const block = (ink, below, amount) =>
      amount > 0 && svg("rect", { class: `block ${ink}`, x: at(left + 0.12 * width), width: at(0.76 * width), y: at(1 - (below + amount) / top), height: at(amount / top) });
    const blocks = [block("ink-busy", 0, bar.used), block("ink-idle", bar.used, bar.idle), block("ink-demand", bar.used + bar.idle, bar.unknown)];
    return [blocks, tip(left, left + width, told(bar))];
  });
  const every = Math.ceil(all.length / 7);
  return plot({
    label: `${name}. ${all.filter((bar) => bar.rows.length).map(told).join("; ")}`,
    top,
    ticks: all.filter((_, i) => i % every === 0).map((bar) => [x((bar.start + bar.end) / 2), (isLong ? utcMonth : utcDay)(bar.start)]),
    gaps: usage.gaps.map((gap) => [x(gap.start), x(gap.end)]),
    gapLabel: "Gap: usage may be missing",
    legend: [["ink-busy", `${name} of jobs`], usage.idle && ["ink-idle", "Idle"], usage.unknown?.[measure] > 0 && ["ink-demand", "Use not known"]].filter(Boolean),
  }, marks);
}
