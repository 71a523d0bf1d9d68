package archiver_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/storage"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/api/iterator"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

const (
	bucket    = "archive"
	location  = "gs://archive/shop"
	never     = 30 * time.Minute // as a RollInterval
	veryShort = 20 * time.Millisecond
)

var (
	quiet = slog.New(slog.DiscardHandler)
	noon  = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{
		"writer": runWriter, "ours": benchkit.Measured(benchOurs), "bare": benchkit.Measured(benchBare), "read": benchkit.Measured(benchRead),
	})
}

// childConfig makes clients from the variables of a child process.
func childConfig(ctx context.Context, project string) (cfg archiver.Config, err error) {
	ctx = context.WithoutCancel(ctx)
	var errs [2]error
	cfg = archiver.Config{Bucket: location, Subscriptions: []string{"sub"}}
	cfg.Storage, errs[0] = storage.NewClient(ctx)
	cfg.PubSub, errs[1] = pubsub.NewClient(ctx, project)
	return cfg, errors.Join(errs[:]...)
}

func runWriter(ctx context.Context, args []string) error {
	cfg, err := childConfig(ctx, args[0])
	if err != nil {
		return err
	}
	cfg.RollInterval, cfg.MaxBufferBytes = veryShort, 128<<10
	w, err := archiver.New(cfg)
	if err != nil {
		return err
	}
	return w.Run(ctx)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// rig is a local stack with the bucket, the topic "events" and its ordered subscription "sub".
type rig struct {
	*speztest.Env
	t    testing.TB
	sink *pubsubsink.Sink
}

func newRig(t testing.TB, ddl ...string) *rig {
	t.Helper()
	if t, ok := t.(*testing.T); ok {
		t.Parallel()
	}
	env := speztest.New(t, speztest.Config{DDL: ddl})
	check(t, env.Storage.Bucket(bucket).Create(t.Context(), env.Project, nil))
	check(t, env.Subscribe(t.Context(), "events", "sub"))
	return &rig{env, t, must(pubsubsink.New(pubsubsink.Config{Client: env.PubSub, Topic: "events"}))}
}

func tableSchema(table string) *avro.Schema {
	return must(avro.NewSchema("", table, []avro.Column{{Name: "ID", Type: "INT64", Key: true}, {Name: "Name", Type: "STRING(MAX)", Nullable: true}}))
}

func newEvent(s *avro.Schema, f event.Format, at time.Time, row ...*structpb.Value) archiver.Event {
	return archiver.Event{Schema: s, Event: event.Event{
		ID:    event.NewID(event.Change{Table: s.Table(), Key: []byte(row[0].GetStringValue()), CommitTime: at}),
		Table: s.Table(), Op: event.Upsert, CommitTime: at, SchemaName: s.Name(), Format: f, Data: must(s.Append(nil, f, row)),
	}}
}

func text(s string) *structpb.Value { return structpb.NewStringValue(s) }

// changes returns n changes to 50 rows, in commit order from noon on.
func changes(s *avro.Schema, n int, step time.Duration) []archiver.Event {
	events := make([]archiver.Event, n)
	for i := range events {
		events[i] = newEvent(s, event.JSON, noon.Add(time.Duration(i)*step), text(strconv.Itoa(i%50)), text(fmt.Sprint("name ", i)))
	}
	return events
}

// batches groups events as the poller does, into 16 lanes.
func batches(events []archiver.Event) (all []poller.Batch) {
	open := map[string]int{}
	for _, e := range events {
		key := event.OrderingKey(e.Table, e.Lane(16))
		i, ok := open[key]
		if !ok || all[i].Schema != e.Schema {
			i, all = len(all), append(all, poller.Batch{Schema: e.Schema, OrderingKey: key})
			open[key] = i
		}
		all[i].Events = append(all[i].Events, e.Event)
	}
	return all
}

func (r *rig) publish(events []archiver.Event) {
	r.t.Helper()
	for _, b := range batches(events) {
		check(r.t, r.sink.Send(r.t.Context(), b))
	}
}

// running is a Writer at work in this process.
type running struct {
	*archiver.Writer
	t      testing.TB
	cancel func()
	wait   func() error
}

// start fills in the clients, the bucket and, unless cfg has a source, the subscription.
func (r *rig) start(cfg archiver.Config) running {
	cfg.Storage, cfg.PubSub, cfg.Spanner, cfg.Bucket, cfg.Logger = r.Storage, r.PubSub, r.Spanner, location, quiet
	if len(cfg.Queues)+len(cfg.Subscriptions) == 0 {
		cfg.Subscriptions = []string{"sub"}
	}
	ctx, cancel := context.WithCancel(r.t.Context())
	w, done := must(archiver.New(cfg)), make(chan error, 1)
	go func() { done <- w.Run(ctx) }()
	wait := sync.OnceValue(func() error { return <-done })
	r.t.Cleanup(func() { cancel(); _ = wait() })
	return running{w, r.t, cancel, wait}
}

func (w running) stop() {
	w.t.Helper()
	w.cancel()
	check(w.t, w.wait())
}

func stored(w *archiver.Writer) (n int) {
	for _, p := range w.Progress() {
		n += int(p.Events)
	}
	return n
}

func (w running) await(n int) running {
	w.t.Helper()
	proctest.Eventually(w.t, fmt.Sprint(n, " messages are stored"), func() bool { return stored(w.Writer) >= n })
	return w
}

// archive publishes events and waits until they are stored.
func (r *rig) archive(events []archiver.Event) {
	r.t.Helper()
	r.publish(events)
	r.start(archiver.Config{RollInterval: veryShort}).await(len(events)).stop()
}

func (r *rig) reader(cfg archiver.ReaderConfig) *archiver.Reader {
	cfg.Storage, cfg.Bucket, cfg.Logger = r.Storage, location, quiet
	return must(archiver.NewReader(cfg))
}

// read returns the chosen events, and the errors met on the way.
func (r *rig) read(cfg archiver.ReaderConfig) (events []archiver.Event, errs []error) {
	for e, err := range r.reader(cfg).Events(r.t.Context()) {
		if err != nil {
			errs = append(errs, err)
		} else {
			events = append(events, e)
		}
	}
	return events, errs
}

// wantEvents checks that a reader gives exactly these events, byte for byte, in commit order.
func (r *rig) wantEvents(cfg archiver.ReaderConfig, want []archiver.Event) {
	r.t.Helper()
	got, errs := r.read(cfg)
	check(r.t, errors.Join(errs...))
	sameEvents(r.t, got, want)
}

func sameEvents(t testing.TB, got, want []archiver.Event) {
	t.Helper()
	want = slices.SortedFunc(slices.Values(want), func(a, b archiver.Event) int {
		if c := a.CommitTime.Compare(b.CommitTime); c != 0 {
			return c
		}
		return strings.Compare(a.ID, b.ID)
	})
	if len(got) != len(want) {
		t.Fatalf("got %d events, want %d", len(got), len(want))
	}
	for i := range got {
		if diff := cmp.Diff(want[i].Event, got[i].Event); diff != "" || got[i].Schema.String() != want[i].Schema.String() {
			t.Fatalf("event %d or its schema differs (-want +got):\n%s", i, diff)
		}
	}
}

func (r *rig) objects() (names []string) {
	r.t.Helper()
	for it := r.Storage.Bucket(bucket).Objects(r.t.Context(), nil); ; {
		attrs, err := it.Next()
		if errors.Is(err, iterator.Done) {
			return names
		}
		check(r.t, err)
		names = append(names, attrs.Name)
	}
}

func (r *rig) get(name string) []byte {
	body := must(r.Storage.Bucket(bucket).Object(name).NewReader(r.t.Context()))
	defer body.Close()
	return must(io.ReadAll(body))
}

func (r *rig) put(name string, data []byte) {
	r.t.Helper()
	w := r.Storage.Bucket(bucket).Object(name).NewWriter(r.t.Context())
	w.ChunkSize = 0
	_, err := w.Write(data)
	check(r.t, errors.Join(err, w.Close()))
}
