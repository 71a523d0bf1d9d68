package queue

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

const (
	googleSQL  = databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL
	postgreSQL = databasepb.DatabaseDialect_POSTGRESQL
)

var quiet = slog.New(slog.DiscardHandler)

// rig is a queue named jobs in a database of its own.
type rig struct {
	testing.TB
	*Queue
	env *speztest.Env
	ctx context.Context
}

func newRig(t testing.TB, cfg speztest.Config) *rig {
	t.Helper()
	if t, ok := t.(*testing.T); ok {
		t.Parallel()
	}
	cfg.DDL = append(cfg.DDL, must(DDL(cfg.Dialect, "jobs"))...)
	env := speztest.New(t, cfg)
	return &rig{TB: t, env: env, ctx: t.Context(), Queue: must(New(Config{Client: env.Spanner, Name: "jobs", Logger: quiet}))}
}

func plainRig(t testing.TB) *rig { return newRig(t, speztest.Config{}) }

func bothDialects(t *testing.T, f func(*rig)) {
	t.Parallel()
	for _, d := range []databasepb.DatabaseDialect{googleSQL, postgreSQL} {
		t.Run(d.String(), func(t *testing.T) { f(newRig(t, speztest.Config{Dialect: d})) })
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (g *rig) ok(err error) {
	g.Helper()
	if err != nil {
		g.Fatal(err)
	}
}

func (g *rig) receiver(cfg ReceiverConfig) *Receiver {
	if cfg.PollInterval == 0 {
		cfg.PollInterval = 50 * time.Millisecond
	}
	if cfg.LeaseDuration == 0 {
		cfg.LeaseDuration = time.Hour // however slow the machine, no lease ends by chance
	}
	return must(g.NewReceiver(cfg))
}

// send sends a message for each key, in one commit.
func (g *rig) send(group string, keys ...string) {
	g.Helper()
	var msgs []Message
	for _, key := range keys {
		msgs = append(msgs, Message{Key: key, Group: group, Payload: []byte(key)})
	}
	g.ok(g.Send(g.ctx, msgs...))
}

func numbered(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("%s%06d", prefix, i)
	}
	return keys
}

func keysOf(ds []*Delivery) []string {
	var keys []string
	for _, d := range ds {
		keys = append(keys, d.Key)
	}
	return keys
}

// claims claims all that is due, and expects these keys in this order.
func (g *rig) claims(r *Receiver, want ...string) []*Delivery {
	g.Helper()
	r.run.SweepNext()
	ds, err := r.Claim(g.ctx, len(want)+100)
	g.ok(err)
	if got := keysOf(ds); !slices.Equal(got, want) {
		g.Fatalf("claimed %v, want %v", got, want)
	}
	return ds
}

// elapse ends the leases or delays of these messages, as time would.
func (g *rig) elapse(keys ...string) {
	g.Helper()
	for _, key := range keys {
		g.set(key, map[string]any{"due_at": time.Now().Add(-time.Minute)})
	}
}

// set writes columns of a message behind the queue's back.
func (g *rig) set(key string, columns map[string]any) {
	g.Helper()
	columns["key_hash"], columns["message_key"] = keyHash(key), key
	must(g.store.Client.Apply(g.ctx, []*spanner.Mutation{spanner.UpdateMap(g.name, columns)}))
}

func keyHash(key string) int64 {
	sum := sha256.Sum256([]byte(key))
	return int64(binary.BigEndian.Uint64(sum[:]))
}

// owe moves a schedule's next tick into the past.
func (g *rig) owe(key string, tick time.Time) {
	g.Helper()
	g.ok(g.store.Transact(g.ctx, "test", func(ctx context.Context, tx *store.Tx) error {
		rows, err := tx.Schedules(ctx, store.Keyed(key))
		for _, r := range rows {
			r.NextTick = tick
			tx.Advance(r, tick)
		}
		return err
	}))
}

// watched returns the keys that a watcher sees from a time until now.
func (g *rig) watched(since time.Time) (keys []string) {
	g.Helper()
	g.ok(g.store.Watch(g.ctx, since, must(g.store.Now(g.ctx)).Read, func(r *store.Row) error {
		keys = append(keys, r.Key)
		return nil
	}))
	return keys
}

func (g *rig) counts() Stats {
	g.Helper()
	s, err := g.Stats(g.ctx)
	g.ok(err)
	s.Time, s.OldestDue = time.Time{}, 0
	return s
}

func (g *rig) has(want Stats) {
	g.Helper()
	if got := g.counts(); got != want {
		g.Fatalf("the queue has %+v, want %+v", got, want)
	}
}

func (g *rig) reaches(want Stats) {
	g.Helper()
	proctest.Eventually(g.TB, fmt.Sprintf("the queue to have %+v", want), func() bool { return g.counts() == want })
}

func (g *rig) dead() []DeadLetter {
	g.Helper()
	var all []DeadLetter
	for d, err := range g.DeadLetters(g.ctx) {
		g.ok(err)
		all = append(all, d)
	}
	return all
}

func (g *rig) inTx(f func(context.Context, *spanner.ReadWriteTransaction) error) error {
	_, err := g.store.Client.ReadWriteTransaction(g.ctx, f)
	return err
}

// start runs f until stop is called or the test ends.
func (g *rig) start(f func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(g.ctx)
	done := make(chan error, 1)
	go func() { done <- f(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			g.Error(err)
		}
	})
	g.Cleanup(stop)
	return stop
}

func (g *rig) run(cfg ReceiverConfig, h Handler) (stop func()) {
	r := g.receiver(cfg)
	return g.start(func(ctx context.Context) error { return r.Run(ctx, h) })
}

// callsOf chooses the calls of one kind of the queue's own transactions.
func callsOf(what string) func(speztest.Call) bool {
	return func(c speztest.Call) bool {
		req, ok := c.Request.(interface{ GetRequestOptions() *sppb.RequestOptions })
		return ok && req.GetRequestOptions().GetTransactionTag() == "spez-queue-"+what
	}
}

// commitsOf chooses their commits.
func commitsOf(what string) func(speztest.Call) bool {
	return func(c speztest.Call) bool { return c.Method == "Commit" && callsOf(what)(c) }
}

func await[T any](g *rig, what string, c <-chan T) T {
	g.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(proctest.Patience):
		g.Fatalf("gave up waiting for %s", what)
		panic("unreachable")
	}
}

func (g *rig) control(c Controls) {
	g.Helper()
	g.ok(g.UpdateControls(g.ctx, func(stored *Controls) { *stored = c }))
}

func (g *rig) job(key string) Job {
	g.Helper()
	j, err := g.Get(g.ctx, key)
	g.ok(err)
	return j
}

func (g *rig) exec(stmt spanner.Statement) error {
	return g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		_, err := tx.Update(ctx, stmt)
		return err
	})
}

// calls returns how many calls to Spanner have read or written so far.
func (g *rig) calls() int {
	return g.env.Count("StreamingRead") + g.env.Count("ExecuteStreamingSql") + g.env.Count("BeginTransaction") + g.env.Count("Commit")
}
