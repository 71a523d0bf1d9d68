package capture

import (
	"slices"
	"sync"

	"github.com/spez/spez/poller/internal/state"
)

// totals gives a backfill's positions their table's size once its reader has come to the end. A table
// that fits into the buffer is read too soon to be measured, however long its rows then take to send.
type totals struct {
	// table is the unit's, or empty for a snapshot.
	table string

	mu     sync.Mutex
	pushed state.Position
	rows   map[string]int64
}

// reading returns the table whose existing rows a position is among, or "".
func (t *totals) reading(p state.Position) string {
	if len(p.Tables) > 0 {
		return p.Tables[0]
	} else if p.Backfill || p.Range != nil {
		return t.table
	}
	return ""
}

// push notes the next chunk's rows and position.
func (t *totals) push(rows int, next state.Position) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if table := t.reading(t.pushed); table != "" && table != t.reading(next) && !slices.Contains(next.Tables, table) {
		t.rows[table] = t.pushed.Read + int64(rows)
	}
	t.pushed = next
}

// end notes that a range which was never cut has been read through.
func (t *totals) end() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.pushed.Range; r != nil && !r.Cutting && r.Total == 0 {
		t.rows[t.table] = t.pushed.Read
	}
}

// in returns a position with its table's total, if that is known.
func (t *totals) in(p state.Position) state.Position {
	t.mu.Lock()
	defer t.mu.Unlock()
	if rows := t.rows[t.reading(p)]; rows > 0 {
		p.Total = rows
	}
	return p
}
