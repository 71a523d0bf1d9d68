package state

import "github.com/spez/spez/poller/internal/problem"

// Health is what a replica says of its work, in each commit that renews its lease. It holds no row data.
type Health struct {
	// Stopping is set once the run is ending, and Paused once the replica has seen that the feed is paused.
	Stopping bool `json:"stopping,omitempty"`
	Paused   bool `json:"paused,omitempty"`
	// Omitted are the feed's scanned tables that the replica is not set, or not able, to capture.
	Omitted []string `json:"omitted,omitempty"`
	// Unmoved are the tables with a unit that the replica has taken and not yet moved on. "" stands for a stream's.
	Unmoved []string `json:"unmoved,omitempty"`
	// Rates has the tables from which rows have lately been read.
	Rates map[string]Rate `json:"rates,omitempty"`
	// Problems go on. Past has each table's last failure, whose time is its Since.
	Problems []problem.Problem `json:"problems,omitempty"`
	Past     []problem.Problem `json:"past,omitempty"`
}

// Rate is in rows a second.
type Rate struct {
	Sent    float64 `json:"sent,omitempty"`
	Dropped float64 `json:"dropped,omitempty"`
}
