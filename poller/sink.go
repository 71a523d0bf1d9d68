package poller

import (
	"context"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
)

// Batch is a run of events from one table, all written with one schema.
type Batch struct {
	// Schema decodes the events' data.
	Schema *avro.Schema
	// Events holds at least one event. The sink may keep them.
	Events []event.Event
	// OrderingKey names the lane that the events belong to. It is empty for an
	// unordered table and for a [TxSink].
	OrderingKey string
}

// Sink takes events from a poller.
//
// Send is called for several lanes at once, but a row keeps to one lane, and a
// lane sends one batch at a time. Returning nil confirms the whole batch. After
// an error the batch is sent again, for as long as it takes, unless the error is
// [Permanent]. Send must return soon after ctx ends, which it does when the
// replica's lease lapses. Errors are logged, so keep row data out of them.
type Sink interface {
	Send(ctx context.Context, b Batch) error
}

// SinkFunc makes a function a [Sink].
type SinkFunc func(ctx context.Context, b Batch) error

// Send calls f.
func (f SinkFunc) Send(ctx context.Context, b Batch) error { return f(ctx, b) }

// TxSink is a Sink that writes to the state database. The poller calls Mutations
// in place of Send, and commits them together with the position, so each change
// is written exactly once and in the order in which it was read.
type TxSink interface {
	Sink
	// Database returns the full name of the database that the mutations are for.
	Database() string
	// Mutations returns the writes for a batch: at most 60 cells for each event.
	// It may be called more than once for a batch, and must not apply them.
	Mutations(ctx context.Context, b Batch) ([]*spanner.Mutation, error)
}

// Checker is a [Sink] that can say, before anything is sent, that a table's
// destination is not ready.
type Checker interface {
	Sink
	Check(ctx context.Context, table string) error
}

// Permanent marks a sink's error as meaning that it took none of the batch, and
// can never take one or more of its events. The poller finds those events by
// sending smaller batches, records them as rejected rows, and goes on.
func Permanent(err error) error { return failure.Permanent(err) }

// IsPermanent reports whether a sink marked err as [Permanent].
func IsPermanent(err error) bool { return failure.IsPermanent(err) }
