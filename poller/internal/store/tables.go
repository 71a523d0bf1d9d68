package store

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spez/spez/internal/dialect"
)

// table is one state table. Its first keyLen columns are its key, and the first
// of those is always the feed.
type table struct {
	name    string
	keyLen  int
	columns []column
}

type column struct {
	name string
	columnType
}

type columnType struct{ googleSQL, postgreSQL string }

var (
	text       = columnType{"STRING(MAX) NOT NULL", "text NOT NULL"}
	integer    = columnType{"INT64 NOT NULL", "bigint NOT NULL"}
	blob       = columnType{"BYTES(MAX) NOT NULL", "bytea NOT NULL"}
	timestamp  = columnType{"TIMESTAMP NOT NULL", "timestamptz NOT NULL"}
	commitTime = columnType{
		"TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)", "spanner.commit_timestamp NOT NULL",
	}
	optionalText = columnType{"STRING(MAX)", "text"}
	optionalTime = columnType{"TIMESTAMP", "timestamptz"}
)

// Each structured value is the JSON of its type in package state.
var (
	feeds = table{"spez_feeds", 1, []column{
		{"feed", text}, {"format_version", integer}, {"source", text},
		{"bindings", optionalText}, {"wanted_at", optionalTime}, {"paused_at", optionalTime},
		{"last_exit", optionalText}, {"copied", optionalText},
	}}
	histories = table{"spez_tables", 2, []column{{"feed", text}, {"table_name", text}, {"history", text}}}
	replicas  = table{"spez_replicas", 2, []column{
		{"feed", text}, {"replica", text}, {"scope", text}, {"renewed_at", commitTime}, {"lease_ms", integer},
		{"shaping", optionalText}, {"health", optionalText},
	}}
	units = table{"spez_units", 4, []column{
		{"feed", text}, {"kind", text}, {"table_name", text}, {"part", text},
		{"owner", text}, {"token", integer}, {"seq", integer}, {"position", text},
	}}
	rejects = table{"spez_rejects", 3, []column{
		{"feed", text}, {"table_name", text}, {"event_id", text},
		{"row_key", blob}, {"row_key_text", text}, {"committed_at", timestamp}, {"reason", text},
	}}

	tables = []table{feeds, histories, replicas, units, rejects}
)

func (t table) names() []string {
	names := make([]string, len(t.columns))
	for i, c := range t.columns {
		names[i] = c.name
	}
	return names
}

func (c column) definition(d dialect.Dialect) string {
	return d.Quote(c.name) + " " + d.Pick(c.googleSQL, c.postgreSQL)
}

// DDL returns statements that create the state tables where they are missing.
func DDL(d dialect.Dialect) []string {
	var statements []string
	for _, t := range tables {
		var lines, key []string
		for i, c := range t.columns {
			lines = append(lines, c.definition(d))
			if i < t.keyLen {
				key = append(key, d.Quote(c.name))
			}
		}
		statements = append(statements, fmt.Sprintf(
			"CREATE TABLE IF NOT EXISTS %s (\n  %s"+d.Pick("\n) PRIMARY KEY (%s)", ",\n  PRIMARY KEY (%s)\n)"),
			t.name, strings.Join(lines, ",\n  "), strings.Join(key, ", ")))
	}
	return statements
}

// IsTable reports whether name is one of the state tables.
func IsTable(name string) bool {
	return slices.ContainsFunc(tables, func(t table) bool { return strings.EqualFold(t.name, name) })
}
