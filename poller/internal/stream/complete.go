package stream

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// A record may lack columns of the row after its change, or of the row before. The row
// before is then read just before the commit, and the records are played forward from
// there. That also serves a row which one transaction changed twice, and so has no version
// in between. Only columns that the stream does not record are read at the commit itself.

// changesPerPart bounds the changes whose reads are made together.
const changesPerPart = 8000

// partial is one row's change, with nil for each value that is yet to be found.
type partial struct {
	record *changerecord.Change
	mod    int
	op     event.Op
	shape  *recordShape
	// version is nil if Spanner no longer has it.
	version       *version
	key           string
	after, before []*structpb.Value
	// base is the read for the row before, and extra the one for unrecorded columns. Either may be nil.
	base, extra *lookup
	approximate bool
}

type rowID struct {
	table *tableplan.Table
	key   string
}

// written is what the records so far have done to a row.
type written struct {
	at      time.Time // of the last of them
	version *version
	values  map[string]*structpb.Value
}

// complete sends some changes and then records, of which some may need reads. It returns
// the changes that must wait for the next record, to be passed in with that.
func (r *Partition) complete(ctx context.Context, changes []*partial, records []changerecord.Record) (held []*partial, err error) {
	for _, rec := range records {
		t := r.tableOf(rec)
		if t == nil {
			// A record of another table holds no rows back, and its position comes with the next.
			if rec.Change != nil && len(changes) > 0 {
				continue
			}
			if err := r.completeAll(ctx, changes); err != nil {
				return nil, err
			}
			changes = nil
			if err := r.note(ctx, rec); err != nil {
				return nil, err
			}
			continue
		}
		more, err := r.partials(ctx, t, rec.Change)
		if err != nil {
			return nil, errors.Join(err, r.completeAll(ctx, changes[:len(changes)-unfinished(changes)]))
		}
		changes = append(changes, more...)
	}
	ready := len(changes) - unfinished(changes)
	return slices.Clone(changes[ready:]), r.completeAll(ctx, changes[:ready])
}

// unfinished counts the changes at the end whose transaction may yet change one of their rows again,
// if that matters: a column that is read at the commit would then be the later change's. Spanner's
// limit of 100 MiB on a commit bounds them.
func unfinished(changes []*partial) (n int) {
	var matters bool
	for _, p := range slices.Backward(changes) {
		if !p.record.CommitTime.Equal(changes[len(changes)-1].record.CommitTime) {
			break
		}
		n, matters = n+1, matters || p.record.Records > 1 && p.shape.plan != nil && len(p.shape.plan.Extra) > 0
	}
	if !matters {
		return 0
	}
	return n
}

func (r *Partition) completeAll(ctx context.Context, changes []*partial) error {
	markRepeats(changes)
	for part := range slices.Chunk(changes, changesPerPart) {
		if err := failure.Bisect(part, func(part []*partial) (bool, error) { return r.completePart(ctx, part) }); err != nil {
			return err
		}
	}
	return nil
}

// markRepeats marks the changes that need a version which no read shows: one in the middle of a transaction.
func markRepeats(changes []*partial) {
	last := map[rowID]*partial{}
	for _, p := range changes {
		id := rowID{p.shape.Table, p.key}
		if earlier := last[id]; earlier != nil && earlier.lacksExtra() && earlier.record.CommitTime.Equal(p.record.CommitTime) {
			earlier.approximate, p.approximate = true, p.before != nil
		}
		last[id] = p
	}
}

// lacksExtra reports whether the row after a change needs a read at its commit.
func (p *partial) lacksExtra() bool {
	for i, c := range p.shape.columns {
		if c.extra && p.after[i] == nil {
			return true
		}
	}
	return false
}

// partials takes from a record all that it has.
func (r *Partition) partials(ctx context.Context, t *tableplan.Table, c *changerecord.Change) ([]*partial, error) {
	op, err := r.operation(c)
	if err = cmp.Or(err, planGone(ctx, t, c)); err != nil {
		return nil, err
	}
	v, err := r.Stream.versionAt(ctx, c.CommitTime)
	var shape *recordShape
	if err == nil {
		shape, err = r.shapeIn(ctx, v, t, c)
	}
	if status.Code(err) == codes.FailedPrecondition { // the record, and today's table, are all that there is to go by
		if v = nil; op == event.Update && !wholeRows(c.CaptureType) {
			shape, err = presentShape(t.Plan(), c)
		} else {
			shape, err = r.shapeOf(ctx, t, c, op)
		}
	}
	if err != nil {
		return nil, err
	}
	changes := make([]*partial, len(c.Mods))
	for i := range c.Mods {
		p := &partial{record: c, mod: i, op: op, shape: shape, version: v, after: make([]*structpb.Value, len(shape.columns))}
		if shape.NeedsBefore(op) {
			p.before = make([]*structpb.Value, len(shape.columns))
		}
		if err := shape.fill(c, i, op, p.after, p.before); err != nil {
			return nil, err
		}
		p.key, changes[i] = string(shape.AppendKey(nil, p.after)), p
	}
	return changes, nil
}

// shapeIn returns the shape of a record under the version of its commit.
func (r *Partition) shapeIn(ctx context.Context, v *version, t *tableplan.Table, c *changerecord.Change) (*recordShape, error) {
	plan, err := v.plan(ctx, t)
	if err != nil {
		return nil, err
	}
	if last := r.planned[t]; last == nil || last.plan != plan || !slices.Equal(last.listed, c.Columns) {
		r.planned[t], err = plannedShape(plan, c)
	}
	return r.planned[t], err
}

// completePart makes the reads for some changes and sends them, unless the rows are too large to hold at once.
func (r *Partition) completePart(ctx context.Context, changes []*partial) (split bool, err error) {
	lookups := planLookups(changes)
	if err := r.readAll(ctx, lookups); errors.Is(err, errTooMuch) && len(changes) > 1 {
		return true, nil
	} else if err != nil {
		return false, err
	}
	first := changes[0].record.CommitTime
	maps.DeleteFunc(r.written, func(_ rowID, w written) bool { return w.at.Before(first) })
	for _, p := range changes {
		if err := r.playForward(p); err != nil {
			return false, err
		}
		what := r.begin(ctx, p.record, p.op)
		what.Before, what.Approximate = p.before, p.approximate
		if err := r.send(ctx, p.shape, p.record, p.mod, p.after, what); err != nil {
			return false, err
		}
	}
	return false, nil
}

// playForward fills in what a change lacks, and notes what it wrote.
func (r *Partition) playForward(p *partial) error {
	id, at := rowID{p.shape.Table, p.key}, p.record.CommitTime
	w := r.written[id]
	if w.values == nil || !w.at.Equal(at) && (!p.playsForward() || w.version != p.version) {
		w.values = map[string]*structpb.Value{}
	}
	var missing string
	fromRead := func(l *lookup, i int) *structpb.Value {
		row := l.rows[p.key]
		if p.approximate = p.approximate || l.latest || row == nil; row != nil {
			return row[i]
		} else if l == p.base && !l.latest {
			missing = p.shape.columns[i].Name
		}
		return null
	}
	for i, c := range p.shape.columns {
		earlier := func() *structpb.Value {
			if v := w.values[c.Name]; v != nil && (!c.extra || w.at.Equal(at)) {
				return v
			}
			return fromRead(p.base, i)
		}
		if p.before != nil && p.before[i] == nil {
			p.before[i] = earlier()
		}
		switch {
		case p.after[i] != nil:
			w.values[c.Name] = p.after[i]
		case c.extra:
			p.after[i] = fromRead(p.extra, i)
			w.values[c.Name] = p.after[i]
		default:
			p.after[i] = earlier()
		}
	}
	if missing != "" {
		return problem.Fatal("set snapshot=true and run `spez rewind --to now`", "the change to %s at %s lacks column %s, and its row cannot be found just before",
			p.shape.Table.Name, at.Format(time.RFC3339Nano), missing)
	}
	r.written[id] = written{at, p.version, w.values}
	return nil
}

// playsForward reports whether the row before a change follows from an earlier read
// and the records since, which holds while the stream sees every change to it.
func (p *partial) playsForward() bool { return p.version != nil && p.version.seesAll }
