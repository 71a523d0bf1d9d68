package store

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/state"
)

// Tx is a read-write transaction on a feed's state. Its reads do not see its
// own writes, and a later write to a row replaces an earlier one.
type Tx struct {
	reader
	writes []*spanner.Mutation
	err    error
}

// open reads the feed's row for a transaction that may change it, and migrates one of an older format.
func (tx *Tx) open(ctx context.Context, history bool) (*state.View, error) {
	v, older, err := tx.feedRow(ctx, history)
	if err == nil && older {
		tx.migrate(v)
	}
	return v, err
}

// Write adds mutations of the caller's to the commit.
func (tx *Tx) Write(mutations ...*spanner.Mutation) { tx.writes = append(tx.writes, mutations...) }

// put writes a whole row, whose first column is the feed.
func (tx *Tx) put(t table, values ...any) {
	tx.Write(spanner.InsertOrUpdate(t.name, t.names(), append([]any{tx.feed}, values...)))
}

// set writes one column of the feed's row, which must exist.
func (tx *Tx) set(column string, value any) {
	tx.Write(spanner.Update(feeds.name, []string{"feed", column}, []any{tx.feed, value}))
}

func (tx *Tx) text(data []byte, err error) string {
	tx.err = errors.Join(tx.err, err)
	return string(data)
}

func nullTime(t time.Time) spanner.NullTime { return spanner.NullTime{Time: t, Valid: !t.IsZero()} }

// Apply writes a change.
func (tx *Tx) Apply(c state.Change) {
	if c.Feed != nil {
		source := tx.text(json.Marshal(c.Feed))
		tx.Write(spanner.InsertOrUpdate(feeds.name, feeds.names()[:3], []any{tx.feed, int64(format), source}))
	}
	if c.Bindings != nil {
		tx.set("bindings", tx.text(json.Marshal(c.Bindings)))
	}
	if !c.Wanted.IsZero() {
		tx.set("wanted_at", c.Wanted)
	}
	for table, h := range c.History {
		tx.put(histories, table, tx.text(json.Marshal(h)))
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
func (tx *Tx) Renew(r state.Replica) {
	// Rounding up keeps the stored lease no shorter than its owner believes.
	millis := (r.Lease + time.Millisecond - 1).Milliseconds()
	shaping, health := tx.text(json.Marshal(r.Shaping)), tx.text(json.Marshal(r.Health))
	tx.put(replicas, r.ID, r.Scope, spanner.CommitTimestamp, millis, shaping, health)
}

// DeleteReplica ends a lease.
func (tx *Tx) DeleteReplica(id string) {
	tx.Write(spanner.Delete(replicas.name, spanner.Key{tx.feed, id}))
}

// PutUnit writes a unit.
func (tx *Tx) PutUnit(u state.Unit) {
	tx.put(units, string(u.Kind), u.Table, u.Part, u.Owner, u.Token, u.Seq, tx.text(json.Marshal(u.Position)))
}
