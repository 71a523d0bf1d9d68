package stream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Check returns a fatal problem unless the stream, as it was at a time, gave whole
// rows of the planned tables.
func (s *Stream) Check(ctx context.Context, at time.Time, plans ...*tableplan.Plan) error {
	info, err := s.Describe(ctx, at)
	if err != nil {
		return err
	}
	d, err := s.Catalog.Dialect(ctx)
	return errors.Join(err, problems(d, info, plans))
}

func problems(d dialect.Dialect, s *catalog.Stream, plans []*tableplan.Plan) error {
	if s.Unknown != "" {
		return problem.Fatal("upgrade Spez, or name another changeStream", "Spez does not know how to read change stream %s, because %s", s.Name, s.Unknown)
	}
	var found []error
	if s.PartitionMode == "MUTABLE_KEY_RANGE" {
		found = append(found, problem.Fatal("name another changeStream and let `spez setup` create it",
			"change stream %s has partition mode MUTABLE_KEY_RANGE, which Spez cannot read", s.Name))
	}
	if !wholeRows(s.CaptureType) {
		found = append(found, problem.Fatal(captureDDL(d, s.Name),
			"change stream %s records only the columns that a write changed, so the others would look NULL", s.Name))
	}
	mended, lacking := slices.Clone(s.Tables), []string{}
	for _, p := range plans {
		if w, watched := s.Watches(p.Info.Name); watched && Covers(w, p, p.Info) {
			continue
		}
		lacking = append(lacking, p.Table.Name)
		mended = slices.DeleteFunc(mended, func(w catalog.Watched) bool { return w.Table == p.Info.Name })
		mended = append(mended, catalog.Watched{Table: p.Info.Name, AllColumns: true})
	}
	if len(lacking) > 0 {
		found = append(found, problem.Fatal(fmt.Sprintf("ALTER CHANGE STREAM %s SET FOR %s", d.Quote(s.Name), watchList(d, mended)),
			"change stream %s does not watch every column that is sent of %s", s.Name, strings.Join(lacking, ", ")))
	}
	return errors.Join(found...)
}

// Covers reports whether a stream watches every column that a plan sends, of those
// that one version of the table has.
func Covers(w catalog.Watched, p *tableplan.Plan, version *catalog.Table) bool {
	return w.AllColumns || !slices.ContainsFunc(version.Columns, func(c catalog.Column) bool {
		return p.Sends(c.Name) && !p.Info.IsKey(c.Name) && !tableplan.ContainsFold(w.Columns, c.Name)
	})
}

func wholeRows(captureType string) bool {
	return strings.EqualFold(captureType, "NEW_ROW") || strings.EqualFold(captureType, "NEW_ROW_AND_OLD_VALUES")
}

func captureDDL(d dialect.Dialect, stream string) string {
	return fmt.Sprintf("ALTER CHANGE STREAM %s SET %s(value_capture_type = 'NEW_ROW')", d.Quote(stream), d.Pick("OPTIONS ", ""))
}

// CreateDDL creates a stream that gives whole rows of the tables.
func CreateDDL(d dialect.Dialect, stream string, tables []catalog.Watched) string {
	return fmt.Sprintf("CREATE CHANGE STREAM %s FOR %s %s (value_capture_type = 'NEW_ROW')", d.Quote(stream), watchList(d, tables), d.Pick("OPTIONS", "WITH"))
}

func watchList(d dialect.Dialect, tables []catalog.Watched) string {
	list := make([]string, len(tables))
	for i, w := range tables {
		if list[i] = d.Quote(w.Table); !w.AllColumns {
			columns := make([]string, len(w.Columns))
			for j, c := range w.Columns {
				columns[j] = d.Quote(c)
			}
			list[i] += "(" + strings.Join(columns, ", ") + ")"
		}
	}
	return strings.Join(list, ", ")
}
