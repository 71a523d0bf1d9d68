package store

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/queue/internal/claim"
)

const (
	// slack is how far behind its floor a timed section is read, which spares a slightly late commit the wait for
	// a sweep.
	slack = time.Second
	// Sweeps take about a fiftieth of a receiver's time, within these bounds.
	sweepSpacing       = 50
	minSweep, maxSweep = time.Second, time.Minute
)

var (
	messageSections = sectionsOf(claim.Claimed, claim.Ready, claim.Waiting)
	otherSections   = sectionsOf(claim.Notice, claim.Incoming, claim.Bell, claim.Scheduled)
	urgency         = map[claim.State]int{claim.Scheduled: 1}
)

// Scanner finds what is due, with reads that block no sender. It is for one goroutine at a time.
//
// It keeps floors of its own, right behind what it has seen. A timed entry can land below those, so now and
// then a sweep lowers them to the stored ones.
type Scanner struct {
	*Store
	// Reads sets the time limit of each read.
	Reads *pace.Pace

	clock   Clock
	floors  Floors
	sweepAt time.Time
	// next is the message section to start at. It rotates while there is a backlog, so that none starves.
	next int
	// others is how many rows for maintenance the last scan found.
	others int
	// freeingKeys says that the last scan did not get to the end of the kept keys whose time is up.
	freeingKeys bool
	// failed makes the next scan read one section at a time. Each then keeps the floor that it gains,
	// so a scan that is too slow for one call still comes to an end.
	failed bool
	// Up to skippedUntil, all ready messages were in the groups skipped.
	skipped      []string
	skippedUntil time.Time
}

// Found is the result of a scan.
type Found struct {
	// Messages are due, the longest first.
	Messages []*claim.Entry
	// Maintenance is for [Tx.Maintain].
	Maintenance []*claim.Entry
	// Rung are the lanes that have got a message since the scan before.
	Rung []claim.Lane
	// Notice changes when the controls have, or when a claim may have been taken away. It is zero until then.
	Notice time.Time
	Clock  Clock
}

// SweepNext makes the next scan a sweep.
func (s *Scanner) SweepNext() { s.sweepAt = time.Time{} }

// MoveAway starts the next scan at a random section, away from a receiver that claims the same messages.
func (s *Scanner) MoveAway() {
	s.next = slices.Index(messageSections, Section{State: claim.Ready}) + rand.N(shards)
}

// Scan returns about limit due messages, if there are as many. stored is the latest floors that are known.
func (s *Scanner) Scan(ctx context.Context, limit int, clock Clock, stored Floors) (f Found, err error) {
	if s.floors == nil {
		s.clock, s.floors = clock, Floors{}
	}
	began, others := time.Now(), otherSections
	sweep := !began.Before(s.sweepAt) && !s.failed
	if sweep || s.freeingKeys {
		others, s.freeingKeys = slices.Concat(others, sectionsOf(claim.KeptKey)), false
	}
	if sweep {
		defer func() { s.sweepAt = time.Now().Add(min(max(sweepSpacing*time.Since(began), minSweep), maxSweep)) }()
		for _, section := range floored {
			if section.State.Timed() || s.floors[section].IsZero() {
				s.floors[section] = stored[section]
			}
		}
	}
	reads := s.reads(others)
	s.next = 0
	for ; len(reads) > 0 && len(f.Messages) < limit; reads = reads[1:] {
		var unreached []Section
		err := s.Reads.Try(ctx, func(ctx context.Context) (err error) {
			unreached, err = s.read(ctx, reads[0], limit-len(f.Messages), &f)
			return err
		})
		if s.failed = err != nil; s.failed {
			return f, err
		}
		if len(unreached) > 0 {
			reads = slices.Insert(reads, 1, unreached)
		}
	}
	slices.SortFunc(f.Messages, claim.DueOrder)
	// One transaction takes only the leading ones, and a schedule that waits its turn would miss its ticks.
	slices.SortStableFunc(f.Maintenance, func(a, b *claim.Entry) int { return urgency[b.State] - urgency[a.State] })
	s.others, f.Clock = len(f.Maintenance), s.clock
	return f, nil
}

// reads returns the sections of each read of a scan.
func (s *Scanner) reads(others []Section) [][]Section {
	all := messageSections
	switch {
	case s.failed:
		return slices.Collect(slices.Chunk(slices.Concat(others, all), 1))
	case s.next > 0: // there is a backlog, so one section may well be enough
		reads := [][]Section{slices.Concat(others, all[s.next:s.next+1]), all[s.next+1:], all[:s.next]}
		return slices.DeleteFunc(reads, func(sections []Section) bool { return len(sections) == 0 })
	}
	return [][]Section{slices.Concat(others, all)}
}

// read makes one read, adds what is due to f, and raises the floors of the sections that it reaches. If rows
// that are no messages use it up, it returns the sections of the later states, which then need a read of their own.
func (s *Scanner) read(ctx context.Context, sections []Section, limit int, f *Found) (unreached []Section, err error) {
	horizon, ranges := s.clock.At(time.Now()), make([]spanner.KeySet, len(sections))
	for i, section := range sections {
		ranges[i] = section.between(s.floors[section], Never)
		if section.State.Timed() {
			ranges[i] = section.between(later(s.floors[section].Add(-slack), claim.Untimed), horizon)
		}
	}
	if !sections[0].State.IsMessage() {
		limit += 1 + min(2*s.others, maxMaintenance)
	}
	q := query{
		index: s.byState, keys: spanner.KeySets(ranges...), columns: stateIndexColumns, limit: limit, tag: "scan",
	}
	rows, clock, err := s.Latest().rows(ctx, q)
	if err != nil {
		return nil, err
	}
	s.clock = clock
	if len(rows) == limit && rows[limit-1].State == claim.Bell { // each is reported once, so none may be left out
		all, err := s.Latest().rung(ctx, s.floors)
		if err != nil {
			return nil, err
		}
		f.Rung = append(f.Rung, all...)
	}
	if len(rows) == limit {
		last := sectionOf(&rows[limit-1].Entry)
		s.freeingKeys = s.freeingKeys || last.State == claim.KeptKey
		if last.State.IsMessage() {
			s.next = (slices.Index(messageSections, last) + 1) % len(messageSections)
		} else if i := slices.IndexFunc(sections, func(s Section) bool { return s.State > last.State }); i >= 0 {
			unreached = sections[i:]
		}
		sections = sections[:slices.Index(sections, last)+1]
	}
	for _, section := range sections {
		s.floors[section] = clock.Read
		if section.State.Timed() {
			s.floors[section] = earlier(horizon, clock.Read)
		}
	}
	for _, e := range Entries(rows) {
		s.note(e, f)
	}
	return unreached, nil
}

// note adds an entry to f. It may go unclaimed, so it has to stay above the floor.
func (s *Scanner) note(e *claim.Entry, f *Found) {
	if e.State == claim.Bell {
		f.Rung = append(f.Rung, laneOf(e))
		return
	}
	s.floors[sectionOf(e)] = earlier(s.floors[sectionOf(e)], e.DueSince())
	switch {
	case e.State == claim.Notice:
		f.Notice = e.ChangedAt
	case !e.Due(s.clock.Read):
	case e.State.IsMessage() && !misplaced(e):
		f.Messages = append(f.Messages, e)
	default:
		f.Maintenance = append(f.Maintenance, e)
	}
}
