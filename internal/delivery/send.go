package delivery

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
)

// maxAttempts is how often a pipeline that has worked tries a batch before it is stuck.
const maxAttempts = 3

var errStuck = errors.New("the pipeline has let go")

// deliver returns nil once each item of a batch is sent or recorded as refused.
func (p *Pipeline[P]) deliver(l *lane, items []*Item, mark *Mark[P]) (err error) {
	ctx := trace.ContextWithSpanContext(p.ctx, items[0].chunk.span)
	if p.cfg.Trace != nil {
		var done func(error)
		ctx, done = p.cfg.Trace(ctx, items[0].Target, len(items))
		defer func() { done(err) }()
	}
	receipt := Receipt[P]{Mark: mark, Events: len(items)}
	for rest := items; len(rest) > 0; {
		run := rest[:runLength(rest)]
		rest = rest[len(run):]
		// Halving a run that is refused for good finds the items to blame.
		err := failure.Bisect(run, func(part []*Item) (bool, error) {
			return p.sendPart(ctx, l, items, part, &receipt)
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

// sendPart sends what is left of a part of a batch, and reports whether the part must be split.
func (p *Pipeline[P]) sendPart(
	ctx context.Context, l *lane, batch, part []*Item, receipt *Receipt[P],
) (split bool, err error) {
	if slices.ContainsFunc(part, (*Item).decided) {
		part = slices.DeleteFunc(slices.Clone(part), (*Item).decided)
	}
	if len(part) == 0 {
		return false, nil
	}
	if len(part) > 1 {
		err := p.attempt(ctx, l, part, receipt)
		if failure.IsPermanent(err) {
			return true, nil
		}
		return false, err
	}
	it := part[0]
	witnessed := !it.doubted.IsZero() && it.Target.acceptedAfter(it.doubted)
	switch err := p.attemptAlone(ctx, l, it, receipt); {
	case !failure.IsPermanent(err):
		return false, err
	case witnessed || !p.cfg.Doubt || receipt.Mark != nil || failure.IsUnsendable(err):
		p.blame(it, err)
		return false, nil
	default:
		return false, p.judge(ctx, l, batch, it, err)
	}
}

// attemptAlone is attempt for one item. A delete that is refused is offered again with its key alone.
func (p *Pipeline[P]) attemptAlone(ctx context.Context, l *lane, it *Item, receipt *Receipt[P]) error {
	whole := it.Event.Data
	err := p.attempt(ctx, l, []*Item{it}, receipt)
	if failure.IsPermanent(err) && it.dropBefore() {
		if err = p.attempt(ctx, l, []*Item{it}, receipt); err != nil {
			it.Event.Data = whole
		}
	}
	return err
}

func (it *Item) decided() bool { return it.sent || it.Refusal != nil }

// attempt offers items until they are taken or refused for good, or the pipeline ends or is stuck.
// The receipt may be nil unless the target is transactional.
func (p *Pipeline[P]) attempt(ctx context.Context, l *lane, items []*Item, receipt *Receipt[P]) error {
	return p.retry(ctx, items[0].Target, true, func(ctx context.Context) error {
		if receipt != nil && receipt.Mark != nil {
			return p.addWrites(ctx, items, receipt)
		}
		return p.offer(ctx, l, items)
	})
}

// runLength returns how many leading items make one request: those of one schema,
// within their target's limits. An item that is already refused stands alone.
func runLength(items []*Item) int {
	first, t, bytes := items[0], items[0].Target, 0
	for n, it := range items {
		bytes += it.Bytes()
		alike := first.Refusal == nil && it.Refusal == nil && it.Target == t && it.Event.SchemaName == first.Event.SchemaName
		if n > 0 && (!alike || n == t.BatchEvents || t.BatchBytes > 0 && bytes > t.BatchBytes) {
			return n
		}
	}
	return len(items)
}

func batchOf(items []*Item) Batch {
	b := Batch{Schema: items[0].Schema, Events: make([]event.Event, len(items))}
	for i, it := range items {
		b.Events[i] = it.Event
		if it.Target.Rows {
			b.Rows, b.Keys = append(b.Rows, it.row), append(b.Keys, it.Key)
		}
	}
	return b
}

// offer makes one attempt to send items.
func (p *Pipeline[P]) offer(ctx context.Context, l *lane, items []*Item) error {
	t, b := items[0].Target, batchOf(items)
	b.OrderingKey = l.orderingKey
	send := func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, p.cfg.Timeout)
		defer cancel()
		began := time.Now()
		if err := t.Send(ctx, b); err != nil {
			return err
		}
		t.accept(began)
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, it := range items {
			it.sent = true
		}
		return nil
	}
	if p.cfg.Guard == nil {
		return send(ctx)
	}
	return p.cfg.Guard(ctx, send)
}

// addWrites makes one attempt to add the writes of items to a receipt.
func (p *Pipeline[P]) addWrites(ctx context.Context, items []*Item, receipt *Receipt[P]) error {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.Timeout)
	defer cancel()
	writes, err := items[0].Target.Mutations(ctx, batchOf(items))
	if err == nil {
		receipt.Writes = append(receipt.Writes, writes...)
	}
	return err
}

// retry calls f until it succeeds or fails for good, or the pipeline ends or is stuck.
func (p *Pipeline[P]) retry(ctx context.Context, t *Target, mayLetGo bool, f func(context.Context) error) error {
	for attempt, began := 1, time.Now(); ; attempt++ {
		err := f(ctx)
		triedEnough := err != nil && (attempt >= maxAttempts || time.Since(began) >= p.cfg.Patience || !p.isProven())
		switch {
		case err == nil, failure.IsPermanent(err), ctx.Err() != nil:
			return err
		case p.cfg.Failed != nil && p.cfg.Failed(ctx, t, err):
			return err
		case mayLetGo && p.getsStuck(err, triedEnough):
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
	if p.stuck == nil && !p.finishing && triedEnough {
		p.stuck = err
		if p.changed.Raise(); p.interrupt != nil {
			p.interrupt()
		}
	}
	return p.stuck != nil
}
