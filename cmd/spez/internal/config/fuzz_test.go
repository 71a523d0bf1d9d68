package config

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

// FuzzLoad checks that a settings file is refused in a screenful, or else means
// what the same words mean as flags, and keeps every table's block.
func FuzzLoad(f *testing.F) {
	for _, name := range []string{"testdata/java.conf", "../../../../spez.conf"} {
		text, err := os.ReadFile(name)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(text)
	}
	for _, k := range keys {
		f.Add([]byte("spez." + k.name + `="` + k.initial + `"`))
	}
	for _, text := range []string{
		`spez { tableName = [A, s.B], tables { A { excludeColumns = [x, y], pollRate = 2 s }, s.B { format = binary } } }`,
		`spez { tableName = "*", changeStream = c, topic = all, tables { "*" { oldValues = yes }, A.includeColumns = x } }`,
		`spez { tables.A { sink = "kafka://h:1", format = debezium, kafkaMaxBytes = 1.5MiB, kafkaUser = u, kafkaPassword = ${SECRET} } }`,
		`spez { tables.A { topicColumn = t, topics = [one, two], hashColumns = h, hashKey = ${?SECRET} }, publishToPubSub = off }`,
		`spez { startingTimestamp = "2019-03-06 01:29:25.5+01:00", adminAddress = ":9010", bucketName = "gs://bucket/a", leaseDuration = 1m30s }`,
	} {
		f.Add([]byte(text))
	}
	environ, path := []string{"SECRET=hunter2"}, filepath.Join(f.TempDir(), "my.conf")
	loadWith := func(t *testing.T, args ...string) (*Settings, error) {
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		AddFlags(flags)
		if err := flags.Parse(args); err != nil {
			t.Fatal(err)
		}
		return Load(flags, environ)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if err := os.WriteFile(path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := loadWith(t, "--config", path)
		if err != nil {
			if e, ok := errors.AsType[*Error](err); !ok || len(e.Problems) == 0 || len(e.Problems) > maxProblems+1 {
				t.Fatalf("bad refusal: %v", err)
			}
			return
		}
		file, err := readFile(path, variables(environ))
		if err != nil {
			t.Fatal(err)
		}

		seen := nameSet{}
		for _, table := range got.Tables {
			if seen.has(table.Name) || table.PollRate <= 0 || table.RecordLimit <= 0 || table.Sink == "" {
				t.Fatalf("accepted table %+v, after %v", table, seen)
			}
			seen.add(table.Name)
		}
		for _, block := range file.tables {
			if !seen.has(block.name) {
				t.Fatalf("the block of %q is used by none of %v", block.name, seen)
			}
		}
		if len(file.tables) > 0 {
			return
		}

		args := []string{"--config", os.DevNull}
		for name, value := range file.settings {
			k, text := keyNamed(name), strings.TrimSpace(value.text)
			if k.isBool && !slices.Contains([]string{"true", "false"}, text) {
				return // a file has more words for these than a flag
			}
			args = append(args, "--"+k.flag()+"="+text)
		}
		if want, err := loadWith(t, args...); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("the file gives\n%+v\nand %q give\n%+v, %v", got, args, want, err)
		}
	})
}
