package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/queue"
)

func (a *app) queueSchedule() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "schedule NAME KEY",
		Short: "Send a job at set times",
		Long: `Stores a schedule, in place of any with that key. Any running receiver of the
queue sends each tick, exactly once, with the attribute spez_scheduled_at.`,
		Example: `  spez queue schedule jobs report --cron "0 6 * * MON-FRI" --time-zone Europe/Berlin --kind report --payload '{}'
  spez queue schedule jobs sweep --cron "@every 90s"`,
	}
	var s queue.Schedule
	cmd.Flags().StringVar(&s.Cron, "cron", "", "when: five fields, or @daily and the like, or \"@every 90s\"")
	cmd.Flags().StringVar(&s.TimeZone, "time-zone", "", "a `ZONE` such as Europe/Berlin (default: UTC)")
	cmd.Flags().StringVar((*string)(&s.Missed), "missed", "one", "what to send of the ticks that fell while no receiver ran: one, all or none")
	cmd.Flags().StringVar(&s.Kind, "kind", "", "the jobs' kind")
	cmd.Flags().StringVar(&s.Group, "group", "", "the jobs' group, which keeps a slow one from overlapping the next")
	payload := cmd.Flags().String("payload", "", "the jobs' payload")
	_ = cmd.MarkFlagRequired("cron")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		s.Key, s.Payload, s.Force = cmd.Flags().Arg(1), []byte(*payload), true
		if err := q.Schedule(ctx, s); err != nil {
			return err
		}
		all, err := q.Schedules(ctx)
		if i := slices.IndexFunc(all, func(other queue.Schedule) bool { return other.Key == s.Key }); i >= 0 {
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "schedule %s ticks next at %s\n", s.Key, nextTick(all[i]).Format(time.RFC3339))
		}
		return err
	})
}

// nextTick returns a schedule's next tick in its own zone.
func nextTick(s queue.Schedule) time.Time {
	zone, _ := time.LoadLocation(s.TimeZone)
	return s.Next.In(cmp.Or(zone, time.UTC))
}

func (a *app) queueSchedules() *cobra.Command {
	cmd := &cobra.Command{Use: "schedules NAME", Short: "Print a queue's schedules as JSON lines", Example: "  spez queue schedules jobs"}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		all, err := q.Schedules(ctx)
		out := json.NewEncoder(cmd.OutOrStdout())
		out.SetEscapeHTML(false)
		for i := 0; err == nil && i < len(all); i++ {
			s := all[i]
			err = out.Encode(struct {
				queueline.Line
				Cron      string       `json:"cron"`
				TimeZone  string       `json:"time_zone"`
				Missed    queue.Missed `json:"missed"`
				Next      time.Time    `json:"next"`
				LastFired time.Time    `json:"last_fired,omitzero"`
				Overdue   bool         `json:"overdue,omitempty"`
			}{
				queueline.From(queue.Envelope{Key: s.Key, Kind: s.Kind, Payload: s.Payload, Group: s.Group, Attributes: s.Attributes}),
				s.Cron, cmp.Or(s.TimeZone, "UTC"), cmp.Or(s.Missed, queue.MissedOne), nextTick(s),
				s.LastFired.UTC(), s.Overdue,
			})
		}
		return err
	})
}

func (a *app) queueUnschedule() *cobra.Command {
	return a.onKeys(&cobra.Command{
		Use:     "unschedule NAME KEY...",
		Short:   "Remove schedules; the jobs that they have sent stay",
		Example: "  spez queue unschedule jobs report",
	}, "schedules removed", "no schedule", (*queue.Queue).Unschedule)
}

func (a *app) queueFire() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "fire NAME KEY",
		Short:   "Send a schedule's job now, and print that job's key",
		Example: "  spez queue fire jobs report",
	}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		key, err := q.Fire(ctx, cmd.Flags().Arg(1))
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), key)
		}
		return err
	})
}
