package searchsink

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copycheck"
)

// Verify compares a table's index with its source, while both may be written. It reads the source as of one
// time that the index has reached, and passes over the documents that have changed since. The source must keep
// old versions for as long as that takes. It changes nothing unless it is to repair, and takes 8 bytes for each row.
func (s *Sink) Verify(ctx context.Context, cfg copycheck.Config) (copycheck.Report, error) {
	return copycheck.Run(ctx, cfg, s.compare)
}

// comparison is one pass over a table and its index.
type comparison struct {
	*Sink
	index  string
	tell   func(copycheck.Difference)
	report copycheck.Report
	// ids has the hash of each source row's document ID.
	ids  []uint64
	seed maphash.Seed
}

func (s *Sink) compare(ctx context.Context, cfg copycheck.Config,
	tell func(copycheck.Difference)) (copycheck.Report, error) {
	c := &comparison{Sink: s, index: s.Index(cfg.Table), tell: tell, seed: maphash.MakeSeed()}
	notes, err := s.notes(ctx, []string{cfg.Table})
	if err != nil {
		return c.report, err
	}
	c.report.Time = notes[cfg.Table].Through
	if c.report.Time.IsZero() { // every document would be passed over as newer
		return c.report, failure.Refuse(
			"index %s has no note of how far it is: try again once `spez wait` has returned", c.index)
	}
	if c.report.Total, err = s.count(ctx, c.index, false); err != nil {
		return c.report, err
	}
	err = cfg.Feed.Read(ctx, cfg.Table, c.report.Time, func(b poller.Batch) error {
		err := c.compareRows(ctx, b)
		if cfg.OnProgress != nil {
			cfg.OnProgress(c.report)
		}
		return err
	})
	if err == nil {
		err = c.findExtra(ctx)
	}
	return c.report, err
}

func (c *comparison) differs(id, problem string) {
	c.report.Differences++
	c.tell(copycheck.Difference{Key: "_id=" + id, Problem: problem})
}

func (c *comparison) changedSince(version int64) bool {
	return time.Unix(0, version).Truncate(time.Microsecond).After(c.report.Time)
}

func (c *comparison) compareRows(ctx context.Context, b poller.Batch) error {
	docs, err := documentsOf(b)
	if err != nil {
		return err
	}
	ids := make([]string, len(docs))
	for i, d := range docs {
		ids[i] = d.id
		c.ids = append(c.ids, maphash.String(c.seed, d.id))
	}
	found, err := c.get(ctx, c.index, ids, true)
	if err != nil {
		return err
	}
	deleted, err := c.deletedLater(ctx, c.index, docs)
	if err != nil {
		return err
	}
	c.report.Rows += int64(len(docs))
	for i, h := range found {
		switch {
		case c.changedSince(h.Version), c.changedSince(deleted[ids[i]]):
		case !h.Found:
			c.differs(ids[i], "missing")
		case bytes.Equal(h.Source, docs[i].body):
		default:
			if names := differingFields(h.Source, docs[i].body); len(names) > 0 {
				c.differs(ids[i], "differs in "+strings.Join(names, ", "))
			}
		}
	}
	return nil
}

func (c *comparison) findExtra(ctx context.Context) error {
	slices.Sort(c.ids)
	return c.scroll(ctx, c.index, func(page []hit) error {
		for _, h := range page {
			_, inSource := slices.BinarySearch(c.ids, maphash.String(c.seed, h.ID))
			if !inSource && !c.changedSince(h.Version) {
				c.differs(h.ID, "extra")
			}
		}
		return nil
	})
}

// differingFields compares two documents. An absent field is a null, as a column is that was added later.
func differingFields(a, b []byte) (names []string) {
	var left, right map[string]json.RawMessage
	_ = json.Unmarshal(a, &left) // one that is no object differs in every field
	_ = json.Unmarshal(b, &right)
	all := slices.Concat(slices.Collect(maps.Keys(left)), slices.Collect(maps.Keys(right)))
	slices.Sort(all)
	return slices.DeleteFunc(slices.Compact(all), func(name string) bool { return sameJSON(left[name], right[name]) })
}

// sameJSON compares values whatever their spelling. A server may write a document anew when it filters an answer.
func sameJSON(a, b json.RawMessage) bool {
	left, right := cmp.Or(string(a), "null"), cmp.Or(string(b), "null")
	switch {
	case left == right:
		return true
	case left[0] == '{' && right[0] == '{':
		return len(differingFields(a, b)) == 0
	case left[0] == '[' && right[0] == '[':
		return sameAs(a, b, func(x, y []json.RawMessage) bool { return slices.EqualFunc(x, y, sameJSON) })
	case left[0] == '"' && right[0] == '"':
		return sameAs(a, b, func(x, y string) bool { return x == y })
	}
	// Integers have one spelling, and a float would round them.
	fractions := strings.ContainsAny(left, ".eE") && strings.ContainsAny(right, ".eE")
	return fractions && sameAs(a, b, func(x, y float64) bool { return x == y })
}

func sameAs[T any](a, b json.RawMessage, equal func(x, y T) bool) bool {
	var x, y T
	return json.Unmarshal(a, &x) == nil && json.Unmarshal(b, &y) == nil && equal(x, y)
}
