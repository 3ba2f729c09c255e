// A run's state at a glance.

import { ago, duration, html, number, show } from "./dom.js";

function progressTile(run) {
  const open = run.open_round;
  if (open?.phase === "collecting") {
    return [`Round ${open.number}`, `${open.awaited_count} awaited`, `${duration(open.seconds_left)} left: ${open.awaited.slice(0, 5).join(", ")}`];
  }
  if (open) return [`Round ${open.number}`, "aggregating", "all updates are in"];
  if (run.state === "running") return ["Now", "waiting", `a round needs ${run.min_clients} clients`];
  if (run.privacy?.is_out_of_budget) return ["Now", run.state, "too few sites have privacy budget left"];
  return ["Now", run.state, run.stopped_early ? "early: no later model was better" : "no round is open"];
}

function lastRound(last, now) {
  if (!last) return "none yet";
  const what = last.status === "evaluated" ? "the final model was evaluated" : `round ${last.number} ${last.status}`;
  return `${what} ${ago(last.rolled_back_at ?? last.closed_at, now)}`;
}

function scoreTile(run) {
  const best = run.best ? `best: ${number(run.best.value)} in round ${run.best.round}` : "no model has a score";
  const metric = run.metrics.find((each) => each.name === run.best?.metric);
  return metric ? [`Median ${metric.name}`, number(metric.median), best] : ["Validation score", number(run.validation_score), best];
}

function privacyTile({ epsilon, limit, delta, sites_spent: spent }) {
  const note = `δ = ${delta}; ${spent ? `sites with no budget left: ${spent}` : "the most of any site"}`;
  return ["Privacy spent", `ε ${number(epsilon)}${limit ? ` of ${number(limit)}` : ""}`, note];
}

export function showTiles(run, now) {
  const doubted = (word) => run.clients.filter((client) => client.standing === word).length;
  const tiles = [
    ["Rounds committed", `${run.committed ?? "–"}${run.rounds ? ` of ${run.rounds}` : ""}`, lastRound(run.last_round, now)],
    scoreTile(run),
    run.privacy ? privacyTile(run.privacy) : ["Estimated attackers, latest round", run.estimated_attackers ?? "–",
      run.estimated_attackers == null
        ? `${run.rule ?? "the rule"} has made no estimate`
        : `${run.rule}: ${doubted("excluded")} excluded, ${doubted("suspect")} suspect`],
    ["Connected clients", run.connected, `${run.clients_per_round} are selected each round`],
    progressTile(run),
  ];
  show("tiles", tiles.map(([label, value, note]) => html("div", {}, html("span", {}, label), html("b", {}, value), html("small", {}, note))));
}
