package archive

import (
	"bytes"
	"os"
	"reflect"
	"testing"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

// scanAll returns the events of a container, with data of their own.
func scanAll(s *Scanner, file []byte) (kind Kind, events []event.Event, err error) {
	err = s.Scan("", bytes.NewReader(file), func(k Kind, e event.Event) error {
		e.Data = bytes.Clone(e.Data)
		kind, events = k, append(events, e)
		return nil
	})
	return kind, events, err
}

// checkContainer requires that a container is refused before any of its events is
// passed on, or else holds events that are the same once they are archived again.
func checkContainer(t *testing.T, s *Scanner, file []byte) {
	t.Helper()
	kind, events, err := scanAll(s, file)
	if (err == nil) != (len(events) > 0) {
		t.Fatalf("%d events were passed on, and the error is %v", len(events), err)
	}
	if err != nil {
		return
	}
	var blocks Blocks
	for i, e := range events {
		_, _ = kind.Schema.Schema().Convert(nil, kind.Format, e.Format, e.Data) // as a replay does: it may refuse, but not panic
		record, err := kind.Schema.Append(nil, &e)
		if err != nil {
			t.Fatalf("%+v cannot be archived again: %v", e, err)
		}
		blocks.Add(record)
		// Avro reads a number that is padded with zero bytes, and writes it without them.
		events[i].Data = must(kind.Schema.Schema().Convert(nil, event.Binary, e.Format, e.Data))
	}
	if _, again, err := scanAll(s, blocks.container(kind)); err != nil || !reflect.DeepEqual(events, again) {
		t.Fatalf("%+v\nis read back as\n%+v, %v", events, again, err)
	}
}

func fixtures() [][]byte {
	return [][]byte{sample("a", "b"), must(os.ReadFile("testdata/v1.avro")), must(os.ReadFile("testdata/v2.avro"))}
}

// FuzzScan tries the header and the framing. The hash keeps it from the records.
func FuzzScan(f *testing.F) {
	for _, file := range fixtures() {
		f.Add(file)
	}
	s := new(Scanner)
	f.Fuzz(func(t *testing.T, file []byte) { checkContainer(t, s, file) })
}

// FuzzRecords puts any bytes in a container with the right hash, as a faulty writer would.
func FuzzRecords(f *testing.F) {
	columns := []avro.Column{{Name: "ID", Type: "INT64", Key: true}}
	for i, sqlType := range []string{"BOOL", "FLOAT32", "FLOAT64", "NUMERIC", "BYTES(MAX)", "JSON", "DATE", "TIMESTAMP", "ARRAY<STRING(MAX)>", "ARRAY<INT64>"} {
		columns = append(columns, avro.Column{Name: string(rune('a' + i)), Type: sqlType, Nullable: true})
	}
	wide := avro.NewArchive(must(avro.NewSchema("", "Wide", columns)))
	kinds := []Kind{{Schema: wide, Format: event.JSON}, {Schema: wide.WithExtra(), Format: event.Plain}}
	for i, kind := range kinds {
		allNull := &event.Event{ID: "id", Op: event.Insert, Format: event.Binary, Data: make([]byte, len(columns))}
		f.Add(uint8(i), uint8(1), must(kind.Schema.Append(nil, allNull)))
	}
	s := new(Scanner)
	for _, file := range fixtures() {
		kind, events, err := scanAll(s, file)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(uint8(len(kinds)), uint8(len(events)), bytes.Clone(s.block.Bytes()))
		kinds = append(kinds, kind)
	}
	f.Fuzz(func(t *testing.T, kind, count uint8, records []byte) {
		blocks := Blocks{blocks: []block{{records, int(count)}}, events: int(count)}
		checkContainer(t, s, blocks.container(kinds[int(kind)%len(kinds)]))
	})
}
