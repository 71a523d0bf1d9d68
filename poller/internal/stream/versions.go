package stream

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/tableplan"
)

// keptVersions bounds the versions that a stream remembers. Partitions are seldom far apart.
const keptVersions = 8

// version is the source's schema over a span in which it did not change. A record that
// has only some columns does not show which others its table had, so this must.
type version struct {
	from time.Time
	// until is the last time at which it is known to have held, and so the last to expire.
	until atomic.Pointer[time.Time]
	// seesAll is set if the stream recorded every change to the columns that it watched.
	seesAll bool

	mu    sync.Mutex
	plans map[*tableplan.Table]*tableplan.Plan
}

// versionAt returns the version that held at a commit. If Spanner does not date its
// schema, a version is known for that one moment.
func (s *Stream) versionAt(ctx context.Context, at time.Time) (*version, error) {
	s.mu.Lock()
	defer s.mu.Unlock() // one partition asks for all that wait
	if i := slices.IndexFunc(s.versions, func(v *version) bool { return !at.Before(v.from) && !at.After(*v.until.Load()) }); i >= 0 {
		return s.versions[i], nil
	} else if at.Before(s.expiredBefore) {
		return nil, errExpired
	}
	// The present version is the likely one, and asking for it covers the commits to come in a backlog.
	from, until, err := s.Catalog.Version(ctx, catalog.Latest)
	for err == nil && from.After(at) {
		later := from
		if from, until, err = s.Catalog.Version(ctx, later.Add(-time.Microsecond)); status.Code(err) == codes.FailedPrecondition {
			s.expiredBefore = later
		}
	}
	if err != nil {
		return nil, err
	} else if from.IsZero() || until.Before(at) {
		from, until = at, at
	}
	if i := slices.IndexFunc(s.versions, func(v *version) bool { return v.from.Equal(from) }); i >= 0 {
		s.versions[i].until.Store(&until)
		return s.versions[i], nil
	}
	info, err := s.Describe(ctx, until)
	if err != nil {
		return nil, err
	}
	v := &version{from: from, seesAll: len(info.Exclusions)+len(info.OtherOptions) == 0, plans: map[*tableplan.Table]*tableplan.Plan{}}
	v.until.Store(&until)
	s.versions = append(s.versions[max(0, len(s.versions)+1-keptVersions):], v)
	return v, nil
}

// plan plans a table as it was in the version.
func (v *version) plan(ctx context.Context, t *tableplan.Table) (_ *tableplan.Plan, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.plans[t] == nil {
		v.plans[t], err = t.Describe(ctx, *v.until.Load())
	}
	return v.plans[t], err
}
