package store

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/queue/internal/claim"
)

// Never is later than all that falls due.
var Never = time.Date(9999, 12, 31, 23, 59, 59, 999999999, time.UTC)

// Section is one shard of one state in the state index. Its entries are in order of [claim.Entry.DueSince].
type Section struct {
	State claim.State
	Shard int64
}

func sectionOf(e *claim.Entry) Section { return Section{e.State, e.Shard} }

// sectionsOf returns the sections of states, which must be given in the order of the index.
func sectionsOf(states ...claim.State) (all []Section) {
	for _, state := range states {
		n := map[claim.State]int64{claim.Notice: 1, claim.Scheduled: 1, claim.Bell: bells}[state]
		for shard := range cmp.Or(n, shards) {
			all = append(all, Section{state, shard})
		}
	}
	return all
}

// key returns the index key of what is due since t.
func (s Section) key(t time.Time) spanner.Key {
	if s.State.Timed() || s.State == claim.Dead {
		return spanner.Key{string(s.State), s.Shard, t}
	}
	return spanner.Key{string(s.State), s.Shard, claim.Untimed, t}
}

// between covers what is due since from, and until a time. Whatever was sent by SQL with a delay counts as due at
// Never.
func (s Section) between(from, until time.Time) spanner.KeyRange {
	keys := spanner.KeyRange{Start: s.key(earlier(from, until)), End: s.key(until), Kind: spanner.ClosedClosed}
	if until.Equal(Never) {
		keys.End = keys.End[:2]
	}
	return keys
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }
func later(a, b time.Time) time.Time   { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

// span asks for the first entries of a range.
type span[ID comparable] struct {
	id    ID
	keys  spanner.KeyRange
	depth int
}

// heads returns the first entries of each span. The spans are in the order of the index.
//
// Most are short, so one read usually serves them all. But a read has one limit for all its ranges, which
// long ones use up: when a read gets through only a few, each of the rest gets a read of its own.
func heads[ID comparable](
	ctx context.Context, r Reader, q query, spans []span[ID], idOf func(*claim.Entry) ID,
) (map[ID][]*claim.Entry, error) {
	const few = 8
	found := make(map[ID][]*claim.Entry, len(spans))
	for served := few; len(spans) > 1 && served >= few; spans = spans[served:] {
		ranges, limit := make([]spanner.KeySet, len(spans)), 0
		for i, s := range spans {
			ranges[i] = s.keys
			limit += 2 * s.depth
		}
		q.keys, q.limit = spanner.KeySets(ranges...), limit
		rows, _, err := r.rows(ctx, q)
		if err != nil {
			return nil, err
		}
		entries := Entries(rows)
		for served = 0; served < len(spans) && (len(entries) > 0 || len(rows) < limit); served++ {
			s, n := spans[served], 0
			for n < len(entries) && idOf(entries[n]) == s.id {
				n++
			}
			if n == len(entries) && n < s.depth && len(rows) == limit { // the limit has cut this span short
				break
			}
			found[s.id], entries = entries[:min(n, s.depth)], entries[n:]
		}
	}
	each := make([][]*Row, len(spans))
	var reads errgroup.Group
	reads.SetLimit(shards)
	for i, s := range spans {
		q := q
		q.keys, q.limit = s.keys, s.depth
		reads.Go(func() (err error) {
			each[i], _, err = r.rows(ctx, q)
			return err
		})
	}
	err := reads.Wait()
	for i, s := range spans {
		found[s.id] = Entries(each[i])
	}
	return found, err
}

// merge yields the entries of spans in [claim.DueOrder], and reads each span a depth at a time.
func (r Reader) merge(ctx context.Context, spans []span[Section]) iter.Seq2[*claim.Entry, error] {
	return func(yield func(*claim.Entry, error) bool) {
		q := query{index: r.byState, columns: stateIndexColumns, tag: "list"}
		buffered, err := heads(ctx, r, q, spans, sectionOf)
		more := map[Section]bool{}
		for _, s := range spans {
			more[s.id] = len(buffered[s.id]) == s.depth
		}
		for err == nil {
			spans = slices.DeleteFunc(spans, func(s span[Section]) bool { return len(buffered[s.id]) == 0 })
			if len(spans) == 0 {
				return
			}
			s := slices.MinFunc(spans, func(a, b span[Section]) int {
				return claim.DueOrder(buffered[a.id][0], buffered[b.id][0])
			})
			e := buffered[s.id][0]
			if !yield(e, nil) {
				return
			}
			buffered[s.id] = buffered[s.id][1:]
			if len(buffered[s.id]) == 0 && more[s.id] {
				s.keys.Start = spanner.Key{string(e.State), e.Shard, e.DueAt, e.ChangedAt, e.Seq}
				s.keys.Kind = spanner.OpenClosed
				q.keys, q.limit = s.keys, s.depth
				var rows []*Row
				rows, _, err = r.rows(ctx, q)
				buffered[s.id], more[s.id] = Entries(rows), len(rows) == s.depth
			}
		}
		yield(nil, err)
	}
}
