package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/internal/pace"
)

// Unlimited lifts the limit of MaxAttempts or Timeout.
const Unlimited = -1

const noByteLimit = math.MaxInt64

// ReceiverConfig configures a [Receiver]. Zero means the default.
type ReceiverConfig struct {
	// Concurrency is the most handler calls at one time. The default is 10.
	Concurrency int
	// BatchSize is the most messages in a batch for RunBatch, and in one claim for Run.
	// By default a batch has 100, and a claim from 100 to 1,000: more if Spanner is far away.
	// A receiver claims ahead only what it expects to start within a second.
	BatchSize int
	// BatchBytes is the most bytes in a batch of more than one message. The default
	// is MaxBufferBytes.
	BatchBytes int
	// BatchWait is how long RunBatch holds a batch's first message while it waits
	// for more. By default it does not wait.
	BatchWait time.Duration
	// MaxPerGroup is the most messages of one group in a batch or a Claim, up to
	// 1,000. They are consecutive and in order, and no other receiver has any of
	// that group meanwhile. The default is 1, which is also what Run always takes.
	MaxPerGroup int
	// MaxBufferBytes is the most bytes of messages held at one time, except that a
	// larger message is taken alone. The default is 64 MiB.
	MaxBufferBytes int
	// PollInterval is the longest pause between looks at an idle queue. After
	// activity the pauses start at a few milliseconds. The default is 1s.
	PollInterval time.Duration
	// LeaseDuration is how long a claim lasts unless renewed, and so how long a
	// crashed receiver's messages wait. The default is 30s, and the least 100ms.
	LeaseDuration time.Duration
	// Timeout ends a handler's context and the renewal of its leases. The default
	// is 10 minutes; [Unlimited] is allowed.
	Timeout time.Duration
	// MaxAttempts is how many attempts fail before a message becomes a dead letter.
	// The default is 20; [Unlimited] is allowed.
	MaxAttempts int
	// MinBackoff is the pause after a first failure. It doubles with each further
	// one up to MaxBackoff, and up to a quarter is added at random. The defaults
	// are 1s and 10 minutes.
	MinBackoff, MaxBackoff time.Duration
	// GracePeriod is how long running handlers may go on after a stop. The default
	// is 20s.
	GracePeriod time.Duration
	// Once makes Run and RunBatch return when they hold nothing and nothing is due.
	Once bool
	// Name is shown as [Job.Worker]. The default is the host's name and the process's ID.
	Name string
}

func (c ReceiverConfig) withDefaults() ReceiverConfig {
	c.Concurrency = cmp.Or(c.Concurrency, 10)
	c.BatchSize = cmp.Or(c.BatchSize, 100)
	c.MaxPerGroup = cmp.Or(c.MaxPerGroup, 1)
	c.MaxBufferBytes = cmp.Or(c.MaxBufferBytes, 64<<20)
	c.BatchBytes = cmp.Or(c.BatchBytes, c.MaxBufferBytes)
	c.PollInterval = cmp.Or(c.PollInterval, time.Second)
	c.LeaseDuration = cmp.Or(c.LeaseDuration, 30*time.Second)
	c.Timeout = cmp.Or(c.Timeout, 10*time.Minute)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 20)
	c.MaxBackoff = cmp.Or(c.MaxBackoff, max(c.MinBackoff, 10*time.Minute))
	c.MinBackoff = cmp.Or(c.MinBackoff, min(c.MaxBackoff, time.Second))
	c.GracePeriod = cmp.Or(c.GracePeriod, 20*time.Second)
	host, _ := os.Hostname() // the name is only for people to read
	c.Name = cmp.Or(c.Name, fmt.Sprint(host, "/", os.Getpid()))
	return c
}

func (c ReceiverConfig) policy() policy {
	return policy{Policy: attempt.Policy{MaxAttempts: c.MaxAttempts, MinBackoff: c.MinBackoff, MaxBackoff: c.MaxBackoff}}
}

func (c ReceiverConfig) validate() error {
	var errs []error
	need := func(ok bool, field, rule string) {
		if !ok {
			errs = append(errs, fmt.Errorf("ReceiverConfig.%s must %s", field, rule))
		}
	}
	need(c.Concurrency > 0, "Concurrency", "not be negative")
	need(c.BatchSize > 0, "BatchSize", "not be negative")
	need(c.BatchBytes > 0, "BatchBytes", "not be negative")
	need(c.BatchWait >= 0, "BatchWait", "not be negative")
	need(c.MaxPerGroup > 0 && c.MaxPerGroup <= maxBatch, "MaxPerGroup", "be from 1 to 1000")
	need(c.MaxBufferBytes > 0, "MaxBufferBytes", "not be negative")
	need(c.PollInterval > 0, "PollInterval", "not be negative")
	need(c.LeaseDuration >= 100*time.Millisecond, "LeaseDuration", "be at least 100ms")
	need(c.Timeout >= Unlimited, "Timeout", "be positive or Unlimited")
	need(c.MaxAttempts >= Unlimited, "MaxAttempts", "be positive or Unlimited")
	need(c.MinBackoff > 0, "MinBackoff", "not be negative")
	need(c.MaxBackoff >= c.MinBackoff, "MaxBackoff", "be at least MinBackoff")
	need(c.GracePeriod > 0, "GracePeriod", "not be negative")
	return errors.Join(errs...)
}

// Receiver takes messages from a queue. It is safe for concurrent use, and any
// number of receivers, in any number of processes, may share a queue.
type Receiver struct {
	q      *Queue
	cfg    ReceiverConfig
	policy policy
	log    *slog.Logger
	worker *Worker // nil unless it serves one
	// The time limits of claims and settlements, and of the renewals of leases.
	commits, renewals pace.Pace

	size   commitSize
	latest atomic.Pointer[view]
	// mostClaimed is the most messages that Run claims at once.
	mostClaimed int

	claiming      sync.Mutex // held for a whole claim; guards the fields below
	scanner       *scanner
	parkedLast    int // the more the last claim parked, the further the next one looks
	parkingWaited bool
	contended     bool // the last claim met a rival
}

// NewReceiver returns a receiver for q. It makes no call to Spanner.
func (q *Queue) NewReceiver(cfg ReceiverConfig) (*Receiver, error) {
	mostClaimed := min(cmp.Or(cfg.BatchSize, maxBatch), maxBatch)
	cfg = cfg.withDefaults()
	if err := cfg.validate(); err != nil {
		return nil, fmt.Errorf("queue %s: %w", q.name, err)
	}
	r := &Receiver{q: q, cfg: cfg, log: q.log, scanner: &scanner{q: q}, mostClaimed: mostClaimed}
	r.latest.Store(&view{controls: &controls{}})
	r.policy = cfg.policy()
	for _, p := range []*pace.Pace{&r.scanner.reads, &r.commits, &r.renewals} {
		p.Least, p.Most = max(cfg.LeaseDuration/4, time.Second), callTimeout
	}
	// Renewal begins with half of the lease left, which must hold three tries.
	r.renewals.Least = max(cfg.LeaseDuration/16, 250*time.Millisecond)
	return r, nil
}

// Handler handles one message. Returning nil acknowledges it. An error or a
// panic is a failed attempt; see also [Permanent] and [Snooze].
//
// The context ends at the Timeout, at the end of the GracePeriod, or with the
// cause [ErrClaimLost] when the lease could not be kept.
type Handler func(context.Context, *Delivery) error

// BatchHandler is like [Handler] for a batch, in which each group's messages are
// in order. Its result applies to every message not given to [Delivery.Fail].
type BatchHandler func(context.Context, []*Delivery) error

// Run hands due messages to h, and renews their leases while it works. It waits
// out Spanner's outages, and fails only if the queue is missing or unusable.
//
// When ctx ends, Run gives back the messages that it has not started, lets
// running handlers go on for the GracePeriod, and then cancels them. It returns
// nil once all have returned and their results are stored.
func (r *Receiver) Run(ctx context.Context, h Handler) error {
	return newLoop(r, false, func(ctx context.Context, ds []*Delivery) error { return h(ctx, ds[0]) }).run(ctx)
}

// RunBatch is like [Receiver.Run], with a batch for each call. A message that has
// used half its attempts comes in a batch of its own, so that one bad message
// does not make dead letters of its neighbours.
func (r *Receiver) RunBatch(ctx context.Context, h BatchHandler) error {
	return newLoop(r, true, h).run(ctx)
}

// sweepNext makes the next claim look everywhere.
func (r *Receiver) sweepNext() {
	r.claiming.Lock()
	defer r.claiming.Unlock()
	r.scanner.sweepAt = time.Time{}
}
