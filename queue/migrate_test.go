package queue

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/google/go-cmp/cmp"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// released returns a rig whose queue has the schema of these fixtures.
func released(t *testing.T, d databasepb.DatabaseDialect, fixtures ...string) *rig {
	t.Parallel()
	env := speztest.New(t, speztest.Config{Dialect: d})
	g := &rig{TB: t, env: env, ctx: t.Context(), Queue: must(New(Config{Client: env.Spanner, Name: "jobs", Logger: quiet}))}
	for _, name := range fixtures {
		g.ok(env.ApplyDDL(g.ctx, g.fixture(name)...))
	}
	return g
}

// load runs a fixture's INSERTs.
func (g *rig) load(file string) {
	g.Helper()
	text := string(must(os.ReadFile("testdata/" + file)))
	if must(g.store.Dialect(g.ctx)) == dialect.PostgreSQL {
		text = strings.ReplaceAll(text, "b'p'", "'p'")
	}
	for stmt := range strings.SplitSeq(strings.TrimSuffix(text, ";\n"), ";\n") {
		g.ok(g.exec(spanner.NewStatement(stmt)))
	}
}

func (g *rig) isRefusedAsOld() {
	g.Helper()
	_, claimErr := g.receiver(ReceiverConfig{}).Claim(g.ctx, 1)
	_, statsErr := g.Stats(g.ctx)
	for _, err := range []error{g.Check(g.ctx), claimErr, statsErr} {
		if !errors.Is(err, ErrNotUpgraded) || !errors.Is(err, ErrFormat) || !strings.Contains(err.Error(), "spez queue create") {
			g.Fatalf("before the migration: %v", err)
		}
	}
}

func TestLongTheFirstReleasesQueueIsMigrated(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for _, d := range []databasepb.DatabaseDialect{googleSQL, postgreSQL} {
		t.Run(d.String(), func(t *testing.T) {
			g := released(t, d, "format1")
			g.load("format1.rows.sql")
			g.set("plain", map[string]any{"payload": []byte{0, 255}})
			byHand := func(hash int, key string) error {
				return g.exec(dialect.Dialect(d).Statement("INSERT INTO jobs (key_hash, message_key, payload) VALUES (@p1, @p2, @p3)", hash, key, []byte(key)))
			}
			g.ok(errors.Join(byHand(7, "stray"), byHand(8, "later")))
			g.isRefusedAsOld()
			if err := errors.Join(g.Send(g.ctx, Message{}), Create(g.ctx, nil, g.store.Client, "jobs")); !errors.Is(err, ErrNotUpgraded) {
				t.Fatal(err)
			}
			if statements := must(UpgradeDDL(d, "jobs")); d == googleSQL {
				g.ok(g.env.ApplyDDL(g.ctx, statements[0])) // as if a migration had been cut short
			} else { // as a migration tool does it
				g.ok(g.env.ApplyDDL(g.ctx, statements...))
				_, constraint, _ := strings.Cut(Create(g.ctx, nil, g.store.Client, "jobs").Error(), "this statement: ")
				g.ok(g.env.ApplyDDL(g.ctx, constraint))
				g.ok(Create(g.ctx, nil, g.store.Client, "jobs"))
			}
			for range 2 {
				g.ok(Create(g.ctx, g.env.Admin, g.store.Client, "jobs"))
			}
			g.has(Stats{Due: 2, Delayed: 1, Blocked: 1, Dead: 3})
			if err := byHand(9, "refused"); err == nil || !strings.Contains(err.Error(), "use_spez_queue_sql") {
				t.Errorf("a plain INSERT: %v", err)
			}

			g.send("account-1", "third")
			r := g.receiver(ReceiverConfig{})
			ds := g.claims(r, "plain", "abandoned")
			want := Envelope{Key: "plain", Payload: []byte{0, 255}, Attributes: map[string]string{"a": "b"}, SentAt: at("2026-01-01T00:00:00Z")}
			if diff := cmp.Diff(want, ds[0].Envelope); diff != "" || ds[1].Attempt != 2 {
				t.Errorf("attempt %d; envelope:\n%s", ds[1].Attempt, diff)
			}
			g.ok(r.Ack(g.ctx, ds...))
			g.ok(r.Ack(g.ctx, g.claims(r, "second")...))
			g.claims(r, "third")
			dead := g.dead()
			if dead[0].LastError != "card declined" || dead[0].Attempts != 20 || !strings.Contains(dead[1].LastError, "by hand") ||
				!slices.ContainsFunc(dead, func(d DeadLetter) bool { return d.Key != "later" && string(d.Payload) == "later" }) {
				t.Errorf("dead letters: %+v", dead)
			}
		})
	}
}

// Its schema is brought up to date by a migration tool, so Create needs no admin.
func TestTheSecondReleasesQueueIsMigrated(t *testing.T) {
	t.Parallel()
	for _, d := range []databasepb.DatabaseDialect{googleSQL, postgreSQL} {
		t.Run(d.String(), func(t *testing.T) {
			g := released(t, d, "format1", "upgrade1")
			g.load("jobs1.rows.sql")
			g.ok(g.exec(g.bind(g.fixture("send1")[0], "by SQL", []byte("x"))))
			g.isRefusedAsOld()
			g.ok(g.env.ApplyDDL(g.ctx, must(UpgradeDDL(d, "jobs"))...))
			g.isRefusedAsOld()
			g.env.Inject(speztest.Fault{Match: commitsOf("migrate"), DropReply: true, Times: 1})
			if err := Create(g.ctx, nil, g.store.Client, "jobs"); err == nil {
				t.Fatal("the migration was not cut short")
			}
			g.ok(Create(g.ctx, nil, g.store.Client, "jobs"))

			c := must(g.Controls(g.ctx))
			if c != (Controls{Paused: true, PausedSince: c.PausedSince, Rate: 20, Per: time.Minute, InFlight: 5, Keep: time.Hour}) {
				t.Errorf("%+v", c)
			}
			want := Schedule{
				Key: "report", Cron: "0 6 * * *", TimeZone: "Europe/Berlin", Missed: MissedAll, Next: at("2999-01-01T05:00:00Z"),
				Kind: "k", Payload: []byte("p"), Attributes: map[string]string{"a": "b"}, Group: "g",
			}
			if diff := cmp.Diff([]Schedule{want}, must(g.Schedules(g.ctx))); diff != "" {
				t.Error(diff)
			}
			failures := []Failure{{1, at("2027-01-01T00:00:01Z"), "declined"}}
			if j := g.job("paid"); j.State != StateFinished || j.Worker != "till 3" || !slices.Equal(j.Errors, failures) {
				t.Errorf("%+v", j)
			}
			g.ok(g.Schedule(g.ctx, Schedule{Key: "deleted", Cron: "@daily"}))
			for _, key := range []string{"report", "late", "deleted"} { // as an old program stores them after the migration
				must(g.store.Client.Apply(g.ctx, []*spanner.Mutation{spanner.InsertMap("jobs", map[string]any{
					"key_hash": ^keyHash(key), "message_key": key, "state": "_cron", "shard": 0, "seq": 0, "due_at": want.Next,
					"changed_at": want.Next.AddDate(-999, 0, 0), "spez_format_1": true,
					"attributes": `{"version":1,"cron":"@daily","next":"2999-01-01T05:00:00Z"}`,
				})}))
			}
			must(g.Unschedule(g.ctx, "deleted"))
			g.ok(Create(g.ctx, nil, g.store.Client, "jobs"))
			if all := must(g.Schedules(g.ctx)); len(all) != 1 || all[0].Cron != want.Cron {
				t.Errorf("%+v", all)
			}
			g.enqueues([]bool{false}, Message{Key: "paid", IfExists: IfExistsSkip})
			r := g.receiver(ReceiverConfig{})
			g.claims(r)
			g.control(Controls{})
			g.claims(r, "by SQL")

			g.ok(g.exec(spanner.NewStatement(`UPDATE jobs SET attributes = '{"version": 3}' WHERE key_hash = 1 AND message_key = ''`)))
			if err := g.Check(g.ctx); !errors.Is(err, ErrFormat) || !strings.Contains(err.Error(), "newer format 3") {
				t.Errorf("with newer rows: %v", err)
			}
		})
	}
}
