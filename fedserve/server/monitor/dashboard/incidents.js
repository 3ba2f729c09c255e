// Everything that has gone wrong in a run, however long ago, newest first.

import { get } from "./api.js";
import { html, show, table } from "./dom.js";

const MOST_REQUESTS = 20;
const field = document.getElementById("incident-site");
const older = document.getElementById("older");
let run = null, newest = null, search = null;

function draw({ found, before, site }) {
  const rows = found.map(({ round, site: name, what, reason }, at) =>
    [html("button", { "data-round": round, "data-key": `incident ${at}`, "aria-label": `Show round ${round}` }, round), name, what, reason]);
  const none = `None${site ? ` for a site with "${site}" in its name` : ""}${before ? ` since round ${before}` : ""}.`;
  show("incidents", rows.length ? table(["Round", "Site", "What", "Reason"], rows) : html("p", { class: "empty" }, none));
  older.hidden = !before;
}

// The server gives up after a moment, and says where to go on.
async function fetchMore(own) {
  const known = own.found.length;
  older.disabled = true;
  try {
    for (let requests = 0; requests < MOST_REQUESTS && own === search && own.found.length === known; requests++) {
      const page = await get("incidents", { run, site: own.site, ...(own.before && { before: own.before }) });
      Object.assign(own, { found: [...own.found, ...page.incidents], before: page.before });
      if (!own.before || !own.isAsked) break;
    }
    if (own === search) draw(own);
  } catch (error) {
    newest = null;
    show("incidents", html("p", { class: "failure" }, `The incidents could not be read: ${error.message}`));
  }
  older.disabled = false;
}

function begin(site) {
  search = { site, found: [], before: null, isAsked: site !== "" };
  return fetchMore(search);
}

// It keeps up with the run, until the reader searches or pages.
export function showIncidents(current) {
  const number = current.last_round?.number ?? 0;
  if (current.name === run && (number === newest || search.isAsked)) return;
  [run, newest] = [current.name, number];
  return begin(search?.site ?? "");
}

field.form.addEventListener("submit", (event) => (event.preventDefault(), begin(field.value.trim())));
older.addEventListener("click", () => fetchMore(Object.assign(search, { isAsked: true })));
addEventListener("click", (event) => {
  const site = event.target.closest("[data-site]")?.dataset.site;
  if (site == null) return;
  begin((field.value = site));
  field.closest("section").scrollIntoView({ block: "nearest" });
});
