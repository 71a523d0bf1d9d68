package poller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/copying"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/problem"
)

// copyCheckpoint is the longest that a feed with a copy goes without storing its positions, which readers wait for.
const copyCheckpoint = 500 * time.Millisecond

func (t Table) isCopy() bool { return Describe(t.Sink, t.Name).Copy != nil }

// withCopyDefaults gives a feed what its copies need to be right: a change stream, which shows
// deletes, and a snapshot. Beside tables whose sinks take events, only the copies get the snapshot.
func (c Config) withCopyDefaults() Config {
	if slices.ContainsFunc(c.Tables, Table.isCopy) {
		c.ChangeStream = cmp.Or(c.ChangeStream, copysink.Stream(c.Feed))
		c.CheckpointInterval = min(c.CheckpointInterval, copyCheckpoint)
		c.Snapshot = c.Snapshot || !slices.ContainsFunc(c.Tables, func(t Table) bool { return !t.isCopy() })
		if c.MissingColumns == Latest { // today's values have no place under an earlier time, and a resync does better
			c.MissingColumns = Exact
		}
	}
	for i, t := range c.Tables {
		if t.isCopy() && t.BatchSize == defaultBatchSize { // a copy pays for each commit, and sees no batches
			c.Tables[i].BatchSize = maxBatchSize
		}
	}
	return c
}

// validateCopy refuses what would make a copy something other than the table's present rows.
func (t Table) validateCopy() error {
	switch {
	case !t.isCopy():
		return nil
	case t.When.Bind != nil:
		return errors.New("a copy has the rows as they are, whatever their changes were: use a filter in place of when")
	case t.PayloadColumn != "" || t.TopicColumn != "":
		return errors.New("a copy takes whole rows into one table: it has no payload column or topic column")
	}
	return nil
}

// owner names the feed to its copies. Feeds of one name and source are two if their states lie apart.
func (w *wiring) owner() string {
	source, state := w.cfg.Source.DatabaseName(), w.cfg.State.DatabaseName()
	if state == source {
		return w.cfg.Feed + "@" + source
	}
	return w.cfg.Feed + "@" + source + "#" + state
}

// targetOf is [Table.target], with the feed's name on the batches for a copy.
func (w *wiring) targetOf(t Table) *delivery.Target {
	target := t.target()
	if send, owner := target.Send, w.owner(); t.isCopy() {
		target.Send = func(ctx context.Context, b delivery.Batch) error {
			b.Feed = owner
			return send(ctx, b)
		}
	}
	return target
}

// copiesOf groups those of a feed's tables that go to copies.
func (w *wiring) copiesOf(f *monitor.Feed) (copies []copying.Copy) {
	for i, planned := range f.Tables {
		entry := w.entries()[min(i, len(w.cfg.Tables))] // the named tables come first
		keeper := Describe(entry.Sink, planned.Name).Copy
		if keeper == nil {
			continue
		}
		n := slices.IndexFunc(copies, func(c copying.Copy) bool { return c.Keeper.Name() == keeper.Name() })
		if n < 0 {
			n, copies = len(copies), append(copies, copying.Copy{Keeper: keeper})
		}
		copies[n].Tables = append(copies[n].Tables, planned)
	}
	return copies
}

// takeOverCopies makes the feed the owner of its copies.
func (w *wiring) takeOverCopies(ctx context.Context, f *monitor.Feed, isNew bool) error {
	for _, c := range w.copiesOf(f) {
		if err := copying.HandOver(ctx, w.owner(), isNew, c); err != nil {
			return fmt.Errorf("take over %s: %w", c.Keeper.Name(), err)
		}
	}
	return nil
}

// checkCopies finds the copies that are another feed's. Whatever else is wrong with one, its sink's own check says.
func (w *wiring) checkCopies(ctx context.Context, f *monitor.Feed) (found []Finding) {
	ctx, cancel := context.WithTimeout(ctx, w.cfg.callTimeout())
	defer cancel()
	for _, c := range w.copiesOf(f) {
		if p, ok := errors.AsType[*problem.Problem](copying.CheckOwner(ctx, w.owner(), c)); ok {
			found = append(found, Finding{Subject: c.Tables[0].Name, Problem: p.What, Fix: p.Fix})
		}
	}
	return found
}
