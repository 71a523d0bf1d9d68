package poller

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/resend"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Reject is a change that could not be encoded, or that the sink can never take.
// It was recorded before the position passed it, and stays on record until it is
// resent or dismissed.
type Reject struct {
	Table string
	// ID is the ID that its event would have had.
	ID string
	// Key is the row's key, as in ID=7. It is row data.
	Key        string
	CommitTime time.Time
	Reason     string
}

// RejectFilter picks rejected rows. The zero value picks none, so that an empty
// list of IDs dismisses nothing.
type RejectFilter struct {
	// Tables and IDs pick rows. Where both are set, a row must match both.
	Tables, IDs []string
	// All picks the rows of all configured tables, or for a [Feed] of every table, if neither of those is set.
	All bool
}

// Rejects returns up to limit rejected rows, and at most 1,000, by table and then by ID. They are those
// that follow after, of which only the Table and the ID count: the zero value begins at the first,
// and a table with no ID at that table's first. An empty page is the end.
func (f Feed) Rejects(ctx context.Context, after Reject, limit int) ([]Reject, error) {
	page, err := f.store().RejectsAfter(ctx, state.Reject{Table: catalog.Fold(after.Table), ID: after.ID}, min(max(limit, 1), maxListedRejects))
	if err != nil || len(page) == 0 {
		return nil, err
	}
	view, err := f.store().Histories(ctx, page[0].Table, page[len(page)-1].Table)
	if err != nil {
		return nil, err
	}
	return rejectsOf(view, page), nil
}

func rejectsOf(view *state.View, stored []state.Reject) (rejects []Reject) {
	for _, r := range stored {
		rejects = append(rejects, Reject{Table: view.Name(r.Table), ID: r.ID, Key: r.KeyText, CommitTime: r.CommitTime, Reason: r.Reason})
	}
	return rejects
}

// Dismiss forgets rejected rows without sending them, and returns how many.
func (p *Poller) Dismiss(ctx context.Context, f RejectFilter) (int, error) {
	return dismiss(ctx, p.feed.Store, func(r state.Reject) bool { return p.picks(f, r) })
}

// Dismiss is like [Poller.Dismiss]. [RejectFilter.All] picks the rows of every table.
func (f Feed) Dismiss(ctx context.Context, filter RejectFilter) (int, error) {
	return dismiss(ctx, f.store(), filter.picks)
}

func dismiss(ctx context.Context, store state.Store, picks func(state.Reject) bool) (dismissed int, err error) {
	err = eachRejects(ctx, store, picks, func(rejects []state.Reject) error {
		err := store.Update(ctx, "spez-dismiss", func(_ context.Context, tx *state.Tx) error {
			for _, r := range rejects {
				tx.DeleteReject(r)
			}
			return nil
		})
		if err == nil {
			dismissed += len(rejects)
		}
		return err
	})
	return dismissed, err
}

// Resend tries rejected rows again under the present settings, and returns how
// many it cleared. Those that fail again stay on record, and are in the error.
// It never sends a column that the running feed leaves out.
//
// Only a rejected row's key is stored, so Resend reads the row anew. After a scan
// it sends the row if that is unchanged; a later version is the scan's to send.
// After a change stream it sends the row as it is now, as a snapshot or a delete,
// which may overtake changes that the feed has yet to send.
func (p *Poller) Resend(ctx context.Context, f RejectFilter) (int, error) {
	r, err := p.ResendReport(ctx, f)
	return r.Sent + r.Outdated, err
}

// Resent counts the rejected rows that a resend cleared.
type Resent struct {
	Sent int
	// Outdated rows of a scan have since been written again or deleted, so nothing was sent.
	// Rows that shaping now drops count here too.
	Outdated int
}

// ResendReport is [Poller.Resend], with the rows that were sent counted apart.
func (p *Poller) ResendReport(ctx context.Context, f RejectFilter) (_ Resent, err error) {
	if err := p.requireSinks(); err != nil {
		return Resent{}, err
	}
	if p, err = p.expanded(ctx); err != nil {
		return Resent{}, err
	}
	view, err := p.feed.Store.View(ctx)
	if err == nil {
		err = p.feed.Settings.Check(view)
	}
	if err != nil {
		return Resent{}, err
	}
	var result resend.Result
	err = eachRejects(ctx, p.feed.Store, func(r state.Reject) bool { return p.picks(f, r) }, func(rejects []state.Reject) error {
		chosen, err := p.choose(rejects[0].Table)
		if err != nil {
			result.Fail(rejects[0].Table, rejects[0], err)
			return nil
		}
		t, r := chosen[0], resend.Resender{Store: p.feed.Store, Log: p.log}
		if _, err := p.feed.Plan(ctx, t); err != nil { // it refuses a misspelt column
			return err
		}
		if r.Plan, err = resend.Plan(ctx, t, view.History[t.ID], catalog.Latest); err != nil {
			return err
		}
		return r.Resend(ctx, rejects, &result)
	})
	return Resent{Sent: result.Sent, Outdated: result.Outdated}, errors.Join(append(result.Failures, err)...)
}

// eachRejects passes on the chosen rows, in runs of one table.
func eachRejects(ctx context.Context, store state.Store, picks func(state.Reject) bool, do func([]state.Reject) error) error {
	const pageSize = 1000
	for after := (state.Reject{}); ; {
		page, err := store.RejectsAfter(ctx, after, pageSize)
		if err != nil || len(page) == 0 {
			return err
		}
		page = slices.DeleteFunc(page, func(r state.Reject) bool { return r.Table != page[0].Table })
		after = page[len(page)-1]
		if page = slices.DeleteFunc(page, func(r state.Reject) bool { return !picks(r) }); len(page) > 0 {
			if err := do(page); err != nil {
				return err
			}
		}
	}
}

func (p *Poller) picks(f RejectFilter, r state.Reject) bool {
	return f.picks(r) && (len(f.Tables)+len(f.IDs) > 0 || p.all != nil || p.feed.Tables.Find(r.Table) != nil)
}

func (f RejectFilter) picks(r state.Reject) bool {
	if len(f.Tables)+len(f.IDs) == 0 {
		return f.All
	}
	return (len(f.Tables) == 0 || tableplan.ContainsFold(f.Tables, r.Table)) && (len(f.IDs) == 0 || slices.Contains(f.IDs, r.ID))
}
