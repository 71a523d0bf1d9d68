package poller_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/civil"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func TestLongLargeCommitsArriveOnceEach(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{before: func(_ context.Context, b poller.Batch) error {
		if len(b.Events) > 200 || b.OrderingKey != event.OrderingKey(items, b.Events[0].Lane(16)) {
			t.Errorf("a batch has %d events and ordering key %q", len(b.Events), b.OrderingKey)
		}
		return nil
	}}
	s.put(0, 5000, 500, "backfilled")
	s.once(s.config(rec))
	s.put(5000, 10_000, 500, "scanned")
	s.once(s.config(rec))
	exactlyOnce(t, rec.all(), 10_000)
	s.once(s.config(rec))
	equal(t, "events after a further run", rec.len(), 10_000)
}

func TestStartingPoint(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	first := s.put(0, 1, 1, "a")
	s.put(1, 2, 1, "b")
	for feed, c := range map[string]struct {
		table poller.Table
		want  []string
	}{
		"beginning":   {poller.Table{}, []string{"0", "1"}},
		"long-ago":    {poller.Table{Start: time.Date(2019, 3, 6, 1, 29, 25, 5e8, time.UTC)}, []string{"0", "1"}},
		"at-commit":   {poller.Table{Start: first}, []string{"1"}},
		"just-before": {poller.Table{Start: first.Add(-time.Nanosecond)}, []string{"0", "1"}},
		"now":         {poller.Table{StartNow: true}, nil},
		"future":      {poller.Table{Start: first.Add(time.Hour)}, nil},
	} {
		rec := &recorder{}
		cfg := s.config(rec)
		c.table.Name, cfg.Feed = items, feed
		cfg.Tables[0] = c.table
		s.once(cfg)
		equal(t, feed, slices.Sorted(slices.Values(column(rec.all(), "ID"))), c.want)
	}
}

// breakAfterOne cuts the next reads with the tag short after one message of rows.
func breakAfterOne(s stack, tag string, times int) (remove func()) {
	return s.Inject(speztest.Fault{Match: tagged(tag), After: 1, Times: times, Err: status.Error(codes.DeadlineExceeded, "cut")})
}

// Each row here is so large that a message holds only one, so the scan resumes
// after every key in turn.
func TestLongResumesAfterAnyKey(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	null, day := spanner.NullString{}, civil.Date{Year: 2020, Month: 1, Day: 2}
	for name, c := range map[string]struct {
		columns, key string
		rows         [][]any
	}{
		"null and descending": {"`Order` STRING(MAX), `Group` INT64", "`Order` DESC, `Group`", [][]any{
			{null, nil}, {null, 1}, {"", nil}, {"a", nil}, {"a", -1}, {"a", 10}, {"a", 9}, {"é'`\"", 0}, {strings.Repeat("k", 8000), 0}}},
		"floats": {"`Order` FLOAT64, `Group` FLOAT64", "`Group`, `Order` DESC", [][]any{
			{nil, nil}, {math.NaN(), nil}, {1.5, nil}, {nil, math.NaN()}, {math.NaN(), math.NaN()}, {math.Inf(-1), math.NaN()}, {0.1, math.Inf(-1)}, {math.Inf(1), 2.0}, {0.1, 2.0}}},
		"bytes and bools": {"`Order` BYTES(MAX), `Group` BOOL", "`Order`, `Group` DESC", [][]any{
			{[]byte{}, true}, {[]byte{0}, true}, {[]byte{0}, false}, {[]byte{0}, nil}, {[]byte{0xff}, true}, {[]byte{0x7f, 0}, true}}},
		"numbers and dates": {"`Order` NUMERIC, `Group` DATE", "`Order`, `Group`", [][]any{
			{big.NewRat(-1, 2), day}, {big.NewRat(9, 1), day}, {big.NewRat(10, 1), day}, {big.NewRat(10, 1), day.AddDays(1)}}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStack(t, speztest.Config{}, fmt.Sprintf("CREATE TABLE `Select` (%s, ID INT64, `Select` STRING(MAX), "+
				"Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (%s)", c.columns, c.key))
			var mutations []*spanner.Mutation
			for i, key := range c.rows {
				mutations = append(mutations, spanner.Insert("Select", []string{"Order", "Group", "ID", "Select", "Timestamp"},
					append(key, i, strings.Repeat("x", 1<<20-20_000), spanner.CommitTimestamp)))
			}
			ts := s.apply(mutations...)
			for tag, start := range map[string]time.Time{"spez-backfill": {}, "spez-scan": ts.Add(-time.Second)} {
				var reads atomic.Int32
				s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
					if tagged(tag)(c) {
						reads.Add(1)
					}
					return false
				}})
				mend := breakAfterOne(s, tag, len(c.rows))
				rec := &recorder{}
				cfg := s.config(rec, "select")
				cfg.Feed, cfg.Tables[0].Start, cfg.Tables[0].Format = tag, start, event.Binary
				s.once(cfg)
				mend()
				exactlyOnce(t, rec.all(), len(c.rows))
				if int(reads.Load()) < len(c.rows) {
					t.Errorf("%s took %d reads for %d rows, so it did not resume after each", tag, reads.Load(), len(c.rows))
				}
			}
		})
	}
}

func TestABackfillReadsLittleUntilItsDestinationTakesRows(t *testing.T) {
	t.Parallel()
	const batch, firstRead = 5, 10
	s := itemsStack(t, googleSQL)
	var refusals, taken, limited atomic.Int32
	s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if req, ok := c.Request.(*spannerpb.ReadRequest); ok && tagged("spez-backfill")(c) && taken.Load() == 0 {
			if limited.Add(1); req.Limit != firstRead {
				t.Errorf("a read had the limit %d before any row was taken", req.Limit)
			}
		}
		return false
	}})
	for _, rows := range []int{firstRead, firstRead + 1, 4 * firstRead} {
		s.put(0, rows, rows, "a")
		rec := &recorder{before: func(context.Context, poller.Batch) error {
			if refusals.Add(1) <= 2 {
				return status.Error(codes.Unavailable, "away")
			}
			taken.Add(1)
			return nil
		}}
		cfg := s.config(rec)
		cfg.Feed, cfg.Tables[0].BatchSize = fmt.Sprint("rows", rows), batch
		s.once(cfg)
		exactlyOnce(t, rec.all(), rows)
	}
	equal(t, "the table was read again after a refusal", limited.Load() > 1, true)
}

func TestResumesInsideACommit(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		s := itemsStack(t, d)
		rec := &recorder{}
		cfg := s.config(rec)
		cfg.Tables[0].OrderingLanes = 1
		s.put(500, 1000, 250, "early")
		s.put(0, 500, 250, "late")
		breakAfterOne(s, "spez-scan", 6)
		s.once(cfg)
		exactlyOnce(t, rec.all(), 1000)
		if !slices.IsSortedFunc(rec.all(), func(a, b seen) int { return a.CommitTime.Compare(b.CommitTime) }) {
			t.Error("one lane did not keep commit order")
		}
	})
}

func TestWindowTooLargeToSort(t *testing.T) {
	t.Parallel()
	for _, lanes := range []int{16, 1} {
		s := itemsStack(t, googleSQL)
		start := s.put(0, 1, 1, "first").Add(-time.Second)
		for id := 7; id > 0; id-- {
			s.put(id, id+1, 1, "next")
		}
		s.Inject(speztest.Fault{Times: 2, Err: status.Error(codes.ResourceExhausted, "too much to sort"), Match: func(c speztest.Call) bool {
			req, ok := c.Request.(*spannerpb.ExecuteSqlRequest)
			return ok && tagged("spez-scan")(c) && strings.Contains(req.Sql, "ORDER BY")
		}})
		rec := &recorder{}
		cfg := s.config(rec)
		cfg.Tables[0].Start, cfg.Tables[0].OrderingLanes = start, lanes
		s.once(cfg)
		exactlyOnce(t, rec.all(), 8)
		if lanes == 1 {
			equal(t, "order", column(rec.all(), "ID"), []string{"0", "7", "6", "5", "4", "3", "2", "1"})
		}
	}
}

func TestSchemaChangesNeedNoRestart(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		s := itemsStack(t, d)
		rec := &recorder{}
		s.start(s.config(rec))
		write := func(id int, column string, value any) seen {
			s.apply(spanner.Insert(items, []string{"ID", column, "Timestamp"}, []any{id, value, spanner.CommitTimestamp}))
			rec.await(t, id+1)
			e := rec.all()[id]
			delete(e.row, "Timestamp")
			return e
		}
		steps := [][]string{
			{"ADD COLUMN Size INT64", "DROP COLUMN Color", "ALTER COLUMN Name BYTES(MAX)"},
			{`ADD COLUMN "Size" bigint`, `DROP COLUMN "Color"`, `ALTER COLUMN "Name" TYPE bytea`},
		}[d-googleSQL]
		schemas := map[string]bool{write(0, "Name", "a").SchemaName: true}
		for i, c := range []struct {
			column string
			value  any
			want   string
		}{{"Size", 42, "42"}, {"Name", "b", "b"}, {"Name", []byte{0xff}, "/w=="}} {
			s.ddl("ALTER TABLE " + items + " " + steps[i])
			e := write(i+1, c.column, c.value)
			equal(t, steps[i], e.row, map[string]string{"ID": strconv.Itoa(i + 1), c.column: c.want})
			schemas[e.SchemaName] = true
		}
		equal(t, "distinct schemas", len(schemas), 4)
	})
}

func TestAwkwardTables(t *testing.T) {
	t.Parallel()
	const ts = "Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)"
	s := newStack(t, speztest.Config{},
		"CREATE SCHEMA sales",
		"CREATE TABLE sales.`Order` (ID INT64, `Order` STRING(MAX), "+ts+") PRIMARY KEY (ID)",
		"CREATE TABLE `Order` (ID INT64, Body STRING(MAX), Secret STRING(MAX) HIDDEN, Words TOKENLIST AS (TOKENIZE_FULLTEXT(Body)) HIDDEN, "+
			"Twice INT64 AS (ID * 2), "+ts+") PRIMARY KEY (ID)",
		"CREATE TABLE Line (ID INT64, N INT64, Card STRING(MAX), Price INT64, "+ts+") PRIMARY KEY (ID, N), INTERLEAVE IN PARENT `Order`",
		"CREATE TABLE Singleton (Value INT64, "+ts+") PRIMARY KEY ()")
	now := spanner.CommitTimestamp
	s.apply(
		spanner.Insert("sales.Order", []string{"ID", "Order", "Timestamp"}, []any{1, "x", now}),
		spanner.Insert("Order", []string{"ID", "Body", "Secret", "Timestamp"}, []any{2, "y", "z", now}),
		spanner.Insert("Line", []string{"ID", "N", "Card", "Price", "Timestamp"}, []any{2, 1, "4111", 5, now}),
		spanner.Insert("Singleton", []string{"Value", "Timestamp"}, []any{9, now}))
	rec := &recorder{}
	cfg := s.config(rec, "sales.Order", "Order", "Line", "Singleton")
	cfg.Tables[0].ExcludeColumns, cfg.Tables[1].ExcludeColumns = []string{"timestamp"}, []string{"Timestamp"}
	cfg.Tables[2].IncludeColumns, cfg.Tables[3].IncludeColumns = []string{"price"}, []string{"Value"}
	s.once(cfg)
	got := map[string]map[string]string{}
	for _, e := range rec.all() {
		got[e.Table] = e.row
	}
	equal(t, "events", rec.len(), 4)
	equal(t, "rows", got, map[string]map[string]string{
		"sales.Order": {"ID": "1", "Order": "x"},
		"Order":       {"ID": "2", "Body": "y", "Twice": "4"},
		"Line":        {"ID": "2", "N": "1", "Price": "5"},
		"Singleton":   {"Value": "9"},
	})
}

func TestPostgreSQLNamedSchema(t *testing.T) {
	t.Parallel()
	s := newStack(t, speztest.Config{Dialect: postgreSQL}, "CREATE SCHEMA sales", itemsDDL(postgreSQL, `sales."order"`), itemsDDL(postgreSQL, `"order"`))
	s.apply(item("sales.order", 0, "sold"), item("order", 1, "other"))
	rec := &recorder{}
	s.once(s.config(rec, "sales.order"))
	s.apply(item("sales.order", 2, "sold too"))
	s.once(s.config(rec, "sales.order"))
	equal(t, "names", column(rec.all(), "Name"), []string{"sold", "sold too"})
}

func TestOutagesAreWaitedOut(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.put(0, 600, 200, "a")
	var failures atomic.Int32
	rec := &recorder{before: func(context.Context, poller.Batch) error {
		if failures.Add(1) <= 8 {
			return errors.New("the sink is down")
		}
		return nil
	}}
	down := status.Error(codes.DeadlineExceeded, "down")
	for _, tag := range []string{"spez-catalog", "spez-state", "spez-backfill"} {
		s.Inject(speztest.Fault{Match: tagged(tag), Times: 2, Err: down})
	}
	s.Inject(speztest.Fault{Method: "Commit", Times: 3, DropReply: true})
	s.once(s.config(rec))
	exactlyOnce(t, rec.all(), 600)
}

func TestReadsCarryTagAndPriority(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.put(0, 1, 1, "a")
	var scans atomic.Int32
	s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		var options *spannerpb.RequestOptions
		switch req := c.Request.(type) {
		case *spannerpb.ExecuteSqlRequest:
			options = req.RequestOptions
		case *spannerpb.ReadRequest:
			options = req.RequestOptions
		case *spannerpb.CommitRequest:
			options = req.RequestOptions
		default:
			return false
		}
		tag := options.GetRequestTag() + options.GetTransactionTag()
		if !strings.HasPrefix(tag, "spez-") {
			t.Errorf("%s has no tag", c.Method)
		}
		if tag == "spez-scan" || tag == "spez-backfill" {
			if scans.Add(1); options.Priority != spannerpb.RequestOptions_PRIORITY_MEDIUM {
				t.Errorf("%s has priority %v", tag, options.Priority)
			}
		}
		return false
	}})
	s.once(s.config(&recorder{}))
	if scans.Load() == 0 {
		t.Error("saw no scan")
	}
}
