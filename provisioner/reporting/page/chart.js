// Idle jobs as a line, over pilots as stacked areas.

const LAYERS = [
  { ink: "ink-busy", label: "Busy or retiring pilots", states: ["busy", "retiring"] },
  { ink: "ink-ready", label: "Idle pilots", states: ["idle"] },
  { ink: "ink-coming", label: "Pilots on their way", states: ["starting", "queued"] },
];
const STEPS = 4;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function shape(name, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return node;
}

// The top of an axis whose steps are round whole numbers.
function axisTop(values) {
  const step = Math.max(1, Math.max(...values) / STEPS);
  const power = 10 ** Math.floor(Math.log10(step));
  return STEPS * [1, 2, 3, 5, 10].map((n) => n * power).find((n) => n >= step);
}

// Returns the legend.
export function drawChart(svg, history) {
  const { time, idle_jobs: jobs } = history;
  const { width, height } = svg.getBoundingClientRect();
  if (time.length < 2) {
    svg.replaceChildren(shape("text", { x: 0, y: 20 }, "The chart begins with the second cycle."));
    return [];
  }
  let sums = time.map(() => 0);
  const stacks = LAYERS.map(({ states }) => {
    sums = sums.map((sum, i) => states.reduce((total, state) => total + history[state][i], sum));
    return sums;
  });
  // A long queue would flatten the pilots, so it then has an axis of its own.
  const twoAxes = axisTop(jobs) > 4 * axisTop(sums);
  const pilotsTop = axisTop(twoAxes ? sums : [...sums, ...jobs]);
  const jobsTop = twoAxes ? axisTop(jobs) : pilotsTop;
  const [left, right, top, bottom] = [36, width - (twoAxes ? 38 : 4), 8, height - 20];
  const span = time.at(-1) - time[0] || 1;
  const x = (at) => left + ((at - time[0]) / span) * (right - left);
  const y = (share) => bottom - share * (bottom - top);
  const points = (values, most) => values.map((value, i) => `${x(time[i])},${y(value / most)}`).join(" ");

  const parts = [];
  for (let share = 0; share <= 1; share += 1 / STEPS) {
    parts.push(shape("line", { class: "rule", x1: left, x2: right, y1: y(share), y2: y(share) }));
    const label = (most, attributes) => shape("text", { y: y(share) + 4, ...attributes }, compact.format(share * most));
    parts.push(label(pilotsTop, { x: left - 6, "text-anchor": "end" }));
    if (twoAxes) parts.push(label(jobsTop, { x: right + 6, class: "ink-demand" }));
  }
  for (const [share, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
    const at = time[0] + share * span;
    const clock = new Date(at * 1000).toLocaleTimeString([], { timeStyle: span < 600 ? "medium" : "short" });
    parts.push(shape("text", { x: x(at), y: height - 3, "text-anchor": anchor }, clock));
  }
  LAYERS.forEach(({ ink }, index) => {
    const below = points(stacks[index - 1] ?? time.map(() => 0), pilotsTop).split(" ").reverse().join(" ");
    parts.push(shape("polygon", { class: `area ${ink}`, points: `${points(stacks[index], pilotsTop)} ${below}` }));
  });
  parts.push(shape("polyline", { class: "line ink-demand", points: points(jobs, jobsTop) }));
  svg.replaceChildren(...parts);
  return [{ ink: "ink-demand", label: twoAxes ? "Idle jobs (right axis)" : "Idle jobs" }, ...LAYERS];
}
