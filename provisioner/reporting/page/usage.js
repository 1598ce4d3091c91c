// What pilots held over a period, who used it, and how much was idle: of all backends, of one, or of one user.
import { ask } from "./api.js";
import { budgetsCard, MEASURES } from "./budgets.js";
import { DAY, daysChart } from "./days.js";
import { el } from "./dom.js";
import { capital, count, duration, hours, isoDate, money, percent, sum, utcDate, utcMinute } from "./format.js";
import { bar, cardWith, choices, figure, figures, folded, form, heading, link, muted, notice, table, userLink, withCode } from "./parts.js";
import { memoryNote, when } from "./states.js";

const DIMENSIONS = ["user", "project", "group", "backend", "flavor"];
const MOST_GAPS = 50;
const askUsage = ({ since, until, backend, user }, by) => ask("usage", { since, until, backend, user, by }, { every: 60 });
const held = (row, measure) => sum([row.used, row.idle, row.unknown].map((part) => part?.[measure] ?? 0));
const isEmpty = (usage) => !held(usage, "cpu_hours") && !held(usage, "gpu_hours");

function filters(query, usage, backends) {
  const now = Date.now() / 1000;
  const monthOf = (time) => `${isoDate(time).slice(0, 8)}01`;
  const lastMonth = Date.parse(monthOf(now)) / 1000 - DAY;
  const periods = [
    ["Today", isoDate(now), isoDate(now)],
    ["7 days", isoDate(now - 6 * DAY), isoDate(now)],
    ["30 days"],
    ["This month", monthOf(now), isoDate(now)],
    ["Last month", monthOf(lastMonth), isoDate(lastMonth)],
    ["This year", `${isoDate(now).slice(0, 4)}-01-01`, isoDate(now)],
  ];
  const { since, until, ...others } = query;
  const date = (label, name, value) => el("label", "", label, el("input", { type: "date", name, value, required: "required" }));
  return el("section", { class: "card filters", "aria-label": "What is shown" },
    choices("Backend", [["All backends", { ...query, backend: "" }, !query.backend], ...backends.map((backend) => [backend, { ...query, backend }, backend === query.backend])]),
    el("div", "heading",
      choices("Period", periods.map(([text, from, to]) => [text, { ...query, since: from, until: to }, from === since && to === until])),
      form("Another period", others, date("From", "since", since ?? (usage && isoDate(usage.start))),
        date("to", "until", until ?? (usage && isoDate(usage.end - 1))), el("button", "", "Show"))));
}

function totals(usage) {
  const least = (text) => [usage.gaps.length > 0 && !text.startsWith("<") && el("small", "", "at least "), text];
  const { used, idle } = usage;
  const amount = (measure, note) => {
    const { name, text } = MEASURES.get(measure);
    if (!held(usage, measure)) return figure(name, "–", measure === "cost" ? "nothing here had a price" : "none are recorded");
    return figure(name, least(text(held(usage, measure))), idle ? `${text(used[measure])} ${note}` : "claimed by jobs");
  };
  const idleShare = (measure) => percent(idle[measure], held(usage, measure));
  return figures(
    amount("cpu_hours", "used by jobs"),
    amount("gpu_hours", "used by jobs"),
    idle
      ? figure("Idle CPU hours", usage.unknown.cpu_hours > 0 ? least(idleShare("cpu_hours")) : idleShare("cpu_hours"),
        held(usage, "gpu_hours") ? `and ${idleShare("gpu_hours")} of GPU hours` : "held, and not used by a job")
      : figure("Memory, GiB hours", least(hours(used.gib_hours)), "claimed by jobs"),
    amount("cost", "for jobs"),
  );
}

function gapsCard({ gaps }) {
  return gaps.length > 0 && folded("gaps", `Usage may be missing in ${count(gaps.length, "gap")} of this period`,
    table(gaps.slice(0, MOST_GAPS), "", (gap) => gap.source + gap.start, [
      ["From (UTC)", "short", (gap) => utcMinute(gap.start)],
      ["To", "short", (gap) => utcMinute(gap.end)],
      ["Length", "number", (gap) => duration(gap.end - gap.start)],
      ["Source", "", (gap) => gap.source],
      ["Cause", "", (gap) => gap.why ?? "it was not read"],
    ]),
    gaps.length > MOST_GAPS && muted(`and ${gaps.length - MOST_GAPS} more`));
}

function breakdown(usage, query, measure) {
  const { by, idle, unknown, others } = usage;
  const isPersonal = !["backend", "flavor"].includes(by);
  const named = (row) =>
    !row.name ? el("i", "", `No ${by}`) : by === "user" ? userLink(row.name) : by === "backend" ? link({ ...query, backend: row.name, by: "" }, row.name) : row.name;
  const rows = [
    ...[...usage.rows].sort((a, b) => held(b, measure) - held(a, measure)).map((row) => ({ ...row, key: `row ${row.name}`, label: named(row) })),
    others && { key: "others", label: el("i", "", "All others"), used: others },
    isPersonal && idle && { key: "idle", label: el("i", "", "Idle"), used: idle, tone: "plain" },
    isPersonal && unknown?.cpu_hours > 0 && { key: "unknown", label: el("i", "", "Use not known"), used: unknown, tone: "warn" },
  ].filter(Boolean);
  const share = (row) => el("div", "share", bar(held(row, measure) / held(usage, measure), row.tone), percent(held(row, measure), held(usage, measure)));
  const column = (name, key, text) => held(usage, key) > 0 && [name, "number", (row) => text(held(row, key))];
  return table(rows, "Nothing is recorded.", (row) => row.key, [
    [capital(by), "", (row) => row.label],
    [`Share of ${MEASURES.get(measure).name.replace("Cost", "cost")}`, "", share],
    column("CPU hours", "cpu_hours", hours),
    column("GPU hours", "gpu_hours", hours),
    column("GiB hours", "gib_hours", hours),
    column("Cost", "cost", money),
    !isPersonal && idle && ["Idle", "number", (row) => percent(row.idle?.[measure] ?? 0, held(row, measure))],
  ]);
}

// An empty period that has a gap is not known to be empty.
const nothing = (usage) =>
  notice("plain", usage.gaps.length ? "No usage is recorded for this period" : "There was no usage in this period",
    usage.gaps.length > 0 && muted("The ledger has gaps in it, so there may have been some."));

export function ownUsage(user) {
  const answer = askUsage({ user }, "day");
  return cardWith("usage", "Usage in the last 30 days", link({ view: "usage", user }, "Other periods and details"),
    when(answer, (usage) => [isEmpty(usage) ? nothing(usage) : [totals(usage), daysChart(usage, usage.used.gpu_hours ? "gpu_hours" : "cpu_hours")], memoryNote(usage)]));
}

export function usageView(query, { status }) {
  const { backend, user } = query;
  const measure = MEASURES.has(query.measure) ? query.measure : "cpu_hours";
  const dimensions = DIMENSIONS.filter((name) => !(name === "user" && user) && !(name === "backend" && backend));
  const by = dimensions.includes(query.by) ? query.by : dimensions[0];
  const days = askUsage(query, "day");
  const backends = new Set([...(status?.sources ?? []).filter((s) => s.kind === "backend").map((s) => s.name), backend].filter(Boolean));
  const measures = [...MEASURES].map(([key, { name }]) => [name, { ...query, measure: key }, key === measure]);
  const details = (usage) => [
    totals(usage),
    cardWith("days", "Over time", choices("Measure", measures), daysChart(usage, measure)),
    cardWith("breakdown", "Where it went", choices("Split by", dimensions.map((name) => [capital(name), { ...query, by: name }, name === by])),
      when(askUsage(query, by), (data) => breakdown(data, query, measure))),
  ];
  return [
    heading(["Usage", user && [" of ", el("bdi", "", user)], backend && [" on ", el("bdi", "", backend)]],
      days.data && muted(`${utcDate(days.data.start)} to ${utcDate(days.data.end - 1)}, UTC`)),
    filters(query, days.data, [...backends]),
    when(days, (usage) => [isEmpty(usage) ? nothing(usage) : details(usage), gapsCard(usage)]),
    !user && status && budgetsCard(status.budgets.filter((row) => !backend || row.backend === backend)),
    days.data && memoryNote(days.data),
    muted("A pilot holds its CPUs, memory and GPUs from when it gets a node until it ends. What no job claims of that is idle. ",
      "Its use is not known in a gap, or in the last minutes. ", withCode("`provisioner report --csv` gives these figures as a file.")),
  ];
}
