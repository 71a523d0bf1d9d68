package postgressink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
)

// VerifyConfig says what [Sink.Verify] is to check.
type VerifyConfig struct {
	// Feed is the feed that fills the copy, and Table one of its tables. Both are required.
	Feed  *poller.Poller
	Table string
	// Timeout bounds the wait for the feed, which must be running, to catch up. The default is a minute.
	Timeout time.Duration
	// Repair mends each difference, unless its row has changed since.
	Repair bool
	// OnDifference and OnProgress may be nil.
	OnDifference func(Difference)
	OnProgress   func(Report)
}

// Difference is a row that the copy has wrong.
type Difference struct {
	// Key is the row's key, as in ID=7. It is row data.
	Key string
	// Problem is "missing", "extra", "differs in" some columns, or why the copy cannot hold the row.
	Problem  string
	Repaired bool
}

// Report is how far a check has got.
type Report struct {
	// Time is the moment as of which the source is read.
	Time time.Time
	// Rows have been read from the source, and the copy has Total.
	Rows, Total int64
	// Changed are the copy's rows that are newer than Time, and so are set aside.
	Changed               int64
	Differences, Repaired int64
}

// Verify compares a table's copy with its source, while both may be written. It waits until the feed
// has sent all up to the present, and reads the source as of then. Its memory does not grow with the table.
// It holds a snapshot of the copy meanwhile, and the source must keep old versions for as long.
func (s *Sink) Verify(ctx context.Context, cfg VerifyConfig) (Report, error) {
	at, err := settled(ctx, cfg)
	if err != nil {
		return Report{}, err
	}
	schema, err := cfg.Feed.Schema(ctx, cfg.Table)
	if err != nil {
		return Report{}, err
	}
	v := &verifier{VerifyConfig: cfg, sink: s, Report: Report{Time: at}}
	v.now = event.NewID(event.Change{CommitTime: v.Time, Snapshot: true})[rowIDLength:]
	if v.table, err = s.prepare(ctx, schema, extend); err != nil {
		return v.Report, err
	}
	// A connection of its own leaves the pool to the repairs, however small it is.
	pooled, err := s.cfg.Pool.Acquire(ctx)
	if err != nil {
		return v.Report, explain(err)
	}
	conn := pooled.Hijack()
	defer conn.Close(ctx)
	if v.tx, err = conn.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}); err != nil {
		return v.Report, explain(err)
	}
	err = v.run(ctx)
	if spanner.ErrCode(err) == codes.FailedPrecondition {
		err = fmt.Errorf("the check outlasted the source's old versions: raise version_retention_period: %w", err)
	}
	return v.Report, err
}

// settled returns a time up to which the feed has sent all. It is later than any snapshot or
// backfill that was under way, which would not have told the copy of the rows that it passed over.
func settled(ctx context.Context, cfg VerifyConfig) (_ time.Time, err error) {
	timeout := cmp.Or(cfg.Timeout, time.Minute)
	deadline := time.Now().Add(timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	defer func() {
		if err != nil && !time.Now().Before(deadline) { // a call may end by its deadline before ctx says so
			err = fmt.Errorf("waited %v for the feed to send %s: run the feed, or raise the timeout: %w", timeout, cfg.Table, err)
		}
	}()
	status, err := cfg.Feed.Feed().Status(ctx)
	if err == nil && (len(status.Backfills) > 0 || !slices.ContainsFunc(status.Tables, func(name string) bool { return strings.EqualFold(name, cfg.Table) })) {
		if err = cfg.Feed.Wait(ctx, time.Time{}); err == nil {
			status, err = cfg.Feed.Feed().Status(ctx)
		}
	}
	if err != nil {
		return time.Time{}, err
	}
	return status.Time, cfg.Feed.Wait(ctx, status.Time)
}

// verifier compares the source at one time with one snapshot of the copy.
type verifier struct {
	VerifyConfig
	Report
	sink  *Sink
	table *table
	tx    pgx.Tx
	// now is the change part of a snapshot's ID at that time.
	now string
	// paired counts the copy's rows that are no newer, and have a row in the source.
	paired int64
}

func (v *verifier) run(ctx context.Context) error {
	count := fmt.Sprintf("SELECT count(*), count(*) FILTER (WHERE %s > $1) FROM %s", changeOf(idColumn), v.table.name.Sanitize())
	if err := v.tx.QueryRow(ctx, count, v.now).Scan(&v.Total, &v.Changed); err != nil {
		return explain(err)
	}
	if err := v.read(ctx, v.compare); err != nil || v.paired == v.Total-v.Changed {
		return err
	}
	return v.findExtra(ctx)
}

// read passes on the source's rows, and reads ahead meanwhile.
func (v *verifier) read(ctx context.Context, each func(context.Context, poller.Batch) error) error {
	batches := make(chan poller.Batch, 2)
	group, reading := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(batches)
		return v.Feed.Read(reading, v.Table, v.Time, func(b poller.Batch) error {
			select {
			case batches <- b:
				return nil
			case <-reading.Done():
				return reading.Err()
			}
		})
	})
	group.Go(func() error {
		for b := range batches {
			if b.Schema.Name() != v.table.schema.Name() {
				return errors.New("the table's columns have just changed, or these settings send others than the feed does")
			} else if err := each(ctx, b); err != nil {
				return err
			}
		}
		return nil
	})
	return group.Wait()
}

// compare has the server find the rows of a batch that the copy lacks or has otherwise.
func (v *verifier) compare(ctx context.Context, b poller.Batch) error {
	t := v.table
	source, events := t.newRows(t.columns, len(b.Events)), make([]event.Event, 0, len(b.Events))
	for _, e := range b.Events {
		if err := source.add(&e); err != nil {
			v.note(v.keyOf(e), err.Error(), false)
		} else {
			events = append(events, e)
		}
	}
	var numbers []int
	var problems []string
	var paired int64
	// OFFSET keeps the lookups by key: any other plan would read the whole copy for each batch.
	err := v.tx.QueryRow(ctx, fmt.Sprintf(`SELECT count(*) FILTER (WHERE paired), array_agg(n) FILTER (WHERE problem <> ''), array_agg(problem) FILTER (WHERE problem <> '') FROM (
		SELECT b.n, %[1]s <= %[2]s AS paired, CASE
			WHEN t.%[3]s IS NULL THEN CASE WHEN NOT %[4]s THEN 'missing' END
			WHEN %[1]s <= %[2]s AND (%[5]s) THEN 'differs in' || concat(%[6]s) END AS problem
		FROM %[7]s LEFT JOIN LATERAL (SELECT * FROM %[8]s AS t WHERE %[9]s OFFSET 0) t ON true OFFSET 0) compared`,
		changeOf("t."+idColumn), changeOf("b.id"), idColumn, deletedAfter, list(t.columns, "t.NAME IS DISTINCT FROM b.c#::TYPE", " OR "),
		concatenation(t.columns), from(t.columns), t.name.Sanitize(), t.sameKey()), source.arguments(t.source)...).Scan(&paired, &numbers, &problems)
	if err != nil {
		return explain(err)
	}
	wrong, problemOf := make([]event.Event, len(numbers)), map[string]string{}
	for i, n := range numbers {
		wrong[i], problemOf[events[n-1].ID] = events[n-1], v.named(problems[i])
	}
	err = failure.Bisect(wrong, func(part []event.Event) (split bool, err error) {
		if v.Repair && len(part) > 0 {
			err = v.sink.Send(ctx, poller.Batch{Schema: b.Schema, Events: part})
		}
		if err != nil && (!poller.IsPermanent(err) || len(part) > 1) {
			return true, unlessPermanent(err)
		}
		for _, e := range part {
			if err != nil {
				problemOf[e.ID] += ", and " + err.Error()
			}
			v.note(v.keyOf(e), problemOf[e.ID], v.Repair && err == nil)
		}
		return false, nil
	})
	if v.paired, v.Rows = v.paired+paired, v.Rows+int64(len(b.Events)); v.OnProgress != nil {
		v.OnProgress(v.Report)
	}
	return err
}

func unlessPermanent(err error) error {
	if poller.IsPermanent(err) {
		return nil
	}
	return err
}

// concatenation lists the places of the columns that differ. A function takes only 100 arguments, and an array any number.
func concatenation(columns []column) string {
	return "' ', array_to_string(ARRAY[" + list(columns, "CASE WHEN t.NAME IS DISTINCT FROM b.c#::TYPE THEN # END", ", ") + "], ' ')"
}

// named puts the names of columns in place of their places.
func (v *verifier) named(problem string) string {
	places, differs := strings.CutPrefix(problem, "differs in ")
	if !differs {
		return problem
	}
	var names []string
	for place := range strings.FieldsSeq(places) {
		i, _ := strconv.Atoi(place) // the query wrote it
		names = append(names, v.table.columns[i].name)
	}
	return "differs in " + strings.Join(names, ", ")
}

// findExtra reads the source again, to find the rows that only the copy has. The source's keys
// go into a temporary table, since a hashed key of the copy cannot be looked up in the source.
func (v *verifier) findExtra(ctx context.Context) error {
	t := v.table
	if _, err := v.tx.Exec(ctx, "CREATE TEMPORARY TABLE spez_keys ("+list(t.keys, "c# TYPE", ", ")+")"); err != nil {
		return explain(err)
	}
	err := v.read(ctx, func(ctx context.Context, b poller.Batch) error {
		keys := t.newRows(t.keys, len(b.Events))
		for _, e := range b.Events {
			_ = keys.add(&e) // compare has reported a key that does not fit
		}
		_, err := v.tx.Exec(ctx, "INSERT INTO spez_keys SELECT "+list(t.keys, "c#::TYPE", ", ")+" FROM "+from(t.keys)+" WHERE $1 = ''", keys.arguments("")...)
		return explain(err)
	})
	if err != nil {
		return err
	}
	found, _ := v.tx.Query(ctx, fmt.Sprintf("SELECT rpad(%s, %d, '0') || $1, ARRAY[%s] FROM %s AS t WHERE %s <= $1 AND NOT EXISTS (SELECT FROM spez_keys b WHERE %s)",
		rowOf(idColumn), rowIDLength, list(t.keys, "t.NAME::text", ", "), t.name.Sanitize(), changeOf(idColumn), t.sameKey()), v.now)
	var id string
	var key []pgtype.Text
	extra := t.newRows(t.keys, 0)
	_, err = pgx.ForEachRow(found, []any{&id, &key}, func() (err error) {
		for i := range key {
			extra.values[i] = append(extra.values[i], key[i])
		}
		if extra.ids = append(extra.ids, id); len(extra.ids) == 1000 {
			err = v.remove(ctx, extra)
			extra = t.newRows(t.keys, 0)
		}
		return err
	})
	if err != nil {
		return explain(err)
	}
	return v.remove(ctx, extra)
}

func (v *verifier) remove(ctx context.Context, extra *rows) error {
	if v.Repair && len(extra.ids) > 0 {
		if err := v.sink.apply(ctx, v.table, &rows{}, extra); err != nil {
			return err
		}
	}
	for n := range extra.ids {
		v.note(v.key(func(i int) string { return extra.values[i][n].String }), "extra", v.Repair)
	}
	return nil
}

func (v *verifier) key(value func(i int) string) string {
	parts := make([]string, len(v.table.keys))
	for i, c := range v.table.keys {
		parts[i] = c.name + "=" + value(i)
	}
	return strings.Join(parts, ", ")
}

func (v *verifier) keyOf(e event.Event) string {
	row, _ := v.table.schema.Decode(e.Format, e.Data) // the poller has just encoded it
	return v.key(func(i int) string { return fmt.Sprint(cmp.Or(row[v.table.keys[i].place].AsInterface(), any("NULL"))) })
}

func (v *verifier) note(key, problem string, repaired bool) {
	if v.Differences++; repaired {
		v.Repaired++
	}
	if v.OnDifference != nil {
		v.OnDifference(Difference{key, problem, repaired})
	}
}
