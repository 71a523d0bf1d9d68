package main

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// ownProject keeps stacks apart that share a running emulator.
func ownProject() string { return "SPEZ_PROJECT_ID=dev-" + strings.ToLower(rand.Text()[:10]) }

func TestDev(t *testing.T) {
	t.Parallel()
	schema := filepath.Join(t.TempDir(), "schema.sql")
	if err := os.WriteFile(schema, []byte("\ufeff-- paints; and more\r\n"+paintsDDL+";\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct{ dev, spez []string }{
		"example":    {},
		"PostgreSQL": {dev: []string{"--postgresql"}},
		"own schema": {[]string{"--ddl", schema, "--db-name", "mine"}, []string{"--table-name", "Paints", "--state-database", "state"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dev := newCLI(t, ownProject()).start(append([]string{"dev"}, c.dev...)...).says("the local stack is running", "SPEZ_DB_NAME")
			shell := newCLI(t, strings.Fields(strings.ReplaceAll(dev.stdout.String(), "export ", ""))...)
			shell.ok(append([]string{"setup", "--bucket-name", "archive"}, c.spez...)...)
			shell.ok(append([]string{"run", "--once"}, c.spez...)...)
			dev.stop()
		})
	}
	newCLI(t).fails(1, "dev", "--ddl", "absent.sql").says("absent.sql")
}
