package state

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
	columns []string
	types   []columnType
}

type columnType struct{ googleSQL, postgreSQL string }

var (
	text       = columnType{"STRING(MAX) NOT NULL", "text NOT NULL"}
	integer    = columnType{"INT64 NOT NULL", "bigint NOT NULL"}
	blob       = columnType{"BYTES(MAX) NOT NULL", "bytea NOT NULL"}
	timestamp  = columnType{"TIMESTAMP NOT NULL", "timestamptz NOT NULL"}
	commitTime = columnType{"TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)", "spanner.commit_timestamp NOT NULL"}

	feeds = table{"spez_feeds", 1,
		[]string{"feed", "format_version", "source"},
		[]columnType{text, integer, text}}
	replicas = table{"spez_replicas", 2,
		[]string{"feed", "replica", "scope", "renewed_at", "lease_ms"},
		[]columnType{text, text, text, commitTime, integer}}
	units = table{"spez_units", 4,
		[]string{"feed", "kind", "table_name", "part", "owner", "token", "seq", "position"},
		[]columnType{text, text, text, text, text, integer, integer, text}}
	rejects = table{"spez_rejects", 3,
		[]string{"feed", "table_name", "event_id", "row_key", "row_key_text", "committed_at", "reason"},
		[]columnType{text, text, text, blob, text, timestamp, text}}

	tables = []table{feeds, replicas, units, rejects}
)

// DDL returns statements that create the state tables where they are missing.
func DDL(d dialect.Dialect) []string {
	var statements []string
	for _, t := range tables {
		var names, lines []string
		for i, column := range t.columns {
			names = append(names, d.Quote(column))
			lines = append(lines, names[i]+" "+d.Pick(t.types[i].googleSQL, t.types[i].postgreSQL))
		}
		statements = append(statements, fmt.Sprintf(
			"CREATE TABLE IF NOT EXISTS %s (\n  %s"+d.Pick("\n) PRIMARY KEY (%s)", ",\n  PRIMARY KEY (%s)\n)"),
			t.name, strings.Join(lines, ",\n  "), strings.Join(names[:t.keyLen], ", ")))
	}
	return statements
}

// IsTable reports whether name is one of the state tables.
func IsTable(name string) bool {
	return slices.ContainsFunc(tables, func(t table) bool { return strings.EqualFold(t.name, name) })
}
