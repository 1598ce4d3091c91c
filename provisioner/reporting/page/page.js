// Shows /status. All text from the service goes through `el`, which makes only text nodes of it.
import { drawChart } from "./chart.js";

const TIMEOUT_MS = 10_000;
const SELECTION_GRACE_S = 30;
const MOST_PROBLEMS = 6;
const MOST_GROUPS = 200;
const MOST_SUBMITTERS = 50;
const FAILURES = ["failed", "stuck", "no_collector"];
const $ = (id) => document.getElementById(id);
let latest = null; // the last status, and when it came
let drawn = null; // the time of the cycle that is shown

// Control characters, line breaks and direction marks are shown as escapes.
const printable = (text) =>
  text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (c) => (c === "\n" ? "\\n" : `\\u{${c.codePointAt(0).toString(16)}}`));

function el(name, classes, ...children) {
  const node = document.createElement(name);
  if (classes) node.className = classes;
  for (const child of children.flat()) {
    if (child instanceof Node) node.append(child);
    else if (typeof child === "number") node.append(child.toLocaleString("en"));
    else if (child) node.append(printable(child));
  }
  return node;
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const tag = (tone, text) => el("span", `tag ${tone}`, text);
const size = (mib) => (mib >= 1024 && mib % 256 === 0 ? `${mib / 1024}Gi` : `${mib}Mi`);
const flavor = (row) => `${row.backend}/${row.flavor}`;
const shape = (row) =>
  `${row.cpus} CPU, ${size(row.memory_mib)}, ${size(row.disk_mib)} disk${row.gpus ? `, ${row.gpus} GPU` : ""}`;
const states = (pilots) => Object.entries(pilots).filter(([, n]) => n).map(([state, n]) => `${n} ${state}`).join(", ");
const jobsOf = (status, ...kinds) => sum(status.reasons.filter((r) => kinds.includes(r.kind)).map((r) => r.idle_jobs));
const explainLink = (query, text) =>
  Object.assign(el("a", "", el("code", "", text)), { href: `explain?${new URLSearchParams({ [query]: text })}` });

function duration(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, n]) => seconds >= 2 * n) ?? ["s", 1];
  return `${Math.max(0, Math.floor(seconds / length))} ${unit}`;
}

// Each column is a heading, a class, and a function that gives a row's cell.
function table(id, rows, empty, columns) {
  const cell = (row, [heading, classes, content]) => {
    const value = content(row) ?? "";
    const node = el("td", classes, value === "" ? "" : el("div", "", value));
    node.dataset.label = heading;
    return node;
  };
  const head = el("thead", "", el("tr", "", columns.map(([heading, classes]) => el("th", classes, heading))));
  const body = el("tbody", "", rows.map((row) => el("tr", "", columns.map((column) => cell(row, column)))));
  $(id).replaceChildren(rows.length ? el("table", "", head, body) : el("p", "muted", empty));
}

function verdict(tone, headline, lines = []) {
  const shown = lines.slice(0, MOST_PROBLEMS);
  if (lines.length > shown.length) shown.push(`and ${lines.length - shown.length} more`);
  const parts = [el("strong", "", headline), ...(shown.length ? [el("ul", "", shown.map((l) => el("li", "", l)))] : [])];
  // A screen reader announces every change, so the text is replaced only if it differs.
  if ($("verdict").textContent !== parts.map((part) => part.textContent).join("")) $("verdict").replaceChildren(...parts);
  $("verdict").className = tone;
  document.title = `${tone === "bad" ? "⚠ " : ""}Pilot provisioner ${latest?.status.service ?? ""}`;
}

function showVerdict(status) {
  if (!status.healthy) {
    return verdict("bad", "The service has stalled", ["What follows is out of date. Read its log, and restart it."]);
  }
  const stuck = status.live.filter((pilot) => pilot.problem);
  const faults = [
    ...status.sources.filter((s) => !s.ok).map((s) => `${s.kind} ${s.name} cannot be read: ${s.error}`),
    ...status.reasons.filter((r) => r.kind === "fault").map((r) => `${r.reason} holds back ${count(r.idle_jobs, "job")}`),
    ...stuck.slice(0, 1).map((p) => `pilot ${p.name}${stuck.length > 1 ? ", among others" : ""}: ${p.problem}`),
  ];
  const lines = [...faults, ...status.warnings];
  const [limited, unserved] = [jobsOf(status, "limited"), jobsOf(status, "unserved")];
  const notes = [limited && `limits hold back ${count(limited, "job")}`, unserved && `no pilot can help ${count(unserved, "job")}`];
  if (lines.length) verdict(faults.length ? "bad" : "warn", `${count(lines.length, "problem")} to look at`, lines);
  else if (limited || unserved) verdict("paced", `Nothing is failing, but ${notes.filter(Boolean).join(", and ")}`);
  else verdict("good", status.idle_jobs ? "All is well: waiting jobs are being served" : "All is well: no job is waiting");
}

function showFigures(status) {
  const figure = (label, value, note, tone = "") =>
    el("div", `figure ${tone}`, label, el("b", "", value), el("span", "muted", note));
  const held = status.reasons.filter((row) => row.kind !== "coming");
  const tone = jobsOf(status, "fault") ? "bad" : jobsOf(status, "limited") ? "warn" : "";
  $("figures").replaceChildren(
    figure("Idle jobs", status.idle_jobs, [jobsOf(status, "coming"), " with a pilot ready or on its way"]),
    figure("Jobs without a pilot", sum(held.map((r) => r.idle_jobs)), held.slice(0, 3).map((r) => r.reason).join(", ") || "none", tone),
    figure("Running jobs", status.running_jobs, "on these pilots"),
    figure("Pilots", sum(Object.values(status.pilots)), states(status.pilots) || "none"),
  );
}

function showSources({ sources }) {
  const row = (s) =>
    el("div", `source ${s.ok ? "good" : "bad"}`,
      el("span", "", s.name, " ", el("span", "muted", s.kind)),
      el("span", "muted", s.age_s === null ? "never read" : `read ${duration(s.age_s)} ago`),
      s.ok ? "" : el("span", "error", s.error));
  $("sources").replaceChildren(...[...sources].sort((a, b) => a.ok - b.ok || a.kind.localeCompare(b.kind)).map(row));
}

function showDemand({ reasons, groups, unserved }) {
  const kinds = new Map(reasons.map((row) => [row.reason, row.kind]));
  const reason = (row) => row.reason && tag(kinds.get(row.reason) ?? "limited", row.reason);
  const example = (row) => row.example && explainLink("job", row.example);
  const withCode = (text) => text.split("`").map((part, i) => el(i % 2 ? "code" : "span", "", part));
  table("reasons", reasons, "No job is waiting.", [
    ["Jobs", "number", (r) => r.idle_jobs],
    ["Reason", "short", reason],
    ["Meaning", "", (r) => [...withCode(r.meaning), el("p", "muted", r.detail)]],
    ["Remedy", "", (r) => r.remedy && withCode(r.remedy)],
    ["Example", "short", example],
  ]);
  const weight = (g) => g.idle_jobs + sum(Object.values(g.pilots));
  table("groups", [...groups].sort((a, b) => weight(b) - weight(a)).slice(0, MOST_GROUPS), "There are no pilots, and none is needed.", [
    ["Flavor", "short", flavor],
    ["Shape", "", shape],
    ["Pilots", "", (g) => states(g.pilots) || "none"],
    ["Idle jobs", "number", (g) => g.idle_jobs],
    ["Wanted", "number", (g) => g.wanted],
    ["Granted", "number", (g) => g.granted],
    ["Limited by", "short", reason],
  ]);
  if (groups.length > MOST_GROUPS) $("groups").append(el("p", "muted", `and ${groups.length - MOST_GROUPS} smaller rows`));
  $("unserved-title").textContent = `Unserved jobs (${sum(unserved.map((row) => row.idle_jobs)).toLocaleString("en")})`;
  table("unserved", unserved, "None.", [
    ["Jobs", "number", (r) => r.idle_jobs],
    ["Reason", "short", reason],
    ["Detail", "", (r) => r.detail],
    ["Example", "short", example],
  ]);
}

function showSubmitters({ submitters }) {
  $("submitters-section").hidden = !submitters.length;
  const columns = (unit, key) =>
    submitters.some((s) => s[key].demand || s[key].held)
      ? [[`${unit} wanted`, "demand"], [`${unit} held`, "held"], [`Share of ${unit}`, "share"]].map(([heading, figure]) => [heading, "number", (s) => s[key][figure]])
      : [];
  table("submitters", submitters.slice(0, MOST_SUBMITTERS), "None.", [
    ["Submitter", "", (s) => s.name],
    ["Priority", "number", (s) => s.priority],
    ["Idle jobs", "number", (s) => s.idle_jobs],
    ...columns("CPUs", "cpus"),
    ...columns("GPUs", "gpus"),
  ]);
  if (submitters.length > MOST_SUBMITTERS) $("submitters").append(el("p", "muted", `and ${submitters.length - MOST_SUBMITTERS} smaller rows`));
}

const whose = (pause) => `of ${pause.user ?? pause.submitter ?? "all"}${pause.job_image ? ` in ${pause.job_image}` : ""}`;

function showPauses({ pauses, time }) {
  $("pauses-section").hidden = !pauses.length;
  table("pauses", pauses, "None.", [
    ["Flavor", "short", flavor],
    ["Shape", "", (p) => (p.shape ? shape(p.shape) : "all")],
    ["Jobs", "", (p) => (p.job_class ? ["like ", p.example ? explainLink("job", p.example) : p.job_class] : whose(p))],
    ["Reason", "", (p) => [tag("fault", p.reason), el("p", "muted", p.detail)]],
    ["Next probe", "short", (p) => (p.until > time ? `in ${duration(p.until - time)}` : "due")],
    ["Ends when", "", (p) => p.ends_when],
  ]);
}

function showImages({ images }) {
  $("images-section").hidden = !images.length;
  table("images", images, "None.", [
    ["Flavor", "short", flavor],
    ["Image", "", (i) => i.image],
    ["Pilots", "number", (i) => i.pilots],
    ["Jobs", "number", (i) => i.running_jobs],
    ["Outdated", "number", (i) => i.outdated],
    ["Cannot drain", "number", (i) => i.cannot_drain],
    ["Draining", "", (i) => states(i.draining) || "none"],
  ]);
}

function pilotDetail(p) {
  const reason = p.draining && p.drain_reason;
  const notes = [reason && `draining (${reason})`, p.outdated && reason !== "outdated" && "outdated", p.cannot_drain && "cannot drain"];
  return [...notes, p.problem ?? p.detail].filter(Boolean).join(", ");
}

function showPilots({ live, ended, pilots, time }) {
  const all = sum(Object.values(pilots));
  const identity = [["Pilot", "short", (p) => explainLink("pilot", p.name)], ["Flavor", "short", flavor]];
  $("live-title").textContent = `Live pilots (${live.length < all ? `${live.length} of ` : ""}${all.toLocaleString("en")})`;
  table("live", live, "None.", [
    ...identity,
    ["Image", "", (p) => p.image],
    ["State", "short", (p) => tag(p.problem ? "bad" : p.state === "busy" ? "good" : "plain", p.state)],
    ["Age", "number", (p) => p.created && duration(time - p.created)],
    ["Jobs", "number", (p) => p.running_jobs],
    ["Node", "", (p) => p.node],
    ["Detail", "", pilotDetail],
  ]);
  if (live.length < all) $("live").append(el("p", "muted", el("code", "", "provisioner status --pilots"), " lists them all."));
  $("ended-title").textContent = `Ended pilots that backends still keep (${ended.length})`;
  table("ended", ended, "None.", [
    ...identity,
    ["Cause", "short", (p) => tag(FAILURES.includes(p.cause) ? "bad" : "plain", p.cause)],
    ["Ended", "number", (p) => `${duration(time - p.ended)} ago`],
    ["Jobs run", "number", (p) => p.jobs_run],
    ["Detail", "", (p) => p.detail],
  ]);
}

function showChart() {
  if (!latest) return;
  const legend = drawChart($("chart"), latest.status.history);
  $("legend").replaceChildren(...legend.map(({ ink, label }) => el("span", ink, label)));
}

function show(status) {
  const main = document.querySelector("main");
  main.hidden = false;
  main.classList.toggle("stale", !status.healthy);
  $("service").textContent = status.service;
  $("role").textContent = status.dry_run ? "Dry run: launches nothing" : "Standby: not the leader";
  $("role").hidden = status.acting;
  showVerdict(status);
  // Redrawing would clear the text that the reader has selected.
  if (status.time === drawn || (!getSelection().isCollapsed && status.time - drawn < SELECTION_GRACE_S)) return;
  drawn = status.time;
  for (const part of [showFigures, showSources, showDemand, showSubmitters, showPauses, showImages, showPilots, showChart]) part(status);
}

function showAge() {
  if (!latest) return;
  const waiting = drawn === null ? 0 : latest.status.time - drawn;
  $("updated").textContent = `Updated ${duration(latest.status.age_s + waiting + (Date.now() - latest.at) / 1000)} ago`;
}

async function refresh() {
  try {
    const reply = await fetch("status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const status = await reply.json();
    if (reply.ok) {
      latest = { status, at: Date.now() };
      show(status);
    } else {
      document.querySelector("main").classList.add("stale");
      verdict("warn", "The service has no status yet", [status.error]);
    }
  } catch {
    document.querySelector("main").classList.add("stale");
    verdict("bad", "The service cannot be reached", [`Trying again.${latest ? " What follows is out of date." : ""}`]);
  }
  showAge();
  setTimeout(refresh, 1000 * Math.min(5, Math.max(1, latest?.status.poll_interval_s ?? 1)));
}

new ResizeObserver(showChart).observe($("chart"));
setInterval(showAge, 1000);
refresh();
