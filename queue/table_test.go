package queue

import (
	"context"
	"errors"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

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
				racers.Go(func() error { return Create(g.ctx, g.env.Admin, g.store.Client, name) })
			}
			g.ok(racers.Wait())
			named := &rig{TB: g.TB, ctx: g.ctx, Queue: must(New(Config{Client: g.store.Client, Name: name}))}
			named.send("group", "first", "second")
			g.ok(Create(g.ctx, g.env.Admin, g.store.Client, name))
			r := named.receiver(ReceiverConfig{})
			g.ok(r.Ack(g.ctx, named.claims(r, "first")...))
			named.has(Stats{Due: 1})
			if names := must(Names(g.ctx, g.store.Client)); !slices.Contains(names, name) || !slices.Contains(names, "jobs") {
				g.Errorf("%s is not among %q", name, names)
			}
			_, err := g.store.Client.Apply(g.ctx, must(named.Mutations(g.ctx, Message{Key: "second"})))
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
		g.ok(g.env.ApplyDDL(g.ctx, strings.ReplaceAll(stmt, "spez_format_2", "spez_format_3")))
	}
	for _, c := range []struct {
		name, text string
		want       error
	}{{"missing", "spez queue create", ErrNotFound}, {"orders", "some other table", ErrFormat}, {"newer", "newer format 3", ErrFormat}} {
		q := must(New(Config{Client: g.store.Client, Name: c.name}))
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
			errs["Create"] = Create(g.ctx, g.env.Admin, g.store.Client, c.name)
		}
		for call, err := range errs {
			if !errors.Is(err, c.want) || !strings.Contains(err.Error(), c.text) {
				t.Errorf("%s on %s: %v", call, c.name, err)
			}
		}
	}

	q := must(New(Config{Client: g.store.Client, Name: "unindexed"}))
	if err := q.Check(g.ctx); !errors.Is(err, ErrNotFound) {
		t.Errorf("Check without indexes: %v", err)
	}
	g.ok(Create(g.ctx, g.env.Admin, g.store.Client, "unindexed"))
	g.ok(q.Check(g.ctx))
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
