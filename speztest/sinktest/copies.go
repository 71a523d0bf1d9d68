package sinktest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller"
)

// copier returns a feed that has nothing set but its name, its table and its sink. It creates its change stream if
// need be.
func (r *rig) copier(name string, sink poller.Sink) *poller.Poller {
	p, err := poller.New(poller.Config{
		Source: r.env.Spanner, Feed: name, Sink: sink, Tables: []poller.Table{{Name: Table}}, Once: true,
		Logger:      slog.New(slog.NewTextHandler(r.t.Output(), nil)),
		GracePeriod: time.Second, CheckpointInterval: 100 * time.Millisecond,
	})
	r.must(err)
	ddl, err := p.SourceDDL(r.t.Context())
	r.must(err)
	if len(ddl.Stream) > 0 {
		r.must(r.env.ApplyDDL(r.t.Context(), ddl.Stream...))
	}
	return p
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) remove(id int) {
	_, err := r.env.Spanner.Apply(r.t.Context(), []*spanner.Mutation{spanner.Delete(Table, spanner.Key{id})})
	r.must(err)
}

// catchUp runs a feed once, and returns an error unless the copy then has these rows, by the text in their column
// Front.
func (r *rig) catchUp(p *poller.Poller, want map[int]string) error {
	ctx, cancel := context.WithTimeout(r.t.Context(), 2*r.patience)
	defer cancel()
	if err := cmp.Or(p.Run(ctx), ctx.Err()); err != nil {
		return err
	}
	return r.holds(want)
}

func (r *rig) holds(want map[int]string) error {
	got := map[int]string{}
	for _, e := range r.Take() {
		var row struct {
			ID    int
			Front string
		}
		if err := json.Unmarshal(e.Data, &row); err != nil {
			return err
		}
		got[row.ID] = row.Front
	}
	if !maps.Equal(got, want) {
		return fmt.Errorf("the copy has %.40v, and the source %.40v", got, want)
	}
	return nil
}

// A copy gets the rows that exist, and then each change. It belongs to its feed.
func checkCopyFollows(r *rig) error {
	r.write("Front", "old", 1, 2, 3)
	p := r.copier("first", r.Sink)
	if err := r.catchUp(p, map[int]string{1: "old", 2: "old", 3: "old"}); err != nil {
		return err
	}
	const text = "\"é\x01😀"
	r.write("Front", "between", 2, 4)
	r.write("Front", text, 2)
	r.remove(3)
	want := map[int]string{1: "old", 2: text, 4: "between"}
	if err := r.catchUp(p, want); err != nil {
		return err
	}
	if err := r.catchUp(r.copier("second", r.Sink), want); !strings.Contains(fmt.Sprint(err), "switch-sink") {
		return fmt.Errorf("a second feed must be refused, but gave: %v", err) //nolint:errorlint // it may be nil
	}
	return nil
}

// Changes that come again do no harm, and a resync removes a row whose delete was never sent.
func checkCopyResyncs(r *rig) error {
	r.write("Front", "old", 1, 2)
	p := r.copier("first", r.Sink)
	if err := r.catchUp(p, map[int]string{1: "old", 2: "old"}); err != nil {
		return err
	}
	r.write("Front", "between", 1, 3)
	again, err := r.capture(p)
	if err != nil {
		return err
	}
	r.write("Front", "new", 1)
	r.remove(3)
	if err := r.catchUp(p, map[int]string{1: "new", 2: "old"}); err != nil {
		return err
	}
	for _, b := range again {
		r.must(r.Sink.Send(r.t.Context(), b))
	}
	if err := r.catchUp(p, map[int]string{1: "new", 2: "old"}); err != nil {
		return fmt.Errorf("after repeats: %w", err)
	}
	r.remove(2)
	r.must(p.Feed().Delete(r.t.Context(), poller.DeleteOptions{}))
	if err := r.catchUp(p, map[int]string{1: "new"}); err != nil {
		return fmt.Errorf("after the feed was made anew: %w", err)
	}
	return nil
}

// capture runs a feed once, and returns the batches that it sent.
func (r *rig) capture(p *poller.Poller) (batches []poller.Batch, err error) {
	var mu sync.Mutex
	noting := poller.Wrap(r.Sink, func(ctx context.Context, b poller.Batch, next func(context.Context) error) error {
		mu.Lock()
		batches = append(batches, b)
		mu.Unlock()
		return next(ctx)
	})
	err = r.copier(p.Feed().Name, noting).Run(r.t.Context())
	return batches, err
}

// change returns a batch with a change to a copy that is filled.
func (r *rig) change() poller.Batch {
	p := r.copier("first", r.Sink)
	r.must(r.catchUp(p, nil))
	r.write("Front", "text", 1)
	batches, err := r.capture(p)
	r.must(err)
	return batches[0]
}

func checkCopyLapsedLease(r *rig) error {
	b := r.change()
	if err := r.givesUp(b); err != nil {
		return err
	}
	return r.holds(map[int]string{1: "text"})
}

func checkCopyLastingError(r *rig) error {
	if err := r.failsLastingly(r.change()); err != nil {
		return err
	}
	return r.holds(map[int]string{1: "text"})
}

func checkCopyOversizedRow(r *rig) error {
	r.writeOversizedRow()
	p, want := r.copier("first", r.Sink), map[int]string{1: "before", 2: oversizedText, 3: "after"}
	if err := r.catchUp(p, want); !errors.Is(err, poller.ErrRejected) {
		return err
	}
	rejects, err := p.Feed().Rejects(r.t.Context(), poller.Reject{}, 10)
	if err != nil || slices.ContainsFunc(rejects, func(r poller.Reject) bool { return r.Key != "ID=2" }) {
		return cmp.Or(err, fmt.Errorf("small rows were rejected: %v", rejects))
	}
	delete(want, 2)
	return r.holds(want)
}
