package poller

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
)

// pendingTimestamp is what the emulator records for a commit timestamp. No such
// column can hold a time in the future, so it is never a real value.
const pendingTimestamp = "9999-12-31T23:59:59"

var operations = map[string]event.Op{"INSERT": event.Insert, "UPDATE": event.Update, "DELETE": event.Delete}

// recordShape turns the mods of records that list the same columns into rows.
// The columns come from the record, because today's table may have others.
type recordShape struct {
	*layout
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
func (r *partitionReader) shapeOf(ctx context.Context, t *table, c *changerecord.Change) (*recordShape, event.Op, error) {
	op, shape := operations[c.ModType], r.shapes[t]
	at := c.CommitTime.Format(time.RFC3339Nano)
	switch {
	case op == "":
		return nil, "", fatalf("upgrade Spez", "change stream %s has a change of kind %q at %s", r.cfg.ChangeStream, c.ModType, at)
	case op != event.Delete && !wholeRows(c.CaptureType):
		return nil, "", fatalf(captureDDL(t.plan.Load().dialect, r.cfg.ChangeStream)+skipAdvice,
			"at %s change stream %s recorded only the columns that a write changed, so the others would look NULL", at, r.cfg.ChangeStream)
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
		r.shapes = map[*table]*recordShape{}
	}
	r.shapes[t] = shape
	return shape, op, nil
}

const skipAdvice = "; then get past those records: set snapshot=true and run `spez rewind --to now`"

func keyColumns(columns []changerecord.Column) []changerecord.Column {
	return slices.DeleteFunc(slices.Clone(columns), func(c changerecord.Column) bool { return !c.Key })
}

// newShape makes the shape of a record that lists new columns.
func (r *partitionReader) newShape(ctx context.Context, t *table, c *changerecord.Change, op event.Op) (*recordShape, error) {
	// Nearly always the record is of the table as last surveyed, and a new
	// partition need not ask again.
	pl := t.plan.Load()
	if shape, whole, err := shapeFor(pl, c.Columns, op); err != nil || whole {
		return shape, err
	}
	ctx, cancel := context.WithTimeout(ctx, r.cfg.sendTimeout())
	defer cancel()
	cat, err := r.catalog(ctx)
	if err != nil {
		return nil, err
	}
	// The table or the stream was altered. Only the first is harmless.
	then, err := r.describe(ctx, t, c.CommitTime)
	if err == nil {
		pl, err = then, r.checkStream(ctx, cat, c.CommitTime, then)
	}
	if isFatal(err) {
		return nil, fmt.Errorf("at %s %w%s", c.CommitTime.Format(time.RFC3339Nano), err, skipAdvice)
	} else if isOutage(err) {
		return nil, err
	}
	// Any other error means that Spanner no longer has that version of the
	// catalog. The record's own columns are then all that there is to go by.
	shape, _, err := shapeFor(pl, c.Columns, op)
	return shape, err
}

// shapeFor makes the shape of records that list these columns, and reports
// whether they are just the plan's. The plan lends the declared types, so that a
// row has the same schema in the stream as in its snapshot.
func shapeFor(pl *plan, listed []changerecord.Column, op event.Op) (shape *recordShape, whole bool, err error) {
	shape, planned := &recordShape{listed: listed}, pl.schema.Columns()
	whole = true
	for _, lc := range slices.SortedStableFunc(slices.Values(listed), func(a, b changerecord.Column) int { return cmp.Compare(a.Ordinal, b.Ordinal) }) {
		i := slices.IndexFunc(planned, func(c avro.Column) bool { return c.Name == lc.Name })
		if _, exists := pl.info.Column(lc.Name); i < 0 && !lc.Key && (exists || !pl.table.wants(lc.Name)) {
			continue // hidden, or not chosen
		}
		c := recordColumn{commitTimestamp: slices.Contains(pl.info.CommitTimestamps, lc.Name)}
		if c.wire, err = changerecord.ParseType(lc.Type); err != nil {
			return nil, false, err
		}
		c.Column = avro.Column{Name: lc.Name, Type: c.wire.SQL(pl.dialect), Nullable: !lc.Key || pl.dialect != dialect.PostgreSQL, Key: lc.Key}
		if i >= 0 && family(planned[i].Type) == family(c.Type) {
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
		shape.layout = &pl.layout
		return shape, true, nil
	}
	l, err := newLayout(pl.table, columns)
	shape.layout = &l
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
func (s *recordShape) row(values changerecord.Values, mod changerecord.Mod, c change) ([]*structpb.Value, error) {
	if err := values.Read(mod); err != nil {
		return nil, err
	}
	if s.buf == nil {
		s.buf = make([]*structpb.Value, len(s.columns))
	}
	for i, column := range s.columns {
		v := null
		if raw, present := values[column.Name]; present && (column.Key || c.op != event.Delete) {
			var err error
			if v, err = column.wire.Wire(raw, s.buf[i]); err != nil {
				return nil, fmt.Errorf("column %s of %s: %w", column.Name, s.table.Name, err)
			}
		} else if column.Key || c.op != event.Delete {
			return nil, fatalf("make the stream watch whole rows"+skipAdvice, "the change to %s at %s lacks column %s, which would look NULL",
				s.table.Name, c.time.Format(time.RFC3339Nano), column.Name)
		}
		if column.commitTimestamp && strings.HasPrefix(v.GetStringValue(), pendingTimestamp) {
			v = structpb.NewStringValue(c.time.UTC().Format(time.RFC3339Nano))
		}
		s.buf[i] = v
	}
	return s.buf, nil
}
