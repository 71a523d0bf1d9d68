package poller_test

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// logBook keeps what a poller logs.
type logBook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBook) count(part string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), part)
}

func (l *logBook) await(t testing.TB, part string) {
	t.Helper()
	proctest.Eventually(t, "a log line with "+part, func() bool { return l.count(part) > 0 })
}

func logged(cfg *poller.Config) *logBook {
	l := &logBook{}
	cfg.Logger = slog.New(slog.NewMultiHandler(cfg.Logger.Handler(), slog.NewTextHandler(l, nil)))
	return l
}

// findings returns all that Check says, as an error to look into.
func (s stack) findings(cfg poller.Config) error {
	return errors.New(fmt.Sprint(s.poller(cfg).Check(s.t.Context())))
}

// expireVersions makes the source forget all its versions up to now.
func (s stack) expireVersions() {
	horizon := s.status(s.poller(s.config(nil))).Time
	s.Inject(speztest.Fault{Err: status.Error(codes.FailedPrecondition, "the read timestamp is too old"), Match: func(c speztest.Call) bool {
		var options *spannerpb.TransactionOptions
		switch req := c.Request.(type) {
		case *spannerpb.BeginTransactionRequest:
			options = req.Options
		case interface {
			GetTransaction() *spannerpb.TransactionSelector
		}:
			if options = req.GetTransaction().GetSingleUse(); options == nil {
				options = req.GetTransaction().GetBegin()
			}
		}
		at := options.GetReadOnly().GetReadTimestamp()
		return at != nil && at.AsTime().Before(horizon)
	}})
}

func TestLongEveryOrderingOfAShardIndex(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for _, key := range []string{`shard, "Timestamp" DESC NULLS LAST`, `shard DESC NULLS LAST, "Timestamp" NULLS FIRST`} {
		s := itemsStack(t, postgreSQL, "ALTER TABLE "+items+" ADD COLUMN shard bigint", "CREATE INDEX by_shard ON "+items+" ("+key+")")
		rec := &recorder{}
		cfg := s.config(rec)
		cfg.Tables[0].StartNow = true
		s.once(cfg)
		for round := range 2 {
			for id := 3 * round; id < 3*round+3; id++ {
				s.apply(spanner.Insert(items, []string{"ID", "shard", "Timestamp"}, []any{id, id % 3, spanner.CommitTimestamp}))
			}
			s.once(cfg)
		}
		exactlyOnce(t, rec.all(), 6)
		equal(t, "shards", unitNames(s.status(s.poller(cfg)), poller.KindShard), []string{"0", "1", "2"})
	}
}

func TestAViewIsNoTable(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "CREATE VIEW Colors SQL SECURITY INVOKER AS SELECT i.Color FROM "+items+" i",
		"CREATE CHANGE STREAM changes FOR ALL OPTIONS (value_capture_type = 'NEW_ROW')")
	cfg := s.config(&recorder{}, "Colors")
	cfg.ChangeStream, cfg.Tables[0].StartNow = "changes", true
	wantError(t, s.tryOnce(cfg), "Colors", "VIEW")
}

func TestChangesMissedWhileUnwatchedAreReported(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "other"))
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	s.put(0, 1, 1, "a")
	s.once(cfg)
	s.ddl("ALTER CHANGE STREAM changes SET FOR other")
	missed := s.put(0, 1, 1, "missed")
	s.ddl("ALTER CHANGE STREAM changes SET FOR " + items)
	s.put(1, 2, 1, "b")
	for range 2 {
		wantError(t, s.tryOnce(cfg), "may have missed changes to "+items, "did not watch it", "spez gaps resend")
	}
	wantError(t, s.findings(cfg), "may have missed changes to "+items)
	equal(t, "history", history(rec.all()), []string{"insert 0 blue/a", "insert 1 blue/b"})
	p := s.poller(cfg)
	if gaps := s.status(p).Gaps; len(gaps) != 1 || !gaps[0].From.Before(missed) || !gaps[0].To.After(missed) {
		t.Fatalf("gaps %v do not span the change at %v", gaps, missed)
	}
	n, err := p.Feed().ResendGaps(t.Context())
	must(t, err)
	equal(t, "gaps mended", n, 1)
	s.once(cfg)
	equal(t, "the consumer's copy", fold(t, rec.all()), s.names())
}

func TestLongATableReplacedUnderARunningFeedIsReported(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for _, source := range []string{"scan", "stream"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			s := itemsStack(t, googleSQL, "CREATE CHANGE STREAM changes FOR ALL OPTIONS (value_capture_type = 'NEW_ROW')")
			rec := &recorder{}
			cfg := s.config(rec)
			if source == "stream" {
				cfg = s.streamConfig(rec)
			}
			cfg.LeaseDuration = 300 * time.Millisecond
			log := logged(&cfg)
			p := s.start(cfg)
			s.put(0, 1, 1, "a")
			rec.await(t, 1)
			s.ddl("DROP TABLE " + items)
			s.ddl(itemsDDL(googleSQL, items))
			proctest.Eventually(t, "a report and a reminder", func() bool { return log.count("may have missed changes to "+items) >= 2 })
			wantError(t, s.findings(cfg), "did not exist")
			proctest.Eventually(t, "the gap has ended", func() bool { return !s.status(p.Poller).Gaps[0].To.IsZero() })
			equal(t, "gaps in the progress", p.Progress()[0].Gaps, 1)
			_, err := p.Feed().DismissGaps(t.Context(), items)
			must(t, err)
			proctest.Eventually(t, "the replica forgets the gap", func() bool { return p.Progress()[0].Gaps == 0 })
		})
	}
}

func TestARecordThatLacksColumnsStopsTheFeedOnceTheCatalogHasExpired(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	s.put(0, 1, 1, "a")
	s.once(cfg)
	s.ddl("ALTER CHANGE STREAM changes SET FOR " + items + "(Name, Timestamp)")
	s.put(0, 1, 1, "b")
	s.ddl("ALTER CHANGE STREAM changes SET FOR " + items)
	s.expireVersions()
	wantError(t, s.tryOnce(cfg), "lacks Color", "excludeColumns", "rewind")
	equal(t, "history", history(rec.all()), []string{"insert 0 blue/a"})
}

func TestAColumnAddedDuringALongStopIsNoFault(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	s.once(cfg)
	s.put(0, 1, 1, "a")
	s.ddl("ALTER TABLE " + items + " ADD COLUMN Size INT64")
	s.put(1, 2, 1, "b")
	s.expireVersions()
	log := logged(&cfg)
	s.once(cfg)
	exactlyOnce(t, rec.all(), 2)
	equal(t, "lines on the new column", log.count("column=Size"), 1)
	wantError(t, s.findings(cfg), "version_retention_period")
}

func TestAnExcludedColumnStaysOutAfterItIsDropped(t *testing.T) {
	t.Parallel()
	for _, ranBefore := range []bool{false, true} {
		s := itemsStack(t, googleSQL)
		rec := &recorder{}
		cfg := s.streamConfig(rec)
		cfg.Tables[0].ExcludeColumns = []string{"Color"}
		if ranBefore {
			s.once(cfg)
		}
		before := s.put(0, 1, 1, "a").Add(-time.Microsecond)
		s.ddl("ALTER TABLE " + items + " DROP COLUMN Color")
		if ranBefore {
			s.expireVersions()
		}
		s.once(cfg)

		cfg.Tables[0].ExcludeColumns = nil // tidying the list must not let the old records' values out
		_, err := s.poller(cfg).Feed().Rewind(t.Context(), before)
		must(t, err)
		s.once(cfg)
		equal(t, "history", history(rec.all()), []string{"insert 0 /a", "insert 0 /a"})

		cfg.Tables[0].ExcludeColumns = []string{"Colour"}
		wantError(t, s.tryOnce(cfg), "has no column Colour")
	}
}

// The lease is so long that no look at the schema comes between the new column and its first row.
func TestANewColumnWithAWithheldOnesNameIsSentFromItsFirstRow(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"scan", "NEW_ROW", "OLD_AND_NEW_VALUES"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			s, rec := itemsStack(t, googleSQL), &recorder{}
			cfg := s.config(rec)
			if source != "scan" {
				s.ddl(createStream(googleSQL, "changes", items, source))
				cfg = s.streamConfig(rec)
			}
			cfg.LeaseDuration, cfg.Tables[0].ExcludeColumns = time.Minute, []string{"Color"}
			s.once(cfg)
			s.put(0, 1, 1, "a")
			s.ddl("ALTER TABLE " + items + " DROP COLUMN Color")
			cfg.Tables[0].ExcludeColumns = nil
			s.start(cfg)
			rec.await(t, 1)
			s.ddl("ALTER TABLE " + items + " ADD COLUMN Color STRING(MAX)")
			s.put(1, 2, 1, "b")
			rec.await(t, 2)
			equal(t, "colors", column(rec.all(), "Color"), []string{"", "blue"})
		})
	}
}

// The column is the table's last, so the table is then just as it was.
func TestANewColumnLetsNoValueOutOfAWithheldOneOfItsName(t *testing.T) {
	t.Parallel()
	for _, capture := range []string{"NEW_ROW", "OLD_AND_NEW_VALUES"} {
		t.Run(capture, func(t *testing.T) {
			t.Parallel()
			add := "ALTER TABLE " + items + " ADD COLUMN Note STRING(MAX)"
			s, rec := itemsStack(t, googleSQL, add, createStream(googleSQL, "changes", items, capture)), &recorder{}
			write := func(id int, note string) {
				s.apply(item(items, id, "a"), spanner.Update(items, []string{"ID", "Note"}, []any{id, note}))
			}
			cfg := s.streamConfig(rec)
			cfg.Tables[0].ExcludeColumns = []string{"Note"}
			write(0, "secret")
			s.once(cfg)
			s.ddl("ALTER TABLE " + items + " DROP COLUMN Note")
			cfg.Tables[0].ExcludeColumns = nil
			s.once(cfg)
			s.ddl(add)
			write(1, "public")
			for _, expired := range []bool{false, true} {
				_, err := s.poller(cfg).Feed().Rewind(t.Context(), cfg.Tables[0].Start)
				if must(t, err); expired {
					s.expireVersions()
					cfg.MissingColumns = poller.Latest
				}
				s.once(cfg)
			}
			notes := slices.DeleteFunc(column(rec.all(), "Note"), func(note string) bool { return note == "" })
			equal(t, "notes", slices.Compact(notes), []string{"public"})
		})
	}
}

func TestAWithheldColumnThatIsReplacedWhileNoReplicaRunsStaysOut(t *testing.T) {
	t.Parallel()
	add := "ALTER TABLE " + items + " ADD COLUMN Note STRING(MAX)"
	s, rec := itemsStack(t, googleSQL, add), &recorder{}
	write := func(id int, note string) {
		s.apply(spanner.Insert(items, []string{"ID", "Name", "Color", "Note", "Timestamp"},
			[]any{id, "a", "blue", note, spanner.CommitTimestamp}))
	}
	cfg := s.streamConfig(rec)
	cfg.Tables[0].ExcludeColumns = []string{"Note"}
	s.once(cfg)
	write(0, "secret")
	s.ddl("ALTER TABLE " + items + " DROP COLUMN Note")
	s.ddl(add)
	write(1, "public")
	cfg.Tables[0].ExcludeColumns = nil
	s.once(cfg)
	equal(t, "notes", slices.Sorted(slices.Values(column(rec.all(), "Note"))), []string{"", "public"})
}

func TestAColumnThatIsDroppedWhileItsTableIsPlannedIsStillSent(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.streamConfig(rec)
	s.put(0, 1, 1, "a")
	drop := sync.OnceFunc(func() { s.ddl("ALTER TABLE " + items + " DROP COLUMN Color") })
	s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if query, _ := c.Request.(*spannerpb.ExecuteSqlRequest); strings.HasSuffix(query.GetSql(), "LIMIT 0") {
			drop()
		}
		return false
	}})
	s.once(cfg)
	equal(t, "history", history(rec.all()), []string{"insert 0 blue/a"})
}

// The lease is so long that the replica moves past the change of schema before it next looks at that.
func TestLongAStreamThatMissesChangesJustAfterAForwardRewindLeavesAGap(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cfg := s.streamConfig(&recorder{})
	cfg.LeaseDuration = time.Minute
	p := s.start(cfg)
	s.awaitPast(p.Poller, s.put(0, 1, 1, "a"))
	_, err := p.Feed().Rewind(t.Context(), time.Now().Add(time.Second))
	must(t, err)
	s.ddl("ALTER CHANGE STREAM changes DROP FOR ALL")
	s.apply(spanner.Delete(items, spanner.Key{0}))
	s.ddl("ALTER CHANGE STREAM changes SET FOR " + items)
	s.awaitPast(p.Poller, s.put(1, 2, 1, "a"))
	p.stop()
	wantError(t, s.tryOnce(cfg), "did not watch it")
}

func TestANewFeedFindsTheGapThatFollowsItsStart(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cfg := s.streamConfig(&recorder{})
	s.put(0, 1, 1, "a")
	s.ddl("ALTER CHANGE STREAM changes DROP FOR ALL")
	s.apply(spanner.Delete(items, spanner.Key{0}))
	s.ddl("ALTER CHANGE STREAM changes SET FOR " + items)
	wantError(t, s.tryOnce(cfg), "did not watch it")
	cfg.Feed, cfg.Tables[0].Start = "from-the-beginning", time.Time{}
	wantError(t, s.tryOnce(cfg), "did not watch it")
}

func TestLongARewindBackAgainFindsTheGapThatItHadSkipped(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for runsBetween, want := range map[bool]string{false: "did not watch it", true: "a rewind had skipped"} {
		s := itemsStack(t, googleSQL)
		cfg := s.streamConfig(&recorder{})
		s.once(cfg)
		s.ddl("ALTER CHANGE STREAM changes DROP FOR ALL")
		s.ddl("ALTER CHANGE STREAM changes SET FOR " + items)
		_, err := s.poller(cfg).Feed().Rewind(t.Context(), time.Now().Add(time.Second))
		if must(t, err); runsBetween {
			s.once(cfg)
		}
		_, err = s.poller(cfg).Feed().Rewind(t.Context(), cfg.Tables[0].Start)
		must(t, err)
		_ = s.tryOnce(cfg) // a gap that is unsure fails no run
		wantError(t, fmt.Errorf("%v", s.status(s.poller(cfg)).Gaps), want)
	}
}

func TestAnOldChangeIsNotReadWithItsColumnsNewType(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, createStream(googleSQL, "changes", items, "OLD_AND_NEW_VALUES"))
	s.put(0, 1, 1, "a")
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	s.once(cfg)
	s.apply(spanner.Update(items, []string{"ID", "Color", "Name", "Timestamp"}, []any{0, "1234", "b", spanner.CommitTimestamp}))
	s.ddl("ALTER TABLE " + items + " ALTER COLUMN Color BYTES(MAX)")
	s.expireVersions()
	wantError(t, s.tryOnce(cfg), "column Color as STRING", "now BYTES", "spez rewind")
	equal(t, "events", len(rec.all()), 0)
}

func TestAnExcludedKeyColumnIsRefused(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cfg := s.config(&recorder{})
	cfg.Tables[0].ExcludeColumns = []string{"id"}
	wantError(t, s.findings(cfg), "column ID is part of the key", "hashColumns")
}

func TestDroppingTheShardColumnRepeatsNothingInAQueue(t *testing.T) {
	t.Parallel()
	for _, expired := range []bool{false, true} {
		s := itemsStack(t, googleSQL, "ALTER TABLE "+items+" ADD COLUMN Shard INT64", "CREATE INDEX by_shard ON "+items+" (Shard, Timestamp)")
		out := s.outlet("queue")
		cfg := s.config(out.sink)
		cfg.Tables[0].StartNow = true
		write := func(id int) time.Time {
			return s.apply(spanner.Insert(items, []string{"ID", "Shard", "Timestamp"}, []any{id, id % 2, spanner.CommitTimestamp}))
		}
		s.once(cfg)
		write(0)
		write(1)
		s.once(cfg)

		// Shard 1 falls behind, so the two stand at different times when the column goes.
		mend := s.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
			read, _ := c.Request.(*spannerpb.ReadRequest)
			ranges := read.GetKeySet().GetRanges()
			return read.GetIndex() != "" && len(ranges) == 1 && ranges[0].GetStartOpen() != nil && ranges[0].GetStartOpen().Values[0].GetStringValue() == "1"
		}})
		p := s.start(cfg)
		write(3)
		last := write(2)
		s.awaitStatus(p.Poller, "shard 0 is ahead", func(st poller.Status) bool { return !st.Units[1].Position.Before(last) })
		p.stop()
		mend()
		s.ddl("DROP INDEX by_shard", "ALTER TABLE "+items+" DROP COLUMN Shard")
		if expired {
			s.expireVersions()
			wantError(t, s.tryOnce(cfg), "shard column Shard", "twice", "spez rewind --table "+items)
			exactlyOnce(t, out.collect(), 3)
			continue
		}
		s.once(cfg)
		exactlyOnce(t, out.collect(), 4)
	}
}

func TestARoleThatIsRefusedSelectStarStillGetsItsColumns(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.Inject(speztest.Fault{Err: status.Error(codes.PermissionDenied, "not every column"), Match: func(c speztest.Call) bool {
		query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		return strings.Contains(query.GetSql(), ".*")
	}})
	rec := &recorder{}
	s.put(0, 1, 1, "a")
	s.once(s.config(rec))
	equal(t, "history", history(rec.all()), []string{"upsert 0 blue/a"})
}
