package poller

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/rowkey"
)

// latest, as the time of a read, means a strong read.
var latest time.Time

// layout says how rows of one shape become events. It never changes.
type layout struct {
	table  *table
	schema *avro.Schema
	// width is the number of leading columns of a row that are sent.
	width int
	// keys are the places of the key columns, in table order: the one order
	// that both a read and a stream record reveal.
	keys []int
}

func newLayout(t *table, columns []avro.Column) (layout, error) {
	schema, err := avro.NewSchema(t.Namespace, t.Name, columns)
	if err != nil {
		return layout{}, problemf("mend the Avro namespace, or leave the column out", "table %s has no Avro schema (%v)", t.Name, err)
	}
	l := layout{table: t, schema: schema, width: len(columns)}
	for i, c := range columns {
		if c.Key {
			l.keys = append(l.keys, i)
		}
	}
	return l, nil
}

func (l *layout) appendKey(dst []byte, row []*structpb.Value) []byte {
	for _, i := range l.keys {
		dst = rowkey.Append(dst, row[i])
	}
	return dst
}

// plan says how to read a table in the shape that it had at one time. It never
// changes: a new shape gets a new plan.
type plan struct {
	layout
	dialect dialect.Dialect
	info    *catalog.Table
	// columns are those to read: the ones to send, then the timestamp if it is
	// not among them.
	columns []string
	// timestamp is the place of a scan's timestamp column, or -1.
	timestamp int
	// keyTypes are the types of the key columns, by name.
	keyTypes map[string]*spannerpb.Type
	// virtual is set if a column is computed by queries, and so needs SQL.
	virtual bool
	// shards is the index to scan by, if any.
	shards *catalog.Index
	// unrecorded are the generated columns that are left out because a stream lacks them.
	unrecorded []string
}

// describe plans how to read a table as it was at a time.
func (p *Poller) describe(ctx context.Context, t *table, at time.Time) (*plan, error) {
	cat, err := p.catalog(ctx)
	if err != nil {
		return nil, err
	}
	infos, err := cat.Tables(ctx, at, t.Name)
	if err != nil {
		return nil, err
	}
	return p.planFor(ctx, cat, t, infos[t.id], at)
}

// planFor returns the table's current plan if it still fits info, or a new one.
func (p *Poller) planFor(ctx context.Context, cat catalog.Catalog, t *table, info *catalog.Table, at time.Time) (*plan, error) {
	if info == nil {
		return nil, problemf("create it, correct tableName, or grant this account the right to read it",
			"table %s does not exist in %s", t.Name, cat.Client.DatabaseName())
	}
	if old := t.plan.Load(); old != nil && reflect.DeepEqual(old.info, info) {
		return old, nil
	}
	types, err := p.visibleColumns(ctx, cat, t, info, at)
	if err != nil {
		return nil, err
	}
	return newPlan(t, cat.Dialect, info, types, p.streaming())
}

// visibleColumns returns the types of the columns that are not hidden, and of
// the key. Only a query tells this in both dialects and on every version.
func (p *Poller) visibleColumns(ctx context.Context, cat catalog.Catalog, t *table, info *catalog.Table, at time.Time) (map[string]*spannerpb.Type, error) {
	list := []string{rowAlias + ".*"}
	if len(t.IncludeColumns) > 0 {
		list = nil // a role that may read only some columns is refused *
	}
	for _, c := range info.Columns {
		if info.IsKey(c.Name) || containsFold(t.IncludeColumns, c.Name) && !isTokenList(c) {
			list = append(list, rowAlias+"."+cat.Dialect.Quote(c.Name))
		}
	}
	sql := fmt.Sprintf("SELECT %s FROM %s AS %s LIMIT 0", strings.Join(list, ", "), cat.Dialect.Quote(info.Name), rowAlias)
	rows := cat.Client.Single().WithTimestampBound(catalog.Bound(at)).
		QueryWithOptions(ctx, spanner.NewStatement(sql), spanner.QueryOptions{RequestTag: "spez-catalog"})
	if err := rows.Do(func(*spanner.Row) error { return nil }); status.Code(err) == codes.PermissionDenied {
		return nil, problemf("grant roles/spanner.databaseReader on "+cat.Client.DatabaseName(), "this account may not read table %s", t.Name)
	} else if err != nil {
		return nil, fmt.Errorf("read the columns of %s: %w", t.Name, err)
	}
	types := map[string]*spannerpb.Type{}
	for _, f := range rows.Metadata.GetRowType().GetFields() {
		types[f.Name] = f.Type
	}
	return types, nil
}

func newPlan(t *table, d dialect.Dialect, info *catalog.Table, types map[string]*spannerpb.Type, streaming bool) (*plan, error) {
	if err := checkColumnChoice(t, info); err != nil {
		return nil, err
	}
	pl := &plan{dialect: d, info: info, timestamp: -1, keyTypes: map[string]*spannerpb.Type{}}
	var sent []avro.Column
	for _, c := range info.Columns {
		key := info.IsKey(c.Name)
		if !key && (types[c.Name] == nil || isTokenList(c) || !t.wants(c.Name)) {
			continue
		}
		if streaming && !key && c.Expression != "" {
			if len(t.IncludeColumns) > 0 {
				return nil, problemf("include the columns that it is computed from instead, or scan the table",
					"column %s of table %s is generated, and a change stream does not record it", c.Name, t.Name)
			}
			pl.unrecorded = append(pl.unrecorded, c.Name)
			continue
		}
		if key {
			pl.keyTypes[c.Name] = types[c.Name]
		}
		// A delete from a stream carries only its key.
		sent = append(sent, avro.Column{Name: c.Name, Type: sqlType(c.Type, types[c.Name]), Nullable: c.Nullable || streaming && !key, Key: key})
		pl.columns = append(pl.columns, c.Name)
		pl.virtual = pl.virtual || c.Virtual
	}
	var err error
	if pl.layout, err = newLayout(t, sent); err != nil || streaming {
		return pl, err
	}

	ts, err := timestampColumn(t, d, info)
	if err != nil {
		return nil, err
	}
	if pl.timestamp = slices.Index(pl.columns, ts); pl.timestamp < 0 {
		pl.timestamp, pl.columns = len(pl.columns), append(pl.columns, ts)
	}
	pl.shards, err = shardIndex(t, info, ts)
	return pl, err
}

func (t *table) wants(column string) bool {
	return !containsFold(t.ExcludeColumns, column) && (len(t.IncludeColumns) == 0 || containsFold(t.IncludeColumns, column))
}

// checkColumnChoice refuses a misspelled column at the start, when it would
// leak or lose a column. Later on it has been dropped, which is no fault.
func checkColumnChoice(t *table, info *catalog.Table) error {
	if t.plan.Load() != nil {
		return nil
	}
	for _, name := range slices.Concat(t.IncludeColumns, t.ExcludeColumns) {
		if _, ok := info.Column(name); !ok {
			return problemf("correct the list of columns to include or exclude", "table %s has no column %s", t.Name, name)
		}
	}
	return nil
}

func timestampColumn(t *table, d dialect.Dialect, info *catalog.Table) (string, error) {
	c, exists := info.Column(t.TimestampColumn)
	if exists && slices.Contains(info.CommitTimestamps, c.Name) {
		return c.Name, nil
	}
	fix := "set timestampColumn to one that is: " + strings.Join(info.CommitTimestamps, ", ")
	if len(info.CommitTimestamps) == 0 {
		name := t.TimestampColumn
		if exists {
			name = "CommittedAt"
		}
		fix = fmt.Sprintf("the table has none, so set changeStream, or add one that every write sets: ALTER TABLE %s ADD COLUMN %s %s",
			d.Quote(info.Name), d.Quote(name), d.Pick("TIMESTAMP OPTIONS (allow_commit_timestamp=true)", "spanner.commit_timestamp"))
	}
	if !exists {
		return "", problemf(fix, "table %s has no column %s, and a scan needs one that is a commit timestamp", t.Name, t.TimestampColumn)
	}
	return "", problemf(fix, "column %s of table %s is not a commit timestamp", c.Name, t.Name)
}

// sqlType returns a column's declared type, except that it marks a proto and an
// enum as such: the catalog may give only their names.
func sqlType(declared string, t *spannerpb.Type) string {
	format := "%s<%s>"
	if element := t.GetArrayElementType(); element != nil {
		format, t = "ARRAY<%s<%s>>", element
	}
	if t.GetProtoTypeFqn() == "" {
		return declared
	}
	return fmt.Sprintf(format, t.Code, t.ProtoTypeFqn)
}

func isTokenList(c catalog.Column) bool {
	return strings.HasSuffix(strings.ToLower(c.Type), "tokenlist")
}

func containsFold(names []string, name string) bool {
	return slices.ContainsFunc(names, func(n string) bool { return strings.EqualFold(n, name) })
}

// keyParts decodes a key that appendKey made, and returns its parts in the order
// of the primary key. It returns nil for the key of a table of another shape.
func (pl *plan) keyParts(key []byte) []*structpb.Value {
	stored, err := rowkey.Decode(key)
	if err != nil || len(stored) != len(pl.keys) || len(stored) == 0 {
		return nil
	}
	parts := make([]*structpb.Value, len(stored))
	for i, place := range pl.keys {
		parts[slices.IndexFunc(pl.info.Key, func(k catalog.KeyPart) bool { return k.Column == pl.columns[place] })] = stored[i]
	}
	return parts
}

// family names a type whatever its dialect and length, as in "int64" or "string[]".
func family(sqlType string) string {
	name, array := avro.Column{Type: sqlType}.Base()
	if array {
		name += "[]"
	}
	return strings.ToLower(name)
}
