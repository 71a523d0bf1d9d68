// Package claim decides which messages a receiver takes. It has no I/O, clock or goroutine.
package claim

import (
	"cmp"
	"strings"
	"time"
)

// State is a row's stored state. It leads the index that receivers read, so what is not due costs them nothing.
type State string

// The states of a message.
const (
	Ready   State = "ready"   // due since ChangedAt, a commit time, so no host's clock matters
	Waiting State = "waiting" // due at DueAt
	Claimed State = "claimed" // held by the receiver that knows its claim, and due again at DueAt
	Parked  State = "parked"  // due, but behind another message of its group
	InLane  State = "queued"  // due, in the lane whose ID is its Shard
	Dead    State = "dead"    // DueAt repeats SentAt, which lists dead letters in the order sent
)

// The states of other rows. They sort before those of messages, so one read finds both.
const (
	Notice    State = "_changed"  // changes whenever receivers must read the controls and check their claims
	Incoming  State = "_incoming" // sent by SQL, which cannot work out a message's primary key
	Bell      State = "_lane"     // a lane has had a message since it was last seen empty, at ChangedAt
	Scheduled State = "_schedule" // a schedule, due at DueAt
	KeptKey   State = "_taken"    // the key of an acknowledged message, kept until DueAt
)

// IsMessage reports whether rows in this state are messages.
func (s State) IsMessage() bool { return !strings.HasPrefix(string(s), "_") }

// Timed reports whether rows in this state fall due at their DueAt.
func (s State) Timed() bool { return s == Waiting || s == Claimed || s == Scheduled || s == KeptKey }

// Untimed is the DueAt of rows that are due at once. As it is the same for all, the index orders them by ChangedAt.
var Untimed = time.Unix(0, 0).UTC()

// MaxBatch is the most messages that one of the queue's own transactions takes on. With its index entries
// none costs over 40 of a commit's 80,000 cells, and each may wake one other.
const MaxBatch = 1000

// MaxClaim is the most messages that one claim takes, in transactions that go side by side.
const MaxClaim = 8 * MaxBatch

// Entry is what the indexes hold of a row.
type Entry struct {
	Key, GroupID                     string
	State                            State
	Hash, Shard, Seq, Size, Attempts int64
	SentAt, DueAt, ChangedAt         time.Time
	// IsHead says that the message is known to lead its group. False proves nothing.
	IsHead bool
}

// Is reports whether e is the pending message that was seen earlier. The key alone does not tell,
// since it is free again once a message has left.
func (e *Entry) Is(seen *Entry) bool {
	return e.Key == seen.Key && e.SentAt.Equal(seen.SentAt) && e.State != Dead
}

// Due reports whether the row's time has come.
func (e *Entry) Due(now time.Time) bool {
	return e.State != Dead && (!e.State.Timed() || !e.DueAt.After(now))
}

// DueSince returns when the row falls due, or fell due.
func (e *Entry) DueSince() time.Time {
	if e.DueAt.After(Untimed) {
		return e.DueAt
	}
	return e.ChangedAt
}

// SendOrder is the order of a group.
func SendOrder(a, b *Entry) int {
	return cmp.Or(a.SentAt.Compare(b.SentAt), cmp.Compare(a.Seq, b.Seq))
}

// DueOrder puts the longest due first. Within one state and shard it is the order of the index.
func DueOrder(a, b *Entry) int {
	return cmp.Or(a.DueSince().Compare(b.DueSince()), a.ChangedAt.Compare(b.ChangedAt),
		cmp.Compare(a.Seq, b.Seq), cmp.Compare(a.Hash, b.Hash))
}

// Fitting returns how many leading entries stay within a count and a size. One always does.
func Fitting(entries []*Entry, count int, bytes int64) int {
	for i, e := range entries {
		bytes -= e.Size
		if i == count || bytes < 0 && i > 0 {
			return i
		}
	}
	return len(entries)
}
