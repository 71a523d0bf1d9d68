package run

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

const (
	// firstPause follows a claim that found something. Pauses double from there.
	firstPause = 4 * time.Millisecond
	// busyPause is the time between looks while all handlers are busy, unless the queue has ever had a notice.
	busyPause = missedAfter / 3
)

var errNothingDue = errors.New("nothing is due")

// polls is when a loop looks at its queue.
type polls struct {
	running bool
	next    time.Time
	pause   time.Duration
	// endedAt is when the last poll ended, and claimedAt the last that had room for a message.
	endedAt, claimedAt time.Time
	notice             time.Time

	// For Once: what the gate had no room for is due again by deferredUntil, on Spanner's clock. If a poll
	// found the queue empty while nothing was held, the next one sweeps to be sure.
	deferredUntil time.Time
	foundEmpty    bool
}

// due returns when to look. A receiver with no room still does now and then, for the sake of schedules and aborts.
func (p *polls) due(room bool, interval time.Duration) time.Time {
	switch {
	case room:
		return p.next
	case !p.notice.IsZero():
		return p.endedAt.Add(interval)
	}
	return p.endedAt.Add(max(busyPause, interval))
}

func (p *polls) soon() { p.next, p.pause = time.Time{}, 0 }

// plan sets the time of the poll that follows a claim. turn, if set, is the time until this receiver's shared look.
func (p *polls) plan(got claimed, interval, turn time.Duration, now time.Time) {
	if len(got.leases) > 0 {
		p.pause = 0
	}
	p.claimedAt = now
	p.pause = min(max(2*p.pause, firstPause), interval)
	switch {
	case got.more || p.foundEmpty || p.next.IsZero(): // it is zero if the loop was woken meanwhile
		p.next = now
	case got.wait > 0: // at random, so that receivers do not all come for one grant
		p.next = now.Add(min(got.wait+rand.N(claim.GrantPeriod), interval))
	case turn > 0 && (turn < p.pause || p.pause >= interval/2):
		p.next = now.Add(turn)
	default:
		p.next = now.Add(p.pause - rand.N(p.pause/4+1))
	}
}

// buffer counts the messages that are claimed and not yet settled.
type buffer struct {
	messages, suspects int
	bytes              int64
	// forPoll and forHandOver are the bytes that the calls under way may add.
	forPoll, forHandOver int64
	// full says that the next due message needs bytes which only a settlement frees. settlements counts those.
	full        bool
	settlements int
}

func (b *buffer) add(l *Lease, n int) {
	b.messages += n
	b.bytes += int64(n) * l.Row.Size
	if l.suspect {
		b.suspects += n
	}
}

// batch is the one that is being gathered.
type batch struct {
	size   int // zero if the handler takes single messages
	leases []*Lease
	bytes  int64
	dueAt  time.Time // when it goes out, full or not
}

// untilSharedLook returns zero if the loop takes no turns.
func (l *loop) untilSharedLook() time.Duration {
	if t := l.presence.turn.Load(); t != nil {
		return t.wait(l.receiver.finder.latest.Load().clock.At(time.Now()))
	}
	return 0
}

func (l *loop) claimSize() int { return min(l.receiver.claimSize(), l.mostClaimed) }

// budget returns how much to claim now, which may be nothing.
func (l *loop) budget(ld load) claim.Budget {
	free := int64(l.cfg.MaxBufferBytes) - l.buffer.bytes - l.buffer.forHandOver
	b := claim.Budget{Bytes: free, FirstBytes: free, PerGroup: 1, Suspects: 1 - l.buffer.suspects}
	if l.buffer.messages == 0 {
		b.FirstBytes = math.MaxInt64
	}
	// These three count calls of the handler.
	idle, ahead, size := l.cfg.Concurrency-ld.calls, ld.forecast.ahead(l.cfg.Concurrency), l.claimSize()
	if l.receiver.finder.servingLanes.Load() { // what is claimed ahead stands in the way of a tenant that has just come
		ahead = min(ahead, ld.forecast.within(turnTime, l.cfg.Concurrency))
	}
	if gate := l.receiver.gate; gate != nil {
		idle = min(idle, gate.vacancy(ld.calls))
	}
	if l.batch.size > 0 {
		size = max((size+l.batch.size/2)/l.batch.size, 1)
	}
	switch calls := min(idle+ahead, size); {
	case l.buffer.full || l.settleFailed || len(l.results) >= max(l.claimSize(), claim.MaxBatch):
	case calls <= 0 || -idle > min(ahead, size)/2: // enough are waiting
	case l.batch.size > 0:
		b.Messages = calls*l.batch.size - len(l.batch.leases)
		b.PerGroup = min(l.cfg.MaxPerGroup, l.batch.size)
		b.Bytes = min(free, int64(l.cfg.BatchBytes)-l.batch.bytes)
		if len(l.batch.leases) > 0 {
			b.FirstBytes = b.Bytes
		}
	default:
		b.Messages = calls
	}
	return b
}

func (l *loop) startPoll(b claim.Budget) {
	p, settlements := &l.polls, l.buffer.settlements
	allDue := p.deferredUntil.IsZero() || l.receiver.finder.latest.Load().clock.Read.After(p.deferredUntil)
	mayEnd := l.cfg.Once && l.buffer.messages == 0 && allDue
	if mayEnd && p.foundEmpty {
		l.receiver.SweepNext()
	}
	backToBack := time.Since(p.claimedAt) < linger
	p.running, p.next = true, store.Never
	l.buffer.forPoll = b.Bytes
	go func() {
		got, err := l.receiver.claim(l.calls, b, backToBack, l.keeper.hold)
		l.ended <- func() error {
			p.running, p.endedAt = false, time.Now()
			l.buffer.forPoll = 0
			if notice := l.receiver.finder.latest.Load().notice; !notice.Equal(p.notice) {
				p.notice = notice
				signal(l.keeper.recheck)
			}
			if err != nil || b.Messages == 0 {
				p.next = time.Time{}
				return err
			}
			return l.polled(got, mayEnd, settlements == l.buffer.settlements)
		}
	}()
}

// polled passes on what a claim got. sameRoom says that no bytes have been freed since it began.
func (l *loop) polled(got claimed, mayEnd, sameRoom bool) error {
	empty := len(got.leases) == 0 && !got.more && got.wait == 0
	if mayEnd && empty && l.polls.foundEmpty {
		return errNothingDue
	}
	l.polls.foundEmpty = mayEnd && empty
	l.polls.plan(got, l.cfg.pollInterval(), l.untilSharedLook(), time.Now())
	if !got.more && !got.full && got.wait == 0 {
		l.pool.drained(len(got.leases))
	}
	l.accept(got.leases)
	l.buffer.full = got.full && sameRoom && l.buffer.messages > 0 && len(got.leases) == 0 && len(l.batch.leases) == 0
	// A batch larger than one claim goes on filling for as long as claims are full.
	if overdue := !time.Now().Before(l.batch.dueAt) && !got.capped; got.full || overdue || l.cfg.Once && empty {
		l.flush()
	}
	return nil
}

// accept makes calls of leases. A run is never split, or its parts could be handled at the same time.
func (l *loop) accept(leases []*Lease) {
	for _, lease := range leases {
		l.buffer.add(lease, 1)
		run := *lease.run
		switch {
		case lease.doomed():
			l.results[lease] = *lease.doom
		case lease != run[0]:
		case l.batch.size == 0:
			l.pool.submit(l.work, run)
		case len(run) == 1 && lease.Rule.Exhausted(2*int(lease.Row.Attempts-1)): // it may be what fails its batches
			l.pool.submit(l.work, run)
		default:
			l.gather(run)
		}
	}
}

func (l *loop) gather(run []*Lease) {
	if len(l.batch.leases)+len(run) > l.batch.size {
		l.flush()
	}
	if len(l.batch.leases) == 0 {
		l.batch.dueAt = time.Now().Add(l.cfg.BatchWait)
	}
	for _, lease := range run {
		l.batch.leases = append(l.batch.leases, lease)
		l.batch.bytes += lease.Row.Size
	}
	if len(l.batch.leases) >= l.batch.size {
		l.flush()
	}
}

func (l *loop) flush() {
	if len(l.batch.leases) > 0 {
		slices.SortFunc(l.batch.leases, sendOrder)
		l.pool.submit(l.work, l.batch.leases)
		l.batch.leases, l.batch.bytes = nil, 0
	}
}
