// Lists of pilots: the live ones from the last cycle, and the ended ones from the ledger.
import { ask } from "./api.js";
import { el } from "./dom.js";
import { duration, flavor, minute, shape, sum } from "./format.js";
import { card, choices, form, heading, link, muted, pilotLink, table } from "./parts.js";
import { endTag, liveTag } from "./pilot.js";
import { memoryNote, when } from "./states.js";

const MOST_LIVE = 1000;
const IDENTITY = [["Pilot", "short", (p) => pilotLink(p.name)], ["Flavor", "short", flavor], ["Shape", "", shape]];

function liveDetail(p) {
  const reason = p.draining && p.drain_reason;
  const notes = [reason && `draining (${reason})`, p.outdated && reason !== "outdated" && "outdated", p.cannot_drain && "cannot drain"];
  return [...notes, p.problem ?? p.detail].filter(Boolean).join(", ");
}

function liveCard(query, { live, pilots, time }) {
  const all = sum(Object.values(pilots));
  const shown = live.slice(0, MOST_LIVE);
  return card("live", ["Live pilots (", shown.length < all && [shown.length, " of "], all, ")"],
    table(shown, "None.", (p) => p.name, [
      ...IDENTITY,
      ["State", "short", liveTag],
      ["Age", "number", (p) => p.created && duration(time - p.created)],
      ["Jobs", "number", (p) => p.running_jobs],
      ["Node", "", (p) => p.node],
      ["Detail", "", liveDetail],
    ]),
    shown.length < all && (query.live
      ? muted(el("code", "", "provisioner status --pilots"), " lists them all.")
      : el("p", "", link({ ...query, live: "all" }, "Show more"))));
}

const endedTable = (pilots) =>
  table(pilots, "None.", (p) => p.name, [
    ...IDENTITY,
    ["Cause", "short", endTag],
    ["Ended", "short", (p) => minute(p.ended)],
    ["Held for", "number", (p) => (p.placed ?? p.started) && duration(p.ended - (p.placed ?? p.started))],
    ["Detail", "", (p) => p.detail],
  ]);

function endedCard(query, { viewer, status }) {
  const { failed, page } = query;
  const answer = ask("pilots", { failed, page }, { every: 30 });
  return card("ended", [failed ? "Failed pilots" : "Ended pilots", !viewer.sees_all && " that ran your jobs", page && `, page ${page}`],
    when(answer, (data) => [
      endedTable(data.pilots),
      data.more && el("p", "", link({ view: "pilots", failed, page: Number(page ?? 1) + 1 }, "Older pilots")),
      memoryNote(data),
    ]),
    !answer.data && answer.error?.status >= 500 && status?.ended.length > 0 && [muted("The backends still keep these:"), endedTable(status.ended)]);
}

export function pilotsView(query, context) {
  const name = el("input", { name: "pilot", type: "search", "aria-label": "Name of a pilot", placeholder: "Name of a pilot", required: "required", maxlength: 300, autocapitalize: "none", spellcheck: "false" });
  const live = (status) => liveCard(query, status);
  return [
    heading("Pilots", form("Open a pilot", { view: "pilot" }, name, el("button", "", "Open"))),
    choices("Which pilots", [["All", { view: "pilots" }, !query.failed], ["Failed", { view: "pilots", failed: "yes" }, query.failed]]),
    !query.page && !query.failed
      && (query.live ? when(ask("status", { pilots: "all" }), live) : context.status && live(context.status)),
    endedCard(query, context),
  ];
}
