package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) resyncCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "resync [TABLE...]",
		Short: "Have the feed send all present rows again",
		Long: `Have the feed send every row of the named tables again, or of all: now, or when it
next runs. A copy then also loses the rows that the source lacks. Spez resyncs a
copy by itself whenever it is in doubt. "spez wait" returns once it is done.`,
		Example: "  spez resync Orders && spez wait",
		Args:    cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, tables []string) error {
			return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) (err error) {
				if len(tables) == 0 {
					if tables, err = f.Tables(ctx); err != nil {
						return err
					}
				}
				if err := f.Feed().Resync(ctx, tables...); err != nil {
					return err
				}
				fmt.Fprintln(cmd.OutOrStdout(), "the feed is to resync", strings.Join(tables, ", "))
				return nil
			})
		},
	}
}
