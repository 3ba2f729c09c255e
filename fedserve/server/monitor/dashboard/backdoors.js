// A card for each backdoor that the rule has found.

import { html, show } from "./dom.js";

function picture(backdoor) {
  if (!backdoor.picture) return null;
  return html("figure", {},
    html("img", { src: `data:image/png;base64,${backdoor.picture}`, alt: `The trigger: ${backdoor.trigger}` }),
    html("figcaption", {}, "lighter: input raised"));
}

function card(backdoor) {
  const more = backdoor.blamed_count - backdoor.blamed.length;
  const facts = [
    ["Found in", `round ${backdoor.found_in}`],
    ["Last round with no sign of it", backdoor.last_clean_round ? `round ${backdoor.last_clean_round}` : "the initial model"],
    ["Trigger", backdoor.trigger ?? "see the record of that round"],
    ["Last repaired in", backdoor.repaired_in == null ? "not repaired" : `round ${backdoor.repaired_in}`],
    ["Taught by", backdoor.blamed.length ? backdoor.blamed.join(", ") + (more ? ` and ${more} more` : "") : "no site is known yet"],
  ];
  return html("section", {},
    picture(backdoor),
    html("div", {},
      html("h2", {}, `Backdoor to class ${backdoor.target}`),
      html("dl", {}, facts.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]))));
}

export function showBackdoors(run) {
  show("backdoors", run.backdoors.map(card));
}
