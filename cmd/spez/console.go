package main

import (
	"cmp"
	"fmt"
	"path"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) consoleCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "console",
		Short: "Serve the page for all feeds and queues of a database",
		Long: `Serve the page for all feeds and queues of the state database, at adminAddress or
else at localhost:9010. It captures nothing. With adminToken set, an operator who
signs in sees rejected rows and messages, and can act on them.`,
		Example: `  spez console --instance-name shop --db-name orders
  SPEZ_ADMIN_TOKEN=$(cat token) spez console`,
		Annotations: map[string]string{runsUntilStopped: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			state, err := a.clients.State()
			if err != nil {
				return err
			}
			var own *feed.Feed
			if a.settings.AdminToken != "" && len(a.settings.Tables) > 0 {
				if own, err = a.newFeed(feed.Config{Sinks: true}); err != nil {
					return err
				}
			}
			a.settings.AdminAddress = cmp.Or(a.settings.AdminAddress, "localhost:9010")
			url, stop, err := a.serveAdmin(cmd.Context(), admin.Config{Title: "database " + path.Base(state.DatabaseName()), Store: feed.NewConsole(state, own)})
			if err != nil {
				return err
			}
			defer stop()
			fmt.Fprintln(cmd.OutOrStdout(), url)
			<-cmd.Context().Done()
			return nil
		},
	}
}
