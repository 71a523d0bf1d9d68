package archiver_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

var errDown = status.Error(codes.Unavailable, "down")

func (r *rig) publishRaw(attrs map[string]string, data []byte) {
	r.t.Helper()
	_, err := r.PubSub.TopicAdminClient.Publish(r.t.Context(), &pubsubpb.PublishRequest{
		Topic: "projects/" + r.Project + "/topics/events", Messages: []*pubsubpb.PubsubMessage{{Attributes: attrs, Data: data}},
	})
	check(r.t, err)
}

// watchAcks returns the number of messages acknowledged from now on.
func (r *rig) watchAcks() func() int {
	var n atomic.Int64
	r.Inject(speztest.Fault{Method: "Acknowledge", Match: func(c speztest.Call) bool {
		n.Add(int64(len(c.Request.(*pubsubpb.AcknowledgeRequest).AckIds)))
		return false
	}})
	return func() int { return int(n.Load()) }
}

func TestLayout(t *testing.T) {
	r := newRig(t)
	events := slices.Concat(changes(tableSchema("Orders"), 100, 10*time.Minute), changes(tableSchema("../x y/..#?"), 1, 0), changes(tableSchema("sales.Items"), 1, 0))
	for i, f := range []event.Format{event.Binary, event.Plain} {
		events = append(events, newEvent(tableSchema("Orders"), f, time.Date(1+9998*i, 12, 31, 23, 59, 59, 999999999, time.UTC), text("1"), text("é\x00\n")))
	}
	r.archive(events)
	r.wantEvents(archiver.ReaderConfig{}, events)

	folders := map[string]bool{}
	for _, name := range r.objects() {
		folders[regexp.MustCompile(`[0-9a-f]{32}\.avro$`).ReplaceAllString(name, "")] = true
	}
	want := []string{
		"shop/spez_table=..%2Fx+y%2F..%23%3F/spez_date=2026-03-01/",
		"shop/spez_table=Orders/spez_date=0001-12-31/",
		"shop/spez_table=Orders/spez_date=2026-03-01/",
		"shop/spez_table=Orders/spez_date=2026-03-02/",
		"shop/spez_table=Orders/spez_date=9999-12-31/",
		"shop/spez_table=sales.Items/spez_date=2026-03-01/",
	}
	if got := slices.Sorted(maps.Keys(folders)); !slices.Equal(got, want) {
		t.Errorf("folders:\n%q\nwant:\n%q", got, want)
	}
}

// With a share of 64 KiB, a roll comes at 32 messages, on however many days they are.
func TestRollsBySizeAcrossManyDays(t *testing.T) {
	r := newRig(t)
	acks, events := r.watchAcks(), changes(tableSchema("Orders"), 96, 24*time.Hour)
	r.publish(events)
	r.start(archiver.Config{RollInterval: never, MaxBufferBytes: 64 << 10})
	proctest.Eventually(t, "all are acknowledged", func() bool { return acks() >= len(events) })
	r.wantEvents(archiver.ReaderConfig{}, events)
}

func TestStopStoresWhatIsOpen(t *testing.T) {
	r := newRig(t)
	events := changes(tableSchema("Orders"), 10, time.Second)
	last := changes(tableSchema("Last"), 1, 0)
	// One key delivers in order, so the look-up of the last schema shows that all before it are in.
	for _, b := range batches(slices.Concat(events, last)) {
		b.OrderingKey = "one"
		check(t, r.sink.Send(t.Context(), b))
	}
	w := r.start(archiver.Config{RollInterval: never})
	proctest.Eventually(t, "both schemas are fetched", func() bool { return r.Count("GetSchema") == 2 })
	if names := r.objects(); len(names) > 0 {
		t.Fatalf("rolled too soon: %q", names)
	}
	w.stop()
	r.wantEvents(archiver.ReaderConfig{Tables: []string{"Orders"}}, events)
	for _, m := range must(r.Drain(t.Context(), "sub")) {
		if m.Attributes[event.AttrTable] == "Orders" {
			t.Fatal("a stored event was not acknowledged")
		}
	}
}

func TestOutageAcksNothingAndBoundsIntake(t *testing.T) {
	r := newRig(t)
	acks, events := r.watchAcks(), changes(tableSchema("Orders"), 1000, time.Second)
	r.publish(events)
	end := r.Inject(speztest.Fault{Method: "WriteObject", Err: errDown})
	var names sync.Map
	r.Inject(speztest.Fault{Method: "WriteObject", Match: func(c speztest.Call) bool { names.Store(c.Object, true); return false }})

	w := r.start(archiver.Config{RollInterval: never, MaxBufferBytes: 64 << 10, GracePeriod: veryShort})
	proctest.Eventually(t, "uploads have been retried", func() bool { return r.Count("WriteObject") >= 12 })
	if p := w.Progress(); len(p) != 1 || !strings.Contains(p[0].LastError, "503") {
		t.Errorf("progress %+v does not show the outage", p)
	}
	w.stop()
	held := 0
	for range names.Range {
		held++
	}
	if acks() != 0 || held > 2 {
		t.Fatalf("%d acks and %d objects held during the outage, want 0 and at most the 2 that fit", acks(), held)
	}
	end()
	r.start(archiver.Config{RollInterval: veryShort}).await(len(events)).stop()
	r.wantEvents(archiver.ReaderConfig{}, events)
}

func TestStorageFailsAroundAnUpload(t *testing.T) {
	for name, f := range map[string]speztest.Fault{
		"before": {Err: errDown}, "during": {Err: errDown, After: 600}, "after": {DropReply: true},
		"forbidden": {Err: status.Error(codes.PermissionDenied, "not yet")},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			f.Method, f.Times = "WriteObject", 2
			r.Inject(f)
			r.Inject(speztest.Fault{Method: "GetSchema", Times: 1, Err: status.Error(codes.Internal, "down")})
			events := changes(tableSchema("Orders"), 32, time.Second)
			r.publish(events)
			r.start(archiver.Config{RollInterval: never, MaxBufferBytes: 64 << 10}).await(32).stop()
			r.wantEvents(archiver.ReaderConfig{}, events)
			if names := r.objects(); len(names) != 1 || r.Count("WriteObject") < 2 {
				t.Errorf("%d attempts left %q, want one object", r.Count("WriteObject"), names)
			}
		})
	}
}

func TestKilledReplicasLoseNothing(t *testing.T) {
	r := newRig(t)
	events := changes(tableSchema("Orders"), 1200, 2*time.Minute)
	r.publish(events)
	rng := rand.New(rand.NewPCG(1, 2))
	moments := []speztest.Fault{
		{Method: "WriteObject"}, {Method: "WriteObject", After: 600}, {Method: "WriteObject", DropReply: true}, {Method: "Acknowledge"},
	}
	for i, f := range moments {
		// The victim gets through a few calls, and is killed while the next one is held.
		var calls atomic.Int64
		free := int64(rng.IntN(3))
		f.Caller, f.Stall, f.Err = fmt.Sprint("victim", i), true, errDown
		if f.Method == "Acknowledge" {
			free = 0
		}
		f.Match = func(speztest.Call) bool { return calls.Add(1) > free }
		remove := r.Inject(f)
		victim := proctest.StartChild(t, r.EnvironFor(f.Caller), "writer", r.Project)
		proctest.Eventually(t, "the victim is held", func() bool { return calls.Load() > free })
		victim.Kill()
		remove()
	}
	steady := proctest.StartChild(t, r.Environ(), "writer", r.Project)
	last := proctest.StartChild(t, r.Environ(), "writer", r.Project)
	proctest.Eventually(t, "every event is in the archive", func() bool {
		got, _ := r.read(archiver.ReaderConfig{})
		return len(got) >= len(events)
	})
	// A replica that has opened its stream is past the point where SIGTERM would kill it.
	proctest.Eventually(t, "both replicas are up", func() bool { return r.Count("StreamingPull") >= len(moments)+2 })
	if a, b := steady.Stop(), last.Stop(); a != 0 || b != 0 {
		t.Errorf("exit codes %d and %d after SIGTERM", a, b)
	}
	r.wantEvents(archiver.ReaderConfig{}, events)
}

func TestPoisonIsKeptWholeAndCounted(t *testing.T) {
	r := newRig(t)
	good := changes(tableSchema("Orders"), 1, 0)
	r.publish(good)
	with := func(key, value string) map[string]string {
		attrs := good[0].Attributes()
		attrs[key] = value
		return attrs
	}
	bad := map[string]struct {
		attrs map[string]string
		data  string
	}{
		"is missing":     {map[string]string{"from": "elsewhere"}, "\xff\x00"},
		"column ID":      {with("note", "x"), `{"ID":"secret"}`},
		"no such schema": {with(event.AttrSchema, tableSchema("Unknown").Name()), "a"},
		"not the name":   {with(event.AttrSchema, "../../x"), "b"},
		"not name the":   {with(event.AttrTable, "../../x"), string(good[0].Data)},
		"the years":      {with(event.AttrCommitTime, "9999-12-31T23:00:00-05:00"), string(good[0].Data)},
	}
	for _, m := range bad {
		r.publishRaw(m.attrs, []byte(m.data))
	}
	metrics := sdkmetric.NewManualReader()
	r.start(archiver.Config{RollInterval: veryShort, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics))}).await(1 + len(bad)).stop()
	r.wantEvents(archiver.ReaderConfig{}, good)
	if got := sums(t, metrics); got["spez.archiver.poison"] != int64(len(bad)) || got["spez.archiver.events"] != 1 || got["spez.archiver.objects"] != 1 || got["spez.archiver.bytes"] == 0 {
		t.Errorf("counters: %v", got)
	}

	for _, name := range r.objects() {
		if !strings.HasPrefix(name, "shop/spez_poison/") {
			continue
		}
		for line := range bytes.Lines(r.get(name)) {
			var kept struct {
				Reason     string
				Attributes map[string]string
				Data       []byte `json:"data_base64"`
			}
			check(t, json.Unmarshal(line, &kept))
			for reason, m := range bad {
				if strings.Contains(kept.Reason, reason) && !strings.Contains(kept.Reason, "secret") && string(kept.Data) == m.data && maps.Equal(kept.Attributes, m.attrs) {
					delete(bad, reason)
				}
			}
		}
	}
	if len(bad) > 0 {
		t.Errorf("not kept with their reasons: %q", bad)
	}
}

func sums(t *testing.T, reader *sdkmetric.ManualReader) map[string]int64 {
	var all metricdata.ResourceMetrics
	check(t, reader.Collect(t.Context(), &all))
	totals := map[string]int64{}
	for _, m := range all.ScopeMetrics[0].Metrics {
		sum, _ := m.Data.(metricdata.Sum[int64])
		for _, point := range sum.DataPoints {
			totals[m.Name] += point.Value
		}
	}
	return totals
}

func TestUploadLinksToTheSendersTrace(t *testing.T) {
	r := newRig(t)
	spans := tracetest.NewSpanRecorder()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	ctx, poll := tracers.Tracer("test").Start(t.Context(), "poll")
	check(t, r.sink.Send(ctx, batches(changes(tableSchema("Orders"), 1, 0))[0]))
	r.start(archiver.Config{RollInterval: veryShort, TracerProvider: tracers}).await(1).stop()
	ended := spans.Ended()
	if len(ended) != 1 || ended[0].Name() != "archive Orders" || len(ended[0].Links()) != 1 || ended[0].Links()[0].SpanContext.SpanID() != poll.SpanContext().SpanID() {
		t.Errorf("spans: %+v", ended)
	}
}

func TestNewerEventStopsTheWriterAndStays(t *testing.T) {
	r := newRig(t)
	r.publishRaw(map[string]string{event.AttrVersion: "3"}, nil)
	if err := r.start(archiver.Config{}).wait(); !errors.Is(err, event.ErrNewerVersion) {
		t.Errorf("Run = %v, want a call to upgrade", err)
	}
	proctest.Eventually(t, "the message is back", func() bool { return len(must(r.Drain(t.Context(), "sub"))) == 1 })
}

func TestMissingThingsAreNamed(t *testing.T) {
	r := newRig(t)
	wantError := func(cfg archiver.Config, want string) {
		t.Helper()
		if err := r.start(cfg).wait(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Run = %v, want %q", err, want)
		}
	}
	wantError(archiver.Config{Subscriptions: []string{"sub", "absent"}}, "subscriptions/absent does not exist")
	wantError(archiver.Config{Queues: []string{"absent"}}, "absent")
	check(t, r.Storage.Bucket(bucket).Delete(t.Context()))
	wantError(archiver.Config{}, "gs://archive/shop: the bucket does not exist")

	// An account that may only create objects learns of it from its first upload.
	r.Inject(speztest.Fault{Method: "GetBucket", Err: status.Error(codes.PermissionDenied, "no")})
	r.publish(changes(tableSchema("Orders"), 1, 0))
	wantError(archiver.Config{RollInterval: veryShort}, "the bucket does not exist")
	if _, errs := r.read(archiver.ReaderConfig{}); len(errs) != 1 || !strings.Contains(errs[0].Error(), "the bucket does not exist") {
		t.Errorf("reading gave %v", errs)
	}

	for field, change := range map[string]func(*archiver.Config){
		"Storage":        func(c *archiver.Config) { c.Storage = nil },
		"Bucket":         func(c *archiver.Config) { c.Bucket = "s3://x" },
		"Subscriptions":  func(c *archiver.Config) { c.Subscriptions = nil },
		"PubSub":         func(c *archiver.Config) { c.PubSub = nil },
		"Spanner":        func(c *archiver.Config) { c.Queues = []string{"q"} },
		"RollInterval":   func(c *archiver.Config) { c.RollInterval = time.Hour },
		"MaxBufferBytes": func(c *archiver.Config) { c.MaxBufferBytes = 1 },
	} {
		cfg := archiver.Config{Storage: r.Storage, Bucket: location, Subscriptions: []string{"sub"}, PubSub: r.PubSub}
		change(&cfg)
		if _, err := archiver.New(cfg); err == nil || !strings.Contains(err.Error(), "Config."+field) {
			t.Errorf("New = %v, want a word on %s", err, field)
		}
	}
}

func TestFromAQueue(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	check(t, queuesink.Create(ctx, r.Admin, r.Spanner, "events"))
	sink, q := must(queuesink.New(queuesink.Config{Client: r.Spanner, Queue: "events"})), must(queue.New(queue.Config{Client: r.Spanner, Name: "events"}))
	events := changes(tableSchema("Orders"), 200, 10*time.Minute) // four changes to each row
	for _, b := range batches(events) {
		check(t, sink.Send(ctx, b))
	}
	check(t, q.Send(ctx, queue.Message{Payload: []byte("not an event")}))

	end := r.Inject(speztest.Fault{Method: "WriteObject", Err: errDown})
	w := r.start(archiver.Config{Queues: []string{"events"}, RollInterval: veryShort, GracePeriod: veryShort})
	proctest.Eventually(t, "uploads have been retried", func() bool { return r.Count("WriteObject") >= 8 })
	w.stop()
	if stats := must(q.Stats(ctx)); stats.Pending() != 201 {
		t.Fatalf("after an outage the queue has %+v, want all 201", stats)
	}
	end()

	r.start(archiver.Config{Queues: []string{"events"}, RollInterval: veryShort}).await(201).stop()
	r.wantEvents(archiver.ReaderConfig{}, events)
	if stats := must(q.Stats(ctx)); stats.Pending()+stats.Dead != 0 {
		t.Errorf("the queue still has %+v", stats)
	}
}

func TestAWrongAnswerAboutSchemasMakesNoPoison(t *testing.T) {
	t.Parallel()
	for method, code := range map[string]codes.Code{"GetSubscription": codes.PermissionDenied, "GetSchema": codes.NotFound} {
		t.Run(method, func(t *testing.T) {
			r := newRig(t)
			const name = "projects/another-team/subscriptions/sub"
			must(r.PubSub.SubscriptionAdminClient.CreateSubscription(t.Context(), &pubsubpb.Subscription{Name: name, Topic: "projects/" + r.Project + "/topics/events"}))
			events := changes(tableSchema("Orders"), 5, time.Second)
			r.publish(events)
			r.Inject(speztest.Fault{Method: method, Times: 2, Err: status.Error(code, "not yet")})
			r.start(archiver.Config{Subscriptions: []string{name}, RollInterval: veryShort}).await(len(events)).stop()
			r.wantEvents(archiver.ReaderConfig{}, events)
		})
	}
}
