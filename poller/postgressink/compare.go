package postgressink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
)

// comparison compares one snapshot of a table's copy with the source at the same time.
type comparison struct {
	VerifyConfig
	Report
	session
	tell  func(Difference)
	table *table
	// paired counts the copy's rows that have a row in the source.
	paired int64
}

func (c *comparison) run(ctx context.Context) error {
	if err := c.load(ctx); err != nil {
		return err
	}
	if err := c.row(ctx, "SELECT count(*) FROM "+c.table.name).Scan(&c.Total); err != nil {
		return err
	}
	if err := c.exec(ctx, lookUpByKey); err != nil {
		return err
	}
	query := c.differencesSQL()
	err := c.read(ctx, func(b poller.Batch) error { return c.compareBatch(ctx, query, b) })
	if err != nil || c.paired == c.Total {
		return err
	}
	return c.findExtra(ctx)
}

// load finds the table's shape, and the time at which it stands.
func (c *comparison) load(ctx context.Context) error {
	if err := c.exec(ctx, "SET LOCAL idle_in_transaction_session_timeout = 0"); err != nil {
		return err
	}
	schema, err := c.Feed.Schema(ctx, c.Table)
	if err != nil {
		return sourceError{err}
	}
	source := schema.Table()
	all, err := c.survey(ctx, []string{source})
	if err != nil {
		return err
	}
	row, r := all.stored[source], all.relations[source]
	if row == nil || feedName(row.Record.Feed) != c.Feed.Feed().Name {
		return failure.Refuse("feed %s keeps no copy of %s there: use the settings of the feed that does",
			c.Feed.Feed().Name, source)
	}
	c.table = row.table
	if !row.Record.Filled || row.damage(r, true) != "" {
		return failure.Refuse("the copy of %s is being resynced: try again once `spez wait` has returned", source)
	}
	p, err := c.progress(ctx, row.Record.Feed, "")
	if c.Time = p.through(); err != nil {
		return err
	}
	if !slices.Equal(row.Record.Columns, copysink.Tags(schema.Columns())) {
		return errOtherColumns
	}
	return nil
}

var errOtherColumns = failure.Refuse("the table's columns have just changed, or these settings send others than " +
	"the feed does")

// read passes on the source's rows, and reads ahead meanwhile.
func (c *comparison) read(ctx context.Context, each func(poller.Batch) error) error {
	batches := make(chan poller.Batch, 2)
	group, reading := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(batches)
		err := c.Feed.Read(reading, c.Table, c.Time, func(b poller.Batch) error {
			select {
			case batches <- b:
				return nil
			case <-reading.Done():
				return reading.Err()
			}
		})
		if err != nil {
			return sourceError{err}
		}
		return nil
	})
	group.Go(func() error {
		for b := range batches {
			if len(b.Rows) == 0 {
				return failure.Refuse("the feed must have this sink for table %s", c.Table)
			}
			if strings.Join(copysink.Tags(b.Schema.Columns()), "") != c.table.shape() {
				return errOtherColumns
			}
			if err := each(b); err != nil {
				return err
			}
		}
		return nil
	})
	return group.Wait()
}

// query runs a statement on the rows of a batch.
func (c *comparison) query(ctx context.Context, sql string, b poller.Batch) ([][][]byte, error) {
	given, err := c.table.encode(b)
	if err != nil {
		return nil, sourceError{err}
	}
	values, oids, formats := parameters(given.arrays())
	result := c.tx.Conn().PgConn().ExecParams(ctx, sql, values, oids, formats, nil).Read()
	return result.Rows, result.Err
}

// lookup joins each given row b to its row t of the copy. OFFSET keeps that a lookup by key.
func (c *comparison) lookup(join string) string {
	return fmt.Sprintf("%s %s LATERAL (SELECT t.*, t.tableoid AS _spez_id_table, t.ctid AS _spez_id_place FROM %s t "+
		"WHERE %s OFFSET 0) t ON true",
		c.table.given(0), join, c.table.name, c.table.sameRow((*column).fromGiven))
}

// differencesSQL selects the key and the problem of each given row that the copy lacks or has otherwise.
func (c *comparison) differencesSQL() string {
	t := c.table
	names := join(t.columns, ", ", func(k *column) string {
		return "CASE WHEN " + k.differs() + " THEN " + literal(k.Name) + " END"
	})
	return fmt.Sprintf(`SELECT %s, CASE WHEN t._spez_id_place IS NULL THEN 'missing' ELSE 'differs in ' ||
		array_to_string(ARRAY[%s], ', ') END
		FROM %s WHERE CASE WHEN t._spez_id_place IS NULL THEN true ELSE %s END ORDER BY b.n`,
		c.givenKey(), names, c.lookup("LEFT JOIN"), join(t.columns, " OR ", (*column).differs))
}

// differs is the condition that a row t of the copy has another value than a given row b.
func (c *column) differs() string {
	test := "t." + c.quoted() + " IS DISTINCT FROM " + c.fromGiven()
	if c.holdsExactText() || !slices.Contains([]string{"STRING", "TIMESTAMP", "JSON"}, c.base) {
		return test
	}
	return fmt.Sprintf("%s OR t.%s->%s IS DISTINCT FROM b.exact->%[3]s", test, exactColumn, literal(c.name))
}

func (c *comparison) givenKey() string {
	return c.table.keyText("b.exact", func(k *column) string { return "b." + k.alias() })
}

func (c *comparison) compareBatch(ctx context.Context, query string, b poller.Batch) error {
	places := make([]int, len(b.Events))
	for i := range places {
		places[i] = i
	}
	err := failure.Bisect(places, func(places []int) (split bool, err error) {
		from, to := places[0], places[0]+len(places)
		part := poller.Batch{Schema: b.Schema, Events: b.Events[from:to], Keys: b.Keys[from:to], Rows: b.Rows[from:to]}
		var found [][][]byte
		err = c.try(ctx, func() (err error) {
			found, err = c.query(ctx, query, part)
			return err
		})
		if e, ok := errors.AsType[*pgconn.PgError](err); ok && blamesRow(e) {
			if len(places) > 1 {
				return true, nil
			}
			// Only a row that the copy has is converted, so this one has an older version there.
			found, err = c.query(ctx, "SELECT "+c.givenKey()+", "+literal(refusalReason(e))+" FROM "+c.table.given(0), part)
		}
		c.paired += int64(len(places))
		for _, row := range found {
			if string(row[1]) == "missing" {
				c.paired--
			}
			c.note(Difference{Key: string(row[0]), Problem: string(row[1])})
		}
		return false, err
	})
	if c.Rows += int64(len(b.Events)); c.OnProgress != nil {
		c.OnProgress(c.Report)
	}
	return err
}

// findExtra reads the source again, to find the rows that only the copy has. The others
// go into a temporary table, since a hashed key of the copy cannot be looked up in the source.
func (c *comparison) findExtra(ctx context.Context) error {
	t := c.table
	if err := c.exec(ctx, "CREATE TEMPORARY TABLE spez_paired (part oid, place tid) ON COMMIT DROP"); err != nil {
		return err
	}
	note := "INSERT INTO pg_temp.spez_paired SELECT t._spez_id_table, t._spez_id_place FROM " + c.lookup("JOIN")
	err := c.read(ctx, func(b poller.Batch) error {
		_, err := c.query(ctx, note, b)
		return err
	})
	if err != nil {
		return err
	}
	if err := c.exec(ctx, "SET LOCAL enable_seqscan = on; ANALYZE pg_temp.spez_paired"); err != nil {
		return err
	}
	extra := fmt.Sprintf("SELECT %s FROM %s t WHERE NOT EXISTS (SELECT FROM pg_temp.spez_paired p WHERE p.part = "+
		"t.tableoid AND p.place = t.ctid)",
		t.keyText("t."+exactColumn, func(k *column) string { return "t." + k.quoted() }), t.name)
	var key string
	_, err = pgx.ForEachRow(c.rows(ctx, extra), []any{&key}, func() error {
		c.note(Difference{Key: key, Problem: "extra"})
		return nil
	})
	return err
}

func (c *comparison) note(d Difference) {
	c.Differences++
	c.tell(d)
}
