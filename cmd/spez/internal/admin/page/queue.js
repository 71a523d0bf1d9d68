// The view of a queue.

const jobStates = [
  ["Due", "due"], ["In flight", "in_flight"], ["Delayed", "delayed"], ["Blocked", "blocked"], ["Dead", "dead"],
];

function jobActions(q, j) {
  const on = verb => ({verb, queue: q.name, key: j.key, sent_at: j.sent_at});
  const cancel = button("Cancel", () => act(on("cancel"), {
    question: `Cancel ${j.key}?`, label: "Cancel the message", danger: true,
    warning: "It is not run again. A handler that has it is told to stop, and may already have done its work.",
  }), "danger");
  const purge = button("Purge", () => act(on("purge"), {
    question: `Purge ${j.key}?`, warning: "The message is deleted for good.", danger: true,
  }), "danger");
  return {
    dead: [button("Redrive", () => act(on("redrive"))), purge],
    delayed: [button("Retry", () => act(on("retry"))), cancel],
    finished: [],
  }[j.state] ?? [cancel];
}

function job(v, q, j) {
  const failure = e => h("div", {key: e.attempt + e.time},
    h("span.note", e.attempt > 0 && `Attempt ${e.attempt}, `, e.time && when(e.time, v.time)),
    h("pre", visible(e.error)));
  const attributes = Object.entries(j.attributes ?? {}).map(a => a.join(" = ")).join("\n");
  const size = [plural(j.size, "byte"), j.binary && ", in hex", j.cut && ", of which this is the beginning"];
  const time = j.state === "delayed" ? j.until : j.since;
  return h("li", {key: j.key}, h("details",
    h("summary.row", h("strong", data(j.key)), statePill(j.state),
      h("span.excerpt.soft", visible(j.errors?.at(-1).error ?? j.kind ?? "")),
      h("span.note", j.attempts > 0 && plural(j.attempts, "attempt") + ", ", when(time, v.time))),
    h("div.body", facts([
      ["Sent", j.sent_at && when(j.sent_at, v.time)],
      [j.state === "in_flight" ? "Lease ends" : "Due", j.until && when(j.until, v.time)],
      ["Kind", j.kind && data(j.kind)],
      ["Group", j.group && data(j.group)],
      ["Worker", j.worker && data(j.worker)],
      ["Attributes", attributes && h("pre", visible(attributes))],
      ["Payload", [j.size > 0 && h("pre", visible(j.payload)), h("span.note", size)]],
      ["Errors", j.errors?.toReversed().map(failure)],
    ]), h("div.row", jobActions(q, j)))));
}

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
    href: href({queue: q.name, state}), "aria-current": (place.state ?? "") === state && !place.key && "true",
  });
  return h("nav.tiles", {"aria-label": "Messages by state"},
    tab("All", "", count(jobStates.reduce((n, [, s]) => n + q[s], 0)) + (q.capped ? "+" : "")),
    jobStates.map(([label, s]) => tab(label, s, s === "dead" ? flagged(q.dead, depth(q, q.dead)) : depth(q, q[s]))),
    q.keep_seconds && tab("Finished", "finished", "kept"));
}

function messagesCard(v, q, place, jobs) {
  if (v.access !== "in") return card("Messages", null, locked(v, "messages", "spez queue list " + q.name));
  const tools = [
    h("span.end"), place.state === "dead" && q.dead > 0 && deadActions(q),
    searchField("Find by whole key", place.key, key => go({queue: q.name, key})),
  ];
  const nothing = place.key ? "No message has this key." : "There are none.";
  return card("Messages", tools, listed(jobs, place, nothing, items => h("ul", items.map(j => job(v, q, j)))));
}

function schedulesCard(v, schedules) {
  const rows = items => grid(items, s => s.key, [
    v.access === "in" && ["Key", "", s => data(s.key ?? "")],
    ["When", "full", s => [data(s.cron), h("span.note", " " + (s.time_zone ?? "UTC"))]],
    ["Next", "full.soft", s => when(s.next, v.time)],
  ]);
  return card("Schedules", schedules?.next && h("span.note", `and ${schedules.next} that tick later`),
    listed(schedules && {...schedules, next: ""}, {}, "There are none.", rows));
}

const rateLimit = n => !n ? "no limit" : n < 1 ? `one in ${span(1 / n)}` : `${rate(n)} a second`;

const limitsCard = q => card("Limits", null, h("div.body", facts([
  ["Rate", rateLimit(q.rate_limit)],
  ["In flight", q.in_flight_limit ? `at most ${count(q.in_flight_limit)}` : "no limit"],
  ["Finished jobs", q.keep_seconds ? `kept for ${span(q.keep_seconds)}` : "not kept"],
])));

function queueView(v, place, {jobs, schedules}) {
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
      stateTabs(q, place),
      messagesCard(v, q, place, jobs),
      h("div.pair", {key: "controls"}, schedulesCard(v, schedules), limitsCard(q)),
    ],
  ];
}
