package admin

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	sampleEvery = time.Second
	shareEvery  = 2 * time.Second
	keptSamples = 120
)

// Table is this process's work on one table.
type Table struct {
	Name string
	// Rows counts what the process has sent or written since it began.
	Rows int64
	// Lag is how far behind the table this process is.
	Lag time.Duration
	// State is a word or two, such as "backfilling". Empty means "running".
	State string
	// Standby marks a table that other replicas work on.
	Standby bool
	// LastError must hold no row data and no key.
	LastError string
	// LastErrorTime is when that was. Zero means that it goes on.
	LastErrorTime time.Time
}

// Shared is the stored state that all replicas see.
type Shared struct {
	// Source says where changes come from, such as "scan".
	Source   string        `json:"source"`
	Tables   []SharedTable `json:"tables"`
	Replicas []Replica     `json:"replicas"`
	Queues   []Queue       `json:"queues"`
}

// SharedTable is a table's stored state.
type SharedTable struct {
	Name       string   `json:"name"`
	LagSeconds float64  `json:"lag_seconds"`
	Owners     []string `json:"owners"`
	Rejected   int64    `json:"rejected"`
	Gaps       int      `json:"gaps"`
}

// Replica is a live process of the feed, and how many units it owns.
type Replica struct {
	Name  string `json:"name"`
	Units int    `json:"units"`
}

// Queue is the depth of a queue.
type Queue struct {
	Name             string  `json:"name"`
	Due              int64   `json:"due"`
	Delayed          int64   `json:"delayed"`
	Blocked          int64   `json:"blocked"`
	InFlight         int64   `json:"in_flight"`
	Dead             int64   `json:"dead"`
	OldestDueSeconds float64 `json:"oldest_due_seconds"`
}

// view is what the page is sent.
type view struct {
	Title       string      `json:"title"`
	Version     string      `json:"version"`
	Tables      []tableView `json:"tables"`
	Shared      Shared      `json:"shared"`
	SharedError string      `json:"shared_error"`
}

type tableView struct {
	Name      string    `json:"name"`
	Rows      int64     `json:"rows"`
	State     string    `json:"state"`
	Standby   bool      `json:"standby"`
	Lags      []float64 `json:"lags"`  // seconds, oldest first
	Rates     []float64 `json:"rates"` // rows a second
	Failing   bool      `json:"failing"`
	LastError string    `json:"last_error"` // stays after the table has recovered
	ErrorTime time.Time `json:"error_time,omitzero"`
}

// board keeps the recent past, so that a page just opened has a chart to show.
type board struct {
	mu        sync.Mutex
	sampled   time.Time
	tables    map[string]tableView
	shared    Shared
	sharedErr string
}

func (b *board) sample(now time.Time, tables []Table) {
	b.mu.Lock()
	defer b.mu.Unlock()
	next := make(map[string]tableView, len(tables))
	for _, t := range tables {
		v, seen := b.tables[t.Name]
		var rate float64
		if elapsed := now.Sub(b.sampled); seen && elapsed > 0 {
			rate = float64(max(t.Rows-v.Rows, 0)) / elapsed.Seconds()
		}
		if at := cmp.Or(t.LastErrorTime, now); t.LastError != "" && !at.Equal(v.ErrorTime) {
			v.LastError, v.ErrorTime, v.Failing = t.LastError, at, true
		} else if t.LastError == "" || t.Rows != v.Rows || now.Sub(at) > t.Lag+sampleEvery {
			v.Failing = false // rows have moved since the error, or the position has passed it
		}
		v.Name, v.Rows, v.State, v.Standby = t.Name, t.Rows, t.State, t.Standby
		v.Lags, v.Rates = push(v.Lags, t.Lag.Seconds()), push(v.Rates, rate)
		next[t.Name] = v
	}
	b.tables, b.sampled = next, now
}

// push never writes to an element that an earlier view may be reading.
func push(samples []float64, v float64) []float64 {
	return append(samples[max(len(samples)-keptSamples+1, 0):], v)
}

// share keeps the last good state beside an error.
func (b *board) share(shared Shared, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err != nil {
		b.sharedErr = err.Error()
		return
	}
	b.shared, b.sharedErr = shared, ""
}

func (b *board) view() view {
	b.mu.Lock()
	defer b.mu.Unlock()
	v := view{Shared: b.shared, SharedError: b.sharedErr}
	for _, name := range slices.Sorted(maps.Keys(b.tables)) {
		v.Tables = append(v.Tables, b.tables[name])
	}
	return v
}
