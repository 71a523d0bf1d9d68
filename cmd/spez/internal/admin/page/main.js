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
  startOver();
}

async function call(path, query, {timeout = 35000, bearer = token, ...options} = {}) {
  const answer = await fetch(`api/${path}?${href(query).slice(1)}`, {
    ...options, headers: bearer ? {Authorization: "Bearer " + bearer} : {}, signal: AbortSignal.timeout(timeout),
  });
  return answer.json();
}

// reads has the lists that are being read. A read that is no longer here when it ends is out of date.
const reads = new Map();
const forgetReads = () => reads.clear();

// startOver drops the lists, which were of another address or another token.
function startOver() {
  lists = {};
  forgetReads();
  refresh();
}

// readList reads apart from the view, so that a slow list does not look like a dead server.
async function readList(name, query) {
  if (reads.has(name)) return reads.get(name);
  const read = call(name, query).catch(() => lists[name] ?? {error: "No answer."});
  reads.set(name, read);
  const list = await read;
  if (reads.get(name) !== read) return;
  reads.delete(name);
  lists[name] = list;
  render();
}

// readLists reads those that an address shows.
function readLists(place) {
  const signedIn = view.access === "in";
  if (!signedIn) lists = {schedules: lists.schedules, workers: lists.workers};
  const ofQueue = ["schedules", "workers", ...signedIn ? ["tenants", "kinds"] : []];
  return Promise.all([
    signedIn && place.rejects && readList("rejects", {...place, feed: place.rejects}),
    signedIn && place.queue && readList("jobs", place),
    ...(place.queue ? ofQueue : []).map(name => readList(name, {queue: place.queue})),
  ]);
}

// refresh asks for the view, and again every second. It resolves once the view and its lists are drawn.
async function refresh() {
  const turn = ++asked, place = here(), address = location.hash;
  clearTimeout(timer);
  unansweredSince ??= Date.now();
  const answer = await call("view", {...place, feed: place.feed ?? place.rejects}, {timeout: 4000}).catch(() => null);
  if (turn !== asked) return;
  timer = setTimeout(refresh, 1000);
  if (!answer?.verdict) return render();
  [view, viewFor, answeredAt, unansweredSince] = [answer, address, Date.now(), null];
  const reading = readLists(place);
  render();
  await reading;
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
  fill("main", pauses(v), show(v, place, lists));
  fill("footer", [v.version, v.stored && v.access === "none" && "read-only, since adminToken is not set"].filter(Boolean).join(" · "),
    [["status.json", "status.json"], ["metrics", "Metrics"], ["debug/pprof/", "Profiles"]].map(([to, text]) => [" · ", h("a", {href: to}, text)]));
}

function arrive() {
  const {token: given, ...place} = here();
  if (given) {
    history.replaceState(null, "", href(place));
    return setToken(given);
  }
  startOver();
}

addEventListener("click", e => {
  const pressed = e.target.closest("button");
  // By its second click, a double click may be over a dialog's button or the next row's.
  if (pressed && e.detail > 1) e.preventDefault();
  else pressed?.act?.(e);
});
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
