// Package sinktest checks that a [poller.Sink] keeps its side of the contract. Spez's
// own sinks pass the same checks. They run a real poller on a [speztest.Env].
package sinktest

import (
	"cmp"
	"context"
	"log/slog"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// Table is the table whose events the checks send.
const Table = "Orders"

// Subject is a sink, with the means to see and disturb its destination.
type Subject struct {
	Sink poller.Sink
	// Take returns the events that have arrived since its last call, each row's in
	// their order of arrival. Only their ID and Data are compared.
	Take func() []event.Event
	// JSON says that the Data that Take returns is not the event's own, but a JSON object of the row's columns.
	JSON bool
	// Copy says that the destination keeps only each row's last change, all of which Take returns each time.
	// It must then never go back to an earlier one. A sink with a [poller.Destination.Copy] sets JSON too,
	// and gets checks of its own, in which a feed fills, rewinds and resyncs the copy.
	Copy bool
	// Hang makes the destination leave calls unanswered, until mend is called.
	Hang func() (mend func())
	// Break makes the destination refuse calls in a way that only a person can mend,
	// as a missing topic or a wrong password does.
	Break func() (mend func())
}

// Run runs each check as a subtest, on a subject of its own whose destination is
// empty and ready for [Table]. The subject's sink and functions are required.
func Run(t *testing.T, open func(t *testing.T, env *speztest.Env) Subject) {
	t.Helper()
	for _, c := range checks {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			r, run := newRig(t, open), c.run
			if poller.Describe(r.Sink, Table).Copy != nil {
				run = c.ofCopy
			}
			if err := run(r); err != nil {
				t.Error(err)
			}
		})
	}
}

// rig is one check's source and subject.
type rig struct {
	Subject
	t   *testing.T
	env *speztest.Env
	// patience is how long a sink may take over what should be prompt.
	patience time.Duration
	schema   *avro.Schema // of the last batch polled
}

func newRig(t *testing.T, open func(*testing.T, *speztest.Env) Subject) *rig {
	env := speztest.New(t, speztest.Config{DDL: append(poller.DDL(0), "CREATE TABLE "+Table+` (ID INT64 NOT NULL, Front STRING(MAX), Back STRING(MAX),
		Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`)})
	return &rig{Subject: open(t, env), t: t, env: env, patience: 30 * time.Second}
}

// write sets one column of some rows.
func (r *rig) write(column, text string, ids ...int) {
	var writes []*spanner.Mutation
	for _, id := range ids {
		writes = append(writes, spanner.InsertOrUpdate(Table, []string{"ID", column, "Timestamp"}, []any{id, text, spanner.CommitTimestamp}))
	}
	_, err := r.env.Spanner.Apply(r.t.Context(), writes)
	r.must(err)
}

// poll sends what has been written since its last call to a sink, and returns the rejected rows.
func (r *rig) poll(sink poller.Sink) ([]poller.Reject, error) {
	p, err := poller.New(poller.Config{
		Source: r.env.Spanner, Sink: poller.Wrap(sink, r.noteSchema), Once: true, Tables: []poller.Table{{Name: Table, Format: event.Binary, OrderingLanes: 1}},
		Logger: slog.New(slog.NewTextHandler(r.t.Output(), nil)), GracePeriod: time.Second,
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(r.t.Context(), r.patience)
	defer cancel()
	err = cmp.Or(p.Run(ctx), ctx.Err())
	status, statusErr := p.Feed().Status(r.t.Context())
	r.must(statusErr)
	return status.Rejects, err
}

func (r *rig) noteSchema(ctx context.Context, b poller.Batch, next func(context.Context) error) error {
	r.schema = b.Schema
	return next(ctx)
}

// batch returns one batch with so many changes to each of two rows.
func (r *rig) batch(changes int) (all poller.Batch) {
	for n := range changes {
		r.write("Front", string(rune('a'+n))+" \"é\x01😀", 1, 2)
		_, err := r.poll(poller.SinkFunc(func(_ context.Context, b poller.Batch) error {
			all.Schema, all.OrderingKey, all.Events = b.Schema, b.OrderingKey, append(all.Events, b.Events...)
			return nil
		}))
		r.must(err)
	}
	return all
}

// send sends a batch as a poller would.
func (r *rig) send(ctx context.Context, b poller.Batch) error {
	tx, ok := r.Sink.(poller.TxSink)
	if !ok {
		return r.Sink.Send(ctx, b)
	}
	b.OrderingKey = ""
	writes, err := tx.Mutations(ctx, b)
	if err == nil {
		_, err = r.env.Spanner.Apply(ctx, writes)
	}
	return err
}
