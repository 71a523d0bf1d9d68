package state

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/spez/spez/poller/internal/problem"
)

// Binding is what a table's rows have so far been sent to and shaped by. A consumer relies on it, so
// settings that differ are refused or made good, and never just take its place.
type Binding struct {
	// Destination names where the events go, if the sink has a name. Identity tells that place from all
	// others, if the sink has given one, and then it alone counts.
	Destination string `json:"destination,omitempty"`
	Identity    string `json:"identity,omitempty"`
	// Copy is set if the destination holds the table's present rows, and so always needs a snapshot.
	Copy bool `json:"copy,omitempty"`
	// HashKey is the ID of the key under which the Hashed columns are sent. They are in lower case.
	HashKey string   `json:"hash_key,omitempty"`
	Hashed  []string `json:"hashed,omitempty"`
	// Unhashed are the columns that an operator has just let leave them. Replicas that still hash one stop, since
	// they would bind it again.
	Unhashed []string `json:"unhashed,omitempty"`
	// Shaping is a digest of how rows are filtered, hashed and routed, and is empty if they are not.
	Shaping string `json:"shaping,omitempty"`
	// Filter is the filter's text.
	Filter string `json:"filter,omitempty"`
	// Former are earlier filters, under which the consumer holds rows until the table's resync has ended.
	Former []string `json:"former,omitempty"`
	// DigestOnly is set if Hashed and Filter were not stored, and Shaping alone stands for them.
	DigestOnly bool `json:"digest_only,omitempty"`
}

// unknownFilter stands among former filters for one whose text was not stored. Nothing parses it.
const unknownFilter = "(unknown"

// moved reports whether the table would go to another destination than it is bound to.
func (t Table) moved(b Binding) bool {
	if t.Identity != "" && b.Identity != "" {
		return t.Identity != b.Identity
	}
	return t.Destination != "" && b.Destination != "" && t.Destination != b.Destination
}

// rekeyed reports whether the table was hashed under another key, or now has none.
func (t Table) rekeyed(b Binding) bool { return b.HashKey != "" && b.HashKey != t.HashKey }

// exposed names the columns that were hashed, and are not by these settings.
func (t Table) exposed(b Binding) []string {
	if b.DigestOnly && b.HashKey != "" && b.Shaping != t.Shaping {
		return []string{"some columns"}
	}
	return without(b.Hashed, t.Hashed...)
}

// needsConsent reports whether only an operator may bind the table to these settings.
func (t Table) needsConsent(b Binding) bool {
	return t.moved(b) || t.rekeyed(b) || len(t.exposed(b))+len(within(b.Unhashed, t.Hashed)) > 0
}

// checkBindings refuses settings that would leave a destination behind, or show what was hashed.
func (s Settings) checkBindings(v *View) error {
	for _, t := range s.Tables {
		switch b := v.Bindings[t.ID]; {
		case t.moved(b):
			from, to := b.Destination, t.Destination
			if from == to {
				from, to = b.Identity, t.Identity
			}
			return problem.Fatal(
				"choose another feedName to send to both, or run `spez switch-sink` to move the feed for good",
				"feed %s sends table %s to %s, which would never get the rows that these settings send to %s",
				s.Name, t.ID, from, to)
		case t.rekeyed(b):
			return problem.Fatal("restore hashKey and hashColumns, "+
				"or run `spez switch-sink` to accept that equal values no longer give equal hashes",
				"feed %s has hashed columns of table %s with a key that these settings do not use", s.Name, t.ID)
		case len(t.exposed(b)) > 0:
			return problem.Fatal("restore hashColumns, or run `spez switch-sink` to accept that",
				"feed %s has hashed %s of table %s, which these settings may send in the clear",
				s.Name, strings.Join(t.exposed(b), ", "), t.ID)
		case len(within(b.Unhashed, t.Hashed)) > 0:
			return problem.Fatal("deploy the settings that it was run with, or run it again with these",
				"`spez switch-sink` has ended the hashing of %s of table %s", strings.Join(b.Unhashed, ", "), t.ID)
		}
	}
	return nil
}

// refiltered reports whether the table has been sent under another filter than it has now.
func (t Table) refiltered(v *View) bool {
	b, bound := v.Bindings[t.ID]
	if _, read := v.Watermark(t.ID); !bound || !read || t.Outbox {
		return false
	}
	if b.Destination == "" && t.Destination != "" { // it has been out of the feed, and this consumer may be new
		return false
	}
	if b.DigestOnly {
		return b.Shaping != t.Shaping
	}
	return b.Filter != t.Filter
}

// FormerFilters returns the filters other than the table's own under which its consumer may hold rows.
// An empty one matched every row. A scan has none, since it sends no deletes. Nor has a copy,
// which its resync sweeps, or a table whose filter now matches all.
func (s Settings) FormerFilters(v *View, t Table) []string {
	if s.Stream == "" || t.Filter == "" || t.Copy {
		return nil
	}
	b := v.Bindings[t.ID]
	switch {
	case t.refiltered(v) && b.DigestOnly:
		return append(slices.Clone(b.Former), unknownFilter)
	case t.refiltered(v):
		return append(without(b.Former, t.Filter, b.Filter), b.Filter)
	case v.Backfilling(t.ID):
		return b.Former
	}
	return nil
}

// Outdated reports whether the state asks for other former filters than the settings have.
func (s Settings) Outdated(v *View) bool {
	return slices.ContainsFunc(s.Tables, func(t Table) bool { return !slices.Equal(t.Former, s.FormerFilters(v, t)) })
}

// bind binds the tables to their settings, and makes good a changed filter. A stream's table gets a resync,
// which also deletes the rows that only a former filter matched. A scan's gets a gap.
func (s Settings) bind(v *View, tables []Table) (c Change) {
	var refiltered []string
	for _, t := range tables {
		old, bound := v.Bindings[t.ID]
		b := t.Binding
		b.Destination, b.Identity = cmp.Or(b.Destination, old.Destination), cmp.Or(b.Identity, old.Identity)
		if !slices.Equal(t.Former, s.FormerFilters(v, t)) {
			continue // its plan would miss deletes, and the settings are [Settings.Outdated]
		}
		if !bound || !reflect.DeepEqual(b, old) {
			c.editBinding(v, t.ID, b)
		}
		if !t.refiltered(v) {
			continue
		}
		if s.Stream == "" {
			c.addGap(v, t.ID, Gap{To: v.Time, Unsure: true,
				Reason: "its filter changed, and a scan does not go back for the older rows that match now"})
			continue
		}
		refiltered = append(refiltered, t.ID)
		if t.FormerUnusable {
			c.addGap(v, t.ID, Gap{To: v.Time, Reason: "its filter changed, and the one before cannot be applied, " +
				"so the consumer may keep rows that no longer match"})
		}
	}
	c.resync(v, s, refiltered, "its filter changed")
	return c
}

func (c *Change) editBinding(v *View, table string, b Binding) {
	if c.Bindings == nil {
		c.Bindings = map[string]Binding{}
		maps.Copy(c.Bindings, v.Bindings)
	}
	c.Bindings[table] = b
}

// SwitchSink accepts the settings' destinations and hashing. Positions stay, and get new
// tokens: a replica with the old settings must not move them any further.
func (s Settings) SwitchSink(v *View) (c Change, err error) {
	var switched, resynced []string
	reason := "its hash key has changed"
	for _, t := range s.Tables {
		b := v.Bindings[t.ID]
		if !t.needsConsent(b) {
			continue
		}
		// The bounds of ranges can be read only with the key that sealed them, so their read begins again.
		restart := t.rekeyed(b) && v.hasSealedRanges(t.ID)
		switch {
		case t.Copy && t.moved(b):
			resynced, reason = append(resynced, t.ID), "its copy is another one now"
		case restart && s.Stream != "":
			resynced = append(resynced, t.ID)
		case restart:
			from, _ := v.Watermark(t.ID)
			c.restartScan(v, t, from)
		default:
			switched = append(switched, t.ID)
		}
		switch {
		case t.moved(b): // the new consumer has no row under a former filter, and must not learn of any
			b.Filter, b.Former = t.Filter, nil
		case b.DigestOnly && b.Shaping != t.Shaping:
			b.Filter = unknownFilter
		case b.DigestOnly:
			b.Filter = t.Filter
		}
		b.Destination, b.Identity, b.DigestOnly = cmp.Or(t.Destination, b.Destination), t.Identity, false
		b.HashKey, b.Hashed, b.Unhashed = t.HashKey, t.Hashed, without(b.Hashed, t.Hashed...)
		c.editBinding(v, t.ID, b)
	}
	for _, u := range v.Units {
		if slices.ContainsFunc(switched, u.Reads) {
			c.Reset = append(c.Reset, u)
		}
	}
	c.resync(v, s, resynced, reason) // this resets every unit
	return c, s.CheckSource(v)
}

// hasSealedRanges reports whether a table is being read in ranges, unless its whole key is known to be in the clear.
func (v *View) hasSealedRanges(table string) bool {
	key := slices.DeleteFunc(slices.Clone(v.History[table].Outline.Fields), func(f Field) bool { return !f.Key })
	hashed := func(f Field) bool { return slices.Contains(v.Bindings[table].Hashed, strings.ToLower(f.Name)) }
	return (len(key) == 0 || slices.ContainsFunc(key, hashed)) &&
		slices.ContainsFunc(v.Units, func(u Unit) bool { return u.Kind == Range && u.Table == table })
}

// Rivals returns the live replicas whose Shaping differs from the given one, by the table on which they differ.
func (v *View) Rivals(shaping map[string]string) map[string]Replica {
	rivals := map[string]Replica{}
	for _, r := range v.Replicas {
		if !r.LiveAt(v.Time) {
			continue
		}
		for table, theirs := range r.Shaping {
			if ours, captured := shaping[table]; captured && ours != theirs {
				rivals[table] = r
			}
		}
	}
	return rivals
}
