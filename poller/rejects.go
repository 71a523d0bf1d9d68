package poller

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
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
	// All picks the rows of every table, if neither of those is set.
	All bool
	// Key leaves out the rows whose [Reject.Key] does not contain it, in upper or lower case.
	Key string
	// AsOf, if set, keeps a dismissal or a resend from the rows that were rejected later: see [RejectPage.Time].
	AsOf time.Time
}

// Rejects returns up to limit rejected rows, and at most 1,000, by table and then by ID. They are those
// that follow after, of which only the Table and the ID count: the zero value begins at the first,
// and a table with no ID at that table's first. An empty page is the end.
func (f Feed) Rejects(ctx context.Context, after Reject, limit int) ([]Reject, error) {
	page, err := f.store().RejectsAfter(ctx, state.Reject{Table: catalog.Fold(after.Table), ID: after.ID}, min(max(limit, 1), maxListedRejects))
	if err != nil || len(page) == 0 {
		return nil, err
	}
	view, err := f.store().Names(ctx, page[0].Table, page[len(page)-1].Table)
	if err != nil {
		return nil, err
	}
	return rejectsOf(view, page), nil
}

// RejectPage is a part of the rejected rows that a filter picks.
type RejectPage struct {
	Rejects []Reject
	// More is set if rows follow these.
	More bool
	// Total counts the rows of all pages, as they were at Time by Spanner's clock.
	Total int
	Time  time.Time
}

// LatestRejects returns up to limit of the rows that a filter picks, and at most 1,000, the last committed first.
// They follow the CommitTime and the ID of after, unless that is zero. Each call reads all the feed's rejected rows.
func (f Feed) LatestRejects(ctx context.Context, filter RejectFilter, after Reject, limit int) (RejectPage, error) {
	limit = min(max(limit, 1), maxListedRejects)
	previous := state.Reject{ID: after.ID, CommitTime: after.CommitTime}
	var page RejectPage
	var latest []state.Reject
	var err error
	page.Time, err = f.store().EachReject(ctx, func(r state.Reject) {
		if !filter.picks(r) {
			return
		}
		page.Total++
		if after.ID == "" || latestFirst(r, previous) > 0 {
			i, _ := slices.BinarySearchFunc(latest, r, latestFirst)
			latest = slices.Insert(latest, i, r)
			page.More = len(latest) > limit
			latest = latest[:min(len(latest), limit)]
		}
	})
	if err != nil || len(latest) == 0 {
		return page, err
	}
	byTable := func(a, b state.Reject) int { return cmp.Compare(a.Table, b.Table) }
	view, err := f.store().Names(ctx, slices.MinFunc(latest, byTable).Table, slices.MaxFunc(latest, byTable).Table)
	if err == nil {
		page.Rejects = rejectsOf(view, latest)
	}
	return page, err
}

func latestFirst(a, b state.Reject) int {
	return cmp.Or(b.CommitTime.Compare(a.CommitTime), cmp.Compare(a.ID, b.ID))
}

func rejectsOf(view *state.View, stored []state.Reject) (rejects []Reject) {
	for _, r := range stored {
		rejects = append(rejects, Reject{Table: view.Name(r.Table), ID: r.ID, Key: r.KeyText, CommitTime: r.CommitTime, Reason: r.Reason})
	}
	return rejects
}

// Dismiss forgets rejected rows without sending them, and returns how many.
func (f Feed) Dismiss(ctx context.Context, filter RejectFilter) (dismissed int, err error) {
	err = f.eachRejects(ctx, filter, func(rejects []state.Reject) error {
		err := f.store().Dismiss(ctx, rejects)
		if err == nil {
			dismissed += len(rejects)
		}
		return err
	})
	return dismissed, err
}

// ErrStillRejected is returned by a resend that has tried every row, and left some on record.
var ErrStillRejected = resend.ErrRefused

// Resent says what a resend has made of rejected rows.
type Resent struct {
	Sent int
	// Outdated rows of a scan have since been written again or deleted, so nothing was sent.
	// Rows that shaping now drops count here too.
	Outdated int
	// Refused rows stay on record. Refusals has the first ten, with their new reasons.
	Refused  int
	Refusals []Reject
}

// Resend tries rejected rows again under the present settings, and counts those
// that it cleared. Those that fail again stay on record, and are in the error.
// It never sends a column that the running feed leaves out.
//
// Only a rejected row's key is stored, so Resend reads the row anew. After a scan
// it sends the row if that is unchanged; a later version is the scan's to send.
// After a change stream it sends the row as it is now, as a snapshot or a delete,
// which may overtake changes that the feed has yet to send. For a [TxSink], which
// keeps commit order, such a row stays on record until the feed has caught up.
func (f Feed) Resend(ctx context.Context, filter RejectFilter) (Resent, error) {
	feed, view, err := f.openToSend(ctx)
	if err == nil {
		err = feed.Settings.Check(view)
	}
	if err != nil {
		return Resent{}, err
	}
	var result resend.Result
	err = f.eachRejects(ctx, filter, func(rejects []state.Reject) error {
		chosen, err := choose(feed, rejects[0].Table)
		if err != nil {
			result.Fail(rejects[0].Table, rejects[0], err)
			return nil
		}
		if _, err := feed.Plan(ctx, chosen[0]); err != nil { // it refuses a misspelt column
			return err
		}
		r := resend.Resender{Table: chosen[0], Settings: feed.Settings, Store: feed.Store, Log: f.wiring.log}
		return r.Resend(ctx, rejects, &result)
	})
	resent := Resent{result.Sent, result.Outdated, result.Refused, rejectsOf(view, result.Refusals)}
	return resent, cmp.Or(err, errors.Join(result.Failures...))
}

// eachRejects passes on the chosen rows, in runs of one table.
func (f Feed) eachRejects(ctx context.Context, filter RejectFilter, do func([]state.Reject) error) error {
	const pageSize = 1000
	for after := (state.Reject{}); ; {
		page, err := f.store().RejectsAfter(ctx, after, pageSize)
		if err != nil || len(page) == 0 {
			return err
		}
		page = slices.DeleteFunc(page, func(r state.Reject) bool { return r.Table != page[0].Table })
		after = page[len(page)-1]
		page = slices.DeleteFunc(page, func(r state.Reject) bool { return !filter.picks(r) })
		if len(page) > 0 && !filter.AsOf.IsZero() {
			page, err = f.store().RejectedAt(ctx, filter.AsOf, page)
		}
		if len(page) > 0 && err == nil {
			err = do(page)
		}
		if err != nil {
			return err
		}
	}
}

func (f RejectFilter) picks(r state.Reject) bool {
	if !strings.Contains(strings.ToLower(r.KeyText), strings.ToLower(f.Key)) {
		return false
	}
	if len(f.Tables)+len(f.IDs) == 0 {
		return f.All
	}
	return (len(f.Tables) == 0 || tableplan.ContainsFold(f.Tables, r.Table)) && (len(f.IDs) == 0 || slices.Contains(f.IDs, r.ID))
}
