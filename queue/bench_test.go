package queue

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/speztest"
)

// bare describes a table to the bare loop, which has no attempts, fence, groups or handlers.
type bare struct {
	table, index string
	due          spanner.KeySet
	keyColumn    string
	key          func(string) spanner.Key
	claim        func(key string) *spanner.Mutation
}

// bareOn is the bare loop on a queue's own table. Beside it, Run shows what its logic costs.
func bareOn(name string) bare {
	primaryKey := func(key string) spanner.Key { return spanner.Key{keyHash(key), key} }
	return bare{name, name + "_by_state", spanner.Key{"ready"}.AsPrefix(), "message_key", primaryKey, func(key string) *spanner.Mutation {
		return spanner.Update(name, []string{"key_hash", "message_key", "state", "due_at", "changed_at"},
			[]any{keyHash(key), key, "claimed", time.Now().Add(time.Hour), spanner.CommitTimestamp})
	}}
}

// least is the smallest table that can be a queue. Beside it, Run also shows what its
// columns and indexes cost.
var (
	leastDDL = []string{
		"CREATE TABLE least (id STRING(MAX) NOT NULL, payload BYTES(MAX), due TIMESTAMP NOT NULL) PRIMARY KEY (id)",
		"CREATE INDEX least_by_due ON least (due)",
	}
	least = bare{"least", "least_by_due", spanner.Key{claim.Untimed}.AsPrefix(), "id",
		func(id string) spanner.Key { return spanner.Key{id} },
		func(id string) *spanner.Mutation {
			return spanner.Update("least", []string{"id", "due"}, []any{id, time.Now().Add(time.Hour)})
		}}
)

// run claims and deletes in batches of 100.
func (l bare) run(g *rig) (handled int) {
	for {
		var keys []spanner.Key
		g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			keys = nil
			err := tx.ReadWithOptions(ctx, l.table, l.due, []string{l.keyColumn}, &spanner.ReadOptions{Index: l.index, Limit: 100}).Do(func(r *spanner.Row) error {
				keys = append(keys, l.key(r.ColumnValue(0).GetStringValue()))
				return nil
			})
			if err != nil || len(keys) == 0 {
				return err
			}
			return tx.Read(ctx, l.table, spanner.KeySetFromKeys(keys...), []string{l.keyColumn, "payload"}).Do(func(r *spanner.Row) error {
				var key string
				var payload []byte
				if err := r.Columns(&key, &payload); err != nil {
					return err
				}
				return tx.BufferWrite([]*spanner.Mutation{l.claim(key)})
			})
		}))
		if len(keys) == 0 {
			return handled
		}
		must(g.store.Client.Apply(g.ctx, []*spanner.Mutation{spanner.Delete(l.table, spanner.KeySetFromKeys(keys...))}))
		handled += len(keys)
	}
}

// backlog works off the same messages with Run and with both bare loops.
func backlog(b *testing.B, group func(key string) string, target, leastTarget benchkit.Target) {
	n, payload := 5000*benchkit.Scale(), make([]byte, 200)
	g := newRig(b, speztest.Config{DDL: leastDDL})
	g.ok(Create(g.ctx, g.env.Admin, g.store.Client, "twin"))
	twin := must(New(Config{Client: g.store.Client, Name: "twin"}))
	for keys := range slices.Chunk(numbered("m", n), 100) {
		var rows []*spanner.Mutation
		var msgs []Message
		for _, key := range keys {
			rows = append(rows, spanner.Insert("least", []string{"id", "payload", "due"}, []any{key, payload, claim.Untimed}))
			msgs = append(msgs, Message{Key: key, Payload: payload, Group: group(key)})
		}
		must(g.store.Client.Apply(g.ctx, rows))
		g.ok(errors.Join(g.Send(g.ctx, msgs...), twin.Send(g.ctx, msgs...)))
	}
	rate := func(f func()) float64 { return float64(n) / benchkit.Measure(f).Wall.Seconds() }
	before := g.env.Count("Commit")
	ours := rate(func() {
		g.ok(must(g.NewReceiver(ReceiverConfig{Once: true})).Run(g.ctx, func(context.Context, *Delivery) error { return nil }))
	})
	g.has(Stats{})
	benchkit.Figure(b, "commits/message", float64(g.env.Count("Commit")-before)/float64(n), benchkit.AtMost(0.03))
	baseline := func(l bare) float64 {
		return rate(func() {
			if handled := l.run(g); handled != n {
				b.Fatalf("the bare loop handled %d", handled)
			}
		})
	}
	benchkit.Ratio(b, "same-table-messages/s", ours, baseline(bareOn(twin.name)), target)
	benchkit.Ratio(b, "least-table-messages/s", ours, baseline(least), leastTarget)
}

// Messages of 200 bytes with an empty handler, beside a loop that claims and deletes batches of 100, with no
// attempts, fence or groups. The emulator's cost is by the cell and the index entry, of which the queue's table has
// more than a minimal one.
func BenchmarkReachBacklog(b *testing.B) {
	backlog(b, func(string) string { return "" }, benchkit.AtLeast(0.8), benchkit.AtLeast(0.65))
}

// The poller's sink gives each row a group.
func BenchmarkReachGroupedBacklog(b *testing.B) {
	backlog(b, func(key string) string { return key }, benchkit.Target{}, benchkit.Target{})
}

// A transaction that also sends a message, beside the transaction alone.
func BenchmarkReachSendRoundTrips(b *testing.B) {
	benchkit.OneSize(b)
	with, without := newRig(b, speztest.Config{DDL: []string{accountsDDL}}).roundTrips()
	benchkit.Ratio(b, "round-trips", float64(with), float64(without), benchkit.AtMost(1))
}

// The rows that a claim reads beside 100,000 delayed, dead and blocked messages, and beside none.
func BenchmarkReachClaimBesideClutter(b *testing.B) {
	g := plainRig(b)
	clean := g.rowsPerClaim()
	g.clutter(100_000 * benchkit.Scale())
	benchkit.Ratio(b, "rows-read", float64(g.rowsPerClaim()), float64(clean), benchkit.AtMost(1))
}
