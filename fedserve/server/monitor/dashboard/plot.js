// Axes with a column for each round, and the marks that every chart shares.

import { html, show, svg } from "./dom.js";

export const PALETTE = ["#0f9d8f", "#8a5cd6", "#d9a400", "#d6569b", "#5f8f2f", "#8c6239", "#3aa7d9"];
const PLOT = { height: 190, left: 44, right: 10, top: 8, bottom: 20 };

export const widthOf = (id) => document.getElementById(id).clientWidth;
export const tip = (...lines) => svg("title", {}, lines.filter(Boolean).join("\n"));

export function key(entries) {
  const swatch = (look) =>
    svg("svg", { width: 11, height: 11, "aria-hidden": true }, svg("rect", { x: 1, y: 1, width: 9, height: 9, rx: 2, ...look }));
  return html("ul", { class: "legend" }, entries.map(([label, look]) => html("li", {}, look ? swatch(look) : null, label)));
}

export function empty(id, why) {
  show(id, html("p", { class: "empty" }, why));
}

function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= count * 1.000001);
}

export function roundLabels(numbers, x, y, width) {
  const every = Math.max(1, roundStep(numbers.length, Math.max(1, width / 45)));
  return numbers.map((number, at) => (number % every ? null : svg("text", { x: x(at), y, "text-anchor": "middle" }, number)));
}

// A click or a tap picks the round under it, and the arrow keys go on from there: see round.js.
export function frame(id, label, width, height) {
  return { width, height, role: "img", tabindex: 0, "data-key": id, "aria-label": `${label}. Arrow keys choose a round` };
}

// Values beyond `low` and `high` rest on the edge, so that one of them cannot flatten the others.
export function plot(id, label, width, numbers, [low, high], marks) {
  const step = roundStep(high - low || Math.abs(high) || 1, 5);
  const first = Math.floor(low / step);
  const count = Math.max(1, Math.ceil(high / step) - first);
  const column = (width - PLOT.left - PLOT.right) / numbers.length;
  const height = PLOT.height - PLOT.top - PLOT.bottom;
  const x = (at) => PLOT.left + (at + 0.5) * column;
  const y = (value) => PLOT.top + height * Math.min(1, Math.max(0, 1 - (value / step - first) / count));
  const text = (value) => (Math.abs(value) >= 1e5 ? value.toExponential(1) : Number(value.toPrecision(6)));
  const grid = Array.from({ length: count + 1 }, (_, at) => (first + at) * step).map((value) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: width - PLOT.right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, text(value)),
  ]);
  const targets = numbers.map((number, at) =>
    svg("rect", { class: "target", "data-round": number, x: x(at) - column / 2, y: PLOT.top, width: column, height }));
  return svg("svg", frame(id, label, width, PLOT.height),
    grid, roundLabels(numbers, x, PLOT.height - 4, width), marks(x, y, column), targets);
}

export function line(values, x, y, look) {
  const points = values.flatMap((value, at) => (value == null ? [] : [`${x(at)},${y(value)}`]));
  return svg("polyline", { points: (points.length === 1 ? [...points, ...points] : points).join(" "), ...look });
}
