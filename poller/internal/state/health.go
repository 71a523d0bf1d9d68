package state

import (
	"context"
	"encoding/json"
	"time"

	"cloud.google.com/go/spanner"
)

// healthFormat is the version of [Health]. Nothing that captures depends on health, so a
// newer one is reported as unreadable and stops no feed.
const healthFormat = 1

// Health is what a replica says of its work, in each commit that renews its lease. It holds no row data.
type Health struct {
	// Stopping is set once the run is ending, and Paused once the replica has seen that the feed is paused.
	Stopping bool `json:"stopping,omitempty"`
	Paused   bool `json:"paused,omitempty"`
	// Rates has the tables from which rows have lately been read.
	Rates map[string]Rate `json:"rates,omitempty"`
	// Troubles go on, and Past has the last of each table that has ended.
	Troubles []Trouble `json:"troubles,omitempty"`
	Past     []Trouble `json:"past,omitempty"`
	// Exit is the fault that ended the run. It outlasts the lease, until the next replica starts.
	Exit *Trouble `json:"exit,omitempty"`
	// Unreadable is set in place of all else if a newer release has written it.
	Unreadable bool `json:"-"`
}

// Rate is in rows a second.
type Rate struct {
	Sent    float64 `json:"sent,omitempty"`
	Dropped float64 `json:"dropped,omitempty"`
}

// Activity is what a [Trouble] is with.
type Activity string

// The activities.
const (
	Planning      Activity = "plan"
	Reading       Activity = "read"
	Sending       Activity = "send"
	Checkpointing Activity = "checkpoint"
)

// Trouble is a run of failures, or a call that has gone unanswered.
type Trouble struct {
	// Table is spelled as in the settings, or is empty for all tables.
	Table    string   `json:"table,omitempty"`
	Activity Activity `json:"activity"`
	// Since is when it began, by the replica's clock. For one that is past, it is the last failure.
	Since time.Time `json:"since"`
	What  string    `json:"what"`
	Fix   string    `json:"fix,omitempty"`
	// Stalled marks a call that has neither failed nor ended.
	Stalled bool `json:"stalled,omitempty"`
	// Holds is set if the stream's other tables wait for this one.
	Holds bool `json:"holds,omitempty"`
}

// healthKey names a replica's row of spez_feeds. It lies outside the keys of every feed: an earlier
// release reads all of those in its transactions, and would wait for each tick's lock.
func healthKey(feed, replica string) string { return "#health:" + feed + "#" + replica }

// withPrefix returns the keys of spez_feeds that begin with a text which ends in '#'.
func withPrefix(prefix string) spanner.KeyRange {
	return spanner.KeyRange{Start: spanner.Key{prefix}, End: spanner.Key{prefix[:len(prefix)-1] + "$"}, Kind: spanner.ClosedOpen}
}

// health returns what replicas have stored, by their IDs. An earlier release leaves it behind when it
// deletes a lapsed lease, so it means nothing without one, but for [Health.Exit].
func (r reader) health(ctx context.Context) (map[string]Health, error) {
	prefix, all := healthKey(r.feed, ""), map[string]Health{}
	return all, r.txn.ReadWithOptions(ctx, feeds.name, withPrefix(prefix), feeds.columns, readOptions).Do(func(row *spanner.Row) error {
		var key, text string
		var version int64
		var h Health
		err := row.Columns(&key, &version, &text)
		if version > healthFormat || json.Unmarshal([]byte(text), &h) != nil {
			h = Health{Unreadable: true}
		}
		all[key[len(prefix):]] = h
		return err
	})
}

// PutHealth stores a replica's health.
func (tx *Tx) PutHealth(replica string, h Health) {
	tx.Write(spanner.InsertOrUpdate(feeds.name, feeds.columns, []any{healthKey(tx.feed, replica), int64(healthFormat), tx.text(json.Marshal(h))}))
}

// DeleteHealth forgets a replica's health.
func (tx *Tx) DeleteHealth(replica string) {
	tx.Write(spanner.Delete(feeds.name, spanner.Key{healthKey(tx.feed, replica)}))
}

// LeftHealth returns the replicas that have health on record, and no lease.
func (v *View) LeftHealth() (ids []string) {
	for id := range v.Health {
		ids = append(ids, id)
	}
	for _, r := range v.Replicas {
		ids = without(ids, r.ID)
	}
	return ids
}
