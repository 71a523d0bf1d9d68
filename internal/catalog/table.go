// Package catalog reads what the information schema says of tables and change
// streams, in either dialect.
package catalog

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/dialect"
)

// Catalog reads one database's information schema.
type Catalog struct {
	Client  *spanner.Client
	Dialect dialect.Dialect
}

// Table describes a table.
type Table struct {
	// Name is spelled as the database spells it, after its schema if it has one.
	Name    string
	Columns []Column
	Key     []KeyPart
	// Indexes holds the secondary indexes that are ready to be read.
	Indexes []Index
	// CommitTimestamps names the columns that take commit timestamps.
	CommitTimestamps []string
}

// Column describes a column that is ready to be read.
type Column struct {
	Name, Type string
	Nullable   bool
	// Expression is empty unless the column is generated.
	Expression string
	// Virtual marks a generated column that is computed when it is queried.
	Virtual bool
}

// KeyPart is one column of a primary key or an index key.
type KeyPart struct {
	Column string
	Desc   bool
}

// Index describes a secondary index.
type Index struct {
	// Name is qualified like its table's.
	Name         string
	Key          []KeyPart
	NullFiltered bool
}

// Column finds a column. Spanner's names differ by more than case.
func (t *Table) Column(name string) (Column, bool) {
	i := slices.IndexFunc(t.Columns, func(c Column) bool { return strings.EqualFold(c.Name, name) })
	if i < 0 {
		return Column{}, false
	}
	return t.Columns[i], true
}

// IsKey reports whether a column is part of the primary key.
func (t *Table) IsKey(column string) bool {
	return slices.ContainsFunc(t.Key, func(k KeyPart) bool { return k.Column == column })
}

// Fold returns the form in which all spellings of a table's name are equal.
func Fold(table string) string {
	return strings.TrimPrefix(strings.ToLower(table), "public.")
}

// Tables describes the named tables as they were at a time, or now if at is
// zero. The result is keyed by [Fold], and lacks the tables that do not exist.
func (c Catalog) Tables(ctx context.Context, at time.Time, names ...string) (map[string]*Table, error) {
	txn := c.Client.ReadOnlyTransaction().WithTimestampBound(Bound(at))
	defer txn.Close()
	tables, err := c.columns(ctx, txn, names)
	if err == nil {
		err = c.indexes(ctx, txn, names, tables)
	}
	if err == nil && c.Dialect != dialect.PostgreSQL {
		err = c.commitTimestamps(ctx, txn, names, tables)
	}
	return tables, err
}

// Columns returns one table's columns as they were at a time, in a single query.
func (c Catalog) Columns(ctx context.Context, at time.Time, name string) ([]Column, error) {
	tables, err := c.columns(ctx, c.Client.Single().WithTimestampBound(Bound(at)), []string{name})
	if t := tables[Fold(name)]; err == nil && t != nil {
		return t.Columns, nil
	}
	return nil, err
}

// Bound reads at exactly that time, or strongly if it is zero.
func Bound(at time.Time) spanner.TimestampBound {
	if at.IsZero() {
		return spanner.StrongRead()
	}
	return spanner.ReadTimestamp(at)
}

func (c Catalog) columns(ctx context.Context, txn *spanner.ReadOnlyTransaction, names []string) (map[string]*Table, error) {
	tables := map[string]*Table{}
	err := c.perTable(ctx, txn, names,
		"SELECT table_schema, table_name, column_name, spanner_type, is_nullable, generation_expression, is_stored, spanner_state FROM information_schema.columns WHERE %s ORDER BY ordinal_position",
		func(table string, f []string) {
			t := tables[Fold(table)]
			if t == nil {
				t = &Table{Name: table}
				tables[Fold(table)] = t
			}
			if state := f[5]; state != "COMMITTED" && state != "" {
				return
			}
			t.Columns = append(t.Columns, Column{Name: f[0], Type: f[1], Nullable: yes(f[2]), Expression: f[3], Virtual: f[3] != "" && !yes(f[4])})
			if f[1] == "spanner.commit_timestamp" {
				t.CommitTimestamps = append(t.CommitTimestamps, f[0])
			}
		})
	return tables, err
}

func (c Catalog) indexes(ctx context.Context, txn *spanner.ReadOnlyTransaction, names []string, tables map[string]*Table) error {
	keys := map[[2]string][]KeyPart{}
	err := c.perTable(ctx, txn, names,
		"SELECT table_schema, table_name, index_name, column_name, column_ordering FROM information_schema.index_columns WHERE %s AND ordinal_position IS NOT NULL ORDER BY ordinal_position",
		func(table string, f []string) {
			id := [2]string{table, f[0]}
			keys[id] = append(keys[id], KeyPart{Column: f[1], Desc: f[2] == "DESC"})
		})
	if err != nil {
		return err
	}
	for _, t := range tables {
		t.Key = keys[[2]string{t.Name, "PRIMARY_KEY"}]
	}
	// An index leaves rows out by NULL_FILTERED or by a WHERE clause. The emulator has
	// no column for the latter in GoogleSQL, so the query cannot name it.
	return c.perTable(ctx, txn, names,
		"SELECT * FROM information_schema.indexes WHERE %s AND index_type = 'INDEX' AND index_state = 'READ_WRITE' ORDER BY index_name",
		func(table string, f []string) {
			if t := tables[Fold(table)]; t != nil {
				schema := table[:strings.IndexByte(table, '.')+1]
				t.Indexes = append(t.Indexes, Index{Name: schema + f[0], Key: keys[[2]string{table, f[0]}], NullFiltered: yes(f[1]) || f[2] != ""})
			}
		}, "table_schema", "table_name", "index_name", "is_null_filtered", "filter")
}

func (c Catalog) commitTimestamps(ctx context.Context, txn *spanner.ReadOnlyTransaction, names []string, tables map[string]*Table) error {
	return c.perTable(ctx, txn, names,
		"SELECT table_schema, table_name, column_name, option_value FROM information_schema.column_options WHERE %s AND option_name = 'allow_commit_timestamp' ORDER BY column_name",
		func(table string, f []string) {
			if t := tables[Fold(table)]; t != nil && yes(f[1]) {
				t.CommitTimestamps = append(t.CommitTimestamps, f[0])
			}
		})
}

// perTable runs a query whose first two columns name a table, with %s standing
// for the test that picks the named tables. It passes on the other columns.
func (c Catalog) perTable(ctx context.Context, txn *spanner.ReadOnlyTransaction, names []string, sql string, each func(table string, fields []string), columns ...string) error {
	wanted := make(map[string]bool, len(names))
	bare := make([]string, len(names))
	for i, name := range names {
		name = Fold(name)
		wanted[name], bare[i] = true, name[strings.IndexByte(name, '.')+1:]
	}
	sql = fmt.Sprintf(sql, c.Dialect.Pick("LOWER(table_name) IN UNNEST(@p1)", "lower(table_name) = ANY(@p1)"))
	return c.query(ctx, txn, c.Dialect.Statement(sql, bare), func(f []string) {
		if table := c.qualify(f[0], f[1]); wanted[Fold(table)] {
			each(table, f[2:])
		}
	}, columns...)
}

func (c Catalog) qualify(schema, name string) string {
	if schema == c.Dialect.DefaultSchema() {
		return name
	}
	return schema + "." + name
}

// query passes on the [fields] of each row.
func (c Catalog) query(ctx context.Context, txn *spanner.ReadOnlyTransaction, stmt spanner.Statement, each func(fields []string), columns ...string) error {
	err := txn.QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-catalog"}).Do(func(row *spanner.Row) error {
		each(fields(row, columns))
		return nil
	})
	if err != nil {
		return fmt.Errorf("read the information schema of %s: %w", c.Client.DatabaseName(), err)
	}
	return nil
}

// fields returns the named columns of a row, or with no names all of them. They are
// text, since the dialects disagree on which are BOOL. NULL is the empty string, and
// so is a column that the row lacks.
func fields(row *spanner.Row, columns []string) []string {
	all := make([]string, row.Size())
	for i := range all {
		if all[i] = row.ColumnValue(i).GetStringValue(); row.ColumnValue(i).GetBoolValue() {
			all[i] = "YES"
		}
	}
	if len(columns) == 0 {
		return all
	}
	picked := make([]string, len(columns))
	for i, name := range row.ColumnNames() {
		if j := slices.Index(columns, strings.ToLower(name)); j >= 0 {
			picked[j] = all[i]
		}
	}
	return picked
}

func yes(s string) bool { return s == "YES" || strings.EqualFold(s, "true") }
