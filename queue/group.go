package queue

import (
	"context"
	"maps"
	"slices"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"
)

// Groups rest on three rules.
//
//   - A group's order is its messages' commit order, so its head stays the head
//     until it leaves, and a read-only read can tell which message that is.
//   - A message is parked only by a transaction that sees another ahead of it.
//   - The transaction that takes a message out of a group wakes the next one.
//
// So a head is never parked. Waking a message needlessly does no harm: it is
// parked again.

// front asks for the leading messages of a group.
type front struct {
	// from, if set, is where to start. That skips the deleted entries which a busy
	// group leaves behind.
	from  *row
	depth int
}

func (f front) keyRange(groupID string) spanner.KeyRange {
	r := spanner.Key{groupID}.AsPrefix()
	if f.from != nil {
		r.Start = spanner.Key{groupID, f.from.sentAt, f.from.seq}
	}
	return r
}

// fronts returns the messages asked for, in order, by group ID.
//
// Most groups are short, so one read usually serves them all. But a read has one
// limit for all its ranges, which long groups use up: when a read gets through
// only a few groups, each of the rest gets a read of its own.
func (t table) fronts(ctx context.Context, tx reader, asked map[string]front) (map[string][]*row, error) {
	found := make(map[string][]*row, len(asked))
	ids := slices.Sorted(maps.Keys(asked))
	for len(ids) > 0 {
		rows, cut, err := t.readGroups(ctx, tx, ids, asked)
		if err != nil {
			return nil, err
		}
		for _, r := range rows {
			if len(found[r.groupID]) < asked[r.groupID].depth {
				found[r.groupID] = append(found[r.groupID], r)
			}
		}
		if !cut {
			return found, nil
		}
		last := rows[len(rows)-1].groupID
		served := slices.Index(ids, last)
		if len(found[last]) == asked[last].depth {
			served++
		} else {
			delete(found, last)
		}
		if ids = ids[served:]; served < 8 {
			break
		}
	}
	each := make([][]*row, len(ids))
	var g errgroup.Group
	g.SetLimit(16)
	for i := range ids {
		g.Go(func() (err error) {
			each[i], _, err = t.readGroups(ctx, tx, ids[i:i+1], asked)
			return err
		})
	}
	if err := g.Wait(); err != nil {
		return nil, err
	}
	for i, id := range ids {
		found[id] = each[i]
	}
	return found, nil
}

// readGroups makes one read, and reports whether its limit cut it short.
func (t table) readGroups(ctx context.Context, tx reader, ids []string, asked map[string]front) (rows []*row, cut bool, err error) {
	ranges, limit := make([]spanner.KeySet, len(ids)), 0
	for i, id := range ids {
		ranges[i] = asked[id].keyRange(id)
		limit += asked[id].depth
	}
	if len(ids) > 1 {
		limit *= 2
	}
	opts := spanner.ReadOptions{Index: t.byGroup, Limit: limit, RequestTag: "spez-queue-group"}
	rows, err = t.read(ctx, tx, spanner.KeySets(ranges...), groupIndexColumns, opts)
	return rows, len(rows) == limit, err
}

// wakeNext returns the mutations that keep groups moving when tx takes these
// messages out of them. It reads nothing if none of them has a group.
func (t table) wakeNext(ctx context.Context, tx *spanner.ReadWriteTransaction, leaving []*row) ([]*spanner.Mutation, error) {
	if !slices.ContainsFunc(leaving, func(r *row) bool { return r.groupID != "" }) {
		return nil, nil
	}
	asked, leaves, changes := map[string]front{}, map[string]bool{}, t.changes(tx)
	for _, r := range leaving {
		if r.groupID == "" || changes.touched(r.key) { // one that this transaction has sent holds none up yet
			continue
		}
		f, ok := asked[r.groupID]
		if !ok {
			f = front{from: r, depth: 1 + changes.leftGroup(r.groupID)}
		} else if sendOrder(r, f.from) < 0 {
			f.from = r
		}
		f.depth++
		asked[r.groupID], leaves[r.key] = f, true
	}
	fronts, err := t.fronts(ctx, tx, asked)
	if err != nil {
		return nil, err
	}
	var next []*row
	for _, rows := range fronts {
		if i := slices.IndexFunc(rows, func(r *row) bool { return !leaves[r.key] && !changes.touched(r.key) }); i >= 0 {
			next = append(next, rows[i])
		}
	}
	current, err := t.get(ctx, tx, next, fenceColumns, spanner.ReadOptions{})
	if err != nil {
		return nil, err
	}
	var ms []*spanner.Mutation
	for _, r := range next {
		if current[r.key].state == parked {
			ms = append(ms, t.move(r.key, ready, untimed, cells{"is_head": asked[r.groupID].from.isHead}))
		}
	}
	return ms, nil
}
