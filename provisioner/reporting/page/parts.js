// The pieces that views are made of.
import { queryString } from "./api.js";
import { el, svg } from "./dom.js";

// Every link is relative, so the page works under a proxy's path.
export const address = (query) => `./${queryString(query)}`;
export const link = (query, ...text) => el("a", { href: address(query) }, text);
export const jobLink = (job) => job && link({ view: "jobs", q: job }, el("code", "", job));
export const pilotLink = (pilot) => pilot && link({ view: "pilot", pilot }, el("code", "", pilot));
export const userLink = (user) => link({ view: "jobs", q: user }, el("bdi", "", user));
export const backendLink = (backend) => link({ view: "usage", backend }, backend);

export const tag = (tone, text) => el("span", `tag ${tone}`, text);
export const muted = (...text) => el("p", "muted", text);
export const withCode = (text) => text.split("`").map((part, i) => (i % 2 ? el("code", "", part) : part));

// Jobs that wait for one reason may have several causes. The service joins them with a bar.
export const causes = (detail) => detail && detail.split(/ \| (?=\d+ job\(s\))/).map((cause) => muted(cause));

export const heading = (title, ...more) => el("div", "heading", el("h1", { tabindex: "-1" }, title), more);
export const card = (id, title, ...content) => el("section", { id, class: "card" }, title && el("h2", "", title), content);
export const cardWith = (id, title, controls, ...content) => card(id, "", el("div", "heading", el("h2", "", title), controls), content);
export const folded = (id, title, ...content) => card(id, "", el("details", "", el("summary", "", el("h2", "", title)), content));
export const notice = (tone, headline, ...content) =>
  el("div", { class: `notice ${tone}`, "data-key": headline }, el("strong", "", headline), content);

export const figure = (label, value, note, tone = "") => el("div", `figure ${tone}`, label, el("b", "", value), muted(note));
export const figures = (...all) => el("div", { class: "figures", "data-key": "figures" }, all);

// Each fact is a name and a value. Those without a value are left out.
export const facts = (all) =>
  el("dl", "facts", all.filter(([, value]) => value || value === 0).map(([name, value]) =>
    el("div", { "data-key": name }, el("dt", "", name), el("dd", "", value))));

// Links of which one is current. Each choice is a text, a query, and whether it is the current one.
export const choices = (label, all) =>
  el("nav", { class: "choices", "aria-label": label }, all.map(([text, query, isCurrent]) =>
    el("a", { href: address(query), "aria-current": isCurrent && "true" }, text)));

// Sending it opens the view whose query is `fixed` and its fields.
export const form = (label, fixed, ...content) =>
  el("form", { "aria-label": label, "data-key": label },
    Object.entries(fixed).map(([name, value]) => el("input", { type: "hidden", name, value })), content);

export const bar = (share, tone = "") =>
  svg("svg", { class: `bar ${tone}`, "aria-hidden": "true" }, svg("rect", { width: `${100 * Math.min(1, share || 0)}%`, height: "100%" }));

// Each column is a heading, a class, and a function that gives a row's cell. `key` tells the rows apart.
// A column with nothing in it is left out.
export function table(rows, empty, key, columns, most = Infinity) {
  if (!rows.length) return muted(empty);
  const listed = rows.slice(0, most);
  const shown = columns.filter(Boolean)
    .map(([name, classes, content]) => ({ name, classes, values: listed.map((row) => el("div", "", content(row))) }))
    .filter(({ values }) => values.some((value) => value.hasChildNodes()));
  const cell = ({ name, classes }, value) => el("td", { class: classes, "data-key": name }, value.hasChildNodes() && value);
  const head = el("tr", "", shown.map(({ name, classes }) => el("th", { class: classes, scope: "col" }, name)));
  const body = listed.map((row, i) => el("tr", { "data-key": key(row) }, shown.map((column) => cell(column, column.values[i]))));
  return [
    el("table", "", el("thead", "", head), el("tbody", "", body)),
    rows.length > most && muted("and ", rows.length - most, " smaller rows"),
  ];
}
