// Package stream reads a change stream: its partitions, and the snapshot of the rows
// that its tables already held.
package stream

import (
	"context"
	"fmt"
	"iter"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
)

// Heartbeat is the shortest interval that Spanner allows.
const Heartbeat = time.Second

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

// records yields a partition's records from start to end, both inclusive, or an error that ends them. With
// no token it lists the partitions at start, and with no end it reads until the partition ends.
func (s *Stream) records(ctx context.Context, token string, start, end time.Time, silence time.Duration) iter.Seq2[changerecord.Record, error] {
	return func(yield func(changerecord.Record, error) bool) {
		open, err := s.query(ctx, token, start, end)
		if err != nil {
			yield(changerecord.Record{}, err)
			return
		}
		for row, err := range reading.All(ctx, s.Catalog.Client.Single(), open, silence) {
			var records []changerecord.Record
			if err == nil {
				records, err = changerecord.Decode(row.ColumnType(0), row.ColumnValue(0))
			}
			if err != nil {
				yield(changerecord.Record{}, err)
				return
			}
			for _, rec := range records {
				if !yield(rec, nil) {
					return
				}
			}
		}
	}
}

func (s *Stream) query(ctx context.Context, token string, start, end time.Time) (reading.Opener, error) {
	d, err := s.Catalog.Dialect(ctx)
	if err != nil {
		return nil, err
	}
	info, err := s.known(ctx)
	if err != nil {
		return nil, err
	}
	sql := d.Pick("SELECT ChangeRecord FROM %s(@p1, @p2, @p3, @p4)", "SELECT * FROM %s(@p1, @p2, @p3, @p4, null)")
	stmt := d.Statement(fmt.Sprintf(sql, d.StreamFunction(info.Name, info.Mutable)),
		start.Truncate(time.Microsecond), spanner.NullTime{Time: end, Valid: !end.IsZero()},
		spanner.NullString{StringVal: token, Valid: token != ""}, Heartbeat.Milliseconds())
	return reading.Request{Tag: "spez-stream", Priority: s.Catalog.Priority}.Query(stmt), nil
}
