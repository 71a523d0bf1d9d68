package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Check returns a fatal problem unless the stream, as it was at a time, watched
// the planned tables in a way that Spez can read.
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
	mended, lacking := slices.Clone(s.Tables), []string{}
	for _, p := range Parts(plans) {
		if _, watched := s.Watches(p.Info.Name); watched || p.Table.Discovered {
			continue
		}
		lacking = append(lacking, p.Table.Name)
		mended = append(mended, catalog.Watched{Table: p.Info.Name, AllColumns: true})
	}
	if len(lacking) == 0 {
		return nil
	}
	return problem.Fatal(fmt.Sprintf("ALTER CHANGE STREAM %s SET FOR %s", d.Quote(s.Name), watchList(d, mended)),
		"change stream %s does not watch %s", s.Name, strings.Join(lacking, ", "))
}

// Parts returns a plan for each table that a stream must watch: the planned ones, and those that they embed.
func Parts(plans []*tableplan.Plan) (parts []*tableplan.Plan) {
	for _, p := range plans {
		for part := range p.Parts() {
			if !slices.ContainsFunc(parts, func(known *tableplan.Plan) bool { return known.Table.ID == part.Table.ID }) {
				parts = append(parts, part)
			}
		}
	}
	return parts
}

// Covers reports whether a stream watches every column that a plan takes from it,
// of those that one version of the table has.
func Covers(w catalog.Watched, p *tableplan.Plan, version *catalog.Table) bool {
	return w.AllColumns || !slices.ContainsFunc(version.Columns, func(c catalog.Column) bool {
		return c.Expression == "" && slices.Contains(p.Columns, c.Name) && !slices.Contains(p.Extra, c.Name) && !p.Info.IsKey(c.Name) && !tableplan.ContainsFold(w.Columns, c.Name)
	})
}

const newRowAndOldValues = "NEW_ROW_AND_OLD_VALUES"

func wholeRows(captureType string) bool {
	return captureType == "NEW_ROW" || captureType == newRowAndOldValues
}

// NeedsReads reports whether some records of a capture type lack what a plan sends.
func NeedsReads(captureType string, p *tableplan.Plan) bool {
	if p.Embeds != nil { // a document can be read at any time, but which ones a change touches cannot
		for part := range p.Parts() {
			for _, name := range part.Prior() {
				if c, _ := part.Info.Column(name); captureType != newRowAndOldValues || !part.Info.Recorded(c) {
					return true
				}
			}
		}
		return false
	}
	return !wholeRows(captureType) || len(p.Extra) > 0 || NeedsOldValues(p) && captureType != newRowAndOldValues
}

// NeedsOldValues reports whether some changes need the row before.
func NeedsOldValues(p *tableplan.Plan) bool {
	return p.Embeds != nil || p.NeedsBefore(event.Update) || p.NeedsBefore(event.Delete)
}

// CreateDDL creates a stream whose records need no reads: they have whole rows, and old values if asked.
// With no tables it watches all.
func CreateDDL(d dialect.Dialect, stream string, tables []catalog.Watched, oldValues bool) string {
	capture := "NEW_ROW"
	if oldValues {
		capture = newRowAndOldValues
	}
	return fmt.Sprintf("CREATE CHANGE STREAM %s FOR %s %s (value_capture_type = '%s')", d.Quote(stream), cmp.Or(watchList(d, tables), "ALL"), d.Pick("OPTIONS", "WITH"), capture)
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
