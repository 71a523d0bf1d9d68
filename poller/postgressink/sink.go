// Package postgressink keeps a copy of a poller's tables in PostgreSQL, and checks it against the source.
//
// Send only appends changes to a staging table. When the poller says that all changes up to some time are
// confirmed, one transaction moves them into the users' tables and writes that time into spez_progress.
// So a reader sees the source as it was at one moment, and can tell which.
package postgressink

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
)

// Config configures a [Sink].
type Config struct {
	// Pool reaches the database of the copy. It is required. A table in no named
	// schema goes into the first of its search path.
	Pool *pgxpool.Pool
}

// Sink is a [poller.Sink] that keeps a copy. It is safe for concurrent use.
type Sink struct {
	pool *pgxpool.Pool
	// searchPath is set in each transaction, since a pooler would refuse it for a connection.
	searchPath string
	ownsPool   bool

	writers sync.Map // the *writer that stages the rows of each schema, by its name
	fills   sync.Map // the *writer of each table that was last seen getting its first snapshot, by the source's name
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	if cfg.Pool == nil {
		return nil, errors.New("postgressink: Config.Pool is required")
	}
	return &Sink{pool: cfg.Pool, searchPath: cfg.Pool.Config().ConnConfig.RuntimeParams["search_path"]}, nil
}

// name names the copy, or a table in it, without the user or the password.
func (s *Sink) name(table string) string {
	c := s.pool.Config().ConnConfig
	address := net.JoinHostPort(c.Host, fmt.Sprint(c.Port))
	return fmt.Sprintf("postgres://%s/%s/%s", address, c.Database, path.Join(s.searchPath, table))
}

// Describe names a table's copy, and asks for typed rows.
func (s *Sink) Describe(table string) poller.Destination {
	return poller.Destination{
		Name: s.name(table), MaxBatchBytes: 1 << 20, Lasting: failure.IsRefusal,
		Rows: true, Copy: keeper{s}, Atomic: true,
	}
}

// Send stages a batch, in one round trip that takes no lock on the users' tables.
// Only the snapshot of a table that was empty goes straight into it.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	if b.Feed == "" || len(b.Rows) != len(b.Events) {
		return failure.Refuse("a copy takes rows only from its own feed: to fill it again, run `spez resync`")
	}
	w, err := s.writerFor(b.Schema)
	if err != nil {
		return err
	}
	rows, err := w.table.encode(b)
	if err != nil {
		return poller.Unsendable(err)
	}
	reads := readsOf(b.Events)
	if f := s.fillFor(b, w); f != nil && !rows.nullKey {
		if done, err := s.insert(ctx, f, b.Feed, rows, reads); done || err != nil {
			return err
		}
	}
	return s.stage(ctx, w, b.Feed, rows, reads)
}

// writer has the statement that stages or inserts the rows of one shape.
type writer struct {
	table *table
	shape string
	sql   string
}

func (s *Sink) writerFor(schema *avro.Schema) (*writer, error) {
	if known, ok := s.writers.Load(schema.Name()); ok {
		return known.(*writer), nil
	}
	t, err := newTable(schema.Table(), schema.Columns())
	if err != nil {
		return nil, err
	}
	w := &writer{table: t, shape: t.shape(), sql: t.stageSQL()}
	s.writers.Store(schema.Name(), w)
	return w, nil
}

// fillFor returns the writer by which a batch may go directly into its table, or nil.
func (s *Sink) fillFor(b poller.Batch, w *writer) *writer {
	known, _ := s.fills.Load(w.table.source)
	f, _ := known.(*writer)
	if f == nil || f.shape != w.shape {
		return nil
	}
	for i := range b.Events {
		if b.Events[i].Op != event.Snapshot {
			return nil
		}
	}
	return f
}

// reads is the span, in marks, of a batch's rows that were read from the source and are not changes.
type reads struct{ first, last string }

func readsOf(events []event.Event) (r reads) {
	for i := range events {
		e := &events[i]
		if e.TransactionID != "" || i > 0 && r.first != "" && e.CommitTime.Equal(events[i-1].CommitTime) {
			continue
		}
		mark := copysink.Mark(e.CommitTime)
		if r.first == "" || mark < r.first {
			r.first = mark
		}
		r.last = max(r.last, mark)
	}
	return r
}

// The statements of a batch with reads. No step runs between them and its commit.
const (
	lockShared = "SELECT pg_advisory_xact_lock_shared(" + feedLock + ")"
	findLate   = "SELECT FROM " + feedsTable + " WHERE owner = $1 AND applied > $2"
	noteRead   = "UPDATE " + tablesTable + " SET last_read = $3 WHERE owner = $1 AND table_name = $2 AND last_read < $3"
)

// queueReads returns the place among the results of the query that finds the batch late.
func (p *pipeline) queueReads(feed, table string, r reads) int {
	p.queue(lockShared, nil, feedName(feed))
	p.queue(noteRead, nil, feed, table, r.last)
	return p.queue(findLate, nil, feed, r.first)
}

// insert tries to put a batch of a first snapshot into its table. Whatever the table has against it,
// such as a repeat or a constraint, is left to the step that finds the batch staged.
func (s *Sink) insert(ctx context.Context, f *writer, feed string, rows *rows, r reads) (done bool, err error) {
	p := s.newPipeline()
	p.queueReads(feed, f.table.source, r)
	insert := p.queue(f.sql, rows.arrays(), feed, f.shape, r.first)
	results, err := p.run(ctx)
	if errors.As(err, new(*pgconn.PgError)) {
		return false, nil
	} else if err != nil {
		return false, explain(err)
	}
	return results[insert].CommandTag.RowsAffected() > 0, nil
}

func (s *Sink) stage(ctx context.Context, w *writer, feed string, rows *rows, r reads) error {
	p, late := s.newPipeline(), -1
	if r.first != "" {
		late = p.queueReads(feed, w.table.source, r)
	}
	p.queue(w.sql, rows.arrays(), fmt.Sprint(feedKey(feed)))
	results, err := p.run(ctx)
	e, _ := errors.AsType[*pgconn.PgError](err)
	switch {
	case e != nil && blamesRow(e):
		return poller.Permanent(errors.New(refusalReason(e)))
	case e != nil && e.Code == undefinedTable:
		return failure.Outage(fmt.Errorf("the copy has lost %s, which its feed makes anew: %w", stagedTable, err))
	case err != nil:
		return explain(err)
	case late >= 0 && len(results[late].Rows) > 0:
		// A later delete has left no trace, so the rows might bring back one that is gone.
		return failure.Outage(errors.New("the copy moved past the time at which these rows were read: try again"))
	}
	return nil
}

// feedName returns the NAME of a feed that is given as NAME@SOURCE.
func feedName(feed string) string {
	name, _, _ := strings.Cut(feed, "@")
	return name
}
