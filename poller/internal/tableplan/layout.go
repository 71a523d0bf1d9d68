package tableplan

import (
	"cmp"
	"errors"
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
	// Read are the leading columns of a row: the schema's, and those that only shaping needs.
	Read []avro.Column

	database string
	// keys are the places of the key columns, in table order: the one order
	// that both a read and a stream record reveal.
	keys []int
	// shaper is nil if the table has no shaping. sealed is set if a key column is hashed.
	shaper *shaper
	sealed bool
	// embeds counts the schema's last columns, which hold embedded rows.
	embeds int
}

// NewLayout returns the layout of rows that have these columns, of which some may not be sent.
func NewLayout(t *Table, columns []avro.Column, unsent []string, embeds ...avro.Column) (l Layout, err error) {
	l = Layout{Table: t, Read: columns, embeds: len(embeds), database: t.Catalog.Client.DatabaseName()}
	for i, c := range columns {
		if c.Key {
			l.keys, l.sealed = append(l.keys, i), l.sealed || ContainsFold(t.Hash, c.Name)
		}
	}
	if !t.none() || len(unsent) > 0 {
		if l.shaper, err = newShaper(t, columns); err != nil {
			return Layout{}, err
		}
		columns = l.shaper.choose(unsent)
	}
	if l.Schema, err = avro.NewSchema(t.Namespace, t.Name, slices.Concat(columns, embeds)); err != nil {
		return Layout{}, problem.New("mend the Avro namespace, or leave the column out", "table %s has no Avro schema (%v)", t.Name, err)
	}
	if t.OldValues {
		l.Schema = l.Schema.WithBefore()
	}
	return l, nil
}

// NeedsBefore reports whether a stream's change must come with the row before.
func (l *Layout) NeedsBefore(op event.Op) bool {
	s := l.shaper
	return op == event.Update && (l.Table.OldValues || s != nil && s.updateNeedsBefore) ||
		op == event.Delete && (l.Table.OldValues || s != nil && s.deleteNeedsBefore)
}

// LeavesTopic reports whether an update takes a row from one of its table's topics, whose consumer must then get a delete.
func (l *Layout) LeavesTopic(row []*structpb.Value, c Change) bool {
	s := l.shaper
	if s == nil || !s.topicMayChange || c.Op != event.Update || c.Before == nil {
		return false
	}
	from, _ := wireText(c.Before[s.topic[0]])
	to, _ := wireText(row[s.topic[0]])
	return from != to && l.Table.Routes[from] != nil
}

// AppendKey appends a row's key, as package rowkey encodes it, and sealed if any of it is hashed.
func (l *Layout) AppendKey(dst []byte, row []*structpb.Value) []byte {
	start := len(dst)
	for _, i := range l.keys {
		dst = rowkey.Append(dst, row[i])
	}
	if l.sealed {
		return append(dst[:start], l.Table.HashKey.seal(dst[start:])...)
	}
	return dst
}

// keyValues returns a key's values in table order, or nil for the key of a table of another shape.
func (l *Layout) keyValues(key []byte) []*structpb.Value {
	values, err := rowkey.Decode(l.Table.HashKey.Open(key))
	if err != nil || len(values) != len(l.keys) {
		return nil
	}
	return values
}

// RowOf returns the row that has these values, in table order, in its key columns, and NULL in every other.
func (l *Layout) RowOf(keyValues []*structpb.Value) []*structpb.Value {
	row := slices.Repeat([]*structpb.Value{null}, len(l.Read))
	for n, i := range l.keys[:min(len(l.keys), len(keyValues))] {
		row[i] = keyValues[n]
	}
	return row
}

// KeyOnly is [Layout.RowOf] for a key of this layout's.
func (l *Layout) KeyOnly(key []byte) []*structpb.Value { return l.RowOf(l.keyValues(key)) }

// Change is what a reader knows of a row besides its values.
type Change struct {
	Op               event.Op
	Time             time.Time
	Transaction, Tag string
	Record, Row      event.Part
	// Before is the row before the change, if [Layout.NeedsBefore] says so.
	Before      []*structpb.Value
	Approximate bool
	// MayBeHeld says that the destination may have an earlier version, and needs a delete if this one does not match the filter.
	MayBeHeld bool
	// Embedded has a value for each embed of a document, unless it is deleted. Refusal says why they could not be had.
	Embedded []*structpb.Value
	Refusal  error
	// Places counts a stream transaction's changes by row. It is nil elsewhere.
	Places *Places

	// hideBefore is set if Before only says where a delete goes, since the filter does not let it be sent.
	hideBefore bool
}

// Count notes a change to a row, and returns how many the transaction made before.
func (c Change) Count(t *Table, key []byte) int {
	if c.Places == nil {
		return 0
	}
	return c.Places.count(c.Transaction, t.ID, key)
}

// Encode appends a row's key and data to buf, and returns its item, which shares buf.
// A row that cannot be encoded gives an item with a refusal, and one that shaping drops gives none.
func (l *Layout) Encode(buf []byte, row []*structpb.Value, c Change) (it delivery.Item, _ []byte, keep bool) {
	t, start := l.Table, len(buf)
	buf, row = l.AppendKey(buf, row), row[:len(l.Read)]
	it = delivery.Item{Schema: l.Schema, Target: t.Target, Key: buf[start:len(buf):len(buf)]}
	place := c.Count(t, it.Key)
	if s := l.shaper; s != nil {
		if row, it.Refusal = s.decide(row, &c); row == nil && it.Refusal == nil {
			return delivery.Item{}, buf[:start], false
		} else if c.Op == event.Delete && c.Before != nil && it.Refusal == nil { // it goes where the row went
			it.Refusal = s.address(&it, c.Before, c.Op)
		} else if it.Refusal == nil {
			it.Refusal = s.address(&it, row, c.Op)
		}
		if !t.OldValues || c.hideBefore {
			c.Before = nil
		}
		row, c.Before = s.project(row), s.project(c.Before)
	}
	if l.embeds > 0 && it.Refusal == nil {
		row, it.Refusal = l.withEmbedded(row, c)
	}
	it.Event = event.Event{
		ID: event.NewID(event.Change{
			Database: l.database, Table: t.ID, Key: it.Key, CommitTime: c.Time,
			TransactionID: c.Transaction, Place: place, Snapshot: c.Op == event.Snapshot,
		}),
		Table: t.Name, Op: c.Op, CommitTime: c.Time,
		SchemaName: l.Schema.Name(), Format: t.Format, Extra: it.Event.Extra,
		TransactionID: c.Transaction, TransactionTag: c.Tag, Record: c.Record, Row: c.Row, Approximate: c.Approximate,
	}
	if it.Refusal != nil {
		return it, buf, true
	}
	if t.Payload != "" && it.Target.Tombstones && isNull(row[0]) {
		it.Event.Op = event.Delete // a tombstone has no data
		return it, buf, true
	}
	if it.Target.Rows {
		it.SetRow(row)
		return it, buf, true
	}
	grown, err := l.Schema.AppendChange(buf, t.Format, row, c.Before)
	if it.Refusal = err; err == nil {
		it.Event.Data = grown[len(buf):len(grown):len(grown)]
	}
	return it, grown, true
}

// withEmbedded returns a document's values, given those of its root.
func (l *Layout) withEmbedded(row []*structpb.Value, c Change) ([]*structpb.Value, error) {
	switch {
	case c.Op == event.Delete:
		return slices.Concat(row, slices.Repeat([]*structpb.Value{null}, l.embeds)), nil
	case len(c.Embedded) != l.embeds:
		return nil, cmp.Or(c.Refusal, errors.New("the document's embedded rows were not read"))
	}
	return slices.Concat(row, c.Embedded), nil
}

// Matches reports whether a row passes the table's filter.
func (l *Layout) Matches(row []*structpb.Value) (bool, error) {
	if l.shaper == nil || l.shaper.filter.Holds == nil {
		return true, nil
	}
	return l.shaper.filter.Holds(event.Snapshot, row, nil)
}

// MayHaveSent reports whether a consumer may have got a version of a row, under the table's filter or a former one.
func (l *Layout) MayHaveSent(row []*structpb.Value) bool {
	matches, err := l.Matches(row)
	return matches || err != nil || l.shaper.formerlyMatched(row)
}

// Shown returns the values of a row that are sent, in the form in which they are.
func (l *Layout) Shown(row []*structpb.Value) []*structpb.Value {
	if l.shaper == nil {
		return row
	}
	return l.shaper.project(row)
}

// KeyText shows a key to people, as in ID=7, Region="west". A hashed column shows its hash.
func (l *Layout) KeyText(key []byte) string {
	var texts []string
	for n, v := range l.keyValues(key) {
		c := l.Read[l.keys[n]]
		if ContainsFold(l.Table.Hash, c.Name) {
			v, c.Type = l.Table.HashKey.hash(c, v), avro.Hashed
		}
		text, ok := wireText(v)
		if !ok {
			text = "NULL"
		} else if Family(c.Type) == "string" {
			text = strconv.Quote(text)
		}
		texts = append(texts, c.Name+"="+text)
	}
	return strings.Join(texts, ", ")
}
