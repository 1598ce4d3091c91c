// One pilot, live or ended. The ledger has its past, and its backend has its state and log while it keeps the pilot.
import { ask } from "./api.js";
import { el } from "./dom.js";
import { count, duration, hours, moment, money, shape } from "./format.js";
import { backendLink, card, facts, heading, muted, notice, tag } from "./parts.js";
import { runsTable, USER } from "./runs.js";
import { failure, when } from "./states.js";

const ENDINGS = {
  idle: "It had no job for a while.",
  lifetime: "It reached its lifetime.",
  drained: "It was asked to leave, and had finished its jobs.",
  withdrawn: "It was no longer needed, and was removed before it started.",
  preempted: "The backend took its resources back. Its jobs return to the queue.",
  sigterm: "It was told to stop, by an unknown sender.",
  deadline: "The backend's time limit ended it.",
  vanished: "It is gone, and left no record.",
  no_collector: "It could not join the pool in time.",
  stuck: "It had a node, but could not start.",
  failed: "It ended with an error.",
};
const FAILURES = ["failed", "stuck", "no_collector"];
export const endTag = (pilot) => tag(FAILURES.includes(pilot.cause) ? "bad" : "plain", pilot.cause);
export const liveTag = (pilot) => tag(pilot.problem ? "bad" : pilot.state === "busy" ? "good" : "plain", pilot.state);

function timeline(pilot, firstJob) {
  const steps = [
    [pilot.created, "Requested"],
    [pilot.placed, "Got a node"],
    [pilot.started, "Started"],
    [pilot.registered, "Seen in the pool"],
    [firstJob, "Started its first job"],
    [pilot.retiring, "Stopped taking new jobs"],
    [pilot.ended, "Ended", ENDINGS[pilot.cause]],
  ].filter(([time]) => time).sort(([a], [b]) => a - b);
  return el("ol", "timeline", steps.map(([time, text, note], i) =>
    el("li", { "data-key": text }, el("b", "", text), i > 0 && el("span", "muted", ` ${duration(time - steps[i - 1][0])} later`),
      muted(moment(time)), note && el("p", "", note))));
}

function about(pilot, held) {
  const amounts = held && [`${hours(held.cpu_hours)} CPU hours`, held.gpu_hours && `${hours(held.gpu_hours)} GPU hours`];
  return facts([
    ["Backend", backendLink(pilot.backend)],
    ["Flavor", pilot.flavor],
    ["Shape", shape(pilot)],
    ["Node", pilot.node],
    ["Image", pilot.job_image ?? pilot.image],
    ["Runs as", pilot.user ?? pilot.for_user],
    ["Started for", pilot.purpose],
    ["Asked to drain", pilot.drain_reason ?? pilot.drain],
    ["Cannot drain", pilot.cannot_drain],
    ["Settings", pilot.outdated && "outdated"],
    ["Detail", pilot.detail],
    ["Held", amounts?.filter(Boolean).join(", ")],
    ["Cost", held?.cost > 0 && money(held.cost)],
  ]);
}

function jobs({ runs, run_count: all }, viewer) {
  const rest = all - runs.length;
  return [
    (runs.length > 0 || !rest) && runsTable(runs, "None is recorded. A job is recorded within a few minutes of its start.", USER),
    rest > 0 && muted(`${count(rest, "more run")} ${rest > 1 ? "are" : "is"} not shown.`, !viewer.sees_all && " You see only your own."),
  ];
}

const lines = (label, all) =>
  el("pre", { tabindex: "0", role: "group", "aria-label": label }, all.map((line) => el("span", { "data-key": line }, line.replaceAll("\t", "    ") || " ")));

export function pilotView({ pilot: name = "" }, { viewer }) {
  const [story, now] = [ask("pilot", { name }), ask("explain", { pilot: name })];
  const title = (...more) => heading(["Pilot ", el("bdi", "", name)], more);
  const isAbsent = ({ error }) => [400, 403, 404].includes(error?.status);
  if (!story.data && !now.data) return [title(), when(isAbsent(story) && !isAbsent(now) ? now : story)];

  const known = Object.entries(now.data ?? {}).filter(([, value]) => value !== null && value !== "");
  const pilot = { ...story.data?.pilot, ...Object.fromEntries(known) };
  const runs = story.data?.runs ?? [];
  const noLog = !viewer.sees_all && !now.data ? "Only operators see a pilot's log." : now.data || now.error ? "None was kept." : "Loading…";
  return [
    title(pilot.ended ? endTag(pilot) : pilot.state && liveTag(pilot)),
    now.error && !isAbsent(now) && now.error.status > 0 && failure(now),
    pilot.ended && FAILURES.includes(pilot.cause) && notice("bad", ENDINGS[pilot.cause], muted(pilot.detail)),
    el("div", "halves",
      card("about", "The pilot", about(pilot, story.data?.held)),
      card("timeline", "Timeline", timeline(pilot, runs.length === story.data?.run_count && runs.at(-1)?.start))),
    card("runs", "Jobs", story.error?.status === 404 ? muted("The ledger does not have this pilot yet.") : when(story, (data) => jobs(data, viewer))),
    pilot.events?.length > 0 && card("events", "Events on its backend", lines("Events", pilot.events)),
    card("log", "Last log lines", pilot.log ? lines("Log", pilot.log.trimEnd().split(/\r?\n/)) : muted(noLog)),
  ];
}
