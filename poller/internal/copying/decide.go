package copying

import (
	"fmt"
	"slices"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/tableplan"
)

// facts is all that decides what one table of a copy needs next.
type facts struct {
	// feed and settings are this replica's, as in a record. rivals is set while another replica has other settings.
	feed, settings string
	rivals         bool

	// record is nil if the copy has none. damage is the copy's word, and lost the
	// feed's, that the rows cannot be trusted. restored says that they are those of an earlier time.
	record       *copysink.Record
	damage, lost string
	restored     bool
	// outdated is set if the copy asks for its record to be stored again.
	outdated bool

	// columns are those to send as of now, which is after the copy was inspected.
	// changed is set if the source's schema is newer than the record, and drift says why that needs a resync.
	columns []avro.Column
	now     time.Time
	changed bool
	drift   string

	// begun is set once the feed has begun a snapshot of the table, and began is when it last
	// did, if that is known. reading is set until the sink has confirmed all of it.
	begun, reading bool
	began          time.Time
	// copied is set if the feed has found a copy of the table complete before.
	copied bool
	// resent is set if rows are being sent again, or were as of a time that the copy has not reached.
	// No rewind repeats those.
	resent bool
	// gap is set while the stream misses the table's changes.
	gap bool
	// through is the time up to which the sink has confirmed all changes.
	through time.Time
}

// action is what a table needs next.
type action int

const (
	follow  action = iota // only its changes
	note                  // another record
	reshape               // another record, and the present columns
	resync                // a new snapshot
	sweep                 // the end of its resync
)

// decide returns what a table needs next, and the record that it is to have.
//
// A resync counts only if it began after the need for it was seen, which the record's Since holds. A table
// that is wrong already is first disowned, since that needs no lock and tells readers at once.
func decide(f facts) (action, copysink.Record) {
	fresh := copysink.Record{Feed: f.feed, Settings: f.settings, Columns: copysink.Tags(f.columns), Checked: f.now,
		Since: f.now}
	if f.record == nil {
		fresh.Reason = "its copy is new"
		return reshape, fresh
	}
	r := *f.record
	switch doubt := f.doubt(); {
	case r.Feed == "" && f.damage == "" && f.drift == "" && f.began.IsZero() && !f.copied:
		// It was migrated, and the feed is still where the earlier release left both. A later one is an old backup.
		fresh.Since, fresh.Reason = time.Time{}, "its copy was migrated"
		return reshape, fresh
	case r.Feed == "":
		fresh.Reason = "its copy was migrated, and is not up to date"
		return reshape, fresh
	case r.Settings == "" && (f.rivals || f.gap):
		return follow, r
	case r.Settings == "":
		fresh.Reason = r.Reason
		return reshape, fresh
	case doubt != "":
		return note, disowned(r, doubt)
	case f.drift != "":
		fresh.Reason = f.drift
		return reshape, fresh
	case f.changed:
		r.Columns, r.Checked = fresh.Columns, f.now
		return reshape, r
	case f.began.After(r.Since):
		r.Since, r.Filled = f.began, false
		return note, r
	case f.outdated:
		return note, r
	case r.Filled || !f.begun:
		return follow, r
	case f.began.Before(r.Since):
		return resync, r
	case r.Since.IsZero() && f.through.Before(r.Checked): // the earlier release wrote rows ahead of its positions
		return follow, r
	case !f.reading && !f.through.Before(r.Since):
		return sweep, r
	}
	return follow, r
}

// disowned returns the record of a table for which nobody vouches.
func disowned(r copysink.Record, reason string) copysink.Record {
	r.Settings, r.Filled, r.Reason = "", false, reason
	return r
}

// doubt says why the rows of a table with a record may be wrong as they stand.
func (f facts) doubt() string {
	switch r := f.record; {
	case f.damage != "":
		return f.damage
	case r.Settings != f.settings:
		return "its columns, filter or hashing have changed"
	case f.gap:
		return "the change stream has missed some of its changes"
	case f.lost != "":
		return f.lost
	case f.restored && (!r.Filled || !f.began.Equal(r.Since)):
		return "its copy was restored or restarted, and may lack part of a snapshot"
	case f.restored && f.resent:
		return "its copy was restored or restarted, and may lack rows that were sent again"
	case r.Filled && f.began.Before(r.Since):
		return "the feed was made anew"
	}
	return ""
}

// drift says why the source's changes of schema have given rows values that no change record has. The versions
// are the table's, from the one that the record was checked against to the present. One is nil if the table did not
// exist.
func drift(r copysink.Record, columns []avro.Column, versions []*catalog.Table, dropsColumns bool) string {
	tags := copysink.Tags(columns)
	for i, c := range columns {
		if c.Fields() != nil { // it is made of other tables, whose changes begin a resync of their own
			continue
		}
		if reason := columnDrift(c.Name, slices.Contains(r.Columns, tags[i]), versions); reason != "" {
			return fmt.Sprintf("column %s %s", c.Name, reason)
		}
	}
	if !dropsColumns && slices.ContainsFunc(r.Columns, func(tag string) bool { return !slices.Contains(tags, tag) }) {
		return "a column is no longer sent"
	}
	return ""
}

func columnDrift(name string, copied bool, versions []*catalog.Table) string {
	existed, family, expression := copied, "", ""
	for i, version := range versions {
		if version == nil {
			return "is of a table that was made anew"
		}
		c, exists := version.Column(name)
		switch {
		case !exists && existed:
			return "was dropped and added again"
		case !exists:
			continue
		case family != "" && family != tableplan.Family(c.Type):
			return "has another type"
		case family != "" && expression != c.Expression:
			return "is computed in another way"
		case !copied && i == 0:
			return "has values that the copy lacks"
		case !copied && (c.Default || c.Expression != ""):
			return "was added with a default"
		}
		existed, family, expression = true, tableplan.Family(c.Type), c.Expression
	}
	return ""
}
