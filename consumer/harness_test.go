package consumer_test

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/pubsubschemas"
	"github.com/spez/spez/schemastore/spannerschemas"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{"totals": keepTotals, "drain": benchkit.Measured(drain)})
}

// must returns v, and fails the test binary on an error that no test expects.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

var (
	quiet   = slog.New(slog.DiscardHandler)
	columns = []avro.Column{{Name: "ID", Type: "INT64", Key: true}, {Name: "Version", Type: "INT64"}, {Name: "Note", Type: "STRING(MAX)", Nullable: true}}
	schema  = must(avro.NewSchema("", "orders", columns))
	epoch   = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
)

type order struct{ ID, Version int64 }

// message is what a sink would send.
type message struct {
	attributes map[string]string
	data       []byte
	row        string
	lane       int
}

// change returns one version of a row. Values beyond the first two default to NULL.
func change(s *avro.Schema, id, version int, more ...*structpb.Value) message {
	at := epoch.Add(time.Duration(version) * time.Second)
	row := append([]*structpb.Value{structpb.NewStringValue(strconv.Itoa(id)), structpb.NewStringValue(strconv.Itoa(version))}, more...)
	for len(row) < len(s.Columns()) {
		row = append(row, structpb.NewNullValue())
	}
	e := event.Event{
		ID:    event.NewID(event.Change{Table: s.Table(), Key: []byte(strconv.Itoa(id)), CommitTime: at}),
		Table: s.Table(), Op: event.Upsert, CommitTime: at, SchemaName: s.Name(),
		Format: []event.Format{event.JSON, event.Binary, event.Plain}[(id+version)%3],
	}
	e.Data = must(s.Append(nil, e.Format, row))
	return message{attributes: e.Attributes(), data: e.Data, row: e.RowID(), lane: e.Lane(4)}
}

// changes returns versions 1 to versions of rows 0 to rows-1, in commit order.
func changes(rows, versions int) (msgs []message) {
	for v := 1; v <= versions; v++ {
		for id := range rows {
			msgs = append(msgs, change(schema, id, v))
		}
	}
	return msgs
}

func (m message) with(name, value string) message {
	m.attributes = maps.Clone(m.attributes)
	m.attributes[name] = value
	return m
}

// feed is a source of either kind, named orders, with schema already stored.
type feed struct {
	testing.TB
	env     *speztest.Env
	queue   *queue.Queue // nil on Pub/Sub
	schemas *schemastore.Store
	cfg     consumer.Config
	dead    []deadLetter // drained so far
}

type deadLetter struct {
	attributes map[string]string
	data       []byte
	reason     string
}

func newFeed(t testing.TB, transport string, cfg speztest.Config) *feed {
	cfg.GooglePubSub = transport == "google"
	env, ctx := speztest.New(t, cfg), t.Context()
	f := &feed{TB: t, env: env, cfg: consumer.Config{
		MinBackoff: time.Millisecond, MaxBackoff: 5 * time.Millisecond, BatchWait: 10 * time.Millisecond, PollInterval: 20 * time.Millisecond,
		LeaseDuration: 10 * time.Second, Logger: quiet,
	}}
	if transport == "queue" {
		must(0, queue.Create(ctx, env.Admin, env.Spanner, "orders"))
		must(0, env.ApplyDDL(ctx, spannerschemas.DDL(cfg.Dialect)...))
		f.queue, f.schemas = must(queue.New(queue.Config{Client: env.Spanner, Name: "orders"})), spannerschemas.New(env.Spanner)
		f.cfg.Source = consumer.Queue(env.Spanner, "orders")
	} else {
		must(env.PubSub.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: subscription.TopicName(env.PubSub, "orders")}))
		must(0, consumer.CreateSubscription(ctx, env.PubSub, consumer.SubscriptionConfig{Name: "orders", Topic: "orders", DeadLetterTopic: "dead"}))
		f.schemas = pubsubschemas.New(env.Schemas, env.Project)
		f.cfg.Source, f.cfg.DeadLetterTopic = consumer.Subscription(env.PubSub, "orders"), "dead"
	}
	must(0, f.schemas.Put(ctx, schema))
	return f
}

// onBoth runs a test against each transport.
func onBoth(t *testing.T, test func(*testing.T, *feed), more ...string) {
	t.Parallel()
	for _, transport := range append([]string{"pubsub", "queue"}, more...) {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			test(t, newFeed(t, transport, speztest.Config{Dialect: databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL}))
		})
	}
}

func (f *feed) send(msgs ...message) {
	var queued []queue.Message
	lanes := make(map[int][]*pubsubpb.PubsubMessage)
	for _, m := range msgs {
		queued = append(queued, queue.Message{Payload: m.data, Attributes: m.attributes, Group: m.row})
		lanes[m.lane] = append(lanes[m.lane], &pubsubpb.PubsubMessage{Data: m.data, Attributes: m.attributes, OrderingKey: event.OrderingKey("orders", m.lane)})
	}
	if f.queue != nil {
		must(0, f.queue.Send(f.Context(), queued...))
		return
	}
	for _, lane := range lanes {
		for chunk := range slices.Chunk(lane, 500) {
			must(f.env.PubSub.TopicAdminClient.Publish(f.Context(), &pubsubpb.PublishRequest{Topic: subscription.TopicName(f.env.PubSub, "orders"), Messages: chunk}))
		}
	}
}

// deadLetters waits for n dead letters, and fails if there are more.
func (f *feed) deadLetters(n int) []deadLetter {
	f.Helper()
	proctest.Eventually(f, strconv.Itoa(n)+" dead letters", func() bool {
		if f.queue == nil {
			for _, m := range must(f.env.Drain(f.Context(), "dead")) {
				f.dead = append(f.dead, deadLetter{m.GetAttributes(), m.GetData(), m.GetAttributes()[consumer.AttrDeadReason]})
			}
			return len(f.dead) >= n
		}
		f.dead = nil
		for d, err := range f.queue.DeadLetters(f.Context()) {
			f.dead = append(f.dead, deadLetter{d.Attributes, d.Payload, must(d, err).LastError})
		}
		return len(f.dead) >= n
	})
	if len(f.dead) != n {
		f.Fatalf("dead letters: %q, want %d", f.dead, n)
	}
	return f.dead
}

// running is a consumer that ends with the test, if not before.
type running struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

func (f *feed) start(run func(context.Context, *consumer.Consumer) error) *running {
	c := must(consumer.New(f.cfg))
	ctx, cancel := context.WithCancel(f.Context())
	r := &running{cancel: cancel, done: make(chan struct{})}
	go func() { r.err = run(ctx, c); close(r.done) }()
	f.Cleanup(func() { _ = r.stop() })
	return r
}

func (f *feed) run(h consumer.Handler) *running {
	return f.start(func(ctx context.Context, c *consumer.Consumer) error { return c.Run(ctx, h) })
}

func (f *feed) runBatch(h consumer.BatchHandler) *running {
	return f.start(func(ctx context.Context, c *consumer.Consumer) error { return c.RunBatch(ctx, h) })
}

func (r *running) stop() error {
	r.cancel()
	<-r.done
	return r.err
}

// ended waits for the consumer to stop by itself.
func (r *running) ended(t testing.TB) error {
	t.Helper()
	receive(t, "the consumer's end", r.done)
	return r.err
}

func receive[T any](t testing.TB, what string, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(proctest.Patience):
		t.Fatalf("waited in vain for %s", what)
	}
	return v
}

func rowOf(e *consumer.Event) (o order) { must(0, e.Decode(&o)); return o }

// ledger records handled events, and fails the test if one comes before an
// earlier version of its row.
type ledger struct {
	t      testing.TB
	mu     sync.Mutex
	counts map[order]int
}

func newLedger(t testing.TB) *ledger { return &ledger{t: t, counts: make(map[order]int)} }

func (l *ledger) handle(_ context.Context, e *consumer.Event) error {
	o := rowOf(e)
	l.mu.Lock()
	defer l.mu.Unlock()
	if o.Version > 1 && l.counts[order{o.ID, o.Version - 1}] == 0 {
		l.t.Errorf("row %d: version %d was handled before version %d", o.ID, o.Version, o.Version-1)
	}
	l.counts[o]++
	return nil
}

func (l *ledger) size() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.counts)
}

// await waits until at least n different events have been handled.
func (l *ledger) await(n int) {
	l.t.Helper()
	proctest.Eventually(l.t, strconv.Itoa(n)+" events", func() bool { return l.size() >= n })
}
