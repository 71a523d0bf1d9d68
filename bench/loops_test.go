package bench

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
)

// The loops here are the least that a program on the official clients can do. They encode nothing,
// store no position, and send attributes of the sizes of Spez's that cost them nothing to make.

var attributes = (&event.Event{
	ID: event.NewID(event.Change{}), Table: benchkit.Table, Op: event.Upsert, CommitTime: time.Unix(1e9, 123456000),
	SchemaName: "spez-" + strings.Repeat("0", 32), Format: event.JSON,
}).Attributes()

func (j job) scan(ctx context.Context, each func(key string, data []byte)) error {
	stmt := spanner.NewStatement("SELECT ID, Color, Name, Timestamp FROM items ORDER BY Timestamp, ID")
	return must(spanner.NewClient(ctx, j.Database)).Single().Query(ctx, stmt).Do(func(row *spanner.Row) error {
		data := make([]byte, 0, 96)
		for i := range row.Size() {
			data = append(data, row.ColumnValue(i).GetStringValue()...)
		}
		each(row.ColumnValue(0).GetStringValue(), data)
		return nil
	})
}

// scanLoop hands each row to the official Publisher, on 16 ordering keys. Flow control bounds its memory.
func scanLoop(ctx context.Context, args []string) error {
	j := jobOf(args)
	publisher := must(pubsub.NewClient(ctx, j.Project)).Publisher(benchkit.Table)
	publisher.EnableMessageOrdering = true
	publisher.PublishSettings.FlowControlSettings = pubsub.FlowControlSettings{
		MaxOutstandingMessages: 50_000, MaxOutstandingBytes: 64 << 20, LimitExceededBehavior: pubsub.FlowControlBlock,
	}
	defer publisher.Stop() // the benchmark counts what arrives
	var keys [16]string
	for i := range keys {
		keys[i] = event.OrderingKey(benchkit.Table, i)
	}
	n := 0
	return j.scan(ctx, func(_ string, data []byte) {
		publisher.Publish(ctx, &pubsub.Message{Data: data, OrderingKey: keys[n%len(keys)], Attributes: attributes})
		n++
	})
}

// kafkaLoop hands each row to franz-go.
func kafkaLoop(ctx context.Context, args []string) error {
	j := jobOf(args)
	client := must(kgo.NewClient(kgo.SeedBrokers(j.Broker), kgo.DefaultProduceTopic(j.Feed),
		kgo.ProducerBatchCompression(kgo.NoCompression())))
	err := j.scan(ctx, func(key string, data []byte) {
		r := &kgo.Record{Key: []byte(key), Value: data, Headers: make([]kgo.RecordHeader, 0, len(attributes))}
		for name, value := range attributes {
			r.Headers = append(r.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
		}
		client.Produce(ctx, r, nil)
	})
	return errors.Join(err, client.Flush(ctx))
}

// typedRecord is the part of a stream's row that a reader decodes with the client's ToStructLenient.
type typedRecord struct {
	ChangeRecord []*struct {
		Changes []*struct {
			CommitTime time.Time `spanner:"commit_timestamp"`
			Table      string    `spanner:"table_name"`
			ModType    string    `spanner:"mod_type"`
			Mods       []*struct {
				Keys      spanner.NullJSON `spanner:"keys"`
				NewValues spanner.NullJSON `spanner:"new_values"`
			} `spanner:"mods"`
		} `spanner:"data_change_record"`
	}
}

var errEnough = errors.New("enough")

// readStream follows all partitions with no care for order, and counts the changes. It looks at their values
// only if the job says so.
func readStream(ctx context.Context, args []string) error {
	j := jobOf(args)
	client := must(spanner.NewClient(ctx, j.Database))
	group, ctx := errgroup.WithContext(ctx)
	var started sync.Map
	var changes atomic.Int64
	var read func(token spanner.NullString, start time.Time)
	each := func(row *spanner.Row) error {
		if j.Decode {
			if err := row.ToStructLenient(new(typedRecord)); err != nil {
				return err
			}
		}
		kinds := row.ColumnValue(0).GetListValue().Values[0].GetListValue().Values
		for _, record := range kinds[2].GetListValue().GetValues() {
			fields := record.GetListValue().Values
			for _, child := range fields[2].GetListValue().Values {
				token := child.GetListValue().Values[0].GetStringValue()
				if _, again := started.LoadOrStore(token, true); !again {
					start := must(time.Parse(time.RFC3339Nano, fields[0].GetStringValue()))
					read(spanner.NullString{StringVal: token, Valid: true}, start)
				}
			}
		}
		for _, record := range kinds[0].GetListValue().GetValues() {
			if changes.Add(int64(len(record.GetListValue().Values[6].GetListValue().Values))) == int64(j.Rows) {
				return errEnough
			}
		}
		return nil
	}
	read = func(token spanner.NullString, start time.Time) {
		stmt := spanner.Statement{
			SQL: "SELECT ChangeRecord FROM READ_changes(@s, NULL, @t, 1000)", Params: map[string]any{"s": start, "t": token},
		}
		group.Go(func() error { return client.Single().Query(ctx, stmt).Do(each) })
	}
	read(spanner.NullString{}, j.Start)
	if err := group.Wait(); !errors.Is(err, errEnough) {
		return errors.Join(errors.New("the stream ended early"), err)
	}
	return nil
}
