// The views. Each is a function of v, the server's last answer, and of the place that the address names.

const tones = {
  failing: "bad", stalled: "bad", incomplete: "bad", stopped: "bad", dead: "bad", unreadable: "bad",
  waiting: "warn", behind: "warn", paused: "warn", stopping: "warn", "not started": "warn", blocked: "warn",
  backfilling: "info", starting: "info", due: "info", in_flight: "info", running: "good", active: "good", finished: "good",
};
const statePill = state => pill(tones[state] ?? "soft", state.replace("_", " "));
const href = place => "#" + new URLSearchParams(Object.entries(place).filter(([, value]) => value));
const link = (place, ...text) => h("a", {href: href(place)}, text);
const flagged = (n, text = count(n)) => h(n ? "strong.bad" : "span.soft", text);
const countCap = 1000; // the server's
const depth = (q, n) => q.error ? "–" : count(n) + (q.capped && n >= countCap ? "+" : "");
const tile = (label, value, props) => h(props ? "a.tile" : "div.tile", {key: label, ...props}, h("span.note", label), h("strong", value));
const heading = (...parts) => h("div", {key: "heading"}, h("div.note", link({}, "‹ Overview")), h("div.row", parts));
const counting = () => card("Queues", null, empty("Counting…"));
const missing = what => [heading(h("h1", "Not found")), h("p.soft", `There is no such ${what} here.`)];

function locked(v, what, command) {
  return v.access === "out" ? h("div.body.row", h("span.soft", `Sign in to see ${what}.`), button("Sign in", signIn))
    : empty(prose(`This page shows ${what} only once \`adminToken\` is set. \`${command}\` prints them.`));
}

function attention(v, items, more, named) {
  const subject = it => {
    if (it.queue) return ["Queue ", link({queue: it.queue}, it.queue)];
    const feed = v.feeds?.find(f => f.id === it.feed)?.name;
    if (!it.tables) return `Feed ${feed}`;
    const to = table => it.kind === "rejected rows" ? {rejects: it.feed, table} : {feed: it.feed, table};
    return [it.tables.map((t, i) => [i > 0 && ", ", link(to(t), t)]), it.more > 0 && ` and ${count(it.more)} more`, v.feeds?.length > 1 && h("span.note", ` in ${feed}`)];
  };
  return items?.length > 0 && card("Needs attention", more > 0 && h("span.note", `and ${count(more)} more`), h("ul", items.map(it =>
    h(it.level === "bad" ? "li.item.grave" : "li.item", {key: [it.feed, it.queue, it.kind, it.what].join()},
      h("div.row", pill(it.level, it.kind), named && h("span.subject", {key: "subject"}, subject(it)),
        it.since && h("span.note.end", "since ", when(it.since, v.time), it.replica && `, on ${it.replica}`)),
      h("p.what", sentence(it.what)),
      it.fix && h("p.soft", h("strong", "To do: "), sentence(it.fix))))));
}

function backfill(t) {
  if (!t.backfill_total) return t.backfill_rows > 0 && h("div.note", `${count(t.backfill_rows)} rows so far`);
  const share = Math.min(Math.floor(100 * (t.backfill_rows ?? 0) / t.backfill_total), 99);
  return h("div.note", h("progress", {max: 100, value: share, "aria-label": "Backfill"}),
    `${share}% of about ${count(t.backfill_total)} rows`, t.backfill_seconds_left > 0 && `, ${span(t.backfill_seconds_left)} left`);
}

// paged makes the card of the "tables" or the "queues", of which the server sends a page.
function paged(v, place, name, title, key, columns) {
  const {items, offset, matches} = v[name], hint = "Find by name or state";
  const turn = (label, from) => h("a.button", {key: label, href: href({...place, [name + "_from"]: from})}, label);
  const search = (v.totals[name] > 8 || place[name]) && h("input.end", {
    type: "search", placeholder: hint, "aria-label": hint, value: place[name], act: e => go({...here(), [name]: e.target.value, [name + "_from"]: 0}),
  });
  return card(title, search, items.length === 0 ? empty(place[name] ? "None matches." : "Nothing has come yet.") : grid(items, key, columns),
    matches > items.length && h("div.row", {key: "pages"}, h("span.note", `${count(offset + 1)} to ${count(offset + items.length)} of ${count(matches)}, those in trouble first`),
      h("span.end"), offset > 0 && turn("Previous", offset - 20), offset + items.length < matches && turn("Next", offset + items.length)));
}

function tablesCard(v, place) {
  const trend = (text, t, figure, least) => h("div.trend", h("span", text), chart(t.points ?? [], figure, least).svg);
  return paged(v, place, "tables", "Tables", t => t.feed + " " + t.name, [
    ["Table", "wide", t => [link({feed: t.feed, table: t.name}, t.name), v.feeds?.length > 1 && h("span.note", " in " + v.feeds.find(f => f.id === t.feed).name)]],
    ["State", "state", t => [statePill(t.state), t.waits_for && h("div.note", "for " + t.waits_for.join(", ")), backfill(t)]],
    ["Lag", "number.trended", t => trend(span(t.lag_seconds), t, 1, 5)],
    [v.stored ? "Rows/s" : "Events/s", "number.trended", t => trend(rate(t.rate), t, 2, 1)],
    v.stored ? ["Rejected", "number", t => t.rejected ? link({rejects: t.feed, table: t.name}, flagged(t.rejected)) : flagged(0)] : ["Events", "number", t => count(t.rows ?? 0)],
    v.stored && ["Owners", "wide.full.soft", t => t.owners?.join(", ") || "–"],
  ]);
}

const queuesCard = (v, place) => paged(v, place, "queues", "Queues", q => q.name, [
  ["Queue", "wide", q => link({queue: q.name}, q.name)],
  ["State", "state", q => statePill(q.state)],
  ["Due", "number", q => depth(q, q.due)],
  ["Oldest", "number", q => q.due ? span(q.oldest_due_seconds) : "–"],
  ...[["In flight", "in_flight"], ["Delayed", "delayed"], ["Blocked", "blocked"]].map(([label, name]) => [label, "number", q => depth(q, q[name])]),
  ["Dead", "number", q => q.dead ? link({queue: q.name, state: "dead"}, flagged(q.dead, depth(q, q.dead))) : flagged(0, depth(q, 0))],
]);

function feedCard(v, f) {
  const toggle = f.paused_since ? button("Resume feed", () => act({verb: "resume", feed: f.id}, "Resumed"))
    : button("Pause feed", () => act({verb: "pause", feed: f.id}, "Paused", `Pause feed ${f.name}?`, "Nothing is sent until it is resumed. " +
      (f.source === "scan" ? "It then goes on from where it stopped." : "Changes are lost if the pause outlasts the change stream's retention.")));
  return h("section", {key: f.id, "aria-label": "Feed " + f.name},
    h("div.row", h("h2", "Feed " + f.name), h("span.note", f.source, f.id !== f.name && ` of ${f.id.split("/").at(-1)}`), f.paused_since && statePill("paused"),
      h("span.end"), f.rejected > 0 && link({rejects: f.id}, plural(f.rejected, "rejected row")), v.access === "in" && !f.error && toggle),
    !f.replicas?.length ? empty(f.error ?? "No replica runs.") : grid(f.replicas, r => r.name, [
      ["Replica", "", r => [r.name, r.release && h("span.note", ` ${r.release} release`)]],
      ["State", "", r => statePill(r.state)],
      ["Units", "number", r => count(r.units)],
      ["Last heard", "number.soft", r => span(Math.max(new Date(v.time) - new Date(r.renewed), 0) / 1000) + " ago"],
    ]));
}

function overview(v, place) {
  const t = v.totals, m = t.messages;
  const hasTables = t.tables > 0 || !v.stored;
  return [
    attention(v, v.attention, v.more_attention, true),
    h("div.tiles", {key: "tiles"},
      hasTables && [tile("Tables", count(t.tables)), tile(v.stored ? "Rows a second" : "Events a second", rate(t.rate)), tile("Greatest lag", span(t.lag_seconds)),
        v.stored ? tile("Rejected rows", flagged(t.rejected)) : tile("Events stored", count(t.rows))],
      t.queues > 0 && !v.counting && [tile("Messages due", depth(m, m.due)), tile("Dead letters", flagged(m.dead, depth(m, m.dead)))]),
    hasTables && tablesCard(v, place),
    v.counting ? counting() : t.queues > 0 && queuesCard(v, place),
    h("div.pair", {key: "feeds"}, v.feeds?.map(f => feedCard(v, f))),
    v.stored && !v.stale && !v.counting && !v.feeds && t.queues === 0 && h("p.soft", prose("This database has no feed and no queue yet. `spez setup` and `spez run` begin one.")),
  ];
}

function tableView(v) {
  const t = v.table;
  if (!t) return missing("table");
  const big = (title, figure, least, words, now) => {
    const {svg, top, seconds} = chart(t.points ?? [], figure, least);
    return card(title, h("strong.end", words(now)), h("div.body.chart", h("div.note", words(top)), svg, h("div.row.note", span(seconds) + " ago", h("span.end", "now"))));
  };
  const d = t.detail, past = t.last_problem;
  return [
    heading(h("h1", t.name), statePill(t.state)),
    attention(v, t.attention),
    h("div.pair", {key: "charts"}, big("Lag", 1, 5, span, t.lag_seconds), big(v.stored ? "Rows a second" : "Events a second", 2, 1, rate, t.rate)),
    card("Details", null, h("div.body", facts([
      ["Feed", v.feeds?.filter(f => f.id === t.feed).map(f => `${f.name}, ${f.source}`)[0]],
      ["Destination", t.destination && data(t.destination)],
      ["Sent up to", t.position && when(t.position, v.time)],
      ["Backfill", backfill(t)],
      ["Rejected", t.rejected > 0 && link({rejects: t.feed, table: t.name}, plural(t.rejected, "row"))],
      ["Events stored", !v.stored && count(t.rows ?? 0)],
      ["Last failure", past && !t.problem && h("p", sentence(past.what), " ", h("span.note", when(past.since, v.time)))],
      ["Whole error", t.problem?.replica && !t.problem.stalled && !t.error && `in the log of ${t.problem.replica}`],
      ["Last error here", t.error && h("pre", visible(t.error))],
    ]))),
    d.gaps && card("Gaps", null, grid(d.gaps, g => g.from + g.reason, [
      ["Reason", "wide", g => g.reason], ["From", "full", g => when(g.from, v.time)], ["To", "full", g => g.to ? when(g.to, v.time) : "now"],
    ])),
    h("div.pair", {key: "parts"},
      d.units && card("Units", h("span.note", t.more_units ? `the slowest, and ${count(t.more_units)} more` : "the pieces of work that replicas share"),
        grid(d.units, u => u.kind + u.name, [
          ["Unit", "", u => [u.kind, u.name && h("span.note", {title: u.name}, " " + u.name.slice(-12))]],
          ["Lag", "number", u => span(u.lag_seconds)],
          ["Owner", "", u => u.owner || h("span.soft", u.waiting ? "waits for others" : "none")],
        ], "table")),
      d.columns && card("Schema", h("span.note", data(d.schema)), grid(d.columns, c => c.name, [
        ["Column", "", c => [c.name, " ", c.key && pill("info", "key")]], ["Type", "", c => [data(c.type), !c.nullable && h("span.note", " not null")]],
      ], "table"))),
  ];
}

// listed shows a page of a list that is read apart from the view.
function listed(list, place, nothing, show) {
  if (!list) return empty("Reading…");
  if (list.error) return h("p.body.bad", prose(list.error));
  return [list.items ? show(list.items) : empty(nothing), (list.next || place.after) && h("div.row", {key: "pages"}, h("span.end"),
    place.after && h("a.button", {key: "first", href: href({...place, after: ""})}, "First page"),
    list.next && h("a.button", {key: "next", href: href({...place, after: list.next})}, "Next"))];
}

function rejectsView(v, place, {rejects}) {
  const f = v.feeds?.find(f => f.id === place.rejects);
  if (!f) return missing("feed");
  const n = place.table ? v.table?.rejected ?? 0 : f.rejected, title = plural(n, "rejected row");
  const actions = (which, suffix, what) => [
    f.resends && button("Resend" + suffix, () => act({verb: "resend", feed: f.id, ...which}, "Cleared", suffix && `Resend ${what}?`, "Each is read anew, and sent as it is now.")),
    button("Dismiss" + suffix, () => act({verb: "dismiss", feed: f.id, ...which}, "Dismissed", `Dismiss ${what}?`, "Consumers will never get this change, and no record of it is kept.", true), "danger"),
  ];
  return [
    heading(h("h1", "Rejected rows"), h("span.soft", "of ", place.table && [link({feed: f.id, table: place.table}, place.table), " in "], "feed " + f.name)),
    h("p.soft", prose("These rows could not be sent, and consumers lack them. The rows behind them flow." +
      (f.resends || v.access !== "in" ? "" : " To resend them, use a replica's page or `spez rejects resend`."))),
    h("section", {key: "rejects"}, h("div.row", h("h2", title), h("span.end"), v.access === "in" && n > 0 && actions({table: place.table, all: true}, " all", title)),
      v.access !== "in" ? locked(v, "keys and reasons", "spez rejects list") : listed(rejects, place, "There are none.", items => grid(items, r => r.table + r.id, [
        ["Key", "wide", r => data(r.key)],
        ["Table", "wide.full", r => r.table],
        ["Reason", "full", r => data(r.reason)],
        ["Committed", "full.soft", r => when(r.commit_ts, v.time)],
        ["Actions", "bare.full.number", r => actions({table: r.table, keys: [r.id]}, "", `the row ${r.key}`).map(b => [b, " "])],
      ]))),
  ];
}

function job(v, q, j) {
  const one = (verb, done, warning) => button(verb, () => act({verb: verb.toLowerCase(), queue: q.name, keys: [j.key]}, done, warning && `${verb} ${j.key}?`, warning, true), warning && "danger");
  const cancel = one("Cancel", "Cancelled", "The message is deleted for good." + (j.state === "in_flight" ? " Its handler is told to stop, and may already have done its work." : ""));
  const actions = {dead: [one("Redrive", "Redriven"), one("Purge", "Purged", "The message is deleted for good.")], delayed: [one("Retry", "Made due"), cancel], finished: []}[j.state] ?? [cancel];
  return h("li", {key: j.key}, h("details",
    h("summary.row", h("strong", data(j.key)), statePill(j.state), h("span.excerpt.soft", visible(j.errors?.at(-1).error ?? j.kind ?? "")),
      h("span.note", j.attempts > 0 && plural(j.attempts, "attempt") + ", ", when(j.state === "delayed" ? j.until : j.since, v.time))),
    h("div.body", facts([
      ["Sent", j.sent_at && when(j.sent_at, v.time)], [j.state === "in_flight" ? "Lease ends" : "Due", j.until && when(j.until, v.time)],
      ["Kind", j.kind && data(j.kind)], ["Group", j.group && data(j.group)], ["Worker", j.worker && data(j.worker)],
      ["Attributes", j.attributes && h("pre", visible(Object.entries(j.attributes).map(a => a.join(" = ")).join("\n")))],
      ["Payload", [j.size > 0 && h("pre", visible(j.payload)), h("span.note", plural(j.size, "byte"), j.binary && ", in hex", j.cut && ", of which this is the beginning")]],
      ["Errors", j.errors?.toReversed().map(e => h("div", {key: e.attempt + e.time}, h("span.note", e.attempt > 0 && `Attempt ${e.attempt}, `, e.time && when(e.time, v.time)), h("pre", visible(e.error))))],
    ]), h("div.row", actions))));
}

function queueView(v, place, {jobs, schedules}) {
  const q = v.queue;
  if (v.counting) return counting();
  if (!q) return missing("queue");
  const queue = q.name, states = [["Due", "due"], ["In flight", "in_flight"], ["Delayed", "delayed"], ["Blocked", "blocked"], ["Dead", "dead"]];
  const tab = (label, state, value) => tile(label, value, {href: href({queue, state}), "aria-current": (place.state ?? "") === state && !place.key && "true"});
  const dead = depth(q, q.dead) + (q.dead === 1 ? " dead letter" : " dead letters");
  return [
    heading(h("h1", queue), statePill(q.state), h("span.end"), v.access === "in" && !q.error && (q.paused ? button("Resume queue", () => act({verb: "resume", queue}, "Resumed"))
      : button("Pause queue", () => act({verb: "pause", queue}, "Paused", `Pause queue ${queue}?`, "Receivers take no more messages until it is resumed. Sends go on.")))),
    attention(v, q.attention),
    !q.error && [
      h("nav.tiles", {"aria-label": "Messages by state"},
        tab("All", "", count(states.reduce((n, [, s]) => n + q[s], 0)) + (q.capped ? "+" : "")),
        states.map(([label, s]) => tab(label, s, s === "dead" ? flagged(q.dead, depth(q, q.dead)) : depth(q, q[s]))),
        q.keep_seconds && tab("Finished", "finished", "kept")),
      card("Messages", v.access === "in" && [h("span.end"), place.state === "dead" && q.dead > 0 && [
        button("Redrive all", () => act({verb: "redrive", queue, all: true}, "Redriven", `Redrive ${dead}?`, "They become due again, with all their attempts.")),
        button("Purge all", () => act({verb: "purge", queue, all: true}, "Purged", `Purge ${dead}?`, "They are deleted for good.", true), "danger"),
      ], h("input", {type: "search", placeholder: "Find by whole key", "aria-label": "Find by whole key", value: place.key, act: e => go({queue, key: e.target.value})})],
      v.access !== "in" ? locked(v, "messages", "spez queue list " + queue)
        : listed(jobs, place, place.key ? "No message has this key." : "There are none.", items => h("ul", items.map(j => job(v, q, j))))),
      h("div.pair", {key: "controls"},
        card("Schedules", schedules?.next && h("span.note", `and ${schedules.next} that tick later`),
          listed(schedules && {...schedules, next: ""}, {}, "There are none.", items => grid(items, s => s.key, [
            v.access === "in" && ["Key", "", s => data(s.key ?? "")],
            ["When", "full", s => [data(s.cron), h("span.note", " " + (s.time_zone ?? "UTC"))]], ["Next", "full.soft", s => when(s.next, v.time)],
          ]))),
        card("Limits", null, h("div.body", facts([
          ["Rate", !q.rate_limit ? "no limit" : q.rate_limit < 1 ? `one in ${span(1 / q.rate_limit)}` : `${rate(q.rate_limit)} a second`],
          ["In flight", q.in_flight_limit ? `at most ${count(q.in_flight_limit)}` : "no limit"],
          ["Finished jobs", q.keep_seconds ? `kept for ${span(q.keep_seconds)}` : "not kept"],
        ])))),
    ],
  ];
}
