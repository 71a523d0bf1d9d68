package poller

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/rowkey"
	"github.com/spez/spez/internal/state"
)

// rowAlias names the table in a query, where a column may share its name.
const rowAlias = "spez_row"

// opener starts a read in a transaction.
type opener func(context.Context, *spanner.ReadOnlyTransaction) *spanner.RowIterator

// request holds the options of every read of a table.
type request struct {
	tag      string
	priority spannerpb.RequestOptions_Priority
}

func (r request) query(stmt spanner.Statement) opener {
	return func(ctx context.Context, txn *spanner.ReadOnlyTransaction) *spanner.RowIterator {
		return txn.QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: r.tag, Priority: r.priority})
	}
}

func (r request) read(table string, keys spanner.KeySet, columns []string, opts spanner.ReadOptions) opener {
	opts.RequestTag, opts.Priority = r.tag, r.priority
	return func(ctx context.Context, txn *spanner.ReadOnlyTransaction) *spanner.RowIterator {
		return txn.ReadWithOptions(ctx, table, keys, columns, &opts)
	}
}

// allAfter reads every row after key, in key order. A key-range read needs no
// sort and no query plan, so it serves a table of any size.
func (r request) allAfter(pl *plan, key []byte) opener {
	if pl.virtual {
		return r.query(pl.newQuery().afterKey(key).inKeyOrder())
	}
	keys := spanner.AllKeys()
	if parts := pl.keyParts(key); parts != nil {
		keys = spanner.KeyRange{Start: rowkey.Spanner(parts), End: spanner.Key{}, Kind: spanner.OpenClosed}
	}
	return r.read(pl.info.Name, keys, pl.columns, spanner.ReadOptions{})
}

// query builds a SELECT on a plan's table.
type query struct {
	*plan
	hint  string
	terms []string
	args  []any
}

func (pl *plan) newQuery() *query { return &query{plan: pl} }

func (q *query) column(name string) string { return rowAlias + "." + q.dialect.Quote(name) }

func (q *query) timestampColumn() string { return q.column(q.columns[q.timestamp]) }

func (q *query) bind(value any) string {
	q.args = append(q.args, value)
	return "@p" + strconv.Itoa(len(q.args))
}

// bound returns t as a bound for "after" or "at or before". PostgreSQL counts
// microseconds and may round up, where only rounding down keeps the meaning.
func (pl *plan) bound(t time.Time) time.Time {
	if pl.dialect == dialect.PostgreSQL {
		return t.Truncate(time.Microsecond)
	}
	return t
}

// between picks rows in (after, until], or after after if until is zero. The
// test stays outside any OR, which would cost Spanner's recent-data optimisation.
func (q *query) between(after, until time.Time) *query {
	q.terms = append(q.terms, q.timestampColumn()+" > "+q.bind(q.bound(after)))
	if !until.IsZero() {
		q.terms = append(q.terms, q.timestampColumn()+" <= "+q.bind(q.bound(until)))
	}
	return q
}

// inShards picks the rows of some shards, or all rows if s is nil.
func (q *query) inShards(s *state.Shards) *query {
	if s == nil {
		return q
	}
	column := q.column(s.Column)
	numbers, null := shardValues(s)
	var tests []string
	if len(numbers) == 1 {
		tests = append(tests, column+" = "+q.bind(numbers[0]))
	} else if len(numbers) > 1 {
		tests = append(tests, column+fmt.Sprintf(q.dialect.Pick(" IN UNNEST(%s)", " = ANY(%s)"), q.bind(numbers)))
	}
	if null {
		tests = append(tests, column+" IS NULL")
	}
	test := "(" + strings.Join(tests, " OR ") + ")"
	if s.Except {
		test = "NOT COALESCE(" + test + ", FALSE)"
	} else if q.indexes(s) && !strings.Contains(q.shards.Name, ".") {
		q.hint = fmt.Sprintf(q.dialect.Pick("@{FORCE_INDEX=%s}", " /*@ FORCE_INDEX = %s */"), q.dialect.Quote(q.shards.Name))
	}
	q.terms = append(q.terms, test)
	return q
}

// afterKey picks the rows that sort after key, or all rows if there is no key.
func (q *query) afterKey(key []byte) *query {
	parts, test := q.keyParts(key), ""
	for i := len(parts) - 1; i >= 0; i-- {
		equal, after := q.compare(q.info.Key[i], parts[i])
		if test != "" {
			after = fmt.Sprintf("%s OR (%s AND %s)", after, equal, test)
		}
		test = "(" + after + ")"
	}
	if test != "" {
		q.terms = append(q.terms, test)
	}
	return q
}

// atKey picks the row with these key parts.
func (q *query) atKey(parts []*structpb.Value) *query {
	for i, part := range parts {
		equal, _ := q.compare(q.info.Key[i], part)
		q.terms = append(q.terms, equal)
	}
	return q
}

// compare returns the tests that a key column equals v, and sorts after it.
// Operators alone will not do, because they are never true of NULL or NaN, which
// sort before all other values in that order. PostgreSQL keys hold neither.
func (q *query) compare(k catalog.KeyPart, v *structpb.Value) (equal, after string) {
	c, typ := q.column(k.Column), q.keyTypes[k.Column]
	float := typ.GetCode() == spannerpb.TypeCode_FLOAT64 && q.dialect != dialect.PostgreSQL
	var above, below string
	switch {
	case v.AsInterface() == nil:
		equal, above, below = c+" IS NULL", c+" IS NOT NULL", "FALSE"
	case float && v.GetStringValue() == "NaN":
		equal, above, below = "IS_NAN("+c+")", "NOT IS_NAN("+c+")", c+" IS NULL"
	default:
		param := q.bind(spanner.GenericColumnValue{Type: typ, Value: v})
		equal, above, below = c+" = "+param, c+" > "+param, c+" < "+param+" OR "+c+" IS NULL"
		if float {
			below += " OR IS_NAN(" + c + ")"
		}
	}
	if k.Desc {
		return equal, below
	}
	return equal, above
}

func (q *query) inKeyOrder() spanner.Statement { return q.rows(nil) }

func (q *query) inCommitOrder() spanner.Statement { return q.rows([]string{q.timestampColumn()}) }

func (q *query) rows(order []string) spanner.Statement {
	for _, k := range q.info.Key {
		if k.Desc {
			order = append(order, q.column(k.Column)+" DESC")
		} else {
			order = append(order, q.column(k.Column))
		}
	}
	list := make([]string, len(q.columns))
	for i, name := range q.columns {
		list[i] = q.column(name)
	}
	tail := ""
	if len(order) > 0 {
		tail = " ORDER BY " + strings.Join(order, ", ")
	}
	return q.statement(strings.Join(list, ", "), tail)
}

// span selects the earliest and the latest timestamp.
func (q *query) span() spanner.Statement {
	return q.statement(fmt.Sprintf("MIN(%[1]s), MAX(%[1]s)", q.timestampColumn()), "")
}

func (q *query) statement(list, tail string) spanner.Statement {
	sql := "SELECT " + list + " FROM " + q.dialect.Quote(q.info.Name) + q.hint + " AS " + rowAlias
	if len(q.terms) > 0 {
		sql += " WHERE " + strings.Join(q.terms, " AND ")
	}
	return q.dialect.Statement(sql+tail, q.args...)
}
