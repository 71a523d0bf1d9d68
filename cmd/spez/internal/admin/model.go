package admin

import (
	"context"
	"time"

	"github.com/spez/spez/poller"
)

// The JSON of these types is in status.json and in what commands print, so fields are only ever added.

// The states of a table.
const (
	Failing     = "failing"
	Stalled     = "stalled"
	Waiting     = "waiting"
	Incomplete  = "incomplete"
	NotStarted  = "not started"
	Stopped     = "stopped"
	Pausing     = "pausing"
	Paused      = "paused"
	Behind      = "behind"
	Stopping    = "stopping"
	Starting    = "starting"
	Backfilling = "backfilling"
	Running     = "running"
)

const (
	// BehindAfter is the lag, or the wait of a due message, that needs attention.
	BehindAfter = time.Minute
	// handoverLag is the most lag that a change of owner explains.
	handoverLag = 3 * time.Second
)

// Table is this process's work on one table.
type Table struct {
	Name string
	// Rows counts what the process has sent or written since it began.
	Rows int64
	// Lag is how far behind the table this process is.
	Lag time.Duration
	// State is [Backfilling], [Incomplete] or empty.
	State string
	// Standby marks a table that other replicas work on.
	Standby bool
	// Problem is zero if there is none. If it lacks a Since, that is when it is first seen.
	Problem Problem
	// Error is the last error as it came. It may quote a row, so only an operator who has signed in sees it.
	Error string
}

// Problem is what keeps a table's rows from flowing. It holds no row data.
type Problem = poller.Problem

// stateWith returns the state of a table that has a problem.
func stateWith(p Problem) string {
	if p.Stalled {
		return Stalled
	}
	return Failing
}

// Feed is a feed's stored state.
type Feed struct {
	// ID is the Name, followed by an @ and the source's database if that does not hold the state.
	ID   string `json:"id"`
	Name string `json:"name"`
	// Source says where changes come from, such as "scan".
	Source      string    `json:"source"`
	PausedSince time.Time `json:"paused_since,omitzero"`
	// Exit is the fault that stopped the last replica. PeerExit has lately stopped one while others run.
	Exit     Problem `json:"exit,omitzero"`
	PeerExit Problem `json:"peer_exit,omitzero"`
	// MixedShaping lists the tables that live replicas filter, hash or route in different ways.
	MixedShaping []string `json:"mixed_shaping,omitempty"`
	// Error says why this one feed cannot be read.
	Error string `json:"error,omitempty"`

	// Flags make a command act on this feed: see [Aim].
	Flags string `json:"-"`
	// Silent has when each replica was last heard of that has neither renewed its lease nor given it up.
	Silent map[string]time.Time `json:"-"`
	// RunsHere is set if this process is one of its replicas, whatever the stored leases say.
	RunsHere bool `json:"-"`
	// Resends is set if this process has the settings that a resend needs.
	Resends  bool          `json:"-"`
	Tables   []SharedTable `json:"-"`
	Replicas []Replica     `json:"-"`
}

// SharedTable is a table's stored state.
type SharedTable struct {
	Name       string   `json:"name"`
	Feed       string   `json:"feed,omitempty"`
	LagSeconds float64  `json:"lag_seconds"`
	Owners     []string `json:"owners"`
	Rejected   int64    `json:"rejected"`
	Gaps       int      `json:"gaps"`
	// Position is the earliest of its units'. It is left out until the table has one.
	Position time.Time `json:"position,omitzero"`
	State    string    `json:"state"`
	// Destination is what the table is tied to.
	Destination string `json:"destination,omitempty"`
	// BackfillRows of about BackfillTotal existing rows have been read. The total and the time are left out until they are known.
	BackfillRows        int64   `json:"backfill_rows,omitempty"`
	BackfillTotal       int64   `json:"backfill_total,omitempty"`
	BackfillSecondsLeft float64 `json:"backfill_seconds_left,omitempty"`
	// Rate is in rows a second, over all replicas.
	Rate        float64  `json:"rate"`
	Problem     Problem  `json:"problem,omitzero"`
	LastProblem Problem  `json:"last_problem,omitzero"`
	WaitsFor    []string `json:"waits_for,omitempty"`

	Detail Detail `json:"-"`
}

// Overdue reports whether the table lags more than a change of owner explains, or has sent nothing by
// which to tell. It may then be stuck, and is not called healthy until its new owner has moved it on.
func (t SharedTable) Overdue() bool {
	return t.Position.IsZero() || seconds(t.LagSeconds) > handoverLag
}

// Detail is what only a table's own view shows.
type Detail struct {
	// Units are the table's own, and StreamUnits those that it shares with all tables of its feed.
	Units       []Unit   `json:"units"`
	StreamUnits []Unit   `json:"-"`
	Gaps        []Gap    `json:"gaps"`
	Schema      string   `json:"schema"`
	Columns     []Column `json:"columns"`
	// ResyncBegan and ResyncReason are of the last time that all its rows were sent anew.
	ResyncBegan  time.Time `json:"resync_began,omitzero"`
	ResyncReason string    `json:"resync_reason,omitempty"`
}

// Unit is a table, a shard, a partition, a snapshot or a range.
type Unit struct {
	Table       string    `json:"table,omitempty"`
	Kind        string    `json:"kind"`
	Name        string    `json:"name,omitempty"`
	Owner       string    `json:"owner"`
	Position    time.Time `json:"position,omitzero"`
	LagSeconds  float64   `json:"lag_seconds"`
	Backfilling bool      `json:"backfilling"`
	Waiting     bool      `json:"waiting"`
}

// Gap is a span in which a table's changes may have been missed.
type Gap struct {
	Table  string    `json:"table"`
	From   time.Time `json:"from"`
	To     time.Time `json:"to,omitzero"`
	Reason string    `json:"reason"`
	Unsure bool      `json:"unsure"`
}

// Column is a column that events have.
type Column struct {
	Name     string `json:"name"`
	Type     string `json:"type"`
	Nullable bool   `json:"nullable"`
	Key      bool   `json:"key"`
}

// Replica is a live process of a feed, and how many units it owns.
type Replica struct {
	Name  string `json:"name"`
	Feed  string `json:"feed,omitempty"`
	Units int    `json:"units"`
	// State is [Running], [Stopping] or [Paused].
	State   string    `json:"state"`
	Renewed time.Time `json:"renewed,omitzero"`
}

// Reject is a row that the sink could never take. Its key and reason are row data.
type Reject struct {
	Table      string    `json:"table"`
	ID         string    `json:"id"`
	Key        string    `json:"key"`
	CommitTime time.Time `json:"commit_ts"`
	Reason     string    `json:"reason"`
}

// Page is a part of a list. Next is the [Query.After] of the part that follows, or empty.
type Page[T any] struct {
	Items []T    `json:"items"`
	Next  string `json:"next,omitempty"`
	// Key is the [Query.Key] that found the items.
	Key string `json:"key,omitempty"`
	// Total counts the whole list. For rejected rows it is as of CountedAt, by Spanner's clock.
	Total     int       `json:"total"`
	CountedAt time.Time `json:"counted_at,omitzero"`
}

// Query picks a page of a feed's rejected rows, or of one of a queue's lists.
type Query struct {
	Feed, Table string
	// Key is any part of a rejected row's key. For a job it is the whole key, or else its beginning.
	Key                               string
	Queue, State, Kind, Group, Tenant string
	After                             string
	// Count asks for the [Page.Total] of jobs, in place of the jobs.
	Count bool
}

// Store is the state that all replicas share.
type Store interface {
	// Feeds and Queues report an error that concerns only one of them in its entry.
	Feeds(context.Context) ([]Feed, error)
	Queues(context.Context) ([]Queue, error)
	Rejects(context.Context, Query) (Page[Reject], error)
	Jobs(context.Context, Query) (Page[Job], error)
	Schedules(context.Context, Query) (Page[Schedule], error)
	Workers(context.Context, Query) (Page[Worker], error)
	Tenants(context.Context, Query) (Page[Backlog], error)
	UnknownKinds(context.Context, Query) (Page[Backlog], error)
	// Act is given only actions that name what they are for. It returns what it has done, also beside an error.
	Act(context.Context, Action) (Result, error)
}
