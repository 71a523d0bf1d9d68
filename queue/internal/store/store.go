// Package store is a queue's tables: their schema and migration, and every read and write of them.
//
// Spanner locks each range that a transaction reads, and steps over deleted entries for a week. So a [Tx] reads
// only by key, ranges are read without locks by a [Reader], and each such read starts at a floor: see [Floors].
package store

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/googleapis/gax-go/v2/apierror"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue/internal/claim"
)

// Package queue exports and describes these.
var (
	ErrNotFound    = errors.New("the queue does not exist: create it with `spez queue create` or queue.Create")
	ErrFormat      = errors.New("the table is not in this release's queue format")
	ErrNotUpgraded = fmt.Errorf("%w: an earlier one made it, so run `spez queue create` or queue.Create", ErrFormat)
	ErrDuplicate   = errors.New("a message with this key is already in the queue")
	ErrInFlight    = errors.New("a receiver holds the message")
	ErrBlocked     = errors.New("an earlier message of its group holds it up")
)

// CallTimeout bounds each read and transaction. Without it, the client waits out an outage in silence.
const CallTimeout = time.Minute

// callContext returns the context of one read. It has ctx's end, trace and metadata, and none of its other values,
// by which the client would take a read without locks beside a transaction for a nested transaction.
func callContext(ctx context.Context) (context.Context, context.CancelFunc) {
	md, _ := metadata.FromOutgoingContext(ctx)
	apart := trace.ContextWithSpan(metadata.NewOutgoingContext(valueless{ctx}, md), trace.SpanFromContext(ctx))
	return context.WithTimeout(apart, CallTimeout)
}

type valueless struct{ context.Context }

func (valueless) Value(any) any { return nil }

// Store reaches one queue. It is safe for concurrent use.
type Store struct {
	Tables
	Client *spanner.Client
	// Committed is told of each of the queue's own transactions.
	Committed func(ctx context.Context, what string, began time.Time, err error)

	knownDialect atomic.Pointer[dialect.Dialect]
}

// Address is the same for all Stores of one queue.
func (s *Store) Address() string { return s.Client.DatabaseName() + "/" + strings.ToLower(s.name) }

// Dialect returns the database's dialect.
func (s *Store) Dialect(ctx context.Context) (dialect.Dialect, error) {
	if d := s.knownDialect.Load(); d != nil {
		return *d, nil
	}
	ctx, cancel := callContext(ctx)
	defer cancel()
	d, err := dialect.Of(ctx, s.Client)
	if err == nil {
		s.knownDialect.Store(&d)
	}
	return d, err
}

// Wrap names the queue and the operation in err.
func (s *Store) Wrap(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("queue %s: %s: %w", s.name, what, err)
}

// Explain is [Store.Wrap]. Where Spanner only says that a table, column or index is unknown, it finds out why.
func (s *Store) Explain(ctx context.Context, what string, err error) error {
	switch spanner.ErrCode(err) {
	case codes.NotFound, codes.InvalidArgument, codes.FailedPrecondition:
		if cause := s.Check(ctx); Unusable(cause) {
			err = cause
		}
	}
	return s.Wrap(what, err)
}

// Unusable reports whether err says that waiting will not make the queue work.
func Unusable(err error) bool { return errors.Is(err, ErrNotFound) || errors.Is(err, ErrFormat) }

// IsDuplicate reports whether a commit failed over a key of this queue. Unless Spanner names the table in a
// detail of its error, only the text tells which it was.
func (s *Store) IsDuplicate(err error) bool {
	if errors.Is(err, ErrDuplicate) || spanner.ErrCode(err) != codes.AlreadyExists {
		return errors.Is(err, ErrDuplicate)
	}
	text := spanner.ErrDesc(err)
	if api, ok := errors.AsType[*apierror.APIError](err); ok && api.Details().ResourceInfo != nil {
		text += " table " + api.Details().ResourceInfo.GetResourceName()
	}
	return regexp.MustCompile(`(?i)\btable:? ["'\x60]?` + regexp.QuoteMeta(s.messages) + `\b`).MatchString(text)
}

// Clock follows Spanner's time with the host's monotonic clock, so that a host's wall clock decides nothing.
type Clock struct {
	// Read is the timestamp of a strong read.
	Read time.Time
	// local is from before that read, so the estimate errs late: a lease never ends sooner than its holder believes.
	local time.Time
}

// At returns Spanner's time at a time of the host.
func (c Clock) At(local time.Time) time.Time { return c.Read.Add(local.Sub(c.local)) }

// Reader reads without locks: as of a time, or the latest if that is zero. Only the one in a [Tx] locks.
type Reader struct {
	*Store
	At    time.Time
	rw    *spanner.ReadWriteTransaction
	sqlTx *sql.Tx
}

// Latest returns a Reader whose every read is a strong one.
func (s *Store) Latest() Reader { return Reader{Store: s} }

// query is one read. The queue reads by key and not by SQL, so one path serves both dialects and no plan can go wrong.
type query struct {
	table, index string // the default is the table of messages
	keys         spanner.KeySet
	columns      []string
	limit        int
	tag          string
	// exclusive is for rows that will be written. With shared locks, two rivals would both read and then deadlock.
	exclusive bool
	// background lets the application's own work go first.
	background bool
}

// each calls f with each row, and returns the clock of a read without locks.
func (r Reader) each(ctx context.Context, q query, f func(*spanner.Row) error) (c Clock, err error) {
	ctx, cancel := callContext(ctx)
	defer cancel()
	table := cmp.Or(q.table, r.messages)
	opts := &spanner.ReadOptions{Index: q.index, Limit: q.limit, RequestTag: "spez-queue-" + cmp.Or(q.tag, "read")}
	if q.background {
		opts.Priority = sppb.RequestOptions_PRIORITY_LOW
	}
	if r.rw != nil {
		if q.exclusive {
			opts.LockHint = sppb.ReadRequest_LOCK_HINT_EXCLUSIVE
		}
		return c, r.rw.ReadWithOptions(ctx, table, q.keys, q.columns, opts).Do(f)
	}
	tx := r.Client.Single()
	if !r.At.IsZero() {
		tx = tx.WithTimestampBound(spanner.ReadTimestamp(r.At))
	}
	c.local = time.Now()
	if err := tx.ReadWithOptions(ctx, table, q.keys, q.columns, opts).Do(f); err != nil {
		return Clock{}, err
	}
	c.Read, err = tx.Timestamp()
	return c, err
}

// rows returns rows in the order of the table or index.
func (r Reader) rows(ctx context.Context, q query) (rows []*Row, c Clock, err error) {
	c, err = r.each(ctx, q, func(src *spanner.Row) error {
		row, err := decode(src)
		rows = append(rows, row)
		return err
	})
	return rows, c, err
}

// get returns those of the wanted messages that exist, by key.
func (r Reader) get(ctx context.Context, wanted []*claim.Entry, q query) (map[string]*Row, error) {
	byKey := make(map[string]*Row, len(wanted))
	if len(wanted) == 0 {
		return byKey, nil
	}
	if r.sqlTx != nil {
		if err := r.lockBySQL(ctx, wanted); err != nil {
			return nil, err
		}
	}
	keys := make([]spanner.Key, len(wanted))
	for i, e := range wanted {
		keys[i] = primaryKey(e.Key)
	}
	q.keys = spanner.KeySetFromKeys(keys...)
	rows, _, err := r.rows(ctx, q)
	for _, row := range rows {
		byKey[row.Key] = row
	}
	return byKey, err
}

// sql runs a query without locks.
func (s *Store) sql(ctx context.Context, tag string, stmt spanner.Statement, f func(*spanner.Row) error) error {
	ctx, cancel := callContext(ctx)
	defer cancel()
	return s.Client.Single().QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-queue-" + tag}).Do(f)
}
