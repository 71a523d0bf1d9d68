package store

import (
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strconv"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// cells are values by column name.
type cells map[string]any

type verb int

const (
	insert verb = iota
	update
	replace
	remove // it has only the key's columns
)

// write is a change to a row whose key is key_hash and message_key, which can also be made by SQL.
// Any other change has only a mutation.
type write struct {
	verb     verb
	table    string
	columns  []string
	values   []any
	mutation *spanner.Mutation
}

func rowWrite(v verb, table string, c cells) write {
	w := write{verb: v, table: table, columns: append(make([]string, 0, len(c)), "key_hash", "message_key")}
	for column := range c {
		if column != "key_hash" && column != "message_key" {
			w.columns = append(w.columns, column)
		}
	}
	slices.Sort(w.columns[2:]) // so that like writes can share a mutation
	w.values = make([]any, len(w.columns))
	for i, column := range w.columns {
		w.values[i] = c[column]
	}
	return w
}

func (tx *Tx) writeRow(v verb, table string, c cells) {
	tx.writes = append(tx.writes, rowWrite(v, table, c))
}

func (tx *Tx) deleteMessage(key string) {
	tx.writes = append(tx.writes, write{verb: remove, table: tx.messages, values: primaryKey(key)})
}

func (tx *Tx) write(ms ...*spanner.Mutation) {
	for _, m := range ms {
		tx.writes = append(tx.writes, write{mutation: m})
	}
}

// flush adds the call's writes to its transaction.
func (tx *Tx) flush(ctx context.Context) error {
	if tx.sqlTx != nil {
		return tx.flushBySQL(ctx)
	}
	return tx.rw.BufferWrite(mutations(tx.writes))
}

// sharedBytes bounds the texts of the rows that share a mutation. To begin a transaction that has
// read nothing, the client sends one of its mutations twice, and first in a request of at most 10 MiB.
const sharedBytes = 32 << 10

// mutations gives neighbouring writes of one shape a single mutation, which names the columns once.
func mutations(writes []write) (ms []*spanner.Mutation) {
	for len(writes) > 0 {
		w := writes[0]
		if w.mutation != nil {
			ms, writes = append(ms, w.mutation), writes[1:]
			continue
		}
		var rows []*structpb.ListValue
		for room := sharedBytes; len(rows) < len(writes) && writes[len(rows)].like(w); {
			next := writes[len(rows)]
			if room -= next.bytes(); room < 0 && len(rows) > 0 {
				break
			}
			rows = append(rows, wireRow(next.values))
		}
		ms, writes = append(ms, w.mutationOf(rows)), writes[len(rows):]
		if w.verb == insert && w.bytes() > 1<<20 { // the client then begins with this, which changes nothing
			ms = append(ms, spanner.Delete(w.table, primaryKey("")))
		}
	}
	return ms
}

func (w write) like(other write) bool {
	return w.mutation == nil && w.verb == other.verb && w.table == other.table && slices.Equal(w.columns, other.columns)
}

func (w write) bytes() (n int) {
	for _, value := range w.values {
		switch v := value.(type) {
		case string:
			n += len(v)
		case []byte:
			n += len(v)
		}
	}
	return n
}

func (w write) mutationOf(rows []*structpb.ListValue) *spanner.Mutation {
	m, all := new(sppb.Mutation), &sppb.Mutation_Write{Table: w.table, Columns: w.columns, Values: rows}
	switch w.verb {
	case insert:
		m.Operation = &sppb.Mutation_Insert{Insert: all}
	case update:
		m.Operation = &sppb.Mutation_Update{Update: all}
	case replace:
		m.Operation = &sppb.Mutation_Replace{Replace: all}
	case remove:
		keys := &sppb.KeySet{Keys: rows}
		m.Operation = &sppb.Mutation_Delete_{Delete: &sppb.Mutation_Delete{Table: w.table, KeySet: keys}}
	}
	wrapped, _ := spanner.WrapMutation(m) // it fails only if there is no operation
	return wrapped
}

// wireRow encodes values as Spanner's API spells them.
func wireRow(values []any) *structpb.ListValue {
	row := &structpb.ListValue{Values: make([]*structpb.Value, len(values))}
	cells, texts := make([]structpb.Value, len(values)), make([]structpb.Value_StringValue, len(values))
	for i, value := range values {
		row.Values[i], cells[i].Kind = &cells[i], &texts[i]
		switch v := value.(type) {
		case nil:
			cells[i].Kind = &structpb.Value_NullValue{}
		case bool:
			cells[i].Kind = &structpb.Value_BoolValue{BoolValue: v}
		case string:
			texts[i].StringValue = v
		case int:
			texts[i].StringValue = strconv.Itoa(v)
		case int64:
			texts[i].StringValue = strconv.FormatInt(v, 10)
		case []byte:
			if texts[i].StringValue = base64.StdEncoding.EncodeToString(v); v == nil {
				cells[i].Kind = &structpb.Value_NullValue{}
			}
		case time.Time:
			texts[i].StringValue = "spanner.commit_timestamp()"
			if v != spanner.CommitTimestamp { // it is told by its zone's identity
				texts[i].StringValue = v.UTC().Format(time.RFC3339Nano)
			}
		default:
			panic(fmt.Sprintf("no column of a queue takes a %T", v))
		}
	}
	return row
}
