package poller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/rowkey"
	"github.com/spez/spez/internal/state"
)

// Reject is a change that could not be encoded, or that the sink can never take.
// It was recorded before the position passed it, and stays on record until it is
// resent or dismissed.
type Reject struct {
	Table string
	// ID is the ID that its event would have had.
	ID string
	// Key is the row's key, as in ID=7. It is row data.
	Key        string
	CommitTime time.Time
	Reason     string
}

// RejectFilter picks rejected rows. The zero value picks none, so that an empty
// list of IDs dismisses nothing.
type RejectFilter struct {
	// Tables and IDs pick rows. Where both are set, a row must match both.
	Tables, IDs []string
	// All picks the rows of all configured tables, if neither of those is set.
	All bool
}

// Dismiss forgets rejected rows without sending them, and returns how many.
func (p *Poller) Dismiss(ctx context.Context, f RejectFilter) (int, error) {
	return p.eachReject(ctx, f, func(ctx context.Context, r state.Reject) error {
		return p.store.Update(ctx, "spez-dismiss", func(_ context.Context, tx *state.Tx) error {
			tx.DeleteReject(r)
			return nil
		})
	})
}

// Resend tries rejected rows again under the present settings, and returns how
// many it cleared. Those that fail again stay on record, and are in the error.
//
// Only a rejected row's key is stored, so Resend reads the row anew. After a scan
// it sends the row if that is unchanged; a later version is the scan's to send.
// After a change stream it sends the row as it is now, as a snapshot, which may
// overtake changes that the feed has yet to send.
func (p *Poller) Resend(ctx context.Context, f RejectFilter) (int, error) {
	if err := p.requireSinks(); err != nil {
		return 0, err
	}
	return p.eachReject(ctx, f, func(ctx context.Context, r state.Reject) error {
		t, err := p.table(r.Table)
		if err != nil {
			return Permanent(err)
		}
		pl, err := p.describe(ctx, t, latest)
		if err != nil {
			return err
		}
		return p.resend(ctx, pl, r)
	})
}

// eachReject calls do for the chosen rows. It goes on after a Permanent error.
func (p *Poller) eachReject(ctx context.Context, f RejectFilter, do func(context.Context, state.Reject) error) (done int, err error) {
	const page = 1000
	var failures []error
	for after := (state.Reject{}); ; {
		listCtx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
		rejects, err := p.store.RejectsAfter(listCtx, after, page)
		if cancel(); err != nil || len(rejects) == 0 {
			return done, errors.Join(append(failures, err)...)
		}
		for _, after = range rejects {
			if !p.picks(f, after) {
				continue
			}
			callCtx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
			err := do(callCtx, after)
			switch cancel(); {
			case err == nil:
				done++
			case !IsPermanent(err):
				return done, errors.Join(append(failures, err)...)
			case len(failures) < 10:
				failures = append(failures, fmt.Errorf("%s of table %s is still rejected: %w", after.ID, p.displayName(after.Table), err))
			}
		}
	}
}

func (p *Poller) picks(f RejectFilter, r state.Reject) bool {
	if len(f.Tables)+len(f.IDs) == 0 {
		return f.All && p.byID[r.Table] != nil
	}
	return (len(f.Tables) == 0 || containsFold(f.Tables, r.Table)) && (len(f.IDs) == 0 || slices.Contains(f.IDs, r.ID))
}

func (p *Poller) resend(ctx context.Context, pl *plan, r state.Reject) error {
	sink, transactional := pl.table.Sink.(TxSink)
	if !transactional {
		b, err := p.reread(ctx, pl, r)
		if err == nil && len(b.Events) > 0 {
			err = pl.table.Sink.Send(ctx, b)
		}
		if err != nil {
			return err
		}
	}
	outer := ctx
	return p.store.Update(ctx, "spez-resend", func(ctx context.Context, tx *state.Tx) error {
		if recorded, err := tx.HasReject(ctx, r); err != nil || !recorded {
			return err
		}
		if tx.DeleteReject(r); !transactional {
			return nil
		}
		// Locking the positions first keeps a later version of the row from being
		// committed to the sink between the read below and this commit.
		if _, err := tx.AllUnits(ctx); err != nil {
			return err
		}
		b, err := p.reread(outer, pl, r) // the client refuses a read under a transaction's context
		if err != nil || len(b.Events) == 0 {
			return err
		}
		mutations, err := sink.Mutations(outer, b)
		tx.Write(mutations...)
		return err
	})
}

// reread returns the event that stands for a rejected row now, if any does.
func (p *Poller) reread(ctx context.Context, pl *plan, r state.Reject) (Batch, error) {
	parts := pl.keyParts(r.Key)
	if parts == nil {
		return Batch{}, Permanent(errors.New("the table now has another key"))
	}
	req := request{"spez-resend", p.cfg.Priority}
	open := req.read(pl.info.Name, rowkey.Spanner(parts), pl.columns, spanner.ReadOptions{})
	if pl.virtual {
		open = req.query(pl.newQuery().atKey(parts).inKeyOrder())
	}
	var row []*structpb.Value
	txn := p.cfg.Source.Single()
	err := open(ctx, txn).Do(func(found *spanner.Row) error {
		row = wireValues(nil, found)
		return nil
	})
	if err != nil || row == nil {
		return Batch{}, err
	}
	c := change{op: event.Upsert, time: r.CommitTime}
	if p.streaming() {
		c.op = event.Snapshot
		if c.time, err = txn.Timestamp(); err != nil {
			return Batch{}, err
		}
	} else if ts, _ := time.Parse(time.RFC3339Nano, row[pl.timestamp].GetStringValue()); ts.After(r.CommitTime) {
		return Batch{}, nil
	}
	it, _ := pl.encode(nil, p.cfg.Source.DatabaseName(), row, c)
	key := ""
	if t := pl.table; !t.Unordered && !t.transactional() {
		key = event.OrderingKey(t.Name, it.event.Lane(t.OrderingLanes))
	}
	return batchOf(key, []*item{&it}), Permanent(it.refusal)
}
