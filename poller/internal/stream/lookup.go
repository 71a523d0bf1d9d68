package stream

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	parallelLookups = 32
	rowsPerRead     = 1000
	// lookupBytes bounds the rows that a partition holds for the changes that share reads.
	lookupBytes = 8 << 20
)

var (
	errTooMuch = errors.New("the rows are too large to hold at once")
	errExpired = status.Error(codes.FailedPrecondition, "the version has expired")
)

// lookup is one read of some rows of a table.
type lookup struct {
	shape *recordShape
	at    time.Time
	// rows has an entry for each key to read. Afterwards it is nil for a row that was not there.
	rows map[string][]*structpb.Value
	// expired is set if not even the schema of that time is known, and latest if today's rows stand in.
	expired, latest bool
}

// planLookups gives each change the reads that it needs, and returns them all.
func planLookups(changes []*partial) (all []*lookup) {
	type when struct {
		layout *tableplan.Layout
		at     int64
	}
	byTime, starts := map[when][]*lookup{}, map[*version]time.Time{}
	add := func(p *partial, at time.Time) *lookup {
		w := when{p.shape.Layout, at.UnixNano()}
		for _, l := range byTime[w] { // only the last has room
			if _, has := l.rows[p.key]; has || len(l.rows) < rowsPerRead {
				l.rows[p.key] = nil
				return l
			}
		}
		l := &lookup{shape: p.shape, at: at, expired: p.version == nil, rows: map[string][]*structpb.Value{p.key: nil}}
		byTime[w], all = append(byTime[w], l), append(all, l)
		return l
	}
	for _, p := range changes {
		commit := p.record.CommitTime
		if starts[p.version].IsZero() {
			starts[p.version] = commit
		}
		var base, extraBefore bool
		for i, c := range p.shape.columns {
			lacksBefore := p.before != nil && p.before[i] == nil
			base, extraBefore = base || lacksBefore || p.after[i] == nil && !c.extra, extraBefore || lacksBefore && c.extra
		}
		if from := commit; base {
			if p.playsForward() && !extraBefore {
				from = starts[p.version]
			}
			p.base = add(p, from.Add(-time.Nanosecond))
		}
		if p.lacksExtra() {
			p.extra = add(p, commit)
		}
	}
	return all
}

func (r *Partition) readAll(ctx context.Context, lookups []*lookup) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLookups)
	var bytes atomic.Int64
	// One change needs two reads of one row at most, and must pass whatever their size.
	bounded := len(lookups) > 2 || slices.ContainsFunc(lookups, func(l *lookup) bool { return len(l.rows) > 1 })
	for _, l := range lookups {
		group.Go(func() error {
			return r.lookUp(ctx, l, func(size int) bool { return bytes.Add(int64(size)) <= lookupBytes || !bounded })
		})
	}
	return group.Wait()
}

func (r *Partition) lookUp(ctx context.Context, l *lookup, fits func(bytes int) bool) error {
	t, err := l.shape.Table, errExpired
	if !l.expired {
		err = l.read(ctx, l.shape.plan, l.at, fits)
	}
	if status.Code(err) == codes.FailedPrecondition && r.Stream.LatestForMissing {
		l.latest, err = true, l.readLatest(ctx, fits)
	} else if status.Code(err) == codes.FailedPrecondition {
		return problem.Fatal("set missingColumns=latest to fill them in from today's rows, in events marked spez_approximate; or set snapshot=true and run "+
			"`spez rewind --to now`; a longer version_retention_period prevents this",
			"changes to %s at %s lack columns, and Spanner no longer has the rows as they were then", t.Name, l.at.Format(time.RFC3339))
	}
	if status.Code(err) == codes.PermissionDenied {
		err = problem.New("grant this account the right to read the table, or read a stream whose value_capture_type is NEW_ROW_AND_OLD_VALUES",
			"change stream %s lacks columns of table %s, which this account may not read", r.Stream.Name, t.Name)
	}
	if err != nil {
		return &reading.TableError{Table: t.ID, Err: err}
	}
	return nil
}

// readLatest reads today's rows, and gives NULL for a column that they no longer have.
func (l *lookup) readLatest(ctx context.Context, fits func(bytes int) bool) error {
	plan := l.shape.Table.Plan()
	for key := range l.rows {
		if l.rows[key] = nil; len(plan.Info.Key) > 0 && plan.KeyParts([]byte(key)) == nil {
			return nil // the table now has another key
		}
	}
	err := l.read(ctx, plan, catalog.Latest, fits)
	for key, today := range l.rows {
		if today == nil {
			continue
		}
		l.rows[key] = slices.Repeat([]*structpb.Value{null}, len(l.shape.columns))
		for i, c := range l.shape.columns {
			if j := slices.Index(plan.Columns, c.Name); j >= 0 {
				l.rows[key][i] = today[j]
			}
		}
	}
	return err
}

func (l *lookup) read(ctx context.Context, plan *tableplan.Plan, at time.Time, fits func(bytes int) bool) error {
	cat := plan.Table.Catalog
	for keys := range slices.Chunk(slices.Sorted(maps.Keys(l.rows)), plan.KeysPerRead(rowsPerRead)) {
		open := reading.Request{Tag: "spez-lookup", Priority: cat.Priority}.AtKeys(plan, keys)
		err := reading.Rows(ctx, cat.Client.Single().WithTimestampBound(catalog.Bound(at)), open, cat.Timeout, func(found *spanner.Row) error {
			row := reading.Values(nil, found)
			if !fits(proto.Size(&structpb.ListValue{Values: row})) {
				return errTooMuch
			}
			l.rows[string(plan.AppendKey(nil, row))] = row
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
