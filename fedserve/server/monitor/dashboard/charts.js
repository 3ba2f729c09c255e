// The three charts, drawn as SVG from a run's audit records.

import { html, number, show, svg } from "./dom.js";

const PALETTE = ["#0f9d8f", "#8a5cd6", "#d9a400", "#d6569b", "#5f8f2f", "#8c6239", "#3aa7d9"];
const PHASES = [
  ["collect", "waiting for clients", "var(--grey)"],
  ["rule", "rule", "var(--blue)"],
  ["validation", "validation", PALETTE[0]],
  ["commit", "commit", PALETTE[1]],
];
const PLOT = { height: 190, left: 40, right: 10, top: 8, bottom: 20 };
const MAP = { left: 96, row: 21, narrowest: 7, widest: 40 };

const widthOf = (id) => document.getElementById(id).clientWidth;
const tip = (...lines) => svg("title", {}, lines.filter(Boolean).join("\n"));

function legend(id, entries) {
  const swatch = (look) =>
    svg("svg", { width: 11, height: 11 }, svg("rect", { x: 1, y: 1, width: 9, height: 9, rx: 2, ...look }));
  show(`${id}-legend`, entries.map(([label, look]) => html("li", {}, swatch(look), label)));
}

function empty(id, why) {
  legend(id, []);
  show(id, html("p", { class: "empty" }, why));
}

function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= count);
}

function roundLabels(rounds, x, y, width) {
  const every = Math.max(1, roundStep(rounds.length, Math.max(1, width / 45)));
  return rounds.map((round, at) =>
    round.number % every ? null : svg("text", { x: x(at), y, "text-anchor": "middle" }, round.number),
  );
}

// Axes for values from `low` to `high`, with a column for each round.
function plot(id, label, rounds, low, high, marks) {
  const width = widthOf(id);
  const step = roundStep(high - low || Math.abs(high) || 1, 5);
  const first = Math.floor(low / step);
  const count = Math.max(1, Math.ceil(high / step) - first);
  const column = (width - PLOT.left - PLOT.right) / rounds.length;
  const x = (at) => PLOT.left + (at + 0.5) * column;
  const y = (value) =>
    PLOT.top + (1 - (value / step - first) / count) * (PLOT.height - PLOT.top - PLOT.bottom);
  const grid = Array.from({ length: count + 1 }, (_, at) => (first + at) * step).map((value) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: width - PLOT.right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, Number(value.toPrecision(6))),
  ]);
  const labels = roundLabels(rounds, x, PLOT.height - 4, width);
  const frame = { width, height: PLOT.height, role: "img", "aria-label": label };
  show(id, svg("svg", frame, grid, labels, marks(x, y, column)));
}

function ruleColours(rounds) {
  const names = rounds.flatMap((round) => [...Object.keys(round.candidates), round.chosen]);
  const sorted = [...new Set(names.filter(Boolean))].sort();
  return new Map(sorted.map((name, at) => [name, PALETTE[at % PALETTE.length]]));
}

function drawScore(rounds, colours) {
  const isScored = (round) => round.status === "committed" && round.validation_score != null;
  const scores = rounds.filter(isScored).map((round) => round.validation_score);
  if (!scores.length) return empty("score", "No round has been scored on validation data.");
  const rivals = (round) =>
    Object.entries(round.candidates).filter(([name, score]) => score != null && name !== round.chosen);
  const rivalNames = new Set(rounds.flatMap((round) => rivals(round).map(([name]) => name)));
  legend("score", [
    ["committed model", { class: "weight" }],
    ...[...rivalNames].sort().map((name) => [`${name} (lost)`, { fill: colours.get(name) }]),
  ]);
  // A candidate that attackers have ruined must not flatten the curve: it rests on the floor.
  const [low, high] = [Math.min(...scores), Math.max(...scores)];
  plot("score", "Validation score by round", rounds, low, high, (x, y, column) => {
    const r = Math.min(3, Math.max(1, column / 3));
    const floor = PLOT.height - PLOT.bottom;
    const dot = (at, name, score, look) =>
      svg("circle", { cx: x(at), cy: Math.max(PLOT.top, Math.min(floor, y(score))), r, ...look },
        tip(`round ${rounds[at].number}, ${name}: ${score.toPrecision(4)}`));
    const points = rounds.map((round, at) => (isScored(round) ? `${x(at)},${y(round.validation_score)}` : ""));
    return [
      rounds.flatMap((round, at) =>
        rivals(round).map(([name, score]) => dot(at, name, score, { fill: colours.get(name), opacity: 0.7 }))),
      svg("polyline", { class: "curve", points: points.join(" ") }),
      rounds.map((round, at) =>
        isScored(round) ? dot(at, round.chosen, round.validation_score, { class: "weight" }) : null),
    ];
  });
}

function drawTiming(rounds) {
  const total = (round) => PHASES.reduce((sum, [phase]) => sum + (round.seconds[phase] ?? 0), 0);
  // Beside minutes of training the server's own phases are too thin to see, so name their sizes.
  const median = (phase) => rounds.map((round) => round.seconds[phase] ?? 0).sort((a, b) => a - b)[rounds.length >> 1];
  legend("timing", PHASES.map(([phase, label, fill]) => [`${label} ${Number(median(phase).toPrecision(2))}`, { fill }]));
  plot("timing", "Seconds by round and phase", rounds, 0, Math.max(...rounds.map(total)), (x, y, column) =>
    rounds.map((round, at) => {
      const width = Math.min(28, column > 4 ? column * 0.75 : column);
      let below = 0;
      const bars = PHASES.map(([phase, , fill]) => {
        const base = y(below);
        below += round.seconds[phase] ?? 0;
        return svg("rect", { x: x(at) - width / 2, y: y(below), width, height: Math.max(0, base - y(below)), fill });
      });
      const lines = Object.entries(round.seconds).map(([phase, seconds]) => `${phase}: ${number(seconds)} s`);
      return svg("g", {}, tip(`round ${round.number}`, ...lines), bars);
    }));
}

// `share` is the weight as a part of the round's largest; rules such as the median have none.
function cellLook(round, client, share) {
  if (client.status === "refused") return { class: "refused" };
  if (client.status !== "accepted") return { class: "absent" };
  if (client.reason) return { class: "left-out" };
  if (round.status !== "committed") return { class: "unused" };
  return { class: "weight", "fill-opacity": client.weight == null ? 0.55 : 0.14 + 0.86 * share };
}

function mapColumn(round, colours, rows, box) {
  const largest = Math.max(0, ...round.clients.map((client) => Math.abs(client.weight ?? 0))) || 1;
  const byName = new Map(round.clients.map((client) => [client.client_id, client]));
  const won = round.status === "committed";
  const header = svg("rect", { ...box(0), ...(won ? { fill: colours.get(round.chosen), class: "rule" } : { class: "unused" }) },
    tip(`round ${round.number}: ${won ? round.chosen : round.status}`, round.reason, round.alert, round.withheld && `withheld ${round.withheld}`,
      ...round.backdoors.map((each) => each.repaired && `unlearned the backdoor to class ${each.target}`),
      round.estimated_attackers == null ? null : `estimated attackers: ${round.estimated_attackers}`));
  const cells = rows.map((name, row) => {
    const client = byName.get(name);
    if (!client) return svg("rect", { ...box(row + 1.4), class: "blank" });
    return svg("rect", { ...box(row + 1.4), ...cellLook(round, client, Math.abs(client.weight) / largest) },
      tip(`${name}, round ${round.number}: ${client.status}`,
        client.weight == null ? null : `weight ${number(client.weight)}`, client.standing, client.reason));
  });
  return [header, ...cells];
}

function drawMap(allRounds, colours, clients) {
  const width = widthOf("map");
  const rounds = allRounds.slice(-Math.max(1, Math.floor((width - MAP.left) / MAP.narrowest)));
  const column = Math.min(MAP.widest, (width - MAP.left) / rounds.length);
  const rows = clients.map((client) => client.client_id);
  const label = (text, row, concern) =>
    svg("text", { x: MAP.left - 8, y: row * MAP.row + 14, "text-anchor": "end", class: concern ? "concern" : null },
      text.length > 14 ? `${text.slice(0, 6)}…${text.slice(-7)}` : text, tip(text));
  const box = (at) => (row) =>
    ({ x: MAP.left + at * column + 1, y: row * MAP.row + 1, width: column - 2, height: MAP.row - 2, rx: 2 });
  const height = (rows.length + 2.4) * MAP.row;
  const winners = new Set(rounds.filter((round) => round.status === "committed").map((round) => round.chosen));
  const chart = svg("svg", { width, height, role: "img", "aria-label": "Each client's weight by round" },
    label("rule", 0),
    clients.map((client, row) => label(client.client_id, row + 1.4, ["excluded", "suspect"].includes(client.standing))),
    rounds.map((round, at) => mapColumn(round, colours, rows, box(at))),
    roundLabels(rounds, (at) => MAP.left + (at + 0.5) * column, height - 4, column * rounds.length));
  const kinds = { "left-out": "left out", refused: "refused", absent: "no update", unused: "not committed", blank: "not selected" };
  legend("map", [
    ...[...winners].sort().map((name) => [name, { fill: colours.get(name) }]),
    ["used, by weight", { class: "weight" }],
    ...Object.entries(kinds).filter(([kind]) => chart.querySelector(`.${kind}`)).map(([kind, text]) => [text, { class: kind }]),
  ]);
  show("map", chart);
}

export function drawCharts(rounds, clients) {
  if (!rounds.length) {
    for (const id of ["score", "timing", "map"]) empty(id, "No round has closed yet.");
    return;
  }
  const colours = ruleColours(rounds);
  drawScore(rounds, colours);
  drawTiming(rounds);
  drawMap(rounds, colours, clients);
}
