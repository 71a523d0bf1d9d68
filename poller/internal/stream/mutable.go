package stream

import (
	"context"
	"errors"
	"hash/crc32"
	"slices"
	"time"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/state"
)

// This is what a partition does besides, if its stream has mutable key ranges.

// maxWindow is the longest query. Spanner wants an end, at most 30 minutes ahead.
const maxWindow = 20 * time.Minute

var errMovingIn = errors.New("keys have moved in from a partition that is behind")

// handover ends a query, and then its unit's task.
type handover struct{ state.Handover }

func (*handover) Error() string { return "the partition is to be handed over" }

// moves are the latest keys that came in, until their sources are known to have sent all that went before.
type moves struct {
	at      time.Time
	sources []string
	// tied is set while the record that waits for them has the same time.
	tied bool
}

func (r *Partition) windowEnd(start, now time.Time) time.Time {
	if r.Unit == state.FirstPartition {
		return start.Add(time.Microsecond).Truncate(time.Microsecond)
	}
	return start.Add(min(max(now.Sub(start), 0)+r.Window, maxWindow)).Truncate(time.Microsecond)
}

// endWindow moves to the end of a query that has run its course. The next begins at that
// same time, where the partition may yet end.
func (r *Partition) endWindow(ctx context.Context, end, barrier time.Time) error {
	now, err := r.Stream.Catalog.Now(ctx)
	switch {
	case err != nil:
		return err
	case now.Before(end):
		return errUnfinished
	case end.After(r.moves.at) && !r.mayPass(ctx, false):
		return r.awaitSources(ctx)
	case !barrier.IsZero() && end.After(barrier):
		r.pos = r.pos.Reached(barrier)
	case end.After(r.pos.Latest()):
		r.pos = r.pos.Within(end)
	}
	return r.Cursor.Flush(ctx, r.pos, 0)
}

// view returns the stored state as last seen. Positions only rise, so an old one is safe.
func (r *Partition) view(ctx context.Context) *state.View {
	v, _ := r.Cursor.AwaitView(ctx, func(*state.View) bool { return true }) // it does not wait, so it cannot fail
	return v
}

// announce has the partitions of a start record read, unless they have been.
func (r *Partition) announce(ctx context.Context, s *changerecord.Start) error {
	if r.Unit == state.FirstPartition {
		for _, token := range s.Tokens {
			r.children = append(r.children, state.Unit{UnitID: state.PartitionID(token), Position: state.Position{Time: r.from.Time}})
			if s.Time.After(r.from.Time) {
				r.children[len(r.children)-1].Position = state.Position{}.Within(s.Time)
			}
		}
		return nil
	}
	if view := r.view(ctx); slices.ContainsFunc(s.Tokens, func(token string) bool { return !view.Knows(token) }) {
		return &handover{state.Announce(r.pos, s.Time, s.Tokens)}
	}
	return nil
}

// awaitMoves returns errMovingIn if a record could overtake earlier changes to its rows.
// A start record overtakes nothing, and a source may be waiting to be announced.
func (r *Partition) awaitMoves(ctx context.Context, rec changerecord.Record) error {
	if len(r.moves.sources) > 0 && rec.Start == nil {
		later := rec.Time().After(r.moves.at)
		if (later || rec.Heartbeat != nil || r.tableOf(rec) != nil) && !r.mayPass(ctx, !later && rec.Heartbeat == nil) {
			return errMovingIn
		}
	}
	if m := rec.Move; m != nil && len(m.From) > 0 {
		r.moves = moves{at: m.Time, sources: slices.Concat(r.moves.sources, m.From)}
	}
	return nil
}

func (r *Partition) mayPass(ctx context.Context, tied bool) bool {
	if r.moves.tied = tied; !r.view(ctx).MovedOut(r.Unit, r.moves.sources, r.moves.at, tied) {
		return false
	} else if !tied {
		r.moves = moves{}
	}
	return true
}

// awaitSources stores how far the partition has got, since a source may in turn wait for that, and waits.
func (r *Partition) awaitSources(ctx context.Context) error {
	m := r.moves
	switch {
	case !m.tied:
		r.pos = r.pos.Reached(m.at)
	case !r.pos.Until.Equal(m.at):
		r.pos = r.pos.Within(m.at)
	}
	r.pos.MovingIn = m.tied
	err := r.Cursor.Flush(ctx, r.pos, 0)
	if err == nil {
		_, err = r.Cursor.AwaitView(ctx, func(v *state.View) bool { return v.MovedOut(r.Unit, m.sources, m.at, m.tied) })
	}
	return err
}

// recordNumber tells a record from the others of its transaction. With mutable key ranges a
// sequence is unique only within a partition, so a hash of that goes before it, within JSON's 53 bits.
func (r *Partition) recordNumber(c *changerecord.Change) int {
	if c.Series == "" {
		return int(c.Sequence)
	}
	return int(int64(crc32.ChecksumIEEE([]byte(r.Unit.Part+c.Series)))<<20 + c.Sequence)
}
