package poller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Batch is a run of events from one table, all written with one schema.
type Batch struct {
	// Schema decodes the events' data.
	Schema *avro.Schema
	// Events holds at least one event. The sink may keep them.
	Events []event.Event
	// Rows has each event's values, in place of its Data, if the sink's [Destination.Rows] asks for that.
	// They are as Spanner's API sends them, in the order of the schema's columns. A delete has only its key.
	Rows [][]*structpb.Value
	// Keys come with Rows. Each finds its row in the source again, as a [copysink.Refusal] must.
	Keys [][]byte
	// Feed names the feed to a copy, as NAME@SOURCE. It is empty for any other sink, and in a replay.
	Feed string
	// OrderingKey names the lane that the events belong to. It is empty for an
	// unordered table and for a [TxSink].
	OrderingKey string
}

// Sink takes events from a poller.
//
// Send is called for several lanes at once, but a row keeps to one lane, and a
// lane sends one batch at a time. Returning nil confirms the whole batch. After
// an error its events are sent again, for as long as it takes, unless the error is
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
// destination is not ready. Any error holds the table back, except that of a
// network, a deadline or a busy service, unless [Destination.Lasting] says so.
type Checker interface {
	Sink
	Check(ctx context.Context, table string) error
}

// SchemaChecker is a [Sink] whose destination must fit a table's columns. Its errors count as a [Checker]'s do.
type SchemaChecker interface {
	Sink
	CheckSchema(ctx context.Context, s *avro.Schema) error
}

// Identifier is a [Sink] whose destination goes by several names, as a Kafka cluster does by each of its
// brokers. A feed is tied to the identity, and [Destination.Name] may then change.
type Identifier interface {
	Sink
	// Identify returns what tells a table's destination from all others, or "" if it has no such thing.
	Identify(ctx context.Context, table string) (string, error)
}

// Permanent marks a sink's error as meaning that it took none of the batch, and
// can never take one or more of its events. The poller finds those events by
// sending smaller batches, records them as rejected rows, and goes on. It believes that of
// an event only once the sink has taken another: while it takes none, the table waits.
func Permanent(err error) error { return failure.Permanent(err) }

// Unsendable is like [Permanent], for what the sink has judged by the events alone, such as a value
// that its format cannot spell. No answer of a destination's can be mistaken in it, so the row is
// rejected at once.
func Unsendable(err error) error { return failure.Unsendable(err) }

// IsPermanent reports whether a sink marked err as [Permanent] or [Unsendable].
func IsPermanent(err error) bool { return failure.IsPermanent(err) }

// Describer is a [Sink] that can say what a table's destination is like.
type Describer interface {
	Sink
	// Describe makes no calls.
	Describe(table string) Destination
}

// Destination describes where a table's events go. Every field may be zero.
type Destination struct {
	// Name identifies the destination, as a topic's full name does. A feed is tied to
	// it: under another name the feed does not run until [Feed.SwitchSink]. It is
	// stored and logged, so it must hold no secret.
	Name string
	// MaxBatchEvents and MaxBatchBytes bound a [Batch], the second by its events' data.
	// A single event may exceed MaxBatchBytes. One with more data than MaxEventBytes
	// is rejected, and never reaches the sink.
	MaxBatchEvents, MaxBatchBytes, MaxEventBytes int
	// ShareCommits lets up to ten batches of a [TxSink] share a commit while there is a backlog.
	// Their mutations must not depend on the earlier ones having committed.
	ShareCommits bool
	// EventCells is the most cells that a TxSink writes for an event, with its index entries. The
	// default is 60, at which 1,300 events can share a commit.
	EventCells int
	// Tombstones says that the destination takes a NULL [Table.PayloadColumn], as a delete with no data.
	// Elsewhere such a row is rejected.
	Tombstones bool
	// ExcludeFromStreams keeps the commits of a [TxSink] out of the change streams that allow it.
	ExcludeFromStreams bool
	// Format, if set, is the encoding that the sink wants, whatever [Table.Format] says.
	Format event.Format
	// Rows asks for [Batch.Rows], and spares the encoding.
	Rows bool
	// Copy is set if the destination holds the table's present rows, and not its events. The feed
	// then reads a change stream, begins with a snapshot, and resyncs the table whenever it is in doubt.
	Copy copysink.Keeper
	// Atomic says that the copy shows its source as of one moment. Many changes can share the read of a
	// document, so with documents those moments are the whole seconds, and no read serves two.
	Atomic bool
	// Lasting reports whether an error of the sink's will come back until a person mends
	// its cause, as with a missing topic or a wrong password. A feed keeps trying all the
	// same, but [Config.Once], a stop and a replay do not wait for it. By default it goes by
	// gRPC's codes NotFound, PermissionDenied, Unauthenticated, InvalidArgument and Unimplemented.
	Lasting func(error) bool
}

// Describe returns what a sink says of a table's destination, with a Lasting that is never nil.
func Describe(s Sink, table string) (d Destination) {
	if describer, ok := s.(Describer); ok {
		d = describer.Describe(table)
	}
	if d.Lasting == nil {
		d.Lasting = failure.IsLasting
	}
	return d
}

// Wrap returns a sink that is a [TxSink], [Checker], [SchemaChecker] and [Describer] just as s is,
// and calls around for each batch, to log or count it. around calls next to pass the batch on.
// For a TxSink next only prepares the writes, which are committed afterwards.
func Wrap(s Sink, around func(ctx context.Context, b Batch, next func(context.Context) error) error) Sink {
	if tx, ok := s.(TxSink); ok {
		return wrappedTx{wrapped{s, around}, tx}
	}
	return wrapped{s, around}
}

type wrapped struct {
	sink   Sink
	around func(context.Context, Batch, func(context.Context) error) error
}

func (w wrapped) Send(ctx context.Context, b Batch) error {
	return w.around(ctx, b, func(ctx context.Context) error { return w.sink.Send(ctx, b) })
}

func (w wrapped) Describe(table string) Destination { return Describe(w.sink, table) }

func (w wrapped) Identify(ctx context.Context, table string) (string, error) {
	if identifier, ok := w.sink.(Identifier); ok {
		return identifier.Identify(ctx, table)
	}
	return "", nil
}

func (w wrapped) Check(ctx context.Context, table string) error {
	if checker, ok := w.sink.(Checker); ok {
		return checker.Check(ctx, table)
	}
	return nil
}

func (w wrapped) CheckSchema(ctx context.Context, s *avro.Schema) error {
	if checker, ok := w.sink.(SchemaChecker); ok {
		return checker.CheckSchema(ctx, s)
	}
	return nil
}

type wrappedTx struct {
	wrapped
	tx TxSink
}

func (w wrappedTx) Database() string { return w.tx.Database() }

func (w wrappedTx) Mutations(ctx context.Context, b Batch) (writes []*spanner.Mutation, err error) {
	err = w.around(ctx, b, func(ctx context.Context) (err error) {
		writes, err = w.tx.Mutations(ctx, b)
		return err
	})
	return writes, err
}

// commitCells leaves room for the position among a commit's 80,000.
const commitCells = 78_000

// target returns the table's sink as the delivery engine takes it.
func (t Table) target() *delivery.Target {
	d := Describe(t.Sink, t.Name)
	target := &delivery.Target{
		Table: t.Name, Lasting: d.Lasting, Lanes: t.OrderingLanes, Unordered: t.Unordered,
		Tombstones: d.Tombstones, Rows: d.Rows, Atomic: d.Atomic, ExcludeFromStreams: d.ExcludeFromStreams,
		BatchEvents: min(t.BatchSize, cmp.Or(d.MaxBatchEvents, maxBatchSize)),
		BatchBytes:  d.MaxBatchBytes, EventBytes: d.MaxEventBytes,
		Send: func(ctx context.Context, b delivery.Batch) error { return t.Sink.Send(ctx, Batch(b)) },
	}
	if d.ShareCommits {
		target.CommitEvents = commitCells / cmp.Or(d.EventCells, 60)
	}
	if sink, ok := t.Sink.(TxSink); ok {
		target.Mutations = func(ctx context.Context, b delivery.Batch) ([]*spanner.Mutation, error) {
			return sink.Mutations(ctx, Batch(b))
		}
	}
	return target
}

// identify returns the identity of the table's destination, if it has one.
func (t Table) identify(ctx context.Context) (string, error) {
	identity, err := wrapped{sink: t.Sink}.Identify(ctx, t.Name)
	return t.anyTopic(identity), err
}

// checkSinks asks the table's sinks whether their destinations are ready. A refusal is a
// problem in the sink's own words, which name the fix. The plan may be nil.
func (t Table) checkSinks(ctx context.Context, plan *tableplan.Plan) error {
	var outage error
	for _, sink := range t.sinks() {
		checker := wrapped{sink: sink}
		err := checker.Check(ctx, t.Name)
		if err == nil && plan != nil {
			err = checker.CheckSchema(ctx, plan.Schema)
		}
		if err != nil && (Describe(sink, t.Name).Lasting(err) || !failure.IsOutage(err) && !errors.As(err, new(net.Error))) {
			return &problem.Problem{What: fmt.Sprintf("the events of table %s have nowhere to go", t.Name), Fix: err.Error()}
		}
		outage = cmp.Or(outage, err)
	}
	return outage
}
