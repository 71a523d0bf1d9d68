package queue

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/speztest"
)

// fixture returns the statements of a file that a release has left. Never regenerate one.
func (g *rig) fixture(name string) []string {
	file := fmt.Sprintf("testdata/%s.%s.sql", name, must(g.dialect(g.ctx)).Pick("googlesql", "postgresql"))
	return strings.Split(strings.TrimSuffix(string(must(os.ReadFile(file))), ";\n"), ";\n")
}

func (g *rig) bind(sql string, args ...any) spanner.Statement {
	if d := must(g.dialect(g.ctx)); d == dialect.PostgreSQL {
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
		d, released := databasepb.DatabaseDialect(must(g.dialect(g.ctx))), g.fixture("send1")
		if diff := cmp.Diff(released, []string{must(SQL(d, "jobs", SQLOptions{})), must(SQL(d, "jobs", SQLOptions{true, true, true}))}); diff != "" {
			g.Errorf("the statements differ from those released:\n%s", diff)
		}
		g.ok(g.exec(g.bind(released[0], "before the upgrade", []byte{0, 255})))
		g.upgraded()
		group := numbered("in order ", 5)
		for _, key := range group {
			g.ok(g.exec(g.bind(released[1], key, []byte(nil), "g", `{"spez_kind": "k"}`, spanner.NullTime{})))
		}
		g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			_, err := tx.BatchUpdate(ctx, []spanner.Statement{
				g.bind(released[1], "later", []byte("x"), spanner.NullString{}, spanner.NullString{}, time.Now().Add(time.Hour)),
				g.bind(released[1], "garbled", []byte("x"), "", "[1]", time.Time{}),
			})
			return err
		}))
		g.has(Stats{Due: 7, Delayed: 1})

		r, began := g.receiver(ReceiverConfig{MaxPerGroup: 10}), must(g.now(g.ctx)).spanner
		ds := g.claims(r, append([]string{"before the upgrade"}, group...)...)
		if string(ds[0].Payload) != "\x00\xff" || ds[1].Kind != "k" || ds[1].Group != "g" {
			g.Errorf("%+v, %+v", ds[0].Envelope, ds[1].Envelope)
		}
		g.ok(g.show(g.ctx, must(g.sentBetween(g.ctx, began, must(g.now(g.ctx)).spanner)), func(Envelope) error { return nil }))
		g.ok(g.exec(g.bind(released[0], "later", []byte("a repeat"))))
		g.claims(r)
		if g.has(Stats{InFlight: 6, Delayed: 1, Dead: 1}); string(g.job("later").Payload) != "x" {
			g.Error("a repeat took the place of the first")
		}
	})
}

func TestARowByHandIsNeverLost(t *testing.T) {
	bothDialects(t, func(g *rig) {
		plain := func(hash int, key string) error {
			return g.exec(must(g.dialect(g.ctx)).Statement("INSERT INTO jobs (key_hash, message_key, payload) VALUES (@p1, @p2, @p3)", hash, key, []byte(key)))
		}
		g.send("", "taken")
		g.ok(errors.Join(plain(7, "stray"), plain(8, "taken")))
		g.upgraded()
		dead := g.dead()
		if len(dead) != 2 || !slices.ContainsFunc(dead, func(d DeadLetter) bool { return d.Key != "taken" && string(d.Payload) == "taken" }) || !strings.Contains(dead[0].LastError, "by hand") {
			g.Fatalf("%+v", dead)
		}
		if err := plain(9, "refused"); err == nil || !strings.Contains(err.Error(), "use_spez_queue_sql") {
			g.Errorf("a plain INSERT: %v", err)
		}
		// This one copies what it has seen in the table, and cannot know the hash.
		must(g.client.Apply(g.ctx, []*spanner.Mutation{spanner.InsertMap("jobs", cells{
			"key_hash": 1, "message_key": "copied", "state": ready, "shard": 3, "due_at": untimed, "changed_at": spanner.CommitTimestamp, "seq": 0, formatColumn: true,
		})}))
		must(g.Redrive(g.ctx, "stray"))
		g.claims(g.receiver(ReceiverConfig{}), "taken", "stray", "copied")
	})
}

func TestAReleasedQueueIsUpgradedInUse(t *testing.T) {
	bothDialects(t, func(g *rig) {
		g.ok(g.exec(spanner.NewStatement(strings.TrimSuffix(string(must(os.ReadFile("testdata/format1.rows.sql"))), ";\n"))))
		r := g.receiver(ReceiverConfig{})
		held := g.claims(r, "plain", "abandoned")
		if jobs, _, err := g.List(g.ctx, ListOptions{State: StateDead}); err != nil || jobs[0].Errors[0].Error != "card declined" {
			g.Errorf("%+v, %v", jobs, err)
		}

		allow := g.env.Inject(speztest.Fault{Method: "UpdateDatabaseDdl", Err: grpcstatus.Error(codes.PermissionDenied, "no")})
		g.ok(errors.Join(Create(g.ctx, g.env.Admin, g.client, "jobs"), Create(g.ctx, nil, g.client, "jobs")))
		if _, _, err := g.List(g.ctx, ListOptions{State: StateFinished}); !errors.Is(err, ErrNotUpgraded) {
			g.Errorf("finished jobs before the upgrade: %v", err)
		}
		allow()

		released := g.fixture("upgrade1")
		if diff := cmp.Diff(released, must(UpgradeDDL(databasepb.DatabaseDialect(must(g.dialect(g.ctx))), "jobs"))); diff != "" {
			g.Errorf("the statements differ from those released:\n%s", diff)
		}
		g.ok(g.env.ApplyDDL(g.ctx, released[0])) // as if an upgrade had been cut short
		g.upgraded().ok(r.Ack(g.ctx, held...))
		if g.claims(r, "second"); g.job("second").Worker == "" {
			g.Error("a running receiver did not notice the upgrade")
		}
		g.has(Stats{InFlight: 1, Delayed: 1, Dead: 1})
	})
}

func TestControlsAndSchedulesAsReleased(t *testing.T) {
	g := plainRig(t).upgraded()
	must(g.client.Apply(g.ctx, []*spanner.Mutation{spanner.Delete("jobs", spanner.AllKeys())}))
	for stmt := range strings.SplitSeq(strings.TrimSuffix(string(must(os.ReadFile("testdata/jobs1.rows.sql"))), ";\n"), ";\n") {
		g.ok(g.exec(spanner.NewStatement(stmt)))
	}
	if c := must(g.Controls(g.ctx)); c != (Controls{Paused: true, Rate: 20, Per: time.Minute, InFlight: 5, Keep: time.Hour}) {
		t.Errorf("%+v", c)
	}
	want := Schedule{"report", "0 6 * * *", "Europe/Berlin", MissedAll, "k", []byte("p"), map[string]string{"a": "b"}, "g", at("2999-01-01T05:00:00Z")}
	if diff := cmp.Diff([]Schedule{want}, must(g.Schedules(g.ctx))); diff != "" {
		t.Error(diff)
	}
	if j := g.job("paid"); j.State != StateFinished || j.Worker != "till 3" || !slices.Equal(j.Errors, []Failure{{1, at("2027-01-01T00:00:01Z"), "declined"}}) {
		t.Errorf("%+v", j)
	}
	g.enqueues([]bool{false}, Message{Key: "paid", IfExists: IfExistsSkip})
	if n := must(g.Unschedule(g.ctx, "report")); n != 1 {
		t.Errorf("removed %d", n)
	}

	newer := g.table.putSchedule(Schedule{Key: "newer", Next: untimed}, cells{})
	must(g.client.Apply(g.ctx, []*spanner.Mutation{newer, spanner.Update("jobs", []string{"key_hash", "message_key", "attributes"}, append(scheduleKey("newer"), `{"version": 2, "cron": "@daily"}`))}))
	r := g.receiver(ReceiverConfig{})
	if g.claims(r); g.counts().Pending() != 0 {
		t.Error("a schedule of a newer version was fired")
	}
	must(g.client.Apply(g.ctx, []*spanner.Mutation{g.table.putControls(cells{"attributes": `{"version": 2}`, "sent_at": spanner.CommitTimestamp})}))
	_, claimErr := r.Claim(g.ctx, 1)
	if _, err := g.Schedules(g.ctx); !errors.Is(err, ErrFormat) || !errors.Is(claimErr, ErrFormat) {
		t.Errorf("with newer versions: %v; %v", err, claimErr)
	}
}
