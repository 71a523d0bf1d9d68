package queue

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/grace"
	"github.com/spez/spez/internal/outage"
)

const (
	// firstPause follows a claim that found something. Pauses double from there.
	firstPause = 4 * time.Millisecond
	// linger is how long a result waits for others to share its commit.
	linger = 50 * time.Millisecond
	// shutdownTimeout bounds the calls that are still made after a stop.
	shutdownTimeout = 5 * time.Second
)

// loop is one call of Run or RunBatch. A single goroutine claims and settles, in
// turn, so that it claims no more while it cannot settle. Handlers run in the
// pool, and keepLeases works beside both.
type loop struct {
	*Receiver
	batches bool
	pool    *pool
	outage  *outage.Tracker

	// The rest belongs to the claiming goroutine.
	held          int   // messages claimed and not yet settled
	heldBytes     int64 // their size
	crashSuspects int   // how many of them are suspects
	awaitsRoom    bool  // the next due message needs bytes that only settling frees

	batch      []*Delivery // being gathered
	batchBytes int64
	batchAt    time.Time // when it goes out, full or not

	results  verdicts
	settleAt time.Time

	pollAt time.Time
	pause  time.Duration
	swept  bool // for Once: nothing was held or found, so the next claim sweeps to be sure
}

func newLoop(r *Receiver, batches bool, h BatchHandler) *loop {
	return &loop{Receiver: r, batches: batches, pool: newPool(r, h), outage: outage.New(r.log, "receive"), results: verdicts{}}
}

func (l *loop) run(ctx context.Context) error {
	stopObserving, err := l.q.ObserveDepth()
	if err != nil {
		return err
	}
	defer stopObserving()

	// A stop must not cut a claim or a settlement short at once: messages would
	// be stranded until their leases end, and lose an attempt.
	calls, cancelCalls := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancel(ctx)
	work, cancelWork := grace.Context(ctx, l.cfg.GracePeriod, errStopped)
	defer cancelWork()
	var wg sync.WaitGroup
	wg.Go(func() { l.pool.keepLeases(calls) })
	wg.Go(func() { l.pool.watchLeases(calls) })
	wg.Go(func() {
		defer cancelCalls()
		<-ctx.Done()
		l.pool.close()
		l.pool.workers.Wait()
		_ = gax.Sleep(calls, shutdownTimeout)
	})
	err = l.receive(ctx, calls, work)
	stop()
	l.finish(calls)
	cancelCalls()
	wg.Wait()
	return err
}

// receive claims and settles until ctx ends.
func (l *loop) receive(ctx, calls, work context.Context) error {
	wake, stopListening := l.q.listen()
	defer stopListening()
	for ctx.Err() == nil {
		load := l.collect()
		var err error
		switch b := l.budget(load); {
		case l.settleDue(load):
			err = l.settleResults(calls)
		case b.messages > 0 && !l.pollAt.After(time.Now()):
			if err = l.poll(calls, work, b); errors.Is(err, errNothingDue) {
				return nil
			}
		case len(l.batch) > 0 && !time.Now().Before(l.batchAt):
			l.flush(work)
			continue
		default:
			l.sleep(ctx, wake, b.messages > 0)
			continue
		}
		if err == nil {
			l.outage.Succeeded(ctx)
		} else if unusable(err) || grpcstatus.Code(err) == codes.NotFound {
			return err
		} else {
			l.q.tel.failed(ctx)
			_ = l.outage.Wait(ctx, err)
		}
	}
	return nil
}

// collect takes over the results of the handlers that have returned.
func (l *loop) collect() load {
	results, load := l.pool.collect()
	if len(l.results) == 0 {
		l.settleAt = time.Now().Add(linger)
	}
	maps.Copy(l.results, results)
	return load
}

func (l *loop) settleDue(ld load) bool {
	return len(l.results) > 0 &&
		(len(l.results) >= l.cfg.BatchSize || ld.running+ld.waiting == 0 || !time.Now().Before(l.settleAt))
}

func (l *loop) settleResults(ctx context.Context) error {
	pending := make(verdicts, len(l.results))
	for d, v := range l.results {
		if d.status().result == "" { // the handler may have settled it itself
			pending[d] = v
		}
	}
	if err := l.settle(ctx, &l.commits, pending); err != nil {
		return l.q.explain(ctx, "settle", err)
	}
	for d := range l.results {
		l.held, l.heldBytes = l.held-1, l.heldBytes-d.row.size
		if d.crashSuspect {
			l.crashSuspects--
		}
	}
	l.pool.forget(l.results)
	l.results, l.awaitsRoom = verdicts{}, false
	// An ack in the handler's own transaction may have woken a group unannounced.
	l.pollSoon()
	return nil
}

// budget returns how much to claim now, which may be nothing.
func (l *loop) budget(ld load) budget {
	free := int64(l.cfg.MaxBufferBytes) - l.heldBytes
	b := budget{bytes: free, firstBytes: free, perGroup: 1, crashSuspect: l.crashSuspects == 0}
	if l.held == 0 {
		b.firstBytes = noByteLimit
	}
	idle := l.cfg.Concurrency - ld.running - ld.waiting
	switch {
	case l.awaitsRoom:
	case l.batches && idle > 0:
		b.messages, b.perGroup = l.cfg.BatchSize-len(l.batch), l.cfg.MaxPerGroup
		b.bytes = min(free, int64(l.cfg.BatchBytes)-l.batchBytes)
		if len(l.batch) > 0 {
			b.firstBytes = b.bytes
		}
	case !l.batches && ld.waiting < l.cfg.Concurrency:
		// Claim ahead as many as were handled lately: quick handlers then share
		// commits, and slow ones leave the rest to other receivers.
		b.messages = min(l.cfg.BatchSize, idle+ld.recent)
	}
	return b
}

var errNothingDue = errors.New("nothing is due")

// poll makes one claim and passes on what it gets.
func (l *loop) poll(calls, work context.Context, b budget) error {
	last := l.cfg.Once && l.held == 0
	if last && l.swept {
		l.sweepNext()
	}
	h, err := l.claim(calls, b)
	if err != nil {
		return err
	}
	empty := len(h.deliveries) == 0 && !h.more
	if last && empty && l.swept {
		return errNothingDue
	}
	l.swept = last && empty
	if len(h.deliveries) > 0 {
		l.pause = 0
	}
	l.pause = min(max(2*l.pause, firstPause), l.cfg.PollInterval)
	if l.pollAt = time.Now(); !h.more && !l.swept {
		l.pollAt = l.pollAt.Add(l.pause - rand.N(l.pause/4+1))
	}
	l.pool.hold(h.deliveries)
	for _, d := range h.deliveries {
		l.accept(work, d)
	}
	l.awaitsRoom = h.full && len(h.deliveries) == 0 && len(l.batch) == 0
	// A batch larger than one claim goes on filling for as long as claims are full.
	overdue := !time.Now().Before(l.batchAt) && len(h.deliveries) < maxBatch
	if h.full || overdue || len(l.batch) >= l.cfg.BatchSize || l.cfg.Once && empty {
		l.flush(work)
	}
	return nil
}

func (l *loop) accept(work context.Context, d *Delivery) {
	l.held, l.heldBytes = l.held+1, l.heldBytes+d.row.size
	if d.crashSuspect {
		l.crashSuspects++
	}
	if !l.batches || len(d.run.deliveries) == 1 && l.policy.pastHalfway(d.Attempt-1) {
		l.pool.submit(work, []*Delivery{d})
		return
	}
	if len(l.batch) == 0 {
		l.batchAt = time.Now().Add(l.cfg.BatchWait)
	}
	l.batch, l.batchBytes = append(l.batch, d), l.batchBytes+d.row.size
}

func (l *loop) flush(work context.Context) {
	if len(l.batch) > 0 {
		l.pool.submit(work, l.batch)
		l.batch, l.batchBytes = nil, 0
	}
}

func (l *loop) pollSoon() { l.pollAt, l.pause = time.Time{}, 0 }

// sleep waits until there may be something to do.
func (l *loop) sleep(ctx context.Context, wake <-chan struct{}, canClaim bool) {
	d := time.Hour
	if canClaim {
		d = time.Until(l.pollAt)
	}
	if len(l.batch) > 0 {
		d = min(d, time.Until(l.batchAt))
	}
	if len(l.results) > 0 {
		d = min(d, time.Until(l.settleAt))
	}
	select {
	case <-ctx.Done():
	case <-l.pool.changed:
	case <-time.After(d):
	case <-wake:
		l.pollSoon()
	}
}

// finish gives back what was not started, and settles the rest as it ends.
func (l *loop) finish(calls context.Context) {
	l.pool.close()
	maps.Copy(l.results, each(l.batch, verdict{action: release}))
	var err error
	for {
		load := l.collect()
		if len(l.results) > 0 && calls.Err() == nil {
			if err = l.settleResults(calls); err == nil {
				continue
			}
			if !unusable(err) && l.outage.Wait(calls, err) == nil {
				continue
			}
		}
		if load.running == 0 {
			break
		}
		<-l.pool.changed
	}
	if len(l.results) > 0 {
		l.log.Warn("stopped with unsettled messages, which come again when their leases end", "messages", len(l.results), "error", err)
	}
}
