package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/doctor"
)

func (a *app) doctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Check all that run needs, and say how to fix what is wrong",
		Long: `Check the settings, tables, change stream, state, topics, queues, subscription,
bucket and permissions. Every finding comes with its fix. Problems make the exit
code 1, and so does a check that could not finish; warnings do not. It stores
the tables' schemas in Pub/Sub, as run would, and changes nothing else.`,
		Example: `  spez doctor
  kubectl exec deployment/spez -- spez doctor    # with the pod's own account`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			findings, notes, err := doctor.Check(cmd.Context(), doctor.Config{Settings: a.settings, Clients: a.clients, Logger: a.log})
			if err != nil {
				return err
			}
			out, problems := cmd.OutOrStdout(), 0
			for _, note := range notes {
				fmt.Fprintf(out, "note: %s\n\n", note)
			}
			for _, f := range findings {
				grade := "warning"
				if !f.Warning {
					grade, problems = "problem", problems+1
				}
				fmt.Fprintf(out, "%s: %s: %s\n", grade, f.Subject, a.aim(f.Problem))
				if f.Fix != "" {
					fmt.Fprintf(out, "    fix: %s\n", strings.ReplaceAll(a.aim(f.Fix), "\n", "\n         "))
				}
				fmt.Fprintln(out)
			}
			if problems > 0 {
				return fmt.Errorf("problems: %d, warnings: %d", problems, len(findings)-problems)
			}
			fmt.Fprintf(out, "Ready to run. Warnings: %d\n", len(findings))
			return nil
		},
	}
}
