package queue

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue/internal/claim"
)

// fixture returns the statements of a file that a release has left. Never regenerate one.
func (g *rig) fixture(name string) []string {
	file := fmt.Sprintf("testdata/%s.%s.sql", name, must(g.store.Dialect(g.ctx)).Pick("googlesql", "postgresql"))
	return strings.Split(strings.TrimSuffix(string(must(os.ReadFile(file))), ";\n"), ";\n")
}

func (g *rig) bind(sql string, args ...any) spanner.Statement {
	if d := must(g.store.Dialect(g.ctx)); d == dialect.PostgreSQL {
		return d.Statement(sql, args...)
	}
	stmt := spanner.NewStatement(sql)
	for i, arg := range args {
		stmt.Params[[]string{"key", "payload", "group_key", "attributes", "deliver_at"}[i]] = arg
	}
	return stmt
}

func TestSendBySQL(t *testing.T) {
	bothDialects(t, func(g *rig) {
		d, released := databasepb.DatabaseDialect(must(g.store.Dialect(g.ctx))), g.fixture("send1")
		g.ok(g.exec(g.bind(released[0], "plain", []byte{0, 255})))
		group := numbered("in order ", 5)
		for _, key := range group {
			g.ok(g.exec(g.bind(must(SQL(d, "jobs", SQLOptions{true, true, true})), key, []byte(nil), "g", `{"spez_kind": "k"}`, spanner.NullTime{})))
		}
		g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			_, err := tx.BatchUpdate(ctx, []spanner.Statement{
				g.bind(released[1], "later", []byte("x"), spanner.NullString{}, spanner.NullString{}, time.Now().Add(time.Hour)),
				g.bind(released[1], "garbled", []byte("x"), "", "[1]", time.Time{}),
			})
			return err
		}))
		g.has(Stats{Due: 7, Delayed: 1})

		r, began := g.receiver(ReceiverConfig{MaxPerGroup: 10}), must(g.store.Now(g.ctx)).Read
		ds := g.claims(r, append([]string{"plain"}, group...)...)
		if string(ds[0].Payload) != "\x00\xff" || ds[1].Kind != "k" || ds[1].Group != "g" {
			g.Errorf("%+v, %+v", ds[0].Envelope, ds[1].Envelope)
		}
		if seen := g.watched(began); len(seen) != 6 {
			g.Errorf("a watcher saw %q", seen)
		}
		g.ok(g.exec(g.bind(must(SQL(d, "jobs", SQLOptions{})), "later", []byte("a repeat"))))
		g.claims(r)
		if g.has(Stats{InFlight: 6, Delayed: 1, Dead: 1}); string(g.job("later").Payload) != "x" {
			g.Error("a repeat took the place of the first")
		}
	})
}

// This row copies what its author has seen in the table, and cannot know the hash.
func TestARowByHandIsNeverLost(t *testing.T) {
	g := plainRig(t)
	must(g.store.Client.Apply(g.ctx, []*spanner.Mutation{spanner.InsertMap("jobs", map[string]any{
		"key_hash": 1, "message_key": "copied", "state": "ready", "shard": 3, "due_at": claim.Untimed,
		"changed_at": spanner.CommitTimestamp, "seq": 0, "spez_format_1": true,
	})}))
	g.claims(g.receiver(ReceiverConfig{}), "copied")
}
