// The view of a feed's rejected rows.

// rejectActions makes the buttons for one row, or for all that a list counts.
function rejectActions(f, which, what) {
  const suffix = which.all ? " all" : "";
  const resend = () => act({verb: "resend", feed: f.id, ...which}, which.all && {
    question: `Resend ${what}?`, warning: "Each is read anew, and sent as it is now.",
  });
  const dismiss = () => act({verb: "dismiss", feed: f.id, ...which}, {
    question: `Dismiss ${what}?`, warning: "Consumers will never get the change, and no record is kept.", danger: true,
  });
  return [f.resends && button("Resend" + suffix, resend), " ", button("Dismiss" + suffix, dismiss, "danger")];
}

function rejectsView(v, place, {rejects}) {
  const f = v.feeds?.find(f => f.id === place.rejects);
  if (!f) return missing("feed");
  if (place.table && !v.table) return missing("table");
  const stored = (v.table ?? f).rejected;
  const n = rejects?.counted_at ? rejects.total : stored, counted = plural(n, "rejected row");
  const all = {table: place.table, search: rejects?.key, all: true, as_of: rejects?.counted_at};
  const tools = v.access === "in" && [
    rejects?.total > 0 && rejectActions(f, all, counted),
    searchField("Find by key", place.key, key => go({rejects: f.id, table: place.table, key})),
  ];
  const rows = items => grid(items, r => r.table + r.id, [
    ["Key", "wide", r => data(r.key)],
    ["Table", "full", r => r.table],
    ["Reason", "wide.full", r => data(r.reason)],
    ["Committed, latest first", "full.soft", r => when(r.commit_ts, v.time)],
    ["Actions", "bare.full.number", r => rejectActions(f, {table: r.table, key: r.id}, `the row ${r.key}`)],
  ]);
  // A command that is to be pasted takes no text from the address, which anyone can write.
  const flags = (v.table ? `--table ${v.table.name} ` : "") + f.flags;
  const resend = `spez rejects resend ${v.table ? "" : "--all "}${flags}`;
  const elsewhere = ` To resend them, use a replica's page or \`${resend}\`.`;
  const table = place.table && [link({feed: f.id, table: place.table}, place.table), " in "];
  return [
    heading(h("h1", "Rejected rows"), h("span.soft", "of ", table, "feed " + f.name)),
    h("p.soft", prose("These rows could not be sent, and consumers lack them. They hold up no other row." +
      (f.resends || v.access !== "in" ? "" : elsewhere))),
    h("section", {key: "rejects"}, h("div.row", h("h2", counted), h("span.end"), tools),
      v.access !== "in" ? locked(v, "keys and reasons", "spez rejects list " + flags)
        : listed(rejects, place, place.key ? "No key contains this." : "There are none.", rows)),
  ];
}
