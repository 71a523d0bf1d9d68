package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/observe"
	"github.com/spez/spez/queue/internal/store"
)

// Config has the fields of queue.ReceiverConfig, which describes them.
type Config struct {
	Concurrency, BatchSize, BatchBytes   int
	BatchWait                            time.Duration
	MaxPerGroup, MaxBufferBytes          int
	PollInterval, LeaseDuration, Timeout time.Duration
	MaxAttempts                          int
	MinBackoff, MaxBackoff, GracePeriod  time.Duration
	Once                                 bool
	Name                                 string
}

const defaultBatch = 100

// Checked returns c with its defaults, except those of BatchSize and PollInterval, which are no one value.
func (c Config) Checked() (Config, error) {
	c.Concurrency = cmp.Or(c.Concurrency, 10)
	c.MaxPerGroup = cmp.Or(c.MaxPerGroup, 1)
	c.MaxBufferBytes = cmp.Or(c.MaxBufferBytes, 64<<20)
	c.BatchBytes = cmp.Or(c.BatchBytes, c.MaxBufferBytes)
	c.LeaseDuration = cmp.Or(c.LeaseDuration, 30*time.Second)
	c.Timeout = cmp.Or(c.Timeout, 10*time.Minute)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 20)
	c.MaxBackoff = cmp.Or(c.MaxBackoff, max(c.MinBackoff, 10*time.Minute))
	c.MinBackoff = cmp.Or(c.MinBackoff, min(c.MaxBackoff, time.Second))
	c.GracePeriod = cmp.Or(c.GracePeriod, 20*time.Second)
	host, _ := os.Hostname() // the name is only for people to read
	c.Name = cmp.Or(c.Name, fmt.Sprint(host, "/", os.Getpid()))

	var errs []error
	need := func(ok bool, field, rule string) {
		if !ok {
			errs = append(errs, fmt.Errorf("ReceiverConfig.%s must %s", field, rule))
		}
	}
	need(c.Concurrency > 0, "Concurrency", "not be negative")
	need(c.BatchSize >= 0, "BatchSize", "not be negative")
	need(c.BatchBytes > 0, "BatchBytes", "not be negative")
	need(c.BatchWait >= 0, "BatchWait", "not be negative")
	need(c.MaxPerGroup > 0 && c.MaxPerGroup <= claim.MaxBatch, "MaxPerGroup", "be from 1 to 1000")
	need(c.MaxBufferBytes > 0, "MaxBufferBytes", "not be negative")
	need(c.PollInterval >= 0, "PollInterval", "not be negative")
	need(c.LeaseDuration >= 100*time.Millisecond, "LeaseDuration", "be at least 100ms")
	need(c.Timeout >= -1, "Timeout", "be positive or Unlimited")
	need(c.MaxAttempts >= -1, "MaxAttempts", "be positive or Unlimited")
	need(c.MinBackoff > 0, "MinBackoff", "not be negative")
	need(c.MaxBackoff >= c.MinBackoff, "MaxBackoff", "be at least MinBackoff")
	need(c.GracePeriod > 0, "GracePeriod", "not be negative")
	return c, errors.Join(errs...)
}

// pollInterval is the longest pause for all but an idle receiver's looks.
func (c Config) pollInterval() time.Duration { return cmp.Or(c.PollInterval, time.Second) }

// Rule returns the rule that c gives for a message.
func (c Config) Rule() *Rule {
	policy := attempt.Policy{MaxAttempts: c.MaxAttempts, MinBackoff: c.MinBackoff, MaxBackoff: c.MaxBackoff}
	return &Rule{Policy: policy, Timeout: c.Timeout}
}

// Queue is what a receiver needs of its queue.
type Queue struct {
	Store     *store.Store
	Log       *slog.Logger
	Telemetry *observe.Telemetry
	// Fire returns what fires the schedules that are due now. Ticks before missedBefore fell while no receiver ran.
	Fire func(ctx context.Context, now, missedBefore time.Time) store.Fire
}

// Receiver is safe for concurrent use.
type Receiver struct {
	queue   Queue
	cfg     Config
	gate    *Gate
	settler *settler
	finder  *finder
	taker   *taker
	// claiming is held for a whole claim, and so guards the finder.
	claiming sync.Mutex
}

// New takes a checked Config. The gate may be nil.
func New(q Queue, cfg Config, rules Rules, gate *Gate) *Receiver {
	limit := func(least time.Duration) *pace.Pace { return &pace.Pace{Least: least, Most: store.CallTimeout} }
	usual := max(cfg.LeaseDuration/4, time.Second)
	s := &settler{
		Queue: q, name: cfg.Name, commits: limit(usual),
		// Renewal begins with half of the lease left, which must hold three tries.
		renewals: limit(max(cfg.LeaseDuration/16, 250*time.Millisecond)),
		size:     &pace.Size{Least: min(max(cfg.BatchSize, defaultBatch), claim.MaxBatch), Most: claim.MaxClaim},
	}
	f := &finder{Queue: q, reads: limit(usual), commit: s.commit, rules: rules, poll: cfg.pollInterval()}
	f.scanner = store.Scanner{Store: q.Store, Reads: f.reads}
	f.latest.Store(&view{})
	t := &taker{settler: s, rules: rules, lease: cfg.LeaseDuration}
	return &Receiver{queue: q, cfg: cfg, gate: gate, settler: s, finder: f, taker: t}
}

// SweepNext makes the next claim look as far back as it ever does.
func (r *Receiver) SweepNext() {
	r.claiming.Lock()
	defer r.claiming.Unlock()
	r.finder.scanner.SweepNext()
}
