package store

import (
	"context"

	"cloud.google.com/go/spanner"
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
	w := write{verb: v, table: table, columns: []string{"key_hash", "message_key"}}
	w.values = []any{c["key_hash"], c["message_key"]}
	for column, value := range c {
		if column != "key_hash" && column != "message_key" {
			w.columns = append(w.columns, column)
			w.values = append(w.values, value)
		}
	}
	return w
}

func (tx *Tx) writeRow(v verb, table string, c cells) {
	tx.writes = append(tx.writes, rowWrite(v, table, c))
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
	var ms []*spanner.Mutation
	if len(tx.acked) > 0 {
		keys := make([]spanner.Key, len(tx.acked))
		for i, key := range tx.acked {
			keys[i] = primaryKey(key)
		}
		ms = append(ms, spanner.Delete(tx.messages, spanner.KeySetFromKeys(keys...)))
	}
	return tx.rw.BufferWrite(append(ms, mutations(tx.writes)...))
}

func mutations(writes []write) (ms []*spanner.Mutation) {
	for _, w := range writes {
		switch {
		case w.mutation != nil:
			ms = append(ms, w.mutation)
		case w.verb == update:
			ms = append(ms, spanner.Update(w.table, w.columns, w.values))
		case w.verb == replace:
			ms = append(ms, spanner.Replace(w.table, w.columns, w.values))
		case w.verb == remove:
			ms = append(ms, spanner.Delete(w.table, spanner.Key(w.values)))
		default:
			ms = append(ms, spanner.Insert(w.table, w.columns, w.values))
			// To begin a transaction that has read nothing, the client sends one of its mutations in a request of
			// at most 10 MiB. It prefers any other kind to an insert, so give it a small one that changes nothing.
			if payload, _ := w.values[2].([]byte); len(payload) > 1<<20 {
				ms = append(ms, spanner.Delete(w.table, primaryKey("")))
			}
		}
	}
	return ms
}
