package admin

import (
	"cmp"
	"fmt"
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

const namedTables = 3

// attend lists what needs attention, gravest first. Tables with the same trouble share an item.
func attend(p *picture) (items []item) {
	idle := map[string]bool{}
	for _, f := range p.feeds.value {
		items, idle[f.ID] = append(items, feedItems(f)...), len(f.Replicas) == 0
	}
	type trouble struct{ feed, kind, what, fix string }
	places := map[trouble]int{}
	for i := range p.rows {
		r := &p.rows[i]
		for _, it := range tableItems(r, idle[r.Feed], p.feeds.time) {
			key := trouble{r.Feed, it.Kind, it.What, it.Fix}
			if _, seen := places[key]; !seen {
				it.Feed, places[key] = r.Feed, len(items)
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

func feedItems(f Feed) (items []item) {
	add := func(level, kind string, p Problem) {
		items = append(items, item{Level: level, Kind: kind, Feed: f.ID, Problem: p})
	}
	switch {
	case f.Error != "":
		add(bad, "unreadable", Problem{What: f.Error})
	case f.Exit.What != "":
		add(bad, Stopped, f.Exit)
	case !f.PausedSince.IsZero():
		add(warn, Paused, Problem{What: "nothing is sent while the feed is paused", Since: f.PausedSince, Fix: PauseFix(f)})
	case len(f.Replicas) == 0:
		var last time.Time
		for _, t := range f.Tables {
			if t.Position.After(last) {
				last = t.Position
			}
		}
		add(bad, Stopped, Problem{What: "no replica runs", Since: last,
			Fix: "start `spez run`, and read its log if it exits at once. A feed that is no longer wanted goes with `spez feeds delete " + f.ID + "`"})
	}
	var unknown []string
	for _, r := range f.Replicas {
		if r.Release == "earlier" && !f.PausedSince.IsZero() {
			add(bad, "not paused", Problem{What: "replica " + r.Name + " is of an earlier release, which knows no pause, and goes on sending", Fix: "stop it, or upgrade it"})
		} else if r.Release != "" {
			unknown = append(unknown, r.Name)
		}
	}
	if len(unknown) > 0 {
		add(warn, "mixed releases", Problem{What: "the problems and rates of " + strings.Join(unknown, ", ") + " are not known here", Fix: "run one release on all replicas"})
	}
	if len(f.MixedShaping) > 0 {
		add(bad, "mixed settings", Problem{What: "replicas filter, hash or route " + strings.Join(f.MixedShaping, ", ") + " differently", Fix: "give them all the same settings"})
	}
	return items
}

// PauseFix says how a pause ends, and by when it must.
func PauseFix(f Feed) string {
	fix := "resume it with `spez feeds resume " + f.ID + "`"
	if f.Source != "scan" {
		fix += ", before its changes are older than the stream's retention"
	}
	return fix
}

// tableItems leaves out what the item of an idle feed says for all its tables.
func tableItems(r *row, idle bool, now time.Time) (items []item) {
	add := func(level, kind string, p Problem) { items = append(items, item{Level: level, Kind: kind, Problem: p}) }
	switch {
	case r.Problem.What != "":
		add(bad, r.State, r.Problem)
	case r.State == Waiting:
		add(warn, Waiting, Problem{What: "waiting for " + strings.Join(r.WaitsFor, ", ") + ", since a change stream's tables move together", Fix: "mend that first"})
	case idle:
	case r.State == Stopped:
		add(bad, Stopped, Problem{What: "no replica captures it", Since: r.Position, Fix: "check that it is in tableName, and run `spez doctor`"})
	case r.State == NotStarted:
		add(warn, NotStarted, Problem{What: "it has no position yet", Fix: "if this lasts, run `spez doctor`"})
	case r.State == Behind:
		add(warn, Behind, Problem{What: "changes wait for over a minute", Since: now.Add(-seconds(r.LagSeconds)).Truncate(time.Second), Fix: "if the lag does not fall, run `spez doctor`"})
	}
	for _, g := range r.Detail.Gaps[:min(len(r.Detail.Gaps), 1)] {
		add(bad, Incomplete, Problem{What: "changes may have been missed, because " + g.Reason, Since: g.From,
			Fix: "mend the cause and run `spez gaps resend`, or accept the loss with `spez gaps dismiss`"})
	}
	if r.Rejected > 0 {
		add(warn, "rejected rows", Problem{What: "rows were rejected, and consumers lack them", Fix: "mend the cause, and then resend or dismiss them"})
	}
	return items
}

func queueItems(q Queue, now time.Time) (items []item) {
	add := func(level, kind string, p Problem) {
		items = append(items, item{Level: level, Kind: kind, Queue: q.Name, Problem: p})
	}
	switch waited := seconds(q.OldestDueSeconds); {
	case q.Error != "":
		add(bad, "unreadable", Problem{What: q.Error})
	case q.Paused:
		add(warn, Paused, Problem{What: "receivers take nothing while the queue is paused", Fix: "resume it with `spez queue resume " + q.Name + "`"})
	case waited > BehindAfter && q.InFlight == 0 && q.RateLimit == 0:
		add(warn, Behind, Problem{What: "messages are due, and no receiver holds any", Since: now.Add(-waited).Truncate(time.Second), Fix: "start a receiver"})
	case waited > BehindAfter:
		add(warn, Behind, Problem{What: "due messages wait for over a minute", Since: now.Add(-waited).Truncate(time.Second), Fix: "add receivers, or raise the queue's limits"})
	}
	if q.Dead > 0 {
		add(warn, "dead letters", Problem{What: "messages have failed for good", Fix: "read their errors, mend the cause, and then redrive or purge them"})
	}
	return items
}

// queueState is the word for a queue on the page.
func queueState(q Queue) string {
	switch {
	case q.Error != "":
		return "unreadable"
	case q.Paused:
		return Paused
	case seconds(q.OldestDueSeconds) > BehindAfter:
		return Behind
	}
	return "active"
}

func seconds(s float64) time.Duration { return time.Duration(min(s, 9e9) * float64(time.Second)) }

// verdict is the whole picture in a few words.
type verdict struct {
	Level string `json:"level"`
	Text  string `json:"text"`
}

// standing is what both the page and status.json begin with.
type standing struct {
	Title   string    `json:"title"`
	Version string    `json:"version"`
	Time    time.Time `json:"time"`
	// Stale is set unless the stored state has been read in the last seconds.
	Stale       bool    `json:"stale"`
	SharedError string  `json:"shared_error"`
	Stopping    bool    `json:"stopping"`
	Verdict     verdict `json:"verdict"`
	Attention   []item  `json:"attention"`
}

func (s *Server) counting(p *picture) bool {
	return s.cfg.Store != nil && time.Since(p.queues.time) > countsStaleAfter
}

func (s *Server) standing(p *picture) standing {
	v := standing{Title: s.cfg.Title, Version: s.cfg.Version, Time: time.Now().UTC(), Stopping: s.stopping(), Attention: append([]item{}, p.attention...)}
	if err := cmp.Or(p.feeds.err, p.queues.err); err != nil {
		v.SharedError = err.Error()
	}
	v.Stale = s.cfg.Store != nil && (v.SharedError != "" || v.Time.Sub(p.feeds.time) > staleAfter)
	switch {
	case v.Stopping:
		v.Verdict = verdict{warn, "Stopping"}
	case v.Stale:
		v.Verdict = verdict{bad, "Stored state cannot be read"}
	case len(v.Attention) > 0:
		first := v.Attention[0]
		if v.Verdict = (verdict{first.Level, strings.ToUpper(first.Kind[:1]) + first.Kind[1:]}); len(v.Attention) > 1 {
			v.Verdict.Text += fmt.Sprintf(", and %d more", len(v.Attention)-1)
		}
	case s.counting(p):
		v.Verdict = verdict{warn, "Counting the queues"}
	default:
		v.Verdict = verdict{good, "Healthy"}
	}
	return v
}
