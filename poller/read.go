package poller

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/state"
)

var errSilent = status.Error(codes.DeadlineExceeded, "Spanner sent nothing for too long; the read will be opened again")

// readRows calls each for every row of a read, and gives up if Spanner is silent
// for between one and two times limit. The client would wait for ever, and a
// deadline would not do, since a sound read may take hours. Time spent in each
// does not count.
func readRows(ctx context.Context, txn *spanner.ReadOnlyTransaction, open opener, limit time.Duration, each func(*spanner.Row) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var beat atomic.Int64 // odd while each runs
	go func() {
		ticker := time.NewTicker(limit)
		defer ticker.Stop()
		for last := int64(0); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			now := beat.Load()
			if now == last && now%2 == 0 {
				cancel(errSilent)
			}
			last = now
		}
	}()
	err := open(ctx, txn).Do(func(row *spanner.Row) error {
		beat.Add(1)
		defer beat.Add(1)
		return each(row)
	})
	if err != nil && errors.Is(context.Cause(ctx), errSilent) {
		return errSilent
	}
	return err
}

// wireValues returns a row's values, in buf if it has room.
func wireValues(buf []*structpb.Value, row *spanner.Row) []*structpb.Value {
	buf = buf[:0]
	for i := range row.Size() {
		buf = append(buf, row.ColumnValue(i))
	}
	return buf
}

// turnState is what a worker remembers between reads of a table.
type turnState struct {
	// large is set if the last read was, so that the next waits for a turn first.
	large bool
	// silences counts reads in a row that Spanner left unanswered. Each doubles
	// the wait, in case the first row takes that long to find.
	silences int
}

// patience returns how long the next read may be silent.
func (t *turnState) patience(least time.Duration) time.Duration { return least << t.silences }

// heard notes how a read went.
func (t *turnState) heard(err error) {
	if errors.Is(err, errSilent) {
		t.silences = min(t.silences+1, 6)
	} else if err == nil {
		t.silences = 0
	}
}

// pass is one read of a table's rows.
type pass struct {
	plan *plan
	txn  *spanner.ReadOnlyTransaction
	open opener
	// first, if set, is called before the first row is used.
	first func() error
	// classify says what change a row is, or that it is not to be sent.
	classify func(row []*structpb.Value) (c change, send bool, err error)
	// cursor is the position just after a row.
	cursor func(c change, key []byte) state.Position
}

// skipsPerMark is how many rows a pass may skip before it notes its progress.
const skipsPerMark = 10_000

// pass feeds a read's rows to the emitter. On success the last of them are yet
// to be pushed, with the position that the caller knows to follow the read.
func (w *worker) pass(ctx context.Context, p pass) error {
	turn := heldTurn{turns: w.turns, limit: w.cfg.turn()}
	if w.turn.large {
		if err := turn.wait(ctx); err != nil {
			return err
		}
	}
	defer turn.release()

	var row []*structpb.Value
	var last change
	start, unmarked := w.out.pushed, 0
	mark := func() error {
		unmarked = 0
		return w.out.push(ctx, p.cursor(last, p.plan.appendKey(nil, row)), backlogLinger)
	}
	err := readRows(ctx, p.txn, p.open, w.turn.patience(w.cfg.sendTimeout()), func(r *spanner.Row) (err error) {
		if row == nil && p.first != nil {
			if err := p.first(); err != nil {
				return err
			}
		}
		row = wireValues(row, r)
		var send bool
		if last, send, err = p.classify(row); err != nil {
			unmarked = 0 // the cursor is past a row that was not sent
			return err
		}
		full := send && w.out.add(&p.plan.layout, row, last)
		if unmarked++; !full && unmarked < skipsPerMark {
			return nil
		}
		if err := mark(); err != nil || w.out.pushed-start < largeReadBytes && !turn.held() {
			return err
		}
		return turn.keep()
	})
	if err != nil && unmarked > 0 && ctx.Err() == nil {
		_ = mark() // keep what was read; if that fails too, it is read again
	}
	w.turn.large = w.out.pushed-start >= largeReadBytes || w.turn.large && err != nil
	w.turn.heard(err)
	return err
}

// heldTurn is one read's hold on a turn.
type heldTurn struct {
	turns *turns
	limit time.Duration
	since time.Time // zero while it has none
}

func (h *heldTurn) held() bool { return !h.since.IsZero() }

func (h *heldTurn) wait(ctx context.Context) error {
	err := h.turns.wait(ctx)
	if err == nil {
		h.since = time.Now()
	}
	return err
}

// keep returns errAgain if the read must close, to queue for a turn.
func (h *heldTurn) keep() error {
	if !h.held() && h.turns.try() {
		h.since = time.Now()
	}
	if !h.held() || h.turns.waiting.Load() > 0 && time.Since(h.since) > h.limit {
		return errAgain
	}
	return nil
}

func (h *heldTurn) release() {
	if h.held() {
		h.turns.done()
	}
}
