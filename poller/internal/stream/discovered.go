package stream

import (
	"context"
	"time"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// NewTable ends a run of all tables that has learnt of another, before it passes over any of its changes.
type NewTable struct {
	Name string
	// At is when the table changed, or zero if it was found in the present schema.
	At time.Time
}

func (t *NewTable) Error() string { return t.Unwrap().Error() }

func (t *NewTable) Unwrap() error {
	return problem.Fatal("run the feed again", "table %s is new", t.Name)
}

// meet returns a [NewTable] if a record is of a table that a feed of all tables does not know.
func (r *Partition) meet(c *changerecord.Change) error {
	if r.Stream.Known == nil || c == nil || !c.CommitTime.After(r.from.Time) || r.Stream.Known[catalog.Fold(c.Table)] {
		return nil
	}
	return &NewTable{Name: c.Table, At: c.CommitTime}
}

// planGone plans a table that was gone before the run began, as it was at a change.
func planGone(ctx context.Context, t *tableplan.Table, c *changerecord.Change) error {
	if t.Plan() != nil {
		return nil
	}
	plan, err := t.Describe(ctx, c.CommitTime)
	if err == nil {
		t.SetPlan(plan)
	} else if !failure.IsOutage(err) {
		return problem.Fatal("if it exists, grant this account the right to read it; if it was dropped, run `spez switch-source` to do without its last changes",
			"table %s changed at %s, and cannot be described as it was then (%v)", t.Name, c.CommitTime.Format(time.RFC3339Nano), err)
	}
	return err
}
