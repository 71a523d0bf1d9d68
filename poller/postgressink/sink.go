// Package postgressink keeps a copy of a poller's tables in PostgreSQL, and checks it against the source.
//
// Each row has the ID of its last change, and takes only a change that is no older.
// Deletes are remembered in a side table. So a repeat, a late request and a rewind do no harm.
package postgressink

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
)

const (
	// recheck is how long a look at a table's shape holds.
	recheck = time.Minute
	// lockBuckets is the number of locks that a table's rows share. Lanes divide it, and so do not wait for each other.
	lockBuckets = 64
)

// Config configures a [Sink].
type Config struct {
	// Pool reaches the database of the copy. It is required. A table in no named
	// schema goes into the first of its search path.
	Pool *pgxpool.Pool
	// RoundTimestamps cuts nanoseconds from a timestamp that is not part of the key.
	// Otherwise such a row is rejected, since PostgreSQL keeps only microseconds.
	RoundTimestamps bool
}

// Sink is a [poller.Sink]. It is safe for concurrent use.
type Sink struct {
	cfg    Config
	tables sync.Map // the last *table that was made ready, by the source's name
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	if cfg.Pool == nil {
		return nil, errors.New("postgressink: Config.Pool is required")
	}
	return &Sink{cfg: cfg}, nil
}

// Describe names a table's copy, without the user or the password.
func (s *Sink) Describe(table string) poller.Destination {
	c := s.cfg.Pool.Config().ConnConfig
	return poller.Destination{
		Name:          fmt.Sprintf("postgres://%s/%s/%s", net.JoinHostPort(c.Host, fmt.Sprint(c.Port)), c.Database, path.Join(c.RuntimeParams["search_path"], table)),
		MaxBatchBytes: 1 << 20, Lasting: failure.IsRefusal,
	}
}

// Send applies a batch in one transaction and one round trip. It creates the table if the copy has never
// had it, and adds the columns that it lacks. A value that the copy cannot hold gives a [poller.Permanent] error.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	t, err := s.ready(ctx, b.Schema)
	if err != nil {
		return err
	}
	// One statement cannot touch a row twice.
	last := make(map[string]*event.Event, len(b.Events))
	for i := range b.Events {
		if e := &b.Events[i]; last[e.RowID()] == nil || e.ID >= last[e.RowID()].ID {
			last[e.RowID()] = e
		}
	}
	upserts, deletes := t.newRows(t.columns, len(last)), t.newRows(t.keys, 0)
	for i := range b.Events {
		switch e := &b.Events[i]; {
		case last[e.RowID()] != e:
		case e.Op != event.Delete:
			err = upserts.add(e)
		default:
			if err = deletes.add(e); errors.As(err, new(unfit)) {
				err = nil // the copy cannot have had a row with such a key
			}
		}
		if err != nil {
			return poller.Permanent(err)
		}
	}
	return s.apply(ctx, t, upserts, deletes)
}

func (s *Sink) apply(ctx context.Context, t *table, upserts, deletes *rows) error {
	// Without the locks an old upsert could miss the record of a delete that is yet to commit.
	buckets := map[int]bool{}
	for _, id := range slices.Concat(upserts.ids, deletes.ids) {
		buckets[(&event.Event{ID: id}).Lane(lockBuckets)] = true
	}
	var batch pgx.Batch
	batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
	batch.Queue("SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'")
	batch.Queue("SELECT pg_advisory_xact_lock(hashtext($1), n) FROM unnest($2::int[]) n", t.source, slices.Sorted(maps.Keys(buckets)))
	if len(upserts.ids) > 0 {
		batch.Queue(t.upsert, upserts.arguments(t.source)...)
	}
	if len(deletes.ids) > 0 {
		batch.Queue(t.delete, deletes.arguments(t.source)...)
	}
	batch.Queue("COMMIT")
	err := s.cfg.Pool.SendBatch(ctx, &batch).Close()
	if e, ok := errors.AsType[*pgconn.PgError](err); ok && t.blamesRow(e) {
		// The server's own message may quote the value.
		return poller.Permanent(fmt.Errorf("PostgreSQL refuses the row with SQLSTATE %s%s", e.Code, cmp.Or(reasons[e.Code], strings.TrimRight(" "+cmp.Or(e.ConstraintName, e.ColumnName), " "))))
	} else if ok {
		s.tables.CompareAndDelete(t.source, t) // it may have been altered
	}
	return explain(err)
}

var reasons = map[string]string{"54000": ": its key, or a value with an index, is too long"}

// blamesRow reports whether an error is about a row's values.
func (t *table) blamesRow(e *pgconn.PgError) bool {
	if e.Code == "23502" { // NULL in a column that forbids it, which all rows would share if it is not one of ours
		return slices.ContainsFunc(t.columns, func(c column) bool { return c.name == e.ColumnName })
	}
	return strings.HasPrefix(e.Code, "22") || strings.HasPrefix(e.Code, "23") || e.Code == "54000"
}

// explain tells an outage from a refusal.
func explain(err error) error {
	e, fromServer := errors.AsType[*pgconn.PgError](err)
	switch {
	case err == nil, failure.IsRefusal(err):
		return err
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return failure.Refuse("%w", err)
	case !fromServer, slices.Contains([]string{"08", "40", "53", "55", "57", "58"}, e.Code[:2]):
		return failure.Outage(fmt.Errorf("PostgreSQL is away or busy: %w", err))
	case e.Code == "42501":
		return failure.Refuse("PostgreSQL refuses this user: grant it the tables of the copy and %s, or the right to create them: %w", deletesTable, err)
	case slices.Contains([]string{"25", "28", "3D", "3F", "42"}, e.Code[:2]):
		return failure.Refuse("PostgreSQL refuses: check the sink's user, password and database, and the table: %w", err)
	}
	return failure.Refuse("PostgreSQL refuses with SQLSTATE %s, and its log says why", e.Code) // a trigger's message may quote a row
}

// ready returns the table for a schema, and looks at the copy unless it has lately.
func (s *Sink) ready(ctx context.Context, schema *avro.Schema) (*table, error) {
	if known, ok := s.tables.Load(schema.Table()); ok {
		if t := known.(*table); t.schema.Name() == schema.Name() && time.Since(t.seen) < recheck {
			return t, nil
		}
	}
	return s.prepare(ctx, schema, extend)
}

// CheckSchema returns an error, with the difference, if a table's copy cannot take its events. It changes nothing.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	_, err := s.prepare(ctx, schema, look)
	return err
}

// Create creates a table's copy, or adds the columns that it lacks. Unlike Send, it also creates
// one that was dropped. It is safe to repeat and to race.
func (s *Sink) Create(ctx context.Context, schema *avro.Schema) error {
	_, err := s.prepare(ctx, schema, create)
	return err
}

// DDL returns the statements that create a table's copy and the side table, for a migration tool.
func DDL(schema *avro.Schema) ([]string, error) {
	t, err := newTable(schema, false)
	if err != nil {
		return nil, err
	}
	return append(slices.Clip(deletesDDL), t.createDDL(true)...), nil
}
