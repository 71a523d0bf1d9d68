package poller_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/tableplan"
	"github.com/spez/spez/speztest"
)

// stateText returns the keys and texts of the state tables.
func (s stack) stateText() string {
	var all strings.Builder
	for table, columns := range map[string][]string{
		"spez_feeds": {"feed", "source", "bindings", "last_exit"}, "spez_tables": {"feed", "history"},
		"spez_replicas": {"feed", "health"}, "spez_units": {"feed"}, "spez_rejects": {"feed"},
	} {
		must(s.t, s.Spanner.Single().Read(s.t.Context(), table, spanner.AllKeys(), columns).Do(func(r *spanner.Row) error {
			for i := range columns {
				all.WriteString(r.ColumnValue(i).GetStringValue() + "\n")
			}
			return nil
		}))
	}
	return all.String()
}

func TestHealthIsSharedAndHoldsNoRowData(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Other"), "CREATE CHANGE STREAM changes FOR "+items+", Other OPTIONS (value_capture_type = 'NEW_ROW')")
	var mode atomic.Value
	sink := &recorder{before: func(ctx context.Context, b poller.Batch) error {
		for b.Events[0].Table == items && mode.Load() == "hang" && ctx.Err() == nil {
			time.Sleep(5 * time.Millisecond)
		}
		if b.Events[0].Table == items && mode.Load() == "fail" {
			return status.Errorf(codes.PermissionDenied, "may not take %s", b.Events[0].Data)
		}
		return ctx.Err()
	}}
	cfg := s.config(sink, items, "Other")
	cfg.ChangeStream, cfg.LeaseDuration = "changes", 3*time.Second
	var lone atomic.Int64
	s.Inject(speztest.Fault{Method: "Commit", Match: func(c speztest.Call) bool {
		if text := fmt.Sprint(c.Request.(*spannerpb.CommitRequest).GetMutations()); strings.Contains(text, "#health") && !strings.Contains(text, "spez_replicas") {
			lone.Add(1)
		}
		return false
	}})
	await := func(what string, ok func(mine, other poller.TableStatus) bool) (mine poller.TableStatus) {
		proctest.Eventually(t, what, func() bool {
			got, err := poller.Feed{State: s.Spanner, Name: "default"}.Status(t.Context())
			must(t, err)
			mine = got.ByTable[items]
			return ok(mine, got.ByTable["Other"])
		})
		return mine
	}
	// A stall of the machine is a problem too, and can take the place of the one that a round looks for.
	proctest.Eventually(t, "one problem lasts from the hang to the failure, and is remembered", func() bool {
		mode.Store("hang")
		p := s.start(cfg)
		defer p.stop()
		s.put(0, 1, 1, "top-secret")
		hung := await("the hang shows", func(mine, other poller.TableStatus) bool {
			return mine.Problem.What != "" && slices.Equal(other.WaitsFor, []string{items})
		})
		mode.Store("fail")
		failed := await("the failure shows", func(mine, other poller.TableStatus) bool {
			return strings.Contains(mine.Problem.What, "PermissionDenied") && slices.Equal(other.WaitsFor, []string{items})
		})
		p.awaitError(t, 0, "top-secret")
		text := s.stateText()
		if strings.Contains(text, "top-secret") {
			t.Fatalf("the state is:\n%s", text)
		}
		mode.Store("")
		over := await("it is over", func(mine, other poller.TableStatus) bool {
			return mine.Problem == poller.Problem{} && other.WaitsFor == nil
		})
		return hung.Problem.Stalled && failed.Problem.Since.Equal(hung.Problem.Since) && strings.Contains(text, "spez setup --print") &&
			over.Rate > 0 && over.LastProblem.What == failed.Problem.What
	})
	if strings.Contains(s.stateText(), "#health") || lone.Load() > 0 {
		t.Errorf("health outlasts its lease, or took %d commits of its own", lone.Load())
	}
}

func TestAFatalFaultIsOnRecord(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "CREATE CHANGE STREAM changes FOR "+items+" OPTIONS (value_capture_type = 'NEW_ROW')")
	cfg := s.config(new(recorder))
	p, ended := s.poller(cfg), make(chan error, 1)
	go func() { ended <- p.Run(t.Context()) }()
	s.awaitPast(p, s.put(0, 1, 1, "a"))
	cfg.ChangeStream = "changes"
	must(t, s.poller(cfg).Feed().SwitchSource(t.Context()))
	if err, exit := <-ended, s.status(p).Exit; err == nil || !strings.Contains(err.Error(), exit.What+": "+exit.Fix) || exit.What == "" {
		t.Errorf("the run ended with %v, and the record has %+v", err, exit)
	}
}

func TestPauseResumeAndDelete(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		s, sink, ctx := itemsStack(t, d), new(recorder), t.Context()
		cfg := s.config(sink)
		cfg.Feed = "default2" // its keys begin like those of the feed that is deleted
		s.once(cfg)
		neighbour := s.stateText()
		cfg.Feed, cfg.LeaseDuration = "", 3*time.Second
		feed := s.poller(cfg).Feed()
		if feed.Pause(ctx) == nil || feed.Delete(ctx, poller.DeleteOptions{Force: true}) == nil {
			t.Error("a feed that never ran was paused or deleted")
		}
		p := s.start(cfg)
		s.awaitPast(p.Poller, s.put(0, 5, 5, "a"))
		must(t, feed.Pause(ctx))
		s.awaitStatus(p.Poller, "it stands still", func(st poller.Status) bool { return len(st.Replicas) == 1 && st.ByReplica[st.Replicas[0]].Paused })
		at := s.put(5, 10, 5, "a")
		s.awaitStatus(p.Poller, "it ticks on", func(st poller.Status) bool {
			return len(st.Replicas) == 1 && st.ByReplica[st.Replicas[0]].Renewed.After(at)
		})
		if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrPaused) || sink.len() != 5 {
			t.Fatalf("while paused: %v, and %d events", err, sink.len())
		}
		if err := feed.Delete(ctx, poller.DeleteOptions{Force: true}); err == nil || !strings.Contains(err.Error(), "stop all its replicas") {
			t.Fatalf("deleting a running feed: %v", err)
		}
		must(t, feed.Resume(ctx))
		s.awaitPast(p.Poller, at)
		exactlyOnce(t, sink.all(), 10)
		p.stop()

		must(t, feed.Pause(ctx))
		s.apply(rejected("default", items, "id"))
		if err := feed.Delete(ctx, poller.DeleteOptions{}); err == nil {
			t.Fatal("a rejected row was forgotten without force")
		}
		must(t, feed.Delete(ctx, poller.DeleteOptions{Force: true}))
		equal(t, "what is left", slices.Sorted(strings.Lines(s.stateText())), slices.Sorted(strings.Lines(neighbour)))
	})
}

func TestAReplicaThatAPauseDidNotSeeTakesNothing(t *testing.T) {
	t.Parallel()
	s, sink := itemsStack(t, googleSQL), new(recorder)
	cfg := s.config(sink)
	s.once(cfg)
	s.put(0, 1, 1, "a")
	cfg.OnTake = func(u poller.Unit) { t.Errorf("it took %s", u) }
	ticks := s.counter(tagged("spez-checkpoint"))
	release := s.Inject(speztest.Fault{Match: tagged("spez-checkpoint"), Stall: true})
	p := s.start(cfg)
	proctest.Eventually(t, "it has read the state, and means to take the table", func() bool { return ticks.Load() > 0 })
	must(t, p.Feed().Pause(t.Context()))
	release()
	s.awaitStatus(p.Poller, "it stands still", func(st poller.Status) bool { return len(st.Replicas) == 1 && st.ByReplica[st.Replicas[0]].Paused })
	equal(t, "events", sink.len(), 0)
}

func TestAReplicaWhoseLeaseHasLapsedQueuesNothingAfterAPause(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	out := s.outlet("queue")
	cfg := s.config(out.sink)
	cfg.LeaseDuration = time.Second
	p := s.start(cfg)
	s.awaitPast(p.Poller, s.put(0, 1, 1, "a"))
	release := s.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
		return tagged("spez-checkpoint")(c) && c.Method != "Commit" // an open transaction would hold up the emulator
	}})
	s.awaitStatus(p.Poller, "its lease lapses", func(st poller.Status) bool { return len(st.Replicas) == 0 })
	s.put(1, 2, 1, "a")
	awaitMore(t, s.counter(tagged("spez-scan")), 2)
	must(t, p.Feed().Pause(t.Context()))
	release()
	s.awaitStatus(p.Poller, "it stands still", func(st poller.Status) bool { return len(st.Replicas) == 1 && st.ByReplica[st.Replicas[0]].Paused })
	equal(t, "sent", column(out.collect(), "ID"), []string{"0"})
}

// runOnAShortLease returns a replica that has begun its feed and sent a row, and the result of its run.
func runOnAShortLease(t *testing.T) (stack, *poller.Poller, <-chan error) {
	t.Helper()
	s := itemsStack(t, googleSQL)
	cfg := s.config(new(recorder))
	cfg.LeaseDuration = 500 * time.Millisecond
	p, ended := s.poller(cfg), make(chan error, 1)
	go func() { ended <- p.Run(t.Context()) }()
	s.awaitPast(p, s.put(0, 1, 1, "a"))
	return s, p, ended
}

func TestAReplicaThatWasAwayDoesNotReviveADeletedFeed(t *testing.T) {
	t.Parallel()
	s, p, ended := runOnAShortLease(t)
	back := s.Inject(speztest.Fault{Match: tagged("spez-checkpoint"), Err: status.Error(codes.Internal, "away")})
	proctest.Eventually(t, "its own progress tells of the outage", func() bool { return strings.Contains(p.Progress()[0].Problem.What, "storing positions") })
	proctest.Eventually(t, "the lease lapses", func() bool { return p.Feed().Delete(t.Context(), poller.DeleteOptions{}) == nil })
	back()
	if err := <-ended; err == nil || !strings.Contains(err.Error(), "deleted") || s.stateText() != "" {
		t.Errorf("the run ended with %v, and left:\n%s", err, s.stateText())
	}
}

// The monitor stores each table's history, and may be the first to look after a deletion.
func TestASchemaCheckLeavesNothingOfADeletedFeed(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cat := &catalog.Catalog{Client: s.Spanner, Timeout: time.Minute}
	feed := &monitor.Feed{
		Settings: state.Settings{Tables: []state.Table{{ID: items}}}, Catalog: cat,
		Tables: tableplan.Tables{tableplan.New(tableplan.Settings{Name: items, TimestampColumn: "Timestamp"}, nil, cat)},
		Store:  store.Store{Client: s.Spanner, Feed: "default", Timeout: time.Minute},
	}
	m := monitor.New(monitor.Config{Feed: feed, Begun: func() bool { return true }})
	wantError(t, m.Refresh(t.Context()), "deleted")
	equal(t, "what is left", s.stateText(), "")
}

func TestAChangeThatRacesADeletionStoresNothing(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cfg := s.config(new(recorder))
	s.once(cfg)
	begun := s.counter(tagged("spez-rewind"))
	release := s.Inject(speztest.Fault{Match: tagged("spez-rewind"), Stall: true})
	p, ended := s.poller(cfg), make(chan error, 1)
	go func() {
		_, err := p.Feed().Rewind(t.Context(), time.Now().Add(-time.Minute))
		ended <- err
	}()
	proctest.Eventually(t, "the rewind has read the feed, and begins to change it", func() bool { return begun.Load() > 0 })
	must(t, p.Feed().Delete(t.Context(), poller.DeleteOptions{}))
	release()
	wantError(t, <-ended, "deleted")
	equal(t, "what is left", s.stateText(), "")
}

func rejected(feed, table, id string) *spanner.Mutation {
	return spanner.Insert("spez_rejects", []string{"feed", "table_name", "event_id", "row_key", "row_key_text", "committed_at", "reason"},
		[]any{feed, table, id, []byte{1}, "ID=1", time.Now(), "too large"})
}

func TestRejectsArePaged(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Other"))
	s.once(s.config(new(recorder), items, "Other"))
	var rows []*spanner.Mutation
	for i := range 1100 {
		rows = append(rows, rejected("default", []string{items, "other"}[i%2], fmt.Sprint(i)))
	}
	s.apply(rows...)
	feed, seen := poller.Feed{State: s.Spanner, Name: "default"}, map[string]string{}
	for after := (poller.Reject{}); ; {
		page, err := feed.Rejects(t.Context(), after, 400)
		if must(t, err); len(page) == 0 {
			break
		}
		for _, after = range page {
			seen[after.ID] += after.Table
		}
	}
	equal(t, "rows", []any{len(seen), seen["0"], seen["1099"]}, []any{1100, items, "Other"})
	n, err := feed.Dismiss(t.Context(), poller.RejectFilter{Tables: []string{"Other"}})
	must(t, err)
	equal(t, "dismissed", n, 550)
}

// A table that is too small to cut into ranges has a total all the same, and keeps it over a restart.
func TestLongABackfillKeepsItsProgress(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for name, setUp := range map[string]func(*poller.Config){
		"measured":     func(cfg *poller.Config) { cfg.MaxBufferBytes = 1 },
		"read at once": func(*poller.Config) {},
		"as a snapshot": func(cfg *poller.Config) {
			cfg.ChangeStream, cfg.Snapshot, cfg.LeaseDuration = "changes", true, 4*time.Second
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := itemsStack(t, googleSQL, "CREATE CHANGE STREAM changes FOR "+items+" OPTIONS (value_capture_type = 'NEW_ROW')")
			s.put(0, 1500, 500, "a")
			var sent atomic.Int64
			var seen sync.Map // a lapsed lease repeats rows
			cfg := s.config(poller.SinkFunc(func(ctx context.Context, b poller.Batch) error {
				for _, e := range b.Events {
					if _, again := seen.LoadOrStore(string(e.Data), true); !again {
						sent.Add(1)
					}
				}
				switch n := sent.Load(); {
				case n > 1200:
					<-ctx.Done()
				case n > 600:
					time.Sleep(50 * time.Millisecond)
				}
				return ctx.Err()
			}))
			cfg.LeaseDuration, cfg.GracePeriod, cfg.Tables[0].BatchSize, cfg.Tables[0].OrderingLanes = time.Second, time.Millisecond, 50, 1
			cfg.Tables[0].Unordered = true
			setUp(&cfg)
			p := s.start(cfg)
			s.awaitStatus(p.Poller, "it has a total and a time", func(st poller.Status) bool {
				return st.Backfills[items].Rows >= 1100 && st.ByTable[items].TimeLeft > 0
			})
			p.stop()
			// The count is an estimate if the table came to be cut into ranges.
			if got := s.status(p.Poller).Backfills[items]; got.Rows < 1100 || got.Rows > 1250 || got.Total != 1500 {
				t.Errorf("with no replica, the progress is %+v", got)
			}
		})
	}
}
