package queue

import (
	"context"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/speztest"
)

// The baseline is the least that a queue on Spanner can be: no shards, attempts,
// fence, groups or handlers.
var bareDDL = []string{
	"CREATE TABLE bare (id STRING(MAX) NOT NULL, payload BYTES(MAX), due TIMESTAMP NOT NULL) PRIMARY KEY (id)",
	"CREATE INDEX bare_by_due ON bare (due)",
}

// bareLoop claims and deletes in batches of 100.
func bareLoop(g *rig) (handled int) {
	for {
		var keys []spanner.Key
		g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			keys = nil
			due := spanner.KeyRange{Start: spanner.Key{untimed}, End: spanner.Key{time.Now()}, Kind: spanner.ClosedClosed}
			err := tx.ReadWithOptions(ctx, "bare", due, []string{"id"}, &spanner.ReadOptions{Index: "bare_by_due", Limit: 100}).Do(func(r *spanner.Row) error {
				var id string
				err := r.Column(0, &id)
				keys = append(keys, spanner.Key{id})
				return err
			})
			if err != nil || len(keys) == 0 {
				return err
			}
			return tx.Read(ctx, "bare", spanner.KeySetFromKeys(keys...), []string{"id", "payload"}).Do(func(r *spanner.Row) error {
				var id string
				var payload []byte
				if err := r.Columns(&id, &payload); err != nil {
					return err
				}
				return tx.BufferWrite([]*spanner.Mutation{spanner.Update("bare", []string{"id", "due"}, []any{id, time.Now().Add(time.Hour)})})
			})
		}))
		if len(keys) == 0 {
			return handled
		}
		must(g.client.Apply(g.ctx, []*spanner.Mutation{spanner.Delete("bare", spanner.KeySetFromKeys(keys...))}))
		handled += len(keys)
	}
}

// backlog works off the same messages with Run and with the bare loop.
func backlog(b *testing.B, group func(key string) string, rate, commitsEach benchkit.Target) {
	n, payload := 5000*benchkit.Scale(), make([]byte, 200)
	g := newRig(b, speztest.Config{DDL: bareDDL})
	for keys := range slices.Chunk(numbered("m", n), 500) {
		var rows []*spanner.Mutation
		var msgs []Message
		for _, key := range keys {
			rows = append(rows, spanner.Insert("bare", []string{"id", "payload", "due"}, []any{key, payload, time.Now()}))
			msgs = append(msgs, Message{Key: key, Payload: payload, Group: group(key)})
		}
		must(g.client.Apply(g.ctx, append(rows, must(g.Mutations(g.ctx, msgs...))...)))
	}
	bare := benchkit.Measure(func() {
		if handled := bareLoop(g); handled != n {
			b.Fatalf("the bare loop handled %d", handled)
		}
	})
	before := g.env.Count("Commit")
	ours := benchkit.Measure(func() {
		g.ok(must(g.NewReceiver(ReceiverConfig{Once: true})).Run(g.ctx, func(context.Context, *Delivery) error { return nil }))
	})
	g.has(Stats{})
	benchkit.Ratio(b, "messages/s", float64(n)/ours.Wall.Seconds(), float64(n)/bare.Wall.Seconds(), rate)
	benchkit.Figure(b, "commits/message", float64(g.env.Count("Commit")-before)/float64(n), commitsEach)
}

func BenchmarkReachBacklog(b *testing.B) {
	backlog(b, func(string) string { return "" }, benchkit.AtLeast(0.8), benchkit.AtMost(0.03))
}

// The poller's sink gives each row a group.
func BenchmarkReachGroupedBacklog(b *testing.B) {
	backlog(b, func(key string) string { return key }, benchkit.Target{}, benchkit.AtMost(0.03))
}

func BenchmarkReachSendRoundTrips(b *testing.B) {
	with, without := newRig(b, speztest.Config{DDL: []string{accountsDDL}}).roundTrips()
	benchkit.Ratio(b, "round-trips", float64(with), float64(without), benchkit.AtMost(1))
}

func BenchmarkReachClaimBesideClutter(b *testing.B) {
	g := plainRig(b)
	clean := g.rowsPerClaim()
	g.clutter(100_000 * benchkit.Scale())
	benchkit.Ratio(b, "rows-read", float64(g.rowsPerClaim()), float64(clean), benchkit.AtMost(1))
}
