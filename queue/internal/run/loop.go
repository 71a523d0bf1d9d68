package run

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/queue/internal/store"
)

// linger is how long a result waits for others to share its commit.
const linger = 50 * time.Millisecond

// loop is one call of Run. One goroutine decides, and owns all its fields. It has at most one claim and one
// settlement under way beside it.
type loop struct {
	cfg      Config
	receiver *Receiver
	pool     *pool
	keeper   *renewer
	presence *presence
	outage   *outage.Tracker
	// calls is the context of calls to Spanner, and work that of handlers.
	calls, work context.Context
	// ended gets, from each claim or settlement, what is to be done now that it has ended.
	ended       chan func() error
	mostClaimed int

	buffer buffer
	batch  batch
	polls  polls

	results  verdicts
	settleAt time.Time
	// While settleFailed, no more is claimed.
	settling, settleFailed bool
}

// receive claims and settles until ctx ends.
func (l *loop) receive(ctx context.Context) error {
	wake := make(chan struct{}, 1)
	listeners.Store(wake, l.receiver.queue.Store.Address())
	defer listeners.Delete(wake)
	for ctx.Err() == nil {
		ld := l.collect()
		if l.settleDue(ld) {
			l.startSettling(l.handOverRoom(ld))
		}
		b := l.budget(ld)
		l.presence.busy.Store(b.Messages == 0)
		pollAt := l.polls.due(b.Messages > 0, l.cfg.pollInterval())
		if !l.polls.running && !pollAt.After(time.Now()) {
			l.startPoll(b)
		}
		if !l.polls.running && len(l.batch.leases) > 0 && !time.Now().Before(l.batch.dueAt) {
			l.flush()
			continue
		}
		select {
		case <-ctx.Done():
		case <-l.pool.changed:
		case <-time.After(time.Until(l.nextEvent(ld, pollAt))):
		case <-wake:
			l.polls.soon()
		case after := <-l.ended:
			switch err := after(); {
			case err == nil && !l.settleFailed:
				l.outage.Succeeded(ctx)
			case err == nil:
			case errors.Is(err, errNothingDue):
				return nil
			case store.Unusable(err) || grpcstatus.Code(err) == codes.NotFound:
				return err
			default:
				l.receiver.queue.Telemetry.Failed(ctx)
				_ = l.outage.Wait(ctx, err)
			}
		}
	}
	return nil
}

// nextEvent returns when there is something to do, unless a call ends first.
func (l *loop) nextEvent(ld load, pollAt time.Time) time.Time {
	at := cmp.Or(ld.giveBackAt, time.Now().Add(time.Hour))
	sooner := func(applies bool, t time.Time) {
		if applies && t.Before(at) {
			at = t
		}
	}
	sooner(!l.polls.running, pollAt)
	sooner(!l.polls.running && len(l.batch.leases) > 0, l.batch.dueAt)
	sooner(!l.settling && len(l.results) > 0, l.settleAt)
	return at
}

// collect takes over the results of the handlers that have returned.
func (l *loop) collect() load {
	results, ld := l.pool.collect()
	if len(l.results) == 0 {
		l.settleAt = time.Now().Add(linger)
	}
	maps.Copy(l.results, results)
	return ld
}

func (l *loop) settleDue(ld load) bool {
	return !l.settling && len(l.results) > 0 &&
		(len(l.results) >= l.claimSize() || ld.calls == 0 || l.settleFailed || !time.Now().Before(l.settleAt))
}

// handOverRoom returns how many bytes of messages the next settlement may claim, and reserves those beyond what it
// frees. It allows none if handlers are slow, if a limit applies, or if busy groups have kept a claim waiting.
func (l *loop) handOverRoom(ld load) (bytes int64) {
	limited := l.receiver.finder.latest.Load().limited()
	if l.batch.size > 0 || !ld.forecast.quick() || limited || time.Since(l.polls.claimedAt) > 2*l.cfg.pollInterval() {
		return 0
	}
	for lease := range l.results {
		bytes += lease.Row.Size
	}
	free := int64(l.cfg.MaxBufferBytes) - l.buffer.bytes
	l.buffer.forHandOver = max(min(free-l.buffer.forPoll, free/16), 0)
	return bytes + l.buffer.forHandOver
}

func (l *loop) startSettling(handOverRoom int64) {
	results := l.results
	l.results, l.settling = verdicts{}, true
	go func() {
		next, err := l.receiver.settleResults(l.calls, results, handOverRoom, l.keeper)
		l.ended <- func() error { return l.settled(results, next, err) }
	}()
}

// settleResults stores what the handlers have not settled themselves, and returns what was handed over.
func (r *Receiver) settleResults(
	ctx context.Context, vs verdicts, room int64, keeper *renewer,
) (next []*Lease, err error) {
	open := func() verdicts {
		open := maps.Clone(vs)
		maps.DeleteFunc(open, func(l *Lease, _ verdict) bool { return l.status().result != "" })
		return open
	}
	if room > 0 {
		if behind, failure := r.finder.behind(ctx, open()); failure == nil {
			next, err = r.taker.handOver(ctx, behind, room, r.finder.latest.Load())
			keeper.hold(next)
		}
	}
	if err == nil {
		err = r.settler.settle(ctx, r.settler.commits, open())
	}
	return next, r.queue.Store.Explain(ctx, "settle", err)
}

func (l *loop) settled(results verdicts, next []*Lease, err error) error {
	l.settling, l.settleFailed = false, err != nil
	l.buffer.forHandOver = 0
	l.accept(next)
	if err != nil {
		maps.Copy(l.results, results)
		return err
	}
	for lease, v := range results {
		until := lease.view.clock.At(time.Now()).Add(v.after)
		if lease.status().deferred && until.After(l.polls.deferredUntil) {
			l.polls.deferredUntil = until
		}
		l.buffer.add(lease, -1)
	}
	l.keeper.forget(results)
	l.receiver.finder.freed.Store(true)
	l.buffer.full = false
	l.buffer.settlements++
	// An ack in the handler's own transaction may have woken a group unannounced.
	if len(next) < len(results) {
		l.polls.soon()
	}
	return nil
}

// finish gives back what was not started, and settles the rest as it ends. It leaves behind a handler that
// ignores the end of its context, whose messages come again when their leases end.
func (l *loop) finish(cancelCalls func()) {
	l.pool.close()
	graceEnded := l.work.Done()
	var abandon <-chan time.Time
	var err error
	var ld load
	for waiting, hopeless, limited := true, false, false; ; {
		l.flush()
		ld = l.collect()
		if waiting = waiting && ld.calls > 0; !waiting && !limited {
			limited = true
			defer time.AfterFunc(shutdownTimeout, cancelCalls).Stop()
		}
		if len(l.results) > 0 && !l.settling && !hopeless && l.calls.Err() == nil {
			l.startSettling(0)
		}
		if !l.polls.running && !l.settling && !waiting {
			break
		}
		select {
		case <-l.pool.changed:
		case <-graceEnded:
			graceEnded, abandon = nil, time.After(shutdownTimeout)
		case <-abandon:
			waiting = false
		case after := <-l.ended:
			if failure := after(); failure != nil && l.settleFailed && !l.settling {
				err, hopeless = failure, store.Unusable(failure) || l.outage.Wait(l.calls, failure) != nil
			}
		}
	}
	if len(l.results) > 0 || ld.calls > 0 {
		l.receiver.queue.Log.Warn("stopped with unsettled messages, which come again when their leases end",
			"results_not_stored", len(l.results), "handlers_still_running", ld.calls, "error", err)
	}
}
