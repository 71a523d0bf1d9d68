// Package catalog reads what the information schema says of tables and change
// streams, in either dialect. It never guesses at a value that it does not know:
// the table or stream that has one is marked, and the index is left out.
package catalog

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/dialect"
)

// Latest is the time to give for a strong read.
var Latest time.Time

// Catalog reads one database's information schema.
type Catalog struct {
	Client   *spanner.Client
	Priority spannerpb.RequestOptions_Priority
	// StreamName, if set, is the change stream whose column lists [Catalog.Tables] reads.
	StreamName string
	// Timeout bounds each query.
	Timeout time.Duration

	dialect atomic.Int32 // zero until the database has been asked
}

// Dialect returns the database's dialect, and asks for it only once.
func (c *Catalog) Dialect(ctx context.Context) (dialect.Dialect, error) {
	if d := c.dialect.Load(); d != 0 {
		return dialect.Dialect(d), nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	d, err := dialect.Of(ctx, c.Client)
	c.dialect.Store(int32(d))
	return d, err
}

// Now returns Spanner's time: whatever has committed did so at or before it.
func (c *Catalog) Now(ctx context.Context) (time.Time, error) {
	r := reader{Catalog: c, txn: c.Client.Single()}
	if r.query(ctx, "SELECT 1", func(row) {}); r.err != nil {
		return time.Time{}, r.err
	}
	return r.txn.Timestamp()
}

// Version returns when the schema that held at a time took effect, and the time
// of the read. Reading just before that leads to the version before. An emulator
// may not know, and then effective is zero.
func (c *Catalog) Version(ctx context.Context, at time.Time) (effective, read time.Time, err error) {
	r := c.open(ctx, c.Client.Single(), at)
	r.query(ctx, "SELECT effective_timestamp FROM information_schema.schemata WHERE schema_name = @p1", func(f row) {
		text := f.text("effective_timestamp") // microseconds in GoogleSQL, a timestamp in PostgreSQL
		if micros, err := strconv.ParseInt(text, 10, 64); err != nil {
			effective, _ = time.Parse(time.RFC3339Nano, text)
		} else if micros > 0 {
			effective = time.UnixMicro(micros).UTC()
		}
	}, r.d.DefaultSchema())
	if r.err != nil {
		return effective, read, r.err
	}
	if read, err = r.txn.Timestamp(); effective.After(read) {
		effective = time.Time{} // it cannot mean what we take it for
	}
	return effective, read, err
}

// Bound reads at exactly that time, or strongly at [Latest].
func Bound(at time.Time) spanner.TimestampBound {
	if at.IsZero() {
		return spanner.StrongRead()
	}
	return spanner.ReadTimestamp(at)
}

// Fold returns the form in which all spellings of a table's name are equal.
func Fold(table string) string {
	return strings.TrimPrefix(strings.ToLower(table), "public.")
}

// reader runs queries in one transaction, until one fails.
type reader struct {
	*Catalog
	d   dialect.Dialect
	txn *spanner.ReadOnlyTransaction
	err error
}

func (c *Catalog) open(ctx context.Context, txn *spanner.ReadOnlyTransaction, at time.Time) *reader {
	d, err := c.Dialect(ctx)
	return &reader{c, d, txn.WithTimestampBound(Bound(at)), err}
}

func (r *reader) query(ctx context.Context, sql string, each func(row), args ...any) {
	if r.err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	options := spanner.QueryOptions{RequestTag: "spez-catalog", Priority: r.Priority}
	err := r.txn.QueryWithOptions(ctx, r.d.Statement(sql, args...), options).Do(func(found *spanner.Row) error {
		each(row{found})
		return nil
	})
	if err != nil {
		r.err = fmt.Errorf("read the information schema of %s: %w", r.Client.DatabaseName(), err)
	}
}

// tableName returns the name of the table that a row is about, after its schema if it has one.
func (r *reader) tableName(f row) string {
	return r.qualified(f.text("table_schema"), f.text("table_name"))
}

func (r *reader) qualified(schema, table string) string {
	if schema == r.d.DefaultSchema() || strings.Contains(table, ".") {
		return table
	}
	return schema + "." + table
}

// row is a row of the information schema.
type row struct{ *spanner.Row }

// text returns a column as text, since the dialects disagree on which are BOOL.
// NULL is the empty string, and so is a column that the row lacks.
func (f row) text(column string) string {
	for i := range f.Size() {
		if v := f.ColumnValue(i).AsInterface(); v != nil && strings.EqualFold(f.ColumnName(i), column) {
			return fmt.Sprint(v)
		}
	}
	return ""
}

// isSet reports whether a column is true, in either dialect's spelling.
func (f row) isSet(column string) bool {
	return strings.EqualFold(f.text(column), "true") || strings.EqualFold(f.text(column), "yes")
}

// Unknown names a value in the catalog that this release does not know. It is
// empty if there is none.
type Unknown string

// oneOf returns value in capitals, and notes it unless it is among the known ones.
func (u *Unknown) oneOf(what, value string, known ...string) string {
	if !slices.Contains(known, strings.ToUpper(value)) {
		*u = Unknown(fmt.Sprintf("%s is %q", what, value))
	}
	return strings.ToUpper(value)
}

// flag parses a truth value in either dialect's spelling.
func (u *Unknown) flag(what, value string) bool {
	value = u.oneOf(what, value, "YES", "TRUE", "NO", "FALSE")
	return value == "YES" || value == "TRUE"
}
