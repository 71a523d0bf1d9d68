package catalog

import (
	"context"
	"slices"
	"strings"
	"time"
)

// Stream describes a change stream.
type Stream struct {
	// Name is spelled as the database spells it.
	Name string
	// All is set if the stream watches every table.
	All bool
	// Tables lists what it watches otherwise.
	Tables []Watched
	// CaptureType is its value_capture_type, in capitals.
	CaptureType string
	// Mutable is set if its partition_mode is MUTABLE_KEY_RANGE.
	Mutable bool
	// Retention is its retention_period.
	Retention string
	// Exclusions are the options in force that leave changes out.
	Exclusions []string
	// OtherOptions are those that this release has never heard of.
	OtherOptions []string
	// Unknown is set if the description cannot be trusted.
	Unknown Unknown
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

// Stream describes a change stream as it was at a time. It returns nil if there
// was none of that name.
func (c *Catalog) Stream(ctx context.Context, at time.Time, name string) (*Stream, error) {
	r := c.open(ctx, c.Client.ReadOnlyTransaction(), at)
	defer r.txn.Close()
	query := func(columns, view string, each func(row)) {
		r.query(ctx, "SELECT "+columns+" FROM information_schema."+view+" WHERE lower(change_stream_name) = @p1 ORDER BY 1, 2", each, strings.ToLower(name))
	}
	s := &Stream{CaptureType: "OLD_AND_NEW_VALUES", Retention: "7d"}
	query("change_stream_name, "+r.d.Quote(r.d.Pick("ALL", "all")), "change_streams", func(f row) {
		s.Name, s.All = f.text("change_stream_name"), s.Unknown.flag("whether it watches all tables", f.text("all"))
	})
	if r.err != nil || s.Name == "" {
		return nil, r.err
	}
	query("option_name, option_value", "change_stream_options", s.addOption)
	columns := map[string][]string{}
	query("table_schema, table_name, column_name", "change_stream_columns", func(f row) {
		columns[r.tableName(f)] = append(columns[r.tableName(f)], f.text("column_name"))
	})
	query("table_schema, table_name, all_columns", "change_stream_tables", func(f row) {
		table := r.tableName(f)
		s.Tables = append(s.Tables, Watched{Table: table, AllColumns: s.Unknown.flag("all_columns of "+table, f.text("all_columns")), Columns: columns[table]})
	})
	return s, r.err
}

func (s *Stream) addOption(f row) {
	switch name, value := strings.ToLower(f.text("option_name")), f.text("option_value"); name {
	case "retention_period":
		s.Retention = value
	case "value_capture_type":
		s.CaptureType = s.Unknown.oneOf(name, value, "OLD_AND_NEW_VALUES", "NEW_VALUES", "NEW_ROW", "NEW_ROW_AND_OLD_VALUES")
	case "partition_mode":
		s.Mutable = s.Unknown.oneOf(name, value, "IMMUTABLE_KEY_RANGE", "MUTABLE_KEY_RANGE") == "MUTABLE_KEY_RANGE"
	case "per_placement_tvf": // with it, the one function that Spez reads would show only some rows
		s.Unknown.oneOf(name, value, "FALSE", "NO")
	case "exclude_insert", "exclude_update", "exclude_delete", "exclude_ttl_deletes", "allow_txn_exclusion":
		if s.Unknown.flag(name, value) {
			s.Exclusions = append(s.Exclusions, name)
		}
	default:
		s.OtherOptions = append(s.OtherOptions, name)
	}
}

// VersionRetention returns the database's version_retention_period.
func (c *Catalog) VersionRetention(ctx context.Context) (string, error) {
	r, period := c.open(ctx, c.Client.Single(), Latest), "1h"
	r.query(ctx, "SELECT option_value FROM information_schema.database_options WHERE option_name = 'version_retention_period'", func(f row) {
		period = f.text("option_value")
	})
	return period, r.err
}

// Period returns the length of a period such as "36h" or "7d", or zero if it is none. It serves only for advice.
func Period(text string) time.Duration {
	if days, ok := strings.CutSuffix(text, "d"); ok {
		return 24 * Period(days+"h")
	}
	d, _ := time.ParseDuration(text)
	return d
}
