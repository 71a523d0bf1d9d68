package tableplan

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/rowkey"
)

// Layout says how rows of one shape become events. It never changes.
type Layout struct {
	Table  *Table
	Schema *avro.Schema

	database string
	// width is the number of leading columns of a row that are sent.
	width int
	// keys are the places of the key columns, in table order: the one order
	// that both a read and a stream record reveal.
	keys []int
}

// NewLayout returns the layout of rows that have these columns.
func NewLayout(t *Table, columns []avro.Column) (Layout, error) {
	schema, err := avro.NewSchema(t.Namespace, t.Name, columns)
	if err != nil {
		return Layout{}, problem.New("mend the Avro namespace, or leave the column out", "table %s has no Avro schema (%v)", t.Name, err)
	}
	if t.OldValues {
		schema = schema.WithBefore()
	}
	l := Layout{Table: t, Schema: schema, database: t.Catalog.Client.DatabaseName(), width: len(columns)}
	for i, c := range columns {
		if c.Key {
			l.keys = append(l.keys, i)
		}
	}
	return l, nil
}

// AppendKey appends a row's key, as package rowkey encodes it.
func (l *Layout) AppendKey(dst []byte, row []*structpb.Value) []byte {
	for _, i := range l.keys {
		dst = rowkey.Append(dst, row[i])
	}
	return dst
}

// KeyOnly returns the row that has a key of this layout's, and NULL in every other column.
func (l *Layout) KeyOnly(key []byte) []*structpb.Value {
	row := slices.Repeat([]*structpb.Value{structpb.NewNullValue()}, l.width)
	parts, _ := rowkey.Decode(key) // KeyParts has accepted it
	for i, part := range parts {
		row[l.keys[i]] = part
	}
	return row
}

// Change is what a reader knows of a row besides its values.
type Change struct {
	Op               event.Op
	Time             time.Time
	Transaction, Tag string
	Record, Row      event.Part
	// Before is the row before the change, if the layout has a place for it and there was one.
	Before      []*structpb.Value
	Approximate bool
	// Places counts a stream transaction's changes by row. It is nil elsewhere.
	Places map[string]int
}

// Count notes a change to a row, and returns how many the transaction made before.
func (c Change) Count(t *Table, key []byte) int {
	if c.Places == nil {
		return 0
	}
	row := c.Transaction + "\x00" + t.ID + "\x00" + string(key)
	n := c.Places[row]
	c.Places[row] = n + 1
	return n
}

// Encode appends a row's key and data to buf, and returns its item, which shares
// buf. A row that cannot be encoded gives an item with a refusal.
func (l *Layout) Encode(buf []byte, row []*structpb.Value, c Change) (delivery.Item, []byte) {
	t, start := l.Table, len(buf)
	buf = l.AppendKey(buf, row)
	it := delivery.Item{Schema: l.Schema, Target: t.Target, Key: buf[start:len(buf):len(buf)]}
	it.Event = event.Event{
		ID: event.NewID(event.Change{
			Database: l.database, Table: t.ID, Key: it.Key, CommitTime: c.Time,
			TransactionID: c.Transaction, Place: c.Count(t, it.Key), Snapshot: c.Op == event.Snapshot,
		}),
		Table: t.Name, Op: c.Op, CommitTime: c.Time,
		SchemaName: l.Schema.Name(), Format: t.Format,
		TransactionID: c.Transaction, TransactionTag: c.Tag, Record: c.Record, Row: c.Row, Approximate: c.Approximate,
	}
	grown, err := l.Schema.AppendChange(buf, t.Format, row[:l.width], c.Before)
	if err != nil {
		it.Refusal = err
		return it, buf
	}
	it.Event.Data = grown[len(buf):len(grown):len(grown)]
	return it, grown
}

// KeyText shows an item's key to people, as in ID=7, Region="west".
func KeyText(it *delivery.Item) string {
	parts, _ := rowkey.Decode(it.Key) // Encode made it
	columns, texts := slices.DeleteFunc(slices.Clone(it.Schema.Columns()), func(c avro.Column) bool { return !c.Key }), make([]string, len(parts))
	for i, part := range parts {
		c, text := columns[i], "NULL"
		if v := part.AsInterface(); v != nil {
			text = fmt.Sprint(v)
		}
		if Family(c.Type) == "string" && part.AsInterface() != nil {
			text = strconv.Quote(text)
		}
		texts[i] = c.Name + "=" + text
	}
	return strings.Join(texts, ", ")
}
