package poller_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

var captureTypes = []string{"NEW_ROW_AND_OLD_VALUES", "OLD_AND_NEW_VALUES", "NEW_VALUES", "NEW_ROW"}

func createStream(d databasepb.DatabaseDialect, name, watched, captureType string) string {
	return fmt.Sprintf("CREATE CHANGE STREAM %s FOR %s %s (value_capture_type = '%s')", name, watched, dialect.Dialect(d).Pick("OPTIONS", "WITH"), captureType)
}

func rename(id int, name string) *spanner.Mutation {
	return spanner.Update(items, []string{"ID", "Name"}, []any{id, name})
}

// A table takes three streams, so the third changes its capture type half way.
func TestEveryCaptureTypeGivesTheSameEvents(t *testing.T) { compareCaptureTypes(t, googleSQL) }

func TestLongEveryCaptureTypeInPostgreSQL(t *testing.T) {
	proctest.Long(t)
	compareCaptureTypes(t, postgreSQL)
}

func compareCaptureTypes(t *testing.T, d databasepb.DatabaseDialect) {
	t.Parallel()
	pick := dialect.Dialect(d).Pick
	s := newStack(t, speztest.Config{Dialect: d}, pick(
		"CREATE TABLE carts (k INT64, a STRING(MAX), b INT64, gone STRING(MAX), pin STRING(MAX)) PRIMARY KEY (k DESC)",
		"CREATE TABLE carts (k bigint PRIMARY KEY, a text, b bigint, gone text, pin text)"), pick(
		"CREATE TABLE lines (k INT64, n INT64, a STRING(MAX), b INT64) PRIMARY KEY (k DESC, n), INTERLEAVE IN PARENT carts ON DELETE CASCADE",
		"CREATE TABLE lines (k bigint, n bigint, a text, b bigint, PRIMARY KEY (k, n)) INTERLEAVE IN PARENT carts ON DELETE CASCADE"))
	var feeds []poller.Config
	var recorders []*recorder
	for i, captureType := range captureTypes[:3] {
		s.ddl(createStream(d, fmt.Sprint("s", i), "ALL", captureType))
		recorders = append(recorders, &recorder{})
		cfg := s.config(recorders[i], "carts", "lines")
		cfg.Feed, cfg.ChangeStream = captureType, fmt.Sprint("s", i)
		for j := range cfg.Tables {
			cfg.Tables[j].OldValues, cfg.Tables[j].StartNow, cfg.Tables[j].BatchSize = true, true, 3
		}
		cfg.Tables[0].ExcludeColumns = []string{"pin"}
		feeds = append(feeds, cfg)
	}
	for _, cfg := range feeds {
		s.once(cfg)
	}

	random, exists := rand.New(rand.NewPCG(uint64(d), 13)), map[int]bool{}
	columns := []string{"a", "b", "gone", "pin"}
	for round := range 90 {
		switch round {
		case 30:
			s.ddl("ALTER TABLE carts ADD COLUMN late " + pick("STRING(MAX)", "text"))
			columns = append(columns, "late")
		case 45:
			s.ddl("ALTER CHANGE STREAM s2 SET " + pick("OPTIONS ", "") + "(value_capture_type = 'NEW_ROW')")
		case 60:
			s.ddl("ALTER TABLE carts DROP COLUMN gone")
			columns = slices.Delete(columns, 2, 3)
		}
		var writes []*spanner.Mutation
		for range 1 + random.IntN(5) {
			k := random.IntN(5)
			key := spanner.NullInt64{Int64: int64(k), Valid: k > 0 || d == postgreSQL}
			column, value := columns[random.IntN(len(columns))], any(spanner.NullString{StringVal: fmt.Sprint("v", round), Valid: random.IntN(5) > 0})
			if column == "b" {
				value = round
			}
			switch n := random.IntN(10); {
			case n == 0:
				writes, exists[k] = append(writes, spanner.Delete("carts", spanner.Key{key})), false
			case n < 5 && exists[k]:
				writes = append(writes, spanner.InsertOrUpdate("lines", []string{"k", "n", "b"}, []any{key, random.IntN(2), round}))
			default:
				writes, exists[k] = append(writes, spanner.InsertOrUpdate("carts", []string{"k", column}, []any{key, value})), true
			}
		}
		s.apply(writes...)
	}

	var want map[string][]string
	for i, cfg := range feeds {
		// Two runs are cut off in mid-stream, with batches in flight.
		for range 2 {
			ctx, kill := context.WithCancel(t.Context())
			var batches atomic.Int32
			killed := cfg
			killed.GracePeriod, killed.Sink = time.Nanosecond, poller.Wrap(cfg.Sink, func(ctx context.Context, _ poller.Batch, next func(context.Context) error) error {
				if batches.Add(1) > 9 {
					kill()
					return context.Canceled
				}
				return next(ctx)
			})
			must(t, s.poller(killed).Run(ctx))
		}
		s.once(cfg)
		got := checkBefores(t, recorders[i].all())
		if want == nil {
			want = got
		}
		equal(t, "the events of "+cfg.Feed, got, want)
	}
}

// checkBefores fails unless each event's before is its row's previous after, in the columns
// that both have. It returns each row's events without repeats.
func checkBefores(t *testing.T, events []seen) map[string][]string {
	byRow, last, first := map[string][]string{}, map[string]seen{}, map[string]string{}
	for _, e := range events {
		text := fmt.Sprint(e.Op, e.CommitTime, e.SchemaName, string(e.Data))
		if was, repeat := first[e.ID]; repeat {
			equal(t, "a repeat", text, was)
			continue
		}
		previous, known := last[e.RowID()]
		// An insert may follow a row that exists: the emulator gives no more for a delete and an insert in one commit.
		if exists := e.Op != event.Insert; exists && (!known || previous.Op == event.Delete) || exists != (e.before != nil) || e.Approximate || strings.Contains(text, "pin") {
			t.Fatalf("%s follows %s of %v", text, previous.Op, previous.row)
		} else if exists {
			want := maps.Clone(previous.row)
			if !strings.Contains(text, "gone") {
				delete(want, "gone")
			}
			equal(t, "the row before "+text, e.before, want)
		}
		first[e.ID], last[e.RowID()], byRow[e.RowID()] = text, e, append(byRow[e.RowID()], text)
	}
	if len(first) < 150 {
		t.Fatalf("only %d events came", len(first))
	}
	return byRow
}

func TestLongReadsAreFewAndOnlyWhereARecordLacksSomething(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	var streams []string
	for _, captureType := range []string{"NEW_ROW", "NEW_ROW_AND_OLD_VALUES", "OLD_AND_NEW_VALUES"} {
		streams = append(streams, createStream(googleSQL, "s_"+captureType, items, captureType))
	}
	s := itemsStack(t, googleSQL, streams...)
	s.put(0, 10, 10, "a")
	start := s.status(s.poller(s.config(nil))).Time
	for n := range 60 {
		s.apply(rename(n%10, fmt.Sprint(n)))
	}
	s.apply(spanner.Delete(items, spanner.Key{0}))
	s.Inject(speztest.Fault{Match: tagged("spez-lookup"), Delay: 100 * time.Millisecond})
	for i, c := range []struct {
		captureType string
		oldValues   bool
		most        int64
	}{{"NEW_ROW", false, 0}, {"NEW_ROW_AND_OLD_VALUES", true, 0}, {"OLD_AND_NEW_VALUES", false, 15}, {"NEW_ROW", true, 15}} {
		rec := &recorder{}
		cfg := s.config(rec)
		cfg.Feed, cfg.ChangeStream = fmt.Sprint("feed", i), "s_"+c.captureType
		cfg.Tables[0].Start, cfg.Tables[0].OldValues = start, c.oldValues
		reads := s.counter(tagged("spez-lookup"))
		s.once(cfg)
		equal(t, "rows", fold(t, rec.all()), s.names())
		if blue := slices.DeleteFunc(column(rec.all(), "Color"), func(c string) bool { return c != "blue" }); len(blue) != 60 || reads.Load() > c.most {
			t.Errorf("%+v: %d whole rows took %d reads", c, len(blue), reads.Load())
		}
	}
}

func TestLongAStreamThatListsColumnsSendsThose(t *testing.T) {
	proctest.Long(t)
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		q := dialect.Dialect(d).Quote
		s := itemsStack(t, d, "ALTER TABLE "+items+dialect.Dialect(d).Pick(" ADD COLUMN loud STRING(MAX) AS (UPPER(Name)) STORED", ` ADD COLUMN loud text GENERATED ALWAYS AS (upper("Name")) STORED`),
			createStream(d, "changes", items+"("+q("Name")+")", "OLD_AND_NEW_VALUES"))
		listed, named := &recorder{}, &recorder{}
		cfg, more := s.streamConfig(listed), s.streamConfig(named)
		more.Feed, more.Tables[0].IncludeColumns, more.Tables[0].OldValues = "more", []string{"Name", "Color", "loud"}, true
		s.put(0, 1, 1, "a")
		s.apply(spanner.Update(items, []string{"ID", "Color"}, []any{0, "red"}))
		s.apply(rename(0, "b"))
		s.apply(spanner.Delete(items, spanner.Key{0}))
		wantError(t, s.findings(cfg), "events lack Color, Timestamp, loud", "one read for each transaction", "version_retention_period")
		wantError(t, s.findings(more), "Color, loud must be read", "makes no event")
		s.once(cfg)
		s.once(more)
		equal(t, "listed", history(listed.all()), []string{"insert 0 /a", "update 0 /b", "delete 0 /"})
		var got []string
		for _, e := range named.all() {
			got = append(got, fmt.Sprint(e.before, e.row))
		}
		equal(t, "named", got, []string{
			"map[] map[Color:blue ID:0 Name:a loud:A]",
			"map[Color:red ID:0 Name:a loud:A] map[Color:red ID:0 Name:b loud:B]",
			"map[Color:red ID:0 Name:b loud:B] map[ID:0]",
		})
	})
}

func TestLongAnExpiredVersionStopsTheFeedOrIsMarked(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for name, expire := range map[string]func(stack){
		"rows": func(s stack) { s.expireVersions() },
		"schema too": func(s stack) {
			s.ddl(itemsDDL(googleSQL, "other"))
			s.expireVersions()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := itemsStack(t, googleSQL, createStream(googleSQL, "changes", items, "OLD_AND_NEW_VALUES"))
			s.put(0, 2, 2, "a")
			rec := &recorder{}
			cfg := s.streamConfig(rec)
			cfg.Tables[0].OrderingLanes = 1
			s.once(cfg)
			s.put(2, 3, 1, "whole")
			s.apply(rename(0, "b"))
			s.apply(rename(1, "b"))
			s.apply(spanner.Delete(items, spanner.Key{1}))
			expire(s)
			wantError(t, s.tryOnce(cfg), "missingColumns=latest", "spez rewind", "version_retention_period")
			cfg.MissingColumns = poller.Latest
			s.once(cfg)
			var got []string
			for i, line := range history(rec.all()) {
				got = append(got, line+rec.all()[i].Attributes()[event.AttrApproximate])
			}
			slices.Sort(got)
			equal(t, "events", got, []string{"delete 1 /", "insert 2 blue/whole", "update 0 blue/btrue", "update 1 /btrue"})
		})
	}
}

func TestAnAccountThatMayNotReadTheTableLosesNothing(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, createStream(googleSQL, "changes", items, "NEW_VALUES"))
	s.put(0, 1, 1, "a")
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	s.apply(rename(0, "b"))
	grant := s.Inject(speztest.Fault{Match: tagged("spez-lookup"), Err: status.Error(codes.PermissionDenied, "no")})
	wantError(t, s.tryOnce(cfg), "may not read", "grant", "NEW_ROW_AND_OLD_VALUES")
	grant()
	s.once(cfg)
	equal(t, "history", history(rec.all()), []string{"update 0 blue/b"})

	cfg.ChangeStream, cfg.Tables[0].OldValues = "", true
	_, err := poller.New(cfg)
	wantError(t, err, "old values need a change stream")
}

func TestLargeRowsAreReadAFewAtATime(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.put(0, 12, 3, strings.Repeat("x", 1<<20))
	s.ddl(createStream(googleSQL, "changes", items, "NEW_VALUES"))
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	var writes []*spanner.Mutation
	for id := range 12 {
		writes = append(writes, spanner.Update(items, []string{"ID", "Color"}, []any{id, "red"}))
	}
	s.apply(writes...)
	sizes := make(chan int, 100)
	s.counter(func(c speztest.Call) bool {
		if read, _ := c.Request.(*spannerpb.ReadRequest); tagged("spez-lookup")(c) {
			sizes <- len(read.GetKeySet().GetKeys())
		}
		return false
	})
	s.once(cfg)
	exactlyOnce(t, rec.all(), 12)
	equal(t, "rows", fold(t, rec.all()), s.names())
	if len(sizes) < 3 || len(sizes) >= 12 {
		t.Fatalf("it took %d reads", len(sizes))
	}
	// A first send that is slow has the rest read again, so only these two are certain.
	equal(t, "reads: all at once, and then a half", []int{<-sizes, <-sizes}, []int{12, 6})
}

func TestEventsSayWhenATransactionIsWhole(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		s := itemsStack(t, d, itemsDDL(d, "more"))
		rec := &recorder{}
		cfg := s.streamConfig(rec, items, "more")
		s.apply(item(items, 0, "a"), item(items, 1, "a"), item(items, 2, "a"), item("more", 3, "a"))
		s.once(cfg)
		missing := map[int]int{} // rows, by record
		for _, e := range rec.all() {
			parsed, err := event.Parse(e.Attributes(), nil)
			must(t, err)
			if _, seen := missing[parsed.Record.Number]; !seen {
				missing[parsed.Record.Number] = parsed.Row.Of
			}
			missing[parsed.Record.Number]--
		}
		equal(t, "rows missing of each record", slices.Collect(maps.Values(missing)), make([]int, rec.all()[0].Record.Of))
		cfg.Feed, cfg.Tables = "one", cfg.Tables[:1]
		wantError(t, s.findings(cfg), "counts their records")
	})
}

// Records from before a time in which the stream was blind say nothing of a row after it.
func TestNothingIsPlayedForwardAcrossAGap(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "other"), createStream(googleSQL, "changes", items, "NEW_VALUES"))
	s.put(0, 1, 1, "a")
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	paint := func(color string) { s.apply(spanner.Update(items, []string{"ID", "Color"}, []any{0, color})) }
	paint("green")
	paint("red")
	s.ddl("ALTER CHANGE STREAM changes SET FOR other")
	paint("black")
	s.ddl("ALTER CHANGE STREAM changes SET FOR " + items)
	s.apply(rename(0, "b"))
	s.Inject(speztest.Fault{Match: tagged("spez-lookup"), Delay: 500 * time.Millisecond, Times: 1}) // so that the rest share a batch
	wantError(t, s.tryOnce(cfg), "did not watch it")
	equal(t, "history", history(rec.all()), []string{"update 0 green/a", "update 0 red/a", "update 0 black/b"})
}

// With a column that is read at the commit, a transaction's records wait for the next record.
func TestChangesThatWaitForTheirTransactionAreSent(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "ALTER TABLE "+items+" ADD COLUMN loud STRING(MAX) AS (UPPER(Name)) STORED", createStream(googleSQL, "changes", items, "NEW_ROW"))
	s.put(0, 1, 1, "a")
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	cfg.Tables[0].IncludeColumns = []string{"Name", "loud"}
	s.apply(item(items, 1, "b"), rename(0, "c"))
	s.once(cfg)
	s.start(cfg)
	s.apply(item(items, 2, "d"), rename(0, "e"))
	rec.await(t, 4)
	equal(t, "values", slices.Sorted(slices.Values(column(rec.all(), "loud"))), []string{"B", "C", "D", "E"})
}
