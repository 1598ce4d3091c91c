// Shows the view that the URL names, and keeps it up to date. A view is a function of the query and the answers.
import { arrivals, ask, forgetNeeds, refresh } from "./api.js";
import { el, printable } from "./dom.js";
import { duration } from "./format.js";
import { jobsView } from "./jobs.js";
import { overview } from "./overview.js";
import { address, heading, muted, tag } from "./parts.js";
import { patch } from "./patch.js";
import { pilotView } from "./pilot.js";
import { pilotsView } from "./pilots.js";
import { usageView } from "./usage.js";
import { serviceProblem, verdict } from "./verdict.js";

const VIEWS = new Map([
  ["overview", { tab: "Overview", make: overview }],
  ["jobs", { tab: "Jobs", make: jobsView }],
  ["pilots", { tab: "Pilots", make: pilotsView }],
  ["pilot", { under: "pilots", make: pilotView }],
  ["usage", { tab: "Usage", make: usageView }],
]);
const unknownView = () => [heading("There is no such view"), muted("Choose one at the top of the page.")];
const $ = (selector) => document.querySelector(selector);
const show = (selector, ...content) => patch($(selector), el("div", "", content));
let status = {};

function showAge() {
  const { data, at } = status;
  show("#updated", data && `Updated ${duration(data.age_s + (Date.now() - at) / 1000)} ago`);
}

function showFrame(current, viewer) {
  const { service, acting, dry_run: isDryRun } = status.data ?? { acting: true };
  const role = !acting && el("span", { id: "role" }, " ", tag("plain", isDryRun ? "Dry run: launches nothing" : "Standby: not the leader"));
  show("#service", service, role);
  show("#views", [...VIEWS].map(([view, { tab }]) =>
    tab && el("a", { href: address({ view }), "aria-current": view === current && "page" }, tab)));
  show("#viewer", viewer?.name && ["Signed in as ", el("bdi", "", viewer.name), viewer.sees_all ? ", an operator" : ""],
    viewer && !viewer.name && !viewer.sees_all && "You are not signed in, so only totals are shown");
  showAge();
}

function render() {
  forgetNeeds();
  const query = Object.fromEntries(new URLSearchParams(location.search));
  const asker = ask("viewer", {}, { every: status.error ? 1 : 60, timeout: 10_000 });
  const viewer = asker.data;
  const name = query.view ?? (viewer?.user && !viewer.sees_all ? "jobs" : "overview");
  const pace = Math.min(5, Math.max(1, status.data?.poll_interval_s ?? 1));
  status = ask("status", {}, { every: pace, timeout: 10_000 });

  const view = VIEWS.get(name) ?? { make: unknownView };
  const problem = serviceProblem(status.error || viewer ? status : asker);
  const banner = problem ?? (name === "overview" && status.data && verdict(status.data));
  showFrame(view.under ?? name, viewer);
  show("#verdict", banner);
  show("main", el("div", { class: "view", "data-key": name }, viewer && view.make(query, { viewer, status: status.data })));
  $("main").classList.toggle("stale", Boolean(problem && status.data));
  const title = [$("h1")?.textContent, `Pilot provisioner ${status.data?.service ?? ""}`].filter(Boolean).join(" · ");
  document.title = printable(`${$("#verdict .bad") ? "⚠ " : ""}${title}`);
  refresh();
}

function arrive() {
  $("#search [name=q]").defaultValue = new URLSearchParams(location.search).get("q") ?? "";
  for (const form of document.forms) form.reset();
  getSelection().removeAllRanges(); // selected text would not be replaced
  render();
}

function go(url, staysInPlace) {
  if (new URL(url, location).href !== location.href) history.pushState(null, "", url);
  arrive();
  if (staysInPlace) return;
  scrollTo(0, 0);
  $("h1")?.focus({ preventScroll: true }); // a screen reader then says where the reader is
}

document.addEventListener("click", (event) => {
  const anchor = event.target.closest("a");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(anchor.href, anchor.closest(".choices"));
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  const fields = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
  go(address(Object.fromEntries(fields)), event.target.closest(".filters"));
});
addEventListener("popstate", arrive);
arrivals.addEventListener("answer", render);
setInterval(refresh, 250);
setInterval(showAge, 1000);
arrive();
