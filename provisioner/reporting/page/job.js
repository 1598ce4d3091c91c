// One job: in the queue, or finished.
import { ask } from "./api.js";
import { el } from "./dom.js";
import { capital, count, duration, flavor, shape } from "./format.js";
import { card, facts, heading, muted, notice, pilotLink, table, tag, withCode } from "./parts.js";
import { PILOT, runsTable, USER } from "./runs.js";
import { sentence, when } from "./states.js";

// By the kind of the reason: the job's state in a few words, and what its owner can do if the reason does not say.
const KINDS = {
  coming: ["Starts soon", "Nothing. It starts by itself."],
  paced: ["Waits its turn", "Nothing. The service goes on by itself."],
  limited: ["Waits for a limit", "Wait. If this lasts too long, ask the pool's administrator."],
  fault: ["Waits for a repair", "The fault is not in your job. If this lasts, tell the pool's administrator."],
  unserved: ["Cannot start here", "Ask the pool's administrator."],
};
const VERDICTS = { yes: ["good", "fits"], no: ["plain", "does not fit"], unknown: ["paced", "not known yet"] };

export function stateTag(state, kind) {
  if (KINDS[kind]) return tag(kind === "unserved" ? "bad" : kind, KINDS[kind][0]);
  return tag({ running: "good", held: "bad" }[state] ?? "plain", capital(state));
}

export function causeOf({ meaning, detail, reason, kind, owner, operator }) {
  const advice = owner || KINDS[kind]?.[1];
  return [
    el("p", "", withCode(meaning)),
    facts([
      ["Detail", detail],
      ["What you can do", advice && withCode(advice)],
      ["For the operator", operator && withCode(operator)],
      ["Reason", reason && el("code", "", reason)],
    ]),
  ];
}

function state(job, viewer) {
  const { size, submitter, last_pilot: last, waiting } = job;
  const isRunning = job.status === "running" && !last; // its note is then from when it waited
  const cause = (row) =>
    el("li", { "data-key": row.reason },
      el("div", "heading", el("h3", "", waiting.length > 1 && `${count(row.jobs, "job")} `, stateTag("idle", row.kind)),
        row.group && muted(`on ${flavor(row.group)}`)),
      causeOf({ ...row, operator: viewer.sees_all && row.operator }));
  const share = (unit, { demand, held, share: due }) => demand + held > 0 && el("p", "", held, ` ${unit} held, of a share of `, due);
  return [
    card("why", waiting.length ? "Why it waits" : "State",
      waiting.length > 1 && muted("It is one of several jobs that are alike. HTCondor chooses which of them start first."),
      waiting.length ? el("ul", "items", waiting.map(cause)) : el("p", "", isRunning ? "It is running." : withCode(job.summary)),
      facts([["HTCondor says", !isRunning && job.note]])),
    (size || submitter || job.failed_starts || last) && card("about", "The job", facts([
      ["Requests", size && shape(size)],
      ["Declared run time", size?.duration_s && duration(size.duration_s)],
      ["Submitter", submitter?.name],
      ["Fair share", submitter && [share("CPUs", submitter.cpus), share("GPUs", submitter.gpus)]],
      ["Failed starts", job.failed_starts],
      ["Last failure", job.last_failure],
      ["Last pilot", last && [pilotLink(last.name), ` ended: ${last.cause}`, muted(last.detail)]],
    ].map(([name, value]) => [name, value || null]))),
    job.flavors.length > 0 && card("flavors", "Where it can run", table(job.flavors, "", flavor, [
      ["Flavor", "short", flavor],
      ["The job", "short", (row) => tag(...VERDICTS[row.verdict])],
      ["Pilot", "", (row) => row.shape && [shape(row.shape), muted([...row.gpu_models, row.job_image, row.user].filter(Boolean).join(", "))]],
      ["Why not", "", (row) => row.detail ?? row.reason],
    ])),
  ];
}

// `list` shows jobs of this id on several schedds.
export function jobView(id, viewer, list) {
  const answer = ask("explain", { job: id });
  const { data: job, error } = answer;
  const title = heading(["Job ", el("bdi", "", job?.job ?? id)], job && stateTag(job.status));
  if ([400, 403].includes(error?.status)) return [title, when(answer)];
  const history = ask("runs", { job: job?.job ?? id }, { every: 30 });
  const others = error?.status === 404 && ask("jobs", { q: id }).data;
  const hasRun = history.data?.runs.length > 0;
  const headline = hasRun ? "It has run here, and was not found in the queue" : "Not found";
  const missing = () => (history.data || history.error ? notice("plain", headline, muted(sentence(error.text))) : muted("Loading…"));
  return [
    title,
    others?.rows?.length ? list(others) : error?.status === 404 ? missing() : when(answer, () => state(job, viewer)),
    (hasRun || history.error) && card("runs", "Its runs on these pilots", when(history, ({ runs }) => runsTable(runs, "", USER, PILOT))),
  ];
}
