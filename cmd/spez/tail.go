package main

import (
	"context"
	"errors"
	"io"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/eventline"
	"github.com/spez/spez/queue"
)

func (a *app) tailCommand() *cobra.Command {
	var limit uint
	cmd := &cobra.Command{
		Use:   "tail",
		Short: "Print new events as JSON lines",
		Long: `Tail prints the events that reach the tables' topics or queues from now on.

It takes nothing from any consumer. On Pub/Sub it makes a subscription of its own,
which it removes, and which expires if it cannot. A queue it only reads. A job that is
no event is printed as "spez queue receive" would.`,
		Example: `  spez tail --table-name Orders | jq .row
  spez tail --table-name Orders --publish-to-pubsub=false
  spez tail --topic changes --limit 10
  spez tail --queue jobs`,
		Annotations: map[string]string{runsUntilStopped: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			sources, err := a.tailSources(cmd.Flags().Changed("queue"))
			if err != nil {
				return err
			}
			// Otherwise "spez tail | head" would die before it had removed its subscription.
			signal.Ignore(syscall.SIGPIPE)
			group, ctx := errgroup.WithContext(cmd.Context())
			out := &lineWriter{w: cmd.OutOrStdout(), limit: limit}
			for _, source := range sources {
				group.Go(func() error { return a.tail(ctx, source, out) })
			}
			if err := group.Wait(); !errors.Is(err, errEnough) && !errors.Is(err, syscall.EPIPE) {
				return err
			}
			return nil
		},
	}
	cmd.Flags().UintVar(&limit, "limit", 0, "stop after this many events (default: never)")
	return cmd
}

// tailSources returns where the tables' events go, and the queue of the flag even if none goes there.
func (a *app) tailSources(queueFlag bool) (sources []consumer.Source, err error) {
	tables := a.settings.Tables
	if len(tables) == 0 {
		only := a.settings.Defaults
		if only.Topic == "" && only.Queue == "" {
			return nil, config.Missing("tableName")
		}
		if only.Topic == "" {
			only.Sink = config.Queue
		} else if only.Queue == "" {
			only.Sink = config.PubSub
		}
		tables = []config.Table{only}
	}
	for _, topic := range feed.Topics(tables) {
		client, err := a.clients.PubSub()
		if err != nil {
			return nil, err
		}
		sources = append(sources, consumer.Topic(client, topic))
	}
	queues := feed.Queues(tables)
	if named := a.settings.Defaults.Queue; queueFlag && named != "" && !slices.Contains(queues, named) {
		queues = append(queues, named)
	}
	for _, queue := range queues {
		client, err := a.clients.State()
		if err != nil {
			return nil, err
		}
		sources = append(sources, consumer.Queue(client, queue))
	}
	if len(sources) == 0 {
		return nil, usagef("tail reads Pub/Sub topics and queues, and these tables go to neither: `spez preview` shows what they would send")
	}
	return sources, nil
}

func (a *app) tail(ctx context.Context, source consumer.Source, out io.Writer) error {
	cfg := consumer.WatchConfig{Logger: a.log, OnStart: func() { a.log.Info("waiting for events", "source", source.String()) }}
	cfg.OnJob = func(m queue.Envelope) error { return queueline.From(m).Print(out) }
	var line []byte
	for e, err := range consumer.Watch(ctx, source, cfg) {
		if errors.Is(err, consumer.ErrUndecodable) {
			a.log.Warn("skipped a message", "source", source.String(), "error", err)
			continue
		}
		if err == nil {
			line, err = eventline.Append(line[:0], &e.Event, e.Schema)
		}
		if err == nil {
			_, err = out.Write(line)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var errEnough = errors.New("the limit is reached")

// lineWriter takes a line in each call, and keeps those of several sources whole.
type lineWriter struct {
	w     io.Writer
	limit uint // or zero

	mu      sync.Mutex
	written uint
}

func (l *lineWriter) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.limit > 0 && l.written == l.limit {
		return 0, errEnough
	}
	n, err := l.w.Write(line)
	if l.written++; err == nil && l.written == l.limit {
		return n, errEnough
	}
	return n, err
}
