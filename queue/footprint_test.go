package queue

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

// footprint checks every request of a queue against what real Spanner punishes and the emulator does not.
type footprint struct {
	testing.TB
	mu sync.Mutex
	// oldest is the earliest time at which a read may start, and zero until floors are expected.
	oldest time.Time
	// unfloored counts the reads of each group from its start.
	unfloored map[string]int
	seen      map[string]bool // the tags of reads of ranges
}

func (g *rig) footprint() *footprint {
	f := &footprint{TB: g.TB, unfloored: map[string]int{}, seen: map[string]bool{}}
	g.env.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		switch req := c.Request.(type) {
		case *sppb.ReadRequest:
			f.read(req)
		case *sppb.ExecuteSqlRequest:
			if locks(req.GetTransaction()) && req.GetRequestOptions().GetTransactionTag() != "" {
				f.Errorf("a transaction ran %s", req.GetSql())
			}
		case *sppb.BeginTransactionRequest:
			if tag := req.GetRequestOptions().GetTransactionTag(); tag != "" && !req.GetOptions().GetExcludeTxnFromChangeStreams() {
				f.Errorf("%s is not kept out of change streams", tag)
			}
		}
		return false
	}})
	return f
}

func locks(tx *sppb.TransactionSelector) bool {
	return tx.GetId() != nil || tx.GetBegin().GetReadWrite() != nil
}

func (f *footprint) read(req *sppb.ReadRequest) {
	tag, ranges := req.GetRequestOptions().GetRequestTag(), req.GetKeySet().GetRanges()
	if locks(req.GetTransaction()) && (len(ranges) > 0 || req.GetKeySet().GetAll() || req.GetIndex() != "") {
		f.Errorf("%s locks a range of %s %s", tag, req.GetTable(), req.GetIndex())
	}
	if f.oldest.IsZero() {
		return
	}
	for _, r := range ranges {
		var start []string
		for _, v := range cmp.Or(r.GetStartClosed(), r.GetStartOpen()).GetValues() {
			start = append(start, v.GetStringValue())
		}
		f.seen[strings.TrimPrefix(tag, "spez-queue-")] = true
		switch {
		case req.GetIndex() == "jobs_by_group" && len(start) > 1:
		case req.GetIndex() == "jobs_by_group":
			f.unfloored[start[0]]++
		case req.GetIndex() == "" || start[0] == "dead": // only an operator deletes dead letters
		case !slices.ContainsFunc(start[1:], func(v string) bool { t, _ := time.Parse(time.RFC3339, v); return t.After(f.oldest) }):
			f.Errorf("%s starts at %v", tag, start)
		}
	}
}

func TestLongReadsStartAtFloorsAndTransactionsLockNoRange(t *testing.T) {
	proctest.Long(t)
	g := plainRig(t)
	f := g.footprint()
	g.control(Controls{InFlight: 50, Keep: time.Hour, PerTenant: Limit{InFlight: 10, Rate: 1000}})
	g.ok(g.Schedule(g.ctx, Schedule{Key: "s", Cron: "@yearly"}))
	g.ok(g.Send(g.ctx, Message{Key: "t", Tenant: "t"}))
	first := g.receiver(ReceiverConfig{}) // it stores the floors
	g.ok(first.Ack(g.ctx, g.claims(first, "t")...))
	f.mu.Lock()
	f.oldest = time.Now().Add(-20 * time.Minute)
	f.mu.Unlock()

	// Each round has a new receiver, and each message enters its group empty.
	for round := range 12 {
		r := g.receiver(ReceiverConfig{})
		g.ok(g.Send(g.ctx, inOwnGroups(numbered("g", 20))...))
		g.ok(g.Send(g.ctx, Message{Key: "follower", Group: "g000000"}, Message{Key: "later", Delay: time.Hour}))
		ds := g.claims(r, numbered("g", 20)...)
		g.ok(errors.Join(g.inTx(ds[0].AckTx), r.Extend(g.ctx, time.Hour, ds[1:]...), r.Ack(g.ctx, ds[1:]...)))
		must(g.Cancel(g.ctx, "follower", "later"))
		g.ok(g.Send(g.ctx, Message{Key: "t", Tenant: "t"}))
		d := g.claims(r, "t")[0]
		g.ok(errors.Join(d.SetProgress(g.ctx, "half"), d.SetResult([]byte("done")), r.Ack(g.ctx, d)))
		if round%4 == 0 {
			must(g.StatsUpTo(g.ctx, 10))
			must(g.Schedules(g.ctx))
			must(g.depth(g.ctx))
			must(g.Tenants(g.ctx))
			must(g.store.RaiseFloors(g.ctx, 0, false))
			_, _, err := g.List(g.ctx, ListOptions{})
			g.ok(err)
		}
	}
	now := must(g.store.Now(g.ctx)).Read
	floors := must(g.store.RaiseFloors(g.ctx, 0, true))
	if floor := floors[store.Section{State: claim.Ready, Shard: 3}]; floor.Before(now) {
		t.Errorf("the floor of an empty queue is %v behind", now.Sub(floor))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	// The chance that none of 20 groups has a floor after 11 claims each is under one in a million.
	if !slices.ContainsFunc(slices.Collect(maps.Values(f.unfloored)), func(n int) bool { return n < 12 }) {
		t.Errorf("every group was read from its start in every round: %v", f.unfloored)
	}
	for _, tag := range []string{"scan", "stats", "list", "group", "controls", "floors", "lanes", "overdue"} {
		if !f.seen[tag] {
			t.Errorf("no read was tagged %s", tag)
		}
	}
}
