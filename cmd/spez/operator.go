package main

import "github.com/spf13/cobra"

// operatorCommands look at a running feed, or change its course.
func (a *app) operatorCommands() []*cobra.Command {
	return []*cobra.Command{
		a.statusCommand(), a.consoleCommand(), a.feedsCommand(), a.doctorCommand(), a.waitCommand(), a.verifyCommand(),
		a.resyncCommand(),
		a.rewindCommand(), a.resendCommand(), a.rejectsCommand(), a.gapsCommand(),
		a.switchSourceCommand(), a.switchSinkCommand(),
	}
}
