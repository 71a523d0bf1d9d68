package store

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Groups rest on three rules, by which a head is never left parked.
//
//   - A group's order is commit order, so its head stays the head until it leaves, and a read without locks can
//     tell which message that is.
//   - A message is parked only by a transaction that sees the head, and that writes the head's is_head.
//   - The transaction that takes a message out of a group reads its is_head, then finds the next message, wakes it,
//     and writes its is_head. So it conflicts with any parking, and any other leaving, that it could have missed.
//
// Waking a message needlessly does no harm: it is parked again.

// Fronts returns the leading messages of groups, in order.
func (r Reader) Fronts(ctx context.Context, asked map[string]claim.Front) (map[string][]*claim.Entry, error) {
	ids := slices.Sorted(maps.Keys(asked))
	fromStart := slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return asked[id].From != nil })
	floors, err := r.groupFloors(ctx, fromStart)
	if err != nil {
		return nil, err
	}
	spans := make([]span[string], len(ids))
	for i, id := range ids {
		keys := spanner.Key{id}.AsPrefix()
		if from := asked[id].From; from != nil {
			keys.Start = spanner.Key{id, from.SentAt, from.Seq}
		} else if floor, ok := floors[Section{State: claim.State(id)}]; ok {
			keys.Start = spanner.Key{id, floor}
		}
		spans[i] = span[string]{id, keys, asked[id].Depth}
	}
	q := query{index: r.byGroup, columns: groupIndexColumns, tag: "group"}
	return heads(ctx, r, q, spans, func(e *claim.Entry) string { return e.GroupID })
}

// Park moves messages out of the receivers' sight, if they are still due and their heads are still there.
func (tx *Tx) Park(ctx context.Context, parkings []claim.Parking, now time.Time) error {
	var wanted []*claim.Entry
	for _, p := range parkings {
		wanted = append(wanted, p.Message, p.Head)
	}
	rows, err := tx.get(ctx, wanted, query{columns: statusColumns})
	heads := map[string]bool{}
	for _, p := range parkings {
		m := rows[p.Message.Key]
		if !m.Is(p.Message) || !m.Due(now) || m.State == claim.Parked || !rows[p.Head.Key].Is(p.Head) {
			continue
		}
		change := m.leaveLane(cells{})
		if m.State == claim.Claimed { // it never had its turn
			change["attempts"] = m.Attempts - 1
		}
		tx.move(m.Key, claim.Parked, claim.Untimed, change)
		heads[p.Head.Key] = true
	}
	for key := range heads {
		tx.update(key, cells{"is_head": true, "group_version": rand.Int64()})
	}
	return err
}

// HandOver notes that the transaction claims the message right behind one that has left, so that none needs waking.
func (tx *Tx) HandOver(left *Row) {
	tx.leaving = slices.DeleteFunc(tx.leaving, func(e *claim.Entry) bool { return e == &left.Entry })
}

// wakeGroups keeps the groups moving that the call has taken messages out of. It reads nothing if there are none.
func (tx *Tx) wakeGroups(ctx context.Context) error {
	asked := map[string]claim.Front{}
	for _, e := range tx.leaving {
		if e.SentAt.IsZero() { // the transaction has sent it itself, and may have parked others behind it
			tx.wakeUnsent(e.GroupID)
			continue
		}
		tx.left[e.GroupID] = max(tx.left[e.GroupID], tx.earlier.left[e.GroupID]) + 1
		first := asked[e.GroupID].From
		if first == nil || claim.SendOrder(e, first) < 0 {
			first = e
		}
		asked[e.GroupID] = claim.Front{From: first, Depth: tx.left[e.GroupID] + 1}
	}
	for len(asked) > 0 {
		if err := tx.wakeNext(ctx, asked); err != nil {
			return err
		}
	}
	return nil
}

// wakeNext deletes from asked each group that it has dealt with. One stays if its next message left meanwhile.
func (tx *Tx) wakeNext(ctx context.Context, asked map[string]claim.Front) error {
	fronts, err := tx.Latest().Fronts(ctx, asked)
	if err != nil {
		return err
	}
	var next []*claim.Entry
	for id := range asked {
		if i := slices.IndexFunc(fronts[id], func(e *claim.Entry) bool { return !tx.gone(e) }); i >= 0 {
			next = append(next, fronts[id][i])
		} else {
			delete(asked, id)
		}
	}
	rows, err := tx.get(ctx, next, query{columns: fenceColumns})
	for _, e := range next {
		r := rows[e.Key]
		if !r.Is(e) { // look on from just behind it
			behind := &claim.Entry{SentAt: e.SentAt, Seq: e.Seq + 1}
			asked[e.GroupID] = claim.Front{From: behind, Depth: asked[e.GroupID].Depth}
			continue
		}
		change := cells{"is_head": asked[e.GroupID].From.IsHead, "group_version": rand.Int64()}
		if r.State == claim.Parked {
			tx.move(e.Key, claim.Ready, claim.Untimed, change)
		} else {
			tx.update(e.Key, change)
		}
		delete(asked, e.GroupID)
	}
	return err
}

func (tx *Tx) wakeUnsent(groupID string) {
	for _, written := range []map[string]*Row{tx.earlier.changed, tx.changed} {
		for key := range written {
			if r, _ := tx.written(key); r != nil && r.GroupID == groupID && r.State == claim.Parked {
				woken := *r
				woken.State = claim.Ready
				tx.changed[key] = &woken
				tx.move(key, claim.Ready, claim.Untimed, cells{})
			}
		}
	}
}

// maxSkipped bounds the index entries that [Scanner.Skip] steps over.
const maxSkipped = 100_000

// Skip returns up to limit ready messages that are in none of these groups. A long group stands in the way of all
// others until each of its messages has been parked, which is a write. Looking past it meanwhile is only a read.
func (s *Scanner) Skip(ctx context.Context, groups []string, limit int) (found []*claim.Entry, err error) {
	d, err := s.Dialect(ctx)
	if err != nil {
		return nil, err
	}
	floor := s.clock.Read
	for _, section := range sectionsOf(claim.Ready) {
		floor = earlier(floor, s.floors[section])
	}
	if slices.Sort(groups); slices.Equal(groups, s.skipped) {
		floor = s.skippedUntil
	}
	hint := d.Pick("@{FORCE_INDEX=%s, spanner_emulator.disable_query_null_filtered_index_check=true}",
		" /*@ FORCE_INDEX = %s */")
	text := fmt.Sprintf(`SELECT %s FROM (SELECT %[1]s FROM %s%s
		WHERE state IS NOT NULL AND state = 'ready' AND shard IN (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
		AND due_at = @p1 AND changed_at >= @p2 AND seq IS NOT NULL LIMIT %d) AS m
		WHERE group_id IS NULL OR NOT (group_id %s) LIMIT %d`,
		strings.Join(stateIndexColumns, ", "), d.Quote(s.messages),
		fmt.Sprintf(hint, d.Quote(s.unqualified(s.byState))),
		maxSkipped, d.Pick("IN UNNEST(@p3)", "= ANY(@p3)"), limit)
	err = s.sql(ctx, "skip", d.Statement(text, claim.Untimed, floor, groups), func(src *spanner.Row) error {
		r, err := decode(src)
		if !misplaced(&r.Entry) {
			found = append(found, &r.Entry)
		}
		return err
	})
	if err == nil && len(found) == 0 {
		s.skipped, s.skippedUntil = groups, s.clock.Read
	}
	return found, err
}
