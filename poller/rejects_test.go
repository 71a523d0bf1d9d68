package poller_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func TestRowsThatCanNeverBeSent(t *testing.T) { rejectAndResend(t, "pubsub") }

func TestLongRowsThatCanNeverBeSentToAQueue(t *testing.T) {
	proctest.Long(t)
	rejectAndResend(t, "queue")
}

func rejectAndResend(t *testing.T, kind string) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "ALTER TABLE "+items+" ADD COLUMN Score BYTES(MAX)", "ALTER TABLE "+items+" ADD COLUMN Scan BYTES(MAX)")
	out := s.outlet(kind)
	set := func(id int, column string, value any) *spanner.Mutation {
		return spanner.Update(items, []string{"ID", column, "Timestamp"}, []any{id, value, spanner.CommitTimestamp})
	}
	s.put(0, 8, 8, "a")
	zeros := make([]byte, 2<<20) // too large only in JSON, which takes six bytes for each
	// A plain Apply may send the large mutation in BeginTransaction, which takes only 10 MiB.
	at, err := s.Spanner.Apply(t.Context(), []*spanner.Mutation{
		set(1, "Score", zeros), set(3, "Scan", []byte(strings.Repeat("x", 10<<20))), set(5, "Score", zeros), set(6, "Score", zeros),
	}, spanner.ApplyAtLeastOnce())
	must(t, err)
	cfg := s.config(out.sink)
	cfg.Tables[0].OrderingLanes = 1

	// The record of a rejection fails at first, and the position must wait for it.
	s.Inject(speztest.Fault{Match: tagged("spez-reject"), Times: 2, Err: status.Error(codes.DeadlineExceeded, "down")})
	for range 2 {
		if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrRejected) {
			t.Fatalf("Run = %v, want ErrRejected", err)
		}
	}
	equal(t, "sent", column(out.collect(), "ID"), []string{"0", "2", "4", "7"})
	p := s.poller(cfg)
	reasons, ids := map[string]string{}, map[string]string{}
	for _, r := range s.status(p).Rejects {
		reasons[r.Key], ids[r.Key] = r.Reason, r.ID
		equal(t, "commit time", r.CommitTime, at)
	}
	equal(t, "rejected", s.status(p).Rejected, map[string]int{items: 4})
	wantError(t, errors.New(reasons["ID=1"]), " bytes")
	wantError(t, errors.New(reasons["ID=3"]), " bytes")

	n, err := p.Feed().Dismiss(t.Context(), poller.RejectFilter{IDs: []string{}})
	must(t, err)
	equal(t, "rows dismissed by no IDs", n, 0)
	n, err = cleared(p.Feed().Resend(t.Context(), poller.RejectFilter{All: true}))
	wantError(t, err, ids["ID=3"], "still rejected")
	equal(t, "cleared under the same settings", n, 0)
	n, err = p.Feed().Dismiss(t.Context(), poller.RejectFilter{IDs: []string{ids["ID=5"]}})
	must(t, err)
	equal(t, "dismissed", n, 1)

	s.apply(set(6, "Score", []byte{1})) // the scan sends this version, so Resend must not
	cfg.Tables[0].Format, cfg.Tables[0].ExcludeColumns = event.Binary, []string{"Scan"}
	n, err = cleared(s.poller(cfg).Feed().Resend(t.Context(), poller.RejectFilter{Tables: []string{items}}))
	must(t, err)
	equal(t, "cleared", n, 3)
	s.once(cfg)
	resent := out.collect()[4:]
	equal(t, "sent afterwards", slices.Sorted(slices.Values(column(resent, "ID"))), []string{"1", "3", "6"})
	if !slices.ContainsFunc(resent, func(e seen) bool { return e.ID == ids["ID=1"] && len(e.row["Score"]) >= len(zeros) }) {
		t.Error("the resent row lost its ID or its value")
	}
}

func TestAResendOvertakesNoChangeInAQueue(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	out, refusing := s.outlet("queue"), true
	cfg := s.streamConfig(poller.Wrap(out.sink, func(ctx context.Context, b poller.Batch, next func(context.Context) error) error {
		if refusing {
			return poller.Unsendable(errors.New("no"))
		}
		return next(ctx)
	}))
	s.put(0, 2, 2, "a")
	if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrRejected) {
		t.Fatal(err)
	}
	refusing = false
	s.apply(rename(0, "b"))
	s.apply(rename(0, "c"))
	resend := func() (int, error) {
		return cleared(s.poller(cfg).Feed().Resend(t.Context(), poller.RejectFilter{All: true}))
	}
	n, err := resend()
	wantError(t, err, "let it catch up")
	equal(t, "cleared while the feed is behind", n, 1)
	_ = s.tryOnce(cfg) // it reports the row that is still on record
	_, err = resend()
	must(t, err)
	equal(t, "history", history(out.collect()), []string{"snapshot 1 blue/a", "update 0 blue/b", "update 0 blue/c", "snapshot 0 blue/c"})
}

func TestAResendStopsOnceTheFeedHashesAColumn(t *testing.T) {
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	cfg := s.config(poller.Wrap(rec, func(context.Context, poller.Batch, func(context.Context) error) error {
		return poller.Unsendable(errors.New("no"))
	}))
	s.put(0, 201, 201, "secret") // one more than a round takes
	wantError(t, s.tryOnce(cfg), "rejected")
	hashing := s.config(rec)
	hashing.Tables[0].HashColumns, hashing.Tables[0].HashKey = []string{"Name"}, hashKey
	rollout := sync.OnceFunc(func() { wantError(t, s.tryOnce(hashing), "rejected") })
	cfg.Sink = poller.Wrap(rec, func(ctx context.Context, _ poller.Batch, next func(context.Context) error) error {
		rollout()
		return next(ctx)
	})
	n, err := cleared(s.poller(cfg).Feed().Resend(t.Context(), poller.RejectFilter{All: true}))
	wantError(t, err, "has hashed")
	equal(t, "cleared and sent", []int{n, rec.len()}, []int{200, 200})
}

func cleared(r poller.Resent, err error) (int, error) { return r.Sent + r.Outdated, err }
