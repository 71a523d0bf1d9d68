package archiver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/storage"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/grace"
	"github.com/spez/spez/internal/outage"
)

const (
	defaultBufferBytes = 64 << 20
	minBufferBytes     = 64 << 10
	// Pub/Sub's client renews a message's lease for an hour, upload included.
	maxRollInterval = 30 * time.Minute
	// callTimeout bounds a call that moves little data.
	callTimeout = time.Minute
)

// Config configures a [Writer]. Zero means the default.
type Config struct {
	// Storage and Bucket are required. Bucket is gs://bucket/prefix, or a bare name.
	Storage *storage.Client
	Bucket  string

	// Subscriptions are IDs or full names. They need PubSub.
	Subscriptions []string
	PubSub        *pubsub.Client
	// Queues are names of queues in the database of Spanner. An archived message
	// leaves its queue. There must be at least one subscription or queue.
	Queues  []string
	Spanner *spanner.Client

	// RollInterval is the longest that an event waits for others to share its
	// object. The default is a minute, and the most is 30.
	RollInterval time.Duration
	// MaxBufferBytes bounds the messages that are held, each counted as at least
	// 1 KiB. The subscriptions and queues get equal shares, and each rolls its
	// objects when they hold half of that. The default is 64 MiB.
	MaxBufferBytes int
	// Concurrency is the most uploads at one time. The default is 8.
	Concurrency int
	// LeaseDuration is how long a queue's messages wait after a crash. The default is 30s.
	LeaseDuration time.Duration
	// GracePeriod is how long uploads may go on after a stop. The default is 20s.
	GracePeriod time.Duration

	// Logger, TracerProvider and MeterProvider default to the global ones.
	Logger         *slog.Logger
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Writer is the rolling archiver. Any number of them may share their
// subscriptions, queues and bucket.
type Writer struct {
	cfg      Config
	location archive.Location
	sources  []source
	share    int // of MaxBufferBytes, for each source
	tel      *telemetry

	uploads       chan struct{} // one element for each upload in progress
	storageOutage *outage.Tracker
}

// New returns a Writer. It makes no calls.
func New(cfg Config) (*Writer, error) {
	cfg.RollInterval = cmp.Or(cfg.RollInterval, time.Minute)
	cfg.MaxBufferBytes = cmp.Or(cfg.MaxBufferBytes, defaultBufferBytes)
	cfg.Concurrency = cmp.Or(cfg.Concurrency, 8)
	cfg.GracePeriod = cmp.Or(cfg.GracePeriod, 20*time.Second)
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	if err := cfg.validate(); err != nil {
		return nil, fmt.Errorf("archiver: %w", err)
	}
	w := &Writer{
		cfg: cfg, share: cfg.MaxBufferBytes / (len(cfg.Subscriptions) + len(cfg.Queues)),
		uploads: make(chan struct{}, cfg.Concurrency), storageOutage: outage.New(cfg.Logger, "upload"),
	}
	var err error
	if w.location, err = archive.ParseLocation(cfg.Bucket); err != nil {
		return nil, fmt.Errorf("archiver: Config.Bucket: %w", err)
	}
	if w.tel, err = newTelemetry(cfg); err != nil {
		return nil, fmt.Errorf("archiver: %w", err)
	}
	for _, name := range cfg.Subscriptions {
		w.sources = append(w.sources, w.subscriptionSource(name))
	}
	for _, name := range cfg.Queues {
		s, err := w.queueSource(name)
		if err != nil {
			return nil, fmt.Errorf("archiver: Config.Queues: %w", err)
		}
		w.sources = append(w.sources, s)
	}
	return w, nil
}

func (c *Config) validate() error {
	switch sources := len(c.Subscriptions) + len(c.Queues); {
	case c.Storage == nil:
		return errors.New("Config.Storage is required")
	case sources == 0:
		return errors.New("Config.Subscriptions or Config.Queues must name something to archive")
	case len(c.Subscriptions) > 0 && c.PubSub == nil:
		return errors.New("Config.Subscriptions needs Config.PubSub")
	case len(c.Queues) > 0 && c.Spanner == nil:
		return errors.New("Config.Queues needs Config.Spanner")
	case c.RollInterval < 0 || c.RollInterval > maxRollInterval:
		return fmt.Errorf("Config.RollInterval is %v, and must be from 0 to %v", c.RollInterval, maxRollInterval)
	case c.MaxBufferBytes/sources < minBufferBytes:
		return fmt.Errorf("Config.MaxBufferBytes must be at least %d KiB for each subscription and queue", minBufferBytes>>10)
	case c.Concurrency < 0 || c.GracePeriod < 0:
		return errors.New("Config.Concurrency and Config.GracePeriod cannot be negative")
	}
	return nil
}

// Run archives until ctx ends. It then stores what it holds, within the
// GracePeriod, and returns nil.
//
// It waits out outages. It fails if the bucket, a subscription or a queue is
// missing, or if an event comes from a newer Spez; what it has not stored by
// then is delivered again.
func (w *Writer) Run(ctx context.Context) error {
	if err := w.checkBucket(ctx); err != nil {
		return err
	}
	intake, stopIntake := context.WithCancel(ctx)
	defer stopIntake()
	work, stopWork := grace.Context(intake, w.cfg.GracePeriod, nil)
	defer stopWork()

	var (
		first   sync.Once
		failure error
		wg      sync.WaitGroup
	)
	fail := func(err error) {
		first.Do(func() { failure = err })
		stopIntake()
	}
	for _, s := range w.sources {
		wg.Go(func() {
			if err := s.run(intake, &roller{Writer: w, source: s.name, work: work, fail: fail}); err != nil {
				fail(err)
			}
		})
	}
	wg.Wait()
	stopIntake()
	return failure
}

// checkBucket fails only on a clear no: a writer need not be allowed to look at
// its bucket, and uploads wait out an outage.
func (w *Writer) checkBucket(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	_, err := w.cfg.Storage.Bucket(w.location.Bucket).Retryer(storage.WithPolicy(storage.RetryNever)).Attrs(ctx)
	if errors.Is(err, storage.ErrBucketNotExist) {
		return fmt.Errorf("write to %s: %w", w.location, archive.ErrNoBucket)
	}
	return nil
}
