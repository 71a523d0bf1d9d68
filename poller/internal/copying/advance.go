package copying

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/tableplan"
)

// advance passes the confirmed time on to the copy, and stores how far the copy then is.
func (p *pass) advance(ctx context.Context, next plan) (again bool, err error) {
	step := copysink.Step{Tables: names(p.tables), Through: confirmed(p.view), Sweep: names(next.sweep),
		Recorded: p.status.Refused}
	if slices.ContainsFunc(p.tables, (*tableplan.Table).KeepsSeconds) {
		step.Through, step.Whole = step.Through.Truncate(time.Second), true
	}
	if err := p.recordRefusals(ctx); err != nil {
		return false, err
	}
	if err := p.cfg.Feed.Store.Change(ctx, "spez-resend", p.view, state.NoteEndedResends); err != nil {
		return false, err
	}
	if step.Rejected, err = p.countRejects(ctx, next.sweep); err != nil {
		return false, err
	}
	before := p.status
	p.copy.tried = step.Through
	news := before.Stages && (step.Through.After(before.Through) || step.Rejected != before.Rejected)
	if news || len(step.Sweep)+len(step.Recorded) > 0 {
		err := p.slowly(ctx, func(ctx context.Context) error { return p.copy.Keeper.Advance(ctx, p.cfg.Owner, before, step) })
		if err != nil {
			return false, err
		}
		if p.status, err = p.inspect(ctx); err != nil {
			return false, err
		} else if p.status.Through.Before(before.Through) { // storing that would hide the restore from the next pass
			return false, copysink.ErrStale
		}
	}
	// Whoever waits for the copy must find its rejected rows on record.
	if len(p.status.Refused) > 0 {
		p.copy.status = &p.status
		return true, nil
	}
	through := step.Through
	if p.status.Stages {
		through = p.status.Through
	}
	err = p.putCopied(ctx, func(t *tableplan.Table) state.Copied {
		return state.Copied{Through: through, Filled: p.status.Records[t.Name].Filled || !slices.Contains(p.tables, t)}
	})
	return through.After(before.Through) && through.Before(step.Through), err
}

// putCopied stores how far each of the copy's tables is, for those who wait and so that a restore shows.
func (p *pass) putCopied(ctx context.Context, of func(*tableplan.Table) state.Copied) error {
	seen, copied := p.view.Copied, map[string]state.Copied{}
	maps.Copy(copied, seen)
	for _, t := range p.copy.Tables {
		copied[t.ID] = of(t)
	}
	if p.view.Feed == nil || maps.EqualFunc(copied, seen, state.Copied.Equal) {
		return nil
	}
	p.view.Copied = copied
	defer p.cfg.Advanced()
	return p.cfg.Feed.Store.PutCopied(ctx, seen, copied)
}

func (p *pass) recordRefusals(ctx context.Context) error {
	if len(p.status.Refused) == 0 {
		return nil
	}
	err := p.cfg.Feed.Store.Update(ctx, "spez-reject", func(_ context.Context, tx *store.Tx) error {
		for _, r := range p.status.Refused {
			reject := state.Reject{
				Table: catalog.Fold(r.Table), ID: r.ID, Key: r.Key,
				Reason:     fmt.Sprintf("%.1000s", strings.ToValidUTF8(r.Reason, "?")),
				CommitTime: copysink.TimeOf(r.ID[min(len(r.ID), copysink.RowIDLength):]),
			}
			if plan := p.schema.plans[reject.Table]; plan != nil {
				reject.KeyText = plan.KeyText(r.Key)
			}
			tx.PutReject(reject)
		}
		return nil
	})
	if err == nil {
		p.cfg.Log.ErrorContext(ctx, "a copy could not store some rows, which are now on record as rejected: list them "+
			"with `spez rejects`",
			"copy", p.copy.Keeper.Name(), "rows", len(p.status.Refused))
	}
	return err
}

// countRejects counts the rejected rows of the copy's tables. It first forgets those that a snapshot has since sent
// anew.
func (p *pass) countRejects(ctx context.Context, resynced tableplan.Tables) (total int, err error) {
	counts, err := p.cfg.Feed.Store.CountRejects(ctx)
	if err != nil {
		return 0, err
	}
	for _, t := range p.tables {
		total += counts[t.ID]
		if counts[t.ID] > 0 && slices.Contains(resynced, t) {
			forgotten, err := p.forgetRejects(ctx, t.ID, p.status.Records[t.Name].Since)
			if err != nil {
				return 0, err
			}
			total -= forgotten
		}
	}
	return max(total, 0), nil
}

func (p *pass) forgetRejects(ctx context.Context, table string, before time.Time) (forgotten int, err error) {
	const pageSize = 1000
	for after := (state.Reject{Table: table}); after.Table == table; {
		page, err := p.cfg.Feed.Store.RejectsAfter(ctx, after, pageSize)
		if err != nil || len(page) == 0 {
			return forgotten, err
		}
		after = page[len(page)-1]
		page = slices.DeleteFunc(page, func(r state.Reject) bool { return r.Table != table || !r.CommitTime.Before(before) })
		if len(page) == 0 {
			continue
		}
		if err := p.cfg.Feed.Store.Dismiss(ctx, page); err != nil {
			return forgotten, err
		}
		forgotten += len(page)
	}
	return forgotten, nil
}
