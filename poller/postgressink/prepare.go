package postgressink

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/copysink"
)

// Create creates a table's copy and Spez's own tables where they are missing, and migrates a copy that
// an earlier release made. It leaves any other change to the feed that owns the copy. It is safe to repeat and to race.
func (s *Sink) Create(ctx context.Context, schema *avro.Schema) error {
	t, err := newTable(schema.Table(), schema.Columns())
	if err != nil {
		return err
	}
	sources := []string{t.source}
	err = s.transact(ctx, readWrite, func(tx session) error {
		h, err := tx.createOwnTables(ctx, sources)
		if err != nil {
			return err
		}
		legacy, err := tx.legacy(ctx, h, sources)
		if err != nil {
			return err
		}
		relations, err := tx.relations(ctx, sources)
		if err != nil {
			return err
		}
		if len(legacy) > 0 {
			if err := tx.migrate(ctx, t, relations[t.source]); err != nil {
				return err
			}
		}
		if relations[t.source] == nil {
			return tx.createTable(ctx, t)
		}
		return nil
	})
	if err != nil {
		return s.explainFor(ctx, sources, err)
	}
	return s.CheckSchema(ctx, schema)
}

// createOwnTables also takes the lock under which other tables may be created.
func (s session) createOwnTables(ctx context.Context, sources []string) (home, error) {
	if err := s.exec(ctx, creationLock); err != nil {
		return home{}, err
	}
	h, err := s.home(ctx, sources)
	if err != nil || h.complete() {
		return h, err
	}
	return h, s.execAll(ctx, ownDDL)
}

func (s session) createTable(ctx context.Context, t *table) error {
	// Whoever may not create schemas is refused even for one that exists.
	var hasSchema bool
	schema := quote(tableName(t.source)[0])
	if err := s.row(ctx, "SELECT to_regnamespace($1) IS NOT NULL", schema).Scan(&hasSchema); err != nil {
		return err
	}
	return s.execAll(ctx, t.createDDL(!hasSchema))
}

// migrate gives a table of the first format a record that has no owner yet. The relation is nil if it was dropped.
func (s session) migrate(ctx context.Context, t *table, r *relation) error {
	if r != nil {
		if err := s.lockToAlter(ctx, []string{t.name}); err != nil {
			return err
		}
		if err := s.exec(ctx, "ALTER TABLE "+t.name+" ADD COLUMN IF NOT EXISTS "+exactDefinition); err != nil {
			return err
		}
		var present []avro.Column
		for _, c := range t.columns {
			if _, exists := r.attribute(c.name); exists || c.Key {
				present = append(present, c.Column)
			}
		}
		record := copysink.Record{Columns: copysink.Tags(present)}
		if err := s.distrustClearText(ctx, t, r, &record); err != nil {
			return err
		}
		if err := s.store(ctx, t.source, present, record, true); err != nil {
			return err
		}
	}
	var othersLeft bool
	const forget = "WITH gone AS (DELETE FROM " + legacyTable + " WHERE table_name = $1) " +
		"SELECT EXISTS (SELECT FROM " + legacyTable + " WHERE table_name <> $1 AND row_id = '')"
	if err := s.row(ctx, forget, t.source).Scan(&othersLeft); err != nil || othersLeft {
		return err
	}
	// The first format has its version in this table's name. If it were gone, that release would make it again
	// and write to the copy. Without these columns, each of its writes fails.
	return s.execAll(ctx, []string{
		"TRUNCATE " + legacyTable, "ALTER TABLE " + legacyTable + " DROP change, DROP deleted_at",
	})
}

// distrustClearText takes out of a record each hashed column that still has values from before it was hashed.
func (s session) distrustClearText(ctx context.Context, t *table, r *relation, record *copysink.Record) error {
	for _, c := range t.columns {
		if _, exists := r.attribute(c.name); !exists || c.base != avro.Hashed {
			continue
		}
		var inClear bool
		query := fmt.Sprintf(`SELECT EXISTS (SELECT FROM %s WHERE %s::text !~ '^[{]?(([0-9a-f]{64}|NULL),?)*[}]?$')`,
			t.name, c.quoted())
		if err := s.row(ctx, query).Scan(&inClear); err != nil {
			return err
		}
		if inClear {
			record.Columns = slices.DeleteFunc(record.Columns, func(tag string) bool { return tag == c.tag })
		}
	}
	return nil
}

// fileOf is [relation.File], for the SQL of a table's quoted name.
func fileOf(name string) string {
	return fmt.Sprintf("COALESCE(pg_relation_filenode(to_regclass(%s)), to_regclass(%[1]s)::oid, 0)::bigint", name)
}

// store writes a table's row, and takes the table for what it is now.
func (s session) store(ctx context.Context, source string, shape []avro.Column, r copysink.Record, exists bool) error {
	t, err := newTable(source, shape)
	if err != nil {
		return err
	}
	hasRows := "false"
	if exists {
		hasRows = "EXISTS (SELECT FROM " + t.name + ")"
	}
	record, _ := json.Marshal(r)      // it has only texts and times
	columns, _ := json.Marshal(shape) // likewise
	upsert := fmt.Sprintf(`INSERT INTO %s AS old VALUES ($1, $2, $3, $4, $5, %s, %s) ON CONFLICT (table_name) DO UPDATE
		SET owner = $2, record = $3, columns = $4, shape = $5, file = excluded.file,
			has_rows = old.has_rows AND excluded.has_rows,
			witnesses = CASE WHEN excluded.record ? 'filled' THEN old.witnesses END,
			last_read = CASE WHEN old.owner = $2 THEN old.last_read ELSE '' END`, tablesTable, fileOf("$6"), hasRows)
	return s.exec(ctx, upsert, source, r.Feed, string(record), string(columns), t.shape(), t.name)
}

func (k keeper) Prepare(ctx context.Context, feed string, seen copysink.Status, tables []copysink.Table) error {
	sources := make([]string, len(tables))
	for i, t := range tables {
		sources[i] = t.Name
	}
	err := k.transact(ctx, readWrite, func(tx session) error {
		if _, err := tx.createOwnTables(ctx, sources); err != nil {
			return err
		}
		p, err := tx.lockFeed(ctx, feed, seen)
		if err != nil {
			return err
		}
		all, err := tx.survey(ctx, sources)
		if err != nil {
			return err
		}
		for source, row := range all.stored {
			// Feeds of two names have two locks, so another may have claimed the table since. And a new
			// record takes the table for what it is, so it must not hide damage that the caller has not seen.
			damaged := row.damage(all.relations[source], p.Reloaded) != ""
			if row.Record.Feed != seen.Records[source].Feed || damaged && seen.Damage[source] == "" {
				return copysink.ErrStale
			}
		}
		if err := tx.claim(ctx, feed, p, all, tables); err != nil {
			return err
		}
		if err := tx.reshape(ctx, all, tables); err != nil {
			return err
		}
		return tx.storeRecords(ctx, all, tables)
	})
	return k.explainFor(ctx, sources, err)
}

// claim writes the feed's own rows, and takes back what they and those of the tables' former owners have promised.
func (s session) claim(ctx context.Context, feed string, p progress, all survey, tables []copysink.Table) error {
	var incomplete, taken []string
	for _, t := range tables {
		if !t.Record.Filled {
			incomplete = append(incomplete, feedName(feed))
		}
		if old := all.stored[t.Name]; old != nil && old.Record.Feed != feed {
			incomplete, taken = append(incomplete, feedName(old.Record.Feed)), append(taken, t.Name)
		}
	}
	if len(taken) > 0 { // nobody would ever remove what their former owners have staged
		const purge = "WITH refused AS (DELETE FROM " + refusedTable +
			" WHERE table_name = ANY ($1::text[]) AND feed <> $2) " +
			"DELETE FROM " + stagedTable + " WHERE table_name = ANY ($1::text[]) AND feed <> $2"
		if err := s.exec(ctx, purge, taken, feedKey(feed)); err != nil {
			return err
		}
	}
	if p.Owner != feed { // another source has another clock
		p.Applied = ""
	}
	upsert := fmt.Sprintf(`INSERT INTO %s VALUES ($1, $2, $3, $4, %s, %s) ON CONFLICT (feed) DO UPDATE
		SET owner = $3, applied = $4, incarnation = excluded.incarnation, written_by = excluded.written_by`,
		feedsTable, incarnation, thisTransaction)
	if err := s.exec(ctx, upsert, feedName(feed), format, feed, p.Applied); err != nil {
		return err
	}
	const begin = "INSERT INTO " + progressTable + " VALUES ($1, NULL, 0) ON CONFLICT DO NOTHING"
	if err := s.exec(ctx, begin, feedName(feed)); err != nil {
		return err
	}
	// Writing a former owner's row waits for its step, and makes its next one stale.
	withdraw := fmt.Sprintf(`WITH owners AS (UPDATE %s SET written_by = %s
			WHERE feed = ANY ($1::text[]) AND xmin = written_by)
		UPDATE %s SET complete_through = NULL WHERE feed = ANY ($1::text[])`, feedsTable, thisTransaction, progressTable)
	if err := s.exec(ctx, withdraw, incomplete); err != nil || !p.Reloaded {
		return err
	}
	return s.acceptFiles(ctx, feed)
}

// acceptFiles takes the tables of a restored dump for those that were dumped.
func (s session) acceptFiles(ctx context.Context, feed string) error {
	var sources []string
	const owned = "SELECT ARRAY(SELECT table_name FROM " + tablesTable + " WHERE owner = $1)"
	if err := s.row(ctx, owned, feed).Scan(&sources); err != nil {
		return err
	}
	return s.exec(ctx, fmt.Sprintf("UPDATE %s SET file = %s FROM unnest($1::text[], $2::text[]) AS n (source, name) "+
		"WHERE table_name = source",
		tablesTable, fileOf("name")), sources, tableNames(sources))
}

// reshape creates and alters tables. The statements that take long come before the lock that keeps readers out.
func (s session) reshape(ctx context.Context, all survey, tables []copysink.Table) error {
	var altered []string
	var whole alterations
	for _, given := range tables {
		if given.Schema == nil {
			continue
		}
		t, err := newTable(given.Name, given.Schema.Columns())
		if err != nil {
			return err
		}
		var a alterations
		if r := all.relations[t.source]; r == nil {
			err = s.createTable(ctx, t)
		} else {
			a, err = t.alterations(r, all.stored[t.source], given.Withheld)
		}
		if err != nil {
			return err
		}
		if len(a.locked) > 0 {
			altered = append(altered, t.name)
		}
		if a.removes {
			altered = append(altered, all.relations[t.source].related()...)
		}
		whole.first, whole.locked = append(whole.first, a.first...), append(whole.locked, a.locked...)
	}
	return s.alter(ctx, whole, altered)
}

// alter makes alterations. Those that keep readers out come last, under a lock on some tables.
func (s session) alter(ctx context.Context, a alterations, tables []string) error {
	if err := s.execAll(ctx, a.first); err != nil {
		return err
	}
	if err := s.lockToAlter(ctx, tables); err != nil {
		return err
	}
	return s.execAll(ctx, a.locked)
}

func (s session) storeRecords(ctx context.Context, all survey, tables []copysink.Table) error {
	for _, t := range tables {
		var columns []avro.Column
		if t.Schema != nil {
			columns = t.Schema.Columns()
		} else if old := all.stored[t.Name]; old != nil {
			columns = old.Columns
		} else {
			return copysink.ErrStale
		}
		if err := s.store(ctx, t.Name, columns, t.Record, t.Schema != nil || all.relations[t.Name] != nil); err != nil {
			return err
		}
	}
	return nil
}

// alterations give a table a new shape.
type alterations struct {
	// first need no lock that keeps readers out, and locked do.
	first, locked []string
	// removes is set if they do more than add columns, and so may touch a foreign key.
	removes bool
}

// alterations returns what makes a relation the copy of t, or why nothing will. It changes only the columns
// that Spez has kept there, and leaves r as the relation will then be. The stored row is nil for a user's own table.
func (t *table) alterations(r *relation, old *stored, withheld []string) (a alterations, err error) {
	if old != nil {
		a.rekey(t, old.table, r)
		a.retype(t, old.table, r)
		for _, found := range slices.Clone(r.Columns) {
			// The first format kept a column that was no longer sent, and has no record of which were its own.
			leftOver := old.Record.Feed == "" && slices.Contains(withheld, found.Name)
			if !t.has(found.Name) && (old.has(found.Name) || leftOver) {
				a.drop(t, r, found)
			}
		}
	}
	a.removes = len(a.locked) > 0
	if err := t.fit(r); err != nil {
		return a, err
	}
	for _, definition := range t.missing(r) {
		a.alter(t, "ADD COLUMN "+definition)
	}
	if key, _ := r.keyIndex(t); key.Name == "" { // rekey has promised it
		a.alter(t, "ADD PRIMARY KEY ("+join(t.keys, ", ", (*column).quoted)+")")
	}
	return a, nil
}

func (a *alterations) alter(t *table, action string) {
	a.locked = append(a.locked, "ALTER TABLE "+t.name+" "+action)
}

// rekey empties a table whose rows have other keys now: one of them is hashed, or the source's table was made anew.
func (a *alterations) rekey(t, before *table, r *relation) {
	tag := func(c *column) string { return c.tag }
	if join(t.keys, "", tag) == join(before.keys, "", tag) {
		return
	}
	a.locked = append(a.locked, "TRUNCATE "+t.name)
	if key, found := r.keyIndex(before); found {
		a.locked = append(a.locked, dropIndex(t, key))
	}
	promised := index{Plain: true}
	for _, c := range t.keys {
		promised.Columns = append(promised.Columns, c.name)
	}
	r.Indexes = []index{promised}
	for _, c := range before.keys {
		if _, exists := r.attribute(c.name); exists {
			a.alter(t, "ALTER "+c.quoted()+" DROP NOT NULL")
		}
	}
}

func dropIndex(t *table, x index) string {
	if x.Constraint != "" {
		return "ALTER TABLE " + t.name + " DROP CONSTRAINT " + quote(x.Constraint)
	}
	name := tableName(t.source)
	name[len(name)-1] = x.Name
	return "DROP INDEX " + name.Sanitize()
}

// retype gives a column whose source has another type now that type, and no values until the resync.
func (a *alterations) retype(t, before *table, r *relation) {
	for _, c := range t.columns {
		changed := slices.ContainsFunc(before.columns, func(old *column) bool {
			return old.name == c.name && old.tag != c.tag
		})
		i := slices.IndexFunc(r.Columns, func(found attribute) bool { return found.Name == c.name })
		if changed && i >= 0 && r.Columns[i].Type != c.sqlType {
			a.alter(t, fmt.Sprintf("ALTER %s DROP NOT NULL, ALTER %[1]s TYPE %s USING NULL", c.quoted(), c.sqlType))
			r.Columns[i].Type = c.sqlType
		}
	}
}

// drop removes a column's values, and the column too unless a view of the user's has it.
func (a *alterations) drop(t *table, r *relation, found attribute) {
	name := quote(found.Name)
	a.first = append(a.first, fmt.Sprintf("UPDATE %s SET %s = NULLIF(%[2]s - %s, '{}') WHERE %[2]s ? %[3]s",
		t.name, exactColumn, literal(found.Name)))
	empty := fmt.Sprintf("UPDATE %s SET %s = NULL WHERE %[2]s IS NOT NULL", t.name, name)
	switch {
	case !found.InView:
		a.alter(t, "DROP COLUMN "+name)
	case found.NotNull:
		a.alter(t, "ALTER "+name+" DROP NOT NULL")
		a.locked = append(a.locked, empty)
	default:
		a.first = append(a.first, empty)
	}
	r.Columns = slices.DeleteFunc(r.Columns, func(other attribute) bool { return other.Name == found.Name })
}
