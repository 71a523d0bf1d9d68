// Package resend tries rejected rows again. Only their keys are stored, so it reads them anew.
package resend

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/document"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	// A round reads, sends and clears up to so many rows and bytes. Rows are often
	// rejected for their size.
	roundRows  = 200
	roundBytes = 8 << 20
	// maxFailures bounds the rows that an error names.
	maxFailures = 10
)

// ErrRefused is in each of [Result.Failures].
var ErrRefused = errors.New("is still rejected")

var (
	errRoundFull = errors.New("the round is full")
	errOvertakes = errors.New("the feed may have earlier changes to it yet to send: let it catch up, and try again")
)

// Resender resends the rejected rows of one table.
type Resender struct {
	Table    *tableplan.Table
	Settings state.Settings
	Store    store.Store
	Log      *slog.Logger

	// plan is the present round's, and planned the view that it was made by.
	plan    *tableplan.Plan
	planned *state.View
}

// Result is what has become of rejected rows.
type Result struct {
	// Sent rows are cleared, and so are Outdated ones, for which there was nothing to send.
	Sent, Outdated int
	// Refused rows stay on record. Refusals has the first few with their new reasons, and Failures the same as errors.
	Refused  int
	Refusals []state.Reject
	Failures []error
}

// Fail notes that a row stays on record.
func (res *Result) Fail(table string, r state.Reject, cause error) {
	res.Refused++
	if len(res.Failures) < maxFailures {
		r.Reason = cause.Error()
		res.Refusals = append(res.Refusals, r)
		res.Failures = append(res.Failures, fmt.Errorf("%s of table %s %w: %w", r.ID, table, ErrRefused, cause))
	}
}

// row is what one round has found out about a key.
type row struct {
	sent    bool
	refusal error
}

// Resend adds what becomes of the rows to a result. It stops at an error that is no row's fault.
func (r *Resender) Resend(ctx context.Context, rejects []state.Reject, res *Result) error {
	for rejects = slices.Clone(rejects); len(rejects) > 0; {
		at, err := r.replan(ctx)
		if err != nil {
			return err
		}
		rejects = slices.DeleteFunc(rejects, func(rej state.Reject) bool {
			rekeyed := len(r.plan.Info.Key) > 0 && r.plan.KeyParts(rej.Key) == nil
			if rekeyed {
				res.Fail(r.Table.Name, rej, errors.New("the table now has another key"))
			}
			return rekeyed
		})
		n := min(r.plan.KeysPerRead(roundRows), len(rejects))
		if n == 0 {
			break
		}
		done, rows, err := r.round(ctx, rejects[:n], at)
		if err != nil {
			return err
		}
		var left []state.Reject
		for _, rej := range done {
			switch found := rows[r.key(rej)]; {
			case found == nil:
				left = append(left, rej)
			case found.refusal != nil:
				res.Fail(r.Table.Name, rej, found.refusal)
			case found.sent:
				res.Sent++
			default:
				res.Outdated++
			}
		}
		rejects = append(left, rejects[n:]...)
	}
	return nil
}

// replan returns a time as of which the plan holds and the feed has these settings, and plans anew if need be.
// A resend holds no lease, so no rollout waits for it. Rows of that time are older than any resync that one begins.
func (r *Resender) replan(ctx context.Context) (time.Time, error) {
	for fresh := false; ; fresh = true {
		view, err := r.Store.View(ctx)
		if err != nil {
			return time.Time{}, err
		}
		err = r.Store.Change(ctx, "spez-resend", view, func(v *state.View) (state.Change, error) {
			view = v
			return state.NoteResend(v, r.Table.ID), r.Settings.Check(v)
		})
		if err != nil {
			return time.Time{}, err
		}
		if holds, err := r.planHolds(ctx, view, fresh); holds || err != nil {
			return view.Time, err
		}
		r.planned = view
		// A copy refuses rows of a time that it has passed, as it may have during the planning.
		if r.plan, err = Plan(ctx, r.Table, view, view.Time); err != nil || !view.Bindings[r.Table.ID].Copy {
			return view.Time, err
		}
	}
}

// planHolds reports whether a plan as of a later view would be the same.
// Where Spanner does not date its schema, only a fresh one is taken to.
func (r *Resender) planHolds(ctx context.Context, v *state.View, fresh bool) (bool, error) {
	id := r.Table.ID
	if r.planned == nil || !reflect.DeepEqual(v.Bindings[id], r.planned.Bindings[id]) ||
		!reflect.DeepEqual(v.History[id].Columns, r.planned.History[id].Columns) {
		return false, nil
	}
	altered, _, err := r.Table.Catalog.Version(ctx, v.Time)
	return (fresh || !altered.IsZero()) && !altered.After(r.planned.Time), err
}

// key returns a rejected row's key as the plan makes it now. It differs from the stored one
// if a key column has since joined or left the hashed columns.
func (r *Resender) key(rej state.Reject) string {
	return string(r.plan.AppendKey(nil, r.plan.KeyOnly(rej.Key)))
}

// round sends some of the rows and clears them. It returns those that were still on
// record, and by key what became of the ones that it got to.
func (r *Resender) round(
	ctx context.Context, rejects []state.Reject, at time.Time,
) (recorded []state.Reject, rows map[string]*row, err error) {
	transactional := r.Table.Target.Mutations != nil
	if !transactional {
		if rows, _, err = r.send(ctx, rejects, at, time.Time{}); err != nil {
			return nil, nil, err
		}
	}
	update := r.Store.Update
	if transactional && !r.Table.Target.ExcludeFromStreams {
		update = r.Store.UpdateWatched
	}
	err = update(ctx, "spez-resend", func(txCtx context.Context, tx *store.Tx) (err error) {
		if recorded, err = tx.StillRejected(txCtx, rejects); err != nil || len(recorded) == 0 {
			return err
		}
		if transactional {
			// Locking the positions first keeps a later version of a row from being
			// committed to the sink between the read below and this commit.
			units, err := tx.AllUnits(txCtx)
			if err != nil {
				return err
			}
			position, _ := (&state.View{Units: units}).Watermark(r.Table.ID)
			var writes []*spanner.Mutation
			// The client refuses a read under txCtx.
			if rows, writes, err = r.send(ctx, recorded, catalog.Latest, position); err != nil {
				return err
			}
			tx.Write(writes...)
		}
		for _, rej := range recorded {
			if found := rows[r.key(rej)]; found != nil && found.refusal == nil {
				tx.DeleteReject(rej)
			}
		}
		return nil
	})
	return recorded, rows, err
}

// send reads rows as of a time and sends them, or for a transactional sink returns their writes.
// position, if set, is that of a feed whose order the rows must keep.
func (r *Resender) send(
	ctx context.Context, rejects []state.Reject, at, position time.Time,
) (rows map[string]*row, writes []*spanner.Mutation, err error) {
	items, rows, err := r.reread(ctx, rejects, at, position)
	if err != nil {
		return nil, nil, err
	}
	cfg := delivery.Config[struct{}]{
		Budget: delivery.NewBudget(roundBytes), Timeout: r.Store.Timeout, Log: r.Log,
		Failed: func(context.Context, *delivery.Target, error) bool { return true },
		Record: func(_ context.Context, receipt delivery.Receipt[struct{}]) error {
			for _, it := range receipt.Refused {
				rows[string(it.Key)].refusal = it.Refusal
			}
			if receipt.Mark != nil { // then there is one lane
				writes = append(writes, receipt.Writes...)
			}
			return nil
		},
	}
	if r.Table.Target.Mutations != nil {
		cfg.Serial = roundRows
	}
	pipe := delivery.New(ctx, cfg)
	err = errors.Join(pipe.Push(ctx, delivery.Chunk[struct{}]{Items: items}), pipe.Finish())
	return rows, writes, err
}

// reread returns the events that stand for rejected rows at a time, and the keys that it got to.
func (r *Resender) reread(
	ctx context.Context, rejects []state.Reject, at, position time.Time,
) (items []delivery.Item, rows map[string]*row, err error) {
	p, t := r.plan, r.plan.Table
	rejectedAt := map[string]time.Time{}
	for _, rej := range rejects {
		key := r.key(rej)
		rejectedAt[key] = state.Later(rejectedAt[key], rej.CommitTime)
	}
	keys := slices.Sorted(maps.Keys(rejectedAt))
	overtakes, err := r.changedSince(ctx, keys, position)
	if err != nil {
		return nil, nil, err
	}
	rows, bytes, txn := map[string]*row{}, 0, t.Catalog.Client.Single().WithTimestampBound(catalog.Bound(at))
	// A stream's row goes as it is at the time of the read. A scan's goes only if
	// it is unchanged, since a later version is the scan's to send.
	add := func(key string, values []*structpb.Value, op event.Op) (err error) {
		c := tableplan.Change{Op: event.Upsert, Time: rejectedAt[key]}
		if rows[key] = (&row{}); overtakes(key, values, op) {
			rows[key].refusal = errOvertakes
			return nil
		} else if t.Streaming {
			c.Op, c.MayBeHeld = op, true
			c.Time, err = txn.Timestamp()
		} else if op == event.Delete || committedAfter(values[p.Timestamp], c.Time) {
			return nil
		}
		if err == nil {
			err = document.Complete(ctx, p, values, &c)
		}
		if it, buf, keep := p.Encode(nil, values, c); keep {
			items, bytes, rows[key].sent = append(items, it), bytes+len(buf), true
		}
		return err
	}
	err = r.read(ctx, txn, keys, func(values []*structpb.Value) error {
		if bytes >= roundBytes {
			return errRoundFull
		}
		return add(string(p.AppendKey(nil, values)), values, event.Snapshot)
	})
	if errors.Is(err, errRoundFull) {
		return items, rows, nil
	}
	for _, key := range keys {
		if err == nil && rows[key] == nil {
			err = add(key, p.KeyOnly([]byte(key)), event.Delete)
		}
	}
	return items, rows, err
}

func (r *Resender) read(
	ctx context.Context, txn *spanner.ReadOnlyTransaction, keys []string, each func([]*structpb.Value) error,
) error {
	c := r.Table.Catalog
	open := reading.Request{Tag: "spez-resend", Priority: c.Priority}.AtKeys(r.plan, keys)
	return reading.Rows(ctx, txn, open, c.Timeout, func(row *spanner.Row) error {
		return each(reading.Values(nil, row))
	})
}

// changedSince returns the test of whether a row differs from what it was at a stream's position. Such a
// row would overtake changes that the feed has yet to send. Documents keep no order, and need no such test.
func (r *Resender) changedSince(
	ctx context.Context, keys []string, position time.Time,
) (changed func(key string, now []*structpb.Value, op event.Op) bool, err error) {
	p, then := r.plan, map[string][sha256.Size]byte{}
	if position.IsZero() || !p.Table.Streaming || p.Embeds != nil {
		return func(string, []*structpb.Value, event.Op) bool { return false }, nil
	}
	digest := func(values []*structpb.Value) [sha256.Size]byte {
		wire, _ := proto.Marshal(&structpb.ListValue{Values: values}) // they came from the wire
		return sha256.Sum256(wire)
	}
	txn := p.Table.Catalog.Client.Single().WithTimestampBound(spanner.ReadTimestamp(position))
	err = r.read(ctx, txn, keys, func(values []*structpb.Value) error {
		then[string(p.AppendKey(nil, values))] = digest(values)
		return nil
	})
	if code := spanner.ErrCode(err); code == codes.FailedPrecondition || code == codes.NotFound {
		return func(string, []*structpb.Value, event.Op) bool { return true }, nil // it is too far behind to tell
	}
	return func(key string, now []*structpb.Value, op event.Op) bool {
		before, existed := then[key]
		return existed == (op == event.Delete) || existed && before != digest(now)
	}, err
}

func committedAfter(timestamp *structpb.Value, t time.Time) bool {
	committed, _ := time.Parse(time.RFC3339Nano, timestamp.GetStringValue()) // NULL is no later
	return committed.After(t)
}

// Plan plans a table, as it was at a time, for a resend. Whatever its settings say, it leaves out the
// columns that the feed withholds: a resend may only ever leave out more.
func Plan(ctx context.Context, t *tableplan.Table, view *state.View, at time.Time) (*tableplan.Plan, error) {
	if view.Bindings[t.ID].Shaping != t.Digest() {
		return nil, problem.New("use the feed's own settings, or run it with these first", "the feed filters, hashes or routes table %s otherwise than these settings do", t.Name)
	}
	narrowed := tableplan.New(t.Settings, t.Target, t.Catalog)
	narrowed.Feed = t.Feed
	h := tableplan.ColumnHistory{Withheld: map[string]time.Time{}}
	for name, c := range view.History[t.ID].Columns {
		if c.Withheld && !tableplan.ContainsFold(t.Hash, name) {
			h.Withheld[name] = time.Time{}
		}
	}
	narrowed.Remember(h)
	return narrowed.Describe(ctx, at)
}
