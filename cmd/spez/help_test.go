package main

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/spez/spez/cmd/spez/internal/config"
)

// listedFlags returns the flags that a help text describes, sorted.
func listedFlags(help string) (names []string) {
	for _, m := range regexp.MustCompile(`(?m)^  (?:-\w, |    )--([\w-]+)`).FindAllStringSubmatch(help, -1) {
		names = append(names, m[1])
	}
	return slices.Sorted(slices.Values(names))
}

func flagNames(flags *pflag.FlagSet) (names []string) {
	flags.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
	return names
}

func TestHelpShowsACommandsOwnFlags(t *testing.T) {
	t.Parallel()
	c := newCLI(t, "SPEZ_POLL_RATE=nonsense")
	help := c.ok("help", "queue", "receive")
	wantAll(t, help, "Prints each due message", "spez queue receive NAME [flags]", "Examples:", "--once", "spez help settings")
	if other := c.ok("queue", "receive", "--help"); other != help {
		t.Errorf("--help gives\n%s", other)
	}
	overview := c.ok("--help")
	wantAll(t, overview, "\nCapture:\n", "completion ", "spez help COMMAND")
	if got := listedFlags(overview); !slices.Equal(got, []string{"help", "version"}) {
		t.Errorf("the overview lists %v", got)
	}

	root := new(app).rootCommand()
	settings, topic := flagNames(root.PersistentFlags()), c.ok("help", "settings")
	if got := listedFlags(topic); !slices.Equal(got, settings) {
		t.Errorf("the topic lists %v, and the settings are %v", got, settings)
	}
	for _, title := range settingTitles {
		wantAll(t, topic, "\n"+title+":\n")
	}
	var visit func(*cobra.Command)
	visit = func(parent *cobra.Command) {
		for _, cmd := range parent.Commands() {
			wantAll(t, usage(parent), "\n  "+cmd.Name()+" ")
			want := slices.DeleteFunc(flagNames(cmd.InheritedFlags()), func(name string) bool { return slices.Contains(settings, name) })
			want = slices.Sorted(slices.Values(append(want, flagNames(cmd.LocalFlags())...)))
			if got := listedFlags(usage(cmd)); !slices.Equal(got, want) {
				t.Errorf("%s lists %v, want %v", cmd.CommandPath(), got, want)
			}
			visit(cmd)
		}
	}
	visit(root)
}

// The cli fails this test if a completion calls any service.
func TestCompletion(t *testing.T) {
	t.Parallel()
	c := newCLI(t)
	writeFile(t, c.dir, "spez.conf", "spez.tables { Orders { sink = queue }, Items { sink = queue, queue = stock }, Users {} }")
	writeFile(t, c.dir, "broken.conf", "spez {")
	// The number is for the shell: 4 offers no files, and 6 also adds no space.
	for line, want := range map[string]string{
		"ru":               "run :4",
		"help sett":        "settings :4",
		"run --poll":       "--poll-rate :4",
		"run --format deb": "debezium debezium-schema :4",
		"run --sink post":  "postgres:// :6",
		"run --config ":    ":0",
		"dev --ddl ":       ":0",
		"run --db-name ":   ":4",
		"rewind --table ":  "Items Orders Users :4",
		"verify Orders ":   "Items Users :4",
		"schema Orders ":   ":4",
		"queue stats ":     "Orders_queue stock :4",
		"preview --table-name Users --table-name Items ": "Items Users :4",
		"preview --config broken.conf ":                  ":4",
	} {
		out := c.ok(strings.Split("__completeNoDesc "+line, " ")...)
		if got := strings.Join(strings.Fields(out), " "); got != want {
			t.Errorf("%q completes to %q, want %q", line, got, want)
		}
	}
	wantAll(t, c.ok("completion", "bash"), "complete -o default")
}

func TestOfferedValuesAreTheRealOnes(t *testing.T) {
	for name, choices := range flagChoices {
		if name == "scenario" {
			if got := new(app).simulateCommand().Flag(name).Usage; strings.Replace(got, " or ", ", ", 1) != strings.Join(choices, ", ") {
				t.Errorf("the scenarios are %s", got)
			}
			continue
		}
		load := func(value string) error {
			flags := pflag.NewFlagSet("", pflag.ContinueOnError)
			config.AddFlags(flags)
			if err := flags.Parse([]string{"--config", os.DevNull, "--" + name, value}); err != nil {
				t.Fatal(err)
			}
			_, err := config.Load(flags, nil)
			return err
		}
		for _, choice := range choices {
			if err := load(choice); err != nil {
				t.Error(err)
			}
		}
		if err := load("bogus"); err != nil {
			if _, all, ok := strings.Cut(err.Error(), "use one of "); ok && all != strings.Join(slices.Sorted(slices.Values(choices)), ", ") {
				t.Errorf("--%s takes %s, and completes to %v", name, all, choices)
			}
		}
	}
}
