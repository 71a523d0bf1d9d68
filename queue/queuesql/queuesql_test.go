package queuesql_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	spannerdriver "github.com/googleapis/go-sql-spanner"
	"google.golang.org/api/option"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/queuesql"
	"github.com/spez/spez/speztest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// open returns a handle with the driver's defaults, on env's database.
func open(env *speztest.Env) *sql.DB {
	return sql.OpenDB(must(spannerdriver.CreateConnector(spannerdriver.ConnectorConfig{
		Project: env.Project, Instance: env.Instance, Database: env.Database,
		Configurator: func(_ *spanner.ClientConfig, opts *[]option.ClientOption) {
			*opts = append(*opts, env.ClientOptions("sql")...)
		},
	})))
}

func Example() {
	ctx := context.Background()
	env := must(speztest.Start(ctx, speztest.Config{DDL: must(queue.DDL(0, "jobs"))}))
	defer env.Close()
	db, q := open(env), must(queue.New(queue.Config{Client: env.Spanner, Name: "jobs"}))
	defer db.Close()

	tx := must(db.BeginTx(ctx, nil))
	err := queuesql.SendTx(ctx, tx, q, queue.Message{Payload: []byte("ship order 7")})
	fmt.Println(err, tx.Commit())

	err = must(q.NewReceiver(queue.ReceiverConfig{Once: true})).Run(ctx, func(ctx context.Context, d *queue.Delivery) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer tx.Rollback() //nolint:errcheck // it fails after a commit
		if err := queuesql.AckTx(ctx, tx, d); err != nil {
			return err
		}
		fmt.Println(string(d.Payload))
		return tx.Commit()
	})
	fmt.Println(err)
	// Output:
	// <nil> <nil>
	// ship order 7
	// <nil>
}

type rig struct {
	*testing.T
	env *speztest.Env
	db  *sql.DB
	q   *queue.Queue
	r   *queue.Receiver
}

func newRig(t *testing.T, d databasepb.DatabaseDialect) rig {
	t.Parallel()
	g := rig{T: t, env: speztest.New(t, speztest.Config{Dialect: d, DDL: must(queue.DDL(d, "jobs"))})}
	g.db, g.q = open(g.env), must(queue.New(queue.Config{Client: g.env.Spanner, Name: "jobs"}))
	t.Cleanup(func() { _ = g.db.Close() })
	g.r = must(g.q.NewReceiver(queue.ReceiverConfig{LeaseDuration: time.Hour}))
	return g
}

func bothDialects(t *testing.T, f func(rig, databasepb.DatabaseDialect)) {
	t.Parallel()
	for _, d := range []databasepb.DatabaseDialect{databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL, databasepb.DatabaseDialect_POSTGRESQL} {
		t.Run(d.String(), func(t *testing.T) { f(newRig(t, d), d) })
	}
}

type step func(*sql.Tx) error

func (g rig) send(msgs ...queue.Message) step {
	return func(tx *sql.Tx) error { return queuesql.SendTx(g.Context(), tx, g.q, msgs...) }
}

func (g rig) ack(d *queue.Delivery) step {
	return func(tx *sql.Tx) error { return queuesql.AckTx(g.Context(), tx, d) }
}

// commits runs steps in one transaction, and expects it to end with an error, or with none.
func (g rig) commits(want error, steps ...step) {
	g.Helper()
	tx := must(g.db.BeginTx(g.Context(), nil))
	defer tx.Rollback() //nolint:errcheck // it fails after a commit
	var err error
	for _, s := range append(steps, (*sql.Tx).Commit) {
		if err == nil {
			err = s(tx)
		}
	}
	if !errors.Is(err, want) {
		g.Fatalf("got %v, want %v", err, want)
	}
}

func (g rig) claims(want ...string) []*queue.Delivery {
	g.Helper()
	ds := must(g.r.Claim(g.Context(), 200))
	if !slices.EqualFunc(ds, want, func(d *queue.Delivery, key string) bool { return d.Key == key }) {
		g.Fatalf("claimed %d, want %q", len(ds), want)
	}
	return ds
}

func TestAReplayedSendKeepsItsPayload(t *testing.T) {
	g, buffer := newRig(t, 0), []byte("as sent")
	g.env.Inject(speztest.Fault{Method: "Commit", Times: 1, Err: status.Error(codes.Aborted, "a rival won")})
	reuse := func(*sql.Tx) error { clear(buffer); return nil }
	g.commits(nil, g.send(queue.Message{Key: "a", Payload: buffer}), reuse)
	if got := g.claims("a")[0].Payload; string(got) != "as sent" {
		t.Errorf("the payload is %q", got)
	}
}

func TestSendsAndAcksFollowTheirTransaction(t *testing.T) {
	bothDialects(t, func(g rig, _ databasepb.DatabaseDialect) {
		undo := errors.New("undo")
		rollBack := func(*sql.Tx) error { return undo }
		g.commits(undo, g.send(queue.Message{Key: "a"}), rollBack)
		m := queue.Message{Key: "a", Kind: "k", Tenant: "t", Payload: []byte{0, 255}, UniqueFor: time.Hour}
		g.commits(nil, g.send(m, queue.Message{Key: "later", Delay: time.Hour}), g.send(queue.Message{Key: "b", Tenant: "t"}))
		g.commits(queue.ErrDuplicate, g.send(queue.Message{Key: "b"}))
		ds := g.claims("a", "b")
		if a := ds[0]; a.Kind != "k" || a.Tenant != "t" || string(a.Payload) != "\x00\xff" || a.SetResult([]byte("done")) != nil {
			g.Errorf("%+v", a)
		}
		g.commits(undo, g.ack(ds[0]), rollBack)
		g.commits(nil, g.ack(ds[0]), g.send(queue.Message{Key: "a", IfExists: queue.IfExistsSkip}))
		g.commits(queue.ErrClaimLost, g.ack(ds[0]))
		if j := must(g.q.Get(g.Context(), "a")); j.State != queue.StateFinished || string(j.Result) != "done" {
			g.Errorf("%+v", j)
		}
		g.commits(nil, g.send(queue.Message{Key: "b", IfExists: queue.IfExistsReplace}))
		g.commits(queue.ErrClaimLost, g.ack(ds[1]))
		b := g.claims("b")[0]
		tx := must(g.db.BeginTx(g.Context(), nil))
		err := errors.Join(g.send(queue.Message{Key: "next"})(tx), g.ack(b)(tx), tx.Rollback())
		if err == nil || !strings.Contains(err.Error(), "acknowledge first") {
			g.Errorf("an ack after a send: %v", err)
		}
		g.commits(nil, g.ack(b), g.send(queue.Message{Key: "next"}))
		g.claims("next")
	})
}

func TestGroupsKeepTheirOrder(t *testing.T) {
	g := newRig(t, databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL)
	var msgs []queue.Message
	for i := range 80 { // more than one statement takes
		msgs = append(msgs, queue.Message{Key: fmt.Sprint(99 - i), Group: "g"})
	}
	g.commits(nil, g.send(msgs...))
	g.commits(nil, g.ack(g.claims("99")[0]), g.send(queue.Message{Key: "99", Group: "g"}))
	g.commits(nil, g.ack(g.claims("98")[0]), g.send(queue.Message{Key: "last", Group: "g"}))
	g.claims("97")
	if s := must(g.q.Stats(g.Context())); s.Pending() != 80 {
		g.Errorf("%+v", s)
	}
}

func TestOneCallMakesAnyMixOfWrites(t *testing.T) {
	bothDialects(t, func(g rig, _ databasepb.DatabaseDialect) {
		if err := g.q.Send(g.Context(), queue.Message{Key: "native", Tenant: "t"}); err != nil {
			g.Fatal(err)
		}
		for range 5 { // more than a lane has bells
			g.commits(nil, g.send(queue.Message{Tenant: "t"}))
		}
		if ds := must(g.r.Claim(g.Context(), 10)); len(ds) != 6 {
			g.Errorf("claimed %d", len(ds))
		}
		in := func(key string, ifExists queue.IfExists) queue.Message {
			return queue.Message{Key: key, Group: "g", UniqueFor: time.Hour, IfExists: ifExists}
		}
		g.commits(nil, g.send(in("a", ""), in("b", ""), in("c", "")))
		g.commits(nil, g.ack(g.claims("a")[0]))
		g.claims("b")
		g.commits(nil, g.send(in("b", queue.IfExistsReplace), in("b", queue.IfExistsReplace)))
		g.commits(nil, g.ack(g.claims("c")[0]))
		g.claims("b")
	})
}

// The driver replays an aborted transaction unseen, and fails it only if a result differs.
func TestAReplayedAckStrandsNoFollower(t *testing.T) {
	g := newRig(t, databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL)
	g.commits(nil, g.send(queue.Message{Key: "head", Group: "g"}))
	head := g.claims("head")[0]
	g.commits(spannerdriver.ErrAbortedDueToConcurrentModification, g.ack(head), func(*sql.Tx) error {
		err := g.q.Send(g.Context(), queue.Message{Key: "follower", Group: "g"}) // the emulator aborts our transaction for it
		g.claims()
		return err
	})
	g.commits(nil, g.ack(head))
	g.claims("follower")
}

func TestThePrintedStatementWorksWithTheDriversDefaults(t *testing.T) {
	bothDialects(t, func(g rig, d databasepb.DatabaseDialect) {
		args := []any{"a", []byte("x"), "g", `{"spez_tenant": "t"}`, time.Now().Add(-time.Hour)}
		for i, name := range []string{"key", "payload", "group_key", "attributes", "deliver_at"} {
			if d != databasepb.DatabaseDialect_POSTGRESQL {
				args[i] = sql.Named(name, args[i])
			}
		}
		must(g.db.ExecContext(g.Context(), must(queue.SQL(d, "jobs", queue.SQLOptions{Group: true, Attributes: true, DeliverAt: true})), args...))
		if a := g.claims("a")[0]; a.Tenant != "t" || a.Group != "g" {
			g.Errorf("%+v", a)
		}
	})
}
