package stream

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/document"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// A partition sends the documents that some changes touch, and only then moves past those changes.
// It reads them as of the last of the commits, so that they keep behind the snapshot's barrier,
// and a transaction has one document however its records fall into batches.

const (
	// changesPerRound bounds the changes whose documents are sent between two positions.
	changesPerRound = 4000
	// rememberedDocuments bounds the keys by which a partition spares repeats.
	rememberedDocuments = 20_000
	// maxFanOuts is how many such units a feed may have. With more, its partitions wait.
	maxFanOuts = 64
)

// documents sends one table's documents for one query of a partition, or for one step of a fan-out.
type documents struct {
	table  *tableplan.Table
	parts  []string // the IDs of its tables
	stream *Stream
	cursor *reading.Cursor

	// reader is the last that was used. sent has the keys of those that have been sent as of its time.
	reader document.Reader
	sent   map[string]bool
	// waiting are the keys that are yet to be read, and roots what the round has done to root rows, if anything.
	waiting document.Set
	roots   *document.Changes
}

func newDocuments(t *tableplan.Table, s *Stream, cursor *reading.Cursor) *documents {
	return &documents{table: t, parts: t.DocumentTables(), stream: s, cursor: cursor}
}

// touchesDocuments reports whether a record is a new change to a table of any document.
func (r *Partition) touchesDocuments(rec changerecord.Record) bool {
	return slices.ContainsFunc(r.documents, func(d *documents) bool { return d.touchedBy(rec, r.from.Time) })
}

func (d *documents) touchedBy(rec changerecord.Record, after time.Time) bool {
	return rec.Change != nil && rec.Change.CommitTime.After(after) && slices.Contains(d.parts, catalog.Fold(rec.Change.Table))
}

// passBatch passes on the records that have waited for reads: first their documents, and then their own rows.
func (q *query) passBatch(ctx context.Context, batch []changerecord.Record) (err error) {
	for len(batch) > 0 && err == nil {
		n := len(batch)
		if q.documents != nil {
			n = roundLength(batch)
		}
		for _, d := range q.documents {
			if err := q.sendDocuments(ctx, d, batch[:n]); err != nil {
				return &reading.TableError{Table: d.table.ID, Err: err}
			}
		}
		q.held, err = q.complete(ctx, q.held, batch[:n])
		batch = batch[n:]
	}
	return err
}

func roundLength(records []changerecord.Record) (n int) {
	for changes := 0; n < len(records) && changes < changesPerRound; n++ {
		if c := records[n].Change; c != nil {
			changes += len(c.Mods)
		}
	}
	return n
}

// sendDocuments sends the documents of one table that some records touch.
func (r *Partition) sendDocuments(ctx context.Context, d *documents, records []changerecord.Record) error {
	var rounds [][]*changerecord.Change
	for _, rec := range records {
		if !d.touchedBy(rec, r.from.Time) {
			continue
		}
		if last := len(rounds) - 1; last >= 0 && d.shareRead(rounds[last][0].CommitTime, rec.Change.CommitTime) {
			rounds[last] = append(rounds[last], rec.Change)
		} else {
			rounds = append(rounds, []*changerecord.Change{rec.Change})
		}
	}
	for _, changes := range rounds {
		err := r.sendRound(ctx, d, changes, state.Later(d.reader.At, changes[len(changes)-1].CommitTime))
		if code := status.Code(err); code == codes.FailedPrecondition || code == codes.NotFound || problem.Is(err) {
			err = r.sendRound(ctx, d, changes, catalog.Latest) // that version is gone, or lacked a table
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// shareRead reports whether the documents of two commits may be read together. Those that the
// last reader has seen go by that, which knows what it has sent.
func (d *documents) shareRead(a, b time.Time) bool {
	return a.After(d.reader.At) == b.After(d.reader.At) && (!d.table.KeepsSeconds() || endOfSecond(a).Equal(endOfSecond(b)))
}

// endOfSecond returns the first whole second that is not before t.
func endOfSecond(t time.Time) time.Time { return t.Add(time.Second - 1).Truncate(time.Second) }

// sendRound sends, as of a time, the documents that some changes touch.
func (r *Partition) sendRound(ctx context.Context, d *documents, changes []*changerecord.Change, at time.Time) error {
	leave, err := d.begin(ctx, at)
	if err != nil {
		return err
	}
	defer func() { leave() }()
	var all []*document.Changes
	for part := range d.reader.Plan.Parts() {
		gathered := document.NewChanges(part)
		for _, c := range changes {
			if catalog.Fold(c.Table) != part.Table.ID {
				continue
			}
			if err := gathered.Add(ctx, c); err != nil {
				return err
			}
		}
		all = append(all, gathered)
	}
	d.roots = all[0]
	search := d.search()
	search.Defer = func(ctx context.Context, j *tableplan.Join, link document.Tuple) (err error) {
		leave() // the wait is for fan-outs, which need the gate
		if leave, err = func() {}, r.addFanOut(ctx, d.table, j, link, changes[0].CommitTime); err != nil {
			return err
		}
		leave, err = d.cursor.Gate.Assemble(ctx)
		return err
	}
	for _, gathered := range all {
		if err := search.From(ctx, gathered); err != nil {
			return err
		}
	}
	return d.finish(ctx, d.cursor.Position)
}

// addFanOut stores a unit for the documents that hold a link. That must precede any position past the change.
func (r *Partition) addFanOut(ctx context.Context, t *tableplan.Table, j *tableplan.Join, link document.Tuple, commit time.Time) error {
	_, err := r.Cursor.AwaitView(ctx, func(v *state.View) bool { return v.FanOuts() < maxFanOuts })
	if err != nil {
		return err
	}
	cause := state.Cause{Path: j.Path, Values: t.HashKey.Seal([]byte(link.Key()))}
	// The view may be old, and show a round as still to begin that has begun since.
	unaware := &state.View{Feed: &state.Feed{Tables: []string{t.ID}}}
	return r.Change(ctx, "spez-fan-out", unaware, state.AddFanOut(t.ID, cause, commit.Add(-time.Nanosecond)))
}

// begin readies a round at a time, or at the present if that is [catalog.Latest] or had another schema than
// the table's plan: rows must not go out in an old form, which may show a column that has been dropped.
func (d *documents) begin(ctx context.Context, at time.Time) (leave func(), err error) {
	present := at.Equal(catalog.Latest) || d.table.ReshapedAfter(at)
	if present {
		if at, err = d.stream.Catalog.Now(ctx); err != nil {
			return nil, err
		}
	}
	if !at.Equal(d.reader.At) {
		v, err := d.stream.versionAt(ctx, at)
		if err != nil {
			return nil, err
		}
		plan, err := v.plan(ctx, d.table)
		if err != nil {
			return nil, err
		}
		if !present && plan.Document != d.table.Plan().Document {
			return d.begin(ctx, catalog.Latest)
		}
		d.reader, d.sent = document.Reader{Plan: plan, At: at}, map[string]bool{}
	}
	d.waiting, d.roots = document.Set{}, nil
	return d.cursor.Gate.Assemble(ctx)
}

func (d *documents) search() document.Search { return document.Search{Reader: d.reader, Found: d.add} }

// add has some documents sent, unless they have been.
func (d *documents) add(ctx context.Context, keys []document.Tuple) error {
	for _, key := range keys {
		if !d.sent[key.Key()] {
			d.waiting.Add(key)
		}
		if len(d.waiting.Tuples) < document.BatchRows {
			continue
		}
		if err := d.sendWaiting(ctx); err != nil {
			return err
		}
	}
	return nil
}

// finish sends the round's last documents, with the position that holds after them.
func (d *documents) finish(ctx context.Context, pos state.Position) error {
	if err := d.sendWaiting(ctx); err != nil {
		return err
	}
	return d.cursor.Flush(ctx, pos, liveLinger)
}

func (d *documents) sendWaiting(ctx context.Context) error {
	keys, plan := d.waiting.Tuples, d.reader.Plan
	if d.waiting = (document.Set{}); len(keys) == 0 {
		return nil
	}
	if len(d.sent) > rememberedDocuments {
		clear(d.sent)
	}
	for doc, err := range d.reader.AtKeys(ctx, keys) {
		if err != nil {
			return err
		}
		if doc.Embedded != nil || doc.Refusal != nil {
			d.sent[document.KeyOf(plan, doc.Row).Key()] = true
		}
		if err := d.send(ctx, doc.Row, doc.Change(event.Upsert, d.reader.At)); err != nil {
			return err
		}
	}
	for _, key := range keys {
		if err := d.sendDelete(ctx, key); err != nil {
			return err
		}
	}
	return nil
}

// sendDelete sends a delete for a document that is missing or filtered out, if a consumer may hold it.
// Only a change to the root can have brought that about.
func (d *documents) sendDelete(ctx context.Context, key document.Tuple) error {
	if d.roots == nil || d.sent[key.Key()] {
		return nil
	}
	before, held := d.roots.Held(key.Key())
	if !held {
		return nil
	}
	d.sent[key.Key()] = true
	change := tableplan.Change{Op: event.Delete, Time: d.reader.At, Before: before, MayBeHeld: before == nil}
	return d.send(ctx, document.RowOf(d.reader.Plan, key), change)
}

func (d *documents) send(ctx context.Context, row []*structpb.Value, c tableplan.Change) error {
	if !d.cursor.Add(&d.reader.Plan.Layout, row, c) {
		return nil
	}
	return d.cursor.Flush(ctx, d.cursor.Position, reading.BacklogLinger)
}

// readDocuments is [reading.Cursor.Read] for a snapshot of documents.
func readDocuments(
	ctx context.Context, cursor *reading.Cursor, r document.Reader, open reading.Opener, stop func(sent int64) reading.Outcome,
) (reading.Outcome, error) {
	if r.Plan.Document != r.Plan.Table.Plan().Document {
		return reading.TimeUp, nil // a later barrier will have the schema of the table's plan
	}
	pos, before := cursor.Position, cursor.Position.Read
	for doc, err := range r.Read(ctx, open) {
		if err != nil {
			return reading.Ended, err
		}
		if cursor.Empty() {
			if outcome := stop(pos.Read - before); outcome != reading.Ended {
				return outcome, nil
			}
		}
		pos.Key, pos.Read = r.Plan.AppendKey(nil, doc.Row), pos.Read+1
		if !cursor.Add(&r.Plan.Layout, doc.Row, doc.Change(event.Snapshot, r.At)) {
			continue
		}
		if err := cursor.Flush(ctx, pos, reading.BacklogLinger); err != nil {
			return reading.Ended, err
		}
	}
	return reading.Ended, cursor.Flush(ctx, pos, reading.BacklogLinger)
}
