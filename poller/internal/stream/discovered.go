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

// NewTable is a change that a feed of all tables has met, of a table that it does not know.
type NewTable struct {
	Name string
	At   time.Time
}

// isNew reports whether a record is of a [NewTable].
func (r *Partition) isNew(c *changerecord.Change) bool {
	return r.Stream.Known != nil && c != nil && c.CommitTime.After(r.from.Time) && !r.Stream.Known[catalog.Fold(c.Table)]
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
