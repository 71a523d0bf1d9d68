package main

import (
	"cmp"
	"context"
	"fmt"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue"
)

func (a *app) queueCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "queue",
		Short: "Send, handle, schedule and look at jobs",
		Long:  "A queue is a table in stateDatabase, or in dbName if that is not set.",
		Example: `  spez queue create jobs
  echo '{"key": "a", "payload": "hello"}' | spez queue send jobs
  spez queue receive jobs --once`,
	}
	cmd.AddCommand(a.queueCreate(), a.queueSend(), a.queueSQL(), a.queueSignalSQL(), a.queueReceive(), a.queuePush())
	cmd.AddCommand(a.queueSchedule(), a.queueSchedules(), a.queueFire(), a.queueUnschedule())
	cmd.AddCommand(a.queuePause(), a.queueResume(), a.queueLimit(), a.queueKeep(), a.queueWorkers(), a.queueTenants())
	cmd.AddCommand(a.queueStats(), a.queueList(), a.queueGet(), a.queueWait(), a.queueCancel(), a.queueRetry())
	cmd.AddCommand(a.queueSignal())
	cmd.AddCommand(a.queueDead(), a.queueRedrive(), a.queuePurge())
	return cmd
}

// onQueue makes cmd run f on the queue that its first argument names. It takes
// more arguments only if its usage line says so.
func (a *app) onQueue(cmd *cobra.Command, f func(ctx context.Context, q *queue.Queue) error) *cobra.Command {
	cmd.Args = func(_ *cobra.Command, args []string) error {
		required, _, _ := strings.Cut(cmd.Use, "[")
		switch n := len(strings.Fields(required)) - 1; {
		case len(args) == n || len(args) > n && strings.Contains(cmd.Use, "..."):
		case n == 1:
			return usagef("name one queue: spez queue %s", cmd.Use)
		default:
			return usagef("write it as: spez queue %s", cmd.Use)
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
		Short:   "Create a queue, or migrate one of an earlier release",
		Example: "  spez queue create jobs\n  spez queue create jobs --print > migrations/007_jobs.sql",
	}
	printOnly := cmd.Flags().Bool("print", false, "change nothing; print the DDL of a new queue in the database's dialect")
	printUpgrade := cmd.Flags().Bool("print-upgrade", false, "change nothing; print the DDL that a queue of an earlier release lacks")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		client, _ := a.clients.State() // onQueue has opened it
		if *printOnly || *printUpgrade {
			return a.printSQL(cmd, func(d databasepb.DatabaseDialect) string {
				var statements []string
				if *printOnly {
					statements, _ = queue.DDL(d, q.Name()) // and checked the name
				}
				if more, _ := queue.UpgradeDDL(d, q.Name()); *printUpgrade {
					statements = append(statements, more...)
				}
				return strings.Join(statements, ";\n") + ";"
			})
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

// pollInterval leaves a receiver to take turns with the others, unless pollRate has been changed.
func (a *app) pollInterval() time.Duration {
	if rate := a.settings.Defaults.PollRate; rate != time.Second {
		return rate
	}
	return 0
}

// printSQL prints SQL in the dialect of the queues' database.
func (a *app) printSQL(cmd *cobra.Command, sql func(databasepb.DatabaseDialect) string) error {
	client, _ := a.clients.State() // onQueue has opened it
	ctx, cancel := context.WithTimeout(cmd.Context(), answerTimeout)
	defer cancel()
	d, err := dialect.Of(ctx, client)
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), sql(databasepb.DatabaseDialect(d)))
	}
	return err
}

func (a *app) queueSQL() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sql NAME",
		Short: "Print an INSERT that sends a message from any language",
		Long: `Prints one statement, for a program to run in its own transaction. Its parameters
are @key and @payload, which is bytes, and then those that the flags add. In the
PostgreSQL dialect they are $1, $2 and so on, in the order key, payload, group,
attributes, time. The statement will work with every later release.`,
		Example: "  spez queue sql jobs\n  spez queue sql jobs --group --attributes --deliver-at",
	}
	var opts queue.SQLOptions
	cmd.Flags().BoolVar(&opts.Group, "group", false, "add @group_key, a string")
	cmd.Flags().BoolVar(&opts.Attributes, "attributes", false, "add @attributes, a string that holds a JSON object of strings; spez_kind there is the kind")
	cmd.Flags().BoolVar(&opts.DeliverAt, "deliver-at", false, "add @deliver_at, a timestamp")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		if err := q.Check(ctx); err != nil {
			return err
		}
		return a.printSQL(cmd, func(d databasepb.DatabaseDialect) string {
			statement, _ := queue.SQL(d, q.Name(), opts) // onQueue has checked the name
			return statement
		})
	})
}

func (a *app) queueSend() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "send NAME",
		Short: "Send JSON lines from standard input",
		Long: `Sends a message for each line of standard input. A line is a JSON object with
payload (text, or a JSON object or array) or payload_base64. It may have key,
kind, group, tenant, attributes, delay ("90s") or deliver_at (RFC 3339), if_exists
(fail, skip or replace) and unique_for ("24h"). Lines are committed 1,000 at a time;
an error says how far they were sent.`,
		Example: `  echo '{"key": "order-7", "payload": "ship it", "delay": "1h"}' | spez queue send jobs
  echo '{"kind": "email", "payload": {"to": "ops@example.com"}}' | spez queue send jobs --keys
  spez queue send jobs < messages.jsonl`,
	}
	keys := cmd.Flags().Bool("keys", false, "print each message's key and whether it was new, as JSON lines, in place of the count")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		if err := q.Check(ctx); err != nil {
			return err
		}
		sender := &queueline.Sender{Queue: q}
		if *keys {
			sender.Keys = cmd.OutOrStdout()
		}
		describe := func() string {
			text := fmt.Sprintf("messages sent: %d", sender.Sent.Load())
			if skipped, replaced := sender.Skipped.Load(), sender.Replaced.Load(); skipped+replaced > 0 {
				text += fmt.Sprintf(" (%d in place of another), skipped: %d", replaced, skipped)
			}
			return text
		}
		stop := a.progress(func() string {
			if sender.Sent.Load() == 0 {
				return "" // someone may be typing
			}
			return describe()
		})
		err := sender.Send(ctx, cmd.InOrStdin())
		stop()
		if !*keys && (err == nil || ctx.Err() != nil) {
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
acknowledges it. recordLimit is the size of a batch, and a pollRate other than
the default is the longest pause between looks at an idle queue.`,
		Example:     "  spez queue receive jobs\n  spez queue receive jobs --once > drained.jsonl",
		Annotations: map[string]string{runsUntilStopped: ""},
	}
	once := cmd.Flags().Bool("once", false, "end when nothing is due")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		s := a.settings
		r, err := q.NewReceiver(queue.ReceiverConfig{
			Once: *once, Concurrency: 1, BatchSize: s.Defaults.RecordLimit, MaxPerGroup: 1000, PollInterval: a.pollInterval(),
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
