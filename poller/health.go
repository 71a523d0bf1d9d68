package poller

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/stream"
)

// TableStatus is how a table is doing on all replicas together.
type TableStatus struct {
	// Problem is what keeps its rows from flowing, or zero.
	Problem Problem
	// WaitsFor names the tables of its change stream whose problems hold it up.
	WaitsFor []string
	// LastProblem is the last failure of the past hour on a live replica. Its Since is when that was.
	LastProblem Problem
	// Omitted is set if no replica that is live, and not stopping, is set to capture it.
	Omitted bool
	// Unmoved is set while a replica has taken a part of it, and has yet to confirm any progress there.
	Unmoved bool
	// CopyLag is how far its copy, if it has one, is from having applied all changes. A copy
	// may hold back what it has confirmed, so this can exceed every [UnitStatus.Lag].
	CopyLag time.Duration
	// Rate is the rows sent in a second, over the last ten.
	Rate float64
	// TimeLeft estimates the rest of a backfill. It is zero if that is unknown.
	TimeLeft time.Duration
	// ResyncBegan and ResyncReason are of the last time that all its rows were sent anew.
	ResyncBegan  time.Time
	ResyncReason string
	// Schema names the schema of its events, which have these Columns.
	Schema  string
	Columns []avro.Column
}

// Problem is what keeps rows from flowing: a run of failures, or a call that gets no answer.
//
// What says what is wrong, and Fix what to do. They are Spez's own words and hold no row data: the error
// itself, which might, is only in the log of the Replica that has met it, Since a time by that replica's clock.
// Table is empty if it concerns all. Stalled is set if nothing has failed yet.
type Problem = problem.Problem

// ReplicaStatus is what a live replica says of itself.
type ReplicaStatus struct {
	// Renewed is when it last did so.
	Renewed time.Time
	// Stopping is set while it finishes what it has read, before it exits.
	Stopping bool
	// Paused is set once it has seen a pause, and holds no unit.
	Paused bool
}

// addHealth adds what the replicas have stored. The rest of s is complete.
func (s *Status) addHealth(view *state.View) {
	var problems, past []Problem
	rates, owns, scanOwner := map[string]state.Rate{}, map[string]bool{}, map[string]string{}
	for _, u := range s.Units {
		if owns[u.Owner] = true; u.Kind == KindScan {
			scanOwner[catalog.Fold(u.Table)] = u.Owner
		}
	}
	for _, r := range view.Replicas {
		if !r.LiveAt(view.Time) {
			s.Silent[r.ID] = r.Renewed
			continue
		}
		h := r.Health
		s.ByReplica[r.ID] = ReplicaStatus{Renewed: r.Renewed, Stopping: h.Stopping, Paused: h.Paused && !owns[r.ID]}
		for id, rate := range h.Rates {
			rates[id] = state.Rate{Sent: rates[id].Sent + rate.Sent, Dropped: rates[id].Dropped + rate.Dropped}
		}
		for _, t := range h.Problems {
			t.Replica = r.ID
			// A table that one replica cannot capture is in no trouble while another does.
			if t.Activity != problem.Planning || cmp.Or(scanOwner[catalog.Fold(t.Table)], r.ID) == r.ID {
				problems = append(problems, t)
			}
		}
		for _, t := range h.Past {
			t.Replica = r.ID
			past = append(past, t)
		}
	}
	slices.SortFunc(problems, health.Graver)
	slices.SortFunc(past, func(a, b Problem) int { return b.Since.Compare(a.Since) })
	s.addTables(view, rates, problems, past)
	s.addCoverage(view)
	s.addExit(view.Exit)
}

// exitNews outlasts the longest pause that Kubernetes makes between the starts of a pod that keeps exiting.
const exitNews = 10 * time.Minute

func (s *Status) addExit(exit Problem) {
	// A position well past the fault shows that other replicas went on without that one.
	wentOn := func(u UnitStatus) bool { return u.Position.Sub(exit.Since) > 10*time.Second }
	outlived := len(s.Replicas) > 0 || slices.ContainsFunc(slices.Collect(maps.Values(s.Silent)), exit.Since.Before)
	switch {
	case !outlived && !slices.ContainsFunc(s.Units, wentOn):
		s.Exit = exit
	case outlived && s.Time.Sub(exit.Since) < exitNews:
		s.PeerExit = exit
	}
}

// addCoverage marks the tables that no replica will take, and those that one has only just taken.
func (s *Status) addCoverage(view *state.View) {
	staying, omitting, unmoved := 0, map[string]int{}, map[string]bool{}
	for _, r := range view.Replicas {
		if !r.LiveAt(view.Time) || r.Health.Stopping {
			continue
		}
		staying++
		for _, id := range r.Health.Omitted {
			omitting[id]++
		}
		for _, id := range r.Health.Unmoved {
			unmoved[id] = true
		}
	}
	for name, t := range s.ByTable {
		id := catalog.Fold(name)
		t.Omitted, t.Unmoved = omitting[id] == staying, unmoved[id] || unmoved[""]
		s.ByTable[name] = t
	}
}

// addTables takes the problems gravest first, and the past ones latest first.
func (s *Status) addTables(view *state.View, rates map[string]state.Rate, problems, past []Problem) {
	names := map[string]string{}
	var holding []string
	for _, t := range problems { // a table that has never been fit has no unit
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
	gravest, last := firstByTable(problems), firstByTable(past)
	for id, name := range names {
		outline := view.History[id].Outline
		t := TableStatus{
			Problem: cmp.Or(gravest[id], gravest[""]), LastProblem: last[id], Rate: rates[id].Sent, Schema: outline.Schema,
		}
		t.ResyncBegan, t.ResyncReason = view.History[id].Resync.Began, view.History[id].Resync.Reason
		t.CopyLag = view.CopyLag(id, view.Time.Add(-stream.Heartbeat))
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

func firstByTable(problems []Problem) map[string]Problem {
	first := map[string]Problem{}
	for _, t := range slices.Backward(problems) {
		first[catalog.Fold(t.Table)] = t
	}
	return first
}
