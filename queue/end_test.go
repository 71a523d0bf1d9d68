package queue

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
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

func TestAJobHasProgressAndAResult(t *testing.T) {
	g := newRig(t, speztest.Config{Dialect: postgreSQL})
	g.send("", "a", "b")
	r := g.receiver(ReceiverConfig{MaxAttempts: 2})
	ds := g.claims(r, "a", "b")
	g.ok(errors.Join(ds[0].SetProgress(g.ctx, "half"), ds[0].SetResult([]byte("of a lost attempt"))))
	if j := g.job("a"); j.Progress != "half" || ds[0].LastAttempt {
		g.Errorf("%+v", j)
	}
	g.elapse("a")
	second := g.claims(r, "a")[0]
	if err := ds[0].SetProgress(g.ctx, "late"); !errors.Is(err, ErrClaimLost) || g.job("a").Progress != "" || !second.LastAttempt {
		g.Errorf("progress of a lost claim: %v", err)
	}
	if err := second.SetResult(make([]byte, 1<<20+1)); !errors.Is(err, ErrTooLarge) || !IsPermanent(err) {
		g.Error(err)
	}
	g.ok(errors.Join(second.SetResult([]byte{0, 255}), g.inTx(second.AckTx), r.Ack(g.ctx, ds[1])))
	if j := must(g.Wait(g.ctx, "a")); j.State != StateFinished || string(j.Result) != "\x00\xff" {
		g.Errorf("%+v", j)
	}
	if _, err := g.Wait(g.ctx, "b"); !errors.Is(err, ErrNoJob) {
		g.Errorf("a job with no result was kept: %v", err)
	}
}

func TestWaitTellsHowAJobEnded(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	other := must(New(Config{Client: must(g.env.NewClient(g.ctx, "waiter")), Name: "jobs"}))
	var reads atomic.Int32
	g.env.Inject(speztest.Fault{Caller: "waiter", Method: "StreamingRead", Match: func(speztest.Call) bool { return reads.Add(1) < 0 }})
	ack := func(d *Delivery) error { return r.Ack(g.ctx, d) }
	abort := func(*Delivery) error { _, err := g.Abort(g.ctx, "a"); return err }
	// Each but the first follows a record of the job before it.
	for _, c := range []struct {
		want State
		end  func(*Delivery) error
	}{
		{StateFinished, ack}, {StateCancelled, abort}, {StateFinished, ack},
		{StateCancelled, func(d *Delivery) error {
			var stalled atomic.Bool
			stall := func(speztest.Call) bool { stalled.Store(true); return true }
			defer g.env.Inject(speztest.Fault{Caller: "waiter", Match: stall, Stall: true})()
			proctest.Eventually(t, "the wait stalls", stalled.Load)
			err := r.Nack(g.ctx, Permanent(errors.New("no")), d)
			must(g.Purge(g.ctx, "a"))
			return err
		}},
		{StateDead, func(d *Delivery) error { return r.Nack(g.ctx, Permanent(errors.New("no")), d) }},
	} {
		g.send("", "a")
		d, ended := g.claims(r, "a")[0], make(chan State, 1)
		reads.Store(0)
		go func() {
			j, _ := other.Wait(g.ctx, "a")
			ended <- j.State
		}()
		proctest.Eventually(t, "a second look", func() bool { return reads.Load() > 2 })
		g.ok(c.end(d))
		if got := await(g, "the wait", ended); got != c.want {
			t.Errorf("it ended as %q, want %s", got, c.want)
		}
		if _, err := g.Get(g.ctx, "a"); c.want != StateDead && !errors.Is(err, ErrNoJob) {
			t.Errorf("it was kept: %v", err)
		}
		if j, err := g.Wait(g.ctx, "a"); c.want != StateDead && !errors.Is(err, ErrNoJob) {
			t.Errorf("a wait that begins after the end finds it %s: %v", j.State, err)
		}
	}
}

func TestACancelledJobIsKeptLikeAFinishedOne(t *testing.T) {
	g := newRig(t, speztest.Config{Dialect: postgreSQL})
	g.control(Controls{Keep: time.Hour})
	g.send("", "a", "b")
	must(g.Cancel(g.ctx, "a"))
	r := g.receiver(ReceiverConfig{})
	g.ok(r.Ack(g.ctx, g.claims(r, "b")...))
	jobs, _, err := g.List(g.ctx, ListOptions{State: StateCancelled})
	if err != nil || len(jobs) != 1 || jobs[0].State != StateCancelled || string(jobs[0].Payload) != "a" {
		g.Errorf("%+v, %v", jobs, err)
	}
	if n := must(g.Count(g.ctx, ListOptions{State: StateFinished})); n != 2 {
		g.Errorf("%d have ended", n)
	}
}

// The hook sends a message with a random key, so each call that takes effect leaves one.
func TestOnDeadRunsOnceForEachDeadLetter(t *testing.T) {
	g := plainRig(t)
	g.ok(charge.Send(g.ctx, g.Queue, 0, Message{Key: "crashed"}))
	g.claims(g.receiver(ReceiverConfig{}), "crashed")
	g.elapse("crashed")
	for _, key := range []string{"failed", "hook fails", "hook panics"} {
		g.ok(charge.Send(g.ctx, g.Queue, 1, Message{Key: key}))
	}
	g.env.Inject(speztest.Fault{Method: "Commit", DropReply: true, Times: 1, Match: callersCommit})
	var handled atomic.Int32
	var called sync.Map
	w := g.worker(WorkerConfig{})
	Handle(w, charge, KindConfig{MaxAttempts: 1, MinBackoff: time.Millisecond,
		OnDead: func(ctx context.Context, tx *spanner.ReadWriteTransaction, d DeadLetter) error {
			err := email.SendTx(ctx, tx, g.Queue, d.Key+": "+d.LastError[:8], Message{Delay: time.Hour})
			if _, again := called.LoadOrStore(d.Key, true); !again && d.Key == "hook fails" {
				return errors.New("not yet")
			} else if !again && d.Key == "hook panics" {
				panic("not yet")
			}
			return err
		}}, func(context.Context, *Delivery, int) error {
		handled.Add(1)
		return errors.New("declined")
	})
	stop := g.start(w.Run)
	g.reaches(Stats{Dead: 4, Delayed: 4})
	stop()
	jobs, _, err := g.List(g.ctx, ListOptions{Kind: email.Name})
	var got []string
	for _, j := range jobs {
		got = append(got, must(email.Decode(j.Payload)))
	}
	want := []string{"crashed: the leas", "failed: declined", "hook fails: declined", "hook panics: declined"}
	if slices.Sort(got); err != nil || !slices.Equal(got, want) || handled.Load() != 3 {
		g.Errorf("%d attempts, and the hooks sent %q: %v", handled.Load(), got, err)
	}
	if j := g.job("hook fails"); j.Attempts != 1 || len(j.Errors) != 1 {
		g.Errorf("%+v", j)
	}
}

// The hook's transaction is held up before it begins, since the emulator would let no other run beside it.
func TestAHookThatHangsHoldsUpNoJobThatWasClaimedWithItsOwn(t *testing.T) {
	g := plainRig(t)
	g.ok(charge.Send(g.ctx, g.Queue, 0, Message{Key: "crashed"}))
	g.claims(g.receiver(ReceiverConfig{}), "crashed")
	g.elapse("crashed")
	g.ok(charge.Send(g.ctx, g.Queue, 1, Message{Key: "healthy"}))
	release := g.env.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
		req, _ := c.Request.(*sppb.ReadRequest)
		return req.GetRequestOptions().GetRequestTag() == "spez-queue-fence" && req.RequestOptions.TransactionTag == ""
	}})
	w, found := g.worker(WorkerConfig{}), make(chan State, 1)
	hook := func(context.Context, *spanner.ReadWriteTransaction, DeadLetter) error { return nil }
	Handle(w, charge, KindConfig{MaxAttempts: 1, MinBackoff: time.Hour, OnDead: hook}, func(ctx context.Context, _ *Delivery, _ int) error {
		j, err := g.Get(ctx, "crashed")
		found <- j.State
		return err
	})
	g.start(w.Run)
	if state := await(g, "the healthy job", found); state != StateInFlight {
		t.Fatalf("the healthy job started only once the other was %s", state)
	}
	release()
	g.reaches(Stats{Dead: 1})
}

func TestAHookThatRetriesItsJobKeepsTheIdempotencyKey(t *testing.T) {
	g := plainRig(t)
	g.ok(charge.Send(g.ctx, g.Queue, 0, Message{Key: "a"}))
	w, keys := g.worker(WorkerConfig{}), make(chan string)
	hook := func(ctx context.Context, tx *spanner.ReadWriteTransaction, d DeadLetter) error {
		_, err := g.RetryTx(ctx, tx, d.Key)
		return err
	}
	Handle(w, charge, KindConfig{MaxAttempts: 1, OnDead: hook}, func(ctx context.Context, d *Delivery, _ int) error {
		select {
		case keys <- d.IdempotencyKey():
		case <-ctx.Done():
		}
		return errors.New("declined")
	})
	g.start(w.Run)
	if first, second := await(g, "an attempt", keys), await(g, "another", keys); first != second {
		t.Errorf("the key was %s, and then %s", first, second)
	}
}

func callersCommit(c speztest.Call) bool {
	req, ok := c.Request.(*sppb.CommitRequest)
	return ok && req.GetRequestOptions().GetTransactionTag() == ""
}

func TestIdempotencyKeyFollowsTheJob(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	g.send("", "order-7")
	first := g.claims(r, "order-7")[0]
	for d, again := first, 0; again < 2; again++ {
		g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), d))
		must(g.Redrive(g.ctx, "order-7"))
		if d = g.claims(r, "order-7")[0]; d.IdempotencyKey() != first.IdempotencyKey() {
			t.Error("a redrive changed the key")
		}
	}
	g.ok(g.Send(g.ctx, Message{Key: "order-7", IfExists: IfExistsReplace}))
	if key := g.claims(r, "order-7")[0].IdempotencyKey(); key == first.IdempotencyKey() || len(key) != 32 {
		t.Errorf("the next job has %q", key)
	}
}

func TestAJobIsFoundAmongMany(t *testing.T) {
	g := plainRig(t)
	var msgs []Message
	for i, key := range numbered("m", 250) {
		msgs = append(msgs, Message{Key: key, Kind: fmt.Sprint("kind ", i%2), Delay: 48 * time.Hour})
	}
	g.ok(g.Send(g.ctx, append(msgs,
		Message{Key: "soon/2", Kind: "rare", Delay: 25 * time.Hour}, Message{Key: "soon/1", Group: "g", Delay: 24 * time.Hour})...))
	for want, opts := range map[string]ListOptions{
		"soon/1 soon/2": {Limit: 2}, "soon/1 soon/2 ": {KeyPrefix: "soon/"}, "soon/2": {Kind: "rare"}, "soon/1": {Group: "g"},
		"m000241 m000243": {State: StateDelayed, KeyPrefix: "m00024", Kind: "kind 1", Limit: 2}, "": {Kind: "none"},
	} {
		jobs, _, err := g.List(g.ctx, opts)
		if err != nil || !slices.EqualFunc(jobs, strings.Fields(want), func(j Job, key string) bool { return j.Key == key }) {
			g.Errorf("%+v gave %d jobs, want %s: %v", opts, len(jobs), want, err)
		}
	}
	if n := must(g.Count(g.ctx, ListOptions{Kind: "kind 0"})); n != 125 {
		g.Errorf("counted %d", n)
	}
}

func TestWorkersAreSeenUntilTheyStop(t *testing.T) {
	g := newRig(t, speztest.Config{Dialect: postgreSQL})
	w := must(NewWorker(WorkerConfig{Queues: []Weighted{{Queue: g.Queue}}, Receiver: ReceiverConfig{Name: "mailer"}}))
	handled := make(chan string, 1)
	Handle(w, email, KindConfig{}, func(_ context.Context, _ *Delivery, s string) error { handled <- s; return nil })
	stop := g.start(w.Run)
	proctest.Eventually(g.TB, "the worker", func() bool { return len(must(g.Workers(g.ctx))) == 1 })
	if got := must(g.Workers(g.ctx))[0]; got.Name != "mailer" || !slices.Equal(got.Kinds, []string{"email"}) || !got.Idle {
		g.Errorf("%+v", got)
	}
	// Mutations from the store wake nobody, like those of another process.
	must(g.store.Client.Apply(g.ctx, g.store.Inserts(must(keyed(email, "a", "hello").outgoing(time.Now())).Row)))
	await(g, "the job", handled)
	g.ok(g.store.Heartbeat(g.ctx, store.Worker{ID: 1, Name: "crashed"}))
	stop()
	g.ok(g.exec(spanner.NewStatement("UPDATE jobs_spez_workers SET seen_at = '2020-01-01T00:00:00Z' WHERE TRUE")))
	if left := must(g.Workers(g.ctx)); len(left) > 0 {
		g.Errorf("%+v", left)
	}
}
