package run

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

const (
	// minScan is the fewest candidates that a claim looks at. Below that many, even a claim of one takes the oldest.
	minScan = 64
	// missedAfter is how late a tick may be, at the least, before it shows that no receiver ran.
	missedAfter = time.Minute
)

// view is what a receiver learnt at its last look. It never changes.
type view struct {
	clock    store.Clock
	controls store.Controls // of the whole queue
	scopes   store.Scopes
	notice   time.Time
}

func (v *view) limited() bool { return !v.controls.PausedAt.IsZero() || v.controls.Set() }

// finder finds messages to claim. Spanner has no SKIP LOCKED, so it reads without locks, and the claim checks again.
type finder struct {
	Queue
	reads  *pace.Pace
	commit func(ctx context.Context, what string, messages int, f store.Func) error
	rules  Rules
	poll   time.Duration

	latest atomic.Pointer[view]
	floors atomic.Pointer[store.Floors]
	// raiseAt is when the floors are next to be raised, in Unix seconds. raiseFailed is for whoever then does it.
	raiseAt     atomic.Int64
	raiseFailed atomic.Bool

	// servingLanes says that lanes are being served, and freed that messages have been settled since the last claim.
	servingLanes, freed atomic.Bool

	// The rest is for one claim at a time.
	scanner      store.Scanner
	startedAt    store.Clock
	lanes        claim.Lanes
	lanesSavedAt time.Time
	// prefetched are the candidates that were found beside the last claim's transaction.
	prefetched []*claim.Entry
	// The more the last claim parked, the further the next one looks.
	parked int
	// maintained says that the last look did maintenance, and skipped that the last plan left out its parkings.
	maintained, skipped bool
}

// candidates returns due messages, and whether there may be more.
func (f *finder) candidates(ctx context.Context, wanted int, backToBack bool) ([]*claim.Entry, bool, error) {
	found, limit := f.prefetched, max(wanted, minScan, 2*f.parked)
	f.prefetched = nil
	if backToBack && 2*len(found) >= limit {
		return found, true, nil
	}
	found, err := f.look(ctx, limit)
	return found, len(found) >= limit, err
}

// look returns about limit candidates, renews the view, and does whatever maintenance is due.
func (f *finder) look(ctx context.Context, limit int) ([]*claim.Entry, error) {
	if f.startedAt.Read.IsZero() {
		if err := f.reads.Try(ctx, f.start); err != nil {
			return nil, err
		}
	}
	found, err := f.scanner.Scan(ctx, limit, f.startedAt, *f.floors.Load())
	f.ring(found.Rung) // no later scan reports these again
	if err != nil {
		return nil, err
	}
	v := &view{found.Clock, f.latest.Load().controls, f.latest.Load().scopes, found.Notice}
	if !v.notice.Equal(f.latest.Load().notice) {
		err = f.reads.Try(ctx, func(ctx context.Context) (err error) {
			v.scopes, err = f.Store.Latest().AllControls(ctx)
			v.controls = v.scopes[""]
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	f.latest.Store(v)
	if f.maintained = len(found.Maintenance) > 0; f.maintained {
		err = f.maintain(ctx, found.Maintenance, v.clock.Read)
	}
	return found.Messages, err
}

func (f *finder) start(ctx context.Context) error {
	clock, err := f.Store.Now(ctx)
	if err == nil && f.floors.Load() == nil {
		var floors store.Floors
		floors, _, err = f.Store.Latest().Floors(ctx)
		f.floors.CompareAndSwap(nil, &floors)
	}
	if err == nil {
		f.startedAt = clock
	}
	return err
}

// raiseFloors does so if it is time. A failure only makes reads slower, and what causes it fails claims too.
func (f *finder) raiseFloors(ctx context.Context) {
	due, now := f.raiseAt.Load(), time.Now()
	if now.Unix() < due || !f.raiseAt.CompareAndSwap(due, now.Add(store.FloorPeriod).Unix()) {
		return
	}
	floors, err := f.Store.RaiseFloors(ctx, store.FloorPeriod, f.raiseFailed.Load())
	f.raiseFailed.Store(err != nil)
	if len(floors) > 0 {
		f.floors.Store(&floors)
	}
}

func (f *finder) maintain(ctx context.Context, due []*claim.Entry, now time.Time) error {
	// Any running receiver would have sent a tick within two looks, and so by now, or before this one started.
	looks := max(2*f.poll, 2*time.Second)
	missedBefore := now.Add(-max(missedAfter, looks))
	if started := f.startedAt.Read.Add(-looks); started.After(missedBefore) {
		missedBefore = started
	}
	var skipped []string
	err := f.commit(ctx, "maintain", len(due), func(ctx context.Context, tx *store.Tx) (err error) {
		skipped, err = tx.Maintain(ctx, due, now, f.Fire(ctx, now, missedBefore))
		return err
	})
	for i := 0; i < len(skipped) && err == nil; i++ {
		f.Log.WarnContext(ctx, "a message from SQL or a schedule was skipped, since its key was taken", "key",
			skipped[i])
	}
	return err
}

// plan reads the fronts of the candidates' groups, and chooses.
func (f *finder) plan(ctx context.Context, candidates []*claim.Entry, b claim.Budget) (claim.Plan, error) {
	asked, known := claim.FrontsToRead(candidates, b)
	fronts, err := f.fronts(ctx, asked)
	maps.Copy(known, fronts)
	return claim.Choose(candidates, known, b, f.rules.suspect), err
}

func (f *finder) fronts(
	ctx context.Context, asked map[string]claim.Front,
) (fronts map[string][]*claim.Entry, err error) {
	if len(asked) > 0 {
		err = f.reads.Try(ctx, func(ctx context.Context) (err error) {
			fronts, err = f.Store.Latest().Fronts(ctx, asked)
			return err
		})
	}
	return fronts, err
}

// skipBlockers plans anew with the messages behind the few long groups that take up a plan's candidates.
// Every other time that it finds some it leaves the parking out, so that neither holds the other up for long.
func (f *finder) skipBlockers(ctx context.Context, p claim.Plan, candidates []*claim.Entry, b claim.Budget) claim.Plan {
	groups := p.Blockers(len(candidates))
	if groups == nil || len(p.Runs) > b.Messages/2 {
		return p
	}
	var behind []*claim.Entry
	err := f.reads.Try(ctx, func(ctx context.Context) (err error) {
		behind, err = f.scanner.Skip(ctx, groups, max(b.Messages, minScan))
		return err
	})
	wider := p
	if err == nil && len(behind) > 0 {
		wider, err = f.plan(ctx, slices.Concat(candidates, behind), b)
		if f.skipped = !f.skipped; f.skipped {
			wider.Parkings, wider.Stale = nil, true
		}
	}
	if err != nil {
		f.Log.WarnContext(ctx, "could not look past a long group, so the messages behind it wait", "error", err)
		return p
	}
	return wider
}

// prefetch looks for the next claim's candidates while this one's transaction is on its way. That takes one of
// three round trips off the path of a backlog, at no extra call. If it fails, the next claim looks for itself.
func (f *finder) prefetch(ctx context.Context, p claim.Plan, limit int) {
	planned := map[string]bool{}
	for _, e := range slices.Concat(p.Runs...) {
		planned[e.Key] = true
	}
	found, _ := f.look(ctx, limit)
	f.prefetched = slices.DeleteFunc(found, func(e *claim.Entry) bool { return planned[e.Key] })
}
