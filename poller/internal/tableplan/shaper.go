package tableplan

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/rowkey"
)

// maxAttributeBytes is Pub/Sub's limit on a value. It holds for every sink, so that any event can be replayed to any.
const maxAttributeBytes = 1024

var errUnsureRow = errors.New("the row cannot be read as it was at the change, so the filter cannot tell whether it matched")

// shaper is a table's [Shaping], bound to rows of certain columns. Its errors never quote a value.
type shaper struct {
	table        *Table
	columns      []avro.Column
	filter, when Test
	former       []Test
	// These are places in a row. payload and topic have one at most.
	attributes, ordering, payload, topic []int
	hashed                               []bool
	// sent has the place of each of the schema's columns. It is nil if the row is sent as it is.
	sent []int
	// updateNeedsBefore and deleteNeedsBefore say when the row before decides something.
	updateNeedsBefore, deleteNeedsBefore bool
	filterBeyondKey, topicMayChange      bool
}

func newShaper(t *Table, columns []avro.Column) (*shaper, error) {
	s := &shaper{table: t, columns: columns}
	var errs [6]error
	s.filter, errs[0] = t.bind("filter", t.Filter, columns)
	s.when, errs[1] = t.bind("when", t.When, columns)
	s.attributes, errs[2] = t.places("attributeColumns", columns, t.Attributes...)
	s.ordering, errs[3] = t.places("orderingColumns", columns, t.Ordering...)
	s.payload, errs[4] = t.places("payloadColumn", columns, t.Payload)
	s.topic, errs[5] = t.places("topicColumn", columns, t.Topic)
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, err
	}
	for _, c := range t.former {
		if test, err := c.Bind(columns); err == nil { // it matched no row of a version that lacks its columns
			s.former = append(s.former, test)
		}
	}
	for _, i := range s.payload {
		if !slices.Contains([]string{"string", "bytes", "json", "proto"}, Family(columns[i].Type)) {
			return nil, t.misfit("payloadColumn", "column %s is %s: name one of text, JSON or bytes", columns[i].Name, columns[i].Type)
		}
	}
	beyondKey := func(names ...string) bool {
		return slices.ContainsFunc(columns, func(c avro.Column) bool { return !c.Key && ContainsFold(names, c.Name) })
	}
	s.filterBeyondKey = beyondKey(s.filter.Columns...) || beyondKey(s.formerColumns()...)
	s.topicMayChange = t.Payload == "" && beyondKey(t.Topic) // a message, unlike a row, is not taken back
	s.updateNeedsBefore = s.topicMayChange || s.when.UsesOld || s.filterBeyondKey
	s.deleteNeedsBefore = t.Payload == "" && (s.updateNeedsBefore || beyondKey(append(t.copied(), s.when.Columns...)...))
	for _, c := range columns {
		s.hashed = append(s.hashed, ContainsFold(t.Hash, c.Name))
	}
	return s, nil
}

func (s *shaper) formerColumns() (columns []string) {
	for _, test := range s.former {
		columns = append(columns, test.Columns...)
	}
	return columns
}

// choose decides which columns are sent, and returns them as the schema has them.
func (s *shaper) choose(unsent []string) (sent []avro.Column) {
	s.sent = []int{} // an embed may send none of its own, and nil stands for all
	for i, c := range s.columns {
		if s.payload != nil && s.payload[0] != i || s.payload == nil && slices.Contains(unsent, c.Name) {
			continue
		}
		if _, array := c.Base(); s.hashed[i] && array {
			c.Type = "ARRAY<" + avro.Hashed + ">"
		} else if s.hashed[i] {
			c.Type = avro.Hashed
		}
		c.Nullable = c.Nullable && s.payload == nil
		s.sent, sent = append(s.sent, i), append(sent, c)
	}
	if slices.Equal(sent, s.columns) {
		s.sent = nil
	}
	return sent
}

// decide applies the filter and when. It may make the change another, and returns its row, or nil to send nothing.
func (s *shaper) decide(row []*structpb.Value, c *Change) (_ []*structpb.Value, err error) {
	if s.filter.Holds != nil && (c.Op != event.Delete || s.payload == nil) {
		if row, err = s.filtered(row, c); row == nil {
			return nil, err
		}
	}
	if c.Op == event.Delete && s.payload != nil {
		return nil, nil
	}
	if s.when.Holds != nil {
		if holds, err := s.picks(row, c); err != nil {
			return nil, fmt.Errorf("when: %w", err)
		} else if !holds {
			return nil, nil
		}
	}
	return row, nil
}

// picks applies when. A delete is judged by the row before, unless that may be another version's.
func (s *shaper) picks(row []*structpb.Value, c *Change) (bool, error) {
	switch {
	case c.Op != event.Delete:
		return s.when.Holds(c.Op, row, c.Before)
	case c.Before == nil || c.Approximate:
		return s.when.Holds(c.Op, row, nil)
	}
	return s.when.Holds(c.Op, c.Before, c.Before)
}

// filtered makes a change what it is to someone who sees only the rows that match.
func (s *shaper) filtered(row []*structpb.Value, c *Change) (_ []*structpb.Value, err error) {
	if c.Approximate && s.filterBeyondKey { // the values that it would judge may be another version's
		if c.Op != event.Delete {
			return nil, errUnsureRow
		}
		c.Before = nil // a needless delete does no harm, so long as it shows no value
		return row, nil
	}
	earlier := c.Before
	if earlier == nil && c.Op != event.Insert { // a snapshot's row, or the filters use only the key
		earlier = row
	}
	was, is := c.MayBeHeld, false
	if c.Op != event.Delete {
		is, err = s.filter.Holds(event.Snapshot, row, nil)
	}
	if err == nil && !was && (c.Op == event.Update || c.Op == event.Delete) {
		matched, failure := s.filter.Holds(event.Snapshot, earlier, nil)
		// A version on which the filter fails was rejected, and so left the consumer an older one.
		was, c.hideBefore = matched || failure != nil, failure != nil
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("filter: %w", err)
	case is && !was && c.Op == event.Update:
		c.Op, c.Before = event.Insert, nil
	case is:
	case was:
		c.Op, row = event.Delete, s.keyOnly(row)
	case earlier != nil && s.formerlyMatched(earlier):
		c.Op, c.Before, c.hideBefore, row = event.Delete, earlier, true, s.keyOnly(row)
	default:
		return nil, nil
	}
	return row, nil
}

// formerlyMatched reports whether the consumer may have got a row under a former filter.
// A row on which that filter fails was rejected, and so left the consumer an older version.
func (s *shaper) formerlyMatched(row []*structpb.Value) bool {
	return slices.ContainsFunc(s.former, func(test Test) bool {
		holds, err := test.Holds(event.Snapshot, row, nil)
		return holds || err != nil
	})
}

func (s *shaper) keyOnly(row []*structpb.Value) []*structpb.Value {
	row = slices.Clone(row)
	for i := range row {
		if !s.columns[i].Key {
			row[i] = null
		}
	}
	return row
}

var null = structpb.NewNullValue()

func isNull(v *structpb.Value) bool {
	_, null := v.GetKind().(*structpb.Value_NullValue)
	return null
}

// value returns a column as it may leave the process.
func (s *shaper) value(row []*structpb.Value, i int) *structpb.Value {
	if s.hashed[i] {
		return s.table.HashKey.hash(s.columns[i], row[i])
	}
	return row[i]
}

// project returns the values of the schema's columns. The row may be nil.
func (s *shaper) project(row []*structpb.Value) []*structpb.Value {
	if s.sent == nil || row == nil {
		return row
	}
	values := make([]*structpb.Value, len(s.sent))
	for n, i := range s.sent {
		values[n] = s.value(row, i)
	}
	return values
}

// address gives an item its attributes, its group and its target.
func (s *shaper) address(it *delivery.Item, row []*structpb.Value, op event.Op) error {
	add := func(name, value string) {
		it.Event.Extra = append(it.Event.Extra, event.Attribute{Name: name, Value: value})
	}
	for n, i := range s.attributes {
		name := s.table.Attributes[n]
		if lower := strings.ToLower(name); lower == "traceparent" || lower == "tracestate" {
			name = lower // as every tracer looks for them
		}
		switch text, ok := wireText(s.value(row, i)); {
		case ok && len(text) <= maxAttributeBytes:
			add(name, text)
		case ok && op != event.Delete: // a delete does without it, since the consumer may hold an earlier version
			return fmt.Errorf("attribute %s would take %d bytes, and the most is %d", name, len(text), maxAttributeBytes)
		}
	}
	if s.ordering != nil {
		group := append([]byte(s.table.ID), 0)
		for _, i := range s.ordering {
			group = rowkey.Append(group, s.value(row, i))
		}
		sum := sha256.Sum256(group)
		add(event.AttrGroup, hex.EncodeToString(sum[:12]))
	}
	for _, i := range s.topic {
		topic, _ := wireText(row[i])
		if s.table.Routes[topic] == nil {
			return fmt.Errorf("column %s names none of the table's topics", s.columns[i].Name)
		}
		it.Target = s.table.Routes[topic]
		add(event.AttrTopic, topic)
	}
	return nil
}

// wireText returns a single value as Spanner's API spells it, unless it is NULL.
func wireText(v *structpb.Value) (string, bool) {
	switch k := v.GetKind().(type) {
	case *structpb.Value_StringValue:
		return k.StringValue, true
	case *structpb.Value_NumberValue, *structpb.Value_BoolValue:
		return fmt.Sprint(v.AsInterface()), true
	}
	return "", false
}
