package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) waitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait",
		Short: "Wait until the feed has sent all that was committed up to now",
		Long: `Wait until the sink has confirmed every change up to a time, and any snapshot has
ended. A copy is then complete up to that time. A replica must be running.
If the timeout comes first, the exit code is 1.`,
		Example: "  spez wait\n  spez wait --until 2024-05-06T12:00:00Z --timeout 10m",
	}
	until := cmd.Flags().String("until", "now", "the commit `TIME` to wait for, as for rewind")
	timeout := cmd.Flags().Duration("timeout", 0, "give up after this `DURATION` (default: never)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if _, err := config.ParseTime(*until, time.Now()); err != nil {
			return usagef("--until: %w", err)
		}
		ctx := cmd.Context()
		if *timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, *timeout)
			defer cancel()
		}
		var configured *feed.Feed
		var target time.Time
		err := a.withFeed(ctx, func(ctx context.Context, f *feed.Feed) error {
			s, err := f.Feed().Status(ctx) // commit times are Spanner's, so "now" must be too
			configured = f
			target, _ = config.ParseTime(*until, s.Time)
			return err
		})
		if err == nil {
			err = configured.Wait(ctx, target)
		}
		if err == nil {
			fmt.Fprintln(cmd.OutOrStdout(), "sent up to", stamp(target))
		}
		return err
	}
	return cmd
}

func (a *app) resendCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "resend --table TABLE --where SQL",
		Short: "Have the feed send some rows again",
		Long: `Have the feed send the rows that meet a condition again, as they are then: now, or
when it next runs. Other feeds get nothing. "spez wait" returns once they are sent.`,
		Example: `  spez resend --table Orders --where "CustomerID = 7"`,
	}
	table := cmd.Flags().String("table", "", "the `TABLE`")
	where := cmd.Flags().String("where", "", "a condition on its columns, in the database's `SQL`")
	_, _ = cmd.MarkFlagRequired("table"), cmd.MarkFlagRequired("where")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) error {
			rows, err := f.Feed().ResendWhere(ctx, *table, *where)
			if err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), "rows that the feed is to send again:", rows)
			}
			return err
		})
	}
	return cmd
}
