package main

import (
	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/setup"
)

func (a *app) setupCommand() *cobra.Command {
	var printOnly, sample bool
	cmd := &cobra.Command{
		Use:   "setup",
		Short: "Create what the settings need",
		Long: `Create what the settings need: the state database and its tables, topics or
queues, the change stream, and the archive's bucket and subscription. A Pub/Sub
topic that would have no subscription gets an ordered one of its own name.

It is safe to repeat and to run twice at once. It never alters your tables.`,
		Example: `  spez setup --table-name Orders
  spez setup --sample              # a database and a table to try Spez on
  spez setup --print > setup.sh    # the same as gcloud commands, with the least roles`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg := setup.Config{Settings: a.settings, Clients: a.clients, Sample: sample, Logger: a.log}
			if printOnly {
				return setup.Print(cmd.Context(), cfg, cmd.OutOrStdout())
			}
			return setup.Run(cmd.Context(), cfg, cmd.OutOrStdout())
		},
	}
	cmd.Flags().BoolVar(&printOnly, "print", false, "change nothing; print the DDL, gcloud and IAM commands")
	cmd.Flags().BoolVar(&sample, "sample", false, "also create the source database and a sample table, if they are missing")
	return cmd
}
