// Runs of jobs on pilots, as the ledger has them.
import { duration, minute, shape } from "./format.js";
import { jobLink, pilotLink, table, tag, userLink } from "./parts.js";

export const [USER, PILOT] = [["User", "", (run) => userLink(run.user)], ["Pilot", "short", (run) => pilotLink(run.pilot)]];

export const runsTable = (runs, empty, ...columns) =>
  table(runs, empty, (run) => `${run.schedd}#${run.job} ${run.start}`, [
    ["Job", "short", (run) => jobLink(`${run.schedd}#${run.job}`)],
    ...columns,
    ["Claimed", "", shape],
    ["Started", "short", (run) => minute(run.start)],
    ["Ran for", "short", (run) => (run.end === null ? tag("good", "running") : duration(run.end - run.start))],
  ]);
