package speztest

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

const (
	// A transaction that idles this long while another waits is aborted. Its
	// retry gets twice as long, up to production's limit, so a slow one still
	// commits in the end.
	firstPatience = 250 * time.Millisecond
	maxPatience   = 10 * time.Second

	endedKept = 4096
)

var errAborted = func() error {
	s, _ := status.New(codes.Aborted, "Transaction was aborted: it was idle while another waited.").
		WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Millisecond)})
	return s.Err()
}()

// gate lets the writers of one database through one at a time, in the order
// that they came. Left to itself, the emulator aborts all but one at random.
type gate struct {
	client  sppb.SpannerClient
	turn    chan struct{} // full while someone is through
	waiting atomic.Int64

	mu    sync.Mutex
	open  *transaction            // nil if the turn is free or held by alone
	ended map[string]*transaction // the latest, so that a repeated commit gets its answer
	order []string                // the keys of ended, oldest first
}

// transaction is a read-write transaction. The gate's mutex guards calls and idleSince.
type transaction struct {
	id        []byte
	session   string
	single    bool // partitioned DML: one statement and no commit
	patience  time.Duration
	calls     int
	idleSince time.Time

	// The outcome is set once, before done is closed.
	resp *sppb.CommitResponse
	err  error
	done chan struct{}
}

func newGate(client sppb.SpannerClient) *gate {
	return &gate{client: client, turn: make(chan struct{}, 1), ended: map[string]*transaction{}}
}

func (g *gate) enter(ctx context.Context) error {
	g.waiting.Add(1)
	defer g.waiting.Add(-1)
	select {
	case g.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// alone runs f in a turn of its own. The emulator ignores cancellation, so the
// turn must last until its answer.
func (g *gate) alone(ctx context.Context, f func(context.Context) error) error {
	if err := g.enter(ctx); err != nil {
		return err
	}
	defer func() { <-g.turn }()
	return f(context.WithoutCancel(ctx))
}

// begin waits for a turn, which lasts until the transaction ends.
func (g *gate) begin(ctx context.Context, req *sppb.BeginTransactionRequest) (*sppb.Transaction, error) {
	if err := g.enter(ctx); err != nil {
		return nil, err
	}
	txn, err := g.client.BeginTransaction(ctx, req)
	if err != nil {
		<-g.turn
		return nil, err
	}
	t := &transaction{
		id: txn.Id, session: req.Session, single: req.Options.GetPartitionedDml() != nil,
		patience: firstPatience, idleSince: time.Now(), done: make(chan struct{}),
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if before := g.ended[string(req.Options.GetReadWrite().GetMultiplexedSessionPreviousTransactionId())]; before != nil {
		t.patience = min(2*before.patience, maxPatience)
	}
	g.open = t
	go g.watch(ctx, t)
	return txn, nil
}

// watch aborts t if its client goes away, or leaves it idle in another's way.
func (g *gate) watch(ctx context.Context, t *transaction) {
	for tick := time.Tick(firstPatience / 10); ; {
		select {
		case <-t.done:
			return
		case <-tick:
		}
		g.mu.Lock()
		inTheWay := g.waiting.Load() > 0 && time.Since(t.idleSince) > t.patience
		abandoned := t.calls == 0 && (isClosed(connEnded(ctx)) || inTheWay)
		g.mu.Unlock()
		if abandoned {
			g.rollback(ctx, t.id)
		}
	}
}

// within runs one statement of the open transaction.
func (g *gate) within(id []byte, f func() error) error {
	g.mu.Lock()
	t := g.open
	if t == nil || string(t.id) != string(id) {
		g.mu.Unlock()
		return errAborted
	}
	t.calls++
	g.mu.Unlock()

	err := f()

	g.mu.Lock()
	t.calls, t.idleSince = t.calls-1, time.Now()
	replaced := g.open != t
	g.mu.Unlock()
	if t.single || status.Code(err) == codes.Aborted {
		g.rollback(context.Background(), id)
	}
	if replaced && err != nil {
		return errAborted
	}
	return err
}

// commit runs f as the end of a transaction, or as a whole one if id is nil.
// Committing again gives the first answer, as in production.
func (g *gate) commit(ctx context.Context, id []byte, f func(context.Context) (*sppb.CommitResponse, error)) (resp *sppb.CommitResponse, err error) {
	if id == nil {
		err = g.alone(ctx, func(ctx context.Context) error {
			resp, err = f(ctx)
			return err
		})
		return resp, err
	}
	t, first := g.end(id)
	if t == nil {
		return nil, errAborted
	}
	if first {
		t.resp, t.err = f(context.WithoutCancel(ctx))
		g.leave(ctx, t)
	}
	<-t.done
	return t.resp, t.err
}

func (g *gate) rollback(ctx context.Context, id []byte) {
	if t, first := g.end(id); first {
		t.err = errAborted
		g.leave(ctx, t)
	}
}

// end finds a transaction, open or lately ended. The one caller for whom it
// was still open must set its outcome and call leave.
func (g *gate) end(id []byte) (t *transaction, first bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open == nil || string(g.open.id) != string(id) {
		return g.ended[string(id)], false
	}
	t, g.open = g.open, nil
	g.ended[string(id)], g.order = t, append(g.order, string(id))
	if len(g.order) > endedKept {
		delete(g.ended, g.order[0])
		g.order = g.order[1:]
	}
	return t, true
}

func (g *gate) leave(ctx context.Context, t *transaction) {
	if t.err != nil {
		// This fails if the emulator has ended the transaction itself.
		_, _ = g.client.Rollback(context.WithoutCancel(ctx), &sppb.RollbackRequest{Session: t.session, TransactionId: t.id})
	}
	close(t.done)
	<-g.turn
}
