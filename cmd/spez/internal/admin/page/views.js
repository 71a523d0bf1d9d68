// The views. Each is a function of v, the server's last answer, and of the place that the address names.

const tones = {
  failing: "bad", stalled: "bad", incomplete: "bad", stopped: "bad", dead: "bad", unreadable: "bad",
  waiting: "warn", behind: "warn", pausing: "warn", paused: "warn", stopping: "warn",
  "not started": "warn", blocked: "warn",
  backfilling: "info", starting: "info", due: "info", in_flight: "info", running: "good", active: "good", finished: "good",
  done: "good", failed: "bad", "timed out": "warn",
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

const searchField = (hint, value, search) => h("input", {
  type: "search", placeholder: hint, "aria-label": hint, value, act: e => search(e.target.value),
});

// pauses goes above every view, since a pause explains whatever stands still.
function pauses(v) {
  const line = it => {
    const kind = it.queue ? "queue" : "feed";
    const name = it.queue ? link({queue: it.queue}, it.queue) : v.feeds.find(f => f.id === it.feed).name;
    const resume = () => act({verb: "resume", feed: it.feed, queue: it.queue});
    return h("li.item", {key: [it.feed, it.queue].join()},
      h("div.row", pill("warn", it.kind), h("span.subject", it.queue ? "Queue " : "Feed ", name),
        h("span", sentence(it.what)), h("span.note.end", it.since && ["since ", when(it.since, v.time)]),
        v.access === "in" && button("Resume " + kind, resume)),
      h("p.soft", h("strong", "To do: "), sentence(it.fix)));
  };
  const more = v.more_pauses > 0 && h("li.item.note", `and ${plural(v.more_pauses, "more pause")}`);
  return v.pauses && h("section.pauses", {key: "pauses", "aria-label": "Pauses"}, h("ul", v.pauses.map(line), more));
}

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
  const find = text => go({...here(), [name]: text, [name + "_from"]: 0});
  const search = (v.totals[name] > 8 || place[name]) && [h("span.end"), searchField(hint, place[name], find)];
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
  ["Workers", "number", q => q.error ? "–" : count(q.workers ?? 0)],
  ["Due", "number", q => depth(q, q.due)],
  ["Oldest", "number", q => q.due ? span(q.oldest_due_seconds) : "–"],
  ...[["In flight", "in_flight"], ["Delayed", "delayed"], ["Blocked", "blocked"]].map(([label, name]) => [label, "number", q => depth(q, q[name])]),
  ["Dead", "number", q => q.dead ? link({queue: q.name, state: "dead"}, flagged(q.dead, depth(q, q.dead))) : flagged(0, depth(q, 0))],
]);

function feedCard(v, f) {
  const risk = f.source === "scan" ? "It then goes on from where it stopped."
    : "Changes are lost if the pause outlasts the change stream's retention.";
  const pause = () => act({verb: "pause", feed: f.id}, {
    question: `Pause feed ${f.name}?`,
    warning: "Replicas finish what they have read. Nothing more is sent until it is resumed. " + risk,
  });
  return h("section", {key: f.id, "aria-label": "Feed " + f.name},
    h("div.row", h("h2", "Feed " + f.name),
      h("span.note", f.source, f.id !== f.name && ` of ${f.id.split("/").at(-1)}`),
      h("span.end"), f.rejected > 0 && link({rejects: f.id}, plural(f.rejected, "rejected row")),
      v.access === "in" && !f.error && !f.paused_since && button("Pause feed", pause)),
    !f.replicas?.length ? empty(f.error ?? "No replica holds a lease.") : grid(f.replicas, r => r.name, [
      ["Replica", "", r => r.name],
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
  const resync = () => act({verb: "resync", feed: t.feed, table: t.name}, {
    question: `Resync ${t.name}?`,
    warning: "All its present rows are sent again. A copy then drops the rows that are gone.",
  });
  const mayResync = v.access === "in" && v.feeds?.find(f => f.id === t.feed)?.resends;
  return [
    heading(h("h1", t.name), statePill(t.state), h("span.end"), mayResync && button("Resync", resync)),
    attention(v, t.attention),
    h("div.pair", {key: "charts"}, big("Lag", 1, 5, span, t.lag_seconds), big(v.stored ? "Rows a second" : "Events a second", 2, 1, rate, t.rate)),
    card("Details", null, h("div.body", facts([
      ["Feed", v.feeds?.filter(f => f.id === t.feed).map(f => `${f.name}, ${f.source}`)[0]],
      ["Destination", t.destination && data(t.destination)],
      ["Sent up to", t.position && when(t.position, v.time)],
      ["Backfill", backfill(t)],
      ["Last resync", d.resync_began && h("p", when(d.resync_began, v.time), ", because ", prose(d.resync_reason))],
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
