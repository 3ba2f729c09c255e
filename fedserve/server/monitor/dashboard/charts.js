// The charts of scores, site metrics and times, drawn as SVG from a run's audit records.

import { html, number, show, svg } from "./dom.js";
import { PALETTE, empty, key, line, plot, tip, widthOf } from "./plot.js";

const PHASES = [
  ["collect", "waiting for clients", "var(--grey)"],
  ["rule", "rule", "var(--blue)"],
  ["validation", "validation", PALETTE[0]],
  ["commit", "commit", PALETTE[1]],
];
const MOST_CHARTS = 8;

const quantile = (values, share) => values.toSorted((a, b) => a - b)[Math.floor(share * (values.length - 1))];
const numbersOf = (rounds) => rounds.map((round) => round.number);

export function ruleColours(rounds) {
  const names = rounds.flatMap((round) => [...Object.keys(round.candidates), round.chosen]);
  const sorted = [...new Set(names.filter(Boolean))].sort();
  return new Map(sorted.map((name, at) => [name, PALETTE[at % PALETTE.length]]));
}

export function drawScore(rounds, colours) {
  const scores = rounds.map((round) => (round.status === "committed" ? round.validation_score : null));
  const known = scores.filter((score) => score != null);
  document.getElementById("score").parentElement.hidden = !known.length;
  if (!known.length) return show("score");
  const rivals = (round) => Object.entries(round.candidates).filter(([name, score]) => score != null && name !== round.chosen);
  const rivalNames = [...new Set(rounds.flatMap((round) => rivals(round).map(([name]) => name)))].sort();
  const range = [Math.min(...known), Math.max(...known)];
  show("score",
    key([["committed model", { class: "weight" }], ...rivalNames.map((name) => [`${name} (lost)`, { fill: colours.get(name) }])]),
    plot("score", "Validation score by round", widthOf("score"), numbersOf(rounds), range, (x, y, column) => {
      const dot = (at, score, look) => svg("circle", { cx: x(at), cy: y(score), r: Math.min(3, Math.max(1, column / 3)), ...look });
      return [
        rounds.flatMap((round, at) => rivals(round).map(([name, score]) => dot(at, score, { fill: colours.get(name), opacity: 0.7 }))),
        line(scores, x, y, { class: "curve" }),
        scores.map((score, at) => (score == null ? null : dot(at, score, { class: "weight" }))),
      ];
    }));
}

// By the round that each value belongs to: an evaluation, to the one that made the model.
function readings(rounds, name) {
  const found = new Map();
  for (const round of rounds) {
    if (round.status === "rolled-back" || !Object.hasOwn(round.metric_details, name)) continue;
    const detail = round.metric_details[name];
    const sites = new Map(round.clients.map((client) => [client.client_id, client.metrics[name]]));
    found.set(detail.source === "evaluate" ? round.evaluated_round : round.number, { ...detail, median: round.metrics[name], sites });
  }
  return [...found].sort(([a], [b]) => a - b);
}

// A value far from every median, as a lie may be, does not set the scale.
function rangeOf(medians, others) {
  const [low, high] = [Math.min(...medians), Math.max(...medians)];
  const room = 2 * Math.max(high - low, Math.abs(quantile(medians, 0.5)));
  const near = others.filter((value) => value != null && value >= low - room && value <= high + room);
  return [Math.min(low, ...near), Math.max(high, ...near)];
}

function metricChart(rounds, metric, width) {
  const found = readings(rounds, metric.name);
  if (!found.length) return null;
  const values = (pick) => found.map(([, each]) => pick(each));
  const sites = [...new Set(found.flatMap(([, each]) => [...each.sites].filter(([, value]) => value != null).map(([site]) => site)))].sort();
  const lesser = sites.length <= PALETTE.length
    ? sites.map((site, at) => [site, PALETTE[at], values((each) => each.sites.get(site))])
    : [["worst site", "var(--orange)", values((each) => each.worst)]];
  const curves = [...lesser, ["weighted mean", "var(--grey)", values((each) => each.mean)]];
  const medians = values((each) => each.median);
  const all = curves.flatMap(([, , own]) => own);
  const range = rangeOf(medians, all);
  const isCut = all.some((value) => value != null && (value < range[0] || value > range[1]));
  const entries = [["median", { class: "weight" }], ...curves.map(([label, fill]) => [label, { fill }])];
  return [
    key(isCut ? [...entries, ["values off the scale rest on its edge"]] : entries),
    plot(`metric ${metric.name}`, `${metric.name} by round`, width, found.map(([at]) => at), range, (x, y) => [
      curves.map(([, stroke, own]) => line(own, x, y, { class: "lesser", stroke })),
      line(medians, x, y, { class: "curve" }),
    ]),
  ];
}

export function drawMetrics(rounds, metrics) {
  const evaluationsFirst = metrics.toSorted((a, b) => a.source.localeCompare(b.source));
  const width = widthOf("timing");
  show("metrics", evaluationsFirst.slice(0, MOST_CHARTS).map((metric) =>
    html("section", {},
      html("h2", {}, `${metric.name} ${number(metric.median)} `,
        html("small", {}, `median of ${metric.sites} sites' ${metric.source === "evaluate" ? "evaluation" : "training"} in round ${metric.round}; `,
          `weighted mean ${number(metric.mean)}; worst ${number(metric.worst)}, at ${metric.worst_site}`)),
      html("div", { class: "chart" }, metricChart(rounds, metric, width)))));
}

export function drawTiming(rounds) {
  if (!rounds.length) return empty("timing", "No round has closed yet.");
  const totals = rounds.map((round) => PHASES.reduce((sum, [phase]) => sum + (round.seconds[phase] ?? 0), 0));
  const top = Math.min(Math.max(...totals), 2 * quantile(totals, 0.8));
  const long = totals.filter((total) => total > top);
  // Beside minutes of training the server's own phases are too thin to see, so name their sizes.
  const median = (phase) => quantile(rounds.map((round) => round.seconds[phase] ?? 0), 0.5);
  const entries = PHASES.map(([phase, label, fill]) => [`${label} ${Number(median(phase).toPrecision(2))}`, { fill }]);
  if (long.length) entries.push([`${long.length} off the scale, up to ${number(Math.max(...long))} s`, { class: "refused" }]);
  show("timing", key(entries),
    plot("timing", "Seconds by round and phase", widthOf("timing"), numbersOf(rounds), [0, top], (x, y, column) =>
      rounds.map((round, at) => {
        const width = Math.min(28, column > 4 ? column * 0.75 : column);
        let below = 0;
        const bars = PHASES.map(([phase, , fill]) => {
          const base = y(below);
          below += round.seconds[phase] ?? 0;
          return svg("rect", { x: x(at) - width / 2, y: y(below), width, height: base - y(below), fill });
        });
        const cap = totals[at] > top ? svg("circle", { class: "refused", cx: x(at), cy: y(totals[at]), r: 3 }) : null;
        return svg("g", {}, tip(`round ${round.number}`), bars, cap);
      })));
}
