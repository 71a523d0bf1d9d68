package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue/internal/claim"
)

// A *sql.Tx can buffer no mutations, so there each write is a statement.

// maxParameters and maxStatementBytes keep a statement within Spanner's limits on a request.
const (
	maxParameters     = 900
	maxStatementBytes = 7 << 20
)

type sqlTxKey struct{}

// WithSQL returns a context in which [Store.Within] works on tx.
func WithSQL(ctx context.Context, tx *sql.Tx) context.Context {
	return context.WithValue(ctx, sqlTxKey{}, tx)
}

// statement gathers the arguments of one statement.
type statement struct {
	dialect dialect.Dialect
	args    []any
	bytes   int
}

// bind returns the SQL for a value.
func (s *statement) bind(value any) string {
	switch v := value.(type) {
	case nil:
		return "NULL"
	case time.Time:
		if v == spanner.CommitTimestamp { //nolint:staticcheck // it is told by its zone's identity
			return s.dialect.Pick("PENDING_COMMIT_TIMESTAMP()", "spanner.pending_commit_timestamp()")
		}
	case []byte:
		if v == nil {
			return "NULL"
		}
		s.bytes += len(v)
		value = slices.Clone(v) // the driver replays an aborted statement, by when the caller may have reused its slice
	case string:
		s.bytes += len(v)
	}
	s.args = append(s.args, value)
	return fmt.Sprint(s.dialect.Pick("@p", "$"), len(s.args))
}

func (s *statement) key(hash, key any) string {
	return fmt.Sprintf("(key_hash = %s AND message_key = %s)", s.bind(hash), s.bind(key))
}

// lockBySQL reads the columns by which a transaction conflicts with any rival for these messages. While they are
// locked, a read beside the transaction shows the rest, even those that a pending commit timestamp hides from it.
func (r Reader) lockBySQL(ctx context.Context, wanted []*claim.Entry) error {
	d, err := r.Dialect(ctx)
	if err != nil {
		return err
	}
	for part := range slices.Chunk(wanted, 50) {
		s, keys := &statement{dialect: d}, make([]string, len(part))
		for i, e := range part {
			keys[i] = s.key(keyHash(e.Key), e.Key)
		}
		text := "SELECT message_key, seq, state, claim, group_version FROM " + d.Quote(r.messages) +
			" WHERE " + strings.Join(keys, " OR ") + " ORDER BY message_key"
		rows, err := r.sqlTx.QueryContext(ctx, text, s.args...)
		if err != nil {
			return err
		}
		for rows.Next() { // a driver that replays the transaction compares only the rows that were read
		}
		if err := errors.Join(rows.Err(), rows.Close()); err != nil {
			return err
		}
	}
	return nil
}

// inSQLOrder returns writes with the same effect as the call's: deletes, then updates, then inserts. Once
// a statement has written a commit timestamp to a table, Spanner allows only inserts there.
func (tx *Tx) inSQLOrder() []write {
	var deletes, updates, inserts []write
	for _, w := range tx.writes {
		sameRow := func(other write) bool {
			return other.table == w.table && other.values[0] == w.values[0] && other.values[1] == w.values[1]
		}
		if w.verb == remove || w.verb == replace {
			deletes = append(deletes, write{verb: remove, table: w.table, values: w.values})
			updates, inserts = slices.DeleteFunc(updates, sameRow), slices.DeleteFunc(inserts, sameRow)
		}
		switch w.verb {
		case remove:
		case insert, replace:
			w.verb = insert
			inserts = append(inserts, w)
		case update:
			if i := slices.IndexFunc(inserts, sameRow); i >= 0 {
				inserts[i] = inserts[i].updated(w)
			} else {
				updates = append(updates, w)
			}
		}
	}
	return slices.Concat(deletes, updates, inserts)
}

// updated returns an insert that has the effect of a later update too.
func (w write) updated(by write) write {
	c := cells{}
	for _, each := range []write{w, by} {
		for i, column := range each.columns {
			c[column] = each.values[i]
		}
	}
	return rowWrite(insert, w.table, c)
}

func (tx *Tx) flushBySQL(ctx context.Context) error {
	if slices.ContainsFunc(tx.writes, func(w write) bool { return w.mutation != nil }) {
		return errors.New("this cannot be done in a transaction of database/sql")
	}
	d, err := tx.Dialect(ctx)
	writes := tx.inSQLOrder()
	for err == nil && len(writes) > 0 {
		s := &statement{dialect: d}
		text, n := s.of(writes)
		if _, err = tx.sqlTx.ExecContext(ctx, text, s.args...); spanner.ErrCode(err) == codes.AlreadyExists {
			err = fmt.Errorf("%w: %w", ErrDuplicate, err)
		} else if spanner.ErrCode(err) == codes.InvalidArgument && len(tx.earlier.changed) > 0 {
			err = fmt.Errorf(
				"after a send Spanner lets a transaction only add to a queue, so acknowledge first: %w", err)
		}
		writes = writes[n:]
	}
	return err
}

// of returns a statement for the first n of the writes.
func (s *statement) of(writes []write) (text string, n int) {
	w := writes[0]
	table := s.dialect.Quote(w.table)
	var parts []string
	switch w.verb {
	case remove:
		return "DELETE FROM " + table + " WHERE " + s.key(w.values[0], w.values[1]), 1
	case update:
		for i := 2; i < len(w.columns); i++ {
			parts = append(parts, w.columns[i]+" = "+s.bind(w.values[i]))
		}
		return "UPDATE " + table + " SET " + strings.Join(parts, ", ") + " WHERE " + s.key(w.values[0], w.values[1]), 1
	}
	for _, next := range writes {
		if next.verb != insert || next.table != w.table || !slices.Equal(next.columns, w.columns) {
			break
		}
		before, values := len(s.args), make([]string, len(next.values))
		for i, v := range next.values {
			values[i] = s.bind(v)
		}
		if len(parts) > 0 && (len(s.args) > maxParameters || s.bytes > maxStatementBytes) {
			s.args = s.args[:before]
			break
		}
		parts = append(parts, "("+strings.Join(values, ", ")+")")
	}
	return "INSERT INTO " + table + " (" + strings.Join(w.columns, ", ") + ") VALUES " + strings.Join(parts, ", "),
		len(parts)
}
