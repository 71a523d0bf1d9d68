package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue/internal/observe"
	"github.com/spez/spez/queue/internal/run"
	"github.com/spez/spez/queue/internal/store"
)

// Errors that callers can act on. Test for them with [errors.Is].
var (
	// ErrNotFound means that the queue's tables do not exist.
	ErrNotFound = store.ErrNotFound
	// ErrFormat means that the table is not a queue, or is one of another format.
	ErrFormat = store.ErrFormat
	// ErrNotUpgraded is the ErrFormat of a queue that an earlier release made. [Create] migrates it.
	ErrNotUpgraded = store.ErrNotUpgraded
	// ErrTooLarge means that a message passes a size limit and can never be sent.
	ErrTooLarge = errors.New("message too large")
	// ErrDuplicate means that a message, pending or dead, already has the key.
	ErrDuplicate = store.ErrDuplicate
	// ErrClaimLost means that the message no longer belongs to this delivery: it
	// was settled, or its lease ran out and another receiver took it.
	ErrClaimLost = run.ErrClaimLost
	// ErrNoJob means that the queue has no message with the key.
	ErrNoJob = errors.New("no message has this key")
	// ErrInFlight means that a receiver holds the message.
	ErrInFlight = store.ErrInFlight
	// ErrBlocked means that the message must wait for an earlier one of its group.
	ErrBlocked = store.ErrBlocked
)

// Config configures a [Queue].
type Config struct {
	// Client reaches the database that holds the queue. Required.
	Client *spanner.Client
	// Name names the queue and its table, as "jobs" or "sales.jobs". Required.
	Name string
	// Logger defaults to [slog.Default]. Payloads and attributes are never logged.
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// Queue is a handle on one queue. It is safe for concurrent use.
type Queue struct {
	storeHandle
	name  string
	store *store.Store
	log   *slog.Logger
	tel   *observe.Telemetry

	// openedAt and scheduled, the keys of the schedules stored so far, tell a program's start from its later changes.
	openedAt  time.Time
	scheduled sync.Map
}

// These let package workflow reach a Queue's tables and a Delivery's claim.
type (
	storeHandle = store.Handle
	claimHold   = run.Hold
)

// New returns a handle on an existing queue. It makes no call to Spanner; use
// [Queue.Check] to learn at startup whether the queue is there.
func New(cfg Config) (*Queue, error) {
	if cfg.Client == nil {
		return nil, errors.New("queue: Config.Client is required")
	}
	tables, err := store.TablesOf(cfg.Name)
	if err != nil {
		return nil, err
	}
	tel, err := observe.New(cfg.Name, cfg.TracerProvider, cfg.MeterProvider)
	if err != nil {
		return nil, fmt.Errorf("queue %s: %w", cfg.Name, err)
	}
	s := &store.Store{Tables: tables, Client: cfg.Client, Committed: tel.Committed}
	log := cmp.Or(cfg.Logger, slog.Default()).With("queue", cfg.Name)
	return &Queue{
		storeHandle: store.HandleOn(s), name: cfg.Name, store: s, log: log, tel: tel, openedAt: time.Now(),
	}, nil
}

// Name returns the queue's name.
func (q *Queue) Name() string { return q.name }

// Check returns nil if the queue exists in this release's format, and otherwise
// [ErrNotFound], [ErrFormat] or Spanner's error.
func (q *Queue) Check(ctx context.Context) error { return q.store.Wrap("check", q.store.Check(ctx)) }

// Create makes a queue in client's database, and its schema if it names one that is missing. It migrates
// a queue that an earlier release made, whose senders go on. CHANGELOG.md says what becomes of its receivers.
// It is safe to repeat, to race and to kill. If the schema is already whole, admin may be nil.
func Create(ctx context.Context, admin *database.DatabaseAdminClient, client *spanner.Client, name string) error {
	q, err := New(Config{Client: client, Name: name})
	if err != nil {
		return err
	}
	return q.store.Wrap("create", q.store.Create(ctx, admin))
}

// DDL returns the whole schema of a new queue, for a migration tool. The statements
// are safe to repeat. If the name has a schema, that schema must exist.
func DDL(d databasepb.DatabaseDialect, name string) ([]string, error) {
	tables, err := store.TablesOf(name)
	if err != nil {
		return nil, err
	}
	return tables.DDL(dialect.Dialect(d)), nil
}

// UpgradeDDL returns the schema that a queue of an earlier release may lack, for a migration tool.
// The statements are safe to repeat. Call [Create] afterwards, which migrates the rows. The oldest queues also
// lack a constraint, which can be added only after that: with no admin client, Create's error gives the statement.
func UpgradeDDL(d databasepb.DatabaseDialect, name string) ([]string, error) {
	tables, err := store.TablesOf(name)
	if err != nil {
		return nil, err
	}
	return tables.UpgradeDDL(dialect.Dialect(d)), nil
}

// Names returns the names of the queues in client's database, in order.
func Names(ctx context.Context, client *spanner.Client) ([]string, error) {
	return store.Names(ctx, client)
}

// SQLOptions adds parameters to the statement of [SQL], in this order.
type SQLOptions struct {
	// Group is a string, Attributes a JSON object of strings as text, and DeliverAt a timestamp. Each may be NULL.
	Group, Attributes, DeliverAt bool
}

// SQL returns an INSERT by which a program in any language sends a message in its own transaction. Its
// parameters are @key and @payload, which is bytes, or in the PostgreSQL dialect $1 and $2. The statement will work
// with every later release.
//
// The next receiver to look turns the row into a message, and skips it if the key is taken by then.
func SQL(d databasepb.DatabaseDialect, name string, opts SQLOptions) (string, error) {
	tables, err := store.TablesOf(name)
	if err != nil {
		return "", err
	}
	return tables.SQL(dialect.Dialect(d), opts.Group, opts.Attributes, opts.DeliverAt), nil
}

// transactor makes a change in a transaction: it is [Queue.commit], or one from [Queue.within].
type transactor func(ctx context.Context, what string, change store.Func) error

// commit makes a change in a transaction of its own.
func (q *Queue) commit(ctx context.Context, what string, change store.Func) error {
	if err := q.store.Transact(ctx, what, change); err != nil {
		return q.store.Explain(ctx, what, err)
	}
	run.Wake(q.store)
	return nil
}

// within makes changes in the caller's transaction.
func (q *Queue) within(tx *spanner.ReadWriteTransaction) transactor {
	return func(ctx context.Context, what string, change store.Func) error {
		return q.store.Wrap(what, q.store.Within(ctx, tx, change))
	}
}
