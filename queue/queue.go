package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/dialect"
)

// Errors that callers can act on. Test for them with [errors.Is].
var (
	// ErrNotFound means that the queue's table does not exist.
	ErrNotFound = errors.New("the queue does not exist: create it with `spez queue create` or queue.Create")
	// ErrFormat means that the table is not a queue, or is one of a newer format.
	ErrFormat = errors.New("the table is not in this release's queue format")
	// ErrTooLarge means that a message passes a size limit and can never be sent.
	ErrTooLarge = errors.New("message too large")
	// ErrDuplicate means that a message, pending or dead, already has the key.
	ErrDuplicate = errors.New("a message with this key is already in the queue")
	// ErrClaimLost means that the message no longer belongs to this delivery: it
	// was settled, or its lease ran out and another receiver took it.
	ErrClaimLost = errors.New("the claim on the message was lost")
	// ErrNoJob means that the queue has no message with the key.
	ErrNoJob = errors.New("no message has this key")
	// ErrNotUpgraded means that the queue lacks the storage for what was asked.
	ErrNotUpgraded = errors.New("the queue has no place for this yet: run `spez queue create` or queue.Create, which is safe while it is in use")
	// ErrInFlight means that a receiver holds the message.
	ErrInFlight = errors.New("a receiver holds the message")
)

// callTimeout bounds each read and transaction. Without it, the client waits
// out an outage in silence.
const callTimeout = time.Minute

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
	client *spanner.Client
	name   string
	table  table
	log    *slog.Logger
	tel    *telemetry

	knownDialect atomic.Pointer[dialect.Dialect]
}

// New returns a handle on an existing queue. It makes no call to Spanner; use
// [Queue.Check] to learn at startup whether the queue is there.
func New(cfg Config) (*Queue, error) {
	if cfg.Client == nil {
		return nil, errors.New("queue: Config.Client is required")
	}
	t, err := tableFor(cfg.Name)
	if err != nil {
		return nil, err
	}
	tel, err := newTelemetry(cfg)
	if err != nil {
		return nil, fmt.Errorf("queue %s: %w", cfg.Name, err)
	}
	log := cmp.Or(cfg.Logger, slog.Default()).With("queue", cfg.Name)
	return &Queue{client: cfg.Client, name: cfg.Name, table: t, log: log, tel: tel}, nil
}

// Name returns the queue's name.
func (q *Queue) Name() string { return q.name }

// transact runs f in a transaction of the queue's own.
func (q *Queue) transact(ctx context.Context, what string, f func(context.Context, *spanner.ReadWriteTransaction) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	began := time.Now()
	_, err := q.client.ReadWriteTransactionWithOptions(ctx, f, spanner.TransactionOptions{
		TransactionTag: "spez-queue-" + what,
		// Whatever the client's default: claims and groups rely on their reads.
		IsolationLevel: sppb.TransactionOptions_SERIALIZABLE,
	})
	q.tel.operation(ctx, what, began, err)
	return err
}

// explain names the queue and the operation in err. Where Spanner only says
// that a table, column or index is unknown, it finds out why.
func (q *Queue) explain(ctx context.Context, what string, err error) error {
	return q.diagnose(ctx, q.wrap(what, err))
}

func (q *Queue) diagnose(ctx context.Context, err error) error {
	if code := spanner.ErrCode(err); code == codes.NotFound || code == codes.InvalidArgument || code == codes.FailedPrecondition {
		if cause := q.Check(ctx); unusable(cause) {
			return cause
		}
	}
	return err
}

func (q *Queue) wrap(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("queue %s: %s: %w", q.name, what, err)
}

// unusable reports whether err says that waiting will not make the queue work.
func unusable(err error) bool {
	return errors.Is(err, ErrNotFound) || errors.Is(err, ErrFormat)
}
