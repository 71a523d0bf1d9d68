package main

import (
	"cmp"
	"os"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/demo"
	"github.com/spez/spez/speztest"
)

func (a *app) demoCommand() *cobra.Command {
	var keep bool
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch the whole product work, on this machine",
		Long: `Runs a small shop on a local Spanner, Pub/Sub and Cloud Storage: a table scan, a
crash, the queue, a change stream and the archive. It ends with a tally, and exits
1 if anything is missing or altered. It needs only the Spanner emulator, ignores
all settings, and leaves nothing behind.`,
		Example:     "  spez demo\n  spez demo --keep",
		Annotations: map[string]string{ignoresSettings: "", runsUntilStopped: ""},
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			self, err := os.Executable()
			if err != nil {
				return err
			}
			// A developer's variables for tests must not take the demo to a real instance.
			if err := cmp.Or(os.Unsetenv("SPEZ_TEST_CLOUD_INSTANCE"), os.Unsetenv("SPEZ_TEST_SPANNER_ENDPOINT")); err != nil {
				return err
			}
			env, err := speztest.Start(cmd.Context(), speztest.Config{})
			if err != nil {
				return err
			}
			defer func() { err = cmp.Or(err, env.Close()) }()
			return demo.Run(cmd.Context(), demo.Config{Env: env, Program: self, Out: cmd.OutOrStdout(), Keep: keep})
		},
	}
	cmd.Flags().BoolVar(&keep, "keep", false, "go on taking orders after the tally, and serve the console")
	return cmd
}
