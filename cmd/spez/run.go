package main

import (
	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) runCommand() *cobra.Command {
	var once bool
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Capture changes until stopped",
		Long: `Capture changes until stopped. Replicas with the same settings share the work.
It creates no table or topic: run "spez setup" first.`,
		Example: `  spez run --table-name Orders,Customers --admin-address localhost:9010
  spez run --change-stream changes --snapshot
  spez run --once`,
		Annotations: map[string]string{runsUntilStopped: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg := feed.Config{Sinks: true, Once: once, TracerProvider: a.tracers(), MeterProvider: a.meters()}
			f, err := a.newFeed(cfg)
			if err != nil {
				return err
			}
			_, stopAdmin, err := a.serveAdmin(cmd.Context(), f.Page())
			if err != nil {
				return err
			}
			defer stopAdmin()
			defer a.progress(f.Backfill())()
			return f.Run(cmd.Context())
		},
	}
	cmd.Flags().BoolVar(&once, "once", false, "end when all that was committed before the start is sent; exit 1 if rows stand rejected")
	return cmd
}
