package config

import (
	"cmp"
	"slices"

	"github.com/spez/spez/poller/copysink"
)

// IsCopy reports whether the table's sink holds its present rows, and not its events.
func (t Table) IsCopy() bool { return t.Sink == Postgres || t.Sink == BigQuery || t.Sink == Search }

// applyCopyDefaults gives a feed with a copy its change stream and its snapshot, as the poller
// does once it has the sinks. The commands that make no sink must see the same feed.
func (s *Settings) applyCopyDefaults() {
	if !slices.ContainsFunc(s.Tables, Table.IsCopy) {
		return
	}
	s.ChangeStream = cmp.Or(s.ChangeStream, copysink.Stream(s.FeedName))
	s.Snapshot = s.Snapshot || !slices.ContainsFunc(s.Tables, func(t Table) bool { return !t.IsCopy() })
}
