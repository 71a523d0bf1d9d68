package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) rewindCommand() *cobra.Command {
	var to string
	var tables []string
	cmd := &cobra.Command{
		Use:   "rewind --to TIME",
		Short: "Move positions, to send changes again or to skip them",
		Long: `Move the feed's positions, so that what was committed after TIME is sent next.
A time after the position skips what lies between. Running replicas follow.

TIME is RFC 3339, a date (midnight UTC), now, or a span before now.`,
		Example: `  spez rewind --to -2h
  spez rewind --to 2024-05-06T12:00:00Z --table Orders
  spez rewind --to now    # skip the backlog`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := config.ParseTime(to, time.Now()); err != nil {
				return usagef("--to: %w", err)
			}
			if cmd.Flags().Changed("table") && len(tables) == 0 {
				return usagef("--table is empty: name a table, or leave the flag out to move all")
			}
			return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) error {
				// Commit times are Spanner's, so "now" must be too.
				before, err := f.Feed().Status(ctx)
				if err != nil {
					return err
				}
				target, _ := config.ParseTime(to, before.Time)
				moves, err := f.Feed().Rewind(ctx, target, tables...)
				for _, m := range moves {
					effect := "what follows is sent again"
					if m.To.After(m.From) {
						effect = "what lies between is skipped"
					}
					fmt.Fprintf(cmd.OutOrStdout(), "%s: moved from %s to %s; %s\n", m.Table, stamp(m.From), stamp(m.To), effect)
				}
				return err
			})
		},
	}
	cmd.Flags().StringVar(&to, "to", "", "the `TIME` to move to")
	cmd.Flags().StringSliceVar(&tables, "table", nil, "move only this `TABLE`; may be repeated")
	_ = cmd.MarkFlagRequired("to")
	return cmd
}
