package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/storage"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
)

// All of the soak's times follow from the lease, which a child has from its orders.
var lease time.Duration

func pollInterval() time.Duration { return lease / 6 }

func gracePeriod() time.Duration { return lease * 2 / 3 }

// orders are a child's arguments.
type orders struct {
	Project, Database string
	// Life numbers the processes of a run.
	Seed, Life uint64
	Lease      time.Duration
	Load       int
	Outside    addresses
}

// process is a child, with its own clients.
type process struct {
	orders
	spanner *spanner.Client
	pubsub  *pubsub.Client
	storage *storage.Client
}

const levelFormat = "level %d goroutines %d bytes\n"

func child(run func(context.Context, *process) error) func(context.Context, []string) error {
	return func(ctx context.Context, args []string) error {
		p := &process{}
		var errs [4]error
		errs[0] = json.Unmarshal([]byte(args[0]), &p.orders)
		lease, *load = p.Lease, p.Load
		chooseFeeds(p.Outside.Postgres != "")
		set := clients.New(ctx, &config.Settings{ProjectID: p.Project, DBName: p.Database})
		p.spanner, errs[1] = set.Source()
		p.pubsub, errs[2] = set.PubSub()
		p.storage, errs[3] = set.Storage()
		if err := errors.Join(errs[:]...); err != nil {
			return err
		}
		go reportLevels()
		return run(ctx, p)
	}
}

func reportLevels() {
	var stats runtime.MemStats
	for {
		runtime.GC()
		runtime.ReadMemStats(&stats)
		fmt.Printf(levelFormat, runtime.NumGoroutine(), stats.HeapAlloc)
		time.Sleep(2 * time.Second)
	}
}

// poller returns a replica of the feed that sends to a topic or queue of some name.
func (f feed) poller(db *spanner.Client, topics *pubsub.Client, outside map[string]poller.Sink, destination string) (_ *poller.Poller, err error) {
	cfg := poller.Config{
		Source: db, Feed: f.name, LeaseDuration: lease, CheckpointInterval: lease / 4, GracePeriod: gracePeriod(),
		Tables: []poller.Table{{Name: "accounts", TimestampColumn: "changed", Format: f.format, PollInterval: pollInterval(), BatchSize: 7, OrderingLanes: 3, ExcludeColumns: []string{secret}}},
	}
	if *load > 0 {
		cfg.Tables[0].BatchSize, cfg.Tables[0].OrderingLanes = 0, 0
	}
	if f.stream {
		cfg.ChangeStream, cfg.Snapshot = "changes", true
	} else if f.queue {
		cfg.Tables[0].ShardIndex = poller.NoShards
	}
	if cfg.Sink = outside[f.name]; f.queue {
		cfg.Sink, err = queuesink.New(queuesink.Config{Client: db, Queue: destination})
	} else if cfg.Sink == nil {
		cfg.Sink, err = pubsubsink.New(pubsubsink.Config{Client: topics, Topic: destination})
	}
	if err != nil {
		return nil, err
	}
	return poller.New(cfg)
}

// needsOperator reports whether a run was refused because of one of the operator's steps.
func needsOperator(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "spez switch-sink") || strings.Contains(err.Error(), "does not watch"))
}

// poll is a replica of every feed. One that the operator has stopped starts again, as a pod would.
func poll(ctx context.Context, p *process) error {
	outside, err := p.Outside.sinks(p.pubsub)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, f := range allFeeds() {
		group.Go(func() error {
			for {
				replica, err := f.poller(p.spanner, p.pubsub, outside, f.name)
				if err == nil {
					err = replica.Run(ctx)
				}
				if !needsOperator(err) {
					return err
				}
				time.Sleep(pollInterval())
			}
		})
	}
	return group.Wait()
}

// work handles the jobs and every feed's events, and writes each into a book in
// the transaction that is to happen exactly once.
func work(ctx context.Context, p *process) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return p.handleJobs(ctx) })
	group.Go(func() error { return p.handleTasks(ctx) })
	group.Go(func() error { return p.handleSagas(ctx) })
	for _, f := range feeds {
		group.Go(func() error { return p.handleEvents(ctx, f) })
	}
	return group.Wait()
}

// finishHandling is the end of a handler's transaction, and fails now and then.
func finishHandling(tx *spanner.ReadWriteTransaction, notes []*spanner.Mutation) error {
	if rand.IntN(30) == 0 {
		return errors.New("the handler fails now and then")
	}
	return tx.BufferWrite(notes)
}

func (p *process) handleJobs(ctx context.Context) error {
	q, err := queue.New(queue.Config{Client: p.spanner, Name: jobs})
	if err != nil {
		return err
	}
	r, err := q.NewReceiver(queue.ReceiverConfig{
		Concurrency: 2, MaxPerGroup: 5, LeaseDuration: lease, PollInterval: pollInterval(), GracePeriod: gracePeriod(),
		MaxAttempts: queue.Unlimited, MinBackoff: 100 * time.Millisecond, MaxBackoff: time.Second,
	})
	if err != nil {
		return err
	}
	return r.RunBatch(ctx, func(ctx context.Context, batch []*queue.Delivery) error {
		notes := make([]*spanner.Mutation, len(batch))
		for i, d := range batch {
			var c change
			if err := json.Unmarshal(d.Payload, &c); err != nil {
				return err
			}
			c.At = d.SentAt
			notes[i] = note(jobs, i, c)
		}
		// Some handlers are slow and ignore their context, so that they are caught
		// holding messages and go on after their claims are lost.
		if rand.IntN(4) == 0 {
			time.Sleep(lease / 3)
			ctx = context.WithoutCancel(ctx)
		}
		_, err := p.spanner.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			if err := r.AckTx(ctx, tx, batch...); err != nil {
				return err
			}
			return finishHandling(tx, notes)
		})
		return err
	})
}

func (p *process) handleEvents(ctx context.Context, f feed) error {
	cfg := consumer.Config{
		Source:      consumer.Subscription(p.pubsub, f.name+"_consumer"),
		Concurrency: 2, BatchWait: pollInterval(), LeaseDuration: lease, PollInterval: pollInterval(), GracePeriod: gracePeriod(),
		MaxAttempts: consumer.Unlimited, MinBackoff: 100 * time.Millisecond, MaxBackoff: time.Second,
	}
	if f.queue {
		cfg.Source = consumer.Queue(p.spanner, f.name)
	}
	c, err := consumer.New(cfg)
	if err != nil {
		return err
	}
	return c.RunBatch(ctx, func(ctx context.Context, batch []*consumer.Event) error {
		return consumer.ExactlyOnceBatch(ctx, p.spanner, batch, func(_ context.Context, tx *spanner.ReadWriteTransaction, fresh []*consumer.Event) error {
			notes := make([]*spanner.Mutation, len(fresh))
			for i, e := range fresh {
				seen, err := observe(e.Schema, e.Event)
				if err != nil {
					return err
				}
				notes[i] = note(f.name, i, seen)
			}
			return finishHandling(tx, notes)
		})
	})
}

// archive keeps each topic under a prefix of its name.
func archive(ctx context.Context, p *process) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, f := range feeds {
		if f.queue {
			continue
		}
		group.Go(func() error {
			w, err := archiver.New(archiver.Config{
				Storage: p.storage, Bucket: f.archive(), Subscriptions: []string{f.name + "_archive"}, PubSub: p.pubsub,
				RollInterval: lease / 3, GracePeriod: gracePeriod(),
			})
			if err != nil {
				return err
			}
			return w.Run(ctx)
		})
	}
	return group.Wait()
}

func (f feed) archive() string { return "gs://" + bucket + "/" + f.name }
