package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/queue/internal/claim"
)

// header is the JSON of the row that says in which format the other rows are. Format 1 kept its controls there.
// A queue that has had neither controls nor [Store.Create] has no such row, and no row that needs a migration.
type header struct {
	Version int    `json:"version"`
	Name    string `json:"name"`

	Paused   bool          `json:"paused,omitempty"`
	Rate     int64         `json:"rate,omitempty"`
	Per      time.Duration `json:"per,omitempty"`
	InFlight int64         `json:"in_flight,omitempty"`
	Keep     time.Duration `json:"keep,omitempty"`
}

var headerKey = spanner.Key{1, ""}

func (r Reader) header(ctx context.Context) (h header, c Clock, err error) {
	rows, c, err := r.rows(ctx, query{keys: headerKey, columns: []string{"attributes", formatColumn}})
	if err == nil && len(rows) > 0 {
		h.Version = 1
		err = json.Unmarshal([]byte(cmp.Or(rows[0].attributes, "{}")), &h)
	}
	return h, c, err
}

// Now asks Spanner for the time, and checks that the rows are in today's format.
func (s *Store) Now(ctx context.Context) (Clock, error) {
	h, c, err := s.Latest().header(ctx)
	if err != nil || h.Version == 0 {
		return c, err
	}
	return c, checkFormat(h.Version)
}

func checkFormat(version int) error {
	switch {
	case version > format:
		return fmt.Errorf("%w: it has the newer format %d, so upgrade Spez", ErrFormat, version)
	case version == 0:
		return fmt.Errorf("%w: it is some other table, so choose another name", ErrFormat)
	case version < format:
		return ErrNotUpgraded
	}
	return nil
}

// Check returns nil if the whole queue exists in today's format.
func (s *Store) Check(ctx context.Context) error {
	missing, err := s.missing(ctx, s.messages)
	switch {
	case err != nil:
		return err
	case missing:
		return ErrNotFound
	}
	for _, q := range []query{
		{index: s.byState, columns: []string{"seq"}}, {index: s.byGroup, columns: []string{"seq"}},
		{table: s.floors, columns: []string{formatColumn}}, // the last to be created
	} {
		q.keys, q.tag = spanner.Key{""}.AsPrefix(), "check"
		if _, _, err := s.Latest().rows(ctx, q); spanner.ErrCode(err) == codes.NotFound {
			return fmt.Errorf("%s is missing, so %w", cmp.Or(q.index, q.table), ErrNotFound)
		} else if err != nil {
			return err
		}
	}
	_, err = s.Now(ctx)
	return err
}

// missing reports whether a table does not exist. If it does, and is not in today's format, that is an error.
func (s *Store) missing(ctx context.Context, table string) (bool, error) {
	columns, err := s.catalog(ctx, "column_name", "columns", table)
	if err != nil || len(columns) == 0 {
		return true, err
	}
	newest := 0
	for _, c := range columns {
		if version, err := strconv.Atoi(strings.TrimPrefix(c, formatPrefix)); err == nil {
			newest = max(newest, version)
		}
	}
	return false, checkFormat(newest)
}

// catalog returns what a view of the information schema lists for one of the queue's tables.
func (s *Store) catalog(ctx context.Context, column, view, table string) ([]string, error) {
	d, err := s.Dialect(ctx)
	if err != nil {
		return nil, err
	}
	return s.texts(ctx, d.Statement(
		"SELECT "+column+" FROM information_schema."+view+
			" WHERE LOWER(table_schema) = @p1 AND LOWER(table_name) = @p2",
		strings.ToLower(cmp.Or(s.schema, d.DefaultSchema())), strings.ToLower(s.unqualified(table))))
}

func (s *Store) texts(ctx context.Context, stmt spanner.Statement) (all []string, err error) {
	err = s.sql(ctx, "check", stmt, func(r *spanner.Row) error {
		all = append(all, r.ColumnValue(0).GetStringValue())
		return nil
	})
	return all, err
}

// Names returns the names of a database's queues, in order.
func Names(ctx context.Context, client *spanner.Client) ([]string, error) {
	s := &Store{Client: client}
	names, err := s.texts(ctx, spanner.NewStatement(`SELECT table_schema || '.' || table_name
		FROM information_schema.columns WHERE column_name IN ('last_claim_at', '`+senderColumn+`')
		GROUP BY table_schema, table_name HAVING COUNT(*) = 2`))
	if err != nil {
		return nil, err
	}
	d, err := s.Dialect(ctx)
	for i, name := range names {
		s.messages = strings.TrimPrefix(name, d.DefaultSchema()+".")
		var h header
		if len(name)-strings.Index(name, ".") > maxIdentifier { // it may have been shortened
			h, _, _ = s.Latest().header(ctx) // whoever opens the queue learns what is wrong with it
		}
		names[i] = cmp.Or(h.Name, s.messages)
	}
	slices.Sort(names)
	return names, err
}

// Create makes the queue, or migrates one of an earlier release. It only adds to the schema, and is safe to
// repeat, to race and to kill.
func (s *Store) Create(ctx context.Context, admin *database.DatabaseAdminClient) error {
	err := s.Check(ctx)
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNotUpgraded) {
		err = s.extendSchema(ctx, admin)
	}
	if err != nil {
		return err
	}
	if h, _, err := s.Latest().header(ctx); err != nil || h.Version == format {
		return err
	}
	if err := s.migrateSchedules(ctx); err != nil {
		return err
	}
	if err := s.addConstraint(ctx, admin); err != nil {
		return err
	}
	return s.Transact(ctx, "migrate", func(ctx context.Context, tx *Tx) error {
		old, _, err := tx.header(ctx)
		if err != nil || old.Version == format {
			return err
		}
		if old.Version > 0 {
			c := Controls{Keep: old.Keep, Limit: claim.Limit{Rate: old.Rate, Per: old.Per, InFlight: old.InFlight}}
			if old.Paused {
				c.PausedAt = time.Now()
			}
			tx.PutControls(c)
		}
		// Receivers of format 1 would pass over the controls. They watch this index entry, and refuse what it leads to.
		text, err := json.Marshal(header{Version: format, Name: s.name})
		tx.put(headerKey, "_control", Never, cells{"attributes": string(text), "sent_at": spanner.CommitTimestamp})
		return err
	})
}

// extendSchema adds whatever is missing. It needs admin only if something is.
func (s *Store) extendSchema(ctx context.Context, admin *database.DatabaseAdminClient) error {
	d, err := s.Dialect(ctx)
	if err != nil {
		return err
	}
	statements := s.DDL(d)
	for _, table := range []string{s.finished, s.controls} {
		if _, err := s.missing(ctx, table); err != nil && !errors.Is(err, ErrNotUpgraded) {
			return fmt.Errorf("%s: %w", table, err)
		}
	}
	isNew, err := s.missing(ctx, s.messages)
	noFloors, _ := s.missing(ctx, s.floors)
	if err == nil && !isNew && !noFloors && errors.Is(s.Check(ctx), ErrNotUpgraded) {
		return nil // only its rows are old
	}
	if admin == nil {
		return fmt.Errorf("%w, with an admin client", cmp.Or(err, ErrNotFound))
	}
	apply := func(statements ...string) error { return ddl.Apply(ctx, admin, s.Client.DatabaseName(), statements) }
	if isNew && s.schema != "" {
		failure := apply("CREATE SCHEMA " + d.Quote(s.schema))
		const find = "SELECT schema_name FROM information_schema.schemata WHERE schema_name = @p1"
		found, _ := s.texts(ctx, d.Statement(find, s.schema))
		if len(found) == 0 && failure != nil {
			return failure
		}
	}
	if !isNew {
		statements = s.UpgradeDDL(d)
	}
	return apply(statements...)
}

// addConstraint first makes dead letters of the rows that were inserted by hand and never delivered, which
// the constraint would refuse. They may be old, so whether they still run is for a person to say.
func (s *Store) addConstraint(ctx context.Context, admin *database.DatabaseAdminClient) error {
	exists := func() (bool, error) {
		found, err := s.catalog(ctx, "constraint_name", "table_constraints", s.messages)
		return slices.ContainsFunc(found, func(name string) bool { return strings.EqualFold(name, s.constraint) }), err
	}
	if found, err := exists(); found || err != nil {
		return err
	}
	d, err := s.Dialect(ctx)
	if err != nil {
		return err
	}
	strays := d.Statement("SELECT key_hash, message_key FROM " + d.Quote(s.messages) + " WHERE NOT (" +
		deliverable + ")")
	err = s.sql(ctx, "check", strays, func(src *spanner.Row) error {
		stray, err := decode(src)
		if err != nil {
			return err
		}
		return s.Transact(ctx, "migrate", func(ctx context.Context, tx *Tx) error { return tx.buryStray(ctx, stray) })
	})
	if err != nil {
		return err
	}
	statement := "ALTER TABLE " + d.Quote(s.messages) + " ADD " + s.constraintDDL(d)
	if admin == nil {
		return fmt.Errorf("%w, with an admin client or after this statement: %s", ErrNotUpgraded, statement)
	}
	err = ddl.Apply(ctx, admin, s.Client.DatabaseName(), []string{statement})
	if raced, _ := exists(); raced {
		return nil
	}
	return err
}

func (tx *Tx) buryStray(ctx context.Context, stray *Row) error {
	key := spanner.Key{stray.Hash, stray.Key}
	found, _, err := tx.rows(ctx, query{keys: key, columns: messageColumns})
	if err != nil || len(found) == 0 {
		return err
	}
	r := found[0]
	others, err := tx.get(ctx, Keyed(r.Key), query{columns: fenceColumns})
	if others[r.Key] != nil && r.Hash != keyHash(r.Key) {
		r.Key = ""
	}
	r = NewRow(r.Key, r.Group, r.Payload, r.attributes, time.Time{})
	tx.write(spanner.Delete(tx.messages, key))
	tx.insert(r)
	tx.Bury(r, "it was inserted by hand, and never delivered: use the statement of `spez queue sql`", time.Now())
	return err
}

// migrateSchedules moves the schedules of format 1, which were JSON in the state _cron, to rows of their own.
// None replaces one of today's format. It runs only until the header is written, or a deleted one could come back.
func (s *Store) migrateSchedules(ctx context.Context) error {
	for {
		old, _, err := s.Latest().rows(ctx, query{
			index: s.byState, keys: spanner.Key{"_cron"}.AsPrefix(), columns: stateIndexColumns, limit: maxMaintenance,
		})
		if err != nil || len(old) == 0 {
			return err
		}
		err = s.Transact(ctx, "migrate", func(ctx context.Context, tx *Tx) error {
			rows, err := tx.lockRows(ctx, Entries(old))
			if err != nil {
				return err
			}
			newer, err := tx.Schedules(ctx, Entries(rows))
			for _, r := range rows {
				tx.write(spanner.Delete(tx.messages, spanner.Key{r.Hash, r.Key}))
				if !slices.ContainsFunc(newer, func(other *Row) bool { return other.Key == r.Key }) {
					err = cmp.Or(err, tx.migrateSchedule(r))
				}
			}
			return err
		})
		if err != nil {
			return err
		}
	}
}

func (tx *Tx) migrateSchedule(r *Row) error {
	var old struct {
		Cron, Missed, Kind, Group string
		TimeZone                  string `json:"time_zone"`
		Attributes                map[string]string
		Next                      time.Time
	}
	if err := json.Unmarshal([]byte(r.attributes), &old); err != nil {
		return fmt.Errorf("schedule %q: %w", r.Key, err)
	}
	attributes := map[string]string{}
	maps.Copy(attributes, old.Attributes)
	if old.Kind != "" {
		attributes[AttrKind] = old.Kind
	}
	text, err := json.Marshal(attributes)
	moved := NewRow(r.Key, old.Group, r.Payload, string(text), time.Time{})
	moved.Timing = Timing{Cron: old.Cron, TimeZone: old.TimeZone, Missed: old.Missed, NextTick: old.Next}
	tx.PutSchedule(moved)
	return err
}
