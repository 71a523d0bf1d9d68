package admin

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"
)

// The levels of an item, and of the verdict.
const (
	bad  = "bad"
	warn = "warn"
	good = "good"
)

// item is something that needs attention: what is wrong, since when, and what to do.
type item struct {
	Level string `json:"level"`
	// Kind is a word or two that the verdict can use.
	Kind string `json:"kind"`
	Feed string `json:"feed,omitempty"`
	// Tables are the first few that it concerns, and More counts the rest.
	Tables []string `json:"tables,omitempty"`
	More   int      `json:"more,omitempty"`
	Queue  string   `json:"queue,omitempty"`
	Problem
}

func (it item) isPause() bool { return it.Kind == Paused || it.Kind == Pausing }

const (
	namedTables     = 3
	doctorIfItLasts = "if this lasts, run `spez doctor`"
)

// attend lists what needs attention, gravest first. Tables with the same trouble share an item.
func attend(p *picture) (items []item) {
	for _, f := range p.feeds.value {
		items = append(items, feedItems(f)...)
	}
	type trouble struct{ feed, kind, what, fix string }
	places := map[trouble]int{}
	for i := range p.rows {
		r := &p.rows[i]
		for _, it := range tableItems(p.feed(r.Feed), r, p.feeds.time) {
			key := trouble{r.Feed, it.Kind, it.What, it.Fix}
			if _, seen := places[key]; !seen {
				places[key] = len(items)
				items = append(items, it)
			}
			shared := &items[places[key]]
			if it.Since.Before(shared.Since) {
				shared.Problem = it.Problem
			}
			if len(shared.Tables) < namedTables {
				shared.Tables = append(shared.Tables, r.Name)
			} else {
				shared.More++
			}
		}
	}
	for _, q := range p.queueRows {
		items = append(items, q.Attention...)
	}
	slices.SortStableFunc(items, func(a, b item) int { return cmp.Compare(a.Level, b.Level) })
	return items
}

// item makes an item of the feed, whose advice can be pasted.
func (f Feed) item(level, kind string, p Problem) item {
	p.Fix, p.Table = Aim(p.Fix, f.Flags), ""
	return item{Level: level, Kind: kind, Feed: f.ID, Problem: p}
}

// Pausing reports whether the feed is paused, and a replica has yet to let go of its work.
func (f Feed) Pausing() bool {
	sending := func(r Replica) bool { return r.State != Paused }
	return !f.PausedSince.IsZero() && slices.ContainsFunc(f.Replicas, sending)
}

// feedItems lists what concerns all of a feed's tables. No item hides a pause.
func feedItems(f Feed) (items []item) {
	paused := !f.PausedSince.IsZero()
	switch {
	case f.ID == "":
	case f.Error != "":
		items = append(items, f.item(bad, "unreadable", Problem{What: f.Error}))
	case f.RunsHere && len(f.Replicas) == 0:
		const what = "this replica runs, and has yet to take or renew its lease"
		items = append(items, f.item(warn, Starting, Problem{What: what, Fix: doctorIfItLasts}))
	case f.Exit.What != "":
		items = append(items, f.item(bad, Stopped, f.Exit))
	case len(f.Replicas) == 0 && !paused:
		items = append(items, noReplica(f))
	}
	if f.PeerExit.What != "" {
		items = append(items, f.item(warn, "a replica exited", f.PeerExit))
	}
	if paused {
		kind, what := Paused, "nothing is sent"
		if f.Pausing() {
			kind, what = Pausing, "replicas are still sending what they have read"
		}
		items = append(items, f.item(warn, kind, Problem{What: what, Since: f.PausedSince, Fix: PauseFix(f)}))
	}
	if len(f.MixedShaping) > 0 {
		items = append(items, f.item(bad, "mixed settings", Problem{
			What: "replicas filter, hash or route " + strings.Join(f.MixedShaping, ", ") + " differently",
			Fix:  "give them all the same settings",
		}))
	}
	return items
}

// noReplica says only what the leases show: one that has lapsed may be a live replica's, after an outage of Spanner.
func noReplica(f Feed) item {
	if len(f.Silent) > 0 {
		names := slices.Sorted(maps.Keys(f.Silent))
		return f.item(bad, "silent", Problem{
			What:  "the lease of " + strings.Join(names, ", ") + " has lapsed: it has died, or could not reach Spanner",
			Since: slices.MaxFunc(slices.Collect(maps.Values(f.Silent)), time.Time.Compare),
			Fix:   "if it is not back within seconds, read its log, or start `spez run`",
		})
	}
	var last time.Time
	for _, t := range f.Tables {
		if t.Position.After(last) {
			last = t.Position
		}
	}
	return f.item(bad, Stopped, Problem{
		What: "no replica runs", Since: last,
		Fix: "start `spez run`, and read its log if it exits at once. " +
			"A feed that is no longer wanted goes with `spez feeds delete " + f.ID + "`",
	})
}

// tableItems leaves out what [feedItems] says for all tables.
func tableItems(f Feed, r *row, now time.Time) (items []item) {
	add := func(level, kind string, p Problem) { items = append(items, f.item(level, kind, p)) }
	lagsSince := now.Add(-seconds(r.LagSeconds)).Truncate(time.Second)
	switch {
	case r.Problem.What != "":
		add(bad, r.State, r.Problem)
	case r.State == Waiting:
		what := "waiting for " + strings.Join(r.WaitsFor, ", ") + ", since a change stream's tables move together"
		add(warn, Waiting, Problem{What: what, Fix: "mend that first"})
	case f.ID != "" && len(f.Replicas) == 0:
	case r.State == Stopped:
		const fix = "check that it is in tableName, and run `spez doctor`"
		add(bad, Stopped, Problem{What: "no replica captures it", Since: r.Position, Fix: fix})
	case r.State == NotStarted:
		add(warn, NotStarted, Problem{What: "it has no position yet", Fix: doctorIfItLasts})
	case r.State == Starting && r.Overdue():
		const what = "changes wait, and the replica that takes it over has yet to move it on"
		add(warn, Starting, Problem{What: what, Since: lagsSince, Fix: doctorIfItLasts})
	case r.State == Behind:
		const fix = "if the lag does not fall, run `spez doctor`"
		add(warn, Behind, Problem{What: "changes wait for over a minute", Since: lagsSince, Fix: fix})
	}
	if gaps := r.Detail.Gaps; len(gaps) > 0 {
		what := "changes may have been missed, because " + gaps[0].Reason
		add(bad, Incomplete, Problem{What: what, Since: gaps[0].From, Fix: GapFix(r.Name)})
	}
	if r.Rejected > 0 {
		const fix = "mend the cause, and then resend or dismiss them"
		add(warn, "rejected rows", Problem{What: "rows were rejected, and consumers lack them", Fix: fix})
	}
	return items
}

func queueItems(q Queue, now time.Time) (items []item) {
	add := func(level, kind string, p Problem) {
		items = append(items, item{Level: level, Kind: kind, Queue: q.Name, Problem: p})
	}
	dueSince := now.Add(-seconds(q.OldestDueSeconds)).Truncate(time.Second)
	switch state := queueState(q); {
	case q.Error != "":
		add(bad, state, Problem{What: q.Error})
	case state == Behind && q.Workers == 0:
		add(warn, Behind, Problem{What: "messages are due, and no receiver runs", Since: dueSince, Fix: "start a receiver"})
	case q.UnknownKinds > 0:
		const what = "jobs are due whose kind no live worker knows"
		const fix = "run a worker that knows it, or cancel them"
		add(warn, "unknown kind", Problem{What: what, Since: q.UnknownSince, Fix: fix})
	case state == Behind:
		const fix = "add receivers, or raise the queue's limits"
		add(warn, Behind, Problem{What: "due messages wait for over a minute", Since: dueSince, Fix: fix})
	}
	if q.Paused {
		kind, what := Paused, "receivers take nothing"
		if q.InFlight > 0 {
			kind, what = Pausing, "receivers take nothing new, and are finishing what they hold"
		}
		add(warn, kind, Problem{What: what, Since: q.PausedSince, Fix: "resume it with `spez queue resume " + q.Name + "`"})
	}
	if q.OverdueSchedules > 0 {
		const fix = "receivers send the ticks, so start one, or read their logs"
		add(warn, "overdue schedule", Problem{What: "a schedule has not fired", Since: q.OverdueSince, Fix: fix})
	}
	if q.Dead > 0 {
		const fix = "read their errors, mend the cause, and then redrive or purge them"
		add(warn, "dead letters", Problem{What: "messages have failed for good", Fix: fix})
	}
	return items
}

// queueState is the word for a queue on the page.
func queueState(q Queue) string {
	switch {
	case q.Error != "":
		return "unreadable"
	case q.Paused && q.InFlight > 0:
		return Pausing
	case q.Paused:
		return Paused
	case seconds(q.OldestDueSeconds) > BehindAfter:
		return Behind
	}
	return "active"
}

func seconds(s float64) time.Duration { return time.Duration(min(s, 9e9) * float64(time.Second)) }
