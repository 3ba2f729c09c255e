// Builds elements. Text only ever becomes text nodes, so a client's words cannot become markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(3)) {
    if (child != null) element.append(child);
  }
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Leaves an unchanged part alone, so that a selection or a tooltip in it survives. So does the focus.
export function show(id, ...children) {
  const target = document.getElementById(id);
  const fresh = html("div", {}, ...children);
  if (fresh.innerHTML === target.innerHTML) return;
  const focused = target.contains(document.activeElement) && document.activeElement.dataset.key;
  target.replaceChildren(...fresh.childNodes);
  if (focused) target.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

// Without its empty columns. On a phone each row wraps, with its cells labelled; the roles keep it a table.
export function table(header, rows) {
  const isEmpty = (value) => value == null || value === "";
  const kept = (cells) => cells.filter((_, at) => rows.some((row) => !isEmpty(row[at])));
  const names = kept(header);
  const cell = (value, at) => html("td", { role: "cell", "data-label": names[at] }, isEmpty(value) ? null : value);
  return html("table", { role: "table" },
    html("tr", { role: "row" }, names.map((name) => html("th", { role: "columnheader" }, name))),
    rows.map((row) => html("tr", { role: "row" }, kept(row).map(cell))));
}

export function ago(then, now) {
  return `${duration(now - then)} ago`;
}

export function number(value) {
  if (value == null) return "–";
  return Math.abs(value) >= 1e6 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

export function duration(seconds) {
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * length) return `${Math.round(seconds / length)} ${unit}`;
  }
  return `${Math.max(0, Math.round(seconds))} s`;
}
