// The view of a queue.

const jobStates = [
  ["Due", "due"], ["In flight", "in_flight"], ["Delayed", "delayed"], ["Blocked", "blocked"], ["Dead", "dead"],
];

// deadActions makes the buttons for the dead letters that the page has counted. Later ones are left alone.
function deadActions(q) {
  const on = verb => ({verb, queue: q.name, all: true, as_of: q.counted_at});
  const what = depth(q, q.dead) + (q.dead === 1 ? " dead letter" : " dead letters");
  const which = `Those that had died by ${clock(q.counted_at)}`;
  return [
    button("Redrive all", () => act(on("redrive"), {
      question: `Redrive ${what}?`, warning: `${which} become due again, with all their attempts.`,
    })),
    button("Purge all", () => act(on("purge"), {
      question: `Purge ${what}?`, warning: `${which} are deleted for good.`, danger: true,
    }), "danger"),
  ];
}

function stateTabs(q, place) {
  const tab = (label, state, value) => tile(label, value, {
    href: href({...place, state, after: ""}), "aria-current": (place.state ?? "") === state && "true",
  });
  return h("nav.tiles", {"aria-label": "Messages by state"},
    tab("All", "", count(jobStates.reduce((n, [, s]) => n + q[s], 0)) + (q.capped ? "+" : "")),
    jobStates.map(([label, s]) => tab(label, s, s === "dead" ? flagged(q.dead, depth(q, q.dead)) : depth(q, q[s]))),
    tab("Ended", "finished", "kept"));
}

const filters = ["kind", "tenant", "group"];

async function countMessages(place) {
  toast([h("p", "Counting…")], {stays: true});
  const {total, error} = await call("jobs", {...place, after: "", count: 1}).catch(() => ({error: "No answer."}));
  if (error) toast([h("p.bad", prose(error))], {failed: true});
  else toast([h("p", `This list has ${plural(total, "message")}.`)]);
}

function messagesCard(v, q, place, jobs) {
  if (v.access !== "in") return card("Messages", null, locked(v, "messages", "spez queue list " + q.name));
  const set = filters.filter(name => place[name]), narrowed = Boolean(place.key) || set.length > 0;
  const without = name => h("a.button", {key: name, href: href({...place, [name]: "", after: ""}), title: "Remove"},
    name + " ", data(place[name]), " ×");
  const tools = [
    set.map(without), h("span.end"),
    place.state === "dead" && q.dead > 0 && !narrowed && deadActions(q), // they are for all, and not for what is listed
    jobs?.next && button("Count exactly", () => countMessages(place)),
    searchField("Key, or its beginning", place.key, key => go({...here(), key, after: ""})),
  ];
  const rows = items => h("ul", items.map(j => job(v, q, j, j.key === jobs.key)));
  return card("Messages", tools, listed(jobs, place, narrowed ? "No message matches." : "There are none.", rows));
}

// firstOf makes the card of a list of which the server sends only the first items.
function firstOf(title, list, nothing, key, columns) {
  const more = list?.total - list?.items?.length;
  return card(title, more > 0 && h("span.note", `and ${count(more)} more`),
    listed(list, {}, nothing, items => grid(items, key, columns)));
}

function schedulesCard(v, q, schedules) {
  const fire = s => act({verb: "fire", queue: q.name, key: s.key}, {
    question: `Fire ${s.key} now?`, warning: "It sends its message once, beside its ticks.",
  });
  return firstOf("Schedules", schedules, "There are none.", s => s.key, [
    v.access === "in" && ["Key", "", s => data(s.key ?? "")],
    ["When", "full", s => [data(s.cron), h("span.note", " " + (s.time_zone ?? "UTC"))]],
    ["Last fired", "full.soft", s => s.last_fired ? when(s.last_fired, v.time) : "never"],
    ["Next", "full.soft", s => [when(s.next, v.time), " ", s.overdue && pill("warn", "overdue")]],
    v.access === "in" && ["Actions", "bare.full.number", s => button("Fire now", () => fire(s))],
  ]);
}

const workersCard = (v, workers) => firstOf("Workers", workers, "None runs.", w => w.name + w.started_at, [
  ["Worker", "", w => data(w.name)],
  ["State", "", w => w.idle ? pill("good", "has room") : pill("info", "busy")],
  ["Kinds", "full", w => w.kinds ? data(w.kinds.join(", ")) : h("span.soft", "any")],
  ["Up for", "number.soft", w => span(Math.max(new Date(v.time) - new Date(w.started_at), 0) / 1000)],
]);

function limit(perSecond, inFlight) {
  const paced = perSecond < 1 ? `one in ${span(1 / perSecond)}` : `${rate(perSecond)} a second`;
  const held = `at most ${count(inFlight)} in flight`;
  return [perSecond && paced, inFlight && held].filter(Boolean).join(", ") || "no limit";
}

// backlogCard lists the tenants or the unknown kinds, if there are any. A name leads to its jobs.
function backlogCard(title, q, list, filter) {
  const own = b => b.limited ? limit(b.rate_limit, b.in_flight_limit) : "–";
  return (list?.items || list?.error) && firstOf(title, list, "", b => b.name, [
    ["Name", "", b => link({queue: q.name, [filter]: b.name}, data(b.name || "(none)"))],
    ["Longest wait", "number", b => b.oldest_due_seconds ? span(b.oldest_due_seconds) : "–"],
    filter === "tenant" && ["Own limit", "full.soft", own],
  ]);
}

const limitsCard = q => card("Limits", null, h("div.body", facts([
  ["The queue", limit(q.rate_limit, q.in_flight_limit)],
  ["Each tenant", limit(q.tenant_rate_limit, q.tenant_in_flight_limit)],
  ["Ended jobs", q.keep_seconds ? `kept for ${span(q.keep_seconds)}` : "kept for a day if they have a result"],
])));

function queueView(v, place, {jobs, schedules, workers, tenants, kinds}) {
  const q = v.queue;
  if (v.counting) return counting();
  if (!q) return missing("queue");
  const pause = () => act({verb: "pause", queue: q.name}, {
    question: `Pause queue ${q.name}?`, warning: "Receivers take no more messages until it is resumed. Sends go on.",
  });
  return [
    heading(h("h1", q.name), statePill(q.state), h("span.end"),
      v.access === "in" && !q.error && !q.paused && button("Pause queue", pause)),
    attention(v, q.attention),
    !q.error && [
      backlogCard("Kinds that no worker knows", q, kinds, "kind"),
      stateTabs(q, place),
      messagesCard(v, q, place, jobs),
      h("div.pair", {key: "controls"}, workersCard(v, workers), limitsCard(q)),
      backlogCard("Tenants", q, tenants, "tenant"),
      schedulesCard(v, q, schedules),
    ],
  ];
}
