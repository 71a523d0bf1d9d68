package postgressink

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
)

// keeper is the [copysink.Keeper] of a Sink.
type keeper struct{ *Sink }

// Name has all that may lead one address to another schema.
func (k keeper) Name() string {
	c := k.pool.Config().ConnConfig
	return strings.TrimSpace(fmt.Sprintf("%s as %s %s", k.name(""), c.User, c.RuntimeParams["options"]))
}

// progress is a feed's row among Spez's own tables. It is zero if there is none.
//
// Staged changes are lost in a restore or a failover, and leave no hole that could be seen. So the row
// notices the event itself: it holds what any such event changes, and a restart too, which is cheap to doubt.
type progress struct {
	// Version changes with every write of the row, and with the incarnation.
	Version string
	Format  int
	Owner   string
	Applied string
	// Moved is set if the server has restarted, or the row is in another database or beside another staging table.
	Moved bool
	// Reloaded is set if the row was not written by Spez, but by the restore of a dump.
	Reloaded bool
}

const (
	incarnation = `concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()),
		(SELECT oid FROM pg_database WHERE datname = current_database()),
		pg_relation_filenode(to_regclass('` + stagedTable + `')))`
	// thisTransaction is the xmin of the rows that it writes outside any savepoint.
	thisTransaction = "pg_current_xact_id()::xid"
)

func (s session) progress(ctx context.Context, feed, locking string) (progress, error) {
	query := fmt.Sprintf(`SELECT xmin || ' ' || %s, format, owner, applied, incarnation <> %[1]s, NOT xmin = written_by
		FROM %s WHERE feed = $1 %s`, incarnation, feedsTable, locking)
	p, err := pgx.CollectOneRow(s.rows(ctx, query, feedName(feed)), pgx.RowToStructByPos[progress])
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return progress{}, nil
	case p.Format > format:
		return p, failure.Refuse("the copy in PostgreSQL has format %d, and this release knows %d: upgrade Spez",
			p.Format, format)
	}
	return p, err
}

// through returns the time up to which changes are applied, or zero.
func (p progress) through() time.Time {
	if p.Applied == "" {
		return time.Time{}
	}
	return copysink.TimeOf(p.Applied).Add(-time.Nanosecond)
}

// home is what the schema of the copy holds.
type home struct {
	Schema, Encoding string
	// Server tells this database from all others, until the server restarts.
	Server string
	// Elsewhere is another schema in which the search path finds one of the tables.
	Elsewhere string
	// Present says which of Spez's own tables exist.
	Present   []string
	HasLegacy bool
}

func (h home) complete() bool        { return len(h.Present) == len(ownTables) }
func (h home) has(table string) bool { return slices.Contains(h.Present, table) }

// home refuses a connection through which some of the source's tables would not arrive where and as they should.
func (s session) home(ctx context.Context, sources []string) (home, error) {
	searched := append([]string{legacyTable}, ownTables...)
	for _, source := range sources {
		if name := tableName(source); len(name) == 1 {
			searched = append(searched, name.Sanitize())
		}
	}
	const query = `SELECT COALESCE(current_schema(), '')::text, current_setting('client_encoding'),
		extract(epoch FROM pg_postmaster_start_time()) || ' ' || current_database(),
		COALESCE((SELECT min(nspname::text) FROM unnest($1::text[]) name JOIN pg_class c ON c.oid = to_regclass(name)
			JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname <> current_schema()), ''),
		ARRAY(SELECT name FROM unnest($2::text[]) name WHERE to_regclass(name) IS NOT NULL), to_regclass($3) IS NOT NULL`
	h, err := pgx.CollectOneRow(s.rows(ctx, query, searched, ownTables, legacyTable), pgx.RowToStructByPos[home])
	switch {
	case err != nil:
		return h, err
	case h.Schema == "":
		return h, failure.Refuse("no schema of the search path exists in PostgreSQL, or this user may use none: create " +
			"it, or correct search_path")
	case h.Encoding != "UTF8":
		return h, failure.Refuse("the connection's encoding is %s, which would garble text: add client_encoding=UTF8 "+
			"to its settings", h.Encoding)
	case h.Elsewhere != "":
		return h, failure.Refuse("the search path begins with schema %s, but finds a table of the copy in %s: set "+
			"search_path to just one schema",
			h.Schema, h.Elsewhere)
	}
	for _, source := range sources {
		if name := tableName(source); len(name) == 2 && h.Schema != "public" && h.Schema != name[0] {
			return h, failure.Refuse("table %s would go into schema %s, not into the search path's %s: "+
				"set search_path=public, and give each copy its own database", source, name[0], h.Schema)
		}
	}
	return h, nil
}

// legacy returns those of some tables that the first format still keeps.
func (s session) legacy(ctx context.Context, h home, sources []string) ([]string, error) {
	if !h.HasLegacy {
		return nil, nil
	}
	const query = "SELECT table_name FROM " + legacyTable +
		" WHERE table_name = ANY ($1::text[]) AND row_id = '' ORDER BY 1"
	return pgx.CollectRows(s.rows(ctx, query, sources), pgx.RowTo[string])
}

// CheckSchema returns an error, with the difference, if a table's copy cannot take its rows. It changes nothing.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	t, err := newTable(schema.Table(), schema.Columns())
	if err != nil {
		return err
	}
	sources := []string{t.source}
	return explain(s.transact(ctx, oneMoment, func(tx session) error {
		all, err := tx.survey(ctx, sources)
		if err != nil || all.relations[t.source] == nil {
			return err
		}
		_, err = t.alterations(all.relations[t.source], all.stored[t.source], nil)
		return err
	}))
}

// survey is all that PostgreSQL has of some tables, by the source's name.
type survey struct {
	home
	stored    map[string]*stored
	relations map[string]*relation
}

func (s session) survey(ctx context.Context, sources []string) (all survey, err error) {
	if all.home, err = s.home(ctx, sources); err != nil {
		return all, err
	}
	legacy, err := s.legacy(ctx, all.home, sources)
	if err != nil {
		return all, err
	} else if len(legacy) > 0 {
		return all, failure.Refuse("an earlier release made the copy of %s: run `spez setup`, which migrates it and "+
			"keeps its rows", legacy[0])
	}
	if all.has(tablesTable) {
		if all.stored, err = s.storedTables(ctx, sources); err != nil {
			return all, err
		}
	}
	all.relations, err = s.relations(ctx, sources)
	return all, err
}

func (k keeper) Inspect(ctx context.Context, feed string, tables []string) (copysink.Status, error) {
	status := copysink.Status{Stages: true, DropsColumns: true, Records: map[string]copysink.Record{},
		Damage: map[string]string{}}
	err := k.transact(ctx, oneMoment, func(tx session) error {
		all, err := tx.survey(ctx, tables)
		if err != nil {
			return err
		}
		var p progress
		if all.has(feedsTable) {
			if p, err = tx.progress(ctx, feed, ""); err != nil {
				return err
			}
		}
		status.Version, status.Owner, status.Through = p.Version, p.Owner, p.through()
		status.Place = all.Server + " " + all.Schema
		status.Restored = p.Moved || p.Reloaded || !all.complete()
		for _, t := range all.stored {
			status.Restored = status.Restored || p.Owner == "" && t.Record.Feed == feed
		}
		if err := k.inspectTables(ctx, tx, all, p, &status); err != nil || !all.complete() {
			return err
		}
		return tx.inspectRejects(ctx, feed, &status)
	})
	return status, k.explainFor(ctx, tables, err)
}

func (k keeper) inspectTables(ctx context.Context, tx session, all survey, p progress, status *copysink.Status) error {
	var witnessed []*table
	for source, t := range all.stored {
		status.Records[source] = t.Record
		k.fills.Delete(source)
		r := all.relations[source]
		if damage := t.damage(r, p.Reloaded); damage != "" {
			status.Damage[source] = damage
			continue
		}
		if t.HasWitnesses {
			witnessed = append(witnessed, t.table)
		}
		if key, _ := r.keyIndex(t.table); !t.Record.Filled && !t.HasRows && key.Unique { // it turns away a repeat
			k.fills.Store(source, &writer{table: t.table, shape: t.shape(), sql: t.insertSQL()})
		}
	}
	emptied, err := tx.emptied(ctx, witnessed, "")
	for _, source := range emptied {
		status.Damage[source] = "its copy was emptied"
	}
	return err
}

// damage says why a table may not be as Spez left it. The restore of a dump gives every table a new file.
func (t *stored) damage(r *relation, reloaded bool) string {
	switch {
	case r == nil:
		return "its copy was dropped"
	case r.File != t.File && !reloaded:
		return "its copy was truncated, rewritten or replaced"
	case t.adapt(r) != nil || t.missing(r) != nil:
		return "its copy was altered"
	}
	return ""
}

func (s session) inspectRejects(ctx context.Context, feed string, status *copysink.Status) error {
	const shown = "SELECT COALESCE((SELECT rejected FROM " + progressTable + " WHERE feed = $1), 0)"
	if err := s.row(ctx, shown, feedName(feed)).Scan(&status.Rejected); err != nil {
		return err
	}
	const refused = "SELECT table_name, id, row_key, reason FROM " + refusedTable + " WHERE feed = $1 LIMIT 500"
	var r copysink.Refusal
	var key string
	_, err := pgx.ForEachRow(s.rows(ctx, refused, feedKey(feed)), []any{&r.Table, &r.ID, &key, &r.Reason},
		func() (err error) {
			r.Key, err = hex.DecodeString(key)
			status.Refused = append(status.Refused, r)
			return err
		})
	return err
}
