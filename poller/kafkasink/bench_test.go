package kafkasink_test

import (
	"context"
	"fmt"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/kafkasink"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{"ours": benchkit.Measured(ours), "bare": benchkit.Measured(bare)})
}

func ours(ctx context.Context, args []string) error {
	sink := must(kafkasink.New(kafkasink.Config{Brokers: args[1:2], Topic: args[2]}))
	return must(poller.New(poller.Config{Source: must(spanner.NewClient(ctx, args[0])), Sink: sink, Feed: args[2], Once: true, Tables: []poller.Table{{Name: benchkit.Table}}})).Run(ctx)
}

// bare hands each row's values to the client as Spanner sent them, with headers like ours.
func bare(ctx context.Context, args []string) error {
	client := must(kgo.NewClient(kgo.SeedBrokers(args[1]), kgo.DefaultProduceTopic(args[2]),
		kgo.ProducerBatchCompression(kgo.NoCompression())))
	e := insert(0, "")
	e.TransactionID, e.Record = "", event.Part{}
	attributes := e.Attributes()
	sql := "SELECT * FROM " + benchkit.Table
	if benchkit.Scale() == 1 { // the emulator cannot sort more
		sql += " ORDER BY Timestamp, ID"
	}
	err := must(spanner.NewClient(ctx, args[0])).Single().Query(ctx, spanner.NewStatement(sql)).Do(func(row *spanner.Row) error {
		r := &kgo.Record{Key: []byte(row.ColumnValue(0).GetStringValue()), Headers: make([]kgo.RecordHeader, 0, len(attributes))}
		for i := range row.Size() {
			r.Value = append(r.Value, row.ColumnValue(i).GetStringValue()...)
		}
		for name, value := range attributes {
			r.Headers = append(r.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
		}
		client.Produce(ctx, r, nil)
		return nil
	})
	return must(client.Flush(ctx), err)
}

func BenchmarkReachKafka(b *testing.B) {
	env, cluster := speztest.New(b, speztest.Config{DDL: append(poller.DDL(0), benchkit.TableDDL)}), kafkatest.Start(b, kfake.NumBrokers(1))
	rows, cpu := 100_000*benchkit.Scale(), map[string][]float64{}
	benchkit.Fill(b, env.Spanner, rows)
	for round := range benchkit.Rounds(7) {
		for _, child := range []string{"ours", "bare"} {
			topic, produced := fmt.Sprint(child, round), int64(0)
			must(0, cluster.CreateTopic(topic, 6, nil))
			cpu[child] = append(cpu[child], benchkit.Run(b, env.Environ(), child, env.Spanner.DatabaseName(), cluster.ListenAddrs()[0], topic).CPU.Seconds())
			for _, p := range cluster.PartitionInfos(topic) {
				produced += p.HighWatermark
			}
			if produced != int64(rows) {
				b.Fatalf("%s produced %d records", child, produced)
			}
			must(0, cluster.DeleteTopic(topic))
		}
	}
	benchkit.Ratio(b, "cpu-s", benchkit.Median(cpu["ours"]), benchkit.Median(cpu["bare"]), benchkit.AtMost(1))
}
