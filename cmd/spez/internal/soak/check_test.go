package soak

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/schemastore/pubsubschemas"
)

// settle waits until everything written has reached every destination. What a
// subscription still holds cannot be asked, so a destination that stays short
// is given up on, and left for the checks to report.
func (s *soak) settle(c *chaos) {
	written := s.book(ledger)
	last := written[len(written)-1].At
	s.awaitFeeds(c, "the feeds catch up", func(st poller.Status) bool {
		return !slices.ContainsFunc(st.Units, func(u poller.UnitStatus) bool { return u.Position.Before(last) || u.Backfilling })
	})
	s.awaitCopies()
	s.awaitEmpty(c, jobs)
	for _, f := range feeds {
		if f.queue {
			s.awaitEmpty(c, f.name)
			continue
		}
		want := len(firsts(s.tap(f)))
		s.await(c, "consumer of "+f.name, func() int { return want - len(firsts(s.book(f.name))) })
		s.await(c, "archive of "+f.name, func() int { return want - len(s.archived(f)) })
	}
}

func (s *soak) awaitEmpty(c *chaos, name string) {
	q, err := queue.New(queue.Config{Client: s.Spanner, Name: name})
	s.must(err)
	s.await(c, "queue "+name, func() int {
		stats, err := q.Stats(s.t.Context())
		s.must(err)
		return int(stats.Pending())
	})
}

// await waits until nothing is left, or for as long as that keeps falling. The
// patience covers an ack deadline that the Pub/Sub client has extended.
func (s *soak) await(c *chaos, what string, left func() int) {
	const patience = 70 * time.Second
	for least, since := left(), time.Now(); least > 0; {
		if time.Since(since) > patience {
			s.t.Errorf("%s is stuck with %d to go", what, least)
			return
		}
		time.Sleep(pollInterval())
		c.checkAlive()
		if n := left(); n < least {
			least, since = n, time.Now()
		}
	}
}

func (s *soak) book(name string) []change {
	changes, err := readBook(s.t.Context(), s.Spanner, name)
	s.must(err)
	return changes
}

// tap returns all that a feed's topic has carried, in order per row.
func (s *soak) tap(f feed) []change {
	schemas := pubsubschemas.New(s.Schemas, s.Project)
	messages, err := s.Drain(s.t.Context(), f.name+"_tap")
	s.must(err)
	for _, m := range messages {
		e, err := event.Parse(m.Attributes, m.Data)
		s.must(err)
		schema, err := schemas.Get(s.t.Context(), e.SchemaName)
		s.must(err)
		c, err := observe(schema, e)
		s.must(err)
		s.published[f.name] = append(s.published[f.name], c)
	}
	return s.published[f.name]
}

func (s *soak) archived(f feed) (changes []change) {
	reader, err := archiver.NewReader(archiver.ReaderConfig{Storage: s.Storage, Bucket: f.archive()})
	s.must(err)
	for e, err := range reader.Events(s.t.Context()) {
		s.must(err)
		c, err := observe(e.Schema, e.Event)
		s.must(err)
		changes = append(changes, c)
	}
	return changes
}

// firsts drops the repeats of an ID.
func firsts(changes []change) []change {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Clone(changes), func(c change) bool {
		repeat := seen[c.ID]
		seen[c.ID] = true
		return repeat
	})
}

// promise is what one destination is owed, besides true events only.
type promise struct {
	// everyChange owes each change after the start, and not only the last of each row.
	everyChange bool
	// existing owes the rows from before the start.
	existing bool
	once     bool
	ordered  bool
}

func (s *soak) check(gaps map[string][]poller.Gap) {
	h := history{start: s.start, rows: map[int64][]change{}}
	written := s.book(ledger)
	for _, c := range written {
		h.rows[c.Row] = append(h.rows[c.Row], c)
	}
	s.t.Logf("the ledger has %d changes to %d rows", len(written), len(h.rows))
	judge := func(name string, got []change, p promise) {
		faults := h.judge(got, p)
		for _, kind := range slices.Sorted(maps.Keys(faults)) {
			s.t.Errorf("%s: %s: %d, such as %s", name, kind, len(faults[kind]), faults[kind][0])
		}
		s.t.Logf("%s has %d events", name, len(got))
	}
	judge("queue "+jobs, s.book(jobs), promise{everyChange: true, once: true, ordered: true})
	for _, f := range feeds {
		if h.gaps = gaps[f.name]; f.queue {
			judge("queue "+f.name, s.book(f.name), promise{everyChange: f.stream, existing: true, once: true, ordered: true})
			continue
		}
		// A stream's new owner repeats all that was not confirmed, in order, so the
		// first arrivals are in order. A scan's may find the row overwritten, and
		// then the old owner's late request is the first arrival of an older version.
		published := s.tap(f)
		judge("topic "+f.name, published, promise{everyChange: f.stream, existing: true, ordered: f.stream})
		judge("consumer of "+f.name, s.book(f.name), promise{everyChange: f.stream, existing: true, once: true})
		judge("archive of "+f.name, s.archived(f), promise{everyChange: f.stream, existing: true, once: true, ordered: true})
	}
	if *toOutside {
		s.checkOutside(&h, gaps, judge)
	}
}

// history is the ledger by row, in commit order.
type history struct {
	start time.Time
	rows  map[int64][]change
	// gaps are the spans of which the feed has said that it may have missed changes.
	gaps []poller.Gap
}

// owes reports whether a stream owes a change that was committed at a time.
func (h history) owes(at time.Time) bool {
	return at.After(h.start) && !slices.ContainsFunc(h.gaps, func(g poller.Gap) bool { return at.After(g.From) && at.Before(g.To) })
}

// at returns a row's last change up to a time.
func (h history) at(row int64, t time.Time) (last change) {
	for _, c := range h.rows[row] {
		if !c.At.After(t) {
			last = c
		}
	}
	return last
}

// truthful reports whether the ledger bears an event out.
func (h history) truthful(got change) bool {
	want := h.at(got.Row, got.At)
	switch got.Op {
	case event.Snapshot:
		return want.Digest == got.Digest
	case event.Upsert:
		return want.Digest == got.Digest && want.At.Equal(got.At)
	}
	return want.Digest == got.Digest && want.At.Equal(got.At) && want.Op == got.Op
}

// judge returns the ways in which a destination's events, in their order of
// arrival, break its promise.
func (h history) judge(got []change, p promise) map[string][]string {
	type version struct {
		row      int64
		at       int64
		snapshot bool
	}
	faults := map[string][]string{}
	fault := func(kind string, c fmt.Stringer) { faults[kind] = append(faults[kind], c.String()) }
	ids, newest := map[version]string{}, map[int64]change{}
	for _, c := range got {
		v := version{c.Row, c.At.UnixNano(), c.Op == event.Snapshot}
		id, repeat := ids[v]
		switch ids[v] = c.ID; {
		case !h.truthful(c):
			fault("altered", c)
		case repeat && id != c.ID:
			fault("repeated under another id", c)
		case repeat && p.once:
			fault("repeated", c)
		case !c.At.Before(newest[c.Row].At):
			newest[c.Row] = c
		case !repeat && p.ordered && (p.once || !v.snapshot): // like a scan, a snapshot is read anew
			fault("out of order", c)
		}
	}
	for row, changes := range h.rows {
		last := changes[len(changes)-1]
		for _, c := range changes {
			if _, ok := ids[version{row, c.At.UnixNano(), false}]; !ok && p.everyChange && h.owes(c.At) {
				fault("lost", c)
			}
		}
		if p.existing && last.Op != event.Delete && newest[row].Digest != last.Digest {
			fault("lost", last)
		}
	}
	return faults
}
