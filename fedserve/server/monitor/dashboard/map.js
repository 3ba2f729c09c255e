// What became of each site's update in each round. Rounds share a column if they must, and the worst shows.

import { html, number, show, svg } from "./dom.js";
import { empty, frame, key, roundLabels, tip, widthOf } from "./plot.js";

const NARROWEST = 7, WIDEST = 40, CELL = 19, LETTER = 6.6, NAME_LINE = 14;
// The worst first.
const KINDS = new Map([
  ["refused", "refused"], ["left-out", "left out"], ["absent", "no update"], ["unused", "not committed"],
  ["weight", "used, by weight"], ["passed-over", "left out in favour of others"], ["blank", "not selected"],
]);
const RANKS = [...KINDS.keys()];

function kindOf(round, client) {
  if (!client) return "blank";
  if (client.status === "refused") return "refused";
  if (client.status !== "accepted") return "absent";
  if (client.reason) return client.reason.startsWith("the rule gave it no weight") ? "passed-over" : "left-out";
  return round.status === "committed" ? "weight" : "unused";
}

function cell(group, name, box) {
  const seen = group.map(({ round, clients, largest }) => ({ round, largest, client: clients.get(name), kind: kindOf(round, clients.get(name)) }));
  const { round, client, kind, largest } = seen.reduce((worst, each) => (RANKS.indexOf(each.kind) < RANKS.indexOf(worst.kind) ? each : worst));
  // Rules such as the median give no weights.
  const opacity = kind !== "weight" ? null : client.weight == null ? 0.55 : 0.14 + (0.86 * Math.abs(client.weight)) / largest;
  return svg("rect", { ...box, class: kind, "fill-opacity": opacity, "data-round": round.number },
    client && tip(`${name}, round ${round.number}: ${client.status}`,
      client.weight == null ? null : `weight ${number(client.weight)}`, client.standing, client.reason));
}

function ruleCell(group, colours, box) {
  const { round } = group.find((each) => each.round.status !== "committed") ?? group[0];
  const won = round.status === "committed";
  return svg("rect", { ...box, "data-round": round.number, ...(won ? { fill: colours.get(round.chosen), class: "rule" } : { class: "unused" }) },
    tip(`round ${round.number}: ${won ? round.chosen : round.status}`, round.reason, round.alert));
}

function inColumns(rounds, size) {
  const indexed = rounds.map((round) => ({
    round,
    clients: new Map(round.clients.map((client) => [client.client_id, client])),
    largest: round.clients.reduce((most, client) => Math.max(most, Math.abs(client.weight ?? 0)), 0) || 1,
  }));
  return Array.from({ length: Math.ceil(rounds.length / size) }, (_, at) => indexed.slice(at * size, (at + 1) * size));
}

function caption(rounds, size, others) {
  const [first, last] = [rounds[0].number, rounds.at(-1).number];
  return [
    `Rounds ${first} to ${last}${size > 1 ? `, ${size} to a column, of which the worst shows` : ""}.`,
    first > 1 ? "Earlier ones are under Incidents and Round." : null,
    others ? `${others} sites with fewer incidents have no row.` : null,
  ].filter(Boolean).join(" ");
}

export function drawMap(rounds, colours, clients, others) {
  if (!rounds.length) return empty("map", "No round has closed yet.");
  const width = widthOf("map");
  // No name is shortened: long ones go above their rows, on as many lines as they need.
  const longest = Math.max(4, ...clients.map((client) => client.client_id.length)) * LETTER + 10;
  const left = longest <= width / 4 ? longest : 0;
  const size = Math.ceil(rounds.length / Math.max(1, Math.floor((width - left) / NARROWEST)));
  const groups = inColumns(rounds, size);
  const column = Math.min(WIDEST, (width - left) / groups.length);
  let top = 0;
  const row = (name, isDoubted, draw) => {
    const look = { class: isDoubted ? "concern" : null };
    const lines = left ? [] : name.match(new RegExp(`.{1,${Math.max(1, Math.floor(width / (1.2 * LETTER)))}}`, "gu"));
    const labels = left
      ? svg("text", { ...look, x: left - 8, y: top + 14, "text-anchor": "end" }, name)
      : lines.map((text, at) => svg("text", { ...look, x: 1, y: top + (at + 1) * NAME_LINE - 2 }, text));
    const y = top + lines.length * NAME_LINE + 1;
    top = y + CELL + 1;
    return svg("g", {}, labels, groups.map((group, at) => draw(group, { x: left + at * column + 1, y, width: column - 2, height: CELL, rx: 2 })));
  };
  const rows = [
    row("rule", false, (group, box) => ruleCell(group, colours, box)),
    ...clients.map(({ client_id: name, incidents }) => row(name, incidents > 0, (group, box) => cell(group, name, box))),
  ];
  const x = (at) => left + ((at + 0.5) / size) * column;
  const chart = svg("svg", frame("map", "Each site's weight by round", width, top + 18),
    rows, roundLabels(rounds.map((round) => round.number), x, top + 14, column * groups.length));
  const winners = new Set(rounds.filter((round) => round.status === "committed").map((round) => round.chosen));
  show("map",
    key([
      ...[...winners].sort().map((name) => [name, { fill: colours.get(name) }]),
      ...[...KINDS].filter(([kind]) => chart.querySelector(`.${kind}`)).map(([kind, text]) => [text, { class: kind }]),
    ]),
    chart, html("p", { class: "note" }, caption(rounds, size, others)));
}
