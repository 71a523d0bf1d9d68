package catalog

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spez/spez/internal/dialect"
)

// Table describes a table.
type Table struct {
	// Name is spelled as the database spells it, after its schema if it has one.
	Name    string
	Columns []Column
	Key     []KeyPart
	// Parent is the table in which it is interleaved, by [Fold], if any.
	Parent string
	// Indexes holds the secondary indexes that are ready to be read.
	Indexes []Index
	// CommitTimestamps names the columns that take commit timestamps.
	CommitTimestamps []string
	// Expiry is the table's row deletion policy, if its Column is set.
	Expiry Expiry
	// Listed is set if the change stream watches only the key and the Watched columns.
	Listed  bool
	Watched []string
	// Unknown is set if the description cannot be trusted.
	Unknown Unknown
}

// Column describes a column that is ready to be read.
type Column struct {
	Name, Type string
	Nullable   bool
	// Expression is empty unless the column is generated.
	Expression string
	// Virtual marks a generated column that is computed when it is queried.
	Virtual bool
	// Default is set if the column has a default value.
	Default bool
}

// Expiry says that Spanner deletes a row some time after a column of it has reached an age.
type Expiry struct {
	Column string
	Age    time.Duration
}

var (
	expiryColumn = regexp.MustCompile(`(?i)(?:OLDER_THAN\s*\(|\sON\s)\W*(\w+)`)
	expiryAge    = regexp.MustCompile(`(?i)\b(\d+)\s*(DAY|WEEK|MON|YEAR)`)
	daysIn       = map[string]int{"DAY": 1, "WEEK": 7, "MON": 30, "YEAR": 365}
)

// parseExpiry reads OLDER_THAN(At, INTERVAL 30 DAY), or in PostgreSQL INTERVAL '4 WEEKS 2 DAYS' ON at.
func parseExpiry(policy string) (e Expiry) {
	if column := expiryColumn.FindStringSubmatch(policy); column != nil {
		e.Column = column[1]
	}
	days := 0
	for _, part := range expiryAge.FindAllStringSubmatch(policy, -1) {
		n, _ := strconv.Atoi(part[1])
		days += n * daysIn[strings.ToUpper(part[2])]
	}
	e.Age = time.Duration(min(days, 100*365)) * 24 * time.Hour // a Duration holds 292 years
	return e
}

// KeyPart is one column of a primary key or an index key.
type KeyPart struct {
	Column string
	Desc   bool
}

// Index describes a secondary index.
type Index struct {
	// Name is qualified like its table's.
	Name string
	Key  []KeyPart
	// Filtered marks an index that leaves rows out, and Partial one that does so by a WHERE clause.
	Filtered, Partial bool
	// Managed marks an index that Spanner has made for a foreign key.
	Unique, Managed bool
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

// Snapshot describes some tables as they were at one time.
type Snapshot struct {
	// Tables is keyed by [Fold], and lacks those that did not exist.
	Tables map[string]*Table
	At     time.Time
}

// Tables is [Catalog.Snapshot] without the time.
func (c *Catalog) Tables(ctx context.Context, at time.Time, names ...string) (map[string]*Table, error) {
	s, err := c.Snapshot(ctx, at, names...)
	return s.Tables, err
}

// Snapshot describes the named tables as they were at a time.
func (c *Catalog) Snapshot(ctx context.Context, at time.Time, names ...string) (Snapshot, error) {
	r := c.open(ctx, c.Client.ReadOnlyTransaction(), at)
	defer r.txn.Close()
	tables, keys := r.columns(ctx, names), map[[2]string]*indexKey{}
	r.perTable(ctx, tables, "*", "tables", "", func(t *Table, f row) {
		t.Unknown.oneOf("its type", f.text("table_type"), "BASE TABLE")
		if parent := f.text("parent_table_name"); parent != "" {
			t.Parent = Fold(r.qualified(f.text("table_schema"), parent))
		}
		t.Expiry = parseExpiry(f.text("row_deletion_policy_expression"))
	})
	r.perTable(ctx, tables, "index_name, column_name, column_ordering", "index_columns", "AND ordinal_position IS NOT NULL ORDER BY ordinal_position", func(t *Table, f row) {
		id := [2]string{t.Name, f.text("index_name")}
		if keys[id] == nil {
			keys[id] = &indexKey{}
		}
		if keys[id].add(f); id[1] == "PRIMARY_KEY" {
			t.setKey(keys[id])
		}
	})
	// The emulator has no column for a GoogleSQL index's WHERE clause, so the query cannot name it.
	r.perTable(ctx, tables, "*", "indexes", "AND index_type = 'INDEX' AND index_state = 'READ_WRITE' ORDER BY index_name", func(t *Table, f row) {
		t.addIndex(f, keys[[2]string{t.Name, f.text("index_name")}])
	})
	if r.d != dialect.PostgreSQL {
		r.perTable(ctx, tables, "column_name, option_value", "column_options", "AND option_name = 'allow_commit_timestamp' ORDER BY column_name", func(t *Table, f row) {
			if t.Unknown.flag("allow_commit_timestamp", f.text("option_value")) {
				t.CommitTimestamps = append(t.CommitTimestamps, f.text("column_name"))
			}
		})
	}
	if c.StreamName != "" {
		r.columnLists(ctx, tables)
	}
	if r.err != nil {
		return Snapshot{}, r.err
	}
	read, err := r.txn.Timestamp()
	return Snapshot{tables, read}, err
}

func (r *reader) columnLists(ctx context.Context, tables map[string]*Table) {
	ours := func(f row) bool { return strings.EqualFold(f.text("change_stream_name"), r.StreamName) }
	listed := map[string]*Table{}
	r.perTable(ctx, tables, "change_stream_name, all_columns", "change_stream_tables", "", func(t *Table, f row) {
		if ours(f) && !t.Unknown.flag("whether the stream watches all columns", f.text("all_columns")) {
			t.Listed, listed[Fold(t.Name)] = true, t
		}
	})
	if len(listed) > 0 {
		r.perTable(ctx, listed, "change_stream_name, column_name", "change_stream_columns", "ORDER BY column_name", func(t *Table, f row) {
			if ours(f) {
				t.Watched = append(t.Watched, f.text("column_name"))
			}
		})
	}
}

// Recorded reports whether the change stream's records have a column.
func (t *Table) Recorded(c Column) bool {
	return t.IsKey(c.Name) || c.Expression == "" && (!t.Listed || slices.Contains(t.Watched, c.Name))
}

// Columns is like [Catalog.Tables], but takes one query, and fills in only names and columns.
func (c *Catalog) Columns(ctx context.Context, at time.Time, names ...string) (map[string]*Table, error) {
	r := c.open(ctx, c.Client.Single(), at)
	tables := r.columns(ctx, names)
	return tables, r.err
}

// Hidden returns a table's hidden columns, as far as the catalog says: an emulator's may not.
func (c *Catalog) Hidden(ctx context.Context, at time.Time, t *Table) (hidden []string, err error) {
	r := c.open(ctx, c.Client.Single(), at)
	r.perTable(ctx, map[string]*Table{Fold(t.Name): t}, "*", "columns", "", func(_ *Table, f row) {
		if !slices.Contains([]string{"", "NO", "FALSE"}, strings.ToUpper(f.text("is_hidden"))) {
			hidden = append(hidden, f.text("column_name"))
		}
	})
	return hidden, r.err
}

func (r *reader) columns(ctx context.Context, names []string) map[string]*Table {
	wanted, found := make(map[string]*Table, len(names)), map[string]*Table{}
	for _, name := range names {
		wanted[Fold(name)] = &Table{}
	}
	const columns = "column_name, spanner_type, is_nullable, generation_expression, is_stored, spanner_state, " +
		"column_default IS NOT NULL AS has_default"
	r.perTable(ctx, wanted, columns, "columns", "ORDER BY ordinal_position", func(t *Table, f row) {
		t.Name = r.tableName(f)
		found[Fold(t.Name)] = t
		t.addColumn(f)
	})
	return found
}

// perTable passes on the rows of a view that are about one of the tables.
func (r *reader) perTable(ctx context.Context, tables map[string]*Table, columns, view, tail string, each func(*Table, row)) {
	bare := make([]string, 0, len(tables))
	for _, id := range slices.Sorted(maps.Keys(tables)) {
		bare = append(bare, id[strings.IndexByte(id, '.')+1:])
	}
	if columns != "*" {
		columns = "table_schema, table_name, " + columns
	}
	picked := r.d.Pick("LOWER(table_name) IN UNNEST(@p1) ", "lower(table_name) = ANY(@p1) ")
	r.query(ctx, "SELECT "+columns+" FROM information_schema."+view+" WHERE "+picked+tail, func(f row) {
		if t := tables[Fold(r.tableName(f))]; t != nil {
			each(t, f)
		}
	}, bare)
}

func (t *Table) addColumn(f row) {
	c := Column{Name: f.text("column_name"), Type: f.text("spanner_type"), Expression: f.text("generation_expression")}
	state := t.Unknown.oneOf("the state of column "+c.Name, f.text("spanner_state"), "COMMITTED", "WRITE_ONLY", "NO_WRITE", "")
	if state == "WRITE_ONLY" || state == "NO_WRITE" {
		return // it is being added or dropped, and cannot be read
	}
	c.Default = f.isSet("has_default")
	c.Nullable = t.Unknown.flag("is_nullable of column "+c.Name, f.text("is_nullable"))
	c.Virtual = c.Expression != "" && !t.Unknown.flag("is_stored of column "+c.Name, f.text("is_stored"))
	if t.Columns = append(t.Columns, c); strings.EqualFold(c.Type, "spanner.commit_timestamp") {
		t.CommitTimestamps = append(t.CommitTimestamps, c.Name)
	}
}

// indexKey gathers the key of an index, or a primary key.
type indexKey struct {
	parts   []KeyPart
	unknown Unknown
}

// add reads the next column. Where an index puts NULL changes no range that Spez reads.
func (k *indexKey) add(f row) {
	name := f.text("column_name")
	ordering := k.unknown.oneOf("the ordering of key column "+name, f.text("column_ordering"),
		"ASC", "ASC NULLS FIRST", "ASC NULLS LAST", "DESC", "DESC NULLS FIRST", "DESC NULLS LAST")
	k.parts = append(k.parts, KeyPart{Column: name, Desc: strings.HasPrefix(ordering, "DESC")})
}

func (t *Table) setKey(k *indexKey) {
	if t.Key = k.parts; k.unknown != "" {
		t.Unknown = k.unknown
	}
}

// addIndex adds an index, unless something about it is unknown: a scan can do without.
func (t *Table) addIndex(f row, k *indexKey) {
	if k == nil {
		return
	}
	index := Index{
		Name: t.Name[:strings.IndexByte(t.Name, '.')+1] + f.text("index_name"), Key: k.parts,
		Unique: f.isSet("is_unique"), Managed: f.isSet("spanner_is_managed"),
	}
	nullFiltered := k.unknown.flag("is_null_filtered", f.text("is_null_filtered"))
	// PostgreSQL's catalog may spell out, as a filter, that a foreign key's index lacks NULL.
	index.Filtered, index.Partial = nullFiltered || f.text("filter") != "", f.text("filter") != "" && !index.Managed
	if k.unknown == "" {
		t.Indexes = append(t.Indexes, index)
	}
}
