// Package delivery carries events to their destinations, and says which position
// is confirmed. It owns the byte budget, the lanes, the retries and the search for
// events that a destination refuses. It does not know where the events came from:
// scans, streams, snapshots, resends and replays all use it.
package delivery

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

// Batch is a run of one table's events, all written with one schema.
type Batch struct {
	Schema      *avro.Schema
	Events      []event.Event
	Rows        [][]*structpb.Value
	Keys        [][]byte
	Feed        string
	OrderingKey string
}

// Target is where one table's events go.
type Target struct {
	Table string
	Send  func(context.Context, Batch) error
	// Mutations, if set, is called in place of Send, and [Config.Record] commits the result.
	Mutations func(context.Context, Batch) ([]*spanner.Mutation, error)
	// Lasting reports whether an error will come back until someone mends its cause.
	Lasting func(error) bool

	Lanes     int
	Unordered bool
	// BatchEvents must be positive. A zero limit on bytes is none.
	BatchEvents, BatchBytes, EventBytes int
	// CommitEvents is how many events of several batches may share a commit, if it has Mutations.
	CommitEvents int
	// Tombstones is set if it takes a delete that has no data.
	Tombstones bool
	// Rows is set if it wants each event's values in place of its data.
	Rows bool
	// Atomic is set if it shows its source as of one moment.
	Atomic bool
	// ExcludeFromStreams is set if no change stream need record its Mutations.
	ExcludeFromStreams bool

	mu sync.Mutex
	// accepted is when the latest request began that it has taken.
	accepted time.Time
	// excused has the IDs of the events that have been blamed since then with no witness.
	excused []string
}

// Chunk is a run of items, and the position that holds once they and all earlier
// ones are confirmed. It may have no items.
type Chunk[P any] struct {
	Items    []Item
	Position P
	// Size is the memory that the items keep alive.
	Size int64
	// Linger is how long the items may wait for a fuller batch.
	Linger time.Duration
}

// Mark is a position, numbered in the order in which it was pushed.
type Mark[P any] struct {
	Seq      int64
	Position P
}

// Receipt is what must be stored before a batch counts as delivered.
type Receipt[P any] struct {
	// Events is the size of the batch.
	Events int
	// Refused are the items that can never be sent.
	Refused []*Item
	// Mark is set for a transactional target. Writes must commit with it, and only if
	// it is beyond the stored mark: a commit whose reply was lost is repeated.
	Mark   *Mark[P]
	Writes []*spanner.Mutation
}

// Config configures a [Pipeline]. The functions other than Record may be nil.
type Config[P any] struct {
	Budget *Budget
	// Start is the position before the first chunk.
	Start P
	// Serial, if not zero, is the batch size of one lane for all items, as transactional
	// targets need. Its batches end where chunks end, so that each has a mark to commit.
	Serial int
	// SerialBacklog, if set, returns that lane's batch size for when so many items are waiting.
	SerialBacklog func() int
	// Timeout bounds one attempt to send or record a batch.
	Timeout time.Duration
	// Patience is how long Push waits for room. If it is zero the items cannot be read
	// again: Push then waits as long as it takes, and the pipeline never lets go.
	Patience time.Duration
	// Doubt blames a row for a target's refusal only if the target takes other rows.
	Doubt bool
	Log   *slog.Logger

	// Record makes one attempt to store a receipt.
	Record func(context.Context, Receipt[P]) error
	// Guard wraps each call of Send, which it may hold back or cut short.
	Guard func(ctx context.Context, send func(context.Context) error) error
	// Trace is called before a batch's first attempt, and its result after the last.
	Trace func(ctx context.Context, t *Target, items int) (context.Context, func(error))
	// Failed is told of each failed attempt, and may end the pipeline with that error.
	Failed func(ctx context.Context, t *Target, err error) (giveUp bool)
	// Delivered is told of each batch that is done with, refused items included.
	Delivered func(context.Context, []*Item)
	// Confirmed is told of each confirmed mark, in order. It must not call the pipeline.
	Confirmed func(Mark[P])
}

// progress is what the items of a chunk share.
type progress struct {
	seq   int64
	items []Item
	left  int // items not yet delivered
	size  int64
	span  trace.SpanContext
}
