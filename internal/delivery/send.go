package delivery

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
)

// maxAttempts is how often a pipeline that has worked tries a batch before it is stuck.
const maxAttempts = 3

var errStuck = errors.New("the pipeline has let go")

// deliver returns nil once each item of a batch is sent or recorded as refused.
func (p *Pipeline[P]) deliver(orderingKey string, items []*Item, mark *Mark[P]) (err error) {
	ctx := trace.ContextWithSpanContext(p.ctx, items[0].chunk.span)
	if p.cfg.Trace != nil {
		var done func(error)
		ctx, done = p.cfg.Trace(ctx, items[0].Target, len(items))
		defer func() { done(err) }()
	}
	receipt := Receipt[P]{Mark: mark, Events: len(items)}
	for rest := items; len(rest) > 0; {
		run := rest[:runLength(rest)]
		if rest = rest[len(run):]; run[0].Refusal != nil {
			continue
		}
		// Halving a run that is refused for good finds the items to blame.
		err := failure.Bisect(run, func(part []*Item) (bool, error) {
			err := p.retry(ctx, part[0].Target, true, func(ctx context.Context) error { return p.offer(ctx, orderingKey, part, &receipt) })
			if !failure.IsPermanent(err) {
				return false, err
			} else if len(part) == 1 {
				part[0].Refusal = err
			}
			return true, nil
		})
		if err != nil {
			return err
		}
	}
	for _, it := range items {
		if it.Refusal != nil {
			receipt.Refused = append(receipt.Refused, it)
		}
	}
	// A commit that failed may have happened, so this is never a reason to let go:
	// the items would be read again under other marks, and written twice.
	if mark != nil || len(receipt.Refused) > 0 {
		err = p.retry(ctx, items[0].Target, false, func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, p.cfg.Timeout)
			defer cancel()
			return p.cfg.Record(ctx, receipt)
		})
	}
	if err == nil && p.cfg.Delivered != nil {
		p.cfg.Delivered(ctx, items)
	}
	return err
}

// runLength returns how many leading items make one request: those of one schema,
// within their target's limits. An item that is already refused stands alone.
func runLength(items []*Item) int {
	first, t, bytes := items[0], items[0].Target, 0
	for n, it := range items {
		bytes += len(it.Event.Data)
		if n > 0 && (first.Refusal != nil || it.Refusal != nil || it.Target != t || it.Event.SchemaName != first.Event.SchemaName ||
			n == t.BatchEvents || t.BatchBytes > 0 && bytes > t.BatchBytes) {
			return n
		}
	}
	return len(items)
}

// offer makes one attempt to send items, or to add their writes to a receipt.
func (p *Pipeline[P]) offer(ctx context.Context, orderingKey string, items []*Item, receipt *Receipt[P]) error {
	t, b := items[0].Target, Batch{Schema: items[0].Schema, OrderingKey: orderingKey, Events: make([]event.Event, len(items))}
	for i, it := range items {
		b.Events[i] = it.Event
	}
	call := func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, p.cfg.Timeout)
		defer cancel()
		if receipt.Mark == nil {
			return t.Send(ctx, b)
		}
		writes, err := t.Mutations(ctx, b)
		if err == nil {
			receipt.Writes = append(receipt.Writes, writes...)
		}
		return err
	}
	if p.cfg.Guard == nil || receipt.Mark != nil {
		return call(ctx)
	}
	return p.cfg.Guard(ctx, call)
}

// retry calls f until it succeeds or fails for good, or the pipeline ends or is stuck.
func (p *Pipeline[P]) retry(ctx context.Context, t *Target, mayLetGo bool, f func(context.Context) error) error {
	for attempt, began := 1, time.Now(); ; attempt++ {
		err := f(ctx)
		switch {
		case err == nil, failure.IsPermanent(err), ctx.Err() != nil:
			return err
		case p.cfg.Failed != nil && p.cfg.Failed(ctx, t, err):
			return err
		case mayLetGo && p.getsStuck(err, attempt >= maxAttempts || time.Since(began) >= p.cfg.Patience):
			return errStuck
		}
		if err := p.outage.Wait(ctx, err); err != nil {
			return err
		}
	}
}

// getsStuck reports whether the pipeline is stuck after a failed attempt.
func (p *Pipeline[P]) getsStuck(err error, triedEnough bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stuck == nil && !p.finishing && (triedEnough || !p.proven) {
		p.stuck = err
		if p.changed.Raise(); p.interrupt != nil {
			p.interrupt()
		}
	}
	return p.stuck != nil
}
