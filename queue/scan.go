package queue

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/pace"
)

// clock follows Spanner's time with the host's monotonic clock, so that a
// host's wall clock decides nothing.
type clock struct {
	spanner time.Time // the timestamp of a strong read
	// local is from before that read, so the estimate errs late: a lease never
	// ends sooner in Spanner than its holder believes.
	local time.Time
}

func (c clock) at(local time.Time) time.Time { return c.spanner.Add(local.Sub(c.local)) }

// now asks Spanner for the time.
func (q *Queue) now(ctx context.Context) (clock, error) {
	c, tx := clock{local: time.Now()}, q.client.Single()
	_, err := q.table.read(ctx, tx, primaryKey(""), []string{formatColumn}, spanner.ReadOptions{})
	if err == nil {
		c.spanner, err = tx.Timestamp()
	}
	return c, err
}

// scanned lists the states in which messages fall due, in index order. A
// section is one shard of one of them.
var scanned = [...]string{claimed, ready, waiting}

const (
	sections = len(scanned) * shards
	// slack is how far behind its floor a timed section is read, which spares a
	// slightly late commit the wait for a sweep.
	slack = time.Second
	// Sweeps take about a fiftieth of a receiver's time, within these bounds. The
	// upper one gives way to sweeps so slow that they would take over a tenth.
	sweepSpacing, slowSweepSpacing = 50, 10
	minSweep, maxSweep             = time.Second, time.Minute
)

// scanner finds due messages with read-only reads, which block no sender.
//
// Spanner steps over deleted index entries until it compacts them, so each
// section has a floor below which it is not read. For ready messages the floor
// is exact: what a read did not see commits after it. A timed message can land
// below its floor, through a slow commit or a sender's slow clock, so now and
// then a sweep reads the timed sections from their start.
type scanner struct {
	q       *Queue
	reads   pace.Pace
	clock   clock
	floors  [sections]time.Time
	next    int // the section to start at; it rotates, so that none starves
	sweepAt time.Time
	// failed makes the next scan read one section at a time. Each then keeps the floor
	// that it gains, so a sweep that is too slow for one call still comes to an end.
	failed bool
}

// scan returns up to limit due messages, longest due first.
func (s *scanner) scan(ctx context.Context, limit int) (found []*row, err error) {
	if s.clock.local.IsZero() {
		err = s.reads.Try(ctx, func(ctx context.Context) (err error) {
			s.clock, err = s.q.now(ctx)
			return err
		})
		if err != nil {
			s.clock = clock{}
			return nil, err
		}
	}
	if began := time.Now(); !began.Before(s.sweepAt) {
		defer func() {
			took := time.Since(began)
			s.sweepAt = time.Now().Add(min(max(sweepSpacing*took, minSweep), max(maxSweep, slowSweepSpacing*took)))
		}()
		for i := range s.floors {
			if scanned[i/shards] != ready {
				s.floors[i] = time.Time{}
			}
		}
	}
	spans := s.spans()
	s.next, s.failed = 0, false
	for _, span := range spans {
		if span[0] == span[1] || len(found) == limit {
			continue
		}
		err := s.reads.Try(ctx, func(ctx context.Context) error {
			rows, err := s.read(ctx, span[0], span[1], limit-len(found))
			found = append(found, rows...)
			return err
		})
		if s.failed = err != nil; s.failed {
			return nil, err
		}
	}
	slices.SortFunc(found, func(a, b *row) int {
		if c := a.dueSince().Compare(b.dueSince()); c != 0 {
			return c
		}
		return sendOrder(a, b)
	})
	return found, nil
}

// spans returns the runs of sections that a scan reads, one call for each.
func (s *scanner) spans() (spans [][2]int) {
	switch {
	case s.failed:
		for i := range sections {
			spans = append(spans, [2]int{i, i + 1})
		}
		return spans
	case s.next > 0: // there is a backlog, so one section may well be enough
		return [][2]int{{s.next, s.next + 1}, {s.next + 1, sections}, {0, s.next}}
	}
	return [][2]int{{0, sections}}
}

// read reads the sections from first up to end, and raises their floors.
func (s *scanner) read(ctx context.Context, first, end, limit int) ([]*row, error) {
	local, tx := time.Now(), s.q.client.Single()
	horizon := s.clock.at(local)
	var ranges []spanner.KeySet
	for i := first; i < end; i++ {
		ranges = append(ranges, s.keyRange(i, horizon))
	}
	opts := spanner.ReadOptions{Index: s.q.table.byState, Limit: limit, RequestTag: "spez-queue-scan"}
	rows, err := s.q.table.read(ctx, tx, spanner.KeySets(ranges...), stateIndexColumns, opts)
	if err != nil {
		return nil, err
	}
	readAt, err := tx.Timestamp()
	if err != nil {
		return nil, err
	}
	s.clock = clock{spanner: readAt, local: local}
	if len(rows) == limit { // the sections after the last row's were not reached
		end = sectionOf(rows[limit-1]) + 1
		s.next = end % sections
	}
	for i := first; i < end; i++ {
		s.floors[i] = readAt
		if scanned[i/shards] != ready && horizon.Before(readAt) {
			s.floors[i] = horizon
		}
	}
	// What was seen may go unclaimed, so it has to stay above the floor.
	for _, r := range rows {
		if floor := &s.floors[sectionOf(r)]; r.dueSince().Before(*floor) {
			*floor = r.dueSince()
		}
	}
	return slices.DeleteFunc(rows, func(r *row) bool { return !r.due(readAt) }), nil
}

func sectionOf(r *row) int { return slices.Index(scanned[:], r.state)*shards + int(r.shard) }

func (s *scanner) keyRange(section int, horizon time.Time) spanner.KeyRange {
	state, shard, floor := scanned[section/shards], section%shards, s.floors[section]
	if state == ready {
		return changedSince(state, shard, floor)
	}
	start := spanner.Key{state, shard}
	if floor = floor.Add(-slack); floor.After(untimed) && floor.Before(horizon) {
		start = append(start, floor)
	}
	return spanner.KeyRange{Start: start, End: spanner.Key{state, shard, horizon}, Kind: spanner.ClosedClosed}
}

// changedSince covers the ready or parked messages of a shard that became so at
// or after t.
func changedSince(state string, shard int, t time.Time) spanner.KeyRange {
	return spanner.KeyRange{Start: spanner.Key{state, shard, untimed, t}, End: spanner.Key{state, shard, untimed}, Kind: spanner.ClosedClosed}
}

// moveAway starts the next scan at a random section, away from a receiver that claims the same messages.
func (s *scanner) moveAway() { s.next = slices.Index(scanned[:], ready)*shards + rand.N(shards) }
