package store

import (
	"context"
	"iter"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/queue/internal/claim"
)

const (
	// pageBytes bounds the payloads that a listing holds at one time.
	pageBytes = 16 << 20
	// filterBatch is how many messages a filter reads the attributes of at once.
	filterBatch = 200
)

// View reads the queue as of one moment.
type View struct {
	Reader
	floors Floors
	// Lanes is set by [View.WithLanes].
	Lanes []*claim.Lane
}

// View returns the queue as of now. Reads that recur must use floors, which takes one more call.
func (s *Store) View(ctx context.Context, floors bool) (View, error) {
	clock, err := s.Now(ctx)
	v := View{Reader: Reader{Store: s, At: clock.Read}}
	if err == nil && floors {
		v.floors, _, err = v.Floors(ctx)
	}
	return v, err
}

// Selection is the rows in some states, given in the order of the index.
type Selection struct {
	States []claim.State
	// Due and NotDue leave out the others of those that have a time.
	Due, NotDue bool
}

func (v View) spans(sel Selection, depth int) (spans []span[Section]) {
	for _, state := range sel.States {
		if state == claim.InLane {
			for _, l := range v.Lanes {
				spans = append(spans,
					span[Section]{laneSection(l.ID), laneSection(l.ID).between(l.Floor, Never), depth})
			}
			continue
		}
		for _, s := range sectionsOf(state) {
			keys, now := s.between(v.floors[s], Never), spanner.Key{string(state), s.Shard, v.At}
			if timed := state.Timed() || state == claim.Incoming; timed && sel.Due {
				keys.End = now
			} else if timed && sel.NotDue {
				keys.Start, keys.Kind = now, spanner.OpenClosed
			}
			spans = append(spans, span[Section]{s, keys, depth})
		}
	}
	return spans
}

// Count is how many rows a selection has.
type Count struct {
	N int64
	// Capped says that there are more than N.
	Capped bool
	// Oldest is since when the first of them has been due. It is set for a selection of what is due.
	Oldest time.Time
}

// Count counts each selection, up to a limit unless that is zero.
func (v View) Count(ctx context.Context, limit int, selections ...Selection) ([]Count, error) {
	counts := make([]Count, len(selections))
	var reads errgroup.Group
	for i, sel := range selections {
		reads.Go(func() (err error) {
			counts[i], err = v.count(ctx, sel, limit)
			return err
		})
	}
	return counts, reads.Wait()
}

func (v View) count(ctx context.Context, sel Selection, limit int) (Count, error) {
	spans := v.spans(sel, 1)
	ranges := make([]spanner.KeySet, len(spans))
	for i, s := range spans {
		ranges[i] = s.keys
	}
	q := query{
		index: v.byState, keys: spanner.KeySets(ranges...), columns: []string{"shard"}, tag: "stats", background: true,
	}
	if sel.Due {
		q.columns = []string{"state", "shard", "due_at", "changed_at"}
	}
	if limit > 0 {
		q.limit = limit + 1
	}
	c := Count{Oldest: v.At}
	_, err := v.each(ctx, q, func(src *spanner.Row) error {
		r, err := decode(src)
		c.N++
		c.Oldest = earlier(c.Oldest, r.DueSince())
		return err
	})
	if c.Capped = limit > 0 && c.N > int64(limit); !c.Capped || err != nil {
		return c, err
	}
	c.N--
	if !sel.Due {
		return c, nil
	}
	oldest, err := heads(ctx, v.Reader, q, spans, sectionOf)
	for _, entries := range oldest {
		for _, e := range entries {
			c.Oldest = earlier(c.Oldest, e.DueSince())
		}
	}
	return c, err
}

// Entries yields a selection in [claim.DueOrder], from after an entry if that is set. expected is about how many
// are wanted.
func (v View) Entries(
	ctx context.Context, sel Selection, after *claim.Entry, expected int,
) iter.Seq2[*claim.Entry, error] {
	spans := v.spans(sel, expected/8+4)
	resumes := after != nil
	if resumes && (sel.Due || sel.NotDue) { // unless time has moved the selection past that entry
		resumes = after.DueSince().After(v.At) == sel.NotDue
	}
	for i, s := range spans {
		if resumes {
			spans[i].keys.Start, spans[i].keys.Kind = resumeKey(s.id, after), spanner.ClosedClosed
		}
	}
	return func(yield func(*claim.Entry, error) bool) {
		for e, err := range v.merge(ctx, spans) {
			if (err != nil || after == nil || claim.DueOrder(e, after) > 0) && !yield(e, err) {
				return
			}
		}
	}
}

// resumeKey returns a key of a section that is at or just before what follows an entry of any section.
func resumeKey(s Section, after *claim.Entry) spanner.Key {
	key := s.key(after.DueSince())
	if len(key) == 3 {
		return append(key, after.ChangedAt, after.Seq)
	} else if after.ChangedAt.Equal(after.DueSince()) {
		return append(key, after.Seq)
	}
	return key
}

// Finished yields the jobs with some outcomes, in the order of their keys' hashes, from after an entry if that is set.
func (v View) Finished(ctx context.Context, outcomes []Outcome, after *claim.Entry) iter.Seq2[*claim.Entry, error] {
	q := query{
		table: v.finished, columns: []string{"key_hash", "message_key", "size", "outcome"}, limit: claim.MaxBatch,
	}
	return func(yield func(*claim.Entry, error) bool) {
		for more := true; more; {
			keys := spanner.Key{}.AsPrefix()
			if after != nil {
				keys.Start, keys.Kind = spanner.Key{after.Hash, after.Key}, spanner.OpenClosed
			}
			q.keys = keys
			rows, _, err := v.rows(ctx, q)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, r := range rows {
				after = &r.Entry
				if slices.Contains(outcomes, r.Outcome) && !yield(after, nil) {
					return
				}
			}
			more = len(rows) == q.limit
		}
	}
}

// Filter yields the entries whose key has a prefix, and whose rows match unless match is nil.
// The rows have only their attributes and their group.
func (v View) Filter(
	ctx context.Context, all iter.Seq2[*claim.Entry, error], finished bool, prefix string, match func(*Row) bool,
) iter.Seq2[*claim.Entry, error] {
	q := query{columns: []string{"message_key", "attributes", "group_key"}, tag: "list"}
	if finished {
		q.table = v.finished
	}
	return func(yield func(*claim.Entry, error) bool) {
		var unread []*claim.Entry
		flush := func() bool {
			rows, err := v.get(ctx, unread, q)
			if err != nil {
				yield(nil, err)
				return false
			}
			for _, e := range unread {
				if r := rows[e.Key]; r != nil && match(r) && !yield(e, nil) {
					return false
				}
			}
			unread = nil
			return true
		}
		for e, err := range all {
			switch {
			case err == nil && !strings.HasPrefix(e.Key, prefix):
			case err != nil || match == nil:
				if !yield(e, err) {
					return
				}
			default:
				unread = append(unread, e)
				if len(unread) == filterBatch && !flush() {
					return
				}
			}
		}
		flush()
	}
}

// Page returns the first entries, at most n and few enough for their payloads to be held, and whether more follow.
func Page(entries iter.Seq2[*claim.Entry, error], n int) (page []*claim.Entry, more bool, err error) {
	var bytes int64
	for e, err := range entries {
		if err != nil || len(page) == n || bytes >= pageBytes {
			return page, true, err
		}
		page = append(page, e)
		bytes += e.Size
	}
	return page, false, nil
}

// Messages returns the whole rows of those entries that are messages, or else finished jobs, in their order.
func (r Reader) Messages(ctx context.Context, wanted []*claim.Entry, finished bool) ([]*Row, error) {
	q := query{columns: messageColumns}
	if finished {
		q = query{table: r.finished, columns: slices.Concat(finishedColumns, namesOf(addedFinishedColumns))}
	}
	byKey, err := r.get(ctx, wanted, q)
	rows := make([]*Row, len(wanted))
	for i, e := range wanted {
		rows[i] = byKey[e.Key]
	}
	return slices.DeleteFunc(rows, func(r *Row) bool { return r == nil || !r.State.IsMessage() }), err
}
