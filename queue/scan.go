package queue

import (
	"cmp"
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

	startedAt time.Time // of the first read, by Spanner's clock

	// control is the index entry of the controls, or nil if there are none.
	control *row
	// chores are the other rows that are no messages, and were due at the last scan. None is due from before choreFloor.
	chores     []*row
	choreFloor time.Time

	// ahead are the candidates that were found for the next claim.
	ahead []*row
	// pastFloor is where [scanner.past] has found nothing before.
	pastFloor time.Time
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
		s.startedAt = s.clock.spanner
	}
	if began := time.Now(); !began.Before(s.sweepAt) {
		defer func() {
			took := time.Since(began)
			s.sweepAt = time.Now().Add(min(max(sweepSpacing*took, minSweep), max(maxSweep, slowSweepSpacing*took)))
		}()
		s.choreFloor = time.Time{}
		for i := range s.floors {
			if scanned[i/shards] != ready {
				s.floors[i] = time.Time{}
			}
		}
	}
	began := s.clock.at(time.Now())
	looks, firstRead := s.looks(began), time.Time{}
	s.next, s.failed, s.control, s.chores = 0, false, nil, nil
	for _, l := range looks {
		// Chores come first, and may use up a read. Messages then get one of their own.
		for again := l.others != nil || l.first < l.end && len(found) < limit; again; l = (look{first: l.first, end: l.end}) {
			err := s.reads.Try(ctx, func(ctx context.Context) error {
				rows, reached, err := s.read(ctx, l, limit-len(found))
				found, again = append(found, rows...), !reached && l.first < l.end
				return err
			})
			if s.failed = err != nil; s.failed {
				return nil, err
			}
			firstRead = cmp.Or(firstRead, s.clock.spanner)
		}
	}
	if len(s.chores) == 0 {
		s.choreFloor = slices.MinFunc([]time.Time{began, firstRead}, time.Time.Compare)
	}
	slices.SortFunc(found, func(a, b *row) int {
		if c := a.dueSince().Compare(b.dueSince()); c != 0 {
			return c
		}
		return sendOrder(a, b)
	})
	return found, nil
}

// look is one read: of some ranges of rows that are no messages, and of the sections from first up to end.
type look struct {
	others     []spanner.KeySet
	otherLimit int
	first, end int
}

// looks returns the reads of a scan.
func (s *scanner) looks(horizon time.Time) (looks []look) {
	others, limit := s.otherRanges(horizon), 1+min(2*len(s.chores), maxChores)
	switch {
	case s.failed:
		for i := range others {
			looks = append(looks, look{others: others[i : i+1], otherLimit: limit})
		}
		for i := range sections {
			looks = append(looks, look{first: i, end: i + 1})
		}
		return looks
	case s.next > 0: // there is a backlog, so one section may well be enough
		return []look{{others, limit, s.next, s.next + 1}, {first: s.next + 1, end: sections}, {end: s.next}}
	}
	return []look{{others, limit, 0, sections}}
}

// otherRanges covers the rows that are no messages and want attention. Keys that are free again wait for a sweep.
func (s *scanner) otherRanges(horizon time.Time) []spanner.KeySet {
	sweeping, from := s.choreFloor.IsZero(), untimed
	if !sweeping {
		from = s.choreFloor.Add(-slack)
	}
	between := func(start, end spanner.Key) spanner.KeySet {
		return spanner.KeyRange{Start: start, End: end, Kind: spanner.ClosedClosed}
	}
	ranges := []spanner.KeySet{spanner.Key{controlling}.AsPrefix(), between(spanner.Key{scheduled, 0, from}, spanner.Key{scheduled, 0, horizon})}
	for shard := range shards {
		if ranges = append(ranges, between(spanner.Key{incoming, shard, untimed, from}, spanner.Key{incoming, shard})); sweeping {
			ranges = append(ranges, between(spanner.Key{taken, shard}, spanner.Key{taken, shard, horizon}))
		}
	}
	return ranges
}

// read makes one look, and raises the floors of the sections that it reaches. It reports whether it reached any.
func (s *scanner) read(ctx context.Context, l look, limit int) (_ []*row, reached bool, err error) {
	local, tx := time.Now(), s.q.client.Single()
	horizon, ranges := s.clock.at(local), slices.Clone(l.others)
	for i := l.first; i < l.end; i++ {
		ranges = append(ranges, s.keyRange(i, horizon))
	}
	opts := spanner.ReadOptions{Index: s.q.table.byState, Limit: limit + l.otherLimit, RequestTag: "spez-queue-scan"}
	rows, err := s.q.table.read(ctx, tx, spanner.KeySets(ranges...), stateIndexColumns, opts)
	if err != nil {
		return nil, false, err
	}
	readAt, err := tx.Timestamp()
	if err != nil {
		return nil, false, err
	}
	s.clock = clock{spanner: readAt, local: local}
	cut := len(rows) == opts.Limit
	for ; len(rows) > 0 && !rows[0].isMessage(); rows = rows[1:] {
		if rows[0].state == controlling {
			s.control = rows[0]
		} else {
			s.chores = append(s.chores, rows[0])
		}
	}
	if cut && len(rows) == 0 {
		return nil, false, nil
	} else if cut { // the sections after the last row's were not reached
		l.end = sectionOf(rows[len(rows)-1]) + 1
		s.next = l.end % sections
	}
	for i := l.first; i < l.end; i++ {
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
		if r.misplaced() {
			s.chores = append(s.chores, r)
		}
	}
	return slices.DeleteFunc(rows, func(r *row) bool { return !r.due(readAt) || r.misplaced() }), true, nil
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
