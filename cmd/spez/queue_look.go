package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
)

// countLimit is where `queue stats` stops a count.
const countLimit = 10_000

func (a *app) queueStats() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "stats NAME",
		Short:   "Count a queue's messages",
		Long:    "Each count stops at 10,000, and then has a + after it, or in JSON \"capped\": true.",
		Example: "  spez queue stats jobs --json\n  spez queue stats jobs --exact",
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	exact := cmd.Flags().Bool("exact", false, "count them all, which takes time in proportion to their number")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		count := func(ctx context.Context) (queue.Stats, error) { return q.StatsUpTo(ctx, countLimit) }
		if *exact {
			count = q.Stats
		}
		s, err := count(ctx)
		if err != nil {
			return err
		}
		c, err := q.Controls(ctx)
		if err != nil {
			return err
		}
		if *asJSON {
			return json.NewEncoder(cmd.OutOrStdout()).Encode(feed.Depth(q.Name(), s, c))
		}
		show := func(n int64) string {
			if s.Capped && n == countLimit {
				return fmt.Sprint(n, "+")
			}
			return fmt.Sprint(n)
		}
		if c.Paused {
			a.log.Warn("the queue is paused: `spez queue resume` ends that", "queue", q.Name())
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "due         %s\ndelayed     %s\nblocked     %s\nin flight   %s\ndead        %s\noldest due  %v\n",
			show(s.Due), show(s.Delayed), show(s.Blocked), show(s.InFlight), show(s.Dead), s.OldestDue.Round(time.Millisecond))
		return err
	})
}

func (a *app) queueList() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list NAME",
		Short:   "Print jobs as JSON lines, with their states and errors",
		Long:    "Jobs come in order of due time. Finished jobs are listed only by --state finished.",
		Example: "  spez queue list jobs --state in_flight | jq -r .worker\n  spez queue list jobs --state delayed --limit 20",
	}
	state := cmd.Flags().String("state", "", "only this `STATE`: due, delayed, blocked, in_flight, dead, finished or cancelled")
	limit := cmd.Flags().Uint16("limit", 0, "stop after this many, and say how to go on (default: never)")
	after := cmd.Flags().String("after", "", "go on from this `CURSOR`")
	count := cmd.Flags().Bool("count", false, "print only how many there are, exactly")
	var opts queue.ListOptions
	cmd.Flags().StringVar(&opts.KeyPrefix, "key-prefix", "", "only those whose keys begin with this `TEXT`")
	cmd.Flags().StringVar(&opts.Kind, "kind", "", "only those of this `KIND`")
	cmd.Flags().StringVar(&opts.Group, "group", "", "only those of this `GROUP`")
	cmd.Flags().StringVar(&opts.Tenant, "tenant", "", "only those of this `TENANT`")
	_ = cmd.RegisterFlagCompletionFunc("state", cobra.FixedCompletions([]string{"due", "delayed", "blocked", "in_flight", "dead", "finished", "cancelled"}, cobra.ShellCompDirectiveNoFileComp))
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		opts.State = queue.State(strings.NewReplacer("-", "_", " ", "_").Replace(strings.ToLower(*state)))
		opts.After = *after
		if *count {
			n, err := q.Count(ctx, opts)
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), n)
			}
			return err
		}
		for left := int(*limit); ; {
			opts.Limit = cmp.Or(left, 1000)
			jobs, next, err := q.List(ctx, opts)
			for _, j := range jobs {
				err = cmp.Or(err, queueline.FromJob(j).Print(cmd.OutOrStdout()))
			}
			if opts.After = next; err != nil || next == "" {
				return err
			} else if *limit == 0 {
				continue
			} else if left -= len(jobs); left == 0 {
				_, err := fmt.Fprintln(a.console, "for more, add: --after", next)
				return err
			}
		}
	})
}

func (a *app) queueGet() *cobra.Command {
	cmd := &cobra.Command{Use: "get NAME KEY", Short: "Print one job, with its state, worker, errors and steps", Example: "  spez queue get jobs order-7 | jq .errors"}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		j, err := q.Get(ctx, cmd.Flags().Arg(1))
		if errors.Is(err, queue.ErrNoJob) {
			return fmt.Errorf("%w: a job that has finished is gone, unless `spez queue keep` keeps it", err)
		} else if err != nil {
			return err
		}
		line := queueline.FromJob(j)
		if line.Steps, err = workflow.Steps(ctx, q, j.Key); err != nil {
			return err
		}
		return line.Print(cmd.OutOrStdout())
	})
}

func (a *app) queueWait() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "wait NAME KEY",
		Short:   "Wait for a job to end, and print it with its result",
		Long:    "Exits 1 if the job is dead or was cancelled.",
		Example: "  spez queue wait jobs export-7 --timeout 10m | jq -r .result",
	}
	timeout := cmd.Flags().Duration("timeout", 0, "give up after this long (default: never)")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		waiting, cancel := context.WithTimeout(ctx, cmp.Or(*timeout, math.MaxInt64))
		defer cancel()
		j, err := q.Wait(waiting, cmd.Flags().Arg(1))
		if err != nil && errors.Is(waiting.Err(), context.DeadlineExceeded) {
			return fmt.Errorf("the job has not ended after %v", *timeout)
		} else if err != nil {
			return err
		}
		if err := queueline.FromJob(j).Print(cmd.OutOrStdout()); err != nil || j.State == queue.StateFinished {
			return err
		}
		return fmt.Errorf("the job is %s", j.State)
	})
}

func (a *app) queueWorkers() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "workers NAME",
		Short:   "Print the live workers as JSON lines",
		Long:    "A worker whose kinds are null takes any. A kind that none knows is a warning.",
		Example: "  spez queue workers jobs",
	}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		workers, err := q.Workers(ctx)
		for _, w := range workers {
			err = cmp.Or(err, json.NewEncoder(cmd.OutOrStdout()).Encode(struct {
				Name      string    `json:"name"`
				Kinds     []string  `json:"kinds"`
				Idle      bool      `json:"idle"`
				StartedAt time.Time `json:"started_at"`
				SeenAt    time.Time `json:"seen_at"`
			}(w)))
		}
		if err != nil {
			return err
		}
		unknown, err := q.UnknownKinds(ctx)
		for _, kind := range unknown {
			a.log.Warn("no live worker knows a kind that has due jobs", "kind", kind.Name, "oldest_due", kind.OldestDue.Round(time.Second))
		}
		return err
	})
}

func (a *app) queueTenants() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "tenants NAME",
		Short:   "Print the tenants that have due jobs, as JSON lines",
		Example: "  spez queue tenants jobs | head",
	}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		tenants, err := q.Tenants(ctx)
		for _, t := range tenants {
			err = cmp.Or(err, json.NewEncoder(cmd.OutOrStdout()).Encode(struct {
				Tenant    string  `json:"tenant"`
				OldestDue float64 `json:"oldest_due_seconds"`
			}{t.Name, t.OldestDue.Seconds()}))
		}
		return err
	})
}

func (a *app) queueCancel() *cobra.Command {
	return a.onKeys(&cobra.Command{
		Use:     "cancel NAME KEY...",
		Short:   "Take jobs back, even while they run",
		Long:    "A running job can no longer be acknowledged, and its handler's context ends soon\nafter. Dead letters are removed by purge.",
		Example: "  spez queue cancel jobs order-7",
	}, "jobs cancelled", "no pending job", (*queue.Queue).Abort)
}

func (a *app) queueRetry() *cobra.Command {
	return a.onKeys(&cobra.Command{
		Use:     "retry NAME KEY...",
		Short:   "Make delayed jobs and dead letters due now",
		Example: "  spez queue retry jobs order-7",
	}, "jobs made due", "no delayed job or dead letter", (*queue.Queue).Retry)
}

// keysAction acts on some keys, and returns on how many.
type keysAction func(*queue.Queue, context.Context, ...string) (int, error)

// keysOf returns the arguments that follow the queue's name, without repeats.
func keysOf(cmd *cobra.Command) (keys []string) {
	for _, key := range cmd.Flags().Args()[1:] {
		if !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

// onKeys makes cmd act on the keys that follow the queue's name, and fail if it did nothing for one.
func (a *app) onKeys(cmd *cobra.Command, done, missing string, act keysAction) *cobra.Command {
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		keys := keysOf(cmd)
		n, err := act(q, ctx, keys...)
		if err != nil {
			return err
		}
		if fmt.Fprintf(cmd.OutOrStdout(), "%s: %d\n", done, n); n < len(keys) {
			return fmt.Errorf("%d of the keys name %s", len(keys)-n, missing)
		}
		return nil
	})
}
