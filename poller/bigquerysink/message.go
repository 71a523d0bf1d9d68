package bigquerysink

import (
	"encoding/json"
	"fmt"
	"math/big"
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/nearest"
	"github.com/spez/spez/poller/copysink"
)

// maxSafeInteger is the greatest that any reader of JSON keeps. Pub/Sub does not say whether it keeps others.
const maxSafeInteger = 1 << 53

// change returns the fields that make a message an upsert or a delete.
func change(id string, deleted bool) map[string]any {
	fields := map[string]any{"_CHANGE_TYPE": "UPSERT", "_CHANGE_SEQUENCE_NUMBER": sequence(id)}
	if deleted {
		fields["_CHANGE_TYPE"] = "DELETE"
	}
	return fields
}

// sequence has the parts of an ID's version, in hex. They sort in commit order.
func sequence(id string) string {
	rest, parts := id[copysink.RowIDLength:], make([]string, 0, 4)
	for _, digits := range []int{8, 6, 2, 4} { // seconds, nanoseconds, the place in the transaction, and its hash
		n, _ := strconv.ParseUint(rest[:digits], 32, 64) // they are digits
		rest, parts = rest[digits:], append(parts, strconv.FormatUint(n, 16))
	}
	return strings.Join(parts, "/")
}

// message returns a change as a BigQuery subscription takes it.
func (t *table) message(e *event.Event, row []*structpb.Value) ([]byte, error) {
	fields, exact := change(e.ID, e.Op == event.Delete), map[string]string{}
	fields[idColumn] = e.ID
	if t.byRow {
		fields[rowColumn] = e.RowID()
	}
	for _, c := range t.columns {
		v := row[c.place]
		if c.embedded && v.AsInterface() != nil {
			document, err := t.schema.AppendColumn(nil, c.place, v)
			if err != nil {
				return nil, err
			}
			v = structpb.NewStringValue(string(document))
		}
		value, same, err := c.value(v)
		switch {
		case err != nil:
			return nil, fmt.Errorf("column %s has a value that is not of its type", c.Name)
		case c.Key && !t.byRow && value == nil:
			return nil, fmt.Errorf("column %s is NULL, which this table's key cannot be: drop it and run `spez setup`", c.Name)
		case c.Key && !t.byRow && !same && c.kind == "TIMESTAMP":
			return nil, fmt.Errorf("column %s has nanoseconds, which this table's key would lose: drop it and run `spez "+
				"setup`", c.Name)
		case value != nil:
			fields[c.name] = value
		}
		if !same {
			exact[c.name] = v.GetStringValue()
		}
	}
	if len(exact) > 0 {
		text, _ := json.Marshal(exact) // it has only texts
		fields[exactColumn] = string(text)
	}
	return json.Marshal(fields)
}

// value returns what to put into JSON, or nil for NULL, and whether the copy is sure to get the same value by it.
func (c *column) value(v *structpb.Value) (value any, same bool, err error) {
	value = c.native(v)
	text, isText := value.(string)
	switch {
	case value == nil:
		return nil, true, nil
	case c.kind == "FLOAT64" && isText: // JSON has no NaN or infinity
		return nil, false, nil
	case c.kind == "INT64":
		n, err := strconv.ParseInt(v.GetStringValue(), 10, 64)
		return n, -maxSafeInteger <= n && n <= maxSafeInteger, err
	case c.kind == "TIMESTAMP":
		value, same = nearest.Time(text)
		return value, same, nil
	case c.kind == "NUMERIC":
		n, ok := new(big.Rat).SetString(text) // it may have an exponent
		if !ok {
			return nil, false, strconv.ErrSyntax
		}
		return n.FloatString(9), true, nil
	case (c.kind == "STRING" || c.kind == "JSON") && !isText:
		encoded, err := json.Marshal(value)
		return string(encoded), true, err
	}
	return value, true, nil
}

// native returns a value as package json should write it: as in the plain format.
func (c *column) native(v *structpb.Value) any {
	switch k := v.GetKind().(type) {
	case *structpb.Value_ListValue:
		list := make([]any, len(k.ListValue.GetValues()))
		for i, element := range k.ListValue.GetValues() {
			list[i] = c.native(element)
		}
		return list
	case *structpb.Value_StringValue:
		if c.base == "INT64" || c.base == "ENUM" {
			return json.Number(k.StringValue)
		}
	}
	return v.AsInterface()
}
