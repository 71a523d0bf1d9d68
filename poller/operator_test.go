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
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

func (s stack) topicSink(topic string) poller.Sink {
	must(s.t, s.Subscribe(s.t.Context(), topic, topic+"-events"))
	sink, err := pubsubsink.New(pubsubsink.Config{Client: s.PubSub, Topic: topic})
	must(s.t, err)
	return sink
}

func (s stack) drained(topic string) int {
	messages, err := s.Drain(s.t.Context(), topic+"-events")
	must(s.t, err)
	return len(messages)
}

func TestAFeedIsTiedToItsDestination(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.once(s.config(&recorder{})) // a sink with no name, like a release that stored none
	real, scratch := s.config(s.topicSink("real")), s.config(s.topicSink("scratch"))
	s.once(real)
	s.put(0, 3, 3, "a")
	wantError(t, s.tryOnce(scratch), "topics/real", "topics/scratch", "spez switch-sink", "feedName")
	wantError(t, s.findings(scratch), "spez switch-sink")
	_, err := s.poller(scratch).Feed().Resend(t.Context(), poller.RejectFilter{All: true})
	wantError(t, err, "spez switch-sink")
	s.once(real)
	equal(t, "messages", []int{s.drained("real"), s.drained("scratch")}, []int{3, 0})

	// A replica that still runs with the old topic stops, and sends nothing more.
	ended := make(chan error, 1)
	go func() { ended <- s.poller(real).Run(t.Context()) }()
	s.awaitPast(s.poller(real), s.put(3, 4, 1, "a"))
	must(t, s.poller(scratch).Feed().SwitchSink(t.Context()))
	wantError(t, <-ended, "spez switch-sink")
	s.put(4, 6, 2, "a")
	s.once(scratch)
	equal(t, "messages after the switch", []int{s.drained("real"), s.drained("scratch")}, []int{1, 2})
}

func TestSwitchingStreamsKeepsUnsentDeletes(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	old := s.streamConfig(rec)
	s.put(0, 3, 3, "a")
	s.once(old)
	s.apply(spanner.Delete(items, spanner.Key{0}))
	s.ddl("CREATE CHANGE STREAM fresh FOR " + items + " OPTIONS (value_capture_type = 'NEW_ROW')")
	fresh := old
	fresh.ChangeStream, fresh.Snapshot = "fresh", true
	wantError(t, s.poller(fresh).Feed().SwitchSource(t.Context()), "old source", "has no records from")

	s.once(old)
	s.apply(spanner.Delete(items, spanner.Key{1}))
	must(t, s.poller(fresh).Feed().SwitchSource(t.Context()))
	s.once(fresh)
	equal(t, "history", history(rec.all()[3:]), []string{"delete 0 /", "delete 1 /", "snapshot 2 blue/a"})
}

func TestLongSwitchingFromADroppedStreamReportsTheGap(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cfg := s.streamConfig(&recorder{})
	s.once(cfg)
	s.ddl("DROP CHANGE STREAM changes", "CREATE CHANGE STREAM fresh FOR "+items+" OPTIONS (value_capture_type = 'NEW_ROW')")
	cfg.ChangeStream, cfg.Snapshot = "fresh", true
	must(t, s.poller(cfg).Feed().SwitchSource(t.Context()))
	wantError(t, s.tryOnce(cfg), "may have missed changes to "+items, "deletes")
}

func TestARunningReplicaDoesNotUndoTheRemovalOfATable(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "more"))
	s.apply(item(items, 0, "a"), item("more", 1, "b"))
	rec := &recorder{}
	both := s.streamConfig(rec, items, "more")
	both.Snapshot = true
	one := both
	one.Tables = both.Tables[:1]
	ctx, cancel := context.WithTimeout(t.Context(), proctest.Patience)
	defer cancel()
	ended := make(chan error, 1)
	go func() { ended <- s.poller(both).Run(ctx) }()
	rec.await(t, 2)
	s.awaitPast(s.poller(both), rec.all()[1].CommitTime)

	must(t, s.poller(one).Feed().SwitchSource(t.Context()))
	wantError(t, <-ended, "no longer reads more", "switch-source")
	wantError(t, s.tryOnce(both), "no longer reads more") // its pod is started again
	s.once(one)
	equal(t, "events", rec.len(), 2)

	must(t, s.poller(both).Feed().SwitchSource(t.Context()))
	s.once(both)
	equal(t, "history", history(rec.all()[2:]), []string{"snapshot 1 blue/b"})
}

func TestLongATableWhoseSnapshotFailsHoldsUpNoOther(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for name, fault := range map[string]speztest.Fault{
		"errors":  {Err: status.Error(codes.DeadlineExceeded, "timed out")},
		"silence": {Stall: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Bad"))
			s.apply(item("Bad", 0, "bad"), item(items, 1, "good"))
			fault.Match = func(c speztest.Call) bool {
				read, _ := c.Request.(*spannerpb.ReadRequest)
				return read.GetTable() == "Bad"
			}
			mend := s.Inject(fault)
			rec := &recorder{}
			cfg := s.streamConfig(rec, "Bad", items)
			cfg.Snapshot, cfg.LeaseDuration = true, 500*time.Millisecond
			log := logged(&cfg)
			p := s.start(cfg)
			rec.await(t, 1)
			s.put(2, 3, 1, "live")
			rec.await(t, 2)
			log.await(t, "snapshot of table Bad")
			p.awaitError(t, 0, "Bad")
			if progress := p.Progress(); strings.Contains(progress[1].LastError, "Bad") {
				t.Errorf("the error is not Bad's alone: %+v", progress)
			}
			mend()
			rec.await(t, 3)
			equal(t, "history", history(rec.all()), []string{"snapshot 1 blue/good", "insert 2 blue/live", "snapshot 0 blue/bad"})
		})
	}
}

// pickySink is a recorder that is ready for only one table.
type pickySink struct {
	*recorder
	ready string
}

func (p pickySink) Check(_ context.Context, table string) error {
	if table != p.ready {
		return errors.New("not from here")
	}
	return nil
}

func TestATableIsTakenByTheReplicaThatCanCaptureIt(t *testing.T) {
	t.Parallel()
	s, tables := manyTables(t, 4)
	rec := &recorder{}
	s.once(s.config(rec, tables...))

	// If the two shared alike, half of the units would be left to the one that can run only t0.
	picky := s.start(s.config(pickySink{rec, "t0"}, tables...))
	s.awaitStatus(picky.Poller, "it has its unit", func(st poller.Status) bool { return st.Units[0].Owner != "" })
	s.start(s.config(rec, tables...))
	s.apply(item("t0", 0, "a"), item("t1", 1, "a"), item("t2", 2, "a"), item("t3", 3, "a"))
	rec.await(t, 4)
}

func TestLongSlowCommitsSlowTheFeedDown(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	cfg := s.config(rec)
	cfg.LeaseDuration = 2 * time.Second
	s.once(cfg)
	s.put(0, 3, 3, "a")
	s.Inject(speztest.Fault{Method: "Commit", Delay: 2200 * time.Millisecond})
	log := logged(&cfg)
	s.start(cfg)
	rec.await(t, 3)
	log.await(t, "commits are slow")
}

func TestAQueueSinkHiddenInAFunctionIsWarnedOf(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	out := s.outlet("queue")
	cfg := s.config(poller.SinkFunc(out.sink.Send))
	log := logged(&cfg)
	s.put(0, 40, 40, "a")
	s.once(cfg)
	exactlyOnce(t, out.collect(), 40)
	equal(t, "warnings", log.count("at least once, not exactly once"), 1)

	var counted atomic.Int64
	cfg = s.config(poller.Wrap(out.sink, func(ctx context.Context, b poller.Batch, next func(context.Context) error) error {
		counted.Add(int64(len(b.Events)))
		return next(ctx)
	}))
	log, commits := logged(&cfg), s.counter(tagged("spez-send"))
	s.put(40, 45, 5, "a")
	s.once(cfg)
	if log.count("at least once") > 0 || counted.Load() != 5 || commits.Load() == 0 {
		t.Errorf("a wrapped queue sink saw %d events, and %d calls committed events with their position", counted.Load(), commits.Load())
	}
	equal(t, "its destination", poller.Describe(cfg.Sink, items).Name, poller.Describe(out.sink, items).Name)
}

// small is a sink that takes no event of over 1,000 bytes.
type small struct{ poller.Sink }

func (s small) Describe(table string) poller.Destination {
	d := poller.Describe(s.Sink, table)
	d.MaxEventBytes = 1000
	return d
}

// rejectRows writes n rows, and has the feed reject them as too large.
func (s stack) rejectRows(cfg poller.Config, n int) {
	s.t.Helper()
	var mutations []*spanner.Mutation
	for id := range n {
		mutations = append(mutations, spanner.Insert(items, []string{"ID", "Color", "Name", "Score", "Timestamp"}, []any{id, "blue", "a", make([]byte, 1000), spanner.CommitTimestamp}))
	}
	s.apply(mutations...)
	cfg.Sink = small{cfg.Sink}
	if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrRejected) {
		s.t.Fatalf("Run = %v, want ErrRejected", err)
	}
}

const addScore = "ALTER TABLE " + items + " ADD COLUMN Score BYTES(MAX)"

func TestAResendOnlyEverLeavesOutMore(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, addScore)
	rec := &recorder{}
	cfg := s.config(rec)
	cfg.Tables[0].ExcludeColumns = []string{"Color"}
	s.rejectRows(cfg, 1)
	cfg.Tables[0].ExcludeColumns = []string{"Score"}
	_, err := s.poller(cfg).Feed().Resend(t.Context(), poller.RejectFilter{All: true})
	must(t, err)
	equal(t, "history", history(rec.all()), []string{"upsert 0 /a"})
}

func TestLongResendingManyRowsTakesFewCalls(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for _, kind := range sinkKinds {
		s := itemsStack(t, googleSQL, addScore)
		out := s.outlet(kind)
		cfg := s.config(out.sink)
		s.rejectRows(cfg, 300)
		cfg.Tables[0].Format = event.Binary
		calls := s.counter(func(speztest.Call) bool { return true })
		n, err := cleared(s.poller(cfg).Feed().Resend(t.Context(), poller.RejectFilter{All: true}))
		if must(t, err); n != 300 || calls.Load() > 100 {
			t.Errorf("%s: %d rows took %d calls", kind, n, calls.Load())
		}
		exactlyOnce(t, out.collect(), 300)
	}
}

func TestAStreamResendsADeletedRowAsADelete(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	var refuse atomic.Bool
	rec := &recorder{before: func(context.Context, poller.Batch) error {
		if refuse.Load() {
			return poller.Unsendable(errors.New("no"))
		}
		return nil
	}}
	cfg := s.streamConfig(rec)
	s.put(0, 1, 1, "a")
	s.once(cfg)
	refuse.Store(true)
	s.apply(spanner.Delete(items, spanner.Key{0}))
	wantError(t, s.tryOnce(cfg), "some rows were rejected")
	refuse.Store(false)
	_, err := s.poller(cfg).Feed().Resend(t.Context(), poller.RejectFilter{All: true})
	must(t, err)
	equal(t, "history", history(rec.all()), []string{"insert 0 blue/a", "delete 0 /"})
}

func TestTheTickLeavesAQueuesUnitAlone(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cfg := s.config(s.outlet("queue").sink)
	cfg.LeaseDuration, cfg.Tables[0].PollInterval, cfg.Tables[0].OrderingLanes = 400*time.Millisecond, time.Hour, 1
	last := s.put(0, 1, 1, "a")
	p := s.start(cfg)
	s.awaitPast(p.Poller, last)
	ticks := s.counter(func(c speztest.Call) bool { return c.Method == "Commit" && tagged("spez-checkpoint")(c) })
	awaitMore(t, ticks, 2)
	locks := s.counter(func(c speztest.Call) bool {
		read, _ := c.Request.(*spannerpb.ReadRequest)
		return read.GetTable() == "spez_units" && tagged("spez-checkpoint")(c)
	})
	awaitMore(t, ticks, 3)
	equal(t, "reads that lock the unit", locks.Load(), 0)
}

func TestCheckSaysWhichTablesItCouldNotCheck(t *testing.T) {
	t.Parallel()
	s, tables := manyTables(t, 4)
	// No table's check is answered until all have begun, so they must overlap.
	var begun atomic.Int32
	s.Inject(speztest.Fault{Err: status.Error(codes.DeadlineExceeded, "slow"), Match: func(c speztest.Call) bool {
		if read, _ := c.Request.(*spannerpb.ReadRequest); read == nil || !tagged("spez-check")(c) {
			return false
		}
		begun.Add(1)
		proctest.Eventually(t, "all checks have begun", func() bool { return begun.Load() == 4 })
		return true
	}})
	var failed []string
	for _, f := range s.poller(s.config(&recorder{}, tables...)).Check(t.Context()) {
		failed = append(failed, fmt.Sprintf("%s%t", f.Subject, f.Warning))
	}
	equal(t, "findings", slices.Compact(failed), []string{"t0false", "t1false", "t2false", "t3false"})
}
