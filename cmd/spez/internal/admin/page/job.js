// One job of a queue, with its steps if it is a workflow's run.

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
    cancelled: [],
  }[j.state] ?? [cancel];
}

function excerpt(e) {
  const size = [plural(e.size, "byte"), e.binary && ", in hex", e.cut && ", of which this is the beginning"];
  return [e.size > 0 && h("pre", visible(e.text)), h("span.note", size)];
}

async function sendSignal(q, j, name) {
  const input = h("input", {"aria-label": "Value", value: "null", required: ""}), fault = h("p.bad", {role: "alert"});
  const check = () => {
    try {
      JSON.parse(input.value);
      return true;
    } catch {
      fault.textContent = "That is not JSON. A text needs its quotes.";
    }
  };
  const body = [h("p", "The run goes on with this value, which is JSON."), input, fault];
  if (!await ask(`Send ${j.key} the signal ${name}?`, body, "Send the signal", {check})) return;
  act({verb: "signal", queue: q.name, key: j.key, sent_at: j.sent_at, signal: name, value: input.value});
}

const waitsFor = {await: "a signal", sleep: "its time", all: "its children"};

function step(v, q, j, s) {
  const waits = s.state === "waiting";
  const child = c => h("div", {key: c.key}, link({queue: q.name, key: c.key}, data(c.key)), " ", statePill(c.state),
    c.error && [" ", data(c.error)]);
  const took = s.ended && s.began && `, took ${span((new Date(s.ended) - new Date(s.began)) / 1000)}`;
  return h("div.step", {key: s.kind + s.name},
    h("div.row", h("strong", data(s.name)), statePill(s.state),
      waits && h("span", "for " + waitsFor[s.kind], s.deadline && [", until ", when(s.deadline, v.time)]),
      s.kind === "signal" && h("span", "a signal that no wait has taken"),
      waits && s.kind === "await" && button("Signal", () => sendSignal(q, j, s.name)),
      s.began && h("span.note.end", when(s.began, v.time), took)),
    s.result && h("div", data(s.result.text), s.result.cut && "…"),
    s.error && h("pre", visible(s.error)),
    s.children?.map(child), s.more_children > 0 && h("span.note", `and ${count(s.more_children)} more`));
}

// job shows a job folded, unless it is the one that the address names.
function job(v, q, j, named) {
  const failure = e => h("div", {key: e.attempt + e.time},
    h("span.note", e.attempt > 0 && `Attempt ${e.attempt}, `, e.time && when(e.time, v.time)),
    h("pre", visible(e.error)));
  const filter = name => j[name] && link({queue: q.name, [name]: j[name]}, data(j[name]));
  const attributes = Object.entries(j.attributes ?? {}).map(a => a.join(" = ")).join("\n");
  const time = j.state === "delayed" ? j.until : j.since;
  return h("li", {key: named + j.key}, h("details", {open: named && ""},
    h("summary.row", h("strong", data(j.key)), statePill(j.state),
      h("span.excerpt.soft", visible(j.progress ?? j.errors?.at(-1).error ?? j.kind ?? "")),
      h("span.note", j.attempts > 0 && plural(j.attempts, "attempt") + ", ", when(time, v.time))),
    h("div.body", facts([
      ["Sent", j.sent_at && when(j.sent_at, v.time)],
      [j.state === "in_flight" ? "Lease ends" : "Due", j.until && when(j.until, v.time)],
      ["Kind", filter("kind")],
      ["Tenant", filter("tenant")],
      ["Group", filter("group")],
      ["Worker", j.worker && data(j.worker)],
      ["Progress", j.progress && data(j.progress)],
      ["Attributes", attributes && h("pre", visible(attributes))],
      ["Payload", excerpt(j.payload)],
      ["Steps", j.steps?.map(s => step(v, q, j, s))],
      ["Result", j.result && excerpt(j.result)],
      ["Errors", j.errors?.toReversed().map(failure)],
    ]), h("div.row", jobActions(q, j), !named && link({queue: q.name, key: j.key}, "Open it alone, with any steps")))));
}
