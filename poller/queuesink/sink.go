// Package queuesink puts a poller's events into a Spez queue, exactly once and in
// order per row.
//
// The queue must be in the poller's state database, since events and position
// commit together. Each row is a group, unless its table has ordering columns. Schemas go into a table beside the queue,
// before the first event that names them.
package queuesink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/spannerschemas"
)

// Config configures a [Sink].
type Config struct {
	// Client reaches the poller's state database. It is required.
	Client *spanner.Client
	// Queue is the queue for all tables. By default each goes to its [QueueName].
	Queue string

	// Logger, TracerProvider and MeterProvider default to the global ones.
	Logger         *slog.Logger
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Sink is a [poller.TxSink]. It is safe for concurrent use.
type Sink struct {
	cfg     Config
	schemas *schemastore.Store

	mu     sync.Mutex
	queues map[string]*queue.Queue
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	if cfg.Client == nil {
		return nil, errors.New("queuesink: Config.Client is required")
	}
	s := &Sink{cfg: cfg, schemas: spannerschemas.New(cfg.Client), queues: map[string]*queue.Queue{}}
	if cfg.Queue != "" {
		if _, err := s.queue(""); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// QueueName returns the queue that a table's events go to by default.
func QueueName(table string) string { return table + "_queue" }

// DDL returns statements that create a queue and the table of schemas where they
// are missing, for a migration tool.
func DDL(d databasepb.DatabaseDialect, queueName string) ([]string, error) {
	statements, err := queue.DDL(d, queueName)
	if err != nil {
		return nil, err
	}
	return append(statements, spannerschemas.DDL(d)...), nil
}

// Create creates a queue and the table of schemas in client's database where they
// are missing. It is safe to repeat and to race.
func Create(ctx context.Context, admin *database.DatabaseAdminClient, client *spanner.Client, queueName string) error {
	if err := queue.Create(ctx, admin, client, queueName); err != nil {
		return err
	}
	d, err := dialect.Of(ctx, client)
	if err != nil {
		return err
	}
	return ddl.Apply(ctx, admin, client.DatabaseName(), spannerschemas.DDL(databasepb.DatabaseDialect(d)))
}

// Database returns the full name of the database that the sink writes to.
func (s *Sink) Database() string { return s.cfg.Client.DatabaseName() }

// Describe names a table's queue.
func (s *Sink) Describe(table string) poller.Destination {
	return poller.Destination{
		Name:         s.Database() + "/queues/" + strings.ToLower(cmp.Or(s.cfg.Queue, QueueName(table))),
		ShareCommits: true, ExcludeFromStreams: true, Lasting: lasting,
		EventCells: 40, // as the queue allows for, which takes 2,000 messages in a commit
	}
}

func lasting(err error) bool {
	return failure.IsLasting(err) || spanner.ErrCode(err) == codes.FailedPrecondition ||
		errors.Is(err, queue.ErrNotFound) || errors.Is(err, queue.ErrFormat)
}

// Mutations returns the writes that put a batch into its queue. An event that is
// too large for a queue gives a [poller.Unsendable] error.
func (s *Sink) Mutations(ctx context.Context, b poller.Batch) ([]*spanner.Mutation, error) {
	q, messages, err := s.prepare(ctx, b)
	if err != nil {
		return nil, err
	}
	writes, err := q.Mutations(ctx, messages...)
	return writes, blame(messages, err)
}

// Send puts a batch into its queue by itself, for a caller with no position to
// commit. Sending a batch again adds it again.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	health.WarnOnce(ctx, "the queue sink is hidden behind another sink, so events are queued at least once, not exactly once: wrap it with poller.Wrap")
	q, messages, err := s.prepare(ctx, b)
	if err != nil {
		return err
	}
	return blame(messages, q.Send(ctx, messages...))
}

// blame marks the error of a send if one of its messages is at fault. The queue checks all before it sends any.
func blame(messages []queue.Message, err error) error {
	for i := 0; i < len(messages) && err != nil; i++ {
		if invalid := messages[i].Validate(); invalid != nil {
			return poller.Unsendable(invalid)
		}
	}
	return err
}

func (s *Sink) prepare(ctx context.Context, b poller.Batch) (*queue.Queue, []queue.Message, error) {
	q, err := s.queue(b.Schema.Table())
	if err != nil {
		return nil, nil, err
	}
	messages := make([]queue.Message, len(b.Events))
	for i := range b.Events {
		e := &b.Events[i]
		// The key is left to the queue: the event's ID would collide after a rewind.
		messages[i] = queue.Message{Payload: e.Data, Attributes: e.Attributes(), Group: e.Group()}
	}
	return q, messages, s.schemas.Put(ctx, b.Schema)
}

// Check returns an error, with its fix, if a table's queue is not ready.
func (s *Sink) Check(ctx context.Context, table string) error {
	q, err := s.queue(table)
	if err != nil {
		return err
	}
	if strings.EqualFold(q.Name(), table) {
		return fmt.Errorf("%s is the queue itself, and capturing it would feed on itself", table)
	}
	err = q.Check(ctx)
	if errors.Is(err, queue.ErrNotFound) {
		return fmt.Errorf("queue %s does not exist in %s: run `spez setup`", q.Name(), s.Database())
	}
	return err
}

func (s *Sink) queue(table string) (*queue.Queue, error) {
	name := cmp.Or(s.cfg.Queue, QueueName(table))
	s.mu.Lock()
	defer s.mu.Unlock()
	if q := s.queues[name]; q != nil {
		return q, nil
	}
	q, err := queue.New(queue.Config{Client: s.cfg.Client, Name: name, Logger: s.cfg.Logger, TracerProvider: s.cfg.TracerProvider, MeterProvider: s.cfg.MeterProvider})
	if err == nil {
		s.queues[name] = q
	}
	return q, err
}
