package main

import (
	"bytes"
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
		RunE: func(cmd *cobra.Command, _ []string) error {
			sources, err := a.tailSources(cmd.Flags().Changed("queue"))
			if err != nil {
				return err
			}
			// Otherwise "spez tail | head" would die before it had removed its subscription.
			signal.Ignore(syscall.SIGPIPE)
			group, ctx := errgroup.WithContext(cmd.Context())
			out := &linePrinter{w: cmd.OutOrStdout(), limit: limit}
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

func (a *app) tail(ctx context.Context, source consumer.Source, out *linePrinter) error {
	cfg := consumer.WatchConfig{Logger: a.log, OnStart: func() { a.log.Info("waiting for events", "source", source.String()) }}
	cfg.OnJob = func(m queue.Envelope) error {
		return out.print(func(line []byte) ([]byte, error) {
			text := bytes.NewBuffer(line)
			err := queueline.From(m).Print(text)
			return text.Bytes(), err
		})
	}
	for e, err := range consumer.Watch(ctx, source, cfg) {
		if errors.Is(err, consumer.ErrUndecodable) {
			a.log.Warn("skipped a message", "source", source.String(), "error", err)
			continue
		}
		if err == nil {
			err = out.print(func(line []byte) ([]byte, error) { return eventline.Append(line, &e.Event, e.Schema) })
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var errEnough = errors.New("the limit is reached")

// linePrinter keeps the lines of several sources whole.
type linePrinter struct {
	w     io.Writer
	limit uint // or zero

	mu      sync.Mutex
	line    []byte
	printed uint
}

func (p *linePrinter) print(appendLine func([]byte) ([]byte, error)) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.limit > 0 && p.printed == p.limit {
		return errEnough
	}
	if p.line, err = appendLine(p.line[:0]); err != nil {
		return err
	}
	if _, err := p.w.Write(p.line); err != nil {
		return err
	}
	if p.printed++; p.printed == p.limit {
		return errEnough
	}
	return nil
}
