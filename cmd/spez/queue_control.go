package main

import (
	"cmp"
	"context"
	"fmt"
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
		Use:     "limit NAME",
		Short:   "Limit all receivers together, or show the limits",
		Long:    "A limit that is not named stays as it is, and 0 removes one. A job that waits for\na limit loses no attempt.",
		Example: "  spez queue limit jobs --rate 20/s --in-flight 5\n  spez queue limit jobs --rate 0\n  spez queue limit jobs",
	}
	rate := cmd.Flags().String("rate", "", "the most jobs in a time, as in 20/s, 100/m, 5000/h or 3/10s")
	inFlight := cmd.Flags().Uint16("in-flight", 0, "the most jobs held at one time, up to 10,000")
	return a.onControls(cmd, func(c *queue.Controls) (err error) {
		if cmd.Flags().Changed("in-flight") {
			c.InFlight = int(*inFlight)
		}
		if cmd.Flags().Changed("rate") {
			c.Rate, c.Per, err = parseRate(*rate)
		}
		return err
	})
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

// onControls makes cmd edit a queue's controls and print them. It writes nothing if they are as wanted.
func (a *app) onControls(cmd *cobra.Command, edit func(*queue.Controls) error) *cobra.Command {
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		before, err := q.Controls(ctx)
		after := before
		if err = cmp.Or(edit(&after), err); err == nil && after != before {
			err = q.UpdateControls(ctx, func(c *queue.Controls) {
				_ = edit(c) // it has just worked
				after = *c
			})
		}
		if err != nil {
			return err
		}
		ifSet := func(set bool, text, otherwise string) string {
			if set {
				return text
			}
			return otherwise
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "state          %s\nrate           %s\nin flight      %s\nfinished jobs  %s\n",
			ifSet(after.Paused, "paused", "running"),
			ifSet(after.Rate > 0, fmt.Sprint(after.Rate, " in ", cmp.Or(after.Per, time.Second)), "no limit"),
			ifSet(after.InFlight > 0, fmt.Sprint("at most ", after.InFlight), "no limit"),
			ifSet(after.Keep > 0, fmt.Sprint("kept for ", after.Keep), "not kept"))
		return err
	})
}
