// A user's jobs, or those of one cluster: why each waits, and what its owner can do.
import { ask } from "./api.js";
import { el } from "./dom.js";
import { capital, count, shape } from "./format.js";
import { causeOf, jobView, stateTag } from "./job.js";
import { card, cardWith, heading, jobLink, link, muted, notice, userLink, withCode } from "./parts.js";
import { PILOT, runsTable } from "./runs.js";
import { sentence, when } from "./states.js";
import { ownUsage } from "./usage.js";

const JOB = /^([^#]+#)?\d+\.\d+(#\d+)?$/;
const CLUSTER = /^([^#]+#)?\d+$/;
const LATEST_RUNS = 10;

function alike(row, showsUser) {
  return el("li", { "data-key": row.example },
    el("div", "heading", el("h3", "", count(row.jobs, "job"), " ", stateTag(row.status, row.kind)),
      muted(row.jobs > 1 && "such as ", jobLink(row.example), showsUser && [" of ", userLink(row.user)], row.size && ` · ${shape(row.size)}`)),
    row.status !== "running" && causeOf({ ...row, meaning: row.summary, owner: row.advice }));
}

function queue({ totals, rows, notes }, isUser) {
  const counts = Object.entries(totals).filter(([, n]) => n).map(([state, n]) => `${n.toLocaleString("en")} ${state}`);
  const showsUser = !isUser || new Set(rows.map((row) => row.user)).size > 1;
  return cardWith("queue", "In the queue", muted(counts.join(", ")),
    rows.length ? el("ul", "items", rows.map((row) => alike(row, showsUser))) : !notes.length && muted("No job is in the queue."),
    notes.map((note) => muted(sentence(note))));
}

function introduction(viewer) {
  const example = (text, meaning) => el("div", "", el("dt", "", el("code", "", text)), el("dd", "", meaning));
  return [
    heading("Jobs"),
    viewer.sees_all
      ? card("help", "Why does my job wait?",
        el("p", "", withCode("Type a job id or a user name in the search box at the top. `condor_q` shows both.")),
        el("dl", "facts", example("alice", "all jobs of a user, and their usage"), example("1234", "all jobs of a cluster"),
          example("1234.0", "one job"), example("ap1#1234.0", "one job on the access point ap1")))
      : notice("plain", viewer.name ? "No job can be matched to your name" : "You are not signed in",
        muted("You can see the totals under ", link({ view: "overview" }, "Overview"), " and ", link({ view: "usage" }, "Usage"), ".")),
  ];
}

export function jobsView(query, { viewer }) {
  const q = query.q ?? viewer.user;
  if (!q) return introduction(viewer);
  if (JOB.test(q)) return jobView(q, viewer, (answer) => queue(answer, false));
  const isUser = !CLUSTER.test(q);
  const answer = ask("jobs", { q });
  const title = heading(q === viewer.user ? "Your jobs" : [capital(isUser ? "jobs of " : "cluster "), el("bdi", "", q)]);
  if (!isUser || [400, 403].includes(answer.error?.status)) return [title, when(answer, (data) => queue(data, isUser))];
  return [
    title,
    when(answer, (data) => queue(data, isUser)),
    ownUsage(q),
    card("runs", "Latest runs on these pilots",
      when(ask("runs", { user: q, limit: LATEST_RUNS }, { every: 30 }), ({ runs }) => runsTable(runs, "None is recorded.", PILOT))),
  ];
}
