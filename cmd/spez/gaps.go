package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
)

func (a *app) gapsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gaps",
		Short: "Mend or accept spans in which changes may have been missed",
		Long: `A gap is a span in which a table did not exist, or its change stream left changes
out. The feed goes on, and "spez status" lists the gap until you close it here.`,
		Example: "  spez gaps resend Orders",
	}
	cmd.AddCommand(
		a.gapsAction(&cobra.Command{
			Use:   "resend [TABLE...]",
			Short: "Have the feed send all present rows of the tables whose gaps have ended",
			Long: `Have the feed send all present rows of the tables whose gaps have ended. That
mends missed inserts and updates. A row that was deleted in a gap is not found.`,
			Example: "  spez gaps resend --all\n  spez gaps resend Orders",
		}, "gaps whose tables are to be sent again", poller.Feed.ResendGaps),
		a.gapsAction(&cobra.Command{
			Use:     "dismiss [TABLE...]",
			Short:   "Forget gaps, and accept what was missed",
			Example: "  spez gaps dismiss Orders",
		}, "gaps dismissed", poller.Feed.DismissGaps))
	return cmd
}

func (a *app) gapsAction(cmd *cobra.Command, done string, act func(poller.Feed, context.Context, ...string) (int, error)) *cobra.Command {
	all := cmd.Flags().Bool("all", false, "the gaps of all the feed's tables")
	cmd.Args = func(_ *cobra.Command, tables []string) error {
		if *all == (len(tables) > 0) {
			return usagef("name the tables, or else pass --all")
		}
		return nil
	}
	cmd.RunE = func(cmd *cobra.Command, tables []string) error {
		return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) error {
			n, err := act(f.Feed(), ctx, tables...)
			if err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "%s: %d\n", done, n)
			s, err := f.Feed().Status(ctx)
			for _, g := range s.Gaps {
				fmt.Fprintln(cmd.OutOrStdout(), "still on record:", g)
			}
			return err
		})
	}
	return cmd
}
