package state

import "time"

// Reject records a change that the sink can never take.
type Reject struct {
	// Table is the table's folded name, and ID the event's.
	Table, ID string
	// Key is the row's key as package rowkey encodes it, and KeyText for people.
	Key        []byte
	KeyText    string
	CommitTime time.Time
	Reason     string
}
