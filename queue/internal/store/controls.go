package store

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Controls is a row of the table of controls.
type Controls struct {
	Scope    string
	PausedAt time.Time // zero while the queue runs
	Keep     time.Duration
	claim.Limit
}

// noticeKey is the primary key of the row in the state [claim.Notice]. No message has the empty key.
var noticeKey = spanner.Key{2, ""}

// Controls returns the queue's controls.
func (r Reader) Controls(ctx context.Context) (c Controls, err error) {
	q := query{table: r.controls, keys: spanner.Key{""}, columns: namesOf(controlsColumns), tag: "controls", exclusive: true}
	_, err = r.each(ctx, q, func(src *spanner.Row) error {
		return src.Columns(&c.Scope, &c.PausedAt, &c.Keep, &c.InFlight, &c.Rate, &c.Per, &c.Spent)
	})
	return c, err
}

// Controls locks the controls, and returns them after the transaction's own changes.
func (tx *Tx) Controls(ctx context.Context) (Controls, error) {
	if c, written := tx.earlier.newControls[""]; written {
		return c, nil
	}
	return tx.Reader.Controls(ctx)
}

// PutControls stores controls, and tells the receivers.
func (tx *Tx) PutControls(c Controls) {
	values := []any{c.Scope, c.PausedAt, c.Keep, c.InFlight, c.Rate, c.Per, c.Spent}
	tx.write(spanner.InsertOrUpdate(tx.controls, namesOf(controlsColumns), values))
	tx.newControls[c.Scope] = c
	tx.notify = true
}

// Spend stores that a claim has been made under a limit. The write also makes such claims take turns.
func (tx *Tx) Spend(c Controls) {
	tx.write(spanner.Update(tx.controls, []string{"scope", "rate_spent_until"}, []any{c.Scope, c.Spent}))
}

// Held counts the messages under a lease, up to a limit. It takes no locks, and yet is safe to claim by while
// the controls are locked: no other claim can then commit, and all else only lowers the count.
func (s *Store) Held(ctx context.Context, now time.Time, limit int) (n int, err error) {
	if limit == 0 {
		return 0, nil
	}
	var ranges []spanner.KeySet
	for _, section := range sectionsOf(claim.Claimed) {
		ranges = append(ranges, section.between(now, Never))
	}
	q := query{index: s.byState, keys: spanner.KeySets(ranges...), columns: []string{"seq"}, limit: limit, tag: "controls"}
	rows, _, err := s.Latest().rows(ctx, q)
	return len(rows), err
}
