package run

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/observe"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// farReceiver has so many due messages, and claims as it would after a while far from Spanner.
func farReceiver(t *testing.T, messages int) (*speztest.Env, *Receiver) {
	tables := must(store.TablesOf("jobs"))
	env := speztest.New(t, speztest.Config{DDL: tables.DDL(dialect.GoogleSQL)})
	rows := make([]*store.Row, messages)
	for i := range rows {
		rows[i] = store.NewRow(fmt.Sprint(i), "", nil, "", time.Time{})
	}
	must(env.Spanner.Apply(t.Context(), tables.Inserts(rows...)))

	q := Queue{Log: slog.New(slog.DiscardHandler), Telemetry: must(observe.New("jobs", nil, nil))}
	q.Store = &store.Store{Tables: tables, Client: env.Spanner, Committed: q.Telemetry.Committed}
	cfg := must(Config{LeaseDuration: time.Hour}.Checked())
	r := New(q, cfg, Rules{For: func(string) *Rule { return cfg.Rule() }}, nil)
	r.settler.size = &pace.Size{Least: claim.MaxClaim, Most: claim.MaxClaim}
	return env, r
}

// sideBySide holds up the first call of some transactions until another has begun.
func sideBySide(t *testing.T, env *speztest.Env, what string) {
	var begun atomic.Int32
	env.Inject(speztest.Fault{Method: "StreamingRead", Match: func(c speztest.Call) bool {
		if transactionTag(c) == "spez-queue-"+what && begun.Add(1) == 1 {
			proctest.Eventually(t, "a second "+what, func() bool { return begun.Load() > 1 })
		}
		return false
	}})
}

func transactionTag(c speztest.Call) string {
	req, _ := c.Request.(interface{ GetRequestOptions() *sppb.RequestOptions })
	return req.GetRequestOptions().GetTransactionTag()
}

// claims matches the read with which a transaction claims so many messages.
func claims(n int) func(speztest.Call) bool {
	return func(c speztest.Call) bool {
		req, ok := c.Request.(*sppb.ReadRequest)
		return ok && transactionTag(c) == "spez-queue-claim" && len(req.GetKeySet().GetKeys()) == n
	}
}

func TestALargeClaimGoesSideBySideAndOutlivesAFailedPart(t *testing.T) {
	const messages = claim.MaxBatch + 20
	env, r := farReceiver(t, messages)
	sideBySide(t, env, "claim")
	mend := env.Inject(speztest.Fault{Err: grpcstatus.Error(codes.PermissionDenied, "no"), Match: claims(20)})
	leases, keys := must(r.Claim(t.Context(), 2*messages)), map[string]bool{}
	if mend(); len(leases) != claim.MaxBatch {
		t.Fatalf("beside a part that fails, %d were claimed", len(leases))
	}
	leases = append(leases, must(r.Claim(t.Context(), messages))...)
	for _, l := range leases {
		if keys[l.Row.Key] = true; l.Row.Attempts != 1 {
			t.Fatalf("message %s is at attempt %d", l.Row.Key, l.Row.Attempts)
		}
	}
	if len(leases) != messages || len(keys) != messages {
		t.Fatalf("%d leases hold %d of %d messages", len(leases), len(keys), messages)
	}
	sideBySide(t, env, "settle")
	if err := r.Ack(t.Context(), leases); err != nil {
		t.Fatal(err)
	}
	if held := must(r.queue.Store.Held(t.Context(), claim.Untimed, 0)); len(held) > 0 {
		t.Errorf("%d messages are still held", len(held))
	}
}

func TestAHookComesAfterTheAcknowledgementsBesideIt(t *testing.T) {
	_, r := farReceiver(t, 2)
	leases := must(r.Claim(t.Context(), 2))
	leases[0].Rule.OnDead = func(context.Context, *spanner.ReadWriteTransaction, *Lease, string) error {
		if leases[1].status().result != ack {
			t.Error("the hook was called first")
		}
		return nil
	}
	vs := verdicts{leases[0]: {action: deadLetter}, leases[1]: {action: ack}}
	if err := r.settler.settle(t.Context(), r.settler.commits, vs); err != nil || leases[0].status().result != deadLetter {
		t.Errorf("it ended as %q: %v", leases[0].status().result, err)
	}
}

func TestLongLeasesAreRenewedWhileAnotherPartOfTheirClaimHangs(t *testing.T) {
	proctest.Long(t)
	env, r := farReceiver(t, claim.MaxBatch+1)
	release := env.Inject(speztest.Fault{Stall: true, Match: claims(claim.MaxBatch)})
	var held []int
	budget := claim.Budget{Messages: claim.MaxClaim, PerGroup: 1, Bytes: 1 << 20}
	must(r.claim(t.Context(), budget, false, func(leases []*Lease) {
		held = append(held, len(leases))
		release()
	}))
	if !slices.Equal(held, []int{1, claim.MaxBatch}) {
		t.Errorf("the renewer got %v leases", held)
	}
}
