package monitor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/stream"
	"github.com/spez/spez/poller/internal/tableplan"
)

// maxVersions bounds the versions of the schema that one audit walks back through.
const maxVersions = 200

// version is one version of the source's schema.
type version struct {
	// effective is when it took effect, or zero if Spanner does not say.
	effective time.Time
	tables    map[string]*catalog.Table
	stream    *catalog.Stream
}

// lacks returns those of a table's withheld columns that the version is without.
func (v version) lacks(table string, columns state.Columns) (names []string) {
	for name, c := range columns {
		if _, exists := cmp.Or(v.tables[table], &catalog.Table{}).Column(name); c.Withheld && !exists {
			names = append(names, name)
		}
	}
	return names
}

// audit returns, for each table and oldest first, what the versions of the schema that
// its history has yet to see meant for it. A change stream records nothing of the times
// when it did not watch a table, so the schema's own history is the only witness.
//
// Where Spanner does not date its schema, only the present one can be compared with the
// last, which was seen at lastLook or, if that is zero, when the history was written.
func (f *Feed) audit(ctx context.Context, view *state.View, plans []*tableplan.Plan, lastLook time.Time) (_ map[string][]state.Observation, now time.Time, err error) {
	effective, now, err := f.Catalog.Version(ctx, catalog.Latest)
	if err != nil {
		return nil, now, err
	}
	start, err := f.start(ctx, view)
	if err != nil {
		return nil, now, err
	}
	since, oldest := map[string]time.Time{}, now
	for i, t := range f.Tables {
		checked := view.History[t.ID].Checked
		if checked.IsZero() && plans[i] == nil && !t.Discovered {
			continue // it has never been captured
		}
		position, _ := view.Watermark(t.ID)
		position = cmp.Or(position, start)
		if restarted := view.History[t.ID].Restarted; !restarted.IsZero() && restarted.Before(position) {
			position = restarted
		}
		if since[t.ID] = cmp.Or(checked, position, now); checked.IsZero() || effective.IsZero() || checked.Before(effective) {
			oldest = slices.MinFunc([]time.Time{oldest, since[t.ID].Add(-time.Nanosecond)}, time.Time.Compare)
		}
	}
	if oldest.Equal(now) {
		return nil, now, nil
	}
	versions, expired, err := f.versions(ctx, effective, now, oldest.Add(time.Nanosecond))
	observations := map[string][]state.Observation{}
	for i, t := range f.Tables {
		from, audited := since[t.ID]
		for n, v := range versions {
			o := state.Observation{From: v.effective, At: v.effective, Unwatched: f.unwatched(v, t, cmp.Or(plans[i], t.Plan())), Expired: expired && n == 0 && t.Streaming}
			o.Lacks = v.lacks(t.ID, view.History[t.ID].Columns)
			// A new embed brings a resync, except in a new feed.
			if plans[i] != nil && (view.Feed == nil || plans[i].Document == view.History[t.ID].Document.Digest) {
				o.Unwatched = append(o.Unwatched, f.unwatchedParts(v, plans[i])...)
			}
			switch h := view.History[t.ID]; {
			case !audited, n+1 < len(versions) && !versions[n+1].effective.After(from):
			case !v.effective.IsZero():
				observations[t.ID] = append(observations[t.ID], o)
			case h.Checked.IsZero() || !slices.Equal(o.Unwatched, h.Unwatched):
				o.From, o.At = lastLook, now
				observations[t.ID] = append(observations[t.ID], o)
			}
		}
	}
	return observations, now, err
}

// start returns the time from which a feed that has yet to begin will read its stream, and zero for any other.
func (f *Feed) start(ctx context.Context, view *state.View) (time.Time, error) {
	if view.Feed != nil || f.Stream == nil {
		return time.Time{}, nil
	} else if at := f.position(view, ""); !at.IsZero() {
		return at, nil
	}
	at, err := f.Stream.Earliest(ctx)
	if err != nil && !failure.IsOutage(err) {
		return time.Time{}, nil // the check of the stream says what is wrong with it
	}
	return at, err
}

// versions returns the versions of the schema from the one that held at since to the
// present one, and whether the first few of them can no longer be read.
func (f *Feed) versions(ctx context.Context, effective, at, since time.Time) (found []version, expired bool, err error) {
	tables := f.Settings.IDs()
	for _, t := range f.Tables {
		tables = append(tables, t.DocumentTables()...)
	}
	for {
		v := version{effective: effective}
		if v.tables, err = f.Catalog.Columns(ctx, at, tables...); err == nil && f.Stream != nil {
			v.stream, err = f.Catalog.Stream(ctx, at, f.Stream.Name)
		}
		if err == nil {
			if found = slices.Insert(found, 0, v); !effective.After(since) {
				return found, false, nil
			}
			at = effective.Add(-time.Microsecond)
			effective, _, err = f.Catalog.Version(ctx, at)
		}
		if failure.IsOutage(err) || len(found) == 0 {
			return nil, false, err
		} else if err != nil || effective.IsZero() || len(found) == maxVersions {
			return found, true, nil
		}
	}
}

// unwatched returns the reasons why a table's changes could pass unseen in a version.
// They are stored and compared, so their wording must stay. The plan may be nil.
func (f *Feed) unwatched(v version, t *tableplan.Table, p *tableplan.Plan) (reasons []string) {
	info := v.tables[t.ID]
	if info == nil {
		return []string{"it did not exist"}
	}
	if f.Stream == nil {
		return nil
	}
	because := func(what string) []string {
		return append(reasons, fmt.Sprintf("change stream %s %s", f.Settings.Stream, what))
	}
	if v.stream == nil {
		return because("did not exist")
	}
	if w, watched := v.stream.Watches(info.Name); !watched {
		reasons = because("did not watch it")
	} else if p != nil && !stream.Covers(w, p, info) {
		reasons = because("did not watch all of its columns")
	}
	for _, option := range v.stream.Exclusions {
		reasons = because("had " + option + " set")
	}
	return reasons
}

// unwatchedParts is [Feed.unwatched] for the tables of a plan's documents. A table or a column that
// is dropped and made again changes the documents, and leaves no record in the stream.
func (f *Feed) unwatchedParts(v version, p *tableplan.Plan) (reasons []string) {
	if v.stream == nil || p.Embeds == nil {
		return nil
	}
	for part := range p.Parts() {
		info := v.tables[part.Table.ID]
		lacks := func(name string) bool {
			_, exists := info.Column(name)
			return !exists
		}
		w, watched := v.stream.Watches(part.Info.Name)
		switch {
		case info == nil || slices.ContainsFunc(part.Columns, lacks):
			reasons = append(reasons, fmt.Sprintf("a part of its documents, in table %s, did not exist", part.Table.ID))
		case part != p && (!watched || !stream.Covers(w, part, info)):
			reasons = append(reasons, fmt.Sprintf("change stream %s did not watch all that it embeds of %s", f.Settings.Stream, part.Table.ID))
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(reasons)))
}
