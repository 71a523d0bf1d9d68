package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/queue"
)

func (a *app) queuePause() *cobra.Command {
	return a.onControls(&cobra.Command{
		Use:     "pause NAME",
		Short:   "Stop all receivers from taking jobs",
		Long:    "Receivers notice within their poll interval, and finish what they hold. Sends and\nschedules go on.",
		Example: "  spez queue pause jobs",
	}, func(c *queue.Controls) error { c.Paused = true; return nil })
}

func (a *app) queueResume() *cobra.Command {
	return a.onControls(&cobra.Command{Use: "resume NAME", Short: "End a pause", Example: "  spez queue resume jobs"},
		func(c *queue.Controls) error { c.Paused = false; return nil })
}

func (a *app) queueLimit() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "limit NAME",
		Short: "Limit all receivers together, or show the limits",
		Long:  "A limit that is not named stays as it is, and 0 removes one. A job that waits for\na limit loses no attempt.",
		Example: `  spez queue limit jobs --rate 20/s --in-flight 5
  spez queue limit jobs --per-tenant --rate 5/s --in-flight 2
  spez queue limit jobs --tenant acme --in-flight 10
  spez queue limit jobs`,
	}
	flags := cmd.Flags()
	rate := flags.String("rate", "", "the most jobs in a time, as in 20/s, 100/m, 5000/h or 3/10s")
	inFlight := flags.Uint16("in-flight", 0, "the most jobs held at one time, up to 10,000")
	perTenant := flags.Bool("per-tenant", false, "limit each tenant by itself, and not the queue")
	tenant := flags.String("tenant", "", "give this `TENANT` a limit of its own, which starts as that of the others")
	reset := flags.Bool("reset", false, "with --tenant, take its own limit away")
	edit := func(l *queue.Limit) (err error) {
		if flags.Changed("in-flight") {
			l.InFlight = int(*inFlight)
		}
		if flags.Changed("rate") {
			l.Rate, l.Per, err = parseRate(*rate)
		}
		return err
	}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		one, changes := flags.Changed("tenant"), flags.Changed("rate") || flags.Changed("in-flight")
		var err error
		switch {
		case one && (*tenant == "" || *reset && changes) || *reset && !one:
			return usagef("--tenant needs a name, and --reset goes with that alone")
		case *reset:
			err = q.SetTenantLimit(ctx, *tenant, nil)
		case one && changes:
			err = editTenantLimit(ctx, q, *tenant, edit)
		case *perTenant:
			err = editControls(ctx, q, func(c *queue.Controls) error { return edit(&c.PerTenant) })
		default:
			err = editControls(ctx, q, func(c *queue.Controls) error {
				l := queue.Limit{Rate: c.Rate, Per: c.Per, InFlight: c.InFlight}
				err := edit(&l)
				c.Rate, c.Per, c.InFlight = l.Rate, l.Per, l.InFlight
				return err
			})
		}
		if err != nil {
			return err
		}
		return printControls(ctx, q, cmd.OutOrStdout())
	})
}

func editTenantLimit(ctx context.Context, q *queue.Queue, tenant string, edit func(*queue.Limit) error) error {
	c, err := q.Controls(ctx)
	own, ownErr := q.TenantLimits(ctx)
	limit, has := own[tenant]
	if !has {
		limit = c.PerTenant
	}
	if err := cmp.Or(edit(&limit), err, ownErr); err != nil {
		return err
	}
	return q.SetTenantLimit(ctx, tenant, &limit)
}

func parseRate(text string) (n int, per time.Duration, err error) {
	count, unit, _ := strings.Cut(text, "/")
	unit = cmp.Or(map[string]string{"": "1s", "s": "1s", "sec": "1s", "m": "1m", "min": "1m", "h": "1h", "d": "24h"}[unit], unit)
	n, countErr := strconv.Atoi(count)
	if per, err = time.ParseDuration(unit); err != nil || countErr != nil || n < 0 || per <= 0 {
		return 0, 0, usagef("--rate is a whole number of jobs in a time, as in 20/s, 100/m, 5000/h or 3/10s, or 0 for no limit")
	} else if n == 0 {
		per = 0
	}
	return n, per, nil
}

func (a *app) queueKeep() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "keep NAME DURATION",
		Short:   "Keep finished jobs for a time",
		Long:    "Jobs that are acknowledged from now on stay in sight of get and list for at least\nthis long. Spanner then deletes them, usually within three days. 0 keeps none.",
		Example: "  spez queue keep jobs 24h",
	}
	return a.onControls(cmd, func(c *queue.Controls) (err error) {
		if c.Keep, err = time.ParseDuration(cmd.Flags().Arg(1)); err != nil || c.Keep < 0 {
			return usagef("give a duration with a unit of s, m or h, such as 168h, or 0")
		}
		return nil
	})
}

// onControls makes cmd edit a queue's controls and print them.
func (a *app) onControls(cmd *cobra.Command, edit func(*queue.Controls) error) *cobra.Command {
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		if err := editControls(ctx, q, edit); err != nil {
			return err
		}
		return printControls(ctx, q, cmd.OutOrStdout())
	})
}

// editControls writes nothing if they are as wanted.
func editControls(ctx context.Context, q *queue.Queue, edit func(*queue.Controls) error) error {
	before, err := q.Controls(ctx)
	after := before
	if err = cmp.Or(edit(&after), err); err != nil || after == before {
		return err
	}
	return q.UpdateControls(ctx, func(c *queue.Controls) { _ = edit(c) }) // it has just worked
}

func printControls(ctx context.Context, q *queue.Queue, w io.Writer) error {
	c, err := q.Controls(ctx)
	own, ownErr := q.TenantLimits(ctx)
	if err := cmp.Or(err, ownErr); err != nil {
		return err
	}
	ifSet := func(set bool, text, otherwise string) string {
		if set {
			return text
		}
		return otherwise
	}
	rate := func(n int, per time.Duration) string {
		return ifSet(n > 0, fmt.Sprint(n, " in ", cmp.Or(per, time.Second)), "no limit")
	}
	inFlight := func(n int) string { return ifSet(n > 0, fmt.Sprint("at most ", n), "no limit") }
	both := func(l queue.Limit) string {
		return "rate " + rate(l.Rate, l.Per) + ", in flight " + inFlight(l.InFlight)
	}
	text := fmt.Sprintf("state          %s\nrate           %s\nin flight      %s\nfinished jobs  %s\n",
		ifSet(c.Paused, "paused", "running"), rate(c.Rate, c.Per), inFlight(c.InFlight),
		ifSet(c.Keep > 0, fmt.Sprint("kept for ", c.Keep), "not kept"))
	text += ifSet(c.PerTenant != queue.Limit{}, "each tenant    "+both(c.PerTenant)+"\n", "")
	for _, tenant := range slices.Sorted(maps.Keys(own)) {
		text += fmt.Sprintf("tenant         %q: %s\n", tenant, both(own[tenant]))
	}
	_, err = io.WriteString(w, text)
	return err
}
