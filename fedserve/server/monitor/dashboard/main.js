// Polls the server's status, fetches only the rounds that are new, and shows the chosen run.

import { showBackdoors } from "./backdoors.js";
import { drawCharts } from "./charts.js";
import { duration, html, number, show } from "./dom.js";

const POLL_MS = 2000;
const MOST_CLIENTS = 60;

let history = { key: null, rounds: [] };
let drawn = null;
let updating = Promise.resolve();

class NotLetIn extends Error {}

// The link from "fedserve dashboard" has a pass, which must not stay in the address bar.
function takePass() {
  const link = new URLSearchParams(location.hash.slice(1));
  if (!link.has("pass")) return;
  sessionStorage.setItem("pass", link.get("pass"));
  link.delete("pass");
  window.history.replaceState(null, "", `#${link}`);
}

async function get(path) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(sessionStorage.getItem("pass") ?? "")}` };
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(15000) });
  if (response.status === 401) throw new NotLetIn();
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function roundsOf(run, server) {
  // A rollback rewrites earlier records. It takes a restart, or damage that sets `error`.
  const key = JSON.stringify([run.name, server.started_at, run.error]);
  if (history.key !== key) history = { key, rounds: [] };
  const after = history.rounds.at(-1)?.number ?? 0;
  if (run.last_round?.number > after) {
    const news = await get(`api/rounds?${new URLSearchParams({ run: run.name, after })}`);
    history.rounds = [...history.rounds, ...news.rounds].slice(-news.window);
  }
  return history.rounds;
}

function showHeader({ server, runs, time }, chosen) {
  const tab = (run) =>
    html("a", { href: `#${new URLSearchParams({ run: run.name })}`, "aria-current": run === chosen ? "page" : null },
      run.name,
      html("span", { "data-word": run.alert ? "failed" : run.state }, run.state, run.alert ? ", alert" : null));
  show("runs", runs.map(tab));
  const admitted = server.enrolled_only ? "enrolled sites only" : "any client on its machine";
  const facts = [server.address, server.tls ? "TLS" : "plaintext", admitted, `up ${duration(time - server.started_at)}`];
  show("server", facts.join(" · "));
}

function progressTile(run) {
  const open = run.open_round;
  if (!open) {
    const waiting = run.state === "running";
    return ["Now", waiting ? "waiting" : run.state, waiting ? `a round needs ${run.min_clients} clients` : "no round is open"];
  }
  if (open.phase !== "collecting") return [`Round ${open.number}`, "aggregating", "all updates are in"];
  const note = `${duration(open.seconds_left)} left: ${open.awaited.join(", ")}`;
  return [`Round ${open.number}`, `${open.awaited_count} awaited`, note];
}

function showTiles(run, now) {
  const last = run.last_round;
  const doubted = (word) => run.clients.filter((client) => client.standing === word).length;
  const tiles = [
    ["Rounds committed", `${run.committed ?? "–"}${run.rounds ? ` of ${run.rounds}` : ""}`,
      last ? `round ${last.number} ${last.status} ${duration(now - last.closed_at)} ago` : "none yet"],
    ["Validation score", number(run.validation_score), [run.rule, run.task].filter(Boolean).join(" on ")],
    ["Estimated attackers, latest round", run.estimated_attackers ?? "–",
      run.estimated_attackers == null
        ? "the rule has made no estimate"
        : `overall ${doubted("excluded")} excluded, ${doubted("suspect")} suspect`],
    ["Connected clients", run.connected, `${run.clients_per_round} are selected each round`],
    progressTile(run),
  ];
  show("tiles", tiles.map(([label, value, note]) =>
    html("div", {}, html("span", {}, label), html("b", {}, value), html("small", { title: note }, note))));
}

function showClients(run) {
  const listed = run.clients.slice(0, MOST_CLIENTS);
  if (!listed.length) return show("clients", html("p", { class: "empty" }, "No client has taken part yet."));
  const row = (client) =>
    html("tr", {},
      html("td", { title: client.client_id }, client.client_id),
      html("td", {}, client.round),
      html("td", {}, client.weight?.toFixed(3) ?? "–"),
      html("td", { "data-word": client.standing }, client.standing ?? "–"),
      html("td", {}, [client.status === "accepted" ? null : client.status, client.reason].filter(Boolean).join(": ")));
  const more = run.client_count - listed.length;
  show("clients", html("table", {},
    more ? html("caption", {}, `and ${more} more; "fedserve audit" has them all`) : null,
    html("tr", {}, ["Client", "Round", "Weight", "Standing", "Reason"].map((name) => html("th", {}, name))),
    listed.map(row)));
}

function showNotices(...notices) {
  show("notices", notices.filter(Boolean).map((text) => html("p", {}, text)));
}

async function update() {
  takePass();
  const status = await get("api/status");
  const wanted = new URLSearchParams(location.hash.slice(1)).get("run");
  const run = status.runs.find((each) => each.name === wanted) ?? status.runs[0];
  showHeader(status, run);
  document.querySelector("main").hidden = !run;
  if (!run) return showNotices('The server has no run yet; "fedserve run start FILE" starts one.');
  document.title = `${run.name} · fedserve`;
  const last = run.last_round;
  showNotices(
    run.error,
    run.alert && `Alert in round ${run.alert.round}: ${run.alert.text}`,
    last?.status === "abandoned" && !last.alert && run.state !== "stalled" && `Round ${last.number} was abandoned: ${last.reason}`,
  );
  showTiles(run, status.time);
  showBackdoors(run);
  showClients(run);
  const rounds = await roundsOf(run, status.server).catch(() => history.rounds);
  const picture = JSON.stringify([history.key, rounds.at(-1)?.number, last?.number, document.body.clientWidth]);
  if (picture !== drawn) drawCharts(rounds, run.clients.slice(0, MOST_CLIENTS));
  drawn = picture;
}

// One at a time, or two answers could add the same rounds.
function refresh() {
  updating = updating.then(update).catch((error) => {
    if (error instanceof NotLetIn) {
      document.querySelector("main").hidden = true;
      return showNotices('This page is for operators. Run "fedserve dashboard", and open the link that it prints.');
    }
    showNotices(`The server does not answer (${error.message.trim()}); this is what it last showed.`);
  });
  return updating;
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", refresh);
poll();
