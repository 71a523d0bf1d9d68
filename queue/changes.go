package queue

import (
	"context"
	"runtime"
	"strings"
	"sync"
	"weak"

	"cloud.google.com/go/spanner"
)

// txChanges is what one transaction has done to one queue so far. A transaction cannot read its own
// mutations, so without this an ack would delete the message that has just replaced its own.
//
// Only calls that have read are noted. A plain send cannot undo another call unseen, since a clash fails its commit.
type txChanges struct {
	mu sync.Mutex
	// rows has what is now under each key that was touched, which may be nil.
	rows map[string]*row
	// left counts the stored messages that have left each group.
	left     map[string]int
	controls *controls
}

type txQueue struct {
	tx    weak.Pointer[spanner.ReadWriteTransaction]
	table string
}

// allChanges is global because the calls need not share a Queue. An entry goes with its transaction.
var allChanges sync.Map

func (t table) changes(tx *spanner.ReadWriteTransaction) *txChanges {
	key := txQueue{weak.Make(tx), strings.ToLower(t.name)}
	c, found := allChanges.LoadOrStore(key, &txChanges{rows: map[string]*row{}, left: map[string]int{}})
	if !found {
		runtime.AddCleanup(tx, func(key txQueue) { allChanges.Delete(key) }, key)
	}
	return c.(*txChanges)
}

// put notes that now takes the place of old. Either may be nil.
func (c *txChanges) put(key string, old, now *row) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, touched := c.rows[key]; !touched && old != nil {
		c.left[old.groupID]++
	}
	c.rows[key] = now
}

func (c *txChanges) touched(key string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, touched := c.rows[key]
	return touched
}

func (c *txChanges) leftGroup(id string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.left[id]
}

// current is [table.get], and shows the transaction's own changes.
func (t table) current(ctx context.Context, tx *spanner.ReadWriteTransaction, wanted []*row, columns []string) (map[string]*row, error) {
	rows, err := t.get(ctx, tx, wanted, columns, spanner.ReadOptions{})
	if err != nil || len(wanted) == 0 {
		return nil, err
	}
	c := t.changes(tx)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, w := range wanted {
		if now, touched := c.rows[w.key]; touched && now == nil {
			delete(rows, w.key)
		} else if touched {
			rows[w.key] = now
		}
	}
	return rows, nil
}
