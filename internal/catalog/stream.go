package catalog

import (
	"context"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
)

// Stream describes a change stream.
type Stream struct {
	// Name is spelled as the database spells it.
	Name string
	// All is set if the stream watches every table.
	All bool
	// Tables lists what it watches otherwise.
	Tables []Watched
	// Options lacks the options that are at their defaults.
	Options map[string]string
}

// Watched is one table of a change stream.
type Watched struct {
	Table      string
	AllColumns bool
	Columns    []string
}

// Watches returns what the stream records of a table, if anything.
func (s *Stream) Watches(table string) (Watched, bool) {
	if s.All {
		return Watched{Table: table, AllColumns: true}, true
	}
	i := slices.IndexFunc(s.Tables, func(w Watched) bool { return Fold(w.Table) == Fold(table) })
	if i < 0 {
		return Watched{}, false
	}
	return s.Tables[i], true
}

// Stream describes a change stream as it was at a time, or now if at is zero.
// It returns nil if there is none of that name.
func (c Catalog) Stream(ctx context.Context, at time.Time, name string) (*Stream, error) {
	txn := c.Client.ReadOnlyTransaction().WithTimestampBound(Bound(at))
	defer txn.Close()
	s := &Stream{Options: map[string]string{}}
	columns := map[string][]string{}
	for _, q := range []struct {
		columns, view string
		each          func([]string)
	}{
		{"change_stream_name, " + c.Dialect.Quote(c.Dialect.Pick("ALL", "all")), "change_streams", func(f []string) {
			s.Name, s.All = f[0], yes(f[1])
		}},
		{"option_name, option_value", "change_stream_options", func(f []string) {
			s.Options[strings.ToLower(f[0])] = f[1]
		}},
		{"table_schema, table_name, column_name", "change_stream_columns", func(f []string) {
			table := c.qualify(f[0], f[1])
			columns[table] = append(columns[table], f[2])
		}},
		{"table_schema, table_name, all_columns", "change_stream_tables", func(f []string) {
			table := c.qualify(f[0], f[1])
			s.Tables = append(s.Tables, Watched{Table: table, AllColumns: yes(f[2]), Columns: columns[table]})
		}},
	} {
		sql := "SELECT " + q.columns + " FROM information_schema." + q.view + " WHERE lower(change_stream_name) = @p1 ORDER BY 1, 2"
		if err := c.query(ctx, txn, c.Dialect.Statement(sql, strings.ToLower(name)), q.each); err != nil {
			return nil, err
		}
	}
	if s.Name == "" {
		return nil, nil
	}
	return s, nil
}

// Now returns Spanner's time: whatever has committed did so at or before it.
func (c Catalog) Now(ctx context.Context) (time.Time, error) {
	txn := c.Client.Single()
	if err := c.query(ctx, txn, spanner.NewStatement("SELECT 1"), func([]string) {}); err != nil {
		return time.Time{}, err
	}
	return txn.Timestamp()
}
