// The operator's first glance.
import { budgetsCard } from "./budgets.js";
import { demandChart } from "./chart.js";
import { el } from "./dom.js";
import { duration, flavor, shape, states, sum } from "./format.js";
import { card, causes, figure, figures, folded, jobLink, link, muted, table, tag, withCode } from "./parts.js";
import { jobsOf } from "./verdict.js";

const MOST_GROUPS = 200;
const MOST_SUBMITTERS = 50;

function totals(status) {
  const held = status.reasons.filter((row) => row.kind !== "coming");
  const tone = jobsOf(status, "fault") ? "bad" : jobsOf(status, "limited") ? "warn" : "";
  return figures(
    figure("Idle jobs", status.idle_jobs, [jobsOf(status, "coming"), " with a pilot ready or on its way"]),
    figure("Jobs without a pilot", sum(held.map((r) => r.idle_jobs)), held.slice(0, 3).map((r) => r.reason).join(", ") || "none", tone),
    figure("Running jobs", status.running_jobs, "on these pilots"),
    figure("Pilots", sum(Object.values(status.pilots)), link({ view: "pilots" }, states(status.pilots) || "none")),
  );
}

function sources(all) {
  const row = (s) =>
    el("div", { class: `source ${s.ok ? "good" : "bad"}`, "data-key": `${s.kind} ${s.name}` },
      el("span", "", s.name, " ", el("span", "muted", s.kind)),
      el("span", "muted", s.age_s === null ? "never read" : `read ${duration(s.age_s)} ago`),
      !s.ok && el("span", "error", s.error || "cannot be read"));
  const rows = [...all].sort((a, b) => a.ok - b.ok || a.kind.localeCompare(b.kind)).map(row);
  return card("sources", "Schedds, backends and collectors", el("div", { class: "scroll", tabindex: "0", role: "group", "aria-label": "Sources" }, rows));
}

function reasonsCard(reasons, reason) {
  return card("reasons", "Why jobs wait", table(reasons, "No job is waiting.", (r) => r.reason, [
    ["Jobs", "number", (r) => r.idle_jobs],
    ["Reason", "short", reason],
    ["Meaning", "", (r) => [withCode(r.meaning), causes(r.detail)]],
    ["Remedy", "", (r) => r.remedy && withCode(r.remedy)],
    ["Example", "short", (r) => jobLink(r.example)],
  ]));
}

function groupsCard(groups, reason) {
  const weight = (g) => g.idle_jobs + sum(Object.values(g.pilots));
  const rows = [...groups].sort((a, b) => weight(b) - weight(a));
  return card("groups", "Pilots by flavor and shape", table(rows, "There are no pilots, and none is needed.", (g) => flavor(g) + shape(g), [
    ["Flavor", "short", flavor],
    ["Shape", "", shape],
    ["Pilots", "", (g) => states(g.pilots) || "none"],
    ["Idle jobs", "number", (g) => g.idle_jobs],
    ["Wanted", "number", (g) => g.wanted],
    ["Granted", "number", (g) => g.granted],
    ["Limited by", "", (g) => g.reason && [reason(g), causes(g.detail)]],
  ], MOST_GROUPS));
}

function unservedCard(unserved, reason) {
  return folded("unserved", ["Unserved jobs (", sum(unserved.map((row) => row.idle_jobs)), ")"], table(unserved, "None.", (r) => r.reason + r.detail, [
    ["Jobs", "number", (r) => r.idle_jobs],
    ["Reason", "short", reason],
    ["Detail", "", (r) => r.detail],
    ["Example", "short", (r) => jobLink(r.example)],
  ]));
}

function submittersCard(submitters) {
  const columns = (unit, key) =>
    submitters.some((s) => s[key].demand || s[key].held)
      ? [[`${unit} wanted`, "demand"], [`${unit} held`, "held"], [`Share of ${unit}`, "share"]].map(([name, field]) => [name, "number", (s) => s[key][field]])
      : [];
  return card("submitters", "Submitters", table(submitters, "None.", (s) => s.name, [
    ["Submitter", "", (s) => s.name],
    ["Priority", "number", (s) => s.priority],
    ["Idle jobs", "number", (s) => s.idle_jobs],
    ...columns("CPUs", "cpus"),
    ...columns("GPUs", "gpus"),
  ], MOST_SUBMITTERS));
}

function pausesCard({ pauses, time }) {
  const whose = (p) => `of ${p.user ?? p.submitter ?? "all"}${p.job_image ? ` in ${p.job_image}` : ""}`;
  return card("pauses", "Pauses after failures", table(pauses, "None.", (p) => flavor(p) + p.job_class, [
    ["Flavor", "short", flavor],
    ["Shape", "", (p) => (p.shape ? shape(p.shape) : "all")],
    ["Jobs", "", (p) => (p.job_class ? ["like ", jobLink(p.example) ?? p.job_class] : whose(p))],
    ["Reason", "", (p) => [tag("fault", p.reason), muted(p.detail)]],
    ["Next probe", "short", (p) => (p.until > time ? `in ${duration(p.until - time)}` : "due")],
    ["Ends when", "", (p) => p.ends_when],
  ]));
}

function imagesCard(images) {
  return card("images", "Pilots by image", table(images, "None.", (i) => flavor(i) + i.image, [
    ["Flavor", "short", flavor],
    ["Image", "", (i) => i.image],
    ["Pilots", "number", (i) => i.pilots],
    ["Jobs", "number", (i) => i.running_jobs],
    ["Outdated", "number", (i) => i.outdated],
    ["Cannot drain", "number", (i) => i.cannot_drain],
    ["Draining", "", (i) => states(i.draining) || "none"],
  ]));
}

export function overview(query, { status }) {
  const title = el("h1", { class: "unseen", tabindex: "-1" }, "Overview");
  if (!status) return title;
  const kinds = new Map(status.reasons.map((row) => [row.reason, row.kind]));
  const reason = (row) => row.reason && tag(kinds.get(row.reason) ?? "limited", row.reason);
  return [
    title,
    totals(status),
    el("div", "pair", demandChart(query, status), sources(status.sources)),
    reasonsCard(status.reasons, reason),
    budgetsCard(status.budgets),
    status.submitters.length > 0 && submittersCard(status.submitters),
    status.pauses.length > 0 && pausesCard(status),
    groupsCard(status.groups, reason),
    status.images.length > 0 && imagesCard(status.images),
    status.unserved.length > 0 && unservedCard(status.unserved, reason),
  ];
}
