// One round in full. It is the latest, until another is chosen here, in a chart or in a list.

import { get } from "./api.js";
import { html, number, show, table } from "./dom.js";
import { outcome } from "./sites.js";

const MOST_ROWS = 200;
const field = document.getElementById("round-number");
let run = null, chosen = null, shown = null;

function facts(round) {
  const change = (each) => `${each.by} changed ${each.key} from ${JSON.stringify(each.before)} to ${JSON.stringify(each.after)}`;
  const pairs = (values, format) => Object.entries(values).map(([name, value]) => `${name} ${format(value)}`).join(", ");
  const isEvaluated = Object.values(round.metric_details).some((detail) => detail.source === "evaluate");
  const when = new Date(1000 * (round.rolled_back_at ?? round.closed_at)).toLocaleString();
  return [
    [`Round ${round.number}`, [`${round.status} at ${when}`, round.reason ?? round.chosen].filter(Boolean).join(": ")],
    ["Alert", round.alert],
    ["Withheld", round.withheld],
    ["Unlearned", round.backdoors.filter((each) => each.repaired).map((each) => `the backdoor to class ${each.target}`).join(", ")],
    ["Changes", round.changes.map(change).join("; ")],
    ["Validation score", round.validation_score == null ? null : number(round.validation_score)],
    ["Candidates", pairs(round.candidates, number)],
    ["Medians", pairs(round.metrics, number) + (isEvaluated ? `; the sites evaluated the model of round ${round.evaluated_round}` : "")],
    ["Settings", pairs(round.config, JSON.stringify)],
    ["Seconds", pairs(round.seconds, number)],
  ].filter(([, text]) => text);
}

function draw(round) {
  const metrics = Object.keys(round.metrics);
  const reported = (client, name) => (client.metrics[name] === null ? "not a number" : client.metrics[name] == null ? null : number(client.metrics[name]));
  const rows = round.clients.toSorted((a, b) => !a.reason - !b.reason).slice(0, MOST_ROWS).map((client) =>
    [client.client_id, client.weight == null ? null : number(client.weight), client.standing, ...metrics.map((name) => reported(client, name)), outcome(client)]);
  const more = round.clients.length - rows.length;
  show("round", html("dl", {}, facts(round).map(([name, text]) => [html("dt", {}, name), html("dd", {}, text)])),
    table(["Site", "Weight", "Standing", ...metrics, "Reason"], rows),
    more ? html("p", { class: "note" }, `and ${more} more; "fedserve audit" has them all`) : null);
}

async function load() {
  const wanted = chosen ?? run.last_round?.number;
  if (!wanted) return show("round", html("p", { class: "empty" }, "No round has closed yet."));
  const key = JSON.stringify([run.name, wanted, chosen ? null : run.last_round.closed_at]);
  if (key === shown) return;
  shown = key;
  if (document.activeElement !== field) field.value = wanted;
  try {
    const round = await get("round", { run: run.name, number: wanted });
    if (key === shown && round) draw(round);
  } catch (error) {
    shown = null;
    show("round", html("p", { class: "failure" }, `Round ${wanted} could not be read: ${error.message}`));
  }
}

function choose(wanted) {
  if (!run?.last_round) return;
  chosen = wanted == null ? null : Math.min(Math.max(1, Math.round(wanted) || 1), run.last_round.number);
  field.value = chosen ?? run.last_round.number;
  load();
}

const step = (by) => choose((chosen ?? run?.last_round?.number) + by);

export function showRound(current) {
  if (current.name !== run?.name) chosen = null;
  run = current;
  return load();
}

field.form.addEventListener("submit", (event) => (event.preventDefault(), choose(field.valueAsNumber)));
document.getElementById("earlier").addEventListener("click", () => step(-1));
document.getElementById("later").addEventListener("click", () => step(1));
document.getElementById("latest").addEventListener("click", () => choose(null));
addEventListener("click", (event) => {
  const wanted = event.target.closest("[data-round]")?.dataset.round;
  if (wanted == null) return;
  choose(Number(wanted));
  field.closest("section").scrollIntoView({ block: "nearest" });
});
addEventListener("keydown", (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (by && event.target.matches(".chart svg")) (event.preventDefault(), step(by));
});
