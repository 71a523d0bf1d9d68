package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "spez",
		Short: "Turn writes to Cloud Spanner into events",
		Long: `Spez turns writes to Cloud Spanner into events, and sends them to Pub/Sub, Kafka,
a webhook, a copy in PostgreSQL or BigQuery, or a job queue in Spanner.`,
		Example: `  spez demo
  spez setup --instance-name shop --db-name orders --table-name Orders
  spez run   --instance-name shop --db-name orders --table-name Orders`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("spez {{.Version}}\n")
	config.AddFlags(root.PersistentFlags())

	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range commands {
			cmd.GroupID = title
			a.prepare(cmd)
			root.AddCommand(cmd)
		}
	}
	group("Try it", a.demoCommand(), a.devCommand(), a.simulateCommand())

	group("Capture", a.setupCommand(), a.runCommand(), a.schemaCommand(), a.previewCommand())

	group("Use the events", a.tailCommand(), a.queueCommand(), a.archiveCommand())

	group("Operate",
		a.statusCommand(), a.consoleCommand(), a.feedsCommand(), a.doctorCommand(), a.waitCommand(), a.verifyCommand(),
		a.resyncCommand(), a.rewindCommand(), a.resendCommand(), a.rejectsCommand(), a.gapsCommand(),
		a.switchSourceCommand(), a.switchSinkCommand())

	root.AddCommand(versionCommand())
	return root
}

// The annotations of a command.
const (
	// ignoresSettings marks one that must work even beside a broken spez.conf.
	ignoresSettings = "ignores-settings"
	// runsUntilStopped marks one for which a signal is the ordinary way to stop, unless it has --once.
	// Any other's exit code 0 tells a script that its work is done.
	runsUntilStopped = "runs-until-stopped"
	// narrowsColumns marks one whose column flags may only leave out more.
	narrowsColumns = "narrows-columns"
)

// prepare makes cmd and its subcommands run inside an open app. It wraps RunE,
// not a pre-run hook, so that whatever fails sooner is known to be bad usage.
func (a *app) prepare(cmd *cobra.Command) {
	for _, sub := range cmd.Commands() {
		a.prepare(sub)
	}
	if cmd.Args == nil {
		cmd.Args = cobra.NoArgs
	}
	run := cmd.RunE
	if run == nil {
		// Cobra checks arguments, and so refuses an unknown subcommand, only if there is something to run.
		cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		return
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		settings := &config.Settings{LogFormat: "auto"}
		if _, ok := cmd.Annotations[ignoresSettings]; !ok {
			var err error
			if settings, err = loadSettings(cmd); err != nil {
				return err
			}
		}
		defer a.open(cmd.Context(), settings)()
		return run(cmd, args)
	}
}

// loadSettings gives up at a signal, since the file may be a pipe that never ends.
func loadSettings(cmd *cobra.Command) (*config.Settings, error) {
	var settings *config.Settings
	load, done := config.Load, make(chan error, 1)
	if _, ok := cmd.Annotations[narrowsColumns]; ok {
		load = config.LoadNarrowing
	}
	go func() {
		var err error
		if settings, err = load(cmd.Root().PersistentFlags(), os.Environ()); err == nil {
			err = feed.CheckSinks(settings)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return settings, err
	case <-cmd.Context().Done():
		return nil, cmd.Context().Err()
	}
}
