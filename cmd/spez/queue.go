package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue"
)

func (a *app) queueCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "queue",
		Short: "Create, fill, empty and inspect a queue",
		Long:  "A queue is a table in stateDatabase, or in dbName if that is not set.",
		Example: `  spez queue create jobs
  echo '{"key": "a", "payload": "hello"}' | spez queue send jobs
  spez queue receive jobs --once`,
	}
	cmd.AddCommand(a.queueCreate(), a.queueSend(), a.queueReceive(), a.queueStats(), a.queueDead(), a.queueRedrive(), a.queuePurge())
	return cmd
}

// onQueue makes cmd run f on the queue that its first argument names. It takes
// more arguments only if its usage line says so.
func (a *app) onQueue(cmd *cobra.Command, f func(ctx context.Context, q *queue.Queue) error) *cobra.Command {
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) == 0 || len(args) > 1 && !strings.HasSuffix(cmd.Use, "...]") {
			return usagef("name one queue: spez queue %s", cmd.Use)
		}
		_, err := queue.DDL(0, args[0])
		return err
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, err := a.clients.State()
		if err != nil {
			return err
		}
		q, err := queue.New(queue.Config{Client: client, Name: args[0], Logger: a.log, TracerProvider: a.tracers(), MeterProvider: a.meters()})
		if err != nil {
			return err
		}
		return f(cmd.Context(), q)
	}
	return cmd
}

func (a *app) queueCreate() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "create NAME",
		Short:   "Create a queue, unless it exists",
		Example: "  spez queue create jobs\n  spez queue create jobs --print > migrations/007_jobs.sql",
	}
	printOnly := cmd.Flags().Bool("print", false, "change nothing; print the DDL in the database's dialect")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		client, _ := a.clients.State() // onQueue has opened it
		if *printOnly {
			ctx, cancel := context.WithTimeout(ctx, answerTimeout)
			defer cancel()
			d, err := dialect.Of(ctx, client)
			if err != nil {
				return err
			}
			statements, _ := queue.DDL(databasepb.DatabaseDialect(d), q.Name()) // and checked the name
			_, err = fmt.Fprintln(cmd.OutOrStdout(), strings.Join(statements, ";\n")+";")
			return err
		}
		admin, err := a.clients.Admin()
		if err != nil {
			return err
		}
		if err := queue.Create(ctx, admin, client, q.Name()); err != nil {
			return err
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "queue %s is ready\n", q.Name())
		return err
	})
}

func (a *app) queueSend() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "send NAME",
		Short: "Send JSON lines from standard input",
		Long: `Sends a message for each line of standard input. A line is a JSON object with
payload (text) or payload_base64, and optionally key, group, attributes, and
delay ("90s") or deliver_at (RFC 3339). Lines are committed 1,000 at a time; an
error says how far they were sent.`,
		Example: `  echo '{"key": "order-7", "payload": "ship it", "delay": "1h"}' | spez queue send jobs
  spez queue send jobs < messages.jsonl`,
	}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		if err := q.Check(ctx); err != nil {
			return err
		}
		sender := &queueline.Sender{Queue: q}
		describe := func() string { return fmt.Sprintf("messages sent: %d", sender.Sent.Load()) }
		stop := a.progress(func() string {
			if sender.Sent.Load() == 0 {
				return "" // someone may be typing
			}
			return describe()
		})
		err := sender.Send(ctx, cmd.InOrStdin())
		stop()
		if err == nil || ctx.Err() != nil {
			fmt.Fprintln(cmd.OutOrStdout(), describe())
		}
		return err
	})
}

func (a *app) queueReceive() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "receive NAME",
		Short: "Print messages as JSON lines, and remove them",
		Long: `Prints each due message as a line that "spez queue send" can read, and then
acknowledges it. recordLimit is the size of a batch, and pollRate the longest
pause between looks at an idle queue.`,
		Example: "  spez queue receive jobs\n  spez queue receive jobs --once > drained.jsonl",
	}
	once := cmd.Flags().Bool("once", false, "end when nothing is due")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		s := a.settings
		r, err := q.NewReceiver(queue.ReceiverConfig{
			Once: *once, Concurrency: 1, BatchSize: s.Defaults.RecordLimit, MaxPerGroup: 1000, PollInterval: s.Defaults.PollRate,
			LeaseDuration: s.LeaseDuration, GracePeriod: s.GracePeriod, MaxBufferBytes: s.MaxBufferBytes,
			MaxAttempts: queue.Unlimited, Timeout: queue.Unlimited,
		})
		if err := cmp.Or(err, q.Check(ctx)); err != nil {
			return err
		}
		signal.Ignore(syscall.SIGPIPE) // so that what a closed pipe refuses is given back
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		var printErr error
		err = r.RunBatch(ctx, func(_ context.Context, ds []*queue.Delivery) error {
			for _, d := range ds {
				if printErr == nil {
					printErr = queueline.From(d.Envelope).Print(cmd.OutOrStdout())
				}
				if printErr != nil {
					d.Fail(queue.Snooze(0))
					stop()
				}
			}
			return nil
		})
		return cmp.Or(err, printErr)
	})
}

func (a *app) queueStats() *cobra.Command {
	cmd := &cobra.Command{Use: "stats NAME", Short: "Count a queue's messages", Example: "  spez queue stats jobs --json"}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		s, err := q.Stats(ctx)
		if err != nil {
			return err
		}
		if *asJSON {
			return json.NewEncoder(cmd.OutOrStdout()).Encode(feed.Depth(q.Name(), s))
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "due         %d\ndelayed     %d\nblocked     %d\nin flight   %d\ndead        %d\noldest due  %v\n",
			s.Due, s.Delayed, s.Blocked, s.InFlight, s.Dead, s.OldestDue.Round(time.Millisecond))
		return err
	})
}
