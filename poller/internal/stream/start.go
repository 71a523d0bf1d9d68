package stream

import (
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	// maxRetention is the longest that any stream keeps its records.
	maxRetention = 31 * 24 * time.Hour
	// retentionMargin keeps a feed that starts at the edge of retention from
	// falling over it before the partitions have been taken.
	retentionMargin = time.Minute
	// versionShare is the part of the span of old versions that a feed leaves itself to get under way.
	versionShare = 6
)

// outOfRange reports whether a stream query was refused for its start time.
func outOfRange(err error) bool {
	code := status.Code(err)
	return code == codes.OutOfRange || code == codes.InvalidArgument && strings.Contains(err.Error(), "start_timestamp is too far in the past")
}

// Retains reports whether the stream can still be read from a past time.
func (s *Stream) Retains(ctx context.Context, at time.Time) (bool, error) {
	// Spanner's reference does not say that an end may equal the start.
	at = state.Later(at, time.Unix(0, 0)).Truncate(time.Microsecond)
	for _, err := range s.records(ctx, "", at, at.Add(time.Microsecond), s.Catalog.Timeout) {
		if outOfRange(err) {
			return false, nil
		} else if err != nil {
			return false, err
		}
	}
	return true, nil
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
		"to accept the gap, run `spez rewind --to TIME` with its end or a later time",
		"change stream %s has no records from %s to %s, because they expired or it was created later",
		s.Name, position.Format(time.RFC3339Nano), first.Format(time.RFC3339Nano))
}

// Beginning returns the first time from which the stream gives the tables' rows exactly. If its
// records lack columns, that takes the database's old versions too, which seldom reach as far back.
func (s *Stream) Beginning(ctx context.Context, tables tableplan.Tables) (time.Time, error) {
	first, err := s.Earliest(ctx)
	if err != nil {
		return first, err
	}
	exact, err := s.firstExact(ctx, tables, first)
	if err == nil && exact.After(first) {
		s.Log.WarnContext(ctx, "the change stream's older records lack columns that Spanner no longer has, so the feed starts after them",
			"stream", s.Name, "oldest", first.Format(time.RFC3339Nano), "start", exact.Format(time.RFC3339Nano),
			"fix", "set snapshot=true to send the tables' present rows too")
	}
	return exact, err
}

// CheckStart returns a fatal problem unless the stream gives the tables' rows exactly from a time on.
func (s *Stream) CheckStart(ctx context.Context, tables tableplan.Tables, start time.Time) error {
	if err := s.CheckRetained(ctx, start); err != nil {
		return err
	}
	exact, err := s.firstExact(ctx, tables, start)
	if err != nil || exact.Equal(start) {
		return err
	}
	return problem.Fatal("give startingTimestamp or `spez rewind --to TIME` a time from "+
		exact.Format(time.RFC3339Nano)+" on; "+
		"or set missingColumns=latest to fill them in from today's rows; a longer version_retention_period prevents this",
		"the records of change stream %s lack columns, and Spanner no longer has the rows as they were at %s",
		s.Name, start.Format(time.RFC3339Nano))
}

// firstExact returns from, unless the records after it need versions that have expired. It then
// returns a time a little after the oldest version.
func (s *Stream) firstExact(ctx context.Context, tables tableplan.Tables, from time.Time) (time.Time, error) {
	hasVersion := func(at time.Time) (bool, error) {
		if at.Before(from) {
			return false, nil // the database may be no older
		}
		_, _, err := s.Catalog.Version(ctx, at)
		if status.Code(err) == codes.FailedPrecondition {
			return false, nil
		}
		return err == nil, err
	}
	if s.LatestForMissing {
		return from, nil
	}
	if kept, err := hasVersion(from); kept || err != nil {
		return from, err
	}
	if needed, err := s.needsVersions(ctx, tables); !needed || err != nil {
		return from, err
	}
	now, err := s.Catalog.Now(ctx)
	if err != nil {
		return from, err
	}
	oldest, expiring, err := searchEdge(now, hasVersion)
	if expiring {
		oldest = oldest.Add(now.Sub(oldest) / versionShare).Truncate(time.Microsecond)
	}
	return oldest, err
}

// needsVersions reports whether the stream's records lack something that a table sends.
func (s *Stream) needsVersions(ctx context.Context, tables tableplan.Tables) (bool, error) {
	info, err := s.known(ctx)
	if err != nil {
		return false, err
	}
	for _, t := range tables {
		plan := t.Plan()
		if plan == nil {
			plan, err = t.Describe(ctx, catalog.Latest)
		}
		switch {
		case problem.Is(err): // a run reports it, unless the table is one that may go
			err = nil
		case err != nil:
			return false, err
		case NeedsReads(info.CaptureType, plan):
			return true, nil
		}
	}
	return false, nil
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
