"use strict";
// Building and patching the document, and wording numbers. Text from the server
// enters the page only as text nodes and attribute values, never as markup.

const svgTags = new Set(["svg", "polyline", "polygon"]);

// h makes an element from "tag.class.class". Its props are attributes, but for key, which
// identifies it among its siblings, and act, which is called when it is used.
function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const e = svgTags.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  e.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (name === "key" || name === "act") e[name] = value;
    else if (value !== false && value != null) e.setAttribute(name, value);
  }
  e.append(...children.flat(Infinity).filter(c => c || c === 0));
  return e;
}

// patch makes a node's children like another's. It touches only what differs, and never
// moves what is selected or focused, so that both outlast a refresh.
function patch(node, wanted) {
  const identify = parent => {
    const seen = new Map();
    return [...parent.childNodes].map(n => {
      const kind = n.nodeName + " " + (n.key ?? "");
      seen.set(kind, (seen.get(kind) ?? 0) + 1);
      return [seen.get(kind) + kind, n];
    });
  };
  const old = new Map(identify(node)), next = new Map(identify(wanted));
  for (const [id, n] of old) if (!next.has(id)) n.remove();
  const selection = getSelection();
  const inUse = n => n.contains(document.activeElement) || !selection.isCollapsed && n.contains(selection.anchorNode);
  let place = node.firstChild;
  for (const [id, want] of next) {
    const have = old.get(id) ?? want;
    if (have !== want) update(have, want);
    while (have !== place && have.parentNode === node && inUse(have)) {
      const before = place;
      place = place.nextSibling;
      before.remove(); // it is put back further down
    }
    if (have === place) place = place.nextSibling;
    else node.insertBefore(have, place);
  }
}

function update(have, want) {
  if (have.nodeType === Node.TEXT_NODE) {
    if (have.data !== want.data) have.data = want.data;
    return;
  }
  for (const {name} of [...have.attributes]) {
    if (!want.hasAttribute(name) && name !== "open" && name !== "tabindex") have.removeAttribute(name);
  }
  for (const {name, value} of want.attributes) {
    if (have.getAttribute(name) !== value && name !== "open") have.setAttribute(name, value);
  }
  if (have.nodeName === "INPUT" && have !== document.activeElement) have.value = want.value;
  have.act = want.act;
  patch(have, want);
}

// trail is the element that last had the focus outside the dialog and the toast, and then its ancestors,
// each with its place among its siblings.
let trail = [];
addEventListener("focusin", ({target}) => {
  if (target.closest("dialog, #toast")) return;
  trail = [];
  for (let e = target; e.parentElement; e = e.parentElement) trail.push([e, [...e.parentElement.children].indexOf(e)]);
});

// keepFocus gives the focus of an element that is gone to what has taken its place. That is the next
// row and not its button, so that one more Enter does nothing.
function keepFocus() {
  const kept = trail.findIndex(([e]) => e.isConnected);
  if (kept < 1 || document.activeElement !== document.body) return;
  const [parent] = trail[kept], [, place] = trail[kept - 1];
  const next = parent.children[Math.min(place, parent.children.length - 1)];
  const heir = !next || next.matches("a, button, input") ? parent : next;
  heir.tabIndex = -1;
  heir.focus({preventScroll: true});
}

function fill(selector, ...children) {
  patch(document.querySelector(selector), h("div", ...children));
  keepFocus();
}

// visible spells out the characters that would hide or reorder the text around them.
const visible = text => text.replace(/[^\P{C}\n\t]/gu, c => `\\u{${c.codePointAt(0).toString(16)}}`);
const data = text => h("code", visible(text));
// prose sets what is in backquotes as code.
const prose = text => visible(text).split("`").map((part, i) => i % 2 ? h("code", part) : part);
const sentence = text => prose(text.replace(/^[a-z](?=[a-z]*\b)/, c => c.toUpperCase()).replace(/[^.]$/, "$&."));

const whole = new Intl.NumberFormat("en", {maximumFractionDigits: 0});
const count = n => whole.format(n);
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const rate = n => n > 0 && n < 10 ? n.toFixed(1) : count(n);

function span(s) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => s >= 2 * size) ?? [1, "s"];
  return `${(s / size).toFixed(s / size < 10 ? 1 : 0)} ${unit}`;
}

// clock gives a time in the browser's zone, with its date and that zone, so that it can be copied elsewhere.
const clockFormat = new Intl.DateTimeFormat("en-GB", {
  year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit",
  timeZoneName: "short",
});
const clock = time => clockFormat.format(new Date(time));

// when words a time against now, which is the server's.
function when(time, now) {
  const s = Math.round((new Date(now) - new Date(time)) / 1000), distance = span(Math.abs(s)).replace(".0 ", " ");
  const relative = s < 0 ? `(in ${distance})` : `(${distance} ago)`;
  return h("time", {datetime: time, title: time}, h("span", clock(time)), " ", h("span", relative));
}

// chart draws one figure of points, which are [time, lag, rate], over at least half a minute.
function chart(points, figure, least) {
  const values = points.map(p => p[figure]), top = Math.max(least, ...values);
  const end = points.at(-1)?.[0] ?? 0, seconds = Math.max(end - (points[0]?.[0] ?? 0), 30);
  const x = p => (100 - 100 * (end - p[0]) / seconds).toFixed(1);
  const line = points.map(p => `${x(p)},${(100 - 100 * p[figure] / top).toFixed(1)}`).join(" ");
  const svg = h(figure === 1 ? "svg.lag" : "svg.rate", {viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true"},
    points.length > 0 && [h("polygon", {points: `${x(points[0])},100 ${line} 100,100`}), h("polyline", {points: line})]);
  return {svg, top, seconds};
}

// grid makes a table. A column is [heading, classes, cell], and is left out if it is false.
function grid(rows, key, columns, spec = "table.cards") {
  columns = columns.filter(Boolean);
  return h(spec,
    h("thead", h("tr", columns.map(([heading, classes]) => h("th." + classes, {scope: "col"}, heading)))),
    h("tbody", rows.map(row => h("tr", {key: key(row)}, columns.map(([heading, classes, cell]) => h("td." + classes, {"data-label": heading}, cell(row)))))));
}

const card = (title, tools, ...body) => h("section", {key: title, "aria-label": title}, h("div.row", h("h2", title), tools), body);
const facts = pairs => h("dl", pairs.filter(p => p && p[1]).map(([name, value]) => [h("dt", {key: name}, name), h("dd", {key: name}, value)]));
const empty = (...text) => h("p.body.soft", text);
const pill = (tone, text) => h("span.pill." + tone, text);
const button = (label, act, classes = "") => h("button." + classes, {type: "button", key: label, act}, label);
