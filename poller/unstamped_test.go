package poller_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// unstampedStack has rows 1 to n-1 from before the table got its timestamp column, and row 0 from after.
// A writer has since given row 2 the zero time.
func unstampedStack(t *testing.T, d databasepb.DatabaseDialect, n int) stack {
	pick := dialect.Dialect(d).Pick
	s := newStack(t, speztest.Config{Dialect: d}, "CREATE TABLE "+items+pick(
		" (ID INT64 NOT NULL, Color STRING(MAX), Name STRING(MAX)) PRIMARY KEY (ID)",
		` ("ID" bigint PRIMARY KEY, "Color" text, "Name" text)`))
	var writes []*spanner.Mutation
	for id := 1; id < n; id++ {
		writes = append(writes, spanner.Insert(items, []string{"ID", "Name"}, []any{id, "old"}))
	}
	s.apply(writes...)
	s.ddl("ALTER TABLE " + items + " ADD COLUMN " + pick(
		"Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)", `"Timestamp" spanner.commit_timestamp`))
	s.apply(spanner.Update(items, []string{"ID", "Timestamp"}, []any{2, time.Time{}}))
	s.put(0, 1, 1, "new")
	return s
}

func TestAFirstReadSendsRowsOlderThanTheTimestampColumn(t *testing.T) {
	readUnstampedRows(t, googleSQL)
}

func TestLongAFirstReadSendsUnstampedRowsInPostgreSQL(t *testing.T) {
	proctest.Long(t)
	readUnstampedRows(t, postgreSQL)
}

func readUnstampedRows(t *testing.T, d databasepb.DatabaseDialect) {
	t.Parallel()
	const rows = 4
	s := unstampedStack(t, d, rows)
	s.ddl("CREATE INDEX by_id ON " + items + dialect.Dialect(d).Pick(" (ID, Timestamp)", ` ("ID", "Timestamp")`))
	for feed, table := range map[string]poller.Table{
		"backfill": {},
		"epoch":    {Start: time.Unix(0, 0)},
		"sorted":   {OrderingLanes: 1},
		"shards":   {OrderingLanes: 1, ShardIndex: "by_id"},
	} {
		rec := &recorder{}
		cfg := s.config(rec)
		table.Name, cfg.Feed = items, feed
		cfg.Tables[0] = table
		s.once(cfg)
		s.once(cfg)
		exactlyOnce(t, rec.all(), rows)
		if feed == "sorted" {
			equal(t, "the last in commit order", column(rec.all(), "ID")[rows-1], "0")
		}

		_, err := s.poller(cfg).Feed().Rewind(t.Context(), time.Time{})
		must(t, err)
		s.once(cfg)
		exactlyOnce(t, rec.all()[rows:], rows)
		equal(t, feed+": rows", fold(t, rec.all()), s.names())
	}
}

func TestAFirstReadInCommitOrderGoesOnAmongUnstampedRows(t *testing.T) {
	t.Parallel()
	const rows = 40
	s := unstampedStack(t, googleSQL, rows)
	var failing atomic.Bool
	rec := &recorder{}
	rec.before = func(context.Context, poller.Batch) error {
		if failing.Load() && rec.len() >= rows/2 {
			return status.Error(codes.PermissionDenied, "no")
		}
		return nil
	}
	cfg := s.config(rec)
	cfg.Tables[0].OrderingLanes, cfg.Tables[0].BatchSize = 1, 5
	s.Inject(speztest.Fault{Match: tagged("spez-scan"), Times: 1, Err: status.Error(codes.ResourceExhausted, "too large to sort")})
	failing.Store(true)
	if err := s.tryOnce(cfg); err == nil || errors.Is(err, poller.ErrRejected) {
		t.Fatal(err)
	}
	failing.Store(false)
	s.apply(item(items, 1, "newer"))
	s.once(cfg)
	equal(t, "rows", fold(t, rec.all()), s.names())
	equal(t, "events", rec.len(), rows+1)
}
