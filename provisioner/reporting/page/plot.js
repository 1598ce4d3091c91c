// The frame of a chart: its axes, its gaps and its legend. Positions are shares of its size, so nothing is measured.
import { el, svg } from "./dom.js";

const STEPS = 4;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const at = (share) => `${(100 * share).toFixed(2)}%`;

// The top of an axis whose steps are round numbers, and no smaller than `least`.
export function axisTop(values, least) {
  const step = Math.max(least, Math.max(...values) / STEPS);
  const power = 10 ** Math.floor(Math.log10(step));
  return STEPS * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].map((n) => n * power).find((n) => n >= step && (least < 1 || Number.isInteger(n)));
}

// Shows `text` while the pointer is between the shares `from` and `to`.
export const tip = (from, to, text) =>
  svg("rect", { class: "tip", x: at(from), width: at(to - from), height: "100%" }, svg("title", "", text));

// `ticks` are shares with labels, `gaps` are pairs of shares, and `legend` has an ink and a label for each kind of mark.
export function plot({ label, top, rightTop, ticks, gaps, gapLabel, legend }, ...marks) {
  const rules = Array.from({ length: STEPS + 1 }, (_, i) => i / STEPS).map((share) => {
    const y = at(1 - share);
    return [
      svg("line", { class: "rule", x2: "100%", y1: y, y2: y }),
      svg("text", { x: -6, y, dy: 4, "text-anchor": "end" }, compact.format(share * top)),
      rightTop && svg("text", { class: "right", x: "100%", dx: 6, y, dy: 4 }, compact.format(share * rightTop)),
    ];
  });
  const anchor = (share) => (share === 0 ? "start" : share > 0.97 ? "end" : "middle");
  const labels = ticks.map(([share, text], i) =>
    svg("text", { class: i % 2 && ticks.length > 3 ? "minor" : "", x: at(share), y: "100%", dy: 17, "text-anchor": anchor(share) }, text));
  const stripes = svg("pattern", { id: "stripes", width: 7, height: 7, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
    svg("line", { y2: 7 }));
  const missing = gaps.map(([from, to]) => svg("rect", { class: "gap", x: at(from), width: at(Math.max(0.003, to - from)), height: "100%" }));
  const keys = gaps.length ? [...legend, ["ink-gap", gapLabel]] : legend;
  return el("figure", `plot ${rightTop ? "two-axes" : ""}`,
    svg("svg", { role: "img", "aria-label": label }, stripes, svg("g", "", rules, labels), svg("g", "", missing), svg("g", "", marks)),
    el("figcaption", "legend", keys.map(([ink, text]) => el("span", ink, text))));
}
