package kafkasink_test

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/linkedin/goavro/v2"
	"github.com/tidwall/gjson"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/sasl/scram"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/kafkasink"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/sinktest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newSink(t testing.TB, cluster *kafkatest.Cluster, cfg kafkasink.Config) *kafkasink.Sink {
	cfg.Brokers = cluster.ListenAddrs()
	sink := must(kafkasink.New(cfg))
	t.Cleanup(sink.Close)
	return sink
}

var orders = must(avro.NewSchema("", "Orders", []avro.Column{
	{Name: "Item", Type: "STRING(MAX)", Nullable: true}, {Name: "ID", Type: "INT64", Key: true}, {Name: "Tags", Type: "ARRAY<BYTES(9)>", Nullable: true},
})).WithBefore()

// change returns a binary event of a row, and the row before, in the plain format.
func change(op event.Op, id int, row, before string) event.Event {
	at := time.Unix(1_700_000_000, 123_456_000)
	return event.Event{
		ID: event.NewID(event.Change{Key: fmt.Append(nil, id), CommitTime: at}), Table: "Orders", Op: op, CommitTime: at, SchemaName: orders.Name(), Format: event.Binary,
		TransactionID: "txn", Record: event.Part{Number: 1, Of: 2}, Row: event.Part{Of: 1},
		Data: must(orders.Convert(nil, event.Binary, event.Plain, fmt.Appendf(nil, `{"ID":%d,%s,"_spez_before":%s}`, id, row, before))),
	}
}

func insert(id int, item string) event.Event {
	return change(event.Insert, id, fmt.Sprintf(`"Item":%q,"Tags":null`, item), "null")
}

func batch(events ...event.Event) poller.Batch { return poller.Batch{Schema: orders, Events: events} }

func TestConformance(t *testing.T) {
	t.Parallel()
	sinktest.Run(t, func(t *testing.T, _ *speztest.Env) sinktest.Subject {
		cluster := kafkatest.Start(t, kfake.SeedTopics(3, sinktest.Table))
		return sinktest.Subject{
			Sink: newSink(t, cluster, kafkasink.Config{}),
			Take: func() []event.Event { return cluster.TakeEvents(sinktest.Table) },
			Hang: func() func() { return cluster.OnProduce(func() error { return nil }) },
			Break: func() func() {
				must(0, cluster.DeleteTopic(sinktest.Table))
				return func() { must(0, cluster.CreateTopic(sinktest.Table, 3, nil)) }
			},
		}
	})
}

func TestNothingLeavesAfterTheLease(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "Orders"))
	sink := newSink(t, cluster, kafkasink.Config{})
	must(0, sink.Send(t.Context(), batch(insert(1, "first"))))
	// The broker hangs up on a request, so the client cannot know its fate, and tries again.
	// The lease lapses while the broker holds that retry, so that no other is on the wire.
	var tries atomic.Int64
	lease, lapse := context.WithCancel(t.Context())
	defer lapse()
	mend := cluster.OnProduce(func() error {
		if tries.Add(1) == 1 {
			return errors.New("hang up")
		}
		lapse()
		return nil
	})
	if err := sink.Send(lease, batch(insert(1, "stale"))); err == nil {
		t.Fatal("the batch was confirmed")
	}
	mend()
	must(0, sink.Send(t.Context(), batch(insert(1, "later"))))
	if got := cluster.Take("Orders"); len(got) != 2 || !strings.Contains(string(got[1].Value), "later") {
		t.Errorf("the topic has %d records", len(got))
	}
}

func TestARecordOverTheTopicsLimitIsRefusedAlone(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t)
	must(0, cluster.CreateTopic("Orders", 1, map[string]string{"max.message.bytes": "1500"}))
	sink, noise := newSink(t, cluster, kafkasink.Config{}), func(n int) (text string) {
		for i := 0; len(text) < n; i++ {
			text += event.NewID(event.Change{Key: fmt.Append(nil, n, i)})[:20] // it does not compress
		}
		return text
	}
	results := make(chan error)
	for id := range 8 {
		go func() { results <- sink.Send(t.Context(), batch(insert(id, noise(600+id)))) }()
	}
	for range 8 {
		if err := <-results; err != nil {
			t.Errorf("a record that fits, beside others: %v", err)
		}
	}
	// Were it the broker that refused, records after this one could pass those before it.
	if err := sink.Send(t.Context(), batch(insert(9, "a"), insert(9, noise(3000)), insert(9, "b"))); !poller.IsPermanent(err) || !strings.Contains(err.Error(), "the most is 988") {
		t.Errorf("one that does not: %v", err)
	}
	if got := len(cluster.Take("Orders")); got != 8 {
		t.Errorf("the topic has %d records", got)
	}

	must(0, newSink(t, cluster, kafkasink.Config{MaxBytes: 200 << 20}).Check(t.Context(), "Orders"))
}

func TestKcatReadsTheRecordsAndAgreesOnPartitions(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.NumBrokers(1), kfake.DefaultNumPartitions(7), kfake.SeedTopics(7, "theirs"))
	kcat := func(input string, args ...string) []string {
		cmd := exec.CommandContext(t.Context(), proctest.Need(t, "kcat"), append([]string{"-q", "-b", cluster.ListenAddrs()[0]}, args...)...)
		cmd.Stdin = strings.NewReader(input)
		return slices.Sorted(strings.Lines(string(must(cmd.Output()))))
	}
	sink, keys := newSink(t, cluster, kafkasink.Config{}), ""
	must(0, sink.Create(t.Context(), "Orders"))
	must(0, sink.Create(t.Context(), "Orders"))
	for id := range 30 {
		must(0, sink.Send(t.Context(), batch(insert(id, "a"))))
		keys += fmt.Sprintf(`{"ID":%d}|x`+"\n", id)
	}
	kcat(keys, "-P", "-t", "theirs", "-K", "|", "-X", "partitioner=murmur2_random")
	ours := kcat("", "-C", "-e", "-t", "Orders", "-f", `%k %p\n`)
	if diff := cmp.Diff(kcat("", "-C", "-e", "-t", "theirs", "-f", `%k %p\n`), ours); diff != "" || len(ours) != 30 {
		t.Errorf("%d keys and their partitions:\n%s", len(ours), diff)
	}
	if first := kcat("", "-C", "-e", "-t", "Orders", "-f", `%k %h\n`)[0]; !strings.HasPrefix(first, `{"ID":0} Topic=Orders,spez_id=`+insert(0, "").ID+",spez_op=insert") {
		t.Errorf("the headers: %s", first)
	}
}

func TestTLSAndSASL(t *testing.T) {
	t.Parallel()
	web := httptest.NewTLSServer(nil) // for its certificate
	defer web.Close()
	trusting := web.Client().Transport.(*http.Transport).TLSClientConfig
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "Orders"), kfake.TLS(&tls.Config{Certificates: web.TLS.Certificates}), kfake.EnableSASL(), kfake.Superuser("SCRAM-SHA-512", "spez", "right"))
	send := func(config *tls.Config, password string) (lasting bool, err error) {
		sink := newSink(t, cluster, kafkasink.Config{TLS: config, SASL: scram.Auth{User: "spez", Pass: password}.AsSha512Mechanism()})
		err = sink.Send(t.Context(), batch(insert(1, "a")))
		return err != nil && sink.Describe("Orders").Lasting(err), err
	}
	if _, err := send(trusting, "right"); err != nil {
		t.Error(err)
	}
	if lasting, err := send(&tls.Config{}, "right"); !lasting {
		t.Errorf("with an unknown certificate: %v", err)
	}
	if _, err := send(trusting, "hunter2"); err == nil || poller.IsPermanent(err) || !strings.Contains(err.Error(), "login") || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("with a wrong password: %v", err)
	}
}

func TestSchemaRegistry(t *testing.T) {
	t.Parallel()
	cluster, registry := kafkatest.Start(t, kfake.SeedTopics(1, "Orders")), srfake.New()
	defer registry.Close()
	client := must(sr.NewClient(sr.URLs(registry.URL())))
	sink := newSink(t, cluster, kafkasink.Config{Registry: client})
	registry.Intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, `{"error_code":409,"message":"incompatible"}`, http.StatusConflict)
		return true
	})
	if err := sink.Send(t.Context(), batch(insert(7, "a"))); poller.IsPermanent(err) || !sink.Describe("Orders").Lasting(err) {
		t.Errorf("with an incompatible schema: %v", err)
	}
	if err := sink.CheckSchema(t.Context(), batch().Schema); !sink.Describe("Orders").Lasting(err) {
		t.Errorf("its check: %v", err)
	}
	registry.ClearInterceptors()
	must(0, sink.CheckSchema(t.Context(), batch().Schema))
	must(0, sink.Send(t.Context(), batch(insert(7, "a"))))
	record := cluster.Take("Orders")[0]
	for subject, c := range map[string]struct {
		data []byte
		want string
	}{"Orders-key": {record.Key, "map[ID:7]"}, "Orders-value": {record.Value, "map[ID:7 Item:map[string:a] Tags:<nil> _spez_before:<nil>]"}} {
		stored := must(client.SchemaByVersion(t.Context(), subject, -1))
		got, rest, err := must(goavro.NewCodec(stored.Schema.Schema)).NativeFromBinary(c.data[5:])
		if c.data[0] != 0 || int(binary.BigEndian.Uint32(c.data[1:])) != stored.ID || fmt.Sprint(got) != c.want || len(rest) > 0 || err != nil {
			t.Errorf("%s: %x gives %v, %v", subject, c.data, got, err)
		}
	}
}

// conforms reports whether a value is one that Kafka Connect's JsonConverter would take under a schema.
func conforms(schema, v gjson.Result) bool {
	switch kind := schema.Get("type").Str; {
	case v.Type == gjson.Null:
		return v.Exists() && schema.Get("optional").Bool()
	case kind == "struct":
		fields := schema.Get("fields").Array()
		return len(fields) == len(v.Map()) && !slices.ContainsFunc(fields, func(f gjson.Result) bool { return !conforms(f, v.Get(f.Get("field").Str)) })
	case kind == "array":
		return !slices.ContainsFunc(v.Array(), func(e gjson.Result) bool { return !conforms(schema.Get("items"), e) })
	default:
		return map[string]bool{"string": v.Type == gjson.String, "bytes": v.Type == gjson.String,
			"int32": v.Type == gjson.Number, "int64": v.Type == gjson.Number, "boolean": v.IsBool()}[kind]
	}
}

func TestDebezium(t *testing.T) {
	t.Parallel()
	for _, schemas := range []bool{false, true} {
		cluster := kafkatest.Start(t, kfake.SeedTopics(1, "shop.Orders"))
		sink := newSink(t, cluster, kafkasink.Config{Debezium: &kafkasink.Debezium{Name: "shop", Database: "projects/p/instances/i/databases/d", ChangeStream: "changes", Schemas: schemas}})
		const a, b = `{"Item":"a","ID":7,"Tags":null}`, `{"Item":"b","ID":7,"Tags":["AQ==",null]}`
		must(0, sink.Send(t.Context(), batch(insert(7, "a"), change(event.Update, 7, `"Item":"b","Tags":["AQ==",null]`, a), change(event.Delete, 7, `"Item":null,"Tags":null`, b))))
		open := func(data []byte, name string) gjson.Result {
			v := gjson.ParseBytes(data)
			if !schemas || data == nil {
				return v
			} else if !json.Valid(data) || v.Get("schema.name").Str != name || !conforms(v.Get("schema"), v.Get("payload")) {
				t.Errorf("not a %s: %s", name, data)
			}
			return v.Get("payload")
		}
		var got []string
		for _, r := range cluster.Take("shop.Orders") {
			value := open(r.Value, "shop.Orders.Envelope")
			got = append(got, open(r.Key, "Orders.Key").Raw+value.Get("[op,before,after]").Raw)
			const want = `["spanner","shop",1700000000123,1700000000123456000,"1","p","i","d","changes","Orders","txn",2]`
			source := value.Get("source.[connector,name,ts_ms,ts_ns,sequence,project_id,instance_id,database_id,change_stream_name,table,server_transaction_id,number_records_in_transaction]")
			if r.Value != nil && source.Raw != want {
				t.Errorf("the source is %s", source.Raw)
			}
		}
		if diff := cmp.Diff([]string{`{"ID":7}["c",null,` + a + "]", `{"ID":7}["u",` + a + "," + b + "]", `{"ID":7}["d",` + b + ",null]", `{"ID":7}[]`}, got); diff != "" {
			t.Error(diff)
		}
	}
}
