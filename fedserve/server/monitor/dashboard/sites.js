// What each site is doing now, beside its latest round.

import { ago, html, number, show, table } from "./dom.js";

export const MOST_SITES = 60;
const AMISS = ["turned-away", "silent"];

export function outcome(client) {
  return [client.status === "accepted" ? null : client.status, client.reason].filter(Boolean).join(": ");
}

export function showSites(run, now) {
  const clients = new Map(run.clients.map((client) => [client.client_id, client]));
  const sites = new Map(run.sites.map((site) => [site.name, site]));
  const names = [...new Set([
    ...run.clients.filter((client) => client.incidents).map((client) => client.client_id),
    ...run.sites.filter((site) => AMISS.includes(site.state) || !clients.has(site.name)).map((site) => site.name),
    ...clients.keys(),
  ])];
  if (!names.length) return show("clients", html("p", { class: "empty" }, "No site is enrolled or has called yet."));
  const rows = names.slice(0, MOST_SITES).map((name) => {
    const [client, site] = [clients.get(name), sites.get(name)];
    const heard = site?.last_heard ?? client?.last_heard;
    const word = (text) => (text ? html("span", { "data-word": text }, text) : null);
    const incidents = client?.incidents
      ? html("button", { "data-site": name, "data-key": `site ${name}`, "aria-label": `${client.incidents} incidents of ${name}` }, client.incidents)
      : null;
    const reasons = new Set([client && outcome(client), site?.note]);
    return [name, word(site?.state), heard ? ago(heard, now) : "never", client?.round, client?.weight == null ? null : number(client.weight),
      word(client?.standing), ...(run.privacy ? [number(site?.epsilon ?? client?.epsilon)] : []), incidents, [...reasons].filter(Boolean).join("; ")];
  });
  const more = Math.max(run.client_count, names.length) - rows.length;
  show("clients", table(["Site", "Now", "Heard", "Round", "Weight", "Standing", ...(run.privacy ? ["ε"] : []), "Incidents", "Reason"], rows),
    more ? html("p", { class: "note" }, `and ${more} more, which a search under Incidents finds too`) : null);
}
