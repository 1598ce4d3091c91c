// Each limit of each budget, in its present period.
import { el, svg } from "./dom.js";
import { hours, money, utcDay, utcMinute } from "./format.js";
import { backendLink, card, muted, tag } from "./parts.js";
import { at } from "./plot.js";

export const MEASURES = new Map([
  ["cpu_hours", { name: "CPU hours", text: hours }],
  ["gpu_hours", { name: "GPU hours", text: hours }],
  ["cost", { name: "Cost", text: money }],
]);

function budget(row) {
  const { name, text } = MEASURES.get(row.kind);
  const title = el("span", "", backendLink(row.backend), ` · ${name} per ${row.per}`);
  const item = (tone, ...content) => el("div", { class: `budget ${tone}`, "data-key": `${row.backend} ${row.kind}` }, content);
  if (row.spent === null) {
    return item("bad", el("div", "heading", title, tag("bad", "Unknown")),
      muted(`The limit is ${text(row.limit)}. The ledger cannot be read, so this backend starts no pilot.`));
  }
  const share = (amount) => (row.limit ? Math.min(1, amount / row.limit) : 1);
  const isSpent = row.spent >= row.limit;
  const tone = isSpent ? "bad" : row.warning || row.runs_out ? "warn" : "paced";
  return item(tone,
    el("div", "heading", title, tag(tone, isSpent ? "Spent" : `${Math.floor(100 * share(row.spent))}% spent`)),
    svg("svg", { class: "bar", "aria-hidden": "true" },
      svg("rect", { class: "reserved", width: at(share(row.spent + row.reserved)), height: "100%" }),
      svg("rect", { width: at(share(row.spent)), height: "100%" })),
    el("p", "", el("b", "", text(row.spent)), ` of ${text(row.limit)} spent`, row.reserved > 0 && `, and ${text(row.reserved)} reserved for its pilots`),
    muted(row.runs_out && `At the present rate it runs out on ${utcMinute(row.runs_out)} UTC. `, `It starts again on ${utcDay(row.end)}.`));
}

export const budgetsCard = (rows) => rows.length > 0 && card("budgets", "Budgets now", el("div", "budgets", rows.map(budget)));
