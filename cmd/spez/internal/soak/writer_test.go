package soak

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue"
)

// Rows below hotRows are written again and again, which tests order. Each commit
// also adds a row that is never touched again, so that a scan which misses a
// commit cannot make up for it with a later version.
const hotRows = 40

type writer struct {
	db      *spanner.Client
	random  *rand.Rand
	noJobs  bool
	dialect dialect.Dialect
}

func newWriter(db *spanner.Client, seed, life uint64) *writer {
	return &writer{db: db, random: rand.New(rand.NewPCG(seed, life))}
}

func write(ctx context.Context, p *process) error {
	w := newWriter(p.spanner, p.Seed, p.Life)
	w.dialect = dialectOf(p.Seed)
	for gax.Sleep(ctx, time.Duration(w.random.Int64N(int64(lease/4)))) == nil {
		if err := w.commit(ctx); err != nil {
			slog.Warn("a write failed; the ledger says whether it committed", "error", err)
		}
	}
	return nil
}

// commit changes a few accounts, and in the same transaction writes each change
// into the ledger and sends it as a job.
func (w *writer) commit(ctx context.Context) error {
	outbox, err := queue.New(queue.Config{Client: w.db, Name: jobs})
	if err != nil {
		return err
	}
	_, err = w.db.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		// Each attempt draws anew: a fault may report as aborted one that committed.
		rows, fresh := w.random.Perm(hotRows)[:1+w.random.IntN(3)], hotRows+w.random.IntN(1<<40)
		for i := 0; i == 0 || i <= *load && !w.noJobs; i++ {
			rows = append(rows, fresh+i)
		}
		keys, exists := []spanner.Key(nil), map[string]bool{}
		for _, id := range rows {
			keys = append(keys, spanner.Key{id})
		}
		err := tx.Read(ctx, "accounts", spanner.KeySetFromKeys(keys...), []string{"id"}).Do(func(r *spanner.Row) error {
			exists[r.ColumnValue(0).GetStringValue()] = true
			return nil
		})
		if err == nil && !w.noJobs && w.random.IntN(2) == 0 {
			err = w.sendTask(ctx, tx, w.dialect)
		}
		if err != nil {
			return err
		}
		for _, id := range rows {
			c, m := w.next(int64(id), exists[fmt.Sprint(id)])
			if err := tx.BufferWrite([]*spanner.Mutation{m, note(ledger, 0, c)}); err != nil {
				return err
			}
			if w.noJobs {
				continue
			}
			job := queue.Message{}
			if job.Payload, _ = json.Marshal(c); id < hotRows {
				job.Group = fmt.Sprint(id)
			}
			if err := outbox.SendTx(ctx, tx, job); err != nil {
				return err
			}
		}
		return nil
	})
	return err
}

var letters = []rune("ab \"\\\n\x01é€😀\u2028")

func (w *writer) next(id int64, exists bool) (change, *spanner.Mutation) {
	c := change{Row: id, Op: event.Insert}
	if exists && w.random.IntN(6) == 0 {
		return change{Row: id, Op: event.Delete}, spanner.Delete("accounts", spanner.Key{id})
	} else if exists {
		c.Op = event.Update
	}
	text, a := make([]rune, w.random.IntN(40)), account{amount: w.random.NormFloat64() * 1e6, scan: make([]byte, 1+w.random.IntN(40))}
	for i := range text {
		text[i] = letters[w.random.IntN(len(letters))]
	}
	for i := range a.scan {
		a.scan[i] = byte(w.random.Uint32())
	}
	a.note = spanner.NullString{StringVal: string(text), Valid: len(text) != 1}
	c.Digest = a.digest()
	return c, spanner.InsertOrUpdate("accounts", []string{"id", "shard", "note", "amount", "scan", "changed"},
		[]any{id, id % 3, a.note, a.amount, a.scan, spanner.CommitTimestamp})
}
