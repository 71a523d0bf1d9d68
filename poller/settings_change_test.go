package poller_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
)

// colored is a filter that can be had again from its text, as the command's expressions can.
func colored(color string) poller.Condition {
	c := poller.Where(func(row struct{ Color string }) bool { return row.Color == color })
	c.Text, c.Parse = color, func(text string) (poller.Condition, error) { return colored(text), nil }
	return c
}

func inColor(id int, color string) *spanner.Mutation {
	return spanner.InsertOrUpdate(items, []string{"ID", "Color", "Name", "Timestamp"},
		[]any{id, color, color, spanner.CommitTimestamp})
}

func TestAChangedFilterBringsTheConsumerToTheNewSet(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.streamConfig(rec)
	cfg.Tables[0].Filter, cfg.Tables[0].OldValues = colored("red"), true
	s.apply(inColor(1, "red"), inColor(2, "red"), inColor(3, "red"), inColor(4, "green"), inColor(5, "secret"))
	s.once(cfg)
	equal(t, "rows", fold(t, rec.all()), map[string]string{"1": "red", "2": "red", "3": "red"})

	sent := rec.len()
	s.apply(spanner.Delete(items, spanner.Key{1}), inColor(2, "secret"))
	cfg.Tables[0].Filter = colored("green")
	p := s.start(cfg)
	proctest.Eventually(t, "the new set", func() bool { return fmt.Sprint(fold(t, rec.all())) == "map[4:green]" })
	proctest.Eventually(t, "the former filter is forgotten", func() bool { return !strings.Contains(s.stateText(), `"red"`) })
	p.stop()
	s.apply(inColor(6, "red"), spanner.Delete(items, spanner.Key{3}))
	s.once(cfg)
	for _, e := range rec.all()[sent:] {
		if id := e.row["ID"]; id == "5" || id == "6" || e.before != nil || id != "4" && len(e.row) > 1 {
			t.Errorf("it showed more than was needed: %s of %v, which was %v", e.Op, e.row, e.before)
		}
	}

	cfg.Tables[0].Filter = poller.Condition{}
	s.once(cfg)
	equal(t, "rows with no filter", fold(t, rec.all()), s.names())
	cfg.Tables[0].Filter = colored("red")
	s.once(cfg)
	equal(t, "rows with a filter again", fold(t, rec.all()), map[string]string{"6": "red"})
}

func TestAChangedFilterThatCannotBeMadeGoodIsAGap(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	stream, scan := s.streamConfig(rec), s.config(&recorder{})
	scan.Feed = "scan"
	s.apply(inColor(1, "red"), inColor(2, "green"))
	stream.Tables[0].Filter, scan.Tables[0].Filter = colored("red"), colored("red")
	s.once(stream)
	s.once(scan)

	stream.Tables[0].Filter, scan.Tables[0].Filter = colored("green"), colored("green")
	stream.Tables[0].Filter.Parse = nil
	if err := s.tryOnce(stream); !errors.Is(err, poller.ErrGap) {
		t.Errorf("Run = %v, want a gap", err)
	}
	equal(t, "rows", fold(t, rec.all()), map[string]string{"1": "red", "2": "green"})
	s.once(scan)
	wantError(t, fmt.Errorf("%v", s.status(s.poller(scan)).Gaps), "its filter changed")
}

func TestAColumnThatLeavesTheHashedOnesNeedsConsent(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.config(rec)
	cfg.Tables[0].HashColumns, cfg.Tables[0].HashKey = []string{"Name"}, hashKey
	s.once(cfg)
	cfg.Tables[0].HashColumns = []string{"color", "NAME"}
	s.once(cfg)
	s.put(0, 1, 1, "a")
	cfg.Tables[0].HashColumns = []string{"Name"}
	wantError(t, s.tryOnce(cfg), "hashed color", "in the clear", "switch-sink")
	equal(t, "events", rec.len(), 0)
	wantError(t, fmt.Errorf("%s", s.status(s.poller(cfg)).Exit.What), "in the clear")
	must(t, s.poller(cfg).Feed().SwitchSink(t.Context()))
	s.once(cfg)
	equal(t, "colours", column(rec.all(), "Color"), []string{"blue"})
}

func TestConsentToUnhashOutlastsTheOldReplicas(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	old, next := s.config(&recorder{}), s.config(&recorder{})
	old.Tables[0].HashColumns, old.Tables[0].HashKey = []string{"Name"}, hashKey
	s.once(old)
	must(t, s.poller(next).Feed().SwitchSink(t.Context()))
	wantError(t, s.tryOnce(old), "ended the hashing of name")
	s.once(next)
	s.once(old)
}

func TestANewDestinationLearnsNothingOfAFormerFilter(t *testing.T) {
	t.Parallel()
	s, partner := itemsStack(t, googleSQL), &cluster{name: "partner"}
	cfg := s.streamConfig(&cluster{name: "own"})
	s.apply(inColor(1, "secret"))
	s.once(cfg)
	cfg.Sink, cfg.Tables[0].Filter = partner, colored("red")
	must(t, s.poller(cfg).Feed().SwitchSink(t.Context()))
	s.apply(inColor(1, "hidden"), inColor(2, "red"))
	s.once(cfg)
	equal(t, "rows", column(partner.all(), "ID"), []string{"2"})
}

func TestADeleteFollowsAVersionOnWhichTheFilterFailed(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.streamConfig(rec)
	cfg.Tables[0].OldValues = true
	cfg.Tables[0].Filter = poller.Where(func(row struct{ Color, Name string }) bool { return row.Color == "red" })
	s.apply(inColor(1, "red"))
	s.apply(spanner.Update(items, []string{"ID", "Color", "Name"}, []any{1, "secret", nil}))
	s.apply(spanner.Delete(items, spanner.Key{1}))
	wantError(t, s.tryOnce(cfg), "some rows were rejected")
	equal(t, "rows", fold(t, rec.all()), map[string]string{})
	equal(t, "the row before", rec.all()[1].before, nil)
}

func TestNoReplicaSendsATableThatTheyShapeDifferently(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"scan", "stream"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			s, rec := itemsStack(t, googleSQL), &recorder{}
			old, next := s.config(rec), s.config(rec)
			if source == "stream" {
				old = s.streamConfig(rec)
				next.ChangeStream = old.ChangeStream
			}
			next.Tables[0].ExcludeColumns = []string{"Name"}
			first := s.start(old)
			s.awaitPast(first.Poller, s.put(0, 1, 1, "public"))
			second := s.start(next)
			s.awaitStatus(second.Poller, "both have let go, and say why", func(st poller.Status) bool {
				return slices.Equal(st.MixedShaping, []string{items}) &&
					strings.Contains(st.ByTable[items].Problem.What, "none sends it") &&
					!slices.ContainsFunc(st.Units, func(u poller.UnitStatus) bool { return u.Owner != "" })
			})
			s.put(1, 2, 1, "secret")
			wantError(t, s.tryOnce(next), "none sends it")
			equal(t, "events meanwhile", rec.len(), 1)
			first.stop()
			rec.await(t, 2)
			equal(t, "names", column(rec.all(), "Name"), []string{"public", ""})
		})
	}
}

// The new table has the second replica change the feed's state, which must not bind the table in dispute.
func TestAReplicaThatBringsANewTableBindsNoDisputedOne(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Other")), &recorder{}
	old, next := s.config(rec), s.config(rec, items, "Other")
	old.LeaseDuration, next.Tables[0].HashColumns, next.Tables[0].HashKey = time.Minute, []string{"Name"}, hashKey
	first := s.start(old)
	s.awaitPast(first.Poller, s.put(0, 1, 1, "public"))
	second := s.start(next)
	s.apply(item("Other", 1, "other"))
	rec.await(t, 2)
	second.stop()
	first.stop()
	s.put(1, 2, 1, "public")
	s.once(old)
	equal(t, "names", column(rec.all(), "Name"), []string{"public", "other", "public"})
}

func TestAResyncOfANewTableOutlastsReplicasThatLackIt(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Other"), createStream(googleSQL, "changes", "ALL", "NEW_ROW"))
	rec := &recorder{}
	s.apply(item("Other", 1, "other"))
	old, next := s.streamConfig(rec), s.streamConfig(rec, items, "Other")
	s.once(old)
	must(t, s.poller(next).Feed().Resync(t.Context(), "Other"))
	s.once(old)
	_, err := s.poller(next).Feed().Rewind(t.Context(), old.Tables[0].Start)
	must(t, err)
	s.once(next)
	equal(t, "names", column(rec.all(), "Name"), []string{"other"})
}

// cluster is a sink with a name and an identity.
type cluster struct {
	recorder
	name, identity string
	away           atomic.Bool
	asked          atomic.Int64
}

func (c *cluster) Describe(string) poller.Destination { return poller.Destination{Name: c.name} }

func (c *cluster) Identify(context.Context, string) (string, error) {
	if c.asked.Add(1); c.away.Load() {
		return "", errors.New("away")
	}
	return c.identity, nil
}

func TestAFeedIsTiedToItsDestinationsIdentity(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.once(s.config(&cluster{name: "a,b"}))
	s.once(s.config(&cluster{name: "a,b", identity: "one"}))
	s.put(0, 1, 1, "a")
	replaced := s.config(&cluster{name: "a,b", identity: "two"})
	wantError(t, s.tryOnce(replaced), "to one", "to two", "switch-sink")

	grown := &cluster{name: "a,b,c", identity: "one"}
	grown.away.Store(true)
	p := s.start(s.config(grown))
	proctest.Eventually(t, "it asks again", func() bool { return grown.asked.Load() > 1 })
	equal(t, "events before it knows", grown.len(), 0)
	grown.away.Store(false)
	must(t, p.Wait(t.Context(), time.Time{}))
	p.stop()
	must(t, s.poller(replaced).Feed().SwitchSink(t.Context()))
	s.once(replaced)
}

type rowSink struct{ batches chan poller.Batch }

func (s rowSink) Describe(string) poller.Destination { return poller.Destination{Rows: true} }

func (s rowSink) Send(_ context.Context, b poller.Batch) error {
	s.batches <- b
	return nil
}

func TestASinkMayAskForRowsAndKeepThem(t *testing.T) {
	t.Parallel()
	s, sink := itemsStack(t, googleSQL), rowSink{make(chan poller.Batch, 10)}
	cfg := s.streamConfig(sink)
	cfg.Tables[0].IncludeColumns, cfg.Tables[0].OrderingLanes = []string{"Color"}, 1
	s.apply(inColor(1, "red"), inColor(2, "green"))
	s.apply(spanner.Delete(items, spanner.Key{1}))
	s.once(cfg)
	close(sink.batches)
	var got []string
	for b := range sink.batches {
		for i, e := range b.Events {
			got = append(got, fmt.Sprint(e.Op, " ", b.Rows[i][0].AsInterface(), " ", b.Rows[i][1].AsInterface(), " ", len(e.Data)))
		}
	}
	slices.Sort(got)
	equal(t, "rows", got, []string{string(event.Delete) + " 1 <nil> 0", "insert 1 red 0", "insert 2 green 0"})
}
