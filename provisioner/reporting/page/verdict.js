// The line at the top of the page: whether anything needs the operator.
import { el } from "./dom.js";
import { count, sum } from "./format.js";
import { muted, notice, withCode } from "./parts.js";
import { failure } from "./states.js";

const MOST_PROBLEMS = 6;
export const jobsOf = (status, ...kinds) => sum(status.reasons.filter((r) => kinds.includes(r.kind)).map((r) => r.idle_jobs));

// Null if the service answers, and its cycles run.
export function serviceProblem(answer) {
  if (answer.error) return failure(answer);
  if (!answer.data) return notice("plain", "Loading…");
  if (answer.data.healthy !== false) return null;
  return notice("bad", "The service has stalled", muted("What follows is out of date. Its operator should read its log, and restart it."));
}

export function verdict(status) {
  const stuck = status.live.filter((pilot) => pilot.problem);
  const faults = [
    ...status.sources.filter((s) => !s.ok).map((s) => `${s.kind} ${s.name} cannot be read${s.error ? `: ${s.error}` : ""}`),
    ...status.reasons.filter((r) => r.kind === "fault").map((r) => `${r.reason} holds back ${count(r.idle_jobs, "job")}`),
    ...stuck.slice(0, 1).map((p) => `pilot ${p.name}${stuck.length > 1 ? ", among others" : ""}: ${p.problem}`),
  ];
  const lines = [...faults, ...status.warnings];
  if (lines.length) {
    const shown = [...lines.slice(0, MOST_PROBLEMS), ...(lines.length > MOST_PROBLEMS ? [`and ${lines.length - MOST_PROBLEMS} more`] : [])];
    const list = el("ul", "", shown.map((line) => el("li", "", withCode(line))));
    return notice(faults.length ? "bad" : "warn", `${count(lines.length, "problem")} to look at`, list);
  }
  const [limited, unserved] = [jobsOf(status, "limited"), jobsOf(status, "unserved")];
  const notes = [limited && `limits hold back ${count(limited, "job")}`, unserved && `no pilot can help ${count(unserved, "job")}`];
  if (limited || unserved) return notice("paced", `Nothing is failing, but ${notes.filter(Boolean).join(", and ")}`);
  return notice("good", status.idle_jobs ? "All is well: waiting jobs are being served" : "All is well: no job is waiting");
}
