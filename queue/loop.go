package queue

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/grace"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/pace"
)

const (
	// firstPause follows a claim that found something. Pauses double from there.
	firstPause = 4 * time.Millisecond
	// linger is how long a result waits for others to share its commit.
	linger = 50 * time.Millisecond
	// shutdownTimeout bounds the calls that are still made after a stop.
	shutdownTimeout = 5 * time.Second
	// busyPause is the time between looks while all handlers are busy, unless the queue has been nudged.
	busyPause = missedAfter / 3
)

// loop is one call of Run or RunBatch. One goroutine decides, and has at most one claim and one
// settlement under way beside it. Handlers run in the pool, and keepLeases works beside all.
type loop struct {
	*Receiver
	batches bool
	pool    *pool
	outage  *outage.Tracker
	// claimSize is how many messages to claim at once, unless a batch has more.
	claimSize *pace.Size
	// Each call under way sends what is to be done once it has ended.
	ended chan func() error

	// The rest belongs to the deciding goroutine.
	held          int   // messages claimed and not yet settled
	heldBytes     int64 // their size
	crashSuspects int   // how many of them are suspects
	awaitsRoom    bool  // the next due message needs bytes that only settling frees

	batch      []*Delivery // being gathered
	batchBytes int64
	batchAt    time.Time // when it goes out, full or not

	results      verdicts
	settleAt     time.Time
	settling     bool
	settleFailed bool // so no more is claimed

	polling     bool
	pollAt      time.Time
	polledAt    time.Time
	claimedAt   time.Time // the last poll that had room for a message
	putOffUntil time.Time // for Once: jobs that found no room at the gate are due again by then
	pause       time.Duration
	swept       bool // for Once: nothing was held or found, so the next claim sweeps to be sure
	nudge       int64

	// The bytes that the calls under way may add to heldBytes.
	pollBytes, handOverBytes int64
	// settlements counts those that have ended.
	settlements int
}

func newLoop(r *Receiver, batches bool, h BatchHandler) *loop {
	size := &pace.Size{Least: min(r.cfg.BatchSize, maxBatch), Most: r.mostClaimed}
	if batches {
		size.Most = maxBatch
	}
	return &loop{Receiver: r, batches: batches, claimSize: size, pool: newPool(r, h), outage: outage.New(r.log, "receive"), results: verdicts{}, ended: make(chan func() error, 2)}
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
	l.pool.intake = ctx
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
	l.finish(calls, work)
	cancelCalls()
	wg.Wait()
	return err
}

// receive claims and settles until ctx ends.
func (l *loop) receive(ctx, calls, work context.Context) error {
	wake, stopListening := l.q.listen()
	defer stopListening()
	for ctx.Err() == nil {
		ld := l.collect()
		if l.settleDue(ld) {
			l.startSettling(calls, work, l.handOverRoom(ld))
		}
		b := l.budget(ld)
		if !l.polling && !l.nextPoll(b).After(time.Now()) {
			l.startPoll(calls, work, b)
		}
		if !l.polling && len(l.batch) > 0 && !time.Now().Before(l.batchAt) {
			l.flush(work)
			continue
		}
		select {
		case <-ctx.Done():
		case <-l.pool.changed:
		case <-time.After(time.Until(l.nextEvent(ld, b))):
		case <-wake:
			l.pollSoon()
		case after := <-l.ended:
			switch err := after(); {
			case err == nil && !l.settleFailed:
				l.outage.Succeeded(ctx)
			case err == nil:
			case errors.Is(err, errNothingDue):
				return nil
			case unusable(err) || grpcstatus.Code(err) == codes.NotFound:
				return err
			default:
				l.q.tel.failed(ctx)
				_ = l.outage.Wait(ctx, err)
			}
		}
	}
	return nil
}

// nextEvent returns when there is something to do, unless a call or a job ends first.
func (l *loop) nextEvent(ld load, b budget) time.Time {
	at := cmp.Or(ld.giveBackAt, time.Now().Add(time.Hour))
	sooner := func(applies bool, t time.Time) {
		if applies && t.Before(at) {
			at = t
		}
	}
	sooner(!l.polling, l.nextPoll(b))
	sooner(!l.polling && len(l.batch) > 0, l.batchAt)
	sooner(!l.settling && len(l.results) > 0, l.settleAt)
	return at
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
	return !l.settling && len(l.results) > 0 &&
		(len(l.results) >= l.claimSize.Get() || ld.running+ld.waiting == 0 || l.settleFailed || !time.Now().Before(l.settleAt))
}

// handOverRoom returns how many bytes of messages the next settlement may claim, and sets aside
// those beyond what it frees. Slow handlers gain nothing by it, limits are kept only by claims,
// and groups that leave no room for a claim must give way.
func (l *loop) handOverRoom(ld load) (bytes int64) {
	if l.batches || !ld.forecast.quick() || l.latest.Load().controls.limits() || time.Since(l.claimedAt) > 2*l.cfg.PollInterval {
		return 0
	}
	for d := range l.results {
		bytes += d.row.size
	}
	free := int64(l.cfg.MaxBufferBytes) - l.heldBytes
	l.handOverBytes = max(min(free-l.pollBytes, free/16), 0)
	return bytes + l.handOverBytes
}

func (l *loop) startSettling(ctx, work context.Context, handOverRoom int64) {
	results := l.results
	l.results, l.settling = verdicts{}, true
	go func() {
		var next []*Delivery
		var err error
		if handOverRoom > 0 {
			next, err = l.handOver(ctx, results.open(), handOverRoom)
			l.pool.hold(next)
		}
		if err == nil {
			err = l.settle(ctx, &l.commits, results.open())
		}
		err = l.q.explain(ctx, "settle", err)
		l.ended <- func() error { return l.settled(work, results, next, err) }
	}()
}

// open leaves out what has been settled, as by its handler.
func (vs verdicts) open() verdicts {
	open := maps.Clone(vs)
	maps.DeleteFunc(open, func(d *Delivery, _ verdict) bool { return d.status().result != "" })
	return open
}

func (l *loop) settled(work context.Context, results verdicts, next []*Delivery, err error) error {
	l.settling, l.handOverBytes, l.settleFailed = false, 0, err != nil
	l.accept(work, next)
	if err != nil {
		maps.Copy(l.results, results)
		return err
	}
	for d, v := range results {
		if until := time.Now().Add(v.after); d.status().putOff && until.After(l.putOffUntil) {
			l.putOffUntil = until
		}
		l.held, l.heldBytes = l.held-1, l.heldBytes-d.row.size
		if d.crashSuspect {
			l.crashSuspects--
		}
	}
	l.pool.forget(results)
	l.awaitsRoom, l.settlements = false, l.settlements+1
	// An ack in the handler's own transaction may have woken a group unannounced.
	if len(next) < len(results) {
		l.pollSoon()
	}
	return nil
}

// budget returns how much to claim now, which may be nothing.
func (l *loop) budget(ld load) budget {
	free := int64(l.cfg.MaxBufferBytes) - l.heldBytes - l.handOverBytes
	b := budget{bytes: free, firstBytes: free, perGroup: 1, crashSuspect: l.crashSuspects == 0, backToBack: time.Since(l.claimedAt) < linger}
	if l.held == 0 {
		b.firstBytes = noByteLimit
	}
	size := l.claimSize.Get()
	idle, ahead := l.cfg.Concurrency-ld.running-ld.waiting, ld.forecast.ahead(l.cfg.Concurrency)
	if l.worker != nil {
		idle = min(idle, l.worker.gate.vacancy(l.q, ld.running+ld.waiting))
	}
	if l.batches { // a job is a batch
		size = max((size+l.cfg.BatchSize/2)/l.cfg.BatchSize, 1)
	}
	switch jobs := idle + ahead; {
	case l.awaitsRoom || l.settleFailed || len(l.results) >= maxBatch || jobs <= 0 || -idle > min(ahead, size)/2:
	case l.batches:
		b.messages, b.perGroup = min(jobs, size)*l.cfg.BatchSize-len(l.batch), min(l.cfg.MaxPerGroup, l.cfg.BatchSize)
		b.bytes = min(free, int64(l.cfg.BatchBytes)-l.batchBytes)
		if len(l.batch) > 0 {
			b.firstBytes = b.bytes
		}
	default:
		b.messages = min(size, jobs)
	}
	return b
}

// nextPoll returns when to look at the queue. A receiver with no room still does now and then, for the sake of schedules and aborts.
func (l *loop) nextPoll(b budget) time.Time {
	switch {
	case b.messages > 0:
		return l.pollAt
	case l.nudge != 0:
		return l.polledAt.Add(l.cfg.PollInterval)
	}
	return l.polledAt.Add(max(busyPause, l.cfg.PollInterval))
}

var errNothingDue = errors.New("nothing is due")

// startPoll starts one claim.
func (l *loop) startPoll(calls, work context.Context, b budget) {
	last, settlements := l.cfg.Once && l.held == 0 && time.Now().After(l.putOffUntil), l.settlements
	if last && l.swept {
		l.sweepNext()
	}
	l.polling, l.pollBytes, l.pollAt = true, b.bytes, never
	go func() {
		h, err := l.claim(calls, b)
		l.pool.hold(h.deliveries)
		l.ended <- func() error {
			if l.polling, l.pollBytes, l.polledAt = false, 0, time.Now(); err != nil || b.messages == 0 {
				l.pollAt = time.Time{}
			} else {
				err = l.polled(work, h, last, settlements == l.settlements)
			}
			if nudge := l.latest.Load().nudge; nudge != l.nudge {
				l.nudge = nudge
				signal(l.pool.recheck)
			}
			return err
		}
	}()
}

// polled passes on what a claim got. last says that nothing was held for Once, and sameRoom that no bytes have been freed since.
func (l *loop) polled(work context.Context, h claimedBatch, last, sameRoom bool) error {
	l.claimedAt = time.Now()
	l.claimSize.Record(len(h.deliveries), h.took, l.commits.Quickest())
	empty := len(h.deliveries) == 0 && !h.more && h.wait == 0
	if last && empty && l.swept {
		return errNothingDue
	}
	if l.swept = last && empty; len(h.deliveries) > 0 {
		l.pause = 0
	}
	l.pause = min(max(2*l.pause, firstPause), l.cfg.PollInterval)
	switch now := time.Now(); {
	case h.more || l.swept || l.pollAt.IsZero():
		l.pollAt = now
	case h.wait > 0: // at random, so that receivers do not all come for one grant
		l.pollAt = now.Add(min(h.wait+rand.N(grantPeriod), l.cfg.PollInterval))
	default:
		l.pollAt = now.Add(l.pause - rand.N(l.pause/4+1))
	}
	if !h.more && !h.full && h.wait == 0 {
		l.pool.drained(len(h.deliveries))
	}
	l.accept(work, h.deliveries)
	l.awaitsRoom = h.full && sameRoom && l.held > 0 && len(h.deliveries) == 0 && len(l.batch) == 0
	// A batch larger than one claim goes on filling for as long as claims are full.
	if overdue := !time.Now().Before(l.batchAt) && !h.capped; h.full || overdue || l.cfg.Once && empty {
		l.flush(work)
	}
	return nil
}

// accept makes jobs of deliveries. A run is never split, or its parts could be handled at the same time.
func (l *loop) accept(work context.Context, ds []*Delivery) {
	for _, d := range ds {
		l.held, l.heldBytes = l.held+1, l.heldBytes+d.row.size
		if d.crashSuspect {
			l.crashSuspects++
		}
		if d != d.run.deliveries[0] {
			continue
		}
		run := d.run.deliveries
		if last := run[len(run)-1]; last.unfit {
			run = run[:len(run)-1]
		}
		if !l.batches || len(run) == 1 && l.policy.pastHalfway(d.Attempt-1) {
			l.pool.submit(work, []*Delivery{d})
			continue
		}
		if len(l.batch)+len(run) > l.cfg.BatchSize {
			l.flush(work)
		}
		if len(l.batch) == 0 {
			l.batchAt = time.Now().Add(l.cfg.BatchWait)
		}
		for _, d := range run {
			l.batch, l.batchBytes = append(l.batch, d), l.batchBytes+d.row.size
		}
		if len(l.batch) >= l.cfg.BatchSize {
			l.flush(work)
		}
	}
}

func (l *loop) flush(work context.Context) {
	if len(l.batch) > 0 {
		slices.SortFunc(l.batch, deliveryOrder)
		l.pool.submit(work, l.batch)
		l.batch, l.batchBytes = nil, 0
	}
}

func (l *loop) pollSoon() { l.pollAt, l.pause = time.Time{}, 0 }

// finish gives back what was not started, and settles the rest as it ends.
func (l *loop) finish(calls, work context.Context) {
	l.pool.close()
	var err error
	for hopeless := false; ; {
		l.flush(work)
		ld := l.collect()
		if len(l.results) > 0 && !l.settling && !hopeless && calls.Err() == nil {
			l.startSettling(calls, work, 0)
		}
		if !l.polling && !l.settling && ld.running == 0 {
			break
		}
		select {
		case <-l.pool.changed:
		case after := <-l.ended:
			if failure := after(); failure != nil && l.settleFailed && !l.settling {
				err, hopeless = failure, unusable(failure) || l.outage.Wait(calls, failure) != nil
			}
		}
	}
	if len(l.results) > 0 {
		l.log.Warn("stopped with unsettled messages, which come again when their leases end", "messages", len(l.results), "error", err)
	}
}
