package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// helpWidth is where the descriptions of flags wrap.
const helpWidth = 100

// addHelp gives the settings a help topic, and takes them out of each command's
// help, where they would bury its own few flags.
func addHelp(root *cobra.Command) {
	root.SetUsageFunc(func(cmd *cobra.Command) error {
		_, err := io.WriteString(cmd.OutOrStderr(), usage(cmd))
		return err
	})
	topic := &cobra.Command{Use: "settings", Short: "The settings, which every command takes as flags"}
	topic.SetHelpFunc(func(cmd *cobra.Command, _ []string) { fmt.Fprint(cmd.OutOrStdout(), settingsHelp(root)) })
	root.AddCommand(topic)

	// Cobra completes only commands after help.
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	commands := help.ValidArgsFunction
	help.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		choices, directive := commands(cmd, args, typed)
		if len(args) == 0 && strings.HasPrefix(topic.Name(), typed) {
			choices = append(choices, cobra.CompletionWithDesc(topic.Name(), topic.Short))
		}
		return choices, directive
	}
}

// usage is the part of a command's help that follows its description.
func usage(cmd *cobra.Command) string {
	var sections []string
	section := func(title, body string) {
		if body != "" {
			sections = append(sections, title+"\n"+strings.TrimRight(body, "\n")+"\n")
		}
	}
	inGroup := func(id string) (lines string) {
		for _, sub := range cmd.Commands() {
			if sub.GroupID == id && sub.IsAvailableCommand() {
				lines += fmt.Sprintf("  %-*s %s\n", sub.NamePadding(), sub.Name(), sub.Short)
			}
		}
		return lines
	}

	line, others := cmd.UseLine(), "Commands:"
	if cmd.HasAvailableSubCommands() {
		line = cmd.CommandPath() + " COMMAND [flags]"
	}
	section("Usage:", "  "+line)
	section("Examples:", cmd.Example)
	for _, group := range cmd.Groups() {
		section(group.Title, inGroup(group.ID))
		others = "Other commands:"
	}
	section(others, inGroup(""))
	section("Flags:", ownFlags(cmd).FlagUsagesWrapped(helpWidth))

	footer := "Every command also takes the settings, such as --db-name: see \"spez help settings\".\n"
	if cmd.HasAvailableSubCommands() {
		footer += fmt.Sprintf("For a command's flags, see \"%s COMMAND\".\n", strings.Replace(cmd.CommandPath(), "spez", "spez help", 1))
	}
	return strings.Join(append(sections, footer), "\n")
}

// ownFlags returns the flags that cmd takes besides the settings.
func ownFlags(cmd *cobra.Command) *pflag.FlagSet {
	own, settings := pflag.NewFlagSet("", pflag.ContinueOnError), cmd.Root().PersistentFlags()
	for _, flags := range []*pflag.FlagSet{cmd.LocalFlags(), cmd.InheritedFlags()} {
		flags.VisitAll(func(f *pflag.Flag) {
			if settings.Lookup(f.Name) != f {
				own.AddFlag(f)
			}
		})
	}
	return own
}

// settingTitles heads the settings, by the first flag of each run of them in the order of their definition.
var settingTitles = map[string]string{
	"config":           "Where to read",
	"avro-namespace":   "Each table's events, and where they go",
	"round-timestamps": "PostgreSQL, BigQuery, Kafka and webhooks",
	"filter":           "Filters, hashes and routes",
	"change-stream":    "The feed and its replicas",
	"pubsub-endpoint":  "Pub/Sub and the archive",
	"admin-address":    "The console, telemetry and logs",
}

func settingsHelp(root *cobra.Command) string {
	var text strings.Builder
	text.WriteString(`A setting can be given in three ways. The first of them wins:

  a flag                --poll-rate 500ms
  a variable            SPEZ_POLL_RATE=500ms
  a key in spez.conf    spez { pollRate = 500ms }

The file can also set one table apart:

  spez { tables { Orders { format = binary } } }
`)
	run := &pflag.FlagSet{}
	settings := root.PersistentFlags()
	settings.SortFlags = false
	settings.VisitAll(func(f *pflag.Flag) {
		if title, starts := settingTitles[f.Name]; starts {
			text.WriteString(run.FlagUsagesWrapped(helpWidth))
			fmt.Fprintf(&text, "\n%s:\n", title)
			run = &pflag.FlagSet{}
		}
		run.AddFlag(f)
	})
	return text.String() + run.FlagUsagesWrapped(helpWidth)
}
