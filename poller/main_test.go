package poller_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"go.uber.org/goleak"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/poller/queuesink"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{
		"poller": runPoller,
		"ours":   benchkit.Measured(runPoller),
	})
}

// job is what a child process is to do.
type job struct {
	Project, Database string
	Feed, Stream      string
	Tables            []poller.Table
	Queue             bool
	Once, Snapshot    bool
	Telemetry, German bool
	Lease, Checkpoint time.Duration
	// Names are further tables, with default settings. As Tables, hundreds would not fit in the child's argument.
	Names []string
}

func (s stack) job() job {
	return job{
		Project: s.Project, Database: s.Spanner.DatabaseName(), Lease: time.Second, Checkpoint: 100 * time.Millisecond,
		Tables: []poller.Table{{Name: items, PollInterval: 100 * time.Millisecond}},
	}
}

func (j job) String() string {
	text, _ := json.Marshal(j) // it holds no sink
	return string(text)
}

func (s stack) spawn(caller string, j job) *proctest.Process {
	return proctest.StartChild(s.t, s.EnvironFor(caller), "poller", j.String())
}

// clients are a child's own connections to the parent's stack.
type clients struct {
	job
	spanner *spanner.Client
	pubsub  *pubsub.Client
}

func connect(ctx context.Context, args []string) (*clients, error) {
	c := &clients{}
	var errs [3]error
	errs[0] = json.Unmarshal([]byte(args[0]), &c.job)
	for _, name := range c.Names {
		c.Tables = append(c.Tables, poller.Table{Name: name})
	}
	c.spanner, errs[1] = spanner.NewClient(ctx, c.Database)
	c.pubsub, errs[2] = pubsub.NewClient(ctx, c.Project)
	return c, errors.Join(errs[:]...)
}

func runPoller(ctx context.Context, args []string) error {
	c, err := connect(ctx, args)
	if err != nil {
		return err
	}
	cfg := poller.Config{
		Source: c.spanner, Tables: c.Tables, Feed: c.Feed, ChangeStream: c.Stream, Snapshot: c.Snapshot, Once: c.Once,
		LeaseDuration: c.Lease, CheckpointInterval: c.Checkpoint,
		OnTake:    func(u poller.Unit) { fmt.Println("took", u) },
		OnRelease: func(u poller.Unit, reason poller.ReleaseReason) { fmt.Println("gave up", u, reason) },
	}
	if c.German {
		cfg.Tables[0].Filter = german
	}
	if c.Queue {
		cfg.Sink, err = queuesink.New(queuesink.Config{Client: c.spanner})
	} else {
		cfg.Sink, err = pubsubsink.New(pubsubsink.Config{Client: c.pubsub})
	}
	if err != nil {
		return err
	}
	if c.Telemetry {
		flush, err := exportTelemetry(ctx, &cfg)
		if err != nil {
			return err
		}
		defer flush()
	}
	p, err := poller.New(cfg)
	if err != nil {
		return err
	}
	return p.Run(ctx)
}

// Not parallel, so that the only goroutines to appear are this test's.
func TestRunLeavesNoGoroutines(t *testing.T) {
	s := itemsStack(t, googleSQL)
	cfg := s.streamConfig(&recorder{})
	s.put(0, 10, 5, "a")
	s.once(cfg)
	cfg.Feed, cfg.ChangeStream = "scan", ""
	s.once(cfg)
	proctest.Eventually(t, "the poller's goroutines end", func() bool {
		err := goleak.Find()
		return err == nil || !regexp.MustCompile(`spez/(poller[./]|internal/(delivery|grace))`).MatchString(err.Error())
	})
}
