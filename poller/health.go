package poller

import (
	"cmp"
	"slices"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/state"
)

// TableStatus is how a table is doing on all replicas together.
type TableStatus struct {
	// Problem is what keeps its rows from flowing, or zero.
	Problem Problem
	// WaitsFor names the tables of its change stream whose problems hold it up.
	WaitsFor []string
	// LastProblem is the last failure of the past hour on a live replica. Its Since is when that was.
	LastProblem Problem
	// Rate is the rows sent in a second, over the last ten.
	Rate float64
	// TimeLeft estimates the rest of a backfill. It is zero if that is unknown.
	TimeLeft time.Duration
	// Schema names the schema of its events, which have these Columns.
	Schema  string
	Columns []avro.Column
}

// Problem is a run of failures, or a batch that gets no answer. Its words are Spez's own and hold
// no row data: the error itself, which might, is only in the replica's log.
type Problem struct {
	What, Fix string
	// Since is when Replica first met it, by that replica's clock.
	Since   time.Time
	Replica string
	// Stalled is set if nothing has failed yet.
	Stalled bool
}

// ReplicaStatus is what a live replica says of itself.
type ReplicaStatus struct {
	// Renewed is when it last did so.
	Renewed time.Time
	// Stopping is set while it finishes what it has read, before it exits.
	Stopping bool
	// Paused is set once it has seen a pause, and holds no unit.
	Paused bool
	// EarlierRelease marks a replica of a release that stores no health and knows no pause.
	// LaterRelease marks one whose health this release cannot read. Neither's problems are known.
	EarlierRelease, LaterRelease bool
}

func problemOf(t state.Trouble, replica string) Problem {
	return Problem{What: t.What, Fix: t.Fix, Since: t.Since, Replica: replica, Stalled: t.Stalled}
}

// reported is a trouble, with the replica that has it.
type reported struct {
	state.Trouble
	replica string
}

// addHealth adds what the replicas have stored. The rest of s is complete.
func (s *Status) addHealth(view *state.View) {
	var troubles, past []reported
	rates, owns, scanOwner := map[string]state.Rate{}, map[string]bool{}, map[string]string{}
	for _, u := range s.Units {
		if owns[u.Owner] = true; u.Kind == KindScan {
			scanOwner[catalog.Fold(u.Table)] = u.Owner
		}
	}
	for _, r := range view.Replicas {
		if !r.LiveAt(view.Time) {
			continue
		}
		h, stored := view.Health[r.ID]
		s.ByReplica[r.ID] = ReplicaStatus{Renewed: r.Renewed, Stopping: h.Stopping, Paused: h.Paused && !owns[r.ID], EarlierRelease: !stored, LaterRelease: h.Unreadable}
		for id, rate := range h.Rates {
			rates[id] = state.Rate{Sent: rates[id].Sent + rate.Sent, Dropped: rates[id].Dropped + rate.Dropped}
		}
		for _, t := range h.Troubles {
			// A table that one replica cannot capture is in no trouble while another does.
			if t.Activity != state.Planning || cmp.Or(scanOwner[catalog.Fold(t.Table)], r.ID) == r.ID {
				troubles = append(troubles, reported{t, r.ID})
			}
		}
		for _, t := range h.Past {
			past = append(past, reported{t, r.ID})
		}
	}
	for id, h := range view.Health {
		if h.Exit == nil || len(s.Replicas) > 0 || h.Exit.Since.Before(s.Exit.Since) {
			continue
		}
		// A position well past the fault shows that other replicas went on without that one.
		if !slices.ContainsFunc(s.Units, func(u UnitStatus) bool { return u.Position.Sub(h.Exit.Since) > 10*time.Second }) {
			s.Exit = problemOf(*h.Exit, id)
		}
	}
	slices.SortFunc(troubles, func(a, b reported) int { return health.Graver(a.Trouble, b.Trouble) })
	slices.SortFunc(past, func(a, b reported) int { return b.Since.Compare(a.Since) })
	s.addTables(view, rates, troubles, past)
}

// addTables takes the troubles gravest first, and the past ones latest first.
func (s *Status) addTables(view *state.View, rates map[string]state.Rate, troubles, past []reported) {
	names := map[string]string{}
	var holding []string
	for _, t := range troubles { // a table that has never been fit has no unit
		if t.Table != "" {
			names[catalog.Fold(t.Table)] = t.Table
		}
		if t.Holds && t.Table != "" && !slices.Contains(holding, t.Table) {
			holding = append(holding, t.Table)
		}
	}
	for _, name := range s.Tables {
		names[catalog.Fold(name)] = name
	}
	problem, last := firstByTable(troubles), firstByTable(past)
	for id, name := range names {
		outline := view.History[id].Outline
		t := TableStatus{Problem: cmp.Or(problem[id], problem[""]), LastProblem: last[id], Rate: rates[id].Sent, Schema: outline.Schema}
		if last[""].Since.After(t.LastProblem.Since) {
			t.LastProblem = last[""]
		}
		if t.Problem == (Problem{}) {
			t.WaitsFor = holding
		}
		if b, read := s.Backfills[name], rates[id].Sent+rates[id].Dropped; b.Total > b.Rows && read > 0 {
			t.TimeLeft = time.Duration(min(float64(b.Total-b.Rows)/read, 1e9) * float64(time.Second))
		}
		for _, f := range outline.Fields {
			t.Columns = append(t.Columns, avro.Column(f))
		}
		s.ByTable[name] = t
	}
}

func firstByTable(troubles []reported) map[string]Problem {
	first := map[string]Problem{}
	for _, t := range slices.Backward(troubles) {
		first[catalog.Fold(t.Table)] = problemOf(t.Trouble, t.replica)
	}
	return first
}
