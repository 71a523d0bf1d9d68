package poller

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/rowkey"
	"github.com/spez/spez/internal/state"
)

// deliver sends a batch to a plain sink, and records the rows that it rejects.
func (w *worker) deliver(ctx context.Context, orderingKey string, items []*item) error {
	ctx, done := w.telemetry.sending(trace.ContextWithSpanContext(ctx, items[0].chunk.span), items)
	rejects, err := sift(items, func(run []*item) error {
		return w.retry(ctx, w.sendOutage, run[0].layout.table, func(ctx context.Context) error {
			return w.lease.do(ctx, func(ctx context.Context) error {
				ctx, cancel := context.WithTimeout(ctx, w.cfg.sendTimeout())
				defer cancel()
				return run[0].layout.table.Sink.Send(ctx, batchOf(orderingKey, run))
			})
		})
	})
	if err == nil && len(rejects) > 0 {
		err = w.commit(ctx, "spez-reject", func(_ context.Context, tx *state.Tx, _ state.Unit) error {
			putRejects(tx, rejects)
			return nil
		})
	}
	done(err)
	if err == nil {
		w.account(ctx, items)
	}
	return err
}

// deliverTx commits a batch of whole chunks to a TxSink, with its position and
// its rejected rows. A commit that is repeated because its reply was lost finds
// its own mark stored, and writes nothing.
func (w *worker) deliverTx(ctx context.Context, _ string, items []*item) error {
	ctx, done := w.telemetry.sending(trace.ContextWithSpanContext(ctx, items[0].chunk.span), items)
	var writes []*spanner.Mutation
	rejects, err := sift(items, func(run []*item) error {
		t := run[0].layout.table
		return w.retry(ctx, w.sendOutage, t, func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, w.cfg.sendTimeout())
			defer cancel()
			mutations, err := t.Sink.(TxSink).Mutations(ctx, batchOf("", run))
			if err == nil {
				writes = append(writes, mutations...)
			}
			return err
		})
	})
	if err == nil {
		end := items[len(items)-1].chunk.mark
		err = w.commit(ctx, "spez-send", func(_ context.Context, tx *state.Tx, u state.Unit) error {
			if u.Seq < end.seq {
				u.Seq, u.Position = end.seq, end.pos
				tx.PutUnit(u)
				tx.Write(writes...)
				putRejects(tx, rejects)
			}
			return nil
		})
	}
	done(err)
	if err == nil {
		w.account(ctx, items)
	}
	return err
}

// sift offers items to try in order, in runs of one schema. It halves a run that
// try refuses for good, until it has found the items to blame. It returns those,
// with their refusal set, and the ones that could not be encoded.
func sift(items []*item, try func([]*item) error) (rejects []*item, err error) {
	n := slices.IndexFunc(items, func(it *item) bool { return it.refusal != nil || it.layout != items[0].layout })
	if n < 0 {
		if err = try(items); !IsPermanent(err) {
			return nil, err
		}
		if len(items) == 1 {
			items[0].refusal = err
		}
		n = len(items) / 2
	}
	if len(items) == 1 {
		return []*item{items[0]}, nil
	}
	n = max(n, 1)
	if rejects, err = sift(items[:n], try); err != nil {
		return nil, err
	}
	rest, err := sift(items[n:], try)
	return append(rejects, rest...), err
}

func batchOf(orderingKey string, items []*item) Batch {
	b := Batch{Schema: items[0].layout.schema, OrderingKey: orderingKey, Events: make([]event.Event, len(items))}
	for i, it := range items {
		b.Events[i] = it.event
	}
	return b
}

// account counts a delivered batch.
func (w *worker) account(ctx context.Context, items []*item) {
	for len(items) > 0 {
		t, rows, bytes := items[0].layout.table, int64(0), int64(0)
		for ; len(items) > 0 && items[0].layout.table == t; items = items[1:] {
			if it := items[0]; it.refusal == nil {
				rows, bytes = rows+1, bytes+int64(len(it.event.Data))
			} else {
				w.telemetry.rejected(ctx, t)
				w.log.WarnContext(ctx, "a row was rejected: see `spez status`", "table", t.Name,
					"id", it.event.ID, "commit_ts", it.event.CommitTime.Format(time.RFC3339Nano), "reason", it.refusal)
			}
		}
		t.rows.Add(rows)
		t.bytes.Add(bytes)
		w.telemetry.sent(ctx, t, rows, bytes)
	}
}

func putRejects(tx *state.Tx, items []*item) {
	for _, it := range items {
		tx.PutReject(state.Reject{
			Table: it.layout.table.id, ID: it.event.ID, Key: it.key, KeyText: it.layout.keyText(it.key),
			CommitTime: it.event.CommitTime, Reason: fmt.Sprintf("%.1000s", strings.ToValidUTF8(it.refusal.Error(), "?")),
		})
	}
}

// keyText shows a key to people, as in ID=7, Region="west".
func (l *layout) keyText(key []byte) string {
	parts, _ := rowkey.Decode(key) // the layout has just encoded it
	columns, texts := l.schema.Columns(), make([]string, len(parts))
	for i, part := range parts {
		c, text := columns[l.keys[i]], "NULL"
		if v := part.AsInterface(); v != nil {
			text = fmt.Sprint(v)
		}
		if family(c.Type) == "string" && part.AsInterface() != nil {
			text = strconv.Quote(text)
		}
		texts[i] = c.Name + "=" + text
	}
	return strings.Join(texts, ", ")
}
