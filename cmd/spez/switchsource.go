package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) switchSourceCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "switch-source",
		Short: "Move a feed between scanning and a change stream",
		Long: `Make the source in the settings the feed's source: a change stream in place of a
scan, the reverse, or another stream. Until then "spez run" refuses the new
settings, so that a slip in them cannot skip or repeat changes.`,
		Example: `  spez setup         --change-stream changes
  spez switch-source --change-stream changes
  spez run           --change-stream changes`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) error {
				if err := f.SwitchSource(ctx); err != nil {
					return err
				}
				s, err := f.Report(ctx)
				if err == nil {
					fmt.Fprintf(cmd.OutOrStdout(), "the source of feed %s is now: %s\n", a.settings.FeedName, s.Source)
				}
				return err
			})
		},
	}
}
