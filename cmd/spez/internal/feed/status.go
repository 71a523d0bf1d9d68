package feed

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
)

// Status is the stored state of a feed. Its JSON is what `spez status --json`
// prints, so fields are only ever added.
type Status struct {
	Feed string `json:"feed"`
	// Time is when it was read, by Spanner's clock.
	Time     time.Time       `json:"time"`
	Source   string          `json:"source"`
	Tables   []Table         `json:"tables"`
	Replicas []admin.Replica `json:"replicas"`
	Units    []Unit          `json:"units"`
	Rejects  []Reject        `json:"rejects"`
	Queues   []admin.Queue   `json:"queues"`
	Gaps     []Gap           `json:"gaps"`
	// MixedShaping lists the tables that live replicas filter, hash or route in different ways.
	MixedShaping []string `json:"mixed_shaping,omitempty"`
}

// Table sums up the units that read one table.
type Table struct {
	admin.SharedTable
	// Position is the earliest of theirs. It is left out until the table has one.
	Position time.Time `json:"position,omitzero"`
	// State is "not started", "stopped", "backfilling" or "running", or
	// "incomplete" while the table has a gap.
	State string `json:"state"`
	// Destination is what the table is tied to.
	Destination string `json:"destination,omitempty"`
	// BackfillRows of about BackfillTotal existing rows have been read. The total is left out until it is known.
	BackfillRows  int64 `json:"backfill_rows,omitempty"`
	BackfillTotal int64 `json:"backfill_total,omitempty"`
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

// Reject is a row that the sink could never take.
type Reject struct {
	Table      string    `json:"table"`
	ID         string    `json:"id"`
	Key        string    `json:"key"`
	CommitTime time.Time `json:"commit_ts"`
	Reason     string    `json:"reason"`
}

// Gap is a span in which a table's changes may have been missed.
type Gap struct {
	Table  string    `json:"table"`
	From   time.Time `json:"from"`
	To     time.Time `json:"to,omitzero"`
	Reason string    `json:"reason"`
	Unsure bool      `json:"unsure"`
}

// Report reads the feed's stored state and the depth of its queues.
func (f *Feed) Report(ctx context.Context) (Status, error) {
	stored, err := f.Status(ctx)
	if err != nil {
		return Status{}, err
	}
	s := Status{Feed: f.cfg.Settings.FeedName, Time: stored.Time, Source: source(stored.ChangeStream),
		Replicas: []admin.Replica{}, Units: []Unit{}, Rejects: []Reject{}, Gaps: []Gap{}, MixedShaping: stored.MixedShaping}
	if len(stored.Units) == 0 {
		s.Source = source(f.cfg.Settings.ChangeStream) // the feed has never run
	}
	owned := map[string]int{}
	for _, u := range stored.Units {
		owned[u.Owner]++
		s.Units = append(s.Units, Unit{u.Table, string(u.Kind), u.Name, u.Owner, u.Position, u.Lag.Seconds(), u.Backfilling, u.Waiting})
	}
	for _, name := range stored.Replicas {
		s.Replicas = append(s.Replicas, admin.Replica{Name: name, Units: owned[name]})
	}
	for _, r := range stored.Rejects {
		s.Rejects = append(s.Rejects, Reject{r.Table, r.ID, r.Key, r.CommitTime, r.Reason})
	}
	gaps := map[string]int{}
	for _, g := range stored.Gaps {
		s.Gaps = append(s.Gaps, Gap(g))
		gaps[g.Table]++
	}
	for _, name := range f.reported(stored) {
		t := summarize(name, nil)
		if slices.Contains(stored.Tables, t.Name) {
			t = summarize(t.Name, s.Units)
		}
		t.Destination = stored.Destinations[t.Name]
		t.BackfillRows, t.BackfillTotal = stored.Backfills[t.Name].Rows, stored.Backfills[t.Name].Total
		if t.Rejected, t.Gaps = int64(stored.Rejected[t.Name]), gaps[t.Name]; t.Gaps > 0 {
			t.State = "incomplete"
		}
		s.Tables = append(s.Tables, t)
	}
	s.Queues, err = f.depths(ctx)
	return s, err
}

// reported returns the configured tables, with those that the feed has found in place of "*".
func (f *Feed) reported(stored poller.Status) (names []string) {
	for _, t := range f.cfg.Settings.Tables {
		if t.Name != config.AllTables || len(stored.Tables) == 0 {
			names = append(names, t.Name)
		}
	}
	for _, name := range stored.Tables {
		if f.cfg.Settings.HasAllTables() && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

func source(changeStream string) string {
	if changeStream == "" {
		return "scan"
	}
	return "change stream " + changeStream
}

// summarize takes the worst of a table's units. A unit with no table is part of
// a change stream, and so of every table.
func summarize(name string, units []Unit) Table {
	t := Table{SharedTable: admin.SharedTable{Name: name, Owners: []string{}}, State: "not started"}
	units = slices.DeleteFunc(slices.Clone(units), func(u Unit) bool { return u.Table != "" && u.Table != name })
	if len(units) == 0 {
		return t
	}
	t.State, t.Position = "running", units[0].Position
	for _, u := range units {
		t.LagSeconds = max(t.LagSeconds, u.LagSeconds)
		if u.Position.Before(t.Position) {
			t.Position = u.Position
		}
		if u.Backfilling {
			t.State = "backfilling"
		}
		if u.Owner != "" && !slices.Contains(t.Owners, u.Owner) {
			t.Owners = append(t.Owners, u.Owner)
		}
	}
	if slices.Sort(t.Owners); len(t.Owners) == 0 {
		t.State = "stopped"
	}
	return t
}

func (f *Feed) depths(ctx context.Context) ([]admin.Queue, error) {
	depths := []admin.Queue{}
	for _, q := range f.queues {
		s, err := q.Stats(ctx)
		if err != nil {
			return nil, err
		}
		depths = append(depths, Depth(q.Name(), s))
	}
	return depths, nil
}

// Depth returns a queue's counts as the commands and the status page show them.
func Depth(name string, s queue.Stats) admin.Queue {
	return admin.Queue{Name: name, Due: s.Due, Delayed: s.Delayed, Blocked: s.Blocked,
		InFlight: s.InFlight, Dead: s.Dead, OldestDueSeconds: s.OldestDue.Seconds()}
}

// Page returns what the status page shows of the feed. It passes on no key.
func (f *Feed) Page() admin.Config {
	return admin.Config{Title: "feed " + f.cfg.Settings.FeedName, Local: f.local, Shared: func(ctx context.Context) (admin.Shared, error) {
		s, err := f.Report(ctx)
		shared := admin.Shared{Source: s.Source, Replicas: s.Replicas, Queues: s.Queues}
		for _, t := range s.Tables {
			shared.Tables = append(shared.Tables, t.SharedTable)
		}
		return shared, err
	}}
}

func (f *Feed) local() (tables []admin.Table) {
	for _, p := range f.Progress() {
		t := admin.Table{Name: p.Table, Rows: p.Rows, Lag: p.Lag, Standby: p.Units == 0, LastError: p.LastError, LastErrorTime: p.LastErrorTime}
		if p.Backfilling {
			t.State = "backfilling"
		} else if p.Gaps > 0 {
			t.State = "incomplete"
		}
		tables = append(tables, t)
	}
	return tables
}

// Backfill returns a function that describes the backfills in progress, or
// returns "" if there are none. The function is for one goroutine.
func (f *Feed) Backfill() func() string {
	since, before := time.Now(), map[string]int64{}
	return func() string {
		all := f.Progress()
		line := describeBackfill(all, before, time.Since(since))
		since = time.Now()
		for _, p := range all {
			before[p.Table] = p.Rows
		}
		return line
	}
}

func describeBackfill(all []poller.Progress, before map[string]int64, elapsed time.Duration) string {
	var names []string
	var rows, bytes, fresh, read, total int64
	measured := true
	for _, p := range all {
		if p.Backfilling {
			read, total, measured = read+p.Backfill.Rows, total+p.Backfill.Total, measured && p.Backfill.Total > 0
			names, rows, bytes, fresh = append(names, p.Table), rows+p.Rows, bytes+p.Bytes, fresh+p.Rows-before[p.Table]
		}
	}
	what := strings.Join(names, ", ")
	switch {
	case len(names) == 0:
		return ""
	case len(names) > 3:
		what = fmt.Sprint(len(names), " tables")
	}
	if measured {
		what += " (" + Share(read, total) + ")"
	}
	return fmt.Sprintf("backfilling %s: %d rows, %.1f MB, %.0f rows/s", what, rows, float64(bytes)/1e6, float64(fresh)/elapsed.Seconds())
}

// Share words how far a backfill has got against its estimated total.
func Share(rows, total int64) string {
	return fmt.Sprintf("%d%% of about %d rows", min(100*rows/total, 99), total)
}

// Summary words a preview's counts.
func Summary(v poller.Preview) string {
	return fmt.Sprintf("of the first %d rows, %d would be sent, %d dropped and %d rejected", v.Rows, v.Sent, v.Rows-v.Sent-v.Rejected, v.Rejected)
}
