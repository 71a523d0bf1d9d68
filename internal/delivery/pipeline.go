package delivery

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/internal/cond"
	"github.com/spez/spez/internal/outage"
)

// ErrStalled tells a reader to close its read and call [Pipeline.Resume].
var ErrStalled = errors.New("the destination has stalled")

const (
	// briefPatience replaces [Config.Patience] where waiting is unlikely to pay: the
	// destination has yet to confirm anything, or others hold all the room.
	briefPatience = 250 * time.Millisecond
	// maxRemembered bounds the delivered events that a stuck pipeline remembers.
	maxRemembered = 100_000
)

// Pipeline carries one reader's events to their targets, through lanes that run side
// by side. Its one invariant: the confirmed mark moves over a chunk only when that
// chunk and every earlier one has been delivered whole.
//
// A pipeline whose target keeps failing is stuck. It lets go of its items, and the
// reader reads them again from the confirmed position, as it would after a crash.
type Pipeline[P any] struct {
	cfg     Config[P]
	ctx     context.Context // ends the lanes
	end     context.CancelCauseFunc
	outage  *outage.Tracker
	account account
	senders sync.WaitGroup

	mu        sync.Mutex
	lanes     map[laneID]*lane
	busy      int          // lanes that have a sender
	pending   []pending[P] // unconfirmed, oldest first
	tail      int64        // the seq of the last chunk pushed
	flushed   int64        // chunks up to this seq wait for no fuller batch
	linger    *time.Timer
	confirmed Mark[P]
	changed   cond.Signal

	// doubts counts the lanes that have a suspect.
	doubts int
	// pushedAt is when the last chunk with items came.
	pushedAt time.Time
	// lent is the seq of the one chunk that may pass outside the budget for a suspect's sake, since a
	// very large one leaves no room for a witness. full is set while there is no room even so.
	lent int64
	full bool
	// proven is set once a batch gets through. Until then the pipeline holds one chunk.
	proven bool
	// stuck is the failure that made it let go, until Resume. retrying stays set from
	// then until it is proven again, and keeps it to one batch at a time, besides suspects.
	stuck    error
	retrying bool
	// finishing is set once the reader has gone for good, and nothing may be let go.
	finishing bool
	interrupt context.CancelFunc // ends the reader's step
	wanted    int64              // the size of the last chunk that found no room
	// delivered has the IDs of events that got through in chunks that were let go.
	delivered map[string]bool
}

type pending[P any] struct {
	*progress
	position P
}

// New returns a pipeline that sends until ctx ends. The caller must close it.
func New[P any](ctx context.Context, cfg Config[P]) *Pipeline[P] {
	p := &Pipeline[P]{cfg: cfg, outage: outage.New(cfg.Log, "send"), lanes: map[laneID]*lane{}}
	p.confirmed.Position = cfg.Start
	p.ctx, p.end = context.WithCancelCause(ctx)
	p.proven, p.finishing = cfg.Patience == 0, cfg.Patience == 0
	return p
}

// Step returns a context for one step of the reader, which ends if the pipeline gets stuck.
func (p *Pipeline[P]) Step(ctx context.Context) (context.Context, context.CancelFunc) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if ctx, p.interrupt = context.WithCancel(ctx); p.stuck != nil {
		p.interrupt()
	}
	return ctx, p.interrupt
}

// Push adds a chunk, whose items then belong to the pipeline. It waits for room.
func (p *Pipeline[P]) Push(ctx context.Context, c Chunk[P]) error {
	var timeUp <-chan time.Time
	for {
		p.mu.Lock()
		retry, patience, err := p.admit(ctx, c)
		p.mu.Unlock()
		if retry == nil {
			return err
		}
		if p.flush(); timeUp == nil && patience > 0 {
			timeUp = time.After(patience)
		}
		select {
		case <-retry:
		case <-timeUp:
			return ErrStalled
		case <-ctx.Done():
			return ctx.Err()
		case <-p.ctx.Done():
		}
	}
}

// admit adds a chunk, or returns what to wait for before trying again, and how long.
func (p *Pipeline[P]) admit(
	ctx context.Context, c Chunk[P],
) (retry <-chan struct{}, patience time.Duration, err error) {
	patience, p.wanted = p.cfg.Patience, c.Size
	if !p.proven || len(p.pending) == 0 {
		patience = min(patience, briefPatience)
	}
	switch {
	case p.ctx.Err() != nil:
		return nil, 0, context.Cause(p.ctx)
	case p.stuck != nil:
		return nil, 0, ErrStalled
	case !p.proven && p.doubts == 0 && len(p.pending) > 0 && c.Size > 0:
		return p.changed.Next(), patience, nil
	}
	if p.doubts > 0 {
		p.shed()
	}
	retry = p.cfg.Budget.take(&p.account, c.Size, p.proven, false)
	if retry != nil && p.doubts > 0 && p.lent <= p.confirmed.Seq {
		retry, c.Size, p.lent = nil, 0, p.tail+1
	}
	if p.full = retry != nil && p.doubts > 0; retry == nil {
		p.wanted = 0
		p.add(ctx, c)
	}
	return retry, patience, nil
}

func (p *Pipeline[P]) add(ctx context.Context, c Chunk[P]) {
	if p.tail++; len(c.Items) > 0 {
		p.pushedAt = time.Now()
	}
	chunk := &progress{seq: p.tail, items: c.Items, size: c.Size, span: trace.SpanContextFromContext(ctx)}
	if last := len(p.pending) - 1; last >= 0 && len(c.Items) == 0 && len(p.pending[last].items) == 0 {
		p.pending = p.pending[:last] // bare marks must not pile up behind a slow target
	}
	p.pending = append(p.pending, pending[P]{chunk, c.Position})
	bytes := int64(1)
	for i := range c.Items {
		bytes += int64(c.Items[i].Bytes())
	}
	for i := range c.Items {
		it := &c.Items[i]
		it.share = c.Size * int64(it.Bytes()) / bytes
		if it.chunk, it.done = chunk, p.delivered[it.Event.ID]; it.done {
			delete(p.delivered, it.Event.ID)
			continue
		}
		it.prepare()
		chunk.left++
		p.laneOf(it).add(it)
	}
	if c.Linger == 0 {
		p.flushed = p.tail
	} else if p.linger == nil && len(c.Items) > 0 {
		p.linger = time.AfterFunc(c.Linger, p.flush)
	}
	p.advance()
	p.wake()
}

// advance confirms the chunks at the head that have been delivered whole.
func (p *Pipeline[P]) advance() {
	before, size := p.confirmed.Seq, int64(0)
	for len(p.pending) > 0 && p.pending[0].left == 0 {
		p.confirmed, size = Mark[P]{p.pending[0].seq, p.pending[0].position}, size+p.pending[0].size
		p.pending[0], p.pending = pending[P]{}, p.pending[1:]
	}
	if size > 0 {
		p.cfg.Budget.give(&p.account, size)
	}
	if p.confirmed.Seq != before && p.cfg.Confirmed != nil {
		p.cfg.Confirmed(p.confirmed)
	}
	p.changed.Raise()
}

// Drain waits until everything pushed has been confirmed.
func (p *Pipeline[P]) Drain(ctx context.Context) error {
	return p.await(ctx, func() bool { return len(p.pending) == 0 })
}

// await waits for a condition, which is asked under the lock.
func (p *Pipeline[P]) await(ctx context.Context, holds func() bool) error {
	p.flush()
	for {
		p.mu.Lock()
		stuck, held, changed := p.stuck, holds(), p.changed.Next()
		p.mu.Unlock()
		if stuck != nil {
			return ErrStalled
		} else if held {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-p.ctx.Done():
			return context.Cause(p.ctx)
		}
	}
}

// Resume waits until a pipeline that stalled or got stuck can take a chunk again,
// and returns the position to read on from. It fails only if sending or ctx ends.
func (p *Pipeline[P]) Resume(ctx context.Context) (P, error) {
	var last *P
	var full bool
	err := p.await(ctx, func() bool {
		if n := len(p.pending); n > 0 && p.doubts > 0 {
			last, full = new(p.pending[n-1].position), p.full
		}
		return len(p.pending) == 0 || last != nil
	})
	if err == nil && last != nil { // a suspect waits for the rows that follow
		if full {
			err = gax.Sleep(ctx, p.cfg.Patience)
		}
		return *last, err
	}
	if errors.Is(err, ErrStalled) {
		var recovered <-chan struct{}
		wait, wasProven := p.letGo(ctx)
		if !wasProven { // one that worked until now need not queue behind those that never did
			wait, recovered = p.cfg.Budget.scheduleRetry(wait)
		}
		select {
		case <-time.After(wait):
		case <-recovered:
		case <-ctx.Done():
		}
		err = ctx.Err()
	}
	// Keeping the room first spares a read whose rows would find none.
	for err == nil {
		retry := p.cfg.Budget.take(&p.account, p.wanted, p.isProven(), true)
		if retry == nil {
			break
		}
		select {
		case <-retry:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.confirmed.Position, err
}

func (p *Pipeline[P]) isProven() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.proven
}

// letGo drops a stuck pipeline's items once the attempts under way have ended, and
// returns how long to pause.
func (p *Pipeline[P]) letGo(ctx context.Context) (pause time.Duration, wasProven bool) {
	for {
		p.mu.Lock()
		busy, changed := p.busy, p.changed.Next()
		if busy == 0 {
			break
		}
		p.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return 0, false
		}
	}
	defer p.mu.Unlock()
	if p.delivered == nil || len(p.delivered) > maxRemembered {
		p.delivered = map[string]bool{}
	}
	// A refusal that is not on record is tried again, and its row's later versions must then follow it.
	unrecorded := map[string]bool{}
	for _, c := range p.pending {
		for _, it := range c.items {
			if it.Refusal != nil && !it.done {
				unrecorded[it.Event.Group()] = true
			} else if it.done || it.sent && !unrecorded[it.Event.Group()] {
				p.delivered[it.Event.ID] = true
			}
		}
	}
	p.cfg.Budget.give(&p.account, math.MaxInt64)
	pause, wasProven = p.outage.Failed(ctx, p.stuck), p.proven
	p.pending, p.lanes, p.wanted, p.lent, p.full = nil, map[laneID]*lane{}, 0, 0, false
	p.stuck, p.proven, p.retrying = nil, false, true
	return pause, wasProven
}

// Finish keeps trying whatever the pipeline still holds until it is confirmed or
// sending ends, and then closes it. The reader must have gone.
func (p *Pipeline[P]) Finish() error {
	p.mu.Lock()
	p.finishing, p.stuck = true, nil
	p.mu.Unlock()
	defer p.Close()
	return p.Drain(context.Background())
}

// Close ends the lanes, and gives back the memory of what they did not deliver.
func (p *Pipeline[P]) Close() {
	p.end(nil)
	p.flush()
	p.senders.Wait()
	p.cfg.Budget.give(&p.account, math.MaxInt64)
}
