// Polls the server's status, fetches only the rounds that are new, and shows the chosen run.

import { NotLetIn, get, takePass } from "./api.js";
import { showBackdoors } from "./backdoors.js";
import { drawMetrics, drawScore, drawTiming, ruleColours } from "./charts.js";
import { duration, html, show } from "./dom.js";
import { showIncidents } from "./incidents.js";
import { drawMap } from "./map.js";
import { showRound } from "./round.js";
import { MOST_SITES, showSites } from "./sites.js";
import { showTiles } from "./tiles.js";

const POLL_MS = 2000;

let known = { key: null, rounds: [] };
let drawn = null;
let updating = Promise.resolve();

async function roundsOf(run, server) {
  // A rollback rewrites earlier records. It takes a restart, or damage that sets `error`.
  const key = JSON.stringify([run.name, server.started_at, run.error]);
  if (known.key !== key) known = { key, rounds: [] };
  if (run.last_round && run.last_round.closed_at !== known.rounds.at(-1)?.closed_at) {
    // The final model's evaluation grows as sites report.
    const settled = known.rounds.at(-1)?.status === "evaluated" ? known.rounds.slice(0, -1) : known.rounds;
    const news = await get("rounds", { run: run.name, after: settled.at(-1)?.number ?? 0 });
    known.rounds = [...settled, ...news.rounds].slice(-news.window);
  }
  return known.rounds;
}

function showHeader({ server, runs, time }, chosen) {
  const tab = (run) =>
    html("a", { href: `#${new URLSearchParams({ run: run.name })}`, "aria-current": run === chosen ? "page" : null, "data-key": `run ${run.name}` },
      run.name,
      html("span", { "data-word": run.alert ? "failed" : run.state }, run.state, run.alert ? ", alert" : null));
  show("runs", runs.map(tab));
  const admitted = server.enrolled_only ? "enrolled sites only" : "any client on its machine";
  const facts = [server.address, server.tls ? "TLS" : "plaintext", admitted, `up ${duration(time - server.started_at)}`];
  show("server", facts.join(" · "));
}

function showNotices(id, ...notices) {
  show(id, notices.filter(Boolean).map((text) => html("p", {}, text)));
}

function noticesOf(run) {
  const last = run.last_round;
  const pending = run.pending_changes.map((each) => `${each.key} = ${JSON.stringify(each.after)}`).join(", ");
  return [
    run.error,
    run.alert && `Alert in round ${run.alert.round}: ${run.alert.text}`,
    last?.status === "abandoned" && !last.alert && run.state !== "stalled" && `Round ${last.number} was abandoned: ${last.reason}`,
    pending && `From the next round: ${pending}`,
  ];
}

async function showCharts(run, server) {
  let all;
  try {
    all = await roundsOf(run, server);
  } catch (error) {
    drawn = null;
    for (const id of ["score", "metrics"]) show(id);
    for (const id of ["timing", "map"]) show(id, html("p", { class: "failure" }, `The rounds could not be read: ${error.message}`));
    return;
  }
  const picture = JSON.stringify([known.key, all.at(-1)?.closed_at, run.last_round?.closed_at, document.body.clientWidth]);
  if (picture === drawn) return;
  drawn = picture;
  const rounds = all.filter((round) => round.status !== "evaluated");
  const [colours, clients] = [ruleColours(rounds), run.clients.slice(0, MOST_SITES)];
  drawMetrics(all, run.metrics);
  drawScore(rounds, colours);
  drawTiming(rounds);
  drawMap(rounds, colours, clients, run.client_count - clients.length);
}

async function update() {
  takePass();
  const status = await get("status");
  const wanted = new URLSearchParams(location.hash.slice(1)).get("run");
  const run = wanted ? status.runs.find((each) => each.name === wanted) : status.runs[0];
  showHeader(status, run);
  showNotices("contact");
  document.querySelector("main").hidden = !run;
  if (!run) {
    return showNotices("notices", wanted ? `The server has no run named "${wanted}".` : 'The server has no run yet; "fedserve run start FILE" starts one.');
  }
  document.title = `${run.name} · fedserve`;
  showNotices("notices", ...noticesOf(run));
  showTiles(run, status.time);
  showBackdoors(run);
  showSites(run, status.time);
  await Promise.all([showCharts(run, status.server), showRound(run), showIncidents(run)]);
}

// One at a time, or two answers could add the same rounds.
function refresh() {
  updating = updating.then(update).catch((error) => {
    if (error instanceof NotLetIn) {
      document.querySelector("main").hidden = true;
      return showNotices("notices", 'This page is for operators. Run "fedserve dashboard", and open the link that it prints.');
    }
    showNotices("contact", `The server does not answer (${error.message}); this is what it last showed.`);
  });
  return updating;
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", refresh);
poll();
