// Idle jobs as a line, over pilots as stacked areas.
import { ask } from "./api.js";
import { svg } from "./dom.js";
import { clock, count, day, minute, sum } from "./format.js";
import { cardWith, choices, muted } from "./parts.js";
import { axisTop, plot, tip } from "./plot.js";
import { failure, memoryNote } from "./states.js";

const SPANS = new Map([["hour", 3600], ["day", 86400], ["week", 7 * 86400], ["month", 30 * 86400]]);
const LAYERS = [
  { ink: "ink-busy", label: "Busy or retiring pilots", states: ["busy", "retiring"] },
  { ink: "ink-ready", label: "Idle pilots", states: ["idle"] },
  { ink: "ink-coming", label: "Pilots on their way", states: ["starting", "queued"] },
];
const TIPS = 60;
const REFRESH_S = 60;
const stack = (sample, layers) => sum(LAYERS.slice(0, layers).flatMap(({ states }) => states.map((state) => sample[state])));
const pilots = (sample) => stack(sample, LAYERS.length);
const told = (sample) => `${count(Math.round(sample.idle_jobs), "idle job")}, ${count(Math.round(pilots(sample)), "pilot")}`;

// Splits the samples where the service made none.
function stretches(samples) {
  const all = [];
  samples.forEach((sample, i) => (i && sample.time <= samples[i - 1].nextBy ? all.at(-1).push(sample) : all.push([sample])));
  return all;
}

// Each sample lasts from its `time` for `step` seconds. If none follows by its `nextBy`, there is a gap.
function draw(samples, start, end) {
  const x = (time) => Math.min(1, Math.max(0, (time - start) / (end - start)));
  const [jobs, all] = [samples.map((sample) => sample.idle_jobs), samples.map(pilots)];
  // A long queue would flatten the pilots, so it then has an axis of its own.
  const twoAxes = axisTop(jobs, 1) > 4 * axisTop(all, 1);
  const top = axisTop(twoAxes ? all : [...all, ...jobs], 1);
  const jobsTop = twoAxes ? axisTop(jobs, 1) : top;
  const points = (some, height) => some.map((sample) => `${(1000 * x(sample.time)).toFixed(1)},${(1000 * (1 - height(sample))).toFixed(1)}`);
  const runs = stretches(samples).map((some) => [...some, { ...some.at(-1), time: some.at(-1).time + some.at(-1).step }]);
  const shapes = runs.map((some) => [
    LAYERS.map(({ ink }, i) => {
      const outline = [...points(some, (s) => stack(s, i + 1) / top), ...points(some, (s) => stack(s, i) / top).reverse()];
      return svg("polygon", { class: `area ${ink}`, points: outline.join(" ") });
    }),
    svg("polyline", { class: "line ink-demand", points: points(some, (s) => s.idle_jobs / jobsTop).join(" ") }),
  ]);
  const [ends, starts] = [[start, ...runs.map((some) => some.at(-1).time)], [...runs.map((some) => some[0].time), end]];
  const dues = [start + samples[0].nextBy - samples[0].time, ...runs.map((some) => some.at(-1).nextBy)];
  const gaps = ends.map((from, i) => [from, starts[i]]).filter(([, to], i) => to > dues[i]);
  const tips = [...new Map(samples.map((sample) => [Math.min(TIPS - 1, Math.floor(TIPS * x(sample.time))), sample]))];
  const name = end - start > 2 * 86400 ? day : end - start > 300 ? clock : (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
  return plot(
    {
      label: `From ${minute(start)} to ${minute(end)}: at most ${count(Math.round(Math.max(...jobs)), "idle job")} and `
        + `${count(Math.round(Math.max(...all)), "pilot")}, with ${count(gaps.length, "gap")}`,
      top,
      rightTop: twoAxes && jobsTop,
      ticks: [0, 0.25, 0.5, 0.75, 1].map((share) => [share, name(start + share * (end - start))]),
      gaps: gaps.map((gap) => gap.map(x)),
      gapLabel: "Not recorded",
      legend: [["ink-demand", twoAxes ? "Idle jobs (right axis)" : "Idle jobs"], ...LAYERS.map(({ ink, label }) => [ink, label])],
    },
    svg("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" }, shapes),
    tips.map(([i, sample]) => tip(i / TIPS, (i + 1) / TIPS, `${minute(sample.time)}: ${told(sample)}`)),
  );
}

export function demandChart(query, { history, time: now, poll_interval_s: interval }) {
  const span = SPANS.has(query.chart) ? query.chart : "hour";
  const answer = ask("series", { seconds: SPANS.get(span) }, { every: REFRESH_S });
  const step = answer.data?.step ?? 0;
  const lag = span === "hour" ? 0 : REFRESH_S + 30; // by which the answer may be behind
  let samples = (answer.data?.samples ?? []).map((sample) => ({ ...sample, step, nextBy: sample.time + step + 3 * interval + lag }));
  let start = now - SPANS.get(span);
  if (span === "hour") {
    // The service's own cycles are newer and finer, and are there when the ledger is not.
    const cycles = history.time.map((time, i) => ({
      ...Object.fromEntries(Object.entries(history).map(([key, all]) => [key, all[i]])),
      step: 0,
      nextBy: time + 3 * interval + 60, // a slow cycle is no gap, until `/healthz` calls it a stall
    }));
    samples = [...samples.filter((sample) => sample.time < history.time[0]), ...cycles].filter((sample) => sample.time >= start);
    start = samples[0]?.time ?? now;
  }
  const empty = answer.data ? "Nothing is recorded for this time yet." : !answer.error && "Loading…";
  return cardWith("chart", "Demand and pilots",
    choices("Length of the chart", [...SPANS.keys()].map((chart) => [`1 ${chart}`, { view: "overview", chart }, chart === span])),
    samples.length && start < now ? draw(samples, start, now) : muted(empty),
    answer.error?.status ? failure(answer) : span !== "hour" && answer.data && memoryNote(answer.data));
}
