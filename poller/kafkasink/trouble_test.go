package kafkasink_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tidwall/gjson"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/kafkasink"
)

// rowOf returns a batch of one row of another table, whose INT64 columns are all 1. The leading columns are its key.
func rowOf(table string, keyColumns int, names ...string) poller.Batch {
	var columns []avro.Column
	for i, name := range names {
		columns = append(columns, avro.Column{Name: name, Type: "INT64", Key: i < keyColumns})
	}
	schema := must(avro.NewSchema("", table, columns))
	e := event.Event{Table: table, Op: event.Insert, Format: event.Binary, Data: slices.Repeat([]byte{2}, len(names))}
	return poller.Batch{Schema: schema, Events: []event.Event{e}}
}

func TestOrderHoldsWhenOnlyTheBrokerKnowsTheLimit(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t)
	must(0, cluster.CreateTopic("Orders", 2, map[string]string{"max.message.bytes": "20000"}))
	cluster.HideConfigs()
	sink := newSink(t, cluster, kafkasink.Config{MaxBytes: 40_000})
	const lanes, changes, large = 4, 3000, 3
	var wg sync.WaitGroup
	for id := range lanes {
		var events []event.Event
		for n := range changes {
			events = append(events, insert(id, "a"))
			events[n].TransactionTag = fmt.Sprint(n)
		}
		if id == 0 {
			events[large] = insert(id, strings.Repeat("x", 30_000))
		}
		wg.Go(func() {
			if err := sink.Send(t.Context(), batch(events...)); poller.IsPermanent(err) != (id == 0) || id > 0 && err != nil {
				t.Errorf("row %d: %v", id, err)
			}
		})
	}
	wg.Wait()
	next := map[string]int{}
	for _, e := range cluster.TakeEvents("Orders") {
		if want := fmt.Sprint(next[e.RowID()]); e.TransactionTag != want {
			t.Fatalf("a row's change %s arrived in place of %s", e.TransactionTag, want)
		}
		next[e.RowID()]++
	}
	for id, want := range []int{large, changes, changes, changes} {
		if got := next[new(insert(id, "")).RowID()]; got != want {
			t.Errorf("row %d has %d changes, want %d", id, got, want)
		}
	}
}

func TestATopicThatIsMadeAgainGetsTheNextBatch(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(3, "Orders"))
	sink := newSink(t, cluster, kafkasink.Config{})
	must(0, sink.Send(t.Context(), batch(insert(1, "a"))))
	must(0, cluster.DeleteTopic("Orders"))
	must(0, cluster.CreateTopic("Orders", 2, nil))
	must(0, sink.Send(t.Context(), batch(insert(1, "b"))))
	if got := cluster.Take("Orders"); len(got) != 1 {
		t.Errorf("the new topic has %d records", len(got))
	}
}

func TestALostQuestionAboutTheTopicCostsNoRow(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.NumBrokers(1))
	must(0, cluster.CreateTopic("Orders", 1, map[string]string{"max.message.bytes": "4000000"}))
	must(0, cluster.CreateTopic("Shared", 1, map[string]string{"cleanup.policy": "compact"}))
	var answers atomic.Bool
	cluster.ControlKey(int16(kmsg.DescribeConfigs), func(kmsg.Request) (kmsg.Response, error, bool) {
		if answers.Load() {
			return nil, nil, false
		}
		cluster.KeepControl()
		return nil, errors.New("hang up"), true
	})
	sink, large := newSink(t, cluster, kafkasink.Config{}), batch(insert(1, strings.Repeat("x", 2_000_000)))
	sink.LookEachTime()
	must(0, sink.Send(t.Context(), batch(insert(2, "small"))))
	if err := sink.Send(t.Context(), large); !failure.IsOutage(err) || poller.IsPermanent(err) {
		t.Errorf("a row that may fit: %v", err)
	}
	shared := newSink(t, cluster, kafkasink.Config{Topic: "Shared", SharedTopic: true})
	if err := shared.Send(t.Context(), rowOf("Items", 1, "ID")); !failure.IsOutage(err) {
		t.Errorf("a row that compaction may lose: %v", err)
	}
	answers.Store(true)
	must(0, sink.Send(t.Context(), large))
	if orders, lost := cluster.Take("Orders"), cluster.Take("Shared"); len(orders) != 2 || len(lost) != 0 {
		t.Errorf("the topics have %d and %d records", len(orders), len(lost))
	}
}

func TestTooFewReplicasAreNamed(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "Orders"))
	sink := newSink(t, cluster, kafkasink.Config{})
	fault := cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.NotEnoughReplicas, Count: -1})
	err := sink.Send(t.Context(), batch(insert(1, "a")))
	if !errors.Is(err, kerr.NotEnoughReplicas) || !strings.Contains(err.Error(), "min.insync.replicas") ||
		poller.IsPermanent(err) {
		t.Errorf("got %v", err)
	}
	fault.Remove()
	must(0, sink.Send(t.Context(), batch(insert(1, "a"))))
}

func TestGivingUpOnOneTableLeavesAnothersCall(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.NumBrokers(1), kfake.SeedTopics(1, "Orders", "Items"))
	sink := newSink(t, cluster, kafkasink.Config{})
	// The broker holds the first request, of Items. Then Orders gives up on the second.
	lease, lapse := context.WithCancel(t.Context())
	defer lapse()
	held, release, requests := make(chan struct{}), make(chan struct{}), 0
	cluster.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		switch requests++; requests {
		case 1:
			close(held)
			cluster.SleepControl(func() { <-release })
		case 2:
			lapse()
			return nil, nil, true
		}
		return nil, nil, false
	})
	items := make(chan error)
	go func() { items <- sink.Send(t.Context(), rowOf("Items", 1, "ID")) }()
	<-held
	err := sink.Send(lease, batch(insert(1, "a")))
	close(release)
	if other := <-items; !errors.Is(err, context.Canceled) || other != nil {
		t.Errorf("Orders: %v; Items: %v", err, other)
	}
}

func TestTheDefaultsSuitEventHubs(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "Orders"))
	cluster.RefuseCompression()
	b := batch(insert(1, strings.Repeat("a", 1000)))
	must(0, newSink(t, cluster, kafkasink.Config{}).Send(t.Context(), b))
	err := newSink(t, cluster, kafkasink.Config{Compression: kgo.SnappyCompression()}).Send(t.Context(), b)
	if err == nil || !strings.Contains(err.Error(), "kafkaCompression = none") {
		t.Errorf("with snappy: %v", err)
	}
}

func TestATombstoneFollowsADeleteWhereverKafkaMayCompact(t *testing.T) {
	t.Parallel()
	for policy, want := range map[string]int{"delete": 1, "compact": 2, "compact,delete": 2, "hidden": 2} {
		cluster := kafkatest.Start(t, kfake.NumBrokers(1))
		must(0, cluster.CreateTopic("Orders", 1,
			map[string]string{"cleanup.policy": strings.Replace(policy, "hidden", "compact", 1)}))
		if policy == "hidden" {
			cluster.HideConfigs()
		}
		deleted := change(event.Delete, 7, `"Item":null,"Tags":null`, "null")
		must(0, newSink(t, cluster, kafkasink.Config{}).Send(t.Context(), batch(deleted)))
		got := cluster.Take("Orders")
		if last := got[len(got)-1]; len(got) != want || string(last.Key) != `{"ID":7}` || (last.Value == nil) != (want == 2) {
			t.Errorf("%s: %d records, of which the last is %s=%q", policy, len(got), last.Key, last.Value)
		}
	}
}

func TestATopicThatBecomesCompactedGetsTombstones(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "Orders"))
	sink := newSink(t, cluster, kafkasink.Config{})
	sink.LookEachTime()
	must(0, sink.Send(t.Context(), batch(insert(7, "a"))))
	admin := must(kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...)))
	defer admin.Close()
	must(admin.Request(t.Context(), &kmsg.AlterConfigsRequest{Resources: []kmsg.AlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "Orders",
		Configs: []kmsg.AlterConfigsRequestResourceConfig{{Name: "cleanup.policy", Value: new("compact")}},
	}}}))
	must(0, sink.Send(t.Context(), batch(change(event.Delete, 7, `"Item":null,"Tags":null`, "null"))))
	if got := cluster.Take("Orders"); len(got) != 3 || got[2].Value != nil {
		t.Errorf("got %d records", len(got))
	}
}

func TestRowsThatCompactionWouldLoseAreHeld(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t)
	must(0, cluster.CreateTopic("Orders", 1, map[string]string{"cleanup.policy": "compact"}))
	grouped := insert(1, "a")
	grouped.Extra = []event.Attribute{{Name: event.AttrGroup, Value: "customer"}}
	own, shared := newSink(t, cluster, kafkasink.Config{}), newSink(t, cluster,
		kafkasink.Config{Topic: "Orders", SharedTopic: true})
	for _, err := range []error{
		own.Send(t.Context(), batch(grouped)), shared.Send(t.Context(), batch(insert(1, "a"))),
		shared.CheckSchema(t.Context(), orders),
	} {
		if !own.Describe("Orders").Lasting(err) || poller.IsPermanent(err) || !strings.Contains(err.Error(), "is compacted") {
			t.Errorf("got %v", err)
		}
	}
}

func TestANewTopicTakesTheLargestRowsThatItsClusterAllows(t *testing.T) {
	t.Parallel()
	for ceiling, want := range map[int]string{100 << 20: "16777216", 10 << 20: "8388608", 1 << 20: ""} {
		cluster := kafkatest.Start(t)
		cluster.CapMessages(ceiling)
		sink := newSink(t, cluster, kafkasink.Config{NewTopics: kafkasink.NewTopics{Partitions: 5, Replicas: 2,
			Compact: true}})
		must(0, sink.Create(t.Context(), "Orders"))
		info, got := cluster.TopicInfo("Orders"), ""
		if limit := info.Configs["max.message.bytes"]; limit != nil {
			got = *limit
		}
		if got != want || *info.Configs["cleanup.policy"] != "compact" || info.NumReplicas != 2 ||
			len(cluster.PartitionInfos("Orders")) != 5 {
			t.Errorf("under a ceiling of %d the limit is %q, in %+v", ceiling, got, info)
		}
		if err := sink.Send(t.Context(), batch(insert(1, strings.Repeat("x", 1_200_000)))); (err == nil) != (want != "") {
			t.Errorf("under a ceiling of %d, a row of 1.2 MB: %v", ceiling, err)
		}
	}
}

func TestTheClustersIDOutlastsItsBrokers(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.ClusterID("east"))
	for _, broker := range cluster.ListenAddrs() {
		sink := must(kafkasink.New(kafkasink.Config{Brokers: []string{broker}}))
		if got := must(sink.Identify(t.Context(), "Orders")); got != "kafka:east/Orders" {
			t.Errorf("through %s: %q", broker, got)
		}
		sink.Close()
	}
}

// The orders are those in which java.util.HashMap lists these names, when Collectors.toMap has filled it.
func TestDebeziumsKeysHaveTheConnectorsOrder(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "shop.Songs"))
	for excluded, want := range map[int]string{
		18: `["Year","Disc","AlbumId","SingerId","TrackId"]`,
		19: `["Disc","AlbumId","SingerId","Year","TrackId"]`,
	} {
		sink := newSink(t, cluster, kafkasink.Config{Debezium: &kafkasink.Debezium{Name: "shop", ExcludedColumns: excluded}})
		must(0, sink.Send(t.Context(), rowOf("Songs", 5, "SingerId", "AlbumId", "TrackId", "Year", "Disc", "Length")))
		if got := gjson.GetBytes(cluster.Take("shop.Songs")[0].Key, "@keys").Raw; got != want {
			t.Errorf("with %d columns: %s, want %s", 6+excluded, got, want)
		}
	}
}

func TestDebeziumsSchemasAreTheConnectors(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "shop.Users"))
	d := &kafkasink.Debezium{Name: "shop", Database: "projects/p/instances/i/databases/d", Schemas: true}
	schema := must(avro.NewSchema("", "Users",
		[]avro.Column{{Name: "ID", Type: "UUID", Key: true}, {Name: "Age", Type: "INT64"}}))
	e := event.Event{Op: event.Insert, Format: event.Plain,
		Data: []byte(`{"ID":"6f1c7e0a-52b3-4c1d-9a55-0e8f3b7d2c41","Age":1}`)}
	must(0, newSink(t, cluster, kafkasink.Config{Debezium: d}).Send(t.Context(),
		poller.Batch{Schema: schema, Events: []event.Event{e}}))
	value := gjson.ParseBytes(cluster.Take("shop.Users")[0].Value)
	for path, want := range map[string]string{
		"payload.source.db":                     "d",
		`schema.fields.#(field=="source").name`: "com.google.spanner.connector.Source",
		`schema.fields.#(field=="source").fields.#(field=="mod_number").type`:   "int32",
		`schema.fields.#(field=="after").fields.0.[type,name,version,optional]`: `["string","io.debezium.data.Uuid",1,false]`,
		`schema.fields.#(field=="after").fields.1.optional`:                     "true",
	} {
		if got := value.Get(path).String(); got != want {
			t.Errorf("%s is %s, want %s", path, got, want)
		}
	}
}

func TestDocumentsHaveNestedSchemasAndAreNotCompacted(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.Start(t, kfake.SeedTopics(1, "shop.Orders"))
	must(0, cluster.CreateTopic("Orders", 1, map[string]string{"cleanup.policy": "compact"}))
	schema := must(avro.NewSchema("", "Orders", []avro.Column{
		{Name: "ID", Type: "INT64", Key: true}, avro.Struct("items", []avro.Column{{Name: "Line", Type: "INT64"}}, true),
	}))
	e := event.Event{Op: event.Upsert, Format: event.Plain, Data: []byte(`{"ID":7,"items":[{"Line":1}]}`)}
	b := poller.Batch{Schema: schema, Events: []event.Event{e}}
	debezium := &kafkasink.Debezium{Name: "shop", Schemas: true}
	must(0, newSink(t, cluster, kafkasink.Config{Debezium: debezium}).Send(t.Context(), b))
	if v := gjson.ParseBytes(cluster.Take("shop.Orders")[0].Value); !conforms(v.Get("schema"), v.Get("payload")) {
		t.Errorf("the value does not fit its schema: %s", v)
	}
	sink := newSink(t, cluster, kafkasink.Config{})
	for _, err := range []error{sink.CheckSchema(t.Context(), schema), sink.Send(t.Context(), b)} {
		if !strings.Contains(fmt.Sprint(err), "need not be its latest") {
			t.Errorf("on a compacted topic: %v", err)
		}
	}
}
