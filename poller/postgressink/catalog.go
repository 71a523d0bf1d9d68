package postgressink

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
)

// relation is a table as PostgreSQL's catalog has it, with all that the user has added.
type relation struct {
	// File changes when the table is made anew, truncated or rewritten.
	File        int64
	Writable    bool
	Columns     []attribute
	Indexes     []index
	ForeignKeys []foreignKey
}

type attribute struct {
	Name, Type string
	// Filled is set if the column gets a value by itself, and Generated if it takes no other.
	NotNull, Filled, Generated bool
	InView                     bool
}

type index struct {
	Name string
	// Constraint is the name of the constraint that the index serves, if any.
	Constraint string
	Columns    []string
	// Unique is set for an exclusion constraint too. Plain is set if the index has every row, by its columns alone.
	Unique, Primary, Plain, NullsEqual bool
}

type foreignKey struct {
	// Table has the constraint, which refers to Parent. Both are quoted.
	Name, Table, Parent, Definition string
	// Incoming is set if it refers to this table's Columns, through Index.
	Incoming, Outgoing bool
	Columns            []string
	Index              string
	// OnDelete is "a" for NO ACTION, "r" for RESTRICT, and otherwise changes the rows that refer.
	OnDelete string
}

const describeRelations = `SELECT n, jsonb_build_object(
	'File', COALESCE(NULLIF(c.relfilenode, 0), c.oid)::bigint,
	'Writable', (SELECT bool_and(has_table_privilege(c.oid, p)) FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) p),
	'Columns', (SELECT jsonb_agg(jsonb_build_object(
			'Name', attname, 'NotNull', attnotnull, 'Filled', atthasdef OR attidentity <> '', 'Generated', attgenerated <> '',
			'Type', format_type(atttypid, atttypmod) ||
				CASE WHEN NOT collisdeterministic THEN ' with a collation that ignores differences' ELSE '' END,
			'InView', EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = c.oid
				AND refobjsubid = attnum AND classid = 'pg_rewrite'::regclass)) ORDER BY attnum)
		FROM pg_attribute LEFT JOIN pg_collation o ON o.oid = attcollation
		WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
	'Indexes', (SELECT jsonb_agg(jsonb_build_object(
			'Name', (SELECT relname FROM pg_class WHERE oid = indexrelid),
			'Constraint', (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND conindid = indexrelid AND
				contype <> 'f'),
			'Unique', indisunique OR indisexclusion, 'Primary', indisprimary,
			'Plain', indisvalid AND indpred IS NULL AND indexprs IS NULL, 'NullsEqual', to_jsonb(i)->'indnullsnotdistinct',
			'Columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND (attnum = ANY (indkey[:indnkeyatts - 1])
				OR indexprs IS NOT NULL AND attnum IN (SELECT refobjsubid FROM pg_depend WHERE classid = 'pg_class'::regclass
					AND objid = indexrelid AND refobjid = c.oid)))) ORDER BY indisprimary DESC, indisunique DESC, indexrelid)
		FROM pg_index i WHERE indrelid = c.oid),
	'ForeignKeys', (SELECT jsonb_agg(jsonb_build_object(
			'Name', conname, 'Table', conrelid::regclass::text, 'Parent', confrelid::regclass::text,
			'Definition', pg_get_constraintdef(f.oid),
			'Incoming', confrelid = c.oid, 'Outgoing', conrelid = c.oid, 'OnDelete', confdeltype::text,
			'Index', (SELECT relname FROM pg_class WHERE oid = conindid),
			'Columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY (confkey))))
		FROM pg_constraint f WHERE contype = 'f' AND c.oid IN (conrelid, confrelid)))
FROM unnest($1::text[]) WITH ORDINALITY AS wanted (name, n) JOIN pg_class c ON c.oid = to_regclass(name)`

// relations returns the copies that exist of some of the source's tables, by the source's name.
func (s session) relations(ctx context.Context, sources []string) (map[string]*relation, error) {
	rows := s.rows(ctx, describeRelations, tableNames(sources))
	defer rows.Close()
	found := map[string]*relation{}
	for rows.Next() {
		n, r := 0, &relation{}
		if err := rows.Scan(&n, r); err != nil {
			return nil, err
		}
		found[sources[n-1]] = r
	}
	return found, rows.Err()
}

func (r *relation) attribute(name string) (attribute, bool) {
	i := slices.IndexFunc(r.Columns, func(a attribute) bool { return a.Name == name })
	if i < 0 {
		return attribute{}, false
	}
	return r.Columns[i], true
}

// keyIndex returns the strictest index on just the source's key.
func (r *relation) keyIndex(t *table) (index, bool) {
	for _, x := range r.Indexes {
		lacks := func(c *column) bool { return !slices.Contains(x.Columns, c.name) }
		if x.Plain && len(x.Columns) == len(t.keys) && !slices.ContainsFunc(t.keys, lacks) {
			return x, true
		}
	}
	return index{}, false
}

// uniqueIndexes returns those that the user has added to the key's.
func (r *relation) uniqueIndexes(t *table) []index {
	key, _ := r.keyIndex(t)
	return slices.DeleteFunc(slices.Clone(r.Indexes), func(x index) bool { return !x.Unique || x.Name == key.Name })
}

// related returns the tables at both ends of its foreign keys, which a change to one of those locks too.
func (r *relation) related() (tables []string) {
	for _, f := range r.ForeignKeys {
		tables = append(tables, f.Table, f.Parent)
	}
	return tables
}

// bindsRows reports whether a constraint relates the table's rows to others. It may then not hold while the table is
// partly filled.
func (r *relation) bindsRows(t *table) bool { return len(r.ForeignKeys)+len(r.uniqueIndexes(t)) > 0 }

// has reports whether the table's shape has a column, by its name in the copy.
func (t *table) has(name string) bool {
	return name == idColumn || name == exactColumn ||
		slices.ContainsFunc(t.columns, func(c *column) bool { return c.name == name })
}

// takesText reports whether the user may have the column as text. PostgreSQL spells
// bytes and floats otherwise than Spez, which matters in a key.
func (c *column) takesText() bool {
	return !strings.HasPrefix(c.sqlType, "bytea") && (!c.Key || !strings.HasPrefix(c.base, "FLOAT"))
}

// adapt takes over what the user may choose of each column, and returns the differences that will not do.
// A column that is missing is none, unless it is in the key.
func (t *table) adapt(r *relation) (differences []string) {
	for _, c := range t.columns {
		a, exists := r.attribute(c.name)
		switch {
		case !exists:
			continue
		case a.Type == "text" && c.takesText():
			c.sqlType = a.Type
		case a.Type != c.sqlType:
			differences = append(differences, fmt.Sprintf("%s is %s, and must be %s", c.name, a.Type, c.sqlType))
		}
		c.notNull = a.NotNull
	}
	if _, indexed := r.keyIndex(t); !indexed {
		differences = append(differences, "its primary key must be ("+join(t.keys, ", ", (*column).quoted)+")")
	}
	for _, a := range r.Columns {
		switch {
		case a.Name == idColumn && a.Type != "text", a.Name == exactColumn && a.Type != "jsonb":
			differences = append(differences, a.Name+" is Spez's own, and has another type")
		case !t.has(a.Name) && a.NotNull && !a.Filled:
			differences = append(differences, a.Name+" is NOT NULL with no default, and the source's rows lack it")
		}
	}
	return differences
}

// missing returns the definitions of the columns that a relation lacks.
func (t *table) missing(r *relation) (definitions []string) {
	add := func(name, definition string) {
		if _, exists := r.attribute(name); !exists {
			definitions = append(definitions, definition)
		}
	}
	for _, c := range t.columns {
		add(c.name, c.definition())
	}
	add(idColumn, idDefinition)
	add(exactColumn, exactDefinition)
	return definitions
}

// fit is [table.adapt], with an error for a table that Spez cannot use.
func (t *table) fit(r *relation) error {
	if !r.Writable {
		return failure.Refuse("this user lacks a right in PostgreSQL: grant it SELECT, INSERT, UPDATE and DELETE on %s",
			t.name)
	}
	if differences := t.adapt(r); differences != nil {
		return failure.Refuse("table %s in PostgreSQL has another shape: %s: alter it, or copy to another schema",
			t.name, strings.Join(differences, "; "))
	}
	return nil
}

// stored is a table's row among Spez's own.
type stored struct {
	// table has the shape of Columns.
	*table
	Source string
	Record copysink.Record
	// Columns are the source's, in the table's present shape.
	Columns []avro.Column
	// File and HasRows are as Spez last left the table. HasRows stays unset while it gets its first snapshot.
	File    int64
	HasRows bool
	// LastRead is the mark of the latest snapshot row that it has been sent.
	LastRead string
	// HasWitnesses is set if the keys of a few of its rows are stored. If all those go behind Spez's back, it was emptied.
	HasWitnesses bool
}

// storedTables returns those of some tables that have a row, by the source's name.
func (s session) storedTables(ctx context.Context, sources []string) (map[string]*stored, error) {
	const query = "SELECT table_name, record, columns, file, has_rows, last_read, " +
		"witnesses IS NOT NULL FROM " + tablesTable + " WHERE table_name = ANY ($1::text[])"
	list, err := pgx.CollectRows(s.rows(ctx, query, sources), pgx.RowToAddrOfStructByPos[stored])
	found := map[string]*stored{}
	for _, t := range list {
		if t.table, err = newTable(t.Source, t.Columns); err != nil {
			return nil, err
		}
		found[t.Source] = t
	}
	return found, err
}

// witnessesSQL selects the keys of a few of the table's rows, or NULL.
func (t *table) witnessesSQL() string {
	return fmt.Sprintf("(SELECT jsonb_agg(w) FROM (SELECT %s FROM %s WHERE (%[1]s) IS NOT NULL LIMIT 3) w)",
		join(t.keys, ", ", (*column).quoted), t.name)
}

// witnessedSQL is the condition that the table still has one of the rows whose keys are stored.
// The locking clause, if any, applies to that row.
func (t *table) witnessedSQL(locking string) string {
	return fmt.Sprintf("EXISTS (SELECT FROM %s s, jsonb_to_recordset(s.witnesses) w (%s), LATERAL (SELECT FROM %s t "+
		"WHERE %s OFFSET 0 %s) t WHERE s.table_name = %s)",
		tablesTable, join(t.keys, ", ", (*column).definition), t.name,
		join(t.keys, " AND ", func(c *column) string { return "t." + c.quoted() + " = w." + c.quoted() }),
		locking, literal(t.source))
}

// emptied returns those of some tables with witnesses that have lost them all.
func (s session) emptied(ctx context.Context, tables []*table, locking string) (sources []string, err error) {
	if len(tables) == 0 {
		return nil, nil
	}
	tests := make([]string, len(tables))
	for i, t := range tables {
		tests[i] = fmt.Sprintf("CASE WHEN NOT %s THEN %s END", t.witnessedSQL(locking), literal(t.source))
	}
	err = s.row(ctx, "SELECT array_remove(ARRAY["+strings.Join(tests, ", ")+"], NULL)").Scan(&sources)
	return sources, err
}
