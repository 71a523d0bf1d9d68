package sinktest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
)

var checks = []struct {
	name        string
	run, ofCopy func(*rig) error
}{
	{"order", checkOrder, checkCopyFollows},
	{"repeats", checkRepeats, checkCopyResyncs},
	{"lapsed lease", checkLapsedLease, checkCopyLapsedLease},
	{"lasting error", checkLastingError, checkCopyLastingError},
	{"oversized row", checkOversizedRow, checkCopyOversizedRow},
}

// arrived returns an error unless the events arrived unaltered, with no others, and
// each row's first arrivals in order.
func (r *rig) arrived(want []event.Event) error {
	if r.Copy {
		latest := map[string]string{}
		for _, e := range want {
			latest[e.RowID()] = e.ID
		}
		want = slices.DeleteFunc(slices.Clone(want), func(e event.Event) bool { return latest[e.RowID()] != e.ID })
	}
	seen, last := map[string]bool{}, map[string]int{}
	for _, got := range r.Take() {
		i := slices.IndexFunc(want, func(e event.Event) bool { return e.ID == got.ID })
		switch {
		case i < 0:
			return fmt.Errorf("an event with ID %q arrived, and none was sent or a later one has replaced it", got.ID)
		case !r.same(got, want[i]):
			return fmt.Errorf("event %d arrived altered", i)
		case !seen[got.ID] && i < last[got.RowID()]:
			return fmt.Errorf("event %d arrived after a later change to its row", i)
		}
		seen[got.ID], last[got.RowID()] = true, max(i, last[got.RowID()])
	}
	if len(seen) < len(want) {
		return fmt.Errorf("%d of %d confirmed events arrived", len(seen), len(want))
	}
	return nil
}

func (r *rig) same(got, sent event.Event) bool {
	if !r.JSON {
		return bytes.Equal(got.Data, sent.Data)
	}
	var a, b struct {
		ID          int
		Front, Back *string
	}
	plain, err := r.schema.Convert(nil, event.Plain, sent.Format, sent.Data)
	return errors.Join(err, json.Unmarshal(got.Data, &a), json.Unmarshal(plain, &b)) == nil && reflect.DeepEqual(a, b)
}

// A row's changes keep their order, within a batch and from one to the next.
func checkOrder(r *rig) error {
	all := r.batch(4)
	for events := range slices.Chunk(slices.Clone(all.Events), 6) {
		if err := r.send(r.t.Context(), poller.Batch{Schema: all.Schema, OrderingKey: all.OrderingKey, Events: events}); err != nil {
			return err
		}
	}
	return r.arrived(all.Events)
}

// After a crash a batch comes again, perhaps with more behind it.
func checkRepeats(r *rig) error {
	all := r.batch(2)
	lengths := []int{2, 4}
	if r.Copy {
		lengths = append(lengths, 2) // from a replica that has lost its lease
	}
	for _, n := range lengths {
		if err := r.send(r.t.Context(), poller.Batch{Schema: all.Schema, OrderingKey: all.OrderingKey, Events: slices.Clone(all.Events[:n])}); err != nil {
			return fmt.Errorf("a batch with repeats failed: %w", err)
		}
	}
	return r.arrived(all.Events)
}

// When a lease lapses, the context of a call ends. Another replica may then send later
// changes, so the sink must give up, and must not blame the events.
func checkLapsedLease(r *rig) error {
	b := r.batch(1)
	lapsed, cancel := context.WithCancel(r.t.Context())
	cancel()
	if err := r.send(lapsed, b); err == nil || len(r.Take()) > 0 {
		return errors.New("a batch was sent or confirmed after its context had ended")
	}
	if err := r.givesUp(b); err != nil {
		return err
	}
	return r.arrived(b.Events)
}

// givesUp returns an error unless the sink gives up a batch while its destination hangs, and takes it afterwards.
func (r *rig) givesUp(b poller.Batch) error {
	mend := r.Hang()
	ctx, cancel := context.WithTimeout(r.t.Context(), 200*time.Millisecond)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- r.send(ctx, b) }()
	select {
	case err := <-done:
		if mend(); err == nil || poller.IsPermanent(err) || poller.Describe(r.Sink, Table).Lasting(err) {
			return fmt.Errorf("a call that got no answer must fail, and be neither permanent nor lasting, but gave: %v", err) //nolint:errorlint // it may be nil
		}
	case <-time.After(r.patience):
		mend()
		return errors.New("a call went on long after its context had ended")
	}
	if err := r.send(r.t.Context(), b); err != nil {
		return fmt.Errorf("the sink did not recover: %w", err)
	}
	return nil
}

// A destination that is set up wrongly is no fault of the rows, and is not waited for.
func checkLastingError(r *rig) error {
	b := r.batch(1)
	if err := r.failsLastingly(b); err != nil {
		return err
	}
	return r.arrived(b.Events)
}

// failsLastingly returns an error unless a batch fails lastingly while the destination is broken, and goes afterwards.
func (r *rig) failsLastingly(b poller.Batch) error {
	mend := r.Break()
	err := r.send(r.t.Context(), b)
	switch mend(); {
	case err == nil:
		return errors.New("a batch was confirmed while the destination was broken")
	case poller.IsPermanent(err):
		return fmt.Errorf("a broken destination gave a permanent error, which would reject every row: %w", err)
	case !poller.Describe(r.Sink, Table).Lasting(err):
		return fmt.Errorf("the destination's Lasting does not know this error: %w", err)
	}
	if err := r.send(r.t.Context(), b); err != nil {
		return fmt.Errorf("the sink did not recover: %w", err)
	}
	return nil
}

var oversizedText = strings.Repeat("€", 2_000_000)

// writeOversizedRow writes a row of 12 MB between two small ones.
func (r *rig) writeOversizedRow() {
	r.write("Front", "before", 1)
	r.write("Front", oversizedText, 2)
	r.write("Back", oversizedText, 2)
	r.write("Front", "after", 3)
}

// A row of 12 MB either arrives or is rejected, and holds up no other.
func checkOversizedRow(r *rig) error {
	r.writeOversizedRow()
	var confirmed []event.Event
	rejects, err := r.poll(poller.Wrap(r.Sink, func(ctx context.Context, b poller.Batch, next func(context.Context) error) error {
		events := slices.Clone(b.Events)
		err := next(ctx)
		if err == nil {
			confirmed = append(confirmed, events...)
		}
		return err
	}))
	if err != nil && !errors.Is(err, poller.ErrRejected) {
		return fmt.Errorf("a large row holds up the feed: give a permanent error for it, or set Destination.MaxEventBytes: %w", err)
	}
	if slices.ContainsFunc(rejects, func(r poller.Reject) bool { return r.Key != "ID=2" }) {
		return fmt.Errorf("small rows were rejected: %v", rejects)
	}
	return r.arrived(confirmed)
}
