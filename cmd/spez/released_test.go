package main

import (
	"fmt"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/spez/spez/internal/released"
)

// A setting is a flag of the root, so this covers settings and their defaults too.
func TestCommandsAndFlagsAreAsReleased(t *testing.T) {
	var offered []string
	var walk func(*cobra.Command)
	walk = func(cmd *cobra.Command) {
		offered = append(offered, cmd.CommandPath())
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			offered = append(offered, fmt.Sprintf("%s --%s %s, default %q", cmd.CommandPath(), f.Name, f.Value.Type(), f.DefValue))
			if f.Shorthand != "" {
				offered = append(offered, fmt.Sprintf("%s -%s is --%s", cmd.CommandPath(), f.Shorthand, f.Name))
			}
		})
		for _, sub := range cmd.Commands() {
			walk(sub)
		}
	}
	walk(new(app).rootCommand())
	released.Check(t, "testdata/commands.txt", offered)
}
