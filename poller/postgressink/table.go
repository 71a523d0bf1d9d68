package postgressink

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/nearest"
	"github.com/spez/spez/poller/copysink"
)

// format is the version of Spez's own tables. The first had only legacyTable.
const format = 2

// Spez's own tables. Only progressTable is for users to read.
const (
	progressTable = "spez_progress"
	feedsTable    = "spez_copy_feeds"
	tablesTable   = "spez_copy_tables"
	stagedTable   = "spez_copy_staged"
	refusedTable  = "spez_copy_refused"
	legacyTable   = "spez_deletes_v1"
)

var ownTables = []string{progressTable, feedsTable, tablesTable, stagedTable, refusedTable}

// ownDDL creates them. A mark is as in [copysink.Mark].
var ownDDL = []string{
	"CREATE TABLE IF NOT EXISTS " + progressTable + ` (
  feed text PRIMARY KEY,
  complete_through timestamptz,
  rejected bigint NOT NULL
)`,
	// Changes before the mark in applied are in the users' tables. See [progress] for the last two columns.
	"CREATE TABLE IF NOT EXISTS " + feedsTable + ` (
  feed text PRIMARY KEY,
  format int NOT NULL,
  owner text NOT NULL,
  applied text COLLATE "C" NOT NULL,
  incarnation text NOT NULL,
  written_by xid NOT NULL
)`,
	// See [stored].
	"CREATE TABLE IF NOT EXISTS " + tablesTable + ` (
  table_name text PRIMARY KEY,
  owner text NOT NULL,
  record jsonb NOT NULL,
  columns jsonb NOT NULL,
  shape text NOT NULL,
  file bigint NOT NULL,
  has_rows boolean NOT NULL,
  last_read text COLLATE "C" NOT NULL DEFAULT '',
  witnesses jsonb
)`,
	// A staged row has its values as text, by the tags of their columns. So it fits any later shape of its table.
	"CREATE TABLE IF NOT EXISTS " + stagedTable + ` (
  feed bigint NOT NULL,
  version text COLLATE "C" NOT NULL,
  table_name text NOT NULL,
  id text COLLATE "C" NOT NULL,
  row_key text NOT NULL,
  deleted boolean NOT NULL,
  exact jsonb,
  vals jsonb NOT NULL
)`,
	"CREATE INDEX IF NOT EXISTS " + stagedTable + "_in_order ON " + stagedTable + " (feed, version)",
	"CREATE TABLE IF NOT EXISTS " + refusedTable + ` (
  feed bigint,
  id text,
  table_name text NOT NULL,
  row_key text NOT NULL,
  reason text NOT NULL,
  PRIMARY KEY (feed, id)
)`,
}

// feedKey stands for a feed in its staged rows, which thus never reach a table that another feed has taken over.
func feedKey(feed string) int64 {
	h := fnv.New64a()
	h.Write([]byte(feed))
	return int64(h.Sum64())
}

const (
	idColumn        = nearest.IDColumn
	exactColumn     = nearest.ExactColumn
	idDefinition    = idColumn + ` text COLLATE "C" NOT NULL DEFAULT ''`
	exactDefinition = exactColumn + " jsonb"

	maxNameBytes = 63
)

var reservedColumns = []string{idColumn, exactColumn, "tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"}

// types has the types as PostgreSQL prints them. Any other column is text.
var types = map[string]string{
	"BOOL": "boolean", "INT64": "bigint", "ENUM": "bigint", "FLOAT32": "real", "FLOAT64": "double precision",
	"NUMERIC": "numeric", "BYTES": "bytea", "PROTO": "bytea", "DATE": "date", "TIMESTAMP": "timestamp with time zone",
	"JSON": "jsonb", "UUID": "uuid",
}

// table is the copy of a table in one shape.
type table struct {
	source string
	// name is quoted.
	name    string
	columns []*column
	keys    []*column
}

type column struct {
	avro.Column
	// base and array are as in [avro.Column.Base], except for an embed.
	base            string
	array, embedded bool
	place           int
	tag             string
	// name and sqlType are the copy's.
	name, sqlType string
	// notNull is set if the copy forbids NULL there.
	notNull bool
}

func newTable(source string, columns []avro.Column) (*table, error) {
	t := &table{source: source, name: tableName(source).Sanitize()}
	for i, given := range columns {
		c := &column{Column: given, place: i, tag: copysink.Tag(given), notNull: given.Key}
		c.name = fitName(c.Name, reservedColumns...)
		c.base, c.array = c.Base()
		if c.embedded = c.Fields() != nil; c.embedded { // rows of other tables make one document
			c.base, c.array = "JSON", false
		}
		c.sqlType = cmp.Or(types[c.base], "text")
		if c.array {
			c.sqlType += "[]"
		}
		t.columns = append(t.columns, c)
		if c.Key {
			t.keys = append(t.keys, c)
		}
	}
	if len(t.keys) == 0 {
		return nil, failure.Refuse("the rows of %s have no key, which a copy needs: leave the table out", source)
	}
	return t, nil
}

func fitName(name string, reserved ...string) string {
	if len(name) > maxNameBytes || slices.Contains(reserved, name) {
		return nearest.Name(name, name, maxNameBytes)
	}
	return name
}

func tableName(source string) pgx.Identifier {
	schema, name, qualified := strings.Cut(source, ".")
	switch {
	case !qualified:
		return pgx.Identifier{fitName(source, append(ownTables, legacyTable)...)}
	case strings.HasPrefix(schema, "pg_"): // PostgreSQL keeps those for itself
		return pgx.Identifier{nearest.Name(schema, "_"+schema, maxNameBytes), fitName(name)}
	}
	return pgx.Identifier{fitName(schema), fitName(name)}
}

func tableNames(sources []string) []string {
	names := make([]string, len(sources))
	for i, source := range sources {
		names[i] = tableName(source).Sanitize()
	}
	return names
}

// Renamed returns the names that a table and its columns have in the copy, by their
// own, for those that PostgreSQL cannot take: it keeps 63 bytes, and reserves a few.
func Renamed(schema *avro.Schema) map[string]string {
	names := map[string]string{}
	if name := strings.Join(tableName(schema.Table()), "."); name != schema.Table() {
		names[schema.Table()] = name
	}
	for _, c := range schema.Columns() {
		if name := fitName(c.Name, reservedColumns...); name != c.Name {
			names[schema.Table()+"."+c.Name] = name
		}
	}
	return names
}

// shape is equal for two tables that take the same rows.
func (t *table) shape() string { return join(t.columns, "", func(c *column) string { return c.tag }) }

func join(columns []*column, separator string, each func(*column) string) string {
	parts := make([]string, len(columns))
	for i, c := range columns {
		parts[i] = each(c)
	}
	return strings.Join(parts, separator)
}

func (c *column) quoted() string     { return quote(c.name) }
func (c *column) definition() string { return c.quoted() + " " + c.sqlType }

// alias names the column among the rows that a statement is given.
func (c *column) alias() string { return fmt.Sprint("c", c.place) }

func (t *table) createDDL(withSchema bool) (statements []string) {
	if name := tableName(t.source); len(name) == 2 && withSchema {
		statements = append(statements, "CREATE SCHEMA IF NOT EXISTS "+quote(name[0]))
	}
	return append(statements, fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (\n  %s,\n  %s,\n  %s,\n  PRIMARY KEY (%s)\n)",
		t.name, join(t.columns, ",\n  ", (*column).definition), idDefinition, exactDefinition,
		join(t.keys, ", ", (*column).quoted)))
}

// DDL returns the statements that create Spez's own tables, and last a table's copy, for a migration tool.
func DDL(schema *avro.Schema) ([]string, error) {
	t, err := newTable(schema.Table(), schema.Columns())
	if err != nil {
		return nil, err
	}
	return slices.Concat(ownDDL, t.createDDL(true)), nil
}
