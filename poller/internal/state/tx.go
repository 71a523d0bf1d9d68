package state

import (
	"encoding/json"
	"errors"
	"time"

	"cloud.google.com/go/spanner"
)

// Tx is a read-write transaction on a feed's state. Its reads do not see its
// own writes, and a later write to a row replaces an earlier one.
type Tx struct {
	reader
	writes []*spanner.Mutation
	err    error
}

// Write adds mutations of the caller's to the commit.
func (tx *Tx) Write(mutations ...*spanner.Mutation) { tx.writes = append(tx.writes, mutations...) }

func (tx *Tx) put(t table, values ...any) {
	tx.Write(spanner.InsertOrUpdate(t.name, t.columns, append([]any{tx.feed}, values...)))
}

func (tx *Tx) text(data []byte, err error) string {
	tx.err = errors.Join(tx.err, err)
	return string(data)
}

// Apply writes a change.
func (tx *Tx) Apply(c Change) {
	put := func(suffix, text string) {
		tx.Write(spanner.InsertOrUpdate(feeds.name, feeds.columns, []any{tx.feed + suffix, int64(firstFormat), text}))
	}
	if c.Feed != nil {
		put("", tx.text(json.Marshal(c.Feed)))
	}
	if c.Format != 0 {
		tx.Write(spanner.Update(feeds.name, feeds.columns[:2], []any{tx.feed, c.Format}))
	}
	if c.Ties != nil {
		put(tiesSuffix, tx.text(json.Marshal(c.Ties)))
	}
	if !c.Wanted.IsZero() {
		put(wantedSuffix, tx.text(json.Marshal(c.Wanted)))
	}
	for table, h := range c.History {
		put(historySuffix+table, tx.text(json.Marshal(h)))
	}
	for _, id := range c.Delete {
		tx.Write(spanner.Delete(units.name, tx.unitKey(id)))
	}
	for _, u := range c.Reset {
		u.Fence()
		tx.PutUnit(u)
	}
}

// Renew starts a replica's lease anew at the commit's time.
func (tx *Tx) Renew(r Replica) {
	// Rounding up keeps the stored lease no shorter than its owner believes.
	tx.put(replicas, r.ID, r.Scope, spanner.CommitTimestamp, (r.Lease + time.Millisecond - 1).Milliseconds())
}

// DeleteReplica ends a lease, and forgets the health that went with it.
func (tx *Tx) DeleteReplica(id string) {
	tx.Write(spanner.Delete(replicas.name, spanner.Key{tx.feed, id}))
	tx.DeleteHealth(id)
}

// PutUnit writes a unit.
func (tx *Tx) PutUnit(u Unit) {
	tx.put(units, string(u.Kind), u.Table, u.Part, u.Owner, u.Token, u.Seq, tx.text(json.Marshal(u.Position)))
}
