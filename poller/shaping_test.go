package poller_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

type painted struct{ Color, Name string }

var blue = poller.Where(func(row struct{ Color string }) bool { return row.Color == "blue" })

func paint(id int, color any, name string) *spanner.Mutation {
	return spanner.InsertOrUpdate(items, []string{"ID", "Color", "Name", "Timestamp"}, []any{id, color, name, spanner.CommitTimestamp})
}

// story returns each event as "op ID name<name before", by commit.
func story(events []seen) (all []string) {
	slices.SortStableFunc(events, func(a, b seen) int { return a.CommitTime.Compare(b.CommitTime) })
	for _, e := range events {
		all = append(all, fmt.Sprint(e.Op, " ", e.row["ID"], " ", e.row["Name"], "<", e.before["Name"]))
	}
	return all
}

func TestFilterAndWhenFromAStream(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, createStream(googleSQL, "changes", items, "OLD_AND_NEW_VALUES"), createStream(googleSQL, "whole", items, "NEW_ROW"))
	cfg, lookups := s.streamConfig(nil), s.counter(tagged("spez-lookup"))
	for _, m := range []*spanner.Mutation{
		paint(1, "red", "a"), paint(1, "blue", "b"), rename(1, "c"), rename(1, "c"), paint(1, "red", "d"), rename(1, "e"), spanner.Delete(items, spanner.Key{1}),
		paint(2, "blue", "f"), spanner.Delete(items, spanner.Key{2}),
	} {
		s.apply(m)
	}
	run := func(feed string, table poller.Table) []string {
		rec := &recorder{}
		table.Name, table.Start = items, cfg.Tables[0].Start
		cfg.Feed, cfg.Sink, cfg.Tables = feed, rec, []poller.Table{table}
		s.once(cfg)
		return story(rec.all())
	}
	equal(t, "filtered", run("a", poller.Table{Filter: blue, OldValues: true, IncludeColumns: []string{"Name"}}),
		[]string{"insert 1 b<", "update 1 c<b", "update 1 c<c", "delete 1 <c", "insert 2 f<", "delete 2 <f"})
	renamed := poller.When(func(op event.Op, row painted, old *painted) bool { return op == event.Update && row.Name != old.Name })
	equal(t, "filtered, and renamed", run("b", poller.Table{Filter: blue, When: renamed}), []string{"update 1 c<"})

	cfg.ChangeStream = "whole"
	lookups.Store(0)
	equal(t, "by key", run("c", poller.Table{Filter: poller.Where(func(row struct{ ID int }) bool { return row.ID == 2 })}), []string{"insert 2 f<", "delete 2 <"})
	equal(t, "reads for a filter on the key", lookups.Load(), 0)
}

func TestAScanMovesOverDroppedRowsAndRejectsThoseThatFail(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg, namedBlue := s.config(rec), poller.Where(func(row painted) bool { return row.Color == "blue" })
	cfg.Tables[0].Filter, cfg.Tables[0].AttributeColumns, cfg.Tables[0].ExcludeColumns = namedBlue, []string{"Name"}, []string{"Color"}
	cfg.Tables[0].HashColumns, cfg.Tables[0].HashKey = []string{"ID"}, hashKey
	s.apply(paint(1, "blue", "a"), paint(2, nil, "b"), paint(3, "blue", strings.Repeat("c", 1025)))
	s.apply(paint(4, "red", "d"))
	cfg.Once = true
	p := s.poller(cfg)
	if err := p.Run(t.Context()); !errors.Is(err, poller.ErrRejected) {
		t.Fatal(err)
	}
	equal(t, "rows", fmt.Sprint(rec.all()[0].row["ID"], rec.len(), rec.all()[0].Extra, rec.all()[0].row["Color"]), hashOf("1")+"1 [{Name a}]")
	equal(t, "dropped rows", p.Progress()[0].Filtered, 1)
	reasons := map[string]string{}
	for _, r := range s.status(p).Rejects {
		reasons[r.Key] = r.Reason
	}
	wantError(t, errors.New(reasons["ID="+hashOf("2")]), "filter", "Color", "NULL")
	wantError(t, errors.New(reasons["ID="+hashOf("3")]), "attribute Name", "1025")

	cfg.Tables[0].Filter, cfg.Tables[0].AttributeColumns = poller.Where(func(row struct{ Color *string }) bool { return row.Color != nil }), nil
	p = s.poller(cfg)
	_, err := p.Feed().Resend(t.Context(), poller.RejectFilter{All: true})
	wantError(t, err, "otherwise than these settings")
	_ = p.Run(t.Context())
	resent, err := p.Feed().Resend(t.Context(), poller.RejectFilter{All: true})
	must(t, err)
	equal(t, "resent", resent, poller.Resent{Sent: 1, Outdated: 1})
	equal(t, "rows", column(rec.all(), "ID"), []string{hashOf("1"), hashOf("3")})
}

func TestShapingNeverFallsOpenWhenAColumnGoes(t *testing.T) {
	t.Parallel()
	for name, table := range map[string]poller.Table{"filter": {Filter: blue}, "hashColumns": {HashColumns: []string{"Color"}, HashKey: hashKey}} {
		for _, source := range []string{"scan", "stream"} {
			t.Run(name+"/"+source, func(t *testing.T) {
				t.Parallel()
				s, rec := itemsStack(t, googleSQL), &recorder{}
				cfg := s.sourceConfig(source, rec)
				cfg.Tables[0].Filter, cfg.Tables[0].HashColumns, cfg.Tables[0].HashKey, cfg.MissingColumns = table.Filter, table.HashColumns, table.HashKey, poller.Latest
				p, ended := s.poller(cfg), make(chan error, 1)
				ctx, stop := context.WithCancel(t.Context())
				go func() { ended <- p.Run(ctx) }()
				s.put(0, 1, 1, "a")
				rec.await(t, 1)
				s.ddl("ALTER TABLE "+items+" ADD COLUMN Colour STRING(MAX)", "ALTER TABLE "+items+" DROP COLUMN Color")
				s.apply(spanner.Insert(items, []string{"ID", "Colour", "Timestamp"}, []any{1, "red", spanner.CommitTimestamp}))
				running{Poller: p}.awaitError(t, 0, name+" does not fit")
				stop()
				<-ended
				wantError(t, s.tryOnce(cfg), name+" does not fit", "Color")
				equal(t, "events", rec.len(), 1)
			})
		}
	}
}

func TestAHashedColumnStaysOutAfterItIsDropped(t *testing.T) {
	t.Parallel()
	for _, included := range [][]string{nil, {"Color", "Name"}} {
		s, rec := itemsStack(t, googleSQL), &recorder{}
		cfg := s.streamConfig(rec)
		cfg.Tables[0].HashColumns, cfg.Tables[0].HashKey = []string{"Color", "Name"}, hashKey
		cfg.Tables[0].IncludeColumns = included
		s.once(cfg)
		s.put(0, 1, 1, "a")
		s.ddl("ALTER CHANGE STREAM changes SET FOR ALL", "ALTER TABLE "+items+" DROP COLUMN Color")
		cfg.Tables[0].HashColumns = []string{"Name"}
		must(t, s.poller(cfg).Feed().SwitchSink(t.Context()))
		s.once(cfg)
		equal(t, "colours and names", fmt.Sprint(column(rec.all(), "Color"), column(rec.all(), "Name")), "[] ["+hashOf("a")+"]")
	}
}

func TestLongABacklogKeepsTheHashesOfAColumnThatIsDroppedMeanwhile(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := itemsStack(t, googleSQL, createStream(googleSQL, "changes", items, "OLD_AND_NEW_VALUES")), &recorder{}
	s.put(0, 1, 1, "a")
	cfg := s.streamConfig(rec)
	cfg.LeaseDuration, cfg.Tables[0].HashColumns, cfg.Tables[0].HashKey = time.Second, []string{"Color"}, hashKey
	p := s.start(cfg)
	s.awaitPast(p.Poller, s.apply(rename(0, "b")))
	must(t, p.Feed().Pause(t.Context()))
	s.awaitStatus(p.Poller, "it stands still", func(st poller.Status) bool { return len(st.Replicas) == 1 && st.ByReplica[st.Replicas[0]].Paused })
	at := s.apply(spanner.Update(items, []string{"ID", "Color"}, []any{0, "red"}))
	s.ddl("ALTER CHANGE STREAM changes SET FOR ALL", "ALTER TABLE "+items+" DROP COLUMN Color")
	p.awaitError(t, 0, "has no column Color")
	must(t, p.Feed().Resume(t.Context()))
	s.awaitPast(p.Poller, at)
	equal(t, "the last colour", rec.all()[rec.len()-1].row["Color"], hashOf("red"))
}

func TestAFeedIsTiedToItsHashKey(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.config(rec)
	cfg.Tables[0].HashColumns = []string{"Name"}
	wantError(t, s.tryOnce(cfg), "HashKey")
	cfg.Tables[0].HashKey = hashKey
	s.once(cfg)
	s.put(0, 1, 1, "a")
	wantError(t, s.tryOnce(s.config(rec)), "a key that these settings do not use", "switch-sink")
	cfg.Tables[0].HashKey = []byte("another key of enough bytes")
	wantError(t, s.tryOnce(cfg), "a key that these settings do not use")
	equal(t, "events", rec.len(), 0)
	must(t, s.poller(cfg).Feed().SwitchSink(t.Context()))
	s.once(cfg)
	equal(t, "events", rec.len(), 1)
}

func TestLongOrderingColumnsKeepCommitOrderThroughABackfill(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	shard := func(name, of string) []string {
		return []string{
			fmt.Sprintf("ALTER TABLE %s ADD COLUMN %s INT64 AS (ABS(MOD(FARM_FINGERPRINT(%s), 4))) STORED", items, name, of),
			fmt.Sprintf("CREATE INDEX by_%s ON %s (%[1]s, Timestamp)", name, items),
		}
	}
	for name, ddl := range map[string][]string{"plain": shard("whole", "CAST(ID AS STRING)"), "sharded": append(shard("whole", "CAST(ID AS STRING)"), shard("shade", "Color")...)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, want := itemsStack(t, googleSQL, ddl...), map[string][]string{}
			for commit := range 30 { // later commits have lower keys
				var writes []*spanner.Mutation
				for id := 1000 - 10*commit; id < 1010-10*commit; id++ {
					color := fmt.Sprint("color", id%4)
					writes, want[color] = append(writes, paint(id, color, "a")), append(want[color], fmt.Sprint(id))
				}
				s.apply(writes...)
			}
			rec := &recorder{before: func(_ context.Context, b poller.Batch) error {
				time.Sleep(time.Duration(b.Events[0].ID[0]%8) * time.Millisecond)
				return nil
			}}
			cfg := s.config(rec)
			cfg.Tables[0].OrderingColumns, cfg.Tables[0].BatchSize = []string{"Color"}, 7
			s.once(cfg)
			got := map[string][]string{}
			for _, e := range rec.all() {
				got[e.row["Color"]] = append(got[e.row["Color"]], e.row["ID"])
			}
			equal(t, "each colour's rows", got, want)
			equal(t, "whether shards were used", len(s.status(s.poller(cfg)).Units) > 1, name == "sharded")
			cfg.Tables[0].ShardIndex = "by_whole"
			wantError(t, s.tryOnce(cfg), "does not follow from orderingColumns")
		})
	}
}

func TestShapingThatIsRefused(t *testing.T) {
	t.Parallel()
	s := newStack(t, speztest.Config{}, itemsDDL(googleSQL, items), createStream(googleSQL, "changes", items+"(Name)", "NEW_ROW"))
	always := poller.When(func(event.Op, painted, *painted) bool { return true })
	for want, table := range map[string]poller.Table{
		"reserved":                  {AttributeColumns: []string{"Spez_id"}},
		"excluded column cannot":    {AttributeColumns: []string{"Name"}, ExcludeColumns: []string{"name"}},
		"at least 16 bytes":         {HashColumns: []string{"Name"}, HashKey: []byte("short")},
		"no column Surname":         {HashColumns: []string{"Surname"}, HashKey: hashKey},
		"no column Colour":          {Filter: poller.Where(func(struct{ Colour string }) bool { return true })},
		"only describes it":         {Filter: poller.Condition{Text: "row.ID == 1"}},
		"text, JSON or bytes":       {PayloadColumn: "ID"},
		"set both":                  {TopicColumn: "Name"},
		"does not see the row":      {When: always},
		"cannot use the row before": {Filter: always},
	} {
		cfg := s.config(&recorder{})
		table.Name, cfg.Once = items, true
		cfg.Tables[0] = table
		p, err := poller.New(cfg)
		if err == nil {
			err = p.Run(t.Context())
		}
		wantError(t, err, want)
	}
	cfg := s.streamConfig(&recorder{})
	cfg.Tables[0].Filter = blue
	wantError(t, s.tryOnce(cfg), "does not watch column Color")
}

func TestARejectIsResentOnceItsKeyIsHashed(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"scan", "stream"} {
		s, rec := itemsStack(t, googleSQL), &recorder{}
		cfg := s.sourceConfig(source, rec)
		cfg.Tables[0].AttributeColumns = []string{"Name"}
		s.apply(paint(1, "blue", strings.Repeat("c", 1025)))
		wantError(t, s.tryOnce(cfg), "rejected")
		cfg.Tables[0].AttributeColumns, cfg.Tables[0].HashColumns, cfg.Tables[0].HashKey = nil, []string{"ID"}, hashKey
		wantError(t, s.tryOnce(cfg), "rejected")
		resent, err := s.poller(cfg).Feed().Resend(t.Context(), poller.RejectFilter{All: true})
		must(t, err)
		equal(t, source+": resent", resent, poller.Resent{Sent: 1})
		equal(t, source+": rows", column(rec.all(), "ID"), []string{hashOf("1")})
	}
}

func TestAFilterNeverJudgesAChangeByTodaysRow(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL, createStream(googleSQL, "changes", items, "OLD_AND_NEW_VALUES")), &recorder{}
	s.apply(paint(1, "red", "a"))
	cfg := s.streamConfig(rec)
	cfg.Tables[0].Filter, cfg.MissingColumns = blue, poller.Latest
	s.apply(rename(1, "secret while red"))
	s.apply(paint(1, "blue", "public"))
	s.expireVersions()
	wantError(t, s.tryOnce(cfg), "rejected")
	if names := column(rec.all(), "Name"); slices.Contains(names, "secret while red") {
		t.Errorf("sent %q", names)
	}
}

func TestAHiddenValueLeavesInNothingMadeOfIt(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.config(rec)
	table := &cfg.Tables[0]
	table.HashColumns, table.HashKey = []string{"Name"}, hashKey
	s.once(cfg)
	s.ddl("ALTER TABLE "+items+" ADD COLUMN Folded STRING(MAX) AS (LOWER(Name)) STORED", "ALTER TABLE "+items+" ADD COLUMN Trimmed STRING(MAX) AS (TRIM(Folded)) STORED")
	s.apply(paint(1, "blue", "a@example.com"))
	wantError(t, s.tryOnce(cfg), "Folded is generated from Name")
	table.ExcludeColumns = []string{"Folded"}
	wantError(t, s.tryOnce(cfg), "Trimmed is generated from Folded")
	equal(t, "events", rec.len(), 0)

	table.ExcludeColumns, table.OrderingColumns = []string{"Folded", "Trimmed", "Color"}, []string{"Color"}
	_, err := poller.New(cfg)
	wantError(t, err, "hash it too")
	table.HashColumns = []string{"Name", "Color"}
	s.once(cfg)
	equal(t, "names", column(rec.all(), "Name"), []string{hashOf("a@example.com")})
}

func TestAnExcludedValueLeavesInNothingMadeOfIt(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.config(rec)
	table := &cfg.Tables[0]
	table.ExcludeColumns = []string{"name", "Timestamp"}
	s.ddl("ALTER TABLE "+items+" ADD COLUMN Doc JSON",
		"ALTER TABLE "+items+" ADD COLUMN Due TIMESTAMP AS (CAST(JSON_VALUE(Doc, '$.name') AS TIMESTAMP)) STORED")
	s.once(cfg)
	s.ddl("ALTER TABLE " + items + " ADD COLUMN Folded STRING(MAX) AS (LOWER(Name)) STORED")
	s.apply(paint(1, "blue", "A@example.com"))
	wantError(t, s.tryOnce(cfg), "excludeColumns", "Folded is generated from Name")
	equal(t, "events", rec.len(), 0)

	table.ExcludeColumns, table.IncludeColumns = nil, []string{"Folded"}
	s.once(cfg)
	equal(t, "values that were asked for", column(rec.all(), "Folded"), []string{"a@example.com"})
}

func TestAStreamMustWatchWhatAFiltersColumnIsMadeOf(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "ALTER TABLE "+items+" ADD COLUMN IsBlue BOOL AS (Color = 'blue') STORED", createStream(googleSQL, "changes", items+"(Name)", "NEW_ROW"))
	cfg := s.streamConfig(&recorder{})
	cfg.Tables[0].Filter = poller.Where(func(row struct{ IsBlue bool }) bool { return row.IsBlue })
	wantError(t, s.tryOnce(cfg), "does not watch column Color")
}
