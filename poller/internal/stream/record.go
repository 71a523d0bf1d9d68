package stream

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// pendingTimestamp is what the emulator records for a commit timestamp. No such
// column can hold a time in the future, so it is never a real value.
const pendingTimestamp = "9999-12-31T23:59:59"

var operations = map[string]event.Op{"INSERT": event.Insert, "UPDATE": event.Update, "DELETE": event.Delete}

// recordShape turns the mods of records that list the same columns into rows.
// The columns come from the record, because today's table may have others.
type recordShape struct {
	*tableplan.Layout
	listed  []changerecord.Column
	columns []recordColumn
	buf     []*structpb.Value
	// widened is set if it has more columns than are listed, and so serves only deletes.
	widened bool
}

type recordColumn struct {
	avro.Column
	wire changerecord.Type
	// commitTimestamp is set for a column that takes them.
	commitTimestamp bool
}

// shapeOf returns the shape and the operation of a record of table t.
func (r *Partition) shapeOf(ctx context.Context, t *tableplan.Table, c *changerecord.Change) (*recordShape, event.Op, error) {
	op, shape := operations[c.ModType], r.shapes[t]
	at := func() string { return c.CommitTime.Format(time.RFC3339Nano) }
	switch {
	case op == "":
		return nil, "", problem.Fatal("upgrade Spez", "change stream %s has a change of kind %q at %s", r.Stream.Name, c.ModType, at())
	case op != event.Delete && !wholeRows(c.CaptureType):
		return nil, "", problem.Fatal(captureDDL(t.Plan().Dialect, r.Stream.Name)+skipAdvice,
			"at %s change stream %s recorded only the columns that a write changed, so the others would look NULL", at(), r.Stream.Name)
	case shape != nil && !shape.widened && slices.Equal(shape.listed, c.Columns):
		return shape, op, nil
	case shape != nil && op == event.Delete && slices.Equal(keyColumns(shape.listed), keyColumns(c.Columns)):
		return shape, op, nil // a delete need list no more than its key
	}
	shape, err := r.newShape(ctx, t, c, op)
	if err != nil {
		return nil, "", err
	}
	if r.shapes == nil {
		r.shapes = map[*tableplan.Table]*recordShape{}
	}
	r.shapes[t] = shape
	return shape, op, nil
}

const skipAdvice = "; then get past those records: set snapshot=true and run `spez rewind --to now`"

func keyColumns(columns []changerecord.Column) []changerecord.Column {
	return slices.DeleteFunc(slices.Clone(columns), func(c changerecord.Column) bool { return !c.Key })
}

// newShape makes the shape of a record that lists new columns.
func (r *Partition) newShape(ctx context.Context, t *tableplan.Table, c *changerecord.Change, op event.Op) (*recordShape, error) {
	// Nearly always the record is of the table as last planned, and a new
	// partition need not ask again.
	pl, at := t.Plan(), c.CommitTime.Format(time.RFC3339Nano)
	if shape, whole, err := shapeFor(pl, c.Columns, op); err != nil || whole {
		return shape, err
	}
	// The table or the stream was altered. Only the first is harmless.
	then, err := t.Describe(ctx, c.CommitTime)
	if err == nil {
		pl, err = then, r.Stream.Check(ctx, c.CommitTime, then)
	}
	if problem.IsFatal(err) {
		return nil, fmt.Errorf("at %s %w%s", at, err, skipAdvice)
	} else if failure.IsOutage(err) {
		return nil, err
	}
	// After any other error Spanner no longer has that version of the catalog, and
	// only what the feed remembers can tell that a column did not exist yet.
	for _, name := range pl.Columns {
		listed := slices.ContainsFunc(c.Columns, func(lc changerecord.Column) bool { return lc.Name == name })
		if err != nil && op != event.Delete && !listed && !t.AddedAfter(name, c.CommitTime) {
			return nil, problem.Fatal("if the column is newer than the change, list it in excludeColumns until the feed has caught up; if not, make the stream watch it"+skipAdvice,
				"the change to %s at %s lacks %s, and Spanner no longer knows whether the table had that column", t.Name, at, name)
		}
	}
	shape, _, err := shapeFor(pl, c.Columns, op)
	return shape, err
}

// shapeFor makes the shape of records that list these columns, and reports
// whether they are just the plan's. The plan lends the declared types, so that a
// row has the same schema in the stream as in its snapshot.
func shapeFor(pl *tableplan.Plan, listed []changerecord.Column, op event.Op) (shape *recordShape, whole bool, err error) {
	shape, planned := &recordShape{listed: listed}, pl.Schema.Columns()
	whole = true
	for _, lc := range slices.SortedStableFunc(slices.Values(listed), func(a, b changerecord.Column) int { return cmp.Compare(a.Ordinal, b.Ordinal) }) {
		i := slices.IndexFunc(planned, func(c avro.Column) bool { return c.Name == lc.Name })
		if _, exists := pl.Info.Column(lc.Name); i < 0 && !lc.Key && (exists || !pl.Table.Wants(lc.Name)) {
			continue // hidden, or not chosen
		}
		c := recordColumn{commitTimestamp: slices.Contains(pl.Info.CommitTimestamps, lc.Name)}
		if c.wire, err = changerecord.ParseType(lc.Type); err != nil {
			return nil, false, err
		}
		c.Column = avro.Column{Name: lc.Name, Type: c.wire.SQL(pl.Dialect), Nullable: !lc.Key || pl.Dialect != dialect.PostgreSQL, Key: lc.Key}
		if i >= 0 && tableplan.Family(planned[i].Type) == tableplan.Family(c.Type) {
			c.Column = planned[i]
		} else {
			whole = false
		}
		shape.columns = append(shape.columns, c)
	}
	columns := make([]avro.Column, len(shape.columns))
	for i, c := range shape.columns {
		columns[i] = c.Column
	}
	if whole && op == event.Delete {
		shape.widened = len(columns) < len(planned)
		shape.columns, columns = widen(shape.columns, planned), planned
	}
	if slices.Equal(columns, planned) {
		shape.Layout = &pl.Layout
		return shape, true, nil
	}
	l, err := tableplan.NewLayout(pl.Table, columns)
	shape.Layout = &l
	return shape, false, err
}

// widen gives a delete all the planned columns, which it leaves NULL.
func widen(listed []recordColumn, planned []avro.Column) []recordColumn {
	columns := make([]recordColumn, len(planned))
	for i, c := range planned {
		columns[i].Column = c
		if j := slices.IndexFunc(listed, func(l recordColumn) bool { return l.Name == c.Name }); j >= 0 {
			columns[i] = listed[j]
		}
	}
	return columns
}

var null = structpb.NewNullValue()

// row returns a mod's row, which is valid until the next call.
func (s *recordShape) row(values changerecord.Values, mod changerecord.Mod, c tableplan.Change) ([]*structpb.Value, error) {
	if err := values.Read(mod); err != nil {
		return nil, err
	}
	if s.buf == nil {
		s.buf = make([]*structpb.Value, len(s.columns))
	}
	for i, column := range s.columns {
		v := null
		if raw, present := values[column.Name]; present && (column.Key || c.Op != event.Delete) {
			var err error
			if v, err = column.wire.Wire(raw, s.buf[i]); err != nil {
				return nil, fmt.Errorf("column %s of %s: %w", column.Name, s.Table.Name, err)
			}
		} else if column.Key || c.Op != event.Delete {
			return nil, problem.Fatal("make the stream watch whole rows"+skipAdvice, "the change to %s at %s lacks column %s, which would look NULL",
				s.Table.Name, c.Time.Format(time.RFC3339Nano), column.Name)
		}
		if column.commitTimestamp && strings.HasPrefix(v.GetStringValue(), pendingTimestamp) {
			v = structpb.NewStringValue(c.Time.UTC().Format(time.RFC3339Nano))
		}
		s.buf[i] = v
	}
	return s.buf, nil
}
