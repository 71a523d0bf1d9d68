package main

import (
	"bytes"
	"context"
	"encoding/json"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) schemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "schema [TABLE]",
		Short: "Print a table's Avro schema",
		Long: `Print the Avro schema of a table's events, or with no TABLE, of each table in
tableName. It needs no setup, and only the right to read.`,
		Example: "  spez schema Orders > orders.avsc",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				a.settings.Tables = []config.Table{a.settings.Table(args[0])}
			}
			return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) error {
				tables, err := f.Tables(ctx)
				if err != nil {
					return err
				}
				var out bytes.Buffer
				for _, table := range tables {
					schema, err := f.Schema(ctx, table)
					if err != nil {
						return err
					}
					if err := json.Indent(&out, []byte(schema.String()+"\n"), "", "  "); err != nil {
						return err
					}
				}
				_, err = out.WriteTo(cmd.OutOrStdout())
				return err
			})
		},
	}
}
