package store

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Floors says where each section's live entries begin, so that reads need not step over the deleted ones before.
// They are stored for counts, lists and new receivers. A floor that is too low, or missing, costs only time.
//
// Where entries are in commit order a floor is exact: what a read did not see commits after it. A timed entry can land
// in the past, through a slow commit or a sender's slow clock, so the floors of those stay some way behind.
type Floors map[Section]time.Time

const (
	// FloorPeriod is how often floors are raised.
	FloorPeriod = 30 * time.Second
	// leaseLateness is enough for a lease, which goes by Spanner's clock and commits within CallTimeout.
	leaseLateness = 2 * CallTimeout
	// delayLateness allows for a sender's clock. What lands later still is found within recheckPeriod.
	delayLateness = 15 * time.Minute
	recheckPeriod = time.Hour
	// floorLifetime outlasts the deleted entries that a floor skips.
	floorLifetime = 14 * 24 * time.Hour
	// groupFloorOdds is how many of a group's messages pass, on average, before its floor is raised.
	// Most groups never have that many, and so never get a row.
	groupFloorOdds = 16
)

var (
	floored = sectionsOf(claim.Notice, claim.Incoming, claim.Bell, claim.Scheduled, claim.KeptKey,
		claim.Claimed, claim.Parked, claim.Ready, claim.Waiting)
	// These two hold when the floors were last raised, and when those of delays were last worked out from nothing.
	raisedAt, recheckedAt = Section{State: "raised"}, Section{State: "rechecked"}
)

// Floors returns the stored floors.
func (r Reader) Floors(ctx context.Context) (Floors, Clock, error) {
	return r.readFloors(ctx, append([]Section{raisedAt, recheckedAt}, floored...))
}

func (r Reader) groupFloors(ctx context.Context, ids []string) (Floors, error) {
	sections := make([]Section, len(ids))
	for i, id := range ids {
		sections[i].State = claim.State(id)
	}
	if len(ids) == 0 {
		return nil, nil
	}
	floors, _, err := r.readFloors(ctx, sections)
	return floors, err
}

func (r Reader) readFloors(ctx context.Context, sections []Section) (Floors, Clock, error) {
	floors, keys := Floors{}, make([]spanner.Key, len(sections))
	for i, s := range sections {
		keys[i] = spanner.Key{string(s.State), s.Shard}
	}
	q := query{
		table: r.floors, keys: spanner.KeySetFromKeys(keys...), columns: namesOf(floorColumns[:3]), tag: "floors",
	}
	clock, err := r.each(ctx, q, func(src *spanner.Row) error {
		var s Section
		var floor time.Time
		err := src.Columns((*string)(&s.State), &s.Shard, &floor)
		floors[s] = floor
		return err
	})
	return floors, clock, err
}

func (tx *Tx) putFloor(s Section, floor time.Time) {
	values := []any{string(s.State), s.Shard, floor, time.Now().Add(floorLifetime)}
	tx.write(spanner.InsertOrUpdate(tx.floors, namesOf(floorColumns), values))
}

// raiseGroupFloor now and then stores that nothing of a group is older than its head.
func (tx *Tx) raiseGroupFloor(head *claim.Entry) {
	if rand.N(groupFloorOdds) == 0 {
		tx.putFloor(Section{State: claim.State(head.GroupID)}, head.SentAt)
	}
}

// RaiseFloors brings the stored floors up to date, unless that was done within a period, and returns them.
// With oneByOne each section gets a read of its own, so that days of deleted entries need not fit one call.
func (s *Store) RaiseFloors(ctx context.Context, period time.Duration, oneByOne bool) (Floors, error) {
	stored, clock, err := s.Latest().Floors(ctx)
	now := clock.Read
	if err != nil || now.Sub(stored[raisedAt]) < period {
		return stored, err
	}
	raised := Floors{raisedAt: now}
	if now.Sub(stored[recheckedAt]) >= recheckPeriod {
		raised[recheckedAt] = now
	}
	var spans []span[Section]
	for _, section := range floored {
		from := stored[section]
		raised[section] = now
		if section.State == claim.Claimed {
			raised[section] = now.Add(-leaseLateness)
		} else if section.State.Timed() {
			raised[section] = now.Add(-delayLateness)
			if !raised[recheckedAt].IsZero() {
				from = time.Time{}
			}
		}
		spans = append(spans, span[Section]{section, section.between(from, raised[section]), 1})
	}
	size := len(spans)
	if oneByOne {
		size = 1
	}
	for part := range slices.Chunk(spans, size) {
		q := query{index: s.byState, columns: stateIndexColumns, tag: "floors", background: true}
		oldest, failure := heads(ctx, s.Latest(), q, part, sectionOf)
		err = cmp.Or(err, failure)
		for _, p := range part {
			if failure != nil {
				delete(raised, p.id)
			} else if len(oldest[p.id]) > 0 {
				raised[p.id] = oldest[p.id][0].DueSince()
			}
		}
	}
	if err != nil { // so that the next round tries it again
		delete(raised, recheckedAt)
	}
	maps.Copy(stored, raised)
	return stored, cmp.Or(s.Transact(ctx, "floors", func(_ context.Context, tx *Tx) error {
		for section, floor := range raised {
			tx.putFloor(section, floor)
		}
		return nil
	}), err)
}
