package reading

import (
	"context"
	"log/slog"
	"math"
	"sync"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	// rangeSlots is how many ranges a replica reads at once. It leaves half the gate to live changes.
	rangeSlots = gateWidth / 2

	maxRanges    = 128
	minRangeRows = 200
	// sampleKeys makes ranges equal to within about a quarter, and a table's total good to a few percent.
	sampleKeys = 16 * maxRanges
	// sampleTimeout bounds the query that measures a table, which reads all of its keys.
	sampleTimeout = time.Hour
)

// Ranges is what one replica's snapshots and backfills share.
type Ranges struct {
	alone time.Duration
	log   *slog.Logger
	slots chan struct{}

	mu                 sync.Mutex
	barrier, turnBegan time.Time
}

// NewRanges returns Ranges under which a read goes on alone for a time.
func NewRanges(alone time.Duration, log *slog.Logger) *Ranges {
	return &Ranges{alone: alone, log: log, slots: make(chan struct{}, rangeSlots)}
}

// Large reports whether a read that began at a time, and has come to so many rows, is to be shared.
func (r *Ranges) Large(began time.Time, rows int64) bool {
	return rows >= minRangeRows && time.Since(began) > r.alone
}

// Enter waits for a slot in which to read a range.
func (r *Ranges) Enter(ctx context.Context) (leave func(), err error) {
	select {
	case r.slots <- struct{}{}:
		return func() { <-r.slots }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// TurnBegan returns when this replica first came to read at a barrier, so that a range which arrives late does not prolong the turn.
func (r *Ranges) TurnBegan(barrier time.Time) time.Time {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !barrier.Equal(r.barrier) {
		r.barrier, r.turnBegan = barrier, time.Now()
	}
	return r.turnBegan
}

// Measure divides the rows after a position into ranges, each about as large as what has been read
// so far or larger. If the table cannot be measured, that costs only speed: there is then one range.
func (r *Ranges) Measure(ctx context.Context, p *tableplan.Plan, pos state.Position) []state.KeyRange {
	if p == nil { // the table was gone at the last look, and may be back
		return []state.KeyRange{{}}
	}
	var keys [][]byte
	highest, cat := int64(math.MinInt64), p.Table.Catalog
	open := Request{Tag: "spez-sample", Priority: cat.Priority}.Query(p.Query().AfterKey(pos.Key).Sample(sampleKeys))
	err := Rows(ctx, cat.Client.Single(), open, sampleTimeout, func(row *spanner.Row) error {
		var hash int64
		err := row.Column(row.Size()-1, &hash)
		keys, highest = append(keys, p.AppendKey(nil, p.RowOf(Values(nil, row)))), max(highest, hash)
		return err
	})
	if err != nil {
		if ctx.Err() == nil {
			r.log.WarnContext(ctx, "could not measure a table, so one replica reads it", "table", p.Table.Name, "error", err)
		}
		return []state.KeyRange{{}}
	}
	most := int64(maxRanges)
	if p.Table.InCommitOrder && !p.Table.Streaming {
		most = 1
	}
	return divide(keys, highest, pos.Read, most)
}

// divide makes ranges of a sample in key order. Hashes are spread evenly, so the
// highest of the lowest ones tells what share of the rows the sample is.
func divide(keys [][]byte, highest, read, most int64) []state.KeyRange {
	rows := int64(len(keys))
	if rows == sampleKeys {
		rows = int64((sampleKeys - 1) / ((float64(highest) - math.MinInt64 + 1) / (1 << 64)))
	}
	ranges := make([]state.KeyRange, min(max(rows/max(read, minRangeRows), 1), most))
	for i := range ranges {
		if ranges[i] = (state.KeyRange{Rows: rows / int64(len(ranges)), Total: read + rows}); i < len(ranges)-1 {
			ranges[i].Last = keys[(i+1)*len(keys)/len(ranges)-1]
		}
	}
	return ranges
}
