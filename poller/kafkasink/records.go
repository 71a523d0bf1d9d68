package kafkasink

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
)

// encoder makes records of the events of one schema.
type encoder struct {
	topic  string
	schema *avro.Schema
	// key is the schema of the key columns, which are at keyPlaces. It is nil if there are none.
	key       *avro.Schema
	keyPlaces []int
	// keysCollide is set if another table's row can have the same key.
	keysCollide bool
	// embeds is set if the events are documents, which can overtake each other.
	embeds bool
	// keyLead and valueLead go before Avro data, if there is a registry.
	keyLead, valueLead []byte
	envelope           *envelope
	madeAt             time.Time
}

// encoder returns a schema's encoder. It registers the schema again from time to time, since a
// registry that was emptied or restored gives other IDs. While the registry is away, the last ones serve.
func (s *Sink) encoder(ctx context.Context, schema *avro.Schema) (*encoder, error) {
	last := s.encoders.Get(schema.Name())
	if last != nil && (s.cfg.Registry == nil || time.Since(last.madeAt) < s.maxAge) {
		return last, nil
	}
	enc, err := s.newEncoder(ctx, schema)
	if last != nil && failure.IsOutage(err) {
		enc, err = new(*last), nil
	}
	if err != nil {
		return nil, err
	}
	enc.madeAt = time.Now()
	s.encoders.Put(schema.Name(), enc, len(schema.String()))
	return enc, nil
}

func (s *Sink) newEncoder(ctx context.Context, schema *avro.Schema) (enc *encoder, err error) {
	enc = &encoder{topic: s.Topic(schema.Table()), schema: schema, keysCollide: s.keysCollide(schema), embeds: hasEmbeds(schema)}
	if err := enc.findKey(s.cfg.Debezium); err != nil {
		return nil, err
	}
	if s.cfg.Debezium != nil && enc.key == nil {
		return nil, failure.Refuse("the events of %s have no key, which Debezium's format needs", schema.Table())
	} else if s.cfg.Debezium != nil {
		enc.envelope = newEnvelope(s.cfg.Debezium, enc)
	}
	if s.cfg.Registry != nil {
		if enc.valueLead, err = s.register(ctx, "value", schema); err == nil && enc.key != nil {
			enc.keyLead, err = s.register(ctx, "key", enc.key)
		}
	}
	return enc, err
}

func (enc *encoder) findKey(d *Debezium) (err error) {
	columns := enc.schema.Columns()
	for i, c := range columns {
		if c.Key {
			enc.keyPlaces = append(enc.keyPlaces, i)
		}
	}
	if d != nil {
		sortAsConnector(enc.keyPlaces, columns, len(columns)+d.ExcludedColumns)
	}
	var key []avro.Column
	for _, i := range enc.keyPlaces {
		// A longer key column must not give another schema, whose ID would move every row to another partition.
		c := columns[i]
		c.Type, _ = c.Base()
		key = append(key, c)
	}
	if key != nil {
		enc.key, err = avro.NewSchema("spez.key", enc.schema.Table(), key)
	}
	return err
}

// keysCollide reports whether a table's keys could equal another's. With a registry a key
// begins with its schema's ID, and with no key columns it is a hash that covers the table.
func (s *Sink) keysCollide(schema *avro.Schema) bool {
	isKey := func(c avro.Column) bool { return c.Key }
	return s.cfg.SharedTopic && s.cfg.Registry == nil && slices.ContainsFunc(schema.Columns(), isKey)
}

func errSharedKeys(topic string) error {
	return failure.Refuse("topic %s is compacted, and different rows would have one key, "+
		"of which Kafka keeps only the last: give each table a topic of its own and no orderingColumns, "+
		"or set the topic's cleanup.policy to delete", topic)
}

func hasEmbeds(schema *avro.Schema) bool {
	return slices.ContainsFunc(schema.Columns(), func(c avro.Column) bool { return c.Fields() != nil })
}

func errCompactedDocuments(topic string) error {
	return failure.Refuse("topic %s is compacted, and Kafka would keep a document's last record, which need not be "+
		"its latest: set the topic's cleanup.policy to delete", topic)
}

// keyedByGroup reports whether an event's key is its group, in place of its key columns.
func (enc *encoder) keyedByGroup(e *event.Event) bool {
	return enc.key == nil || enc.envelope == nil && e.Attribute(event.AttrGroup) != ""
}

// records returns a record for each event, and a tombstone after each delete that needs one.
// They are good until the next call.
func (b *recordBuilder) records(enc *encoder, events []event.Event, topic topicSettings) ([]*kgo.Record, error) {
	if enc.embeds && topic.compacted {
		return nil, errCompactedDocuments(enc.topic)
	}
	b.encoder, b.maxBytes, b.text, b.headers = enc, topic.maxBytes-batchOverhead, b.text[:0], b.headers[:0]
	b.made = append(b.made[:0], make([]kgo.Record, len(events))...)
	records := make([]*kgo.Record, 0, len(events))
	for i := range events {
		e, r := &events[i], &b.made[i]
		// An outbox's messages share keys by design: the last one of a group is its state.
		sharesKey := enc.key != nil && (enc.keysCollide || enc.keyedByGroup(e))
		if sharesKey && topic.compacted {
			return nil, errSharedKeys(enc.topic)
		}
		err := b.build(r, e)
		if topic.unanswered && (err != nil || sharesKey || enc.embeds) {
			return nil, errUnanswered(enc.topic)
		} else if err != nil {
			return nil, poller.Unsendable(err)
		}
		records = append(records, r)
		mayCompact := (topic.compacted || !topic.known) && !sharesKey
		if e.Op == event.Delete && r.Value != nil && (mayCompact || enc.envelope != nil) {
			records = append(records, &kgo.Record{Topic: r.Topic, Key: r.Key, Headers: r.Headers})
		}
	}
	return records, nil
}

// builders spares each batch the allocation of its records, keys and headers, which is most of what they cost.
var builders = sync.Pool{New: func() any { return new(recordBuilder) }}

// recordBuilder makes the records of one batch at a time.
type recordBuilder struct {
	*encoder
	maxBytes int

	made      []kgo.Record
	text      []byte
	headers   []kgo.RecordHeader
	row       []avro.Value
	keyValues []*structpb.Value
}

func (b *recordBuilder) release() {
	clear(b.made) // they would keep the events' data alive
	builders.Put(b)
}

func (b *recordBuilder) build(r *kgo.Record, e *event.Event) (err error) {
	if b.valueLead != nil && e.Format != event.Binary { // as from an archive
		converted := *e
		if converted.Data, err = b.schema.Convert(nil, event.Binary, e.Format, e.Data); err != nil {
			return err
		}
		converted.Format, e = event.Binary, &converted
	}
	r.Topic = b.topic
	if r.Key, err = b.buildKey(e); err != nil {
		return err
	}
	if r.Value, err = b.buildValue(e); err != nil {
		return err
	}
	size, first := len(r.Key)+len(r.Value), len(b.headers)
	for name, value := range e.AllAttributes() {
		start := len(b.text)
		b.text = append(b.text, value...)
		b.headers = append(b.headers, kgo.RecordHeader{Key: name, Value: slices.Clip(b.text[start:])})
		size += len(name) + len(value) + 4
	}
	r.Headers = slices.Clip(b.headers[first:])
	if size > b.maxBytes {
		return fmt.Errorf("its record takes %d bytes, and the most is %d: raise kafkaMaxBytes and the topic's "+
			"max.message.bytes, or leave out the large columns", size, b.maxBytes)
	}
	return nil
}

func (b *recordBuilder) buildKey(e *event.Event) (key []byte, err error) {
	start := len(b.text)
	if b.keyedByGroup(e) {
		b.text = append(b.text, e.Group()...)
		return slices.Clip(b.text[start:]), nil
	}
	if b.row, err = b.schema.Leading(b.row, e.Format, e.Data, slices.Max(b.keyPlaces)+1); err != nil {
		return nil, err
	}
	b.keyValues = b.keyValues[:0]
	for _, i := range b.keyPlaces {
		b.keyValues = append(b.keyValues, b.row[i].Proto())
	}
	format := event.Plain
	if b.keyLead != nil {
		format = event.Binary
	}
	if b.text, err = b.key.Append(append(b.text, b.keyLead...), format, b.keyValues); err != nil {
		return nil, err
	}
	if key = slices.Clip(b.text[start:]); b.envelope != nil {
		key = b.envelope.wrap(b.envelope.keySchema, key)
	}
	return key, nil
}

// buildValue returns nil, which is a tombstone, only for a NULL payload.
func (b *recordBuilder) buildValue(e *event.Event) ([]byte, error) {
	switch {
	case b.envelope != nil:
		return b.envelope.value(e)
	case b.valueLead != nil:
		return slices.Concat(b.valueLead, e.Data), nil
	case e.Format == event.Raw && e.Op == event.Delete:
		return nil, nil
	case e.Data == nil:
		return []byte{}, nil
	}
	return e.Data, nil
}
