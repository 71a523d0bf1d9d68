package main

import (
	"bytes"
	"context"
	"encoding/json"

	"github.com/spf13/cobra"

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
		RunE: func(cmd *cobra.Command, _ []string) error {
			var out bytes.Buffer
			err := a.eachTable(cmd, feed.Config{}, func(ctx context.Context, f *feed.Feed, table string) error {
				schema, err := f.Schema(ctx, table)
				if err != nil {
					return err
				}
				return json.Indent(&out, []byte(schema.String()+"\n"), "", "  ")
			})
			if err == nil {
				_, err = out.WriteTo(cmd.OutOrStdout())
			}
			return err
		},
	}
}
