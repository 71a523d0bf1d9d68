package main

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
)

func (a *app) switchSourceCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "switch-source",
		Short: "Move a feed to another source, or take a table out",
		Long: `Make the source in the settings the feed's source: a change stream in place of a
scan, the reverse, or another stream. Until then "spez run" refuses the new
settings, so that a slip in them cannot skip or repeat changes.

It also takes a table out of a change stream's feed, or puts one back: give it
the new tableName.`,
		Example: `  spez setup         --change-stream changes
  spez switch-source --change-stream changes
  spez run           --change-stream changes
  spez switch-source --table-name Orders    # takes the other tables out`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) error {
				if err := f.Feed().SwitchSource(ctx); err != nil {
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

func (a *app) switchSinkCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "switch-sink",
		Short: "Move a feed to other topics or queues",
		Long: `Make the destinations in the settings the feed's destinations. Until then
"spez run" refuses them, since the old ones would silently miss rows. Positions
stay, so the new ones get only what follows, unless you rewind. To send to both,
give the new settings a feedName of their own instead. It also accepts another
hashKey, and a column that has left hashColumns and is then sent in the clear.`,
		Example: `  spez setup       --topic orders-v2
  spez switch-sink --topic orders-v2
  spez run         --topic orders-v2`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			f, err := a.newFeed(feed.Config{Sinks: true})
			if err == nil {
				err = f.Feed().SwitchSink(cmd.Context())
			}
			if err != nil {
				return err
			}
			for _, t := range a.settings.Tables {
				sinks, _ := feed.NewSinks(a.clients, t) // the feed has made the like
				for _, topic := range slices.Sorted(maps.Keys(sinks)) {
					fmt.Fprintf(cmd.OutOrStdout(), "%s now goes to %s\n", t.Name, poller.Describe(sinks[topic], t.Name).Name)
				}
			}
			return nil
		},
	}
}
