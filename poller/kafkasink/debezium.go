package kafkasink

import (
	"cmp"
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

// Debezium describes the connector that a feed stands in for. Give the feed's tables old values, or
// an update has no row before.
type Debezium struct {
	// Name is the connector's name, with which its topics begin.
	Name string
	// Database, the source's full name, and ChangeStream are told in each record's source.
	Database, ChangeStream string
	// Schemas wraps each key and value with its schema, as Kafka Connect's JsonConverter expects by default.
	Schemas bool
	// ExcludedColumns is how many of a table's columns its events leave out. The order of the
	// fields in the connector's keys depends on how many columns it sees.
	ExcludedColumns int
}

// sortAsConnector sorts the places of key columns into the order that the connector gives a key's fields. A
// key's bytes choose its partition, so they must be the same. The connector puts all of a table's columns into
// a java.util.HashMap by name, and takes them as that lists them: by bucket, and within one as they were put in.
func sortAsConnector(places []int, columns []avro.Column, tableColumns int) {
	buckets := uint32(16)
	for int(buckets/4*3) < tableColumns {
		buckets *= 2
	}
	bucket := func(place int) uint32 {
		var hash uint32
		for _, c := range []byte(columns[place].Name) { // a column's name is ASCII
			hash = 31*hash + uint32(c)
		}
		return (hash ^ hash>>16) % buckets
	}
	slices.SortStableFunc(places, func(a, b int) int { return cmp.Compare(bucket(a), bucket(b)) })
}

var debeziumOps = map[event.Op]string{event.Insert: "c", event.Update: "u", event.Upsert: "u", event.Delete: "d", event.Snapshot: "r"}

type times struct {
	Millis int64 `json:"ts_ms"`
	Micros int64 `json:"ts_us"`
	Nanos  int64 `json:"ts_ns"`
}

func timesOf(t time.Time) times { return times{t.UnixMilli(), t.UnixMicro(), t.UnixNano()} }

// source has the connector's fields. The pointers that are never set are for what an event does not know.
type source struct {
	Version   string `json:"version"`
	Connector string `json:"connector"`
	Name      string `json:"name"`
	times
	Snapshot     string  `json:"snapshot"`
	DB           string  `json:"db"`
	Sequence     string  `json:"sequence"`
	Project      string  `json:"project_id"`
	Instance     string  `json:"instance_id"`
	Database     string  `json:"database_id"`
	Stream       string  `json:"change_stream_name"`
	Table        string  `json:"table"`
	Transaction  string  `json:"server_transaction_id"`
	LowWatermark *int64  `json:"low_watermark"`
	ReadAt       *int64  `json:"read_at_timestamp"`
	Records      int64   `json:"number_records_in_transaction"`
	Tag          string  `json:"transaction_tag"`
	System       *bool   `json:"system_transaction"`
	CaptureType  *string `json:"value_capture_type"`
	Partition    *string `json:"partition_token"`
	Mod          int32   `json:"mod_number"`
	Last         *bool   `json:"is_last_record_in_transaction_in_partition"`
	Partitions   *int64  `json:"number_of_partitions_in_transaction"`
}

type payload struct {
	Before json.RawMessage `json:"before"`
	After  json.RawMessage `json:"after"`
	Source source          `json:"source"`
	Op     string          `json:"op"`
	times
	Transaction *string `json:"transaction"`
}

// connectSchema is a schema of Kafka Connect's, or a field of one.
type connectSchema struct {
	Type     string          `json:"type"`
	Fields   []connectSchema `json:"fields,omitempty"`
	Items    *connectSchema  `json:"items,omitempty"`
	Optional bool            `json:"optional"`
	Name     string          `json:"name,omitempty"`
	Version  int             `json:"version,omitempty"`
	Field    string          `json:"field,omitempty"`
}

var connectTypes = map[string]string{"BOOL": "boolean", "INT64": "int64", "ENUM": "int64", "FLOAT32": "float", "FLOAT64": "double", "BYTES": "bytes", "PROTO": "bytes"}

func connectColumns(name, field string, columns []avro.Column) connectSchema {
	record := connectSchema{Type: "struct", Name: name, Field: field, Optional: field != ""}
	for _, c := range columns {
		base, array := c.Base()
		f := connectSchema{Type: cmp.Or(connectTypes[base], "string"), Optional: true}
		if base == "UUID" {
			f.Name, f.Version = "io.debezium.data.Uuid", 1
		}
		if embedded := c.Fields(); embedded != nil {
			f = connectColumns(name+"."+c.Name, "", embedded)
		}
		if array {
			f = connectSchema{Type: "array", Items: new(f)}
		}
		f.Field, f.Optional = c.Name, c.Nullable || !c.Key
		record.Fields = append(record.Fields, f)
	}
	return record
}

// connectFields describes a struct of strings, numbers and truth values.
func connectFields(t reflect.Type) (fields []connectSchema) {
	for _, f := range reflect.VisibleFields(t) {
		kind, optional := f.Type.Kind(), f.Type.Kind() == reflect.Pointer
		if optional {
			kind = f.Type.Elem().Kind()
		}
		if !f.Anonymous {
			fields = append(fields, connectSchema{Type: strings.Replace(kind.String(), "bool", "boolean", 1), Optional: optional, Field: f.Tag.Get("json")})
		}
	}
	return fields
}

// envelope makes Debezium's records of the events of one schema.
type envelope struct {
	schema *avro.Schema
	source source
	// keySchema and valueSchema are nil if records go bare.
	keySchema, valueSchema []byte
}

func newEnvelope(d *Debezium, enc *encoder) *envelope {
	table, path := enc.schema.Table(), append(strings.Split(d.Database, "/"), make([]string, 6)...)
	env := &envelope{schema: enc.schema, source: source{
		Version: "spez", Connector: "spanner", Name: d.Name, DB: path[5],
		Project: path[1], Instance: path[3], Database: path[5], Stream: d.ChangeStream, Table: table,
	}}
	if d.Schemas {
		env.keySchema, _ = json.Marshal(connectColumns(table+".Key", "", enc.key.Columns())) // strings always encode
		env.valueSchema, _ = json.Marshal(connectSchema{Type: "struct", Name: enc.topic + ".Envelope", Fields: slices.Concat([]connectSchema{
			connectColumns(table+".Value", "before", enc.schema.Columns()),
			connectColumns(table+".Value", "after", enc.schema.Columns()),
			{Type: "struct", Name: "com.google.spanner.connector.Source", Field: "source",
				Fields: connectFields(reflect.TypeFor[source]())},
			{Type: "string", Field: "op"},
		}, connectFields(reflect.TypeFor[times]()), []connectSchema{
			{Type: "struct", Field: "transaction", Optional: true, Fields: []connectSchema{{Type: "string", Field: "id"}}},
		})})
	}
	return env
}

func (env *envelope) wrap(schema, payload []byte) []byte {
	if schema == nil {
		return payload
	}
	return slices.Concat([]byte(`{"schema":`), schema, []byte(`,"payload":`), payload, []byte("}"))
}

func (env *envelope) value(e *event.Event) ([]byte, error) {
	p := payload{Source: env.source, Op: debeziumOps[e.Op], times: timesOf(time.Now())}
	s := &p.Source
	s.times, s.Snapshot, s.Transaction, s.Tag = timesOf(e.CommitTime), strconv.FormatBool(e.Op == event.Snapshot), e.TransactionID, e.TransactionTag
	s.Sequence, s.Records, s.Mod = strconv.Itoa(e.Record.Number), int64(e.Record.Of), int32(e.Row.Number)
	row, before, err := env.schema.DecodeChange(e.Format, e.Data)
	if e.Op == event.Delete {
		if before == nil {
			before = row
		}
	} else if err == nil {
		p.After, err = env.schema.WithoutBefore().Append(nil, event.Plain, row)
	}
	if err == nil && before != nil {
		p.Before, err = env.schema.WithoutBefore().Append(nil, event.Plain, before)
	}
	text, marshalErr := json.Marshal(p)
	return env.wrap(env.valueSchema, text), errors.Join(err, marshalErr)
}
