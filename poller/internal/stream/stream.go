// Package stream reads a change stream: its partitions, and the snapshot of the rows
// that its tables already held.
package stream

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
)

const (
	// Heartbeat is the shortest interval that Spanner allows.
	Heartbeat = time.Second
	// maxRetention is the longest that any stream keeps its records.
	maxRetention = 31 * 24 * time.Hour
	// retentionMargin keeps a feed that starts at the edge of retention from
	// falling over it before the partitions have been taken.
	retentionMargin = time.Minute
)

// Stream is a change stream. It is safe for concurrent use.
type Stream struct {
	// Name is spelled as the settings spell it.
	Name    string
	Catalog *catalog.Catalog
	// LatestForMissing fills in columns from today's rows once their own version has expired.
	LatestForMissing bool
	// Known is nil unless the feed is of all tables. It then has the IDs of those to send or to pass over.
	Known map[string]bool
	Log   *slog.Logger

	described atomic.Pointer[catalog.Stream] // for its spelling and its partition mode

	mu       sync.Mutex
	versions []*version
	// expiredBefore is the start of the oldest version that Spanner still had when last asked.
	expiredBefore time.Time
}

// Describe returns the stream as it was at a time, or a fatal problem if there was none.
func (s *Stream) Describe(ctx context.Context, at time.Time) (*catalog.Stream, error) {
	info, err := s.Catalog.Stream(ctx, at, s.Name)
	if err != nil {
		return nil, err
	}
	if info == nil {
		return nil, problem.Fatal("run `spez setup`, correct changeStream, or grant the database role SELECT on the stream",
			"change stream %s does not exist in %s", s.Name, s.Catalog.Client.DatabaseName())
	}
	s.described.Store(info)
	return info, nil
}

// known returns the stream as last described.
func (s *Stream) known(ctx context.Context) (*catalog.Stream, error) {
	if info := s.described.Load(); info != nil {
		return info, nil
	}
	return s.Describe(ctx, catalog.Latest)
}

// read reads one partition from start to end, both inclusive. With no token it lists
// the partitions at start, and with no end it reads until the partition ends.
func (s *Stream) read(ctx context.Context, token string, start, end time.Time, silence time.Duration, each func(*spanner.Row) error) error {
	d, err := s.Catalog.Dialect(ctx)
	if err != nil {
		return err
	}
	info, err := s.known(ctx)
	if err != nil {
		return err
	}
	sql := fmt.Sprintf(d.Pick("SELECT ChangeRecord FROM %s(@p1, @p2, @p3, @p4)", "SELECT * FROM %s(@p1, @p2, @p3, @p4, null)"), d.StreamFunction(info.Name, info.Mutable))
	stmt := d.Statement(sql, start.Truncate(time.Microsecond), spanner.NullTime{Time: end, Valid: !end.IsZero()},
		spanner.NullString{StringVal: token, Valid: token != ""}, Heartbeat.Milliseconds())
	open := reading.Request{Tag: "spez-stream", Priority: s.Catalog.Priority}.Query(stmt)
	return reading.Rows(ctx, s.Catalog.Client.Single(), open, silence, each)
}

// outOfRange reports whether a stream query was refused for its start time.
func outOfRange(err error) bool {
	code := status.Code(err)
	return code == codes.OutOfRange || code == codes.InvalidArgument && strings.Contains(err.Error(), "start_timestamp is too far in the past")
}

// Retains reports whether the stream can still be read from a past time.
func (s *Stream) Retains(ctx context.Context, at time.Time) (bool, error) {
	// Spanner's reference does not say that an end may equal the start.
	at = state.Later(at, time.Unix(0, 0)).Truncate(time.Microsecond)
	err := s.read(ctx, "", at, at.Add(time.Microsecond), s.Catalog.Timeout, func(*spanner.Row) error { return nil })
	if outOfRange(err) {
		return false, nil
	}
	return err == nil, err
}

// Earliest returns the first time from which the stream can be read.
func (s *Stream) Earliest(ctx context.Context) (time.Time, error) {
	now, err := s.Catalog.Now(ctx)
	if err != nil {
		return now, err
	}
	first, expiring, err := searchEdge(now, func(at time.Time) (bool, error) { return s.Retains(ctx, at) })
	if expiring {
		s.Log.WarnContext(ctx, "the change stream's oldest records are expiring, so its beginning is taken to be a little later",
			"stream", s.Name, "expiring", first.Format(time.RFC3339Nano), "margin", retentionMargin.String())
		first = first.Add(retentionMargin)
	}
	return first, err
}

// searchEdge finds a stream's first time by asking, since no view says when a stream was
// created. If that time is gone a moment later, it was the moving edge of retention.
func searchEdge(now time.Time, retains func(time.Time) (bool, error)) (first time.Time, expiring bool, err error) {
	first = now
	for gone := now.Add(-maxRetention); first.Sub(gone) > time.Microsecond; {
		mid := gone.Add(first.Sub(gone) / 2).Truncate(time.Microsecond)
		if ok, err := retains(mid); err != nil {
			return first, false, err
		} else if ok {
			first = mid
		} else {
			gone = mid
		}
	}
	ok, err := retains(first)
	return first, err == nil && !ok, err
}

// CheckRetained returns a fatal problem if the stream no longer has, or never had,
// the changes just after a position.
func (s *Stream) CheckRetained(ctx context.Context, position time.Time) error {
	if ok, err := s.Retains(ctx, position); ok || err != nil {
		return err
	}
	first, err := s.Earliest(ctx)
	if err != nil {
		return err
	}
	return problem.Fatal("to send the tables' present rows instead, set snapshot=true and run `spez rewind --to now`; "+
		"to accept the gap, run `spez rewind --to` with its end or a later time",
		"change stream %s has no records from %s to %s, because they expired or it was created later",
		s.Name, position.Format(time.RFC3339Nano), first.Format(time.RFC3339Nano))
}

// Succeed checks that the stream can take over at a position from an old stream, or from
// scans. If it cannot and the old one cannot deliver the span between either, a snapshot is
// the best there is: with snapshot set, Succeed then returns the time to start at instead.
func (s *Stream) Succeed(ctx context.Context, old string, position time.Time, snapshot bool) (earliest time.Time, err error) {
	refusal := s.CheckRetained(ctx, position)
	if _, err := s.Describe(ctx, catalog.Latest); err != nil || !problem.Is(refusal) || !snapshot || old == "" {
		return earliest, cmp.Or(err, refusal)
	}
	switch retained, err := (&Stream{Name: old, Catalog: s.Catalog}).Retains(ctx, position); {
	case retained:
		return earliest, refusal
	case err != nil && !problem.Is(err):
		return earliest, err
	}
	return s.Earliest(ctx)
}
