package state

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"time"
)

// FanOut is the kind of unit that sends the many documents which one changed row is in, so that its
// partition can go on. Its watermark stays before the change until all of them are sent.
const FanOut Kind = "fan-out"

// Cause is the change that a [FanOut] unit works off.
type Cause struct {
	// Path names a join, and Values are those that the changed row has in its columns.
	Path   string `json:"path"`
	Values []byte `json:"values"`
	// Again, if set, is just before a later change with the same values. It takes one more round, and
	// not a new start, or the last documents of a row that keeps changing would never be reached.
	Again time.Time `json:"again,omitzero"`
}

// AddFanOut decides to have a table's documents sent for a change that was committed after a time.
func AddFanOut(table string, cause Cause, after time.Time) func(*View) (Change, error) {
	id := UnitID{Kind: FanOut, Table: table, Part: fmt.Sprintf("%.8x", sha256.Sum256(append([]byte(cause.Path), cause.Values...)))}
	return func(v *View) (Change, error) {
		u, exists := v.Unit(id)
		switch {
		case !slices.Contains(v.StreamTables(), table):
			return Change{}, nil
		case !exists:
			u = Unit{UnitID: id, Position: Position{Time: after, FanOut: &cause}}
		case u.Position.FanOut.Again.IsZero() || after.Before(u.Position.FanOut.Again):
			again := cause
			again.Again, u.Position.FanOut = after, &again
			if after.Before(u.Position.Time) {
				u.Position.Time = after
			}
		default:
			return Change{}, nil // the round that is still to begin will see this change too
		}
		return Change{Reset: []Unit{u}}, nil
	}
}

// FinishFanOut ends a round, and begins the next if one is wanted.
func FinishFanOut() Handover {
	return Handover{Decide: func(self Unit, _ []Unit) Change {
		cause := *self.Position.FanOut
		if cause.Again.IsZero() {
			return Change{Delete: []UnitID{self.UnitID}}
		}
		self.Position = Position{Time: cause.Again, FanOut: &Cause{Path: cause.Path, Values: cause.Values}}
		return Change{Reset: []Unit{self}}
	}}
}

// FanOuts counts the units of that kind.
func (v *View) FanOuts() (n int) {
	for _, u := range v.Units {
		if u.Kind == FanOut {
			n++
		}
	}
	return n
}

// Document says what a table's documents are made of.
type Document struct {
	// Digest is empty if the table embeds nothing. Seen is when it was found to hold.
	Digest string    `json:"digest,omitempty"`
	Seen   time.Time `json:"seen,omitzero"`
	// Replaced is set if the feed sent the table in another form until then.
	Replaced bool `json:"replaced,omitempty"`
}

// Redocument notes what the tables' documents are made of, as was seen at a time. Those that
// the feed has sent in another form get a resync.
func (s Settings) Redocument(v *View, digests map[string]string, seen time.Time) (c Change) {
	var changed []string
	for _, id := range s.IDs() {
		digest, planned := digests[id]
		if stored := v.History[id].Document; !planned || digest == stored.Digest || !seen.After(stored.Seen) {
			continue
		}
		replaced := slices.Contains(v.StreamTables(), id)
		c.editHistory(v, id, func(h History) History {
			h.Document = Document{Digest: digest, Seen: seen, Replaced: replaced}
			return h
		})
		if replaced {
			changed = append(changed, id)
		}
	}
	c.resync(v, s, changed, "its documents have other embeds or columns now")
	return c
}
