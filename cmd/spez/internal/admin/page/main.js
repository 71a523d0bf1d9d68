// Asking the server, and acting on it.

let view = null; // the server's last answer
let viewFor = null; // the address that it was for
let answeredAt = Date.now();
let unansweredSince = null;
let lists = {};
let asked = 0, timer;
let token = sessionStorage.getItem("token");

const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
// A hidden tab asks seldom, so a server is silent only from the first request that it leaves unanswered.
const silent = () => unansweredSince !== null && Date.now() - unansweredSince > 3000;

// go changes the address as a search is typed, with no entry in the history for each letter.
function go(place) {
  history.replaceState(null, "", href(place));
  lists = {};
  refresh();
}

async function call(path, query, {timeout = 35000, bearer = token, ...options} = {}) {
  const answer = await fetch(`api/${path}?${href(query).slice(1)}`, {
    ...options, headers: bearer ? {Authorization: "Bearer " + bearer} : {}, signal: AbortSignal.timeout(timeout),
  });
  return answer.json();
}

const reading = new Set();

// readList reads apart from the view, so that a slow list does not look like a dead server.
async function readList(name, query) {
  const address = location.hash, id = name + address;
  if (reading.has(id)) return;
  reading.add(id);
  const list = await call(name, query).catch(() => lists[name] ?? {error: "No answer."});
  reading.delete(id);
  if (address === location.hash) {
    lists[name] = list;
    render();
  }
}

async function refresh() {
  const turn = ++asked, place = here(), address = location.hash;
  clearTimeout(timer);
  unansweredSince ??= Date.now();
  const answer = await call("view", {...place, feed: place.feed ?? place.rejects}, {timeout: 4000}).catch(() => null);
  if (turn !== asked) return;
  timer = setTimeout(refresh, 1000);
  if (answer?.verdict) {
    [view, viewFor, answeredAt, unansweredSince] = [answer, address, Date.now(), null];
    if (view.access !== "in") delete lists.jobs, delete lists.rejects;
    else if (place.rejects) readList("rejects", {feed: place.rejects, table: place.table, after: place.after});
    else if (place.queue) readList("jobs", place);
    if (place.queue) readList("schedules", {queue: place.queue});
  }
  render();
}

function render() {
  const v = view, dead = silent(), verdict = dead ? {level: "bad", text: "No answer"} : v?.verdict;
  const age = time => `What you see is from ${clock(time)}, ${span((Date.now() - answeredAt + (new Date(v.time) - new Date(time))) / 1000)} ago.`;
  document.title = [verdict?.text, v?.title, "Spez"].filter(Boolean).join(" · ");
  document.body.classList.toggle("stale", dead || Boolean(v?.stale && v.shared_time));
  fill("header", h("div.row", h("a.name", {href: "#"}, "Spez"), h("span.soft", v?.title), h("span.end"),
    h("span", {id: "verdict", role: "status"}, verdict && pill(verdict.level, verdict.text)),
    v?.stored && {in: button("Sign out", () => setToken(null)), out: button("Sign in", signIn)}[v.access]));
  // The age changes every second, so it is kept from those who listen to the alert.
  const note = time => time && h("span", {"aria-hidden": "true"}, age(time));
  fill("#banner", dead ? [h("strong", "No answer from this process. "), v && note(v.shared_time ?? v.time)]
    : v?.stale && [h("strong", v.shared_error ? "The stored state cannot be read. " : "Spanner does not answer. "), note(v.shared_time), v.shared_error && data(v.shared_error)]);
  if (!v || viewFor !== location.hash) return;
  const place = here(), show = place.queue ? queueView : place.rejects ? rejectsView : place.table ? tableView : overview;
  fill("main", show(v, place, lists));
  fill("footer", [v.version, v.stored && v.access === "none" && "read-only, since adminToken is not set"].filter(Boolean).join(" · "),
    [["status.json", "status.json"], ["metrics", "Metrics"], ["debug/pprof/", "Profiles"]].map(([to, text]) => [" · ", h("a", {href: to}, text)]));
}

// ask opens the dialog, and resolves to whether it was confirmed. The safe choice has the focus.
function ask(title, body, label, {danger, check} = {}) {
  const dialog = document.querySelector("dialog");
  const submit = async e => {
    e.preventDefault();
    if (!check || await check()) dialog.close("yes");
  };
  const form = h("form", h("h2", {id: "dialog-title"}, visible(title)), body,
    h("div.row", h("span.end"), button("Go back", () => dialog.close()), h(danger ? "button.primary.danger" : "button.primary", label)));
  form.addEventListener("submit", submit);
  dialog.replaceChildren(form);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise(resolve => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), {once: true}));
}

let toastTimer;

function toast(text, {failed, stays = failed} = {}) {
  clearTimeout(toastTimer);
  fill("#toast", text && h("div.row", h(failed ? "p.bad" : "p", prose(text)), failed && button("Close", () => toast(""))));
  if (text && !stays) toastTimer = setTimeout(() => toast(""), 5000);
}

// act asks first, if there is a question.
async function act(action, done, question, warning, danger) {
  const label = action.verb[0].toUpperCase() + action.verb.slice(1);
  if (question && !await ask(question, h("p", warning), action.verb === "cancel" ? "Cancel the message" : label, {danger})) return;
  toast("Working…", {stays: true});
  const result = await call("actions", {}, {method: "POST", body: JSON.stringify(action), timeout: 310000})
    .catch(() => ({error: "No answer. It may have been done all the same."}));
  if (result.error) toast((result.changed ? `${done}: ${count(result.changed)}. ` : "") + result.error, {failed: true});
  else if (result.changed === 0) toast("Nothing was changed: it had already moved on.");
  else toast(action.keys || action.all ? `${done}: ${count(result.changed)}.` : done + ".");
  refresh();
}

// The token is kept for this tab alone, and sent in a header, so no other site's request carries it.
function setToken(value) {
  token = value;
  if (value) sessionStorage.setItem("token", value);
  else sessionStorage.removeItem("token");
  lists = {};
  refresh();
}

async function signIn() {
  const input = h("input", {type: "password", "aria-label": "Admin token", autocomplete: "current-password", required: ""}), wrong = h("p.bad", {role: "alert"});
  const check = async () => {
    const answer = await call("view", {}, {bearer: input.value.trim(), timeout: 5000}).catch(() => null);
    wrong.textContent = answer?.access === "in" ? "" : "That token was not accepted.";
    return answer?.access === "in";
  };
  if (await ask("Sign in", [h("p.soft", prose("Enter this process's `adminToken`.")), input, wrong], "Sign in", {check})) setToken(input.value.trim());
}

function arrive() {
  const {token: given, ...place} = here();
  if (given) {
    history.replaceState(null, "", href(place));
    return setToken(given);
  }
  lists = {};
  refresh();
}

addEventListener("click", e => e.target.closest("button")?.act?.(e));
addEventListener("input", e => e.target.act?.(e));
addEventListener("keydown", e => {
  const search = document.querySelector("main input");
  if (e.key === "/" && search && !e.target.closest("input, dialog")) {
    e.preventDefault();
    search.focus();
  }
});
addEventListener("hashchange", e => {
  const subject = url => ["feed", "table", "rejects", "queue"].map(name => new URLSearchParams(new URL(url).hash.slice(1)).get(name)).join();
  if (subject(e.oldURL) !== subject(e.newURL)) {
    document.querySelector("main").focus({preventScroll: true});
    scrollTo(0, 0);
  }
  arrive();
});
document.addEventListener("visibilitychange", refresh);
setInterval(() => silent() && render(), 1000);
arrive();
