package stream

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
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
type recordShape struct {
	*tableplan.Layout
	// plan reads the shape's columns from the table. It is nil if they come from the
	// record alone, because no version of the table is known to have had them.
	plan    *tableplan.Plan
	listed  []changerecord.Column
	columns []recordColumn
	// after and before are reused from one mod to the next.
	after, before []*structpb.Value
	// raw has the last mod's text for each column, or none. places finds a column by name.
	raw    []changerecord.JSON
	places map[string]int
	// widened is set if it has more columns than are listed.
	widened bool
	// withheld is what [tableplan.Table.Withheld] said for the record that it was made from.
	withheld []string
}

type recordColumn struct {
	avro.Column
	// wire is the zero Type for a column that is not listed.
	wire changerecord.Type
	// commitTimestamp is set for a column that takes them, and extra for one that the stream never records.
	commitTimestamp, extra bool
}

func (r *Partition) operation(c *changerecord.Change) (event.Op, error) {
	op := operations[c.ModType]
	if op == "" || !wholeRows(c.CaptureType) && c.CaptureType != "NEW_VALUES" && c.CaptureType != "OLD_AND_NEW_VALUES" {
		return "", problem.Fatal("upgrade Spez", "change stream %s has a change of kind %q and capture type %q at %s",
			r.Stream.Name, c.ModType, c.CaptureType, c.CommitTime.Format(time.RFC3339Nano))
	}
	return op, nil
}

// shapeOf returns the shape of a record that should have a whole row, or is a delete. The
// columns come from the record, because today's table may have others.
func (r *Partition) shapeOf(ctx context.Context, t *tableplan.Table, c *changerecord.Change, op event.Op) (_ *recordShape, err error) {
	withheld := t.Withheld(c.CommitTime)
	switch shape := r.shapes[t]; {
	case shape != nil && !shape.widened && slices.Equal(shape.listed, c.Columns) &&
		slices.Equal(shape.withheld, withheld):
	case shape != nil && op == event.Delete && !shape.NeedsBefore(op) && slices.Equal(keyColumns(shape.listed), keyColumns(c.Columns)):
		// A delete need list no more than its key.
	default:
		if r.shapes[t], err = r.newShape(ctx, t, c, op); err == nil {
			r.shapes[t].withheld = withheld
		}
	}
	return r.shapes[t], err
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
	if shape, whole, err := shapeFor(pl, c, op); whole {
		return shape, err
	}
	// The table or the stream was altered.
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
		if err == nil || op == event.Delete || listed || t.AddedAfter(name, c.CommitTime) {
			continue
		} else if r.Stream.LatestForMissing || slices.Contains(pl.Extra, name) {
			return presentShape(pl, c)
		}
		return nil, problem.Fatal("if the column is newer than the change, list it in excludeColumns until the feed has caught up; "+
			"or set missingColumns=latest to fill it in from today's rows; or make the stream watch it"+skipAdvice,
			"the change to %s at %s lacks %s, and Spanner no longer knows whether the table had that column", t.Name, at, name)
	}
	if err == nil && len(pl.Extra) > 0 {
		return plannedShape(pl, c)
	}
	shape, _, err := shapeFor(pl, c, op)
	return shape, err
}

// plannedShape returns the shape that has just the plan's columns, whichever of them are listed.
func plannedShape(pl *tableplan.Plan, change *changerecord.Change) (_ *recordShape, err error) {
	listed := change.Columns
	shape := &recordShape{Layout: &pl.Layout, plan: pl, listed: listed}
	for _, planned := range pl.Read {
		c := recordColumn{Column: planned, commitTimestamp: slices.Contains(pl.Info.CommitTimestamps, planned.Name), extra: slices.Contains(pl.Extra, planned.Name)}
		i := slices.IndexFunc(listed, func(lc changerecord.Column) bool { return lc.Name == c.Name })
		if i < 0 || !listed[i].Key && pl.Supersedes(c.Name, change.CommitTime) {
			shape.widened = true
		} else if c.wire, err = changerecord.ParseType(listed[i].Type); err != nil {
			return nil, err
		}
		shape.columns = append(shape.columns, c)
	}
	return shape, nil
}

// presentShape is plannedShape for a record whose own version of the table has expired. It refuses
// a value whose column has another type now: bytes would pass for text, or text be decoded as base64.
func presentShape(pl *tableplan.Plan, change *changerecord.Change) (*recordShape, error) {
	shape, err := plannedShape(pl, change)
	if err != nil {
		return nil, err
	}
	for _, c := range shape.columns {
		if then := c.wire.SQL(pl.Dialect); c.wire.Code != "" && tableplan.Family(then) != tableplan.Family(c.Type) {
			return nil, problem.Fatal("raise version_retention_period for the next time"+skipAdvice,
				"the change to %s at %s has column %s as %s, which is now %s, and its version has expired",
				pl.Table.Name, change.CommitTime.Format(time.RFC3339Nano), c.Name, then, c.Type)
		}
	}
	return shape, nil
}

// shapeFor makes the shape of records that list the same columns as one, and reports
// whether they are just the plan's. The plan lends the declared types, so that a
// row has the same schema in the stream as in its snapshot.
func shapeFor(
	pl *tableplan.Plan, change *changerecord.Change, op event.Op,
) (shape *recordShape, whole bool, err error) {
	listed, planned := change.Columns, pl.Read
	shape, whole = &recordShape{listed: listed}, true
	for _, lc := range slices.SortedStableFunc(slices.Values(listed), func(a, b changerecord.Column) int { return cmp.Compare(a.Ordinal, b.Ordinal) }) {
		i := slices.IndexFunc(planned, func(c avro.Column) bool { return c.Name == lc.Name })
		_, exists := pl.Info.Column(lc.Name)
		leftOut := exists && !slices.Contains(pl.Unrecorded, lc.Name) || !pl.Table.Wants(lc.Name, change.CommitTime)
		if i < 0 && !lc.Key && leftOut {
			continue // hidden, or not chosen
		} else if !lc.Key && pl.Supersedes(lc.Name, change.CommitTime) {
			whole = false
			continue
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
	if whole && op == event.Delete || slices.Equal(columns, planned) {
		shape, err = plannedShape(pl, change)
		return shape, true, err
	}
	l, err := tableplan.NewLayout(pl.Table, columns, pl.Unsent)
	shape.Layout = &l
	return shape, false, err
}

var null = structpb.NewNullValue()

// fill sets after, and before unless that is nil, to the values that a mod has, and
// the others to nil. It may overwrite the values that they held.
func (s *recordShape) fill(c *changerecord.Change, mod int, op event.Op, after, before []*structpb.Value) error {
	if err := s.read(c.Mods[mod].Keys, c.Mods[mod].NewValues, c.CommitTime, after); err != nil {
		return err
	}
	if before != nil {
		if err := s.read(c.Mods[mod].Keys, c.Mods[mod].OldValues, time.Time{}, before); err != nil {
			return err
		}
	}
	for i := range s.columns {
		switch key := s.columns[i].Key; {
		case key && after[i] == nil:
			return problem.Fatal("upgrade Spez", "the change to %s at %s lacks key column %s", s.Table.Name, c.CommitTime.Format(time.RFC3339Nano), s.columns[i].Name)
		case op == event.Delete && !key:
			after[i] = null
		case before == nil:
		case key, before[i] == nil && c.CaptureType == newRowAndOldValues && after[i] != nil:
			before[i] = proto.CloneOf(after[i]) // old values are given only for what was written
		}
	}
	return nil
}

func (s *recordShape) read(keys, values changerecord.JSON, committed time.Time, row []*structpb.Value) (err error) {
	if err := s.split(keys, values); err != nil {
		return err
	}
	for i, raw := range s.raw {
		column := &s.columns[i]
		if raw == "" || column.wire.Code == "" {
			row[i] = nil
		} else if row[i], err = column.wire.Wire(raw, row[i]); err != nil {
			return fmt.Errorf("column %s of %s: %w", column.Name, s.Table.Name, err)
		} else if column.commitTimestamp && !committed.IsZero() && strings.HasPrefix(row[i].GetStringValue(), pendingTimestamp) {
			row[i] = structpb.NewStringValue(committed.UTC().Format(time.RFC3339Nano))
		}
	}
	return nil
}

// split sets raw to the values of a mod's two objects.
func (s *recordShape) split(keys, values changerecord.JSON) error {
	if s.raw == nil {
		s.raw, s.places = make([]changerecord.JSON, len(s.columns)), make(map[string]int, len(s.columns))
		for i, c := range s.columns {
			s.places[c.Name] = i
		}
	}
	clear(s.raw)
	set := func(name string, value changerecord.JSON) {
		if i, wanted := s.places[name]; wanted {
			s.raw[i] = value
		}
	}
	return cmp.Or(keys.Members(set), values.Members(set))
}
