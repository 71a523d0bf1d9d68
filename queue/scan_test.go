package queue

import (
	"errors"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

// On a busy queue, a read of all sections from their start steps over days of
// deleted entries.
func TestASweepTooSlowForOneCallStillEnds(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, Message{Key: "a"}))
	g.env.Inject(speztest.Fault{Err: grpcstatus.Error(codes.DeadlineExceeded, "too slow"), Match: func(c speztest.Call) bool {
		read, _ := c.Request.(*sppb.ReadRequest)
		return read.GetRequestOptions().GetRequestTag() == "spez-queue-scan" && len(read.GetKeySet().GetRanges()) > 1
	}})
	r := g.receiver(ReceiverConfig{})
	if _, err := r.Claim(g.ctx, 1); err == nil {
		t.Fatal("the first claim met no fault")
	}
	g.claims(r, "a")
}

func TestABacklogFromSQLHidesNoScheduleAndNoTenant(t *testing.T) {
	g := plainRig(t)
	const backlog = 100
	var rows []*spanner.Mutation // as the statement writes them, which is slow on the emulator
	for i, key := range numbered("m", backlog) {
		rows = append(rows, spanner.InsertMap("jobs", map[string]any{
			"key_hash": i, "message_key": key, "state": "_incoming", "shard": i % 16, "seq": 0, "size": 0,
			"due_at": time.Unix(0, 0), "changed_at": spanner.CommitTimestamp, "spez_format_1": true,
		}))
	}
	must(g.store.Client.Apply(g.ctx, rows))
	g.ok(g.Send(g.ctx, Message{Tenant: "small"}))
	g.ok(g.Schedule(g.ctx, Schedule{Key: "report", Cron: "@daily"}))
	g.owe("report", time.Now().Add(-time.Minute))

	scanner := store.Scanner{Store: g.store, Reads: &pace.Pace{Least: time.Minute, Most: time.Minute}}
	found := must(scanner.Scan(g.ctx, 64, must(g.store.Now(g.ctx)), store.Floors{}))
	if len(found.Maintenance) >= backlog || found.Maintenance[0].Key != "report" || len(found.Rung) != 1 {
		t.Errorf("one look found %d tenants, and %d rows, first %q", len(found.Rung), len(found.Maintenance), found.Maintenance[0].Key)
	}
}

func TestKeptKeysAreFreedFasterThanASweepAtATime(t *testing.T) {
	g := plainRig(t)
	keys, r := numbered("m", 400), g.receiver(ReceiverConfig{})
	var msgs []Message
	for _, key := range keys {
		msgs = append(msgs, Message{Key: key, UniqueFor: time.Nanosecond})
	}
	g.ok(g.Send(g.ctx, msgs...))
	began := time.Now()
	g.ok(r.Ack(g.ctx, g.claims(r, keys...)...))
	acked := time.Now() // a key is kept by an estimate of Spanner's time, which errs late by a read's delay at most
	proctest.Eventually(t, "all keys are due", func() bool { return must(g.Stats(g.ctx)).Time.After(acked.Add(acked.Sub(began))) })
	g.claims(r)
	g.send("", keys...)
}

// A change stream may record the whole of each row that a commit touches.
func TestACommitThatIsTooLargeIsMadeSmaller(t *testing.T) {
	g := plainRig(t)
	g.send("", numbered("m", 100)...)
	g.env.Inject(speztest.Fault{Err: grpcstatus.Error(codes.InvalidArgument, "too large"), Match: func(c speztest.Call) bool {
		commit, _ := c.Request.(*sppb.CommitRequest)
		return slices.ContainsFunc(commit.GetMutations(), func(m *sppb.Mutation) bool { return len(m.GetDelete().GetKeySet().GetKeys()) > 50 })
	}})
	r := g.receiver(ReceiverConfig{})
	ds := must(r.Claim(g.ctx, 100))
	for range 2 {
		_ = r.Ack(g.ctx, ds...)
	}
	g.ok(r.Ack(g.ctx, ds...))
	g.has(Stats{})
}

func TestLargeDeadLettersArePurgedInSeveralCommits(t *testing.T) {
	g := plainRig(t)
	keys, r := numbered("m", 4), g.receiver(ReceiverConfig{})
	g.send("", keys...)
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), g.claims(r, keys...)...))
	for _, key := range keys {
		g.set(key, map[string]any{"size": store.CommitBytes / 2})
	}
	before := g.env.Count("Commit")
	if n := must(g.Purge(g.ctx, keys...)); n != 4 || g.env.Count("Commit")-before != 2 {
		t.Errorf("%d were purged in %d commits", n, g.env.Count("Commit")-before)
	}
}
