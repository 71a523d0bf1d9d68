package queue

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestLongCreateTakesAnyTableName(t *testing.T) {
	proctest.Long(t)
	bothDialects(t, func(g *rig) {
		long := strings.Repeat("a", 128)
		for _, name := range []string{"select", "state", "Orders_queue", "sales.orders_queue", long + "_queue", long + "_other"} {
			var racers errgroup.Group
			for range 2 {
				racers.Go(func() error { return Create(g.ctx, g.env.Admin, g.client, name) })
			}
			g.ok(racers.Wait())
			named := &rig{TB: g.TB, ctx: g.ctx, Queue: must(New(Config{Client: g.client, Name: name}))}
			named.send("group", "first", "second")
			g.ok(Create(g.ctx, g.env.Admin, g.client, name))
			r := named.receiver(ReceiverConfig{})
			g.ok(r.Ack(g.ctx, named.claims(r, "first")...))
			named.has(Stats{Due: 1})
			_, err := g.client.Apply(g.ctx, must(named.Mutations(g.ctx, Message{Key: "second"})))
			if !named.IsDuplicate(err) || g.IsDuplicate(err) {
				g.Errorf("%s: a duplicate was not told from another queue's: %v", name, err)
			}
		}
	})
}

func TestInvalidNames(t *testing.T) {
	for _, name := range []string{"", "1st", "a b", "a-b", "a`; DROP TABLE b", "a.b.c", ".a", "a.", "é", "a\n", strings.Repeat("a", 135)} {
		if _, err := DDL(googleSQL, name); err == nil || !strings.Contains(err.Error(), "invalid queue name") {
			t.Errorf("DDL(%q) = %v", name, err)
		}
	}
}

func TestUnusableTables(t *testing.T) {
	g := newRig(t, speztest.Config{DDL: []string{
		"CREATE TABLE orders (id INT64) PRIMARY KEY (id)",
		must(DDL(googleSQL, "unindexed"))[0],
	}})
	for _, stmt := range must(DDL(googleSQL, "newer")) {
		g.ok(g.env.ApplyDDL(g.ctx, strings.ReplaceAll(stmt, formatColumn, formatPrefix+"2")))
	}
	for _, c := range []struct {
		name, text string
		want       error
	}{{"missing", "spez queue create", ErrNotFound}, {"orders", "some other table", ErrFormat}, {"newer", "newer format 2", ErrFormat}} {
		q := must(New(Config{Client: g.client, Name: c.name}))
		r := must(q.NewReceiver(ReceiverConfig{}))
		errs := map[string]error{
			"Check": q.Check(g.ctx),
			"Send":  q.Send(g.ctx, Message{}),
			"Run":   r.Run(g.ctx, func(context.Context, *Delivery) error { return nil }),
			"Watch": q.Watch(g.ctx, time.Time{}, func(Envelope) error { return nil }),
		}
		_, errs["Claim"] = r.Claim(g.ctx, 1)
		_, errs["Stats"] = q.Stats(g.ctx)
		_, errs["Cancel"] = q.Cancel(g.ctx, "a")
		_, errs["PurgeAll"] = q.PurgeAll(g.ctx)
		if c.want == ErrFormat { //nolint:errorlint // the table's own entry
			errs["Create"] = Create(g.ctx, g.env.Admin, g.client, c.name)
		}
		for call, err := range errs {
			if !errors.Is(err, c.want) || !strings.Contains(err.Error(), c.text) {
				t.Errorf("%s on %s: %v", call, c.name, err)
			}
		}
	}

	q := must(New(Config{Client: g.client, Name: "unindexed"}))
	if err := q.Check(g.ctx); !errors.Is(err, ErrNotFound) {
		t.Errorf("Check without indexes: %v", err)
	}
	g.ok(Create(g.ctx, g.env.Admin, g.client, "unindexed"))
	g.ok(q.Check(g.ctx))
}

// The fixtures are queues as the first release stored them. Never regenerate
// them: a change that fails here needs a new format version.
func TestFormat1(t *testing.T) {
	t.Parallel()
	statements := func(file string) []string {
		return strings.Split(strings.TrimSuffix(string(must(os.ReadFile("testdata/"+file))), ";\n"), ";\n")
	}
	for d, file := range map[databasepb.DatabaseDialect]string{googleSQL: "format1.googlesql.sql", postgreSQL: "format1.postgresql.sql"} {
		if diff := cmp.Diff(statements(file), must(DDL(d, "jobs"))); diff != "" {
			t.Errorf("the DDL differs from %s:\n%s", file, diff)
		}
		env := speztest.New(t, speztest.Config{Dialect: d, DDL: statements(file)})
		g := &rig{TB: t, env: env, ctx: t.Context(), Queue: must(New(Config{Client: env.Spanner, Name: "jobs", Logger: quiet}))}
		g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			_, err := tx.Update(ctx, spanner.NewStatement(statements("format1.rows.sql")[0]))
			return err
		}))
		_, err := g.client.Apply(g.ctx, []*spanner.Mutation{g.table.update("plain", cells{"payload": []byte{0, 255}})})
		g.ok(err)
		g.has(Stats{Due: 2, Delayed: 1, Blocked: 1, Dead: 1})

		g.send("account-1", "third")
		r := g.receiver(ReceiverConfig{})
		ds := g.claims(r, "plain", "abandoned")
		want := Envelope{Key: "plain", Payload: []byte{0, 255}, Attributes: map[string]string{"a": "b"}, SentAt: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)}
		if diff := cmp.Diff(want, ds[0].Envelope); diff != "" || ds[1].Attempt != 2 {
			t.Errorf("attempt %d; envelope:\n%s", ds[1].Attempt, diff)
		}
		g.ok(r.Ack(g.ctx, ds...))
		g.ok(r.Ack(g.ctx, g.claims(r, "second")...))
		g.claims(r, "third")
		if dead := g.dead(); len(dead) != 1 || dead[0].LastError != "card declined" || dead[0].Attempts != 20 {
			t.Errorf("dead letters: %+v", dead)
		}
	}
}

func TestLinksLittle(t *testing.T) {
	t.Parallel()
	deps := string(must(exec.Command("go", "list", "-deps", ".").Output()))
	if !strings.Contains(deps, "cloud.google.com/go/spanner\n") {
		t.Fatalf("go list printed:\n%s", deps)
	}
	if heavy := regexp.MustCompile(`.*(go/pubsub|go/storage|goavro|koanf|cobra).*`).FindAllString(deps, -1); heavy != nil {
		t.Errorf("the queue links %v", heavy)
	}
}
