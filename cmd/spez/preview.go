package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/internal/eventline"
)

func (a *app) previewCommand() *cobra.Command {
	var limit uint
	cmd := &cobra.Command{
		Use:   "preview [TABLE]",
		Short: "Show what the settings would send for a few present rows",
		Long: `Show what a snapshot or a backfill would send of a table's first 1,000 rows, or
with no TABLE, of each table in tableName. Events are printed as by tail, and
counts and rejected rows go to stderr. It sends nothing, needs no setup, and
only the right to read.`,
		Example: `  spez preview Customers --filter 'row.Country == "DE"' --hash-columns Email`,
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg := feed.Config{HashKeys: true}
			return a.eachTable(cmd, cfg, func(ctx context.Context, f *feed.Feed, table string) error {
				return preview(ctx, cmd, f, table, int(limit))
			})
		},
	}
	cmd.Flags().UintVar(&limit, "limit", 5, "most events to show of each table")
	return cmd
}

func preview(ctx context.Context, cmd *cobra.Command, f *feed.Feed, table string, limit int) error {
	v, err := f.Preview(ctx, table, limit)
	var lines []byte
	for i := 0; err == nil && i < len(v.Events); i++ {
		lines, err = eventline.Append(lines, &v.Events[i], v.Schema)
	}
	if err != nil {
		return err
	}
	_, err = cmd.OutOrStdout().Write(lines)
	for _, r := range v.Rejects {
		fmt.Fprintf(cmd.ErrOrStderr(), "%s: row %s would be rejected: %s\n", table, printable(r.Key), printable(r.Reason))
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "%s: %s\n", table, feed.Summary(v))
	return err
}
