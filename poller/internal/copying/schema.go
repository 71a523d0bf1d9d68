package copying

import (
	"context"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// maxVersions bounds the versions of the schema that are walked back through.
const maxVersions = 200

// schema is one version of the source's schema.
type schema struct {
	// effective is when it took effect. It is zero if Spanner does not say, and then only columns tells versions apart.
	effective time.Time
	columns   map[string]*catalog.Table
	// read is the last time at which it was seen to hold.
	read time.Time
	// plans has a plan for each table that is still there, by its ID.
	plans map[string]*tableplan.Plan
}

// checkSchema reports whether the schema is still the one that the driver knows, and otherwise learns the new one.
// A copy advances only to a time from before such a check, and so never past a change of schema that it has not
// followed.
func (d *Driver) checkSchema(ctx context.Context) (same bool, err error) {
	f, s := d.cfg.Feed, schema{plans: map[string]*tableplan.Plan{}}
	if s.effective, s.read, err = f.Catalog.Version(ctx, catalog.Latest); err != nil {
		return false, err
	}
	if s.effective.IsZero() {
		if s.columns, err = f.Catalog.Columns(ctx, s.read, d.ids...); err != nil {
			return false, err
		}
	}
	known := d.schema.plans != nil
	if known && s.effective.Equal(d.schema.effective) && reflect.DeepEqual(s.columns, d.schema.columns) {
		d.schema.read = s.read
		return true, nil
	}
	if err := d.cfg.Refresh(ctx); err != nil {
		return false, err
	}
	if err := d.checkStream(ctx); err != nil {
		return false, err
	}
	infos, err := f.Catalog.Tables(ctx, s.read, d.ids...)
	if err != nil {
		return false, err
	}
	for _, id := range d.ids {
		if infos[id] == nil { // its gap tells of it
			continue
		}
		if s.plans[id], err = f.Tables.Find(id).PlanFor(ctx, infos[id], s.read); err != nil {
			return false, err
		}
	}
	d.schema = s
	return false, nil
}

// checkStream refuses a stream that leaves out a kind of change, since no resync could keep a copy right.
func (d *Driver) checkStream(ctx context.Context) error {
	info, err := d.cfg.Feed.Stream.Describe(ctx, catalog.Latest)
	if err != nil {
		return err
	}
	for _, option := range info.Exclusions {
		if strings.HasPrefix(option, "exclude_") {
			return problem.Fatal("unset the option, or leave changeStream unset and run `spez setup` and `spez switch-source`",
				"change stream %s has %s set, and a copy needs every change", info.Name, option)
		}
	}
	return nil
}

// history has the columns of the copies' tables in some versions of the schema, oldest first.
type history []map[string]*catalog.Table

func (h history) of(table string) (versions []*catalog.Table) {
	for _, version := range h {
		versions = append(versions, version[table])
	}
	return versions
}

// historySince returns the versions from the one that held at a time to the known one,
// or nil if Spanner no longer has them all. With a zero time it returns the last alone.
func (d *Driver) historySince(ctx context.Context, since time.Time) (h history, err error) {
	c := d.cfg.Feed.Catalog
	at, effective := d.schema.read, d.schema.effective
	for len(h) < maxVersions {
		var columns map[string]*catalog.Table
		if columns, err = c.Columns(ctx, at, d.ids...); err != nil {
			break
		}
		h = slices.Insert(h, 0, columns)
		if since.IsZero() || !at.After(since) || !effective.IsZero() && !effective.After(since) {
			return h, nil
		}
		if effective.IsZero() {
			at = since
			continue
		}
		at = effective.Add(-time.Microsecond)
		if effective, _, err = c.Version(ctx, at); err != nil {
			break
		}
	}
	if failure.IsOutage(err) {
		return nil, err
	}
	return nil, nil
}
