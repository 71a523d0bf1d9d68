package scan

import (
	"context"
	"math/bits"
	"time"

	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	// idlePolls is how many empty polls in a row make a table idle. Each failed probe
	// doubles that, up to maxDoublings times, until one succeeds.
	idlePolls    = 5
	maxDoublings = 6
	// quickShare is the part of a probe's time limit within which a poll counts as quick. A
	// table that takes longer to search stays out of probes, where it would hold up the others.
	quickShare = 5
	// slowProbes is how many probes may take over their plain limit before a table is judged anew.
	// One that was let in during an overload may be what slows them.
	slowProbes = 300
)

// idleness is what decides whether a table leaves its poll to a probe.
type idleness struct {
	emptyPolls, doublings, slowProbes int
	// quick is set if any of the empty polls was. Load and the network only add
	// time, so the quickest says best what the table costs to search.
	quick bool
	// roundTrip is what a query takes that searches nothing, if that had to be found out.
	roundTrip time.Duration
	booked    *probe
}

// wake notes that the table had a row, or could not be read.
func (i *idleness) wake() { i.emptyPolls, i.quick = 0, false }

func (w window) question() tableplan.Question { return tableplan.Question{Plan: w.plan, After: w.Time} }

// poll reads a new window of a table that has no shards, and returns how long to pause.
func (r *Reader) poll(ctx context.Context, w window) (time.Duration, error) {
	if r.Probes == nil {
		return r.sorted(ctx, w)
	}
	if at := r.probed(ctx, w); !at.IsZero() {
		if err := r.Cursor.Flush(ctx, w.Reached(at), 0); err != nil {
			return 0, err
		}
	} else {
		began := time.Now()
		r.idle.emptyPolls++ // until a row comes
		if pause, err := r.sorted(ctx, w); err != nil || pause == 0 {
			r.idle.wake()
			return 0, err
		} else if r.idle.emptyPolls > 0 && !r.idle.quick {
			r.idle.quick = r.wasQuick(ctx, time.Since(began))
		}
	}
	if !r.idle.quick || r.idle.emptyPolls < idlePolls<<r.idle.doublings {
		return r.Table.PollInterval, nil
	}
	w.Position = r.Cursor.Position
	r.idle.booked = r.Probes.book(w.question())
	return max(time.Until(r.idle.booked.due), 0), nil
}

// wasQuick judges an empty poll. If Spanner is far away or overloaded every poll is slow, and
// sharing helps most. So the time of a query that searches nothing is taken off, ever more rarely.
func (r *Reader) wasQuick(ctx context.Context, took time.Duration) bool {
	most, n := probeLimit(r.Table)/quickShare, r.idle.emptyPolls
	if took <= most || n%idlePolls != 0 || bits.OnesCount(uint(n/idlePolls)) != 1 {
		return took <= most
	}
	began := time.Now()
	if _, err := r.Table.Catalog.Now(ctx); err != nil {
		return false // the next poll reports it, if it lasts
	}
	r.idle.roundTrip = time.Since(began)
	return took-r.idle.roundTrip <= most
}

// probed returns a time up to which the booked probe shows a window to be empty, or zero.
// A step that comes before the probe is due has been hurried, and does not wait for it.
func (r *Reader) probed(ctx context.Context, w window) time.Time {
	p := r.idle.booked
	if r.idle.booked = nil; p == nil || time.Now().Before(p.due) {
		return time.Time{}
	}
	began := time.Now()
	at, err := r.Probes.answer(ctx, p, w.question(), probeLimit(r.Table)+2*r.idle.roundTrip)
	if err != nil && ctx.Err() == nil {
		r.Log.DebugContext(ctx, "the query that idle tables share failed, so this one polls for itself", "error", err)
		r.idle = idleness{doublings: min(r.idle.doublings+1, maxDoublings)}
	} else if !at.IsZero() {
		took := time.Since(began)
		if r.idle.doublings, r.idle.roundTrip = 0, min(r.idle.roundTrip, took); took > probeLimit(r.Table) {
			r.idle.slowProbes++
		}
		if r.idle.slowProbes >= slowProbes {
			r.idle = idleness{}
		}
	}
	return at
}
