// Package kafkatest runs a fake Kafka cluster for a test, and reads its topics.
package kafkatest

import (
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/spez/spez/event"
)

// Cluster is a cluster that ends with its test.
type Cluster struct {
	*kfake.Cluster
	t     testing.TB
	taken map[string]map[int32]int64 // the next offsets, by topic and partition
}

// Start starts a cluster on loopback.
func Start(t testing.TB, opts ...kfake.Opt) *Cluster {
	cluster, err := kfake.NewCluster(opts...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cluster.Close)
	return &Cluster{cluster, t, map[string]map[int32]int64{}}
}

// OnProduce has the brokers store no request and answer none, until mend is called.
// They call f for each, and hang up if it gives an error.
func (c *Cluster) OnProduce(f func() error) (mend func()) {
	var mended atomic.Bool
	c.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
		if mended.Load() {
			return nil, nil, false
		}
		c.KeepControl()
		return nil, f(), true
	})
	return func() { mended.Store(true) }
}

// Take returns the records that a topic has got since the last call, each partition's in order.
func (c *Cluster) Take(topic string) (records []*kgo.Record) {
	if c.taken[topic] == nil {
		c.taken[topic] = map[int32]int64{}
	}
	from, left := map[int32]kgo.Offset{}, int64(0)
	for _, p := range c.PartitionInfos(topic) {
		from[p.Partition], left = kgo.NewOffset().At(c.taken[topic][p.Partition]), left+p.HighWatermark-c.taken[topic][p.Partition]
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(c.ListenAddrs()...), kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: from}))
	if err != nil {
		c.t.Fatal(err)
	}
	defer client.Close()
	for int64(len(records)) < left {
		fetched := client.PollFetches(c.t.Context())
		if err := fetched.Err(); err != nil {
			c.t.Fatal(err)
		}
		for r := range fetched.RecordsAll() {
			records, c.taken[topic][r.Partition] = append(records, r), r.Offset+1
		}
	}
	return records
}

// TakeEvents is Take for records whose values are events' data.
func (c *Cluster) TakeEvents(topic string) (events []event.Event) {
	for _, r := range c.Take(topic) {
		attributes := map[string]string{}
		for _, h := range r.Headers {
			attributes[h.Key] = string(h.Value)
		}
		e, err := event.Parse(attributes, r.Value)
		if err != nil {
			c.t.Fatal(err)
		}
		events = append(events, e)
	}
	return events
}

// HideConfigs refuses to describe any topic's configuration, as to a user who may only write.
func (c *Cluster) HideConfigs() {
	c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.DescribeConfigs}, Err: kerr.TopicAuthorizationFailed, Count: -1})
}

// RefuseCompression refuses compressed records, as the Standard tier of Event Hubs does.
func (c *Cluster) RefuseCompression() {
	const codecBits = 0b111
	compressed := func(r kmsg.Request) bool {
		for _, topic := range r.(*kmsg.ProduceRequest).Topics {
			for _, partition := range topic.Partitions {
				var batch kmsg.RecordBatch
				if batch.ReadFrom(partition.Records) == nil && batch.Attributes&codecBits != 0 {
					return true
				}
			}
		}
		return false
	}
	c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.UnsupportedForMessageFormat, Count: -1,
		When: compressed})
}

// CapMessages refuses to create a topic whose max.message.bytes is higher, as hosted clusters do.
func (c *Cluster) CapMessages(most int) {
	above := func(r kmsg.Request) bool {
		for _, config := range r.(*kmsg.CreateTopicsRequest).Topics[0].Configs {
			if n, _ := strconv.Atoi(*config.Value); config.Name == "max.message.bytes" && n > most {
				return true
			}
		}
		return false
	}
	c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.CreateTopics}, Err: kerr.PolicyViolation, Count: -1, When: above})
}
