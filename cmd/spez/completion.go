package main

import (
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
)

// flagChoices holds the values that a shell offers for a flag, by its name.
var flagChoices = map[string][]string{
	"format":             {"json", "binary", "plain", "debezium", "debezium-schema"},
	"sink":               {config.PubSub, config.Queue, config.KafkaSink, config.Webhook, config.Postgres, config.BigQuery},
	"kafka-mechanism":    {"plain", "scram-sha-256", "scram-sha-512", "oauthbearer"},
	"kafka-compression":  {"none", "gzip", "snappy", "lz4", "zstd"},
	"missing-columns":    {"exact", "latest"},
	"priority":           {"low", "medium", "high"},
	"log-level":          {"debug", "info", "warn", "error"},
	"log-format":         {"auto", "text", "json"},
	"shard-index":        {"none"},
	"starting-timestamp": {"now"},
	"scenario":           {"steady", "bursts", "hot", "large", "faults"},
}

// addCompletion teaches "spez completion" the values of flags and arguments. Names
// come from the settings alone: a key press never waits for the network.
func addCompletion(root *cobra.Command) {
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			if complete := flagCompletion(f); complete != nil {
				_ = cmd.RegisterFlagCompletionFunc(f.Name, complete) // it fails only if the command has its own
			}
		})
		if cmd.ValidArgsFunction == nil {
			cmd.ValidArgsFunction = argumentCompletion(cmd)
		}
		for _, sub := range cmd.Commands() {
			visit(sub)
		}
	}
	visit(root)
}

func flagCompletion(f *pflag.Flag) cobra.CompletionFunc {
	switch placeholder, _ := pflag.UnquoteUsage(f); {
	case placeholder == "FILE":
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	case f.Name == "table":
		return func(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
			return configuredNames(cmd, tableNames), cobra.ShellCompDirectiveNoFileComp
		}
	case flagChoices[f.Name] != nil:
		return func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
			choices := slices.DeleteFunc(slices.Clone(flagChoices[f.Name]), func(c string) bool { return !strings.HasPrefix(c, typed) })
			if len(choices) == 1 && strings.HasSuffix(choices[0], "://") {
				return choices, cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
			}
			return choices, cobra.ShellCompDirectiveNoFileComp
		}
	}
	return nil
}

// argumentCompletion goes by the first argument in the command's usage line.
func argumentCompletion(cmd *cobra.Command) cobra.CompletionFunc {
	_, arguments, _ := strings.Cut(cmd.Use, " ")
	names := tableNames
	if strings.HasPrefix(arguments, "NAME") && cmd.Parent().Name() == "queue" {
		names = feed.Queues
	} else if !strings.HasPrefix(arguments, "[TABLE") {
		return nil
	}
	return func(cmd *cobra.Command, given []string, _ string) ([]string, cobra.ShellCompDirective) {
		if len(given) > 0 && arguments != "[TABLE...]" {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return slices.DeleteFunc(configuredNames(cmd, names), func(name string) bool { return slices.Contains(given, name) }), cobra.ShellCompDirectiveNoFileComp
	}
}

// configuredNames returns the names that the configured tables give, or none if the settings are wrong.
func configuredNames(cmd *cobra.Command, namesOf func([]config.Table) []string) []string {
	flags := cmd.Root().PersistentFlags()
	// Cobra parses a line twice to complete it, which repeats the values of a list.
	flags.VisitAll(func(f *pflag.Flag) {
		if list, ok := f.Value.(pflag.SliceValue); ok && f.Changed {
			_ = list.Replace(slices.Compact(slices.Sorted(slices.Values(list.GetSlice())))) // any strings will do
		}
	})
	settings, err := config.Load(flags, os.Environ())
	if err != nil {
		return nil
	}
	return slices.Sorted(slices.Values(namesOf(settings.Tables)))
}

func tableNames(tables []config.Table) (names []string) {
	for _, t := range tables {
		if t.Name != config.AllTables && !slices.Contains(names, t.Name) {
			names = append(names, t.Name)
		}
	}
	return names
}
