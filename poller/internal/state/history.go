package state

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// maxGaps bounds a table's history. Further gaps widen the last.
const maxGaps = 20

// History is what a feed remembers of one table's schema, since Spanner forgets
// old versions within the hour. Its slices and maps are never changed in place.
type History struct {
	// Name keeps the table's spelling, for when it is gone and for readers that have no settings.
	Name string `json:"name,omitempty"`
	// Checked is when the last version of the schema that was looked at took effect.
	Checked time.Time `json:"checked,omitzero"`
	// Restarted, if set, is the time from which versions are looked at. A rewind has skipped the earlier ones.
	Restarted time.Time `json:"restarted,omitzero"`
	// Unwatched gives the reasons why, in that version, changes could pass unseen.
	Unwatched []string `json:"blind,omitempty"`
	// Gaps stay until an operator closes them.
	Gaps    []Gap   `json:"gaps,omitempty"`
	Columns Columns `json:"columns,omitempty"`
	Resync  Resync  `json:"resync,omitzero"`
	// Resent is when some of the table's rows were last read to be sent to a copy again.
	Resent time.Time `json:"resent,omitzero"`
	// Resending is set from a request for the rows that meet a condition, until Resent is after the last of them.
	Resending bool `json:"resending,omitempty"`
	// Document is set if the table's events are documents, or ever were.
	Document Document `json:"document,omitzero"`
	// Accounted is kept for a scanned table whose rows expire. What was committed up to
	// then has been read, or is in a gap, or is from before the feed.
	Accounted time.Time `json:"accounted,omitzero"`
	// Removed is when an operator took the table out of the feed, until it is let in again.
	Removed time.Time `json:"removed,omitzero"`
	// Outline is only for people to read.
	Outline Outline `json:"outline,omitzero"`
}

// Outline is how a table was last set to be captured.
type Outline struct {
	// Poll is a scan's pause, which is no part of its lag.
	Poll time.Duration `json:"poll,omitempty"`
	// Schema names the schema of its events, which have these Fields.
	Schema string  `json:"schema,omitempty"`
	Fields []Field `json:"fields,omitempty"`
}

// Field is a column that is sent.
type Field struct {
	Name     string `json:"name"`
	Type     string `json:"type"`
	Nullable bool   `json:"nullable,omitempty"`
	Key      bool   `json:"key,omitempty"`
}

// Gap is a span in which a table's changes may have been missed.
type Gap struct {
	From time.Time `json:"from"`
	// To is zero while the cause lasts.
	To     time.Time `json:"to,omitzero"`
	Reason string    `json:"reason"`
	// Unsure marks a gap in which Spez cannot tell whether anything was missed.
	Unsure bool `json:"unsure,omitempty"`
}

func (g Gap) closed() bool { return !g.To.IsZero() }

// GapFix says what to do about a gap.
const GapFix = "once the cause is mended, run `spez gaps resend TABLE` to send the table's present rows, " +
	"or `spez gaps dismiss TABLE` to accept the loss"

// Describe words the gap for an operator.
func (g Gap) Describe(table string) string {
	from, to := "its beginning", "now"
	if !g.From.IsZero() {
		from = g.From.UTC().Format(time.RFC3339Nano)
	}
	if g.closed() {
		to = g.To.UTC().Format(time.RFC3339Nano)
	}
	return fmt.Sprintf("the feed may have missed changes to %s from %s to %s, because %s", table, from, to, g.Reason)
}

// Observation is what one version of the schema meant for a table.
type Observation struct {
	// At is when the version was first known to hold. It took effect after From.
	From, At  time.Time
	Unwatched []string
	// Expired is set if Spanner no longer has the versions just before this one.
	Expired bool
	// Lacks has the withheld columns that the version is without, by lower-case name.
	Lacks []string
}

// Observe returns the history after further versions. A reason that was there at
// the first look is how the feed was set up, and opens no gap.
func (h History) Observe(versions ...Observation) History {
	for _, o := range versions {
		h = h.observe(o)
	}
	return h
}

func (h History) observe(o Observation) History {
	if !o.At.After(h.Checked) {
		return h
	}
	if !h.Checked.IsZero() {
		h.Gaps = slices.Clone(h.Gaps)
		for i, g := range h.Gaps {
			if !g.closed() && !slices.Contains(o.Unwatched, g.Reason) {
				h.Gaps[i].To = o.At
			}
		}
		if o.Expired {
			h = h.withGap(Gap{From: h.Checked, To: o.At, Unsure: true, Reason: "the schema changed " +
				"while no replica was looking, " +
				"and Spanner no longer has the versions that would tell how (a longer version_retention_period keeps them)"})
		}
		for _, reason := range without(o.Unwatched, h.Unwatched...) {
			h = h.withGap(Gap{From: Later(o.From, h.Checked), Reason: reason})
		}
	}
	for _, name := range o.Lacks { // a later look may find another column of that name
		if c := h.Columns[name]; c.Withheld && !c.Dropped {
			c.WithheldUntil, h.Columns = Later(c.WithheldUntil, o.At), maps.Clone(h.Columns)
			h.Columns[name] = c
		}
	}
	h.Checked, h.Unwatched = o.At, o.Unwatched
	return h
}

func (h History) withGap(g Gap) History {
	if h.Gaps = slices.Clone(h.Gaps); len(h.Gaps) == maxGaps {
		last := h.Gaps[maxGaps-1]
		h.Gaps, g.From, g.Unsure = h.Gaps[:maxGaps-1], last.From, g.Unsure && last.Unsure
	}
	h.Gaps = append(h.Gaps, g)
	return h
}

// restarted returns the history of a table whose next look is to be a first one, as of a time.
func (h History) restarted(at time.Time) History {
	h.Checked, h.Unwatched, h.Restarted = time.Time{}, nil, at
	return h
}

// Columns holds every column that a feed has seen in a table, by lower-case name.
type Columns map[string]Column

// Column is what a feed remembers of a column.
type Column struct {
	// Withheld is set if events lacked it when it was last seen.
	Withheld bool `json:"withheld,omitempty"`
	// Dropped is set once a withheld column has been seen gone, until its name is seen again.
	Dropped bool `json:"dropped,omitempty"`
	// WithheldUntil is when that was. The values up to then stay out, whatever a later column of the name is.
	WithheldUntil time.Time `json:"withheld_until,omitzero"`
	// Added is when it was first seen, or zero if it was there at the first look.
	Added time.Time `json:"added,omitzero"`
}

// Get finds a column however it is spelled.
func (c Columns) Get(name string) (Column, bool) {
	column, ok := c[strings.ToLower(name)]
	return column, ok
}

// Look is what was seen of a table's columns at a time.
type Look struct {
	At time.Time
	// Sent has each column that the table had, and whether events have it.
	Sent map[string]bool
	// Unmatched are the other names that the settings list, and whether they exclude them.
	Unmatched map[string]bool
	// Unsure is set if other replicas may have other settings, or later ones. No column then ceases to be withheld.
	Unsure bool
}

// With returns c after a look at the table, and the columns that start to be sent.
func (c Columns) With(l Look, now time.Time) (after Columns, started []string) {
	after = Columns{}
	maps.Copy(after, c)
	for name, excluded := range l.Unmatched {
		column, _ := c.Get(name)
		column.Withheld = column.Withheld || excluded
		after[strings.ToLower(name)] = column
	}
	present := Columns{}
	for name, isSent := range l.Sent {
		column, known := c.Get(name)
		if len(c) > 0 && !known {
			column.Added = now
		}
		if isSent && column.Withheld && l.Unsure {
			present[strings.ToLower(name)] = column
			continue
		}
		if len(c) > 0 && isSent && (!known || column.Withheld) {
			started = append(started, name)
		}
		column.Withheld, column.Dropped = !isSent, false
		present[strings.ToLower(name)] = column
	}
	for name, column := range after {
		if _, exists := present[name]; !exists && column.Withheld && !column.Dropped {
			column.Dropped, column.WithheldUntil = true, Later(column.WithheldUntil, l.At)
			after[name] = column
		}
	}
	maps.Copy(after, present)
	slices.Sort(started)
	return after, started
}
