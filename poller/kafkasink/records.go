package kafkasink

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sr"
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
	// keyLead and valueLead go before Avro data, if there is a registry.
	keyLead, valueLead []byte
	envelope           *envelope
}

func (s *Sink) encoder(ctx context.Context, schema *avro.Schema) (enc *encoder, err error) {
	if enc = s.encoders.Get(schema.Name()); enc != nil {
		return enc, nil
	}
	enc = &encoder{topic: s.Topic(schema.Table()), schema: schema}
	var key []avro.Column
	for i, c := range schema.Columns() {
		// A longer key column must not give another schema, whose ID would move every row to another partition.
		if c.Type, _ = c.Base(); c.Key {
			key, enc.keyPlaces = append(key, c), append(enc.keyPlaces, i)
		}
	}
	if key != nil {
		if enc.key, err = avro.NewSchema("spez.key", schema.Table(), key); err != nil {
			return nil, err
		}
	}
	if s.cfg.Debezium != nil && key == nil {
		return nil, failure.Refuse("the events of %s have no key, which Debezium's format needs", schema.Table())
	} else if s.cfg.Debezium != nil {
		enc.envelope = newEnvelope(s.cfg.Debezium, enc)
	}
	if s.cfg.Registry != nil {
		if enc.valueLead, err = s.register(ctx, enc.topic+"-value", schema); err == nil && enc.key != nil {
			enc.keyLead, err = s.register(ctx, enc.topic+"-key", enc.key)
		}
	}
	if err == nil {
		s.encoders.Put(schema.Name(), enc, len(schema.String()))
	}
	return enc, err
}

// register returns the start of Confluent's wire format for a schema.
func (s *Sink) register(ctx context.Context, subject string, schema *avro.Schema) ([]byte, error) {
	id, err := s.cfg.Registry.RegisterSchema(ctx, subject, sr.Schema{Schema: schema.String()}, -1, -1)
	return binary.BigEndian.AppendUint32([]byte{0}, uint32(id)), explainRegistry(subject, err)
}

func explainRegistry(subject string, err error) error {
	if e, ok := errors.AsType[*sr.ResponseError](err); ok && e.StatusCode < http.StatusInternalServerError && e.StatusCode != http.StatusTooManyRequests {
		return failure.Refuse("the schema registry refuses the schema for %s: check its URL, the login and the subject's compatibility level: %d %.500s", subject, e.StatusCode, e.Message)
	} else if err != nil {
		return failure.Outage(fmt.Errorf("ask the schema registry about %s: %w", subject, err))
	}
	return nil
}

// records returns a record for each event, and in Debezium's form a tombstone after each delete.
func (enc *encoder) records(events []event.Event, maxBytes int) (records []*kgo.Record, err error) {
	// All keys and headers share two arrays, which is most of what a record would cost.
	text, headers := make([]byte, 0, 192*len(events)), make([]kgo.RecordHeader, 0, 8*len(events))
	made, row, key := make([]kgo.Record, len(events)), []avro.Value(nil), make([]*structpb.Value, len(enc.keyPlaces))
	for i := range events {
		e, r, start, first := &events[i], &made[i], len(text), len(headers)
		if enc.valueLead != nil && e.Format != event.Binary { // as from an archive
			converted := *e
			if converted.Data, err = enc.schema.Convert(nil, event.Binary, e.Format, e.Data); err != nil {
				return nil, poller.Permanent(err)
			}
			converted.Format, e = event.Binary, &converted
		}
		if row, err = enc.schema.Values(row, e.Format, e.Data); err == nil {
			text, err = enc.appendKey(text, e, row, key)
		}
		*r = kgo.Record{Topic: enc.topic, Key: text[start:len(text):len(text)], Value: e.Data}
		if enc.envelope != nil && err == nil {
			r.Key = enc.envelope.wrap(enc.envelope.keySchema, r.Key)
			r.Value, err = enc.envelope.value(e)
		} else if enc.valueLead != nil {
			r.Value = append(enc.valueLead[:5:5], e.Data...)
		} else if r.Value == nil {
			r.Value = []byte{} // nil would be a tombstone
		}
		size := len(r.Key) + len(r.Value)
		for name, value := range e.AllAttributes() {
			text, size = append(text, value...), size+len(name)+len(value)+4
			headers = append(headers, kgo.RecordHeader{Key: name, Value: text[len(text)-len(value) : len(text) : len(text)]})
		}
		if err == nil && size > maxBytes {
			err = fmt.Errorf("its record takes %d bytes, and the most is %d: raise kafkaMaxBytes and the topic's max.message.bytes, or leave out the large columns", size, maxBytes)
		}
		if err != nil {
			return nil, poller.Permanent(err)
		}
		r.Headers = headers[first:len(headers):len(headers)]
		if records = append(records, r); enc.envelope != nil && e.Op == event.Delete {
			records = append(records, &kgo.Record{Topic: r.Topic, Key: r.Key, Headers: r.Headers})
		}
	}
	return records, nil
}

// appendKey appends the key columns, or the event's group if it has ordering columns or no key.
func (enc *encoder) appendKey(dst []byte, e *event.Event, row []avro.Value, key []*structpb.Value) ([]byte, error) {
	if enc.key == nil || e.Attribute(event.AttrGroup) != "" && enc.envelope == nil {
		return append(dst, e.Group()...), nil
	}
	for n, i := range enc.keyPlaces {
		key[n] = row[i].Proto()
	}
	if enc.keyLead != nil {
		return enc.key.Append(append(dst, enc.keyLead...), event.Binary, key)
	}
	return enc.key.Append(dst, event.Plain, key)
}
