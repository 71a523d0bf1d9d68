// Package reading has what every kind of unit needs to read rows: reads that notice
// silence, a gate that bounds the large ones, and a cursor that gathers rows into chunks.
package reading

import (
	"context"
	"errors"
	"iter"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/poller/internal/rowkey"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Opener starts a read in a transaction.
type Opener func(context.Context, *spanner.ReadOnlyTransaction) *spanner.RowIterator

// Request holds the options of a read.
type Request struct {
	Tag      string
	Priority spannerpb.RequestOptions_Priority
	// Limit, if set, lets [Request.InRange] stop after so many rows.
	Limit int
}

// Query runs a statement.
func (r Request) Query(stmt spanner.Statement) Opener {
	return func(ctx context.Context, txn *spanner.ReadOnlyTransaction) *spanner.RowIterator {
		return txn.QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: r.Tag, Priority: r.Priority})
	}
}

// Read reads by key.
func (r Request) Read(table string, keys spanner.KeySet, columns []string, opts spanner.ReadOptions) Opener {
	opts.RequestTag, opts.Priority = r.Tag, r.Priority
	return func(ctx context.Context, txn *spanner.ReadOnlyTransaction) *spanner.RowIterator {
		return txn.ReadWithOptions(ctx, table, keys, columns, &opts)
	}
}

// InRange reads the rows after one key and up to another, in key order. Either may be nil. A
// key-range read needs no sort and no query plan, so it serves a table of any size.
func (r Request) InRange(p *tableplan.Plan, after, last []byte) Opener {
	if p.Virtual {
		return r.Query(p.Query().AfterKey(after).UpToKey(last).InKeyOrder())
	}
	from, to := p.KeyParts(after), p.KeyParts(last)
	var keys spanner.KeySet = spanner.KeyRange{Start: rowkey.Spanner(from), End: rowkey.Spanner(to), Kind: spanner.OpenClosed}
	if from == nil && to == nil {
		keys = spanner.AllKeys()
	} else if from == nil {
		keys = spanner.KeyRange{Start: spanner.Key{}, End: rowkey.Spanner(to), Kind: spanner.ClosedClosed}
	}
	return r.Read(p.Info.Name, keys, p.Columns, spanner.ReadOptions{Limit: r.Limit})
}

// AtKeys reads the rows with these keys, which must be keys of the plan's table.
func (r Request) AtKeys(p *tableplan.Plan, keys []string) Opener {
	if len(p.Info.Key) == 0 {
		return r.InRange(p, nil, nil) // such a table has one row at most
	} else if p.Virtual {
		return r.Query(p.Query().AtKeys(keys).InKeyOrder())
	}
	set := make([]spanner.Key, len(keys))
	for i, key := range keys {
		set[i] = rowkey.Spanner(p.KeyParts([]byte(key)))
	}
	return r.Read(p.Info.Name, spanner.KeySetFromKeys(set...), p.Columns, spanner.ReadOptions{})
}

var errSilent = status.Error(codes.DeadlineExceeded, "Spanner sent nothing for too long; the read will be opened again")

// All yields the rows of a read, or an error that ends it. It gives up if Spanner is
// silent for between one and two times limit. The client would wait for ever, and a
// deadline would not do, since a sound read may take hours. The caller's own time does not count.
func All(ctx context.Context, txn *spanner.ReadOnlyTransaction, open Opener, limit time.Duration) iter.Seq2[*spanner.Row, error] {
	return func(yield func(*spanner.Row, error) bool) {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		var beat atomic.Int64 // odd while the caller has a row
		go watchSilence(ctx, cancel, &beat, limit)
		rows := open(ctx, txn)
		defer rows.Stop()
		for {
			row, err := rows.Next()
			if errors.Is(err, iterator.Done) {
				return
			}
			if err != nil && errors.Is(context.Cause(ctx), errSilent) {
				err = errSilent
			}
			beat.Add(1)
			if !yield(row, err) || err != nil {
				return
			}
			beat.Add(1)
		}
	}
}

func watchSilence(ctx context.Context, cancel context.CancelCauseFunc, beat *atomic.Int64, limit time.Duration) {
	ticker := time.NewTicker(limit)
	defer ticker.Stop()
	for last := int64(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		now := beat.Load()
		if now == last && now%2 == 0 {
			cancel(errSilent)
		}
		last = now
	}
}

// Rows calls each for the rows of [All], until one of them fails.
func Rows(ctx context.Context, txn *spanner.ReadOnlyTransaction, open Opener, limit time.Duration, each func(*spanner.Row) error) error {
	for row, err := range All(ctx, txn, open, limit) {
		if err == nil {
			err = each(row)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Values returns a row's values, in buf if it has room.
func Values(buf []*structpb.Value, row *spanner.Row) []*structpb.Value {
	buf = buf[:0]
	for i := range row.Size() {
		buf = append(buf, row.ColumnValue(i))
	}
	return buf
}

// Silences counts a unit's reads in a row that Spanner left unanswered.
type Silences int

// Limit returns how long the next read may be silent. Each silence doubles it, in
// case the first row takes that long to find.
func (s Silences) Limit(least time.Duration) time.Duration { return least << s }

// Note notes how a read ended.
func (s *Silences) Note(err error) {
	if errors.Is(err, errSilent) {
		*s = min(*s+1, 6)
	} else if err == nil {
		*s = 0
	}
}

// BlamesCondition reports whether an operator's SQL condition may be why a query failed: it no longer
// fits the table, or it cannot be computed for some row.
func BlamesCondition(err error) bool {
	return status.Code(err) == codes.InvalidArgument || status.Code(err) == codes.OutOfRange
}
