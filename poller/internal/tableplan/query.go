package tableplan

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
)

// rowAlias names the table in a query, where a column may share its name.
const rowAlias = "spez_row"

// Query builds a SELECT on a plan's table.
type Query struct {
	plan  *Plan
	hint  string
	terms []string
	args  []any
	// commitTime is the expression by which Between has picked the rows.
	commitTime string
}

// Query starts a query for all rows.
func (p *Plan) Query() *Query { return &Query{plan: p} }

func (q *Query) column(name string) string { return rowAlias + "." + q.plan.Dialect.Quote(name) }

func (q *Query) timestampColumn() string { return q.column(q.plan.Columns[q.plan.Timestamp]) }

func (q *Query) bind(value any) string {
	q.args = append(q.args, value)
	return "@p" + strconv.Itoa(len(q.args))
}

// Bound returns t as a bound for "after" or "at or before". PostgreSQL counts
// microseconds and may round up, where only rounding down keeps the meaning.
func (p *Plan) Bound(t time.Time) time.Time {
	if p.Dialect == dialect.PostgreSQL {
		return t.Truncate(time.Microsecond)
	}
	return t
}

// Unstamped stands for a NULL timestamp, which the rows have that are older than the column, and for the zero
// time, which Go writes for a field that was not set. A first read starts at the zero time or at the Unix
// epoch, so it sends those rows, and before any version that has a real timestamp.
var Unstamped = time.UnixMicro(1).UTC()

// CommitTime returns the time that a scan's row has in its timestamp column.
func (p *Plan) CommitTime(row []*structpb.Value) (time.Time, error) {
	if isNull(row[p.Timestamp]) {
		return Unstamped, nil
	}
	at, err := time.Parse(time.RFC3339Nano, row[p.Timestamp].GetStringValue())
	if err != nil {
		return at, fmt.Errorf("column %s no longer holds timestamps", p.Columns[p.Timestamp])
	} else if at.IsZero() {
		return Unstamped, nil
	}
	return at, nil
}

// IsFirstRead reports whether the rows after a time include the [Unstamped] ones.
func IsFirstRead(after time.Time) bool { return after.Before(Unstamped) }

// Between picks rows in (after, until], or after after if until is zero. Past a first read the test
// is of the bare column, and stays outside any OR, as Spanner's recent-data optimisation needs.
func (q *Query) Between(after, until time.Time) *Query {
	if q.commitTime = q.timestampColumn(); IsFirstRead(after) {
		q.commitTime = fmt.Sprintf("COALESCE(NULLIF(%s, %s), %s)", q.commitTime, q.bind(time.Time{}), q.bind(Unstamped))
	}
	q.terms = append(q.terms, q.commitTime+" > "+q.bind(q.plan.Bound(after)))
	if !until.IsZero() {
		q.terms = append(q.terms, q.commitTime+" <= "+q.bind(q.plan.Bound(until)))
	}
	return q
}

// InShards picks the rows whose shard column has one of the numbers, or is NULL if
// null is set. With except it picks all the other rows.
func (q *Query) InShards(shardColumn string, numbers []int64, null, except bool) *Query {
	column, d, index := q.column(shardColumn), q.plan.Dialect, q.plan.Shards
	var tests []string
	if len(numbers) == 1 {
		tests = append(tests, column+" = "+q.bind(numbers[0]))
	} else if len(numbers) > 1 {
		tests = append(tests, column+fmt.Sprintf(d.Pick(" IN UNNEST(%s)", " = ANY(%s)"), q.bind(numbers)))
	}
	if null {
		tests = append(tests, column+" IS NULL")
	}
	test := "(" + strings.Join(tests, " OR ") + ")"
	if except {
		test = "NOT COALESCE(" + test + ", FALSE)"
	} else if index != nil && index.Key[0].Column == shardColumn {
		q.force(index)
	}
	q.terms = append(q.terms, test)
	return q
}

func (q *Query) force(index *catalog.Index) {
	d := q.plan.Dialect
	name := index.Name[strings.IndexByte(index.Name, '.')+1:] // a hint finds it in its table's schema
	q.hint = fmt.Sprintf(d.Pick("@{FORCE_INDEX=%s}", " /*@ FORCE_INDEX = %s */"), d.Quote(name))
}

// Holding picks the rows of a join's outer table that have some values in its columns.
func (q *Query) Holding(j *Join, values []*structpb.Value) *Query {
	for i, name := range j.OuterColumns {
		equal, _ := q.compare(catalog.KeyPart{Column: name}, values[i])
		q.terms = append(q.terms, equal)
	}
	// Spanner's own index has a name that may change, and a filtered one can be refused. It picks those unasked.
	if index := j.Up.Index; index != nil && !index.Managed && !index.Filtered {
		q.force(index)
	}
	return q
}

// Keys selects the columns of the primary key, in its order, and the rows by key.
func (q *Query) Keys() spanner.Statement { return q.rows(q.plan.KeyColumns()) }

// Where picks the rows that meet an operator's own condition.
func (q *Query) Where(condition string) *Query {
	q.terms = append(q.terms, "("+condition+"\n)") // it may end in a comment
	return q
}

// Count selects the number of rows.
func (q *Query) Count() spanner.Statement { return q.statement("COUNT(*)", "") }

// AfterKey picks the rows that sort after key, or all rows if there is no key.
func (q *Query) AfterKey(key []byte) *Query { return q.beside(key, "%s") }

// UpToKey picks the rows that do not sort after key, or all rows if there is no key.
func (q *Query) UpToKey(key []byte) *Query { return q.beside(key, "NOT COALESCE(%s, FALSE)") }

// beside adds a term, with the test that a row sorts after key in place of its verb.
func (q *Query) beside(key []byte, format string) *Query {
	parts, test := q.plan.KeyParts(key), ""
	for i := len(parts) - 1; i >= 0; i-- {
		equal, after := q.compare(q.plan.Info.Key[i], parts[i])
		if test != "" {
			after = fmt.Sprintf("%s OR (%s AND %s)", after, equal, test)
		}
		test = "(" + after + ")"
	}
	if test != "" {
		q.terms = append(q.terms, fmt.Sprintf(format, test))
	}
	return q
}

// AtKeys picks the rows with these keys, of which there must be one at least.
func (q *Query) AtKeys(keys []string) *Query {
	rows := make([]string, len(keys))
	for i, key := range keys {
		var tests []string
		for j, part := range q.plan.KeyParts([]byte(key)) {
			equal, _ := q.compare(q.plan.Info.Key[j], part)
			tests = append(tests, equal)
		}
		rows[i] = strings.Join(tests, " AND ")
	}
	q.terms = append(q.terms, "("+strings.Join(rows, " OR ")+")")
	return q
}

// compare returns the tests that a key column equals v, and sorts after it.
// Operators alone will not do, because they are never true of NULL or NaN, which
// sort before all other values in that order. PostgreSQL keys hold neither.
func (q *Query) compare(k catalog.KeyPart, v *structpb.Value) (equal, after string) {
	c, typ := q.column(k.Column), q.plan.types[k.Column]
	float := typ.GetCode() == spannerpb.TypeCode_FLOAT64 && q.plan.Dialect != dialect.PostgreSQL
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

// InKeyOrder selects the rows by key.
func (q *Query) InKeyOrder() spanner.Statement { return q.rows(q.plan.Columns) }

// InCommitOrder selects the rows of [Query.Between] by timestamp, and then by key.
func (q *Query) InCommitOrder() spanner.Statement { return q.rows(q.plan.Columns, q.commitTime) }

func (q *Query) rows(columns []string, order ...string) spanner.Statement {
	list := make([]string, len(columns))
	for i, name := range columns {
		list[i] = q.column(name)
	}
	return q.statement(strings.Join(list, ", "), q.orderBy(order))
}

// orderBy returns a clause that sorts by some terms, and then by key.
func (q *Query) orderBy(order []string) string {
	for _, k := range q.plan.Info.Key {
		if k.Desc {
			order = append(order, q.column(k.Column)+" DESC")
		} else {
			order = append(order, q.column(k.Column))
		}
	}
	if len(order) == 0 {
		return ""
	}
	return " ORDER BY " + strings.Join(order, ", ")
}

// Sample selects the n rows whose keys have the lowest hashes, in key order: each key's columns
// in table order, and then its hash. That is a fair sample in one pass, in either dialect.
func (q *Query) Sample(n int) spanner.Statement {
	d := q.plan.Dialect
	hash, text := d.Pick("FARM_FINGERPRINT", "spanner.farm_fingerprint"), d.Pick("STRING", "text")
	var keys, hashes []string
	for _, i := range q.plan.keys {
		c := q.plan.Read[i]
		value := q.column(c.Name)
		if keys = append(keys, value); Family(c.Type) != "bytes" {
			value = "CAST(" + value + " AS " + text + ")"
		}
		hashes = append(hashes, fmt.Sprintf("CAST(COALESCE(%s(%s), 0) AS %s)", hash, value, text))
	}
	list := strings.Join(keys, ", ")
	stmt := q.statement(fmt.Sprintf("%s, %s(%s) AS spez_hash", list, hash, strings.Join(hashes, " || ")), fmt.Sprint(" ORDER BY spez_hash LIMIT ", n))
	stmt.SQL = fmt.Sprintf("SELECT %s, spez_hash FROM (%s) AS %s%s", list, stmt.SQL, rowAlias, q.orderBy(nil))
	return stmt
}

// Span selects the earliest and the latest timestamp among the rows of [Query.Between].
func (q *Query) Span() spanner.Statement {
	return q.statement(fmt.Sprintf("MIN(%[1]s), MAX(%[1]s)", q.commitTime), "")
}

// Question asks whether a table has a row after a time.
type Question struct {
	Plan  *Plan
	After time.Time
	// Off has the table not looked at, in the same SQL.
	Off bool
}

// Probe selects the places in a list of the questions to which the answer is yes.
// The tables must be of one database.
func Probe(questions []Question) spanner.Statement {
	var q Query // for all, so that its parameters are numbered through
	selects := make([]string, len(questions))
	for i, question := range questions {
		limit := int64(1)
		if question.Off {
			limit, question.After = 0, Unstamped
		}
		q.plan, q.terms = question.Plan, nil
		q.Between(question.After, time.Time{})
		selects[i] = fmt.Sprintf("SELECT %d FROM (%s) AS spez_new", i, q.sql("1 AS spez_one", " LIMIT "+q.bind(limit)))
	}
	return q.plan.Dialect.Statement(strings.Join(selects, " UNION ALL "), q.args...)
}

func (q *Query) statement(list, tail string) spanner.Statement {
	return q.plan.Dialect.Statement(q.sql(list, tail), q.args...)
}

func (q *Query) sql(list, tail string) string {
	sql := "SELECT " + list + " FROM " + q.plan.Dialect.Quote(q.plan.Info.Name) + q.hint + " AS " + rowAlias
	if len(q.terms) > 0 {
		sql += " WHERE " + strings.Join(q.terms, " AND ")
	}
	return sql + tail
}
