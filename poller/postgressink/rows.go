package postgressink

import (
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/nearest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
)

// textArray is a text[] in PostgreSQL's binary form.
type textArray []byte

func newTextArray(length int) textArray {
	a := make([]byte, 0, 20+16*length)
	for _, n := range []int{1, 1, pgtype.TextOID, length, 1} { // dimensions, has NULL, type, length, first index
		a = binary.BigEndian.AppendUint32(a, uint32(n))
	}
	return a
}

func (a *textArray) add(text string) {
	*a = append(binary.BigEndian.AppendUint32(*a, uint32(len(text))), text...)
}

func (a *textArray) addNull() { *a = append(*a, 0xff, 0xff, 0xff, 0xff) }

// rows holds a batch as text, with an array for each column. A statement then has
// as many parameters for a thousand rows as for one.
type rows struct {
	ids, keys, deleted, exact textArray
	values                    []textArray
	nullKey                   bool
}

func (r *rows) arrays() [][]byte {
	all := [][]byte{r.ids, r.keys, r.deleted, r.exact}
	for _, values := range r.values {
		all = append(all, values)
	}
	return all
}

// given is [rows] as a relation b, for a statement that has some other parameters before them.
func (t *table) given(others int) string {
	values := join(t.columns, ", ", func(c *column) string { return fmt.Sprint("$", others+5+c.place) })
	return fmt.Sprintf("unnest($%d, $%d, $%d::boolean[], $%d::jsonb[], %s) WITH ORDINALITY AS b (id, row_key, "+
		"deleted, exact, %s, n)",
		others+1, others+2, others+3, others+4, values, join(t.columns, ", ", (*column).alias))
}

// encode turns a batch into text. A value that PostgreSQL cannot take as it is becomes the nearest one that it can.
func (t *table) encode(b poller.Batch) (*rows, error) {
	n := len(b.Events)
	r := &rows{ids: newTextArray(n), keys: newTextArray(n), deleted: newTextArray(n), exact: newTextArray(n)}
	for range t.columns {
		r.values = append(r.values, newTextArray(n))
	}
	for i := range b.Events {
		r.ids.add(b.Events[i].ID)
		r.keys.add(hex.EncodeToString(b.Keys[i]))
		r.deleted.add(strconv.FormatBool(b.Events[i].Op == event.Delete))
		if err := r.addValues(t, b.Schema, b.Rows[i]); err != nil {
			return nil, err
		}
	}
	return r, nil
}

func (r *rows) addValues(t *table, schema *avro.Schema, row []*structpb.Value) error {
	var exact map[string]any
	for i, c := range t.columns {
		v := row[i]
		if isNull(v) {
			r.values[i].addNull()
			r.nullKey = r.nullKey || c.Key
			continue
		}
		if c.embedded {
			document, err := schema.AppendColumn(nil, i, v)
			if err != nil {
				return err
			}
			v = structpb.NewStringValue(string(document))
		}
		text, same, err := c.text(v)
		if err != nil {
			return fmt.Errorf("column %s has a value that is not of its type", c.Name)
		}
		r.values[i].add(text)
		if !same {
			if exact == nil {
				exact = map[string]any{}
			}
			exact[c.name] = c.exact(v)
		}
	}
	if exact == nil {
		r.exact.addNull()
		return nil
	}
	text, err := json.Marshal(exact)
	r.exact.add(string(text))
	return err
}

func isNull(v *structpb.Value) bool {
	_, null := v.GetKind().(*structpb.Value_NullValue)
	return null || v.GetKind() == nil
}

var (
	escapeElement = strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	escapeNUL     = strings.NewReplacer(`\`, `\\`, "\x00", `\u0000`)
	replaceInJSON = strings.NewReplacer(`\\`, `\\`, `\u0000`, `\ufffd`)
)

// text returns a value that is not NULL as PostgreSQL reads it, and whether that is the same value.
func (c *column) text(v *structpb.Value) (text string, same bool, err error) {
	switch k := v.GetKind().(type) {
	case *structpb.Value_BoolValue:
		return strconv.FormatBool(k.BoolValue), true, nil
	case *structpb.Value_NumberValue:
		if c.base == "FLOAT32" {
			return strconv.FormatFloat(k.NumberValue, 'g', -1, 32), true, nil
		}
		return strconv.FormatFloat(k.NumberValue, 'g', -1, 64), true, nil
	case *structpb.Value_ListValue:
		return c.arrayText(k.ListValue.GetValues())
	}
	given := v.GetStringValue()
	switch c.base {
	case "BYTES", "PROTO":
		decoded, err := base64.StdEncoding.DecodeString(given)
		return `\x` + hex.EncodeToString(decoded), true, err
	case "TIMESTAMP":
		text, same = nearest.Time(given)
		return text, same, nil
	case "JSON":
		text = replaceInJSON.Replace(given)
	default:
		text = strings.ReplaceAll(given, "\x00", "\ufffd")
	}
	return text, text == given, nil
}

func (c *column) arrayText(values []*structpb.Value) (text string, allSame bool, err error) {
	elements, allSame := make([]string, len(values)), true
	for i, v := range values {
		if isNull(v) {
			elements[i] = "NULL"
			continue
		}
		text, same, err := c.text(v)
		if err != nil {
			return "", false, err
		}
		elements[i], allSame = `"`+escapeElement.Replace(text)+`"`, allSame && same
	}
	return "{" + strings.Join(elements, ",") + "}", allSame, nil
}

// exact returns what stands for a value in the exact column. Not even jsonb holds NUL, so text has it escaped.
func (c *column) exact(v *structpb.Value) any {
	switch k := v.GetKind().(type) {
	case *structpb.Value_ListValue:
		var elements []any
		for _, element := range k.ListValue.GetValues() {
			elements = append(elements, c.exact(element))
		}
		return elements
	case *structpb.Value_StringValue:
		if c.base == "JSON" {
			return k.StringValue
		}
		return escapeNUL.Replace(k.StringValue)
	}
	return nil
}

// holdsExactText reports whether the user has made the column text, which needs no nearest value.
func (c *column) holdsExactText() bool {
	return c.sqlType == "text" && !c.array && (c.base == "TIMESTAMP" || c.base == "JSON")
}

// typed returns the SQL for the column's value in a row b, from the SQL for its text.
func (c *column) typed(text string) string {
	if c.holdsExactText() {
		return fmt.Sprintf("COALESCE(b.exact->>%s, %s)", literal(c.name), text)
	}
	return fmt.Sprintf("(%s)::%s", text, c.sqlType)
}

// fromGiven is the column's value in a row of [table.given], and fromStaged in a staged row.
func (c *column) fromGiven() string  { return c.typed("b." + c.alias()) }
func (c *column) fromStaged() string { return c.typed("b.vals->>" + literal(c.tag)) }

func versionOf(id string) string {
	return fmt.Sprintf(`substr(%s, %d) COLLATE "C"`, id, copysink.RowIDLength+1)
}

// stageSQL takes the feed's key, and [rows].
func (t *table) stageSQL() string {
	return fmt.Sprintf(`INSERT INTO %s SELECT $1::bigint, %s, %s, id, row_key, deleted, exact,
		jsonb_object(ARRAY[%s], ARRAY[%s]) FROM %s`,
		stagedTable, versionOf("id"), literal(t.source),
		join(t.columns, ", ", func(c *column) string { return literal(c.tag) }),
		join(t.columns, ", ", (*column).alias), t.given(1))
}

// insertSQL takes the feed, the shape, the mark of the rows' time, and [rows].
// It inserts nothing unless the table is still waiting for such rows.
func (t *table) insertSQL() string {
	return fmt.Sprintf(`INSERT INTO %s (%s, %s, %s) SELECT %s, b.id, b.exact FROM %s
		WHERE EXISTS (SELECT FROM %s JOIN %s USING (owner)
			WHERE owner = $1 AND table_name = %s AND shape = $2 AND applied <= $3 AND NOT record ? 'filled')`,
		t.name, join(t.columns, ", ", (*column).quoted), idColumn, exactColumn,
		join(t.columns, ", ", (*column).fromGiven), t.given(3), tablesTable, feedsTable, literal(t.source))
}

// mayCollide reports whether two of the source's values may have one nearest value in this key column.
func (c *column) mayCollide() bool {
	return (c.base == "TIMESTAMP" || c.base == "STRING") && !c.holdsExactText()
}

// sameRow is the condition that a row t of the copy has the key of a row b, whose values are given.
func (t *table) sameRow(value func(*column) string) string {
	return join(t.keys, " AND ", func(c *column) string {
		test := fmt.Sprintf("t.%s = %s", c.quoted(), value(c))
		if !c.notNull {
			test = fmt.Sprintf("(%s OR t.%s IS NULL AND %s IS NULL)", test, c.quoted(), value(c))
		}
		if c.mayCollide() {
			test += fmt.Sprintf(" AND t.%s->%s IS NOT DISTINCT FROM b.exact->%[2]s", exactColumn, literal(c.name))
		}
		return test
	})
}

// keyText is the SQL that shows a row's key to people, as in ID=7, from that of its exact column and its values.
func (t *table) keyText(exact string, value func(*column) string) string {
	return join(t.keys, " || ', ' || ", func(c *column) string {
		return fmt.Sprintf("%s || COALESCE(%s->>%s, (%s)::text, 'NULL')", literal(c.Name+"="), exact, literal(c.name),
			value(c))
	})
}
