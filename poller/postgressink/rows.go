package postgressink

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/micros"
)

// rowIDLength is the part of an event's ID that names its row. The rest is its change, and sorts in commit order.
const rowIDLength = 20

func rowOf(id string) string    { return fmt.Sprintf("left(%s, %d)", id, rowIDLength) }
func changeOf(id string) string { return fmt.Sprintf(`substr(%s, %d) COLLATE "C"`, id, rowIDLength+1) }

// rows holds some columns of some rows as text, with an array for each column. A
// statement then has as many parameters for a thousand rows as for one.
type rows struct {
	schema  *avro.Schema
	columns []column
	ids     []string
	values  [][]pgtype.Text
	decoded []avro.Value
}

func (t *table) newRows(columns []column, capacity int) *rows {
	r := &rows{schema: t.schema, columns: columns, ids: make([]string, 0, capacity)}
	for range columns {
		r.values = append(r.values, make([]pgtype.Text, 0, capacity))
	}
	return r
}

// unfit is a value that the copy cannot hold.
type unfit struct{ column, reason string }

func (u unfit) Error() string { return "column " + u.column + " " + u.reason }

// add adds an event's row, or nothing if it fails.
func (r *rows) add(e *event.Event) (err error) {
	if r.decoded, err = r.schema.Values(r.decoded, e.Format, e.Data); err != nil {
		return err
	}
	for i, c := range r.columns {
		v := &r.decoded[c.place]
		text, reason := c.text(v)
		if v.Kind == avro.Null && c.key {
			reason = "is NULL, which a primary key in PostgreSQL cannot be"
		}
		if reason != "" {
			return unfit{c.name, reason}
		}
		r.values[i] = append(r.values[i][:len(r.ids)], pgtype.Text{String: text, Valid: v.Kind != avro.Null})
	}
	r.ids = append(r.ids, e.ID)
	return nil
}

// arguments are those of a statement on [from]: first one of its own, then the IDs, then the columns.
func (r *rows) arguments(first string) []any {
	all := []any{first, r.ids}
	for _, values := range r.values {
		all = append(all, values[:len(r.ids)])
	}
	return all
}

// from is the rows as a relation b, with the columns id, n for its number, and c# for each place.
func from(columns []column) string {
	arrays := "$2::text[]"
	for i := range columns {
		arrays += fmt.Sprintf(", $%d::text[]", i+3)
	}
	return fmt.Sprintf("unnest(%s) WITH ORDINALITY AS b (id, %s, n)", arrays, list(columns, "c#", ", "))
}

func (t *table) sameKey() string { return list(t.keys, "t.NAME = b.c#::TYPE", " AND ") }

// deletedAfter tests whether the copy has seen the row of b deleted by a later change than b's own.
var deletedAfter = fmt.Sprintf("EXISTS (SELECT FROM %s d WHERE d.table_name = $1 AND d.row_id = %s AND d.change > %s)", deletesTable, rowOf("b.id"), changeOf("b.id"))

func (t *table) upsertSQL() string {
	return fmt.Sprintf("INSERT INTO %s AS t (%s, %s) SELECT %s, b.id FROM %s WHERE NOT %s ON CONFLICT (%s) DO UPDATE SET %s, %[3]s = excluded.%[3]s WHERE %[9]s <= %[10]s",
		t.name.Sanitize(), list(t.columns, "NAME", ", "), idColumn, list(t.columns, "b.c#::TYPE", ", "), from(t.columns), deletedAfter,
		list(t.keys, "NAME", ", "), list(t.columns, "NAME = excluded.NAME", ", "), changeOf("t."+idColumn), changeOf("excluded."+idColumn))
}

func (t *table) deleteSQL() string {
	return fmt.Sprintf(`WITH gone AS (DELETE FROM %s AS t USING %s WHERE %s AND %s <= %s)
		INSERT INTO %s AS d SELECT $1, %s, max(%s) FROM unnest($2::text[]) id GROUP BY 2
		ON CONFLICT (table_name, row_id) DO UPDATE SET change = excluded.change, deleted_at = now() WHERE d.change < excluded.change`,
		t.name.Sanitize(), from(t.keys), t.sameKey(), changeOf("t."+idColumn), changeOf("b.id"), deletesTable, rowOf("id"), changeOf("id"))
}

var escapeElement = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// text returns a value as PostgreSQL reads it, or why the column cannot hold it.
func (c column) text(v *avro.Value) (text, reason string) {
	switch v.Kind {
	case avro.Null:
		return "NULL", ""
	case avro.Boolean:
		return strconv.FormatBool(v.Bool), ""
	case avro.Long:
		return strconv.FormatInt(v.Int, 10), ""
	case avro.Float:
		return strconv.FormatFloat(v.Float, 'g', -1, 32), ""
	case avro.Double:
		return strconv.FormatFloat(v.Float, 'g', -1, 64), ""
	case avro.Bytes:
		return `\x` + hex.EncodeToString(v.Bytes), ""
	case avro.Array:
		elements := make([]string, len(v.List))
		for i := range v.List {
			if elements[i], reason = c.text(&v.List[i]); reason != "" {
				return "", reason
			} else if v.List[i].Kind != avro.Null {
				elements[i] = `"` + escapeElement.Replace(elements[i]) + `"`
			}
		}
		return "{" + strings.Join(elements, ",") + "}", ""
	}
	switch text = string(v.Bytes); {
	case bytes.IndexByte(v.Bytes, 0) >= 0:
		return "", "has the character NUL, which PostgreSQL's text cannot hold"
	case strings.HasPrefix(c.sqlType, "jsonb") && strings.Contains(strings.ReplaceAll(text, `\\`, ""), `\u0000`):
		return "", `has \u0000, which jsonb cannot hold: make it text in the copy`
	case strings.HasPrefix(c.sqlType, "timestamp"):
		cut, exact := micros.Cut(text)
		if !exact && !c.round {
			return "", "has nanoseconds, which PostgreSQL would round: make it text in the copy, or outside the key set roundTimestamps"
		}
		return cut, ""
	}
	return text, ""
}
