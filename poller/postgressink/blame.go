package postgressink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
)

const (
	// siftPage is how many staged rows a search has in memory.
	siftPage = 2000
	// siftTime is how long a search goes on before it makes do with what it has found.
	siftTime = 10 * time.Second
)

var errSifted = errors.New("the search is over")

// blame finds out why a step has failed. It returns errMended if it has made way for another try.
func (s *step) blame(ctx context.Context, failed error) error {
	e, ok := errors.AsType[*pgconn.PgError](failed)
	switch {
	case ok && blamesRow(e):
		return s.setAside(ctx, e)
	case !violatesConstraint(failed):
		return failed
	}
	for _, t := range s.touched() {
		if name := tableName(t.source); name[len(name)-1] != e.TableName || len(name) == 2 && name[0] != e.SchemaName {
			continue
		}
		if a := t.relaxKey(e); len(a.locked) > 0 {
			return cmp.Or(s.alter(ctx, a, append(t.relation.related(), t.name)), errMended)
		}
	}
	return s.hold(ctx, e)
}

// relaxKey returns what lets a table take a key that Spanner allows and a primary key does not, if the error is
// about one. A key with NULL needs a unique index in its place. Two keys with one nearest value need a plain index.
func (t *target) relaxKey(e *pgconn.PgError) (a alterations) {
	key, _ := t.relation.keyIndex(t.table)
	create := fmt.Sprintf("INDEX ON %s (%s)", t.name, join(t.keys, ", ", (*column).quoted))
	referring := slices.DeleteFunc(slices.Clone(t.relation.ForeignKeys),
		func(f foreignKey) bool { return !f.Incoming || f.Index != key.Name })
	inKey := slices.ContainsFunc(t.keys, func(c *column) bool { return c.name == e.ColumnName })
	switch {
	case e.Code == uniqueViolation && e.ConstraintName == key.Name && len(referring) == 0 &&
		slices.ContainsFunc(t.keys, (*column).mayCollide):
		return alterations{first: []string{"CREATE " + create}, locked: []string{dropIndex(t.table, key)}}
	case e.Code != notNullViolation || !inKey:
		return a
	case key.Primary:
		a.first = []string{"CREATE UNIQUE " + create}
		var again []string
		for _, f := range referring {
			a.locked = append(a.locked, fmt.Sprintf("ALTER TABLE %s DROP CONSTRAINT %s", f.Table, quote(f.Name)))
			again = append(again, fmt.Sprintf("ALTER TABLE %s ADD CONSTRAINT %s %s", f.Table, quote(f.Name), f.Definition))
		}
		a.locked = slices.Concat(a.locked, []string{dropIndex(t.table, key)}, again)
	}
	a.alter(t.table, "ALTER "+quote(e.ColumnName)+" DROP NOT NULL")
	return a
}

// stagedRow finds a staged row again within one transaction.
type stagedRow struct{ Place, Version, ID string }

// sift applies the staged rows in parts, and calls each for those that fail alone, until
// that returns false. It then undoes all of it.
func (s *step) sift(ctx context.Context, each func(*target, stagedRow, *pgconn.PgError) bool) error {
	err := s.try(ctx, func() error {
		for _, t := range s.touched() {
			if err := s.siftTable(ctx, t, each); err != nil {
				return err
			}
		}
		return errSifted
	})
	if errors.Is(err, errSifted) {
		return nil
	}
	return err
}

func (s *step) siftTable(ctx context.Context, t *target, each func(*target, stagedRow, *pgconn.PgError) bool) error {
	query := fmt.Sprintf("SELECT ctid::text, version, id FROM %s b WHERE %s AND (version, ctid) > ($1, $2::tid) "+
		"ORDER BY version, b.ctid LIMIT %d",
		stagedTable, s.stagedSQL(t), siftPage)
	for last := (stagedRow{Place: "(0,0)"}); ; {
		page, err := pgx.CollectRows(s.rows(ctx, query, last.Version, last.Place), pgx.RowToStructByPos[stagedRow])
		if err != nil || len(page) == 0 {
			return err
		}
		last = page[len(page)-1]
		err = failure.Bisect(page, func(part []stagedRow) (split bool, err error) {
			err = s.try(ctx, func() error { return s.write(ctx, []*target{t}, among(part), false) })
			e, _ := errors.AsType[*pgconn.PgError](err)
			switch {
			case e == nil || !blamesRow(e) && !violatesConstraint(e):
				return false, err
			case len(part) == 1 && !each(t, part[0], e):
				return false, errSifted
			}
			return true, nil
		})
		if err != nil {
			return err
		}
	}
}

// among is the condition for some staged rows b, which are in order.
func among(rows []stagedRow) string {
	places := make([]string, len(rows))
	for i, r := range rows {
		places[i] = literal(r.Place)
	}
	return fmt.Sprintf("b.version BETWEEN %s AND %s AND b.ctid = ANY (ARRAY[%s]::tid[])",
		literal(rows[0].Version), literal(rows[len(rows)-1].Version), strings.Join(places, ", "))
}

// setAside moves rows that PostgreSQL cannot store out of the step, for the feed to put on record.
func (s *step) setAside(ctx context.Context, failed *pgconn.PgError) error {
	var ids, versions, reasons []string
	began := time.Now()
	err := s.sift(ctx, func(_ *target, r stagedRow, e *pgconn.PgError) bool {
		if blamesRow(e) {
			ids, versions, reasons = append(ids, r.ID), append(versions, r.Version), append(reasons, refusalReason(e))
		}
		return len(ids) == 0 || time.Since(began) < siftTime
	})
	if err != nil || len(ids) == 0 {
		return cmp.Or(err, error(failed))
	}
	move := fmt.Sprintf(`WITH moved AS (
			DELETE FROM %s b USING unnest($2::text[], $3::text[], $4::text[]) AS r (id, version, reason)
			WHERE b.feed = $1 AND b.version = r.version AND b.id = r.id
			RETURNING b.feed, b.id, b.table_name, b.row_key, r.reason)
		INSERT INTO %s SELECT * FROM moved ON CONFLICT DO NOTHING`, stagedTable, refusedTable)
	return cmp.Or(s.exec(ctx, move, feedKey(s.feed), ids, versions, reasons), errMended)
}

// hold returns the error of a step that breaks a constraint, with the row that alone breaks it in the same way.
func (s *step) hold(ctx context.Context, failed *pgconn.PgError) error {
	held := &copysink.Held{
		What: fmt.Sprintf("the source's rows break constraint %s of table %s in PostgreSQL",
			cmp.Or(failed.ConstraintName, "NOT NULL on "+failed.ColumnName), failed.TableName),
		Fix: "mend the row in the source, or drop the constraint; the copy stays whole meanwhile, and loses nothing",
	}
	if failed == errCascade {
		held.What = "the ON DELETE action of a foreign key in PostgreSQL would change rows that the source keeps"
	}
	var query string
	began := time.Now()
	err := s.sift(ctx, func(t *target, r stagedRow, e *pgconn.PgError) bool {
		if e.Code == failed.Code && e.Message == failed.Message && e.Detail == failed.Detail {
			key := t.keyText("b.exact", func(c *column) string { return "b.vals->>" + literal(c.tag) })
			query = fmt.Sprintf("SELECT %s || %s FROM %s b WHERE b.ctid = %s::tid", literal(t.source+" "), key,
				stagedTable, literal(r.Place))
		}
		return query == "" && time.Since(began) < siftTime
	})
	if err == nil && query != "" {
		err = s.row(ctx, query).Scan(&held.Row)
	}
	return cmp.Or(err, error(held))
}
