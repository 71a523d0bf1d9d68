package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/queue"
)

// errNotTried is the result of an event that must come again through no fault
// of its own: one ahead of it in its row failed, or the consumer is stopping.
var errNotTried = errors.New("not tried")

// run is one call of Run or RunBatch.
type run struct {
	*Consumer
	reader  *reader
	handler BatchHandler
	batches bool
	stop    context.CancelCauseFunc // ends intake

	failOnce sync.Once
	failure  error // read only after all workers have returned
}

// fail stops the run. The first error is the one that Run returns.
func (r *run) fail(err error) {
	if err != nil {
		r.failOnce.Do(func() { r.failure = err })
		r.stop(err)
	}
}

// delivery is a message on its way to a handler. One worker owns it at a time.
type delivery struct {
	event      Event
	id         string // the transport's
	row        string // the event's group, which is its row unless the table has ordering columns
	attributes map[string]string
	run        *run
	parseErr   error
	result     error // of the latest process

	inOnce  bool // ExactlyOnce has had the event in this call of the handler
	applied bool // and its transaction committed, in this call or an earlier one

	claim *queue.Delivery // from a queue

	// The rest is for a subscription.
	message *subscription.Message
	size    int
	arrived time.Time
	settled bool
	pause   time.Duration // before the next attempt
}

func (r *run) newDelivery(id string, attributes map[string]string, data []byte) *delivery {
	d := &delivery{id: id, row: id, attributes: attributes, run: r}
	if d.event.Event, d.parseErr = parse(attributes, data); d.parseErr == nil {
		d.row = d.event.Group()
	} else if e := (event.Event{ID: attributes[event.AttrID]}); e.ID != "" {
		d.row = cmp.Or(attributes[event.AttrGroup], e.RowID()) // the row's later events must not pass even a damaged one
	}
	d.event.Attempt, d.event.from = 1, d
	return d
}

// process gives every delivery of a batch its result. Waits end with intake, and
// handlers run under work.
func (r *run) process(intake, work context.Context, batch []*delivery) {
	damaged, failed := map[string]bool{}, map[string]bool{} // by row
	good := make([]*delivery, 0, len(batch))
	for _, d := range batch {
		if d.result = errNotTried; !damaged[d.row] {
			d.result = r.open(intake, d)
		}
		if d.result != nil {
			damaged[d.row] = true
			continue
		}
		good = append(good, d)
	}
	try := func(part []*delivery) (bool, error) { return r.try(intake, work, part, failed), nil }
	// An event that has failed before goes alone, and spares the others the halving.
	retried := func(d *delivery) bool { return d.event.Attempt > 1 }
	for len(good) > 0 {
		n := slices.IndexFunc(good, retried)
		if n < 0 {
			n = len(good)
		}
		n = max(n, 1)
		_ = failure.Bisect(good[:n], try)
		good = good[n:]
	}
}

// open makes d's event ready for a handler, or returns d's result.
func (r *run) open(ctx context.Context, d *delivery) error {
	err := d.parseErr
	if err == nil {
		err = r.reader.complete(ctx, &d.event)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrUndecodable):
		r.report(ctx, fmt.Errorf("message %s: %w", d.id, err))
		return Permanent(err)
	case ctx.Err() == nil:
		r.fail(fmt.Errorf("message %s of %s: %w", d.id, r.cfg.Source, err))
	}
	return errNotTried
}

// try calls the handler, and reports whether the batch failed and must be halved to
// find the event at fault. Nothing is tried after a failure in its own row.
func (r *run) try(intake, work context.Context, batch []*delivery, failed map[string]bool) (split bool) {
	free := batch[:0:0]
	for _, d := range batch {
		if d.result = errNotTried; !failed[d.row] && intake.Err() == nil {
			free = append(free, d)
		}
	}
	if len(free) == 0 {
		return false
	}
	switch err := r.call(work, free); {
	case err == nil:
		for _, d := range free {
			d.result = nil
		}
	case work.Err() != nil: // the stop or a lost claim is to blame, not the events
		for _, d := range free {
			failed[d.row] = true
		}
	case len(free) == 1:
		free[0].result = err
		failed[free[0].row] = true
	default:
		return true
	}
	return false
}

// call calls the handler once.
func (r *run) call(ctx context.Context, batch []*delivery) error {
	events := make([]*Event, len(batch))
	for i, d := range batch {
		e := d.event // a copy, so that what one attempt does to it the next does not see
		events[i], d.inOnce = &e, false
	}
	ctx, call := r.tel.startCall(ctx, batch)
	return attempt.Call(ctx, r.cfg.Timeout, func(ctx context.Context) error { return r.handler(ctx, events) }, func(result attempt.Result) {
		if result.Stack != "" {
			r.log.ErrorContext(ctx, "a handler panicked", "event", batch[0].event.ID, "stack", result.Stack)
		} else if errors.Is(result.Err, attempt.ErrExited) { // it takes the worker with it
			r.fail(errors.New("consumer: a handler ended its goroutine"))
		}
		r.tel.endCall(ctx, call, batch, result.Kind)
	})
}

// outcome is what becomes of a delivery.
type outcome int

const (
	acknowledge outcome = iota
	giveBack            // with no attempt lost
	retry
	deadLetter
)

func (c *Config) policy() attempt.Policy {
	return attempt.Policy{MaxAttempts: c.MaxAttempts, MinBackoff: c.MinBackoff, MaxBackoff: c.MaxBackoff}
}

func (c *Config) judge(attempts int, result error) outcome {
	switch {
	case result == nil:
		return acknowledge
	case result == errNotTried: //nolint:errorlint // never wrapped
		return giveBack
	case c.policy().Final(attempts, result):
		return deadLetter
	}
	return retry
}
