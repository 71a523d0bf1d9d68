package stream

import (
	"context"
	"hash/crc32"
	"slices"
	"time"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/state"
)

// This is what a partition does besides, if its stream has mutable key ranges.

// These bound how far past the present a query reaches. It must last until a heartbeat, which
// alone moves a quiet partition on, and Spanner wants an end at most 30 minutes ahead.
const (
	minWindow = 2 * Heartbeat
	maxWindow = 20 * time.Minute
)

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
	return state.Later(start, now).Add(min(max(r.Window, minWindow), maxWindow)).Truncate(time.Microsecond)
}

// endWindow follows a query that has run its course. The position stays at the last record or heartbeat:
// a query can end without the partition's end record, and Spanner refuses a start beyond that.
func (r *Partition) endWindow(ctx context.Context, end time.Time) error {
	now, err := r.Stream.Catalog.Now(ctx)
	if err == nil && now.Before(end) {
		return errUnfinished
	}
	return err
}

// view returns the stored state as last seen. Positions only rise, so an old one is safe.
func (r *Partition) view(ctx context.Context) *state.View {
	v, _ := r.Cursor.AwaitView(ctx, func(*state.View) bool { return true }) // it does not wait, so it cannot fail
	return v
}

// noteFirst notes the partitions that the query for the first ones has named.
func (r *Partition) noteFirst(s *changerecord.Start) {
	pos := state.Position{Time: r.from.Time}
	if s.Time.After(r.from.Time) {
		pos = state.Position{}.Within(s.Time)
	}
	for _, token := range s.Tokens {
		r.children = append(r.children, state.Unit{UnitID: state.PartitionID(token), Position: pos})
	}
}

func (r *Partition) knowsAll(ctx context.Context, tokens []string) bool {
	view := r.view(ctx)
	return !slices.ContainsFunc(tokens, func(token string) bool { return !view.Knows(token) })
}

// awaitsMoves reports whether a record could overtake earlier changes to its rows.
// A start record overtakes nothing, and a source may be waiting to be announced.
func (r *Partition) awaitsMoves(ctx context.Context, rec changerecord.Record) bool {
	if len(r.moves.sources) > 0 && rec.Start == nil {
		later := rec.Time().After(r.moves.at)
		sends := r.tableOf(rec) != nil || r.touchesDocuments(rec)
		if (later || rec.Heartbeat != nil || sends) && !r.mayPass(ctx, !later && rec.Heartbeat == nil) {
			return true
		}
	}
	if m := rec.Move; m != nil && len(m.From) > 0 {
		r.moves = moves{at: m.Time, sources: slices.Concat(r.moves.sources, m.From)}
	}
	return false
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
	series, number := c.Number()
	if series == "" {
		return int(number)
	}
	return int(int64(crc32.ChecksumIEEE([]byte(r.Unit.Part+series)))<<20 + number)
}
