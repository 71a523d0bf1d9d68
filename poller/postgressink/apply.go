package postgressink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/spez/spez/poller/copysink"
)

// A step changes all its tables in one statement, since PostgreSQL checks foreign keys only at a statement's end.
// It checks a unique index at each row, though, so rows that trade unique values must first let go of them.

// statement is the parts of that one statement.
type statement struct {
	parts []string
	// counts are those of the parts that write, which run in this order. changes are the ones that alter
	// or delete rows of the watched tables, in which the action of a foreign key must change no others.
	counts, changes, watched []string
}

func (st *statement) add(name, sql string) { st.parts = append(st.parts, name+" AS ("+sql+")") }

func (st *statement) write(name, sql string) {
	st.add(name, sql)
	st.counts = append(st.counts, "(SELECT count(*) FROM "+name+")")
}

// change is write for a part that alters or deletes a table's rows.
func (st *statement) change(t *target, name, sql string) {
	st.write(name, sql)
	if slices.Contains(st.watched, literal(t.name)) {
		st.changes = append(st.changes, st.counts[len(st.counts)-1])
	}
}

// apply applies the step's changes, or leaves the tables as they were.
func (s *step) apply(ctx context.Context) error {
	targets := s.touched()
	if len(targets) == 0 {
		return nil
	}
	err := s.try(ctx, func() error { return s.write(ctx, targets, "", false) })
	trades := func(t *target) bool { return len(t.relation.uniqueIndexes(t.table)) > 0 }
	if !hasCode(err, uniqueViolation, exclusionViolation) || !slices.ContainsFunc(targets, trades) {
		return err
	}
	return s.try(ctx, func() error {
		for _, t := range targets {
			if err := s.park(ctx, t); err != nil {
				return err
			}
		}
		return s.write(ctx, targets, "", true)
	})
}

// errCascade is the violation of a foreign key whose action has hidden it.
var errCascade = &pgconn.PgError{Code: "23503", Message: "a foreign key's ON DELETE action"}

// write runs the statement. A condition, if given, picks some of the staged rows.
func (s *step) write(ctx context.Context, targets []*target, condition string, replace bool) error {
	st := &statement{changes: []string{"0"}}
	for _, t := range s.targets {
		if t.relation != nil && slices.ContainsFunc(t.relation.ForeignKeys, foreignKey.changesThisTable) {
			st.watched = append(st.watched, literal(t.name))
		}
	}
	for i, t := range targets {
		st.addTable(t, fmt.Sprint("spez_", i), s.latestSQL(t, condition), replace && t.replaceable())
	}
	before, err := s.rowsChanged(ctx, st.watched)
	if err != nil {
		return err
	}
	var ours int64
	sql := fmt.Sprintf("WITH %s SELECT ARRAY[%s], %s",
		strings.Join(st.parts, ",\n"), strings.Join(st.counts, ", "), strings.Join(st.changes, " + "))
	if err := s.row(ctx, sql).Scan(nil, &ours); err != nil {
		return err
	}
	after, err := s.rowsChanged(ctx, st.watched)
	if err == nil && after-before > ours {
		return errCascade
	}
	return err
}

func (f foreignKey) changesThisTable() bool {
	return f.Outgoing && f.OnDelete != "a" && f.OnDelete != "r"
}

// rowsChanged returns a count that rises with each row that this session alters or deletes in some tables.
func (s *step) rowsChanged(ctx context.Context, literals []string) (n int64, err error) {
	if len(literals) == 0 {
		return 0, nil
	}
	err = s.row(ctx, `SELECT sum(pg_stat_get_xact_tuples_updated(t) + pg_stat_get_xact_tuples_deleted(t))::bigint
		FROM unnest(ARRAY[`+strings.Join(literals, ", ")+"]::regclass[]) t").Scan(&n)
	return n, err
}

// stagedSQL is the condition for a table's staged rows b in this step. Those from before its resync
// are left out, since the snapshot has them if they still belong, and so are those with another key.
func (s *step) stagedSQL(t *target) string {
	from := s.from
	if !t.Record.Filled {
		from = max(from, copysink.Mark(t.Record.Since))
	}
	return fmt.Sprintf("b.feed = %d AND b.version >= %s AND b.version < %s AND b.table_name = %s AND b.vals ?& ARRAY[%s]",
		feedKey(s.feed), literal(from), literal(s.to), literal(t.source),
		join(t.keys, ", ", func(c *column) string { return literal(c.tag) }))
}

// latestSQL selects the last change to each row, with its key in typed columns. In a
// sweep, each row from before the resync counts as a delete, which any staged change outdates.
func (s *step) latestSQL(t *target, condition string) string {
	keys := join(t.keys, ", ", func(c *column) string { return c.fromStaged() + " AS " + c.alias() })
	rows := fmt.Sprintf("SELECT id, version, deleted, exact, vals, %s FROM %s b WHERE %s", keys, stagedTable,
		s.stagedSQL(t))
	if condition != "" {
		rows += " AND " + condition
	} else if t.sweeping && !t.Record.Since.IsZero() {
		rows += fmt.Sprintf(" UNION ALL SELECT %s, %s, true, %s, NULL, %s FROM %s WHERE %[2]s < %[6]s",
			idColumn, versionOf(idColumn), exactColumn, join(t.keys, ", ", (*column).quoted), t.name,
			literal(copysink.Mark(t.Record.Since)))
	}
	identity := join(t.keys, ", ", func(c *column) string {
		if c.mayCollide() {
			return c.alias() + ", exact->" + literal(c.name)
		}
		return c.alias()
	})
	// The concatenation unpacks a large row once, and not for each of its columns.
	return fmt.Sprintf("SELECT DISTINCT ON (%s) id, version, deleted, exact, vals || '{}' AS vals, %s FROM (%s) b "+
		"ORDER BY %[1]s, version DESC",
		identity, join(t.keys, ", ", (*column).alias), rows)
}

func keyOfLatest(c *column) string { return "b." + c.alias() }

// outdated is the condition that a change b is to a row t, which has no later one from a snapshot.
func (t *target) outdated() string {
	return t.sameRow(keyOfLatest) + " AND " + versionOf("t."+idColumn) + " <= b.version"
}

// addTable adds a table's deletes, updates and inserts. To replace is to delete and insert in place of updating.
func (st *statement) addTable(t *target, b, latest string, replace bool) {
	columns := join(t.columns, ", ", (*column).quoted) + ", " + idColumn + ", " + exactColumn
	values := join(t.columns, ", ", (*column).fromStaged) + ", b.id, " + t.keptExact()
	st.parts = append(st.parts, b+" AS MATERIALIZED ("+latest+")")
	st.change(t, b+"_deleted", fmt.Sprintf("DELETE FROM %s t USING %s b WHERE b.deleted AND %s RETURNING 1", t.name, b,
		t.outdated()))
	if replace {
		var theirs, returned, carried string
		for i, a := range t.relation.Columns {
			if !t.has(a.Name) && !a.Generated {
				theirs += ", " + quote(a.Name)
				returned += fmt.Sprintf(", t.%s AS theirs%d", quote(a.Name), i)
				carried += fmt.Sprintf(", b.theirs%d", i)
			}
		}
		st.change(t, b+"_old", fmt.Sprintf("DELETE FROM %s t USING %s b WHERE NOT b.deleted AND %s RETURNING b.*%s",
			t.name, b, t.outdated(), returned))
		st.write(b+"_updated", fmt.Sprintf("INSERT INTO %s (%s%s) OVERRIDING SYSTEM VALUE SELECT %s%s FROM %s_old b "+
			"RETURNING 1",
			t.name, columns, theirs, values, carried, b))
	} else {
		st.change(t, b+"_updated", fmt.Sprintf("UPDATE %s t SET (%s) = (%s) FROM %s b WHERE NOT b.deleted AND %s RETURNING 1",
			t.name, columns, values, b, t.outdated()))
	}
	st.write(b+"_inserted", fmt.Sprintf(
		"INSERT INTO %s (%s) SELECT %s FROM %s b WHERE NOT b.deleted AND NOT EXISTS (SELECT FROM %[1]s t WHERE %[5]s) "+
			"RETURNING 1",
		t.name, columns, values, b, t.sameRow(keyOfLatest)))
}

// keptExact is the exact column of a staged row b, less the columns that the table has lost since.
func (t *target) keptExact() string {
	kept := join(t.columns, ", ", func(c *column) string { return "(" + literal(c.name) + ", " + literal(c.tag) + ")" })
	return "CASE WHEN b.exact IS NOT NULL THEN (SELECT jsonb_object_agg(name, b.exact->name) FROM (VALUES " + kept +
		") kept (name, tag) WHERE b.exact ? name AND b.vals ? tag) END"
}

// replaceable reports whether rows may trade unique values by being deleted and inserted
// in one statement. Only a foreign key with NO ACTION overlooks that.
func (t *target) replaceable() bool {
	return len(t.relation.uniqueIndexes(t.table)) > 0 &&
		!slices.ContainsFunc(t.relation.ForeignKeys, func(f foreignKey) bool { return f.Incoming && f.OnDelete != "a" })
}

func (s *step) park(ctx context.Context, t *target) error {
	sql := s.parkSQL(t)
	if sql == "" {
		return nil
	}
	err := s.exec(ctx, sql)
	if e, ok := errors.AsType[*pgconn.PgError](err); ok && (violatesConstraint(e) || blamesRow(e)) {
		return &copysink.Held{
			What: fmt.Sprintf("rows of %s may be trading unique values, and PostgreSQL refuses them a spare one "+
				"meanwhile (SQLSTATE %s %s)",
				t.name, e.Code, e.ConstraintName),
			Fix: "make the unique constraint DEFERRABLE, or give the foreign keys that refer to the table NO ACTION",
		}
	}
	return err
}

// parkSQL returns the statement, if any, that gives a spare value to the unique columns of
// the rows which are about to be updated and cannot be replaced.
func (s *step) parkSQL(t *target) string {
	if t.replaceable() {
		return ""
	}
	var assignments []string
	for _, c := range t.columns {
		if spare := t.spare(c); spare != "" {
			assignments = append(assignments, c.quoted()+" = "+spare)
		}
	}
	if len(assignments) == 0 {
		return ""
	}
	return fmt.Sprintf("UPDATE %s t SET %s FROM (SELECT *, row_number() OVER () AS n FROM (%s) b) b WHERE NOT "+
		"b.deleted AND %s",
		t.name, strings.Join(assignments, ", "), s.latestSQL(t, ""), t.outdated())
}

// spare returns a value of a unique column that no other row has, for the row number b.n. It is empty for any other
// column.
func (t *target) spare(c *column) string {
	indexes := slices.DeleteFunc(t.relation.uniqueIndexes(t.table),
		func(x index) bool { return !slices.Contains(x.Columns, c.name) })
	referred := slices.ContainsFunc(t.relation.ForeignKeys, func(f foreignKey) bool {
		return f.Incoming && slices.Contains(f.Columns, c.name)
	})
	greatest := fmt.Sprintf("(SELECT max(%s) FROM %s)", c.quoted(), t.name)
	switch {
	case c.Key || referred || len(indexes) == 0:
		return ""
	case !c.notNull && !slices.ContainsFunc(indexes, func(x index) bool { return x.NullsEqual }):
		return "NULL"
	}
	return map[string]string{
		"text":             "concat(md5(random()::text), t." + c.quoted() + ")",
		"bytea":            "decode(md5(random()::text), 'hex')",
		"uuid":             "gen_random_uuid()",
		"bigint":           greatest + " + 1e9::bigint + b.n",
		"numeric":          greatest + " + 1e9 + b.n",
		"double precision": greatest + " + 1e9 + b.n",
		"date":             greatest + " + 1e6::int + b.n::int",
		types["TIMESTAMP"]: greatest + " + interval '1000 years' + b.n * interval '1 second'",
	}[c.sqlType]
}

func violatesConstraint(err error) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	return ok && strings.HasPrefix(e.Code, "23")
}
