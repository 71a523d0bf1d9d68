package postgressink

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
)

const (
	// idColumn holds the ID of a row's last change.
	idColumn = "_spez_id"
	// deletesTable has the last delete of each row, and with no row a mark that the table was created.
	// Another layout will have another name.
	deletesTable = "spez_deletes_v1"
	// keepDeletes is longer than any change stream keeps a change that could come again.
	keepDeletes = "35 days"

	maxNameBytes = 63
)

var deletesDDL = []string{
	"CREATE TABLE IF NOT EXISTS " + deletesTable + ` (
  table_name text COLLATE "C",
  row_id text COLLATE "C",
  change text COLLATE "C" NOT NULL,
  deleted_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (table_name, row_id)
)`,
	"CREATE INDEX IF NOT EXISTS " + deletesTable + "_by_age ON " + deletesTable + " (table_name, deleted_at)",
}

// types has the types as PostgreSQL prints them. Any other column is text.
var types = map[string]string{
	"BOOL": "boolean", "INT64": "bigint", "ENUM": "bigint", "FLOAT32": "real", "FLOAT64": "double precision", "NUMERIC": "numeric",
	"BYTES": "bytea", "PROTO": "bytea", "DATE": "date", "TIMESTAMP": "timestamp with time zone", "JSON": "jsonb", "UUID": "uuid",
}

// table is the copy of a table, for the events of one schema.
type table struct {
	schema         *avro.Schema
	source         string
	name           pgx.Identifier
	columns, keys  []column
	timesAsText    []column // the keys that are timestamps in the source and text in the copy
	seen           time.Time
	upsert, delete string // SQL
}

type column struct {
	name, sqlType string
	place         int // in the schema
	key, round    bool
}

func newTable(schema *avro.Schema, round bool) (*table, error) {
	t := &table{schema: schema, source: schema.Table(), name: strings.SplitN(schema.Table(), ".", 2)}
	names := slices.Clone(t.name)
	for i, c := range schema.Columns() {
		base, array := c.Base()
		sqlType := cmp.Or(types[base], "text")
		if array {
			sqlType += "[]"
		}
		t.columns, names = append(t.columns, column{c.Name, sqlType, i, c.Key, round && !c.Key}), append(names, c.Name)
	}
	for _, name := range names {
		if len(name) > maxNameBytes || name == idColumn {
			return nil, failure.Refuse("the copy of %s cannot have the name %s, which is over %d bytes or Spez's own: leave it out", t.source, name, maxNameBytes)
		}
	}
	if t.findKeys(); len(t.keys) == 0 {
		return nil, failure.Refuse("the events of %s have no key, which a copy needs", t.source)
	}
	return t, nil
}

func (t *table) findKeys() {
	t.keys = slices.DeleteFunc(slices.Clone(t.columns), func(c column) bool { return !c.key })
}

func quote(name string) string { return pgx.Identifier{name}.Sanitize() }

// list joins what format makes of each column's quoted name, type and number.
func list(columns []column, format, separator string) string {
	parts := make([]string, len(columns))
	for i, c := range columns {
		parts[i] = strings.NewReplacer("NAME", quote(c.name), "TYPE", c.sqlType, "#", fmt.Sprint(c.place)).Replace(format)
	}
	return strings.Join(parts, separator)
}

const idDefinition = idColumn + ` text COLLATE "C" NOT NULL DEFAULT ''`

func (t *table) createDDL(withSchema bool) (statements []string) {
	if len(t.name) == 2 && withSchema {
		statements = append(statements, "CREATE SCHEMA IF NOT EXISTS "+quote(t.name[0]))
	}
	return append(statements, fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (\n  %s,\n  %s,\n  PRIMARY KEY (%s)\n)",
		t.name.Sanitize(), list(t.columns, "NAME TYPE", ",\n  "), idDefinition, list(t.keys, "NAME", ", ")))
}

// takesText reports whether the copy may have the column as text. For bytes that would mean
// that the source's STRING has become BYTES, and PostgreSQL spells a float otherwise than Spez.
func (c column) takesText() bool {
	return !strings.HasPrefix(c.sqlType, "bytea") && (!c.key || c.sqlType != types["FLOAT32"] && c.sqlType != types["FLOAT64"])
}

// respell makes of a timestamp in any of PostgreSQL's spellings the text that an event has.
const respell = `regexp_replace(to_char(NAME::timestamptz AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US'), '\.?0*$', '') || 'Z'`

// checkSpelling refuses keys that ALTER has made text, which no event's key would match. One row tells, since ALTER spells all alike.
func (t *table) checkSpelling(ctx context.Context, tx pgx.Tx) error {
	if t.timesAsText == nil {
		return nil
	}
	var foreign bool
	err := tx.QueryRow(ctx, fmt.Sprintf("SELECT EXISTS (SELECT FROM (SELECT * FROM %s LIMIT 1) t WHERE %s)",
		t.name.Sanitize(), list(t.timesAsText, "NAME NOT LIKE '%T%Z'", " OR "))).Scan(&foreign)
	if foreign {
		return failure.Refuse("table %s has times in its key that PostgreSQL has spelt, which changes would not find: run UPDATE %[1]s SET %s",
			t.name.Sanitize(), list(t.timesAsText, "NAME = "+respell, ", "))
	}
	return err
}

// checkPath refuses a search path that would seem to keep two copies apart, and would not.
func (t *table) checkPath(ctx context.Context, tx pgx.Tx) error {
	own := []string{deletesTable}
	if len(t.name) == 1 {
		own = append(own, t.name.Sanitize())
	}
	var first, other string
	err := tx.QueryRow(ctx, `SELECT COALESCE(current_schema(), 'public')::text, COALESCE((SELECT min(nspname::text) FROM unnest($1::text[]) name
		JOIN pg_class c ON c.oid = to_regclass(name) JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname <> current_schema()), '')`, own).Scan(&first, &other)
	switch {
	case err != nil:
		return err
	case other != "":
		return failure.Refuse("the search path begins with schema %s, but finds the copy of %s, or %s, in %s: set search_path to just one schema", first, t.source, deletesTable, other)
	case len(t.name) == 2 && first != "public" && first != t.name[0]:
		return failure.Refuse("table %s would go into schema %s, not into the search path's %s: set search_path=public, and give each copy its own database", t.source, t.name[0], first)
	}
	return nil
}

// existing is a column as the copy has it.
type existing struct {
	Name, Type    string
	Key, Required bool
}

// fit returns the statements that add what the copy lacks, or its differences. It
// takes over the type of a column that is text, where that cannot mix two spellings of a value.
func (t *table) fit(found []existing) (statements []string, err error) {
	var differences []string
	others := map[string]existing{}
	for _, e := range found {
		others[e.Name] = e
	}
	add := func(definition string) {
		statements = append(statements, "ALTER TABLE "+t.name.Sanitize()+" ADD COLUMN "+definition)
	}
	for i, c := range t.columns {
		switch e, exists := others[c.name]; {
		case c.key && !e.Key:
			differences = append(differences, "its primary key lacks "+c.name)
		case e.Key && !c.key:
			continue
		case !exists:
			add(quote(c.name) + " " + c.sqlType)
		case e.Type == "text" && c.takesText():
			t.columns[i].sqlType = e.Type
			if c.key && c.sqlType == types["TIMESTAMP"] {
				t.timesAsText = append(t.timesAsText, c)
			}
		case e.Type != c.sqlType:
			differences = append(differences, fmt.Sprintf("%s is %s, and must be %s", c.name, e.Type, c.sqlType))
		}
		delete(others, c.name)
	}
	if e, exists := others[idColumn]; !exists {
		add(idDefinition)
	} else if delete(others, idColumn); e.Type != "text" {
		differences = append(differences, idColumn+" must be text")
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		if others[name].Key {
			differences = append(differences, "its primary key also has "+name)
		} else if others[name].Required {
			differences = append(differences, name+" is NOT NULL with no default, and events lack it")
		}
	}
	if t.findKeys(); differences != nil {
		return nil, failure.Refuse("table %s in PostgreSQL has another shape: %s: alter it, or copy to another schema", t.name.Sanitize(), strings.Join(differences, "; "))
	}
	return statements, nil
}

// mode says what prepare may change.
type mode int

const (
	look   mode = iota // nothing
	extend             // create a table that never was, and add columns
	create             // also create one that was dropped
)

// prepare holds the copy against a schema.
func (s *Sink) prepare(ctx context.Context, schema *avro.Schema, m mode) (*table, error) {
	t, err := newTable(schema, s.cfg.RoundTimestamps)
	if err != nil {
		return nil, err
	}
	t.seen = time.Now()
	err = pgx.BeginTxFunc(ctx, s.cfg.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if m != look { // of two that create one thing, even IF NOT EXISTS fails one
			_, err = tx.Exec(ctx, "SET LOCAL idle_in_transaction_session_timeout = '10s'; SELECT pg_advisory_xact_lock(hashtext('"+deletesTable+"'))")
		}
		if err == nil {
			err = t.checkPath(ctx, tx)
		}
		var statements []string
		if err == nil {
			statements, err = t.changes(ctx, tx, m)
		}
		if err != nil || m == look {
			return err
		}
		var batch pgx.Batch
		for _, statement := range statements {
			if _, err := tx.Exec(ctx, statement); err != nil {
				return err
			}
		}
		batch.Queue("INSERT INTO "+deletesTable+" VALUES ($1, '', '', 'infinity') ON CONFLICT DO NOTHING", t.source)
		batch.Queue("DELETE FROM "+deletesTable+" WHERE table_name = $1 AND deleted_at < now() - interval '"+keepDeletes+"'", t.source)
		return tx.SendBatch(ctx, &batch).Close()
	})
	if err == nil && m != look {
		t.upsert, t.delete = t.upsertSQL(), t.deleteSQL()
		s.tables.Store(t.source, t)
	}
	return t, explain(err)
}

// changes returns the statements that would make the copy fit.
func (t *table) changes(ctx context.Context, tx pgx.Tx, m mode) (statements []string, err error) {
	var encoding string
	var hasDeletes, hasSchema, mayWrite, wasCreated bool
	err = tx.QueryRow(ctx, `SELECT current_setting('client_encoding'), to_regclass($1) IS NOT NULL, to_regnamespace($3) IS NOT NULL,
		COALESCE((SELECT bool_and(has_table_privilege(to_regclass(name), p)) FROM unnest(ARRAY[$1, $2]) name, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) p), true)`,
		deletesTable, t.name.Sanitize(), quote(t.name[0])).Scan(&encoding, &hasDeletes, &hasSchema, &mayWrite)
	switch {
	case err != nil:
		return nil, err
	case encoding != "UTF8":
		return nil, failure.Refuse("the connection's encoding is %s, which would garble text: add client_encoding=UTF8 to its settings", encoding)
	case !mayWrite:
		return nil, failure.Refuse("this user lacks a right in PostgreSQL: grant it SELECT, INSERT, UPDATE and DELETE on %s and %s", t.name.Sanitize(), deletesTable)
	case !hasDeletes:
		statements = slices.Clone(deletesDDL)
	default:
		err = tx.QueryRow(ctx, "SELECT EXISTS (SELECT FROM "+deletesTable+" WHERE table_name = $1 AND row_id = '')", t.source).Scan(&wasCreated)
	}
	rows, _ := tx.Query(ctx, `SELECT attname::text,
			format_type(atttypid, atttypmod) || CASE WHEN NOT collisdeterministic THEN ' with a collation that ignores differences' ELSE '' END,
			COALESCE(attnum = ANY (indkey), false), attnotnull AND NOT atthasdef AND attidentity = ''
		FROM pg_attribute LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary LEFT JOIN pg_collation c ON c.oid = attcollation
		WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped`, t.name.Sanitize())
	found, listErr := pgx.CollectRows(rows, pgx.RowToStructByPos[existing])
	switch err = cmp.Or(err, listErr); {
	case err != nil:
		return nil, err
	case len(found) > 0:
		added, err := t.fit(found)
		if err == nil {
			err = t.checkSpelling(ctx, tx)
		}
		return append(statements, added...), err
	case wasCreated && m != create:
		return nil, failure.Refuse("table %s is gone from PostgreSQL, and a new one would lack its rows: restore it, or run `spez setup` and then `spez verify --repair`", t.name.Sanitize())
	}
	return append(statements, t.createDDL(!hasSchema)...), nil
}
