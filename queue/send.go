package queue

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/observe"
	"github.com/spez/spez/queue/internal/run"
	"github.com/spez/spez/queue/internal/store"
)

// maxCommitMessages is how many messages fit a commit's 80,000 cells. A tenant takes as many cells again,
// and so does a replacement.
const maxCommitMessages = 2000

// Sent is what became of a message.
type Sent struct {
	// Key is the sender's key, or the generated one.
	Key string
	// New is false if the key was taken. Then the message was not sent, unless it Replaced the other.
	New, Replaced bool
}

// PartialSendError reports a [Queue.Send] that failed after some of its commits.
type PartialSendError struct {
	// Sent is how many messages, from the first on, are in the queue.
	Sent int
	// Err is why the next commit failed.
	Err error
}

// Error implements the error interface.
func (e *PartialSendError) Error() string {
	return fmt.Sprintf("%v (the first %d messages were sent)", e.Err, e.Sent)
}

// Unwrap returns e.Err.
func (e *PartialSendError) Unwrap() error { return e.Err }

// SendTx adds messages to tx, so that they are sent if and only if tx commits.
// It makes no call to Spanner, unless a message has IfExists or UniqueFor. One
// transaction holds at most 2,000 messages and 64 MiB of them, or 32 MiB if a change
// stream watches the queue's table. Use [Queue.IsDuplicate] on the transaction's error.
func (q *Queue) SendTx(ctx context.Context, tx *spanner.ReadWriteTransaction, msgs ...Message) error {
	_, err := q.EnqueueTx(ctx, tx, msgs...)
	return err
}

// EnqueueTx is [Queue.SendTx], and says what became of each message.
func (q *Queue) EnqueueTx(
	ctx context.Context, tx *spanner.ReadWriteTransaction, msgs ...Message,
) (sent []Sent, err error) {
	out, err := q.oneCommit(ctx, msgs)
	if err == nil {
		err = q.within(tx)(ctx, "send", sending(out, &sent))
	}
	return sent, err
}

// Mutations is like [Queue.SendTx], but returns the mutations, for
// [spanner.Client.Apply]. Messages of one commit keep the order of the calls that
// made them. No other call sees them until they have committed.
func (q *Queue) Mutations(ctx context.Context, msgs ...Message) ([]*spanner.Mutation, error) {
	out, err := q.oneCommit(ctx, msgs)
	var rows []*store.Row
	for _, m := range out {
		if m.ReadKey {
			return nil, q.store.Wrap("send", errors.New("IfExists and UniqueFor take a read, so use SendTx"))
		}
		rows = append(rows, m.Row)
	}
	return q.store.Inserts(rows...), err
}

// oneCommit prepares messages for a commit that the caller makes.
func (q *Queue) oneCommit(ctx context.Context, msgs []Message) (_ []store.Outgoing, err error) {
	ctx, end := q.tel.Send(ctx, len(msgs))
	defer func() { end(err) }()
	commits, err := q.prepare(ctx, msgs)
	if len(commits) > 1 {
		err = fmt.Errorf("only the first %d of these %d messages fit into one transaction: use several, or Send",
			len(commits[0]), len(msgs))
	}
	if err != nil || len(commits) == 0 {
		return nil, q.store.Wrap("send", err)
	}
	run.Wake(q.store) // the commit is yet to come, but receivers that are woken look often for a while
	return commits[0], nil
}

// Send sends messages in a transaction of its own. As many as [Queue.SendTx] takes
// are sent all or none. More are split over commits, in order, and a failure
// after the first of these is a [*PartialSendError].
//
// After a timeout or a broken connection the failed commit may have taken
// effect. Sending again is safe for receivers that tolerate a repeat.
func (q *Queue) Send(ctx context.Context, msgs ...Message) error {
	_, err := q.Enqueue(ctx, msgs...)
	return err
}

// Enqueue is [Queue.Send], and says what became of each message, up to any that failed.
func (q *Queue) Enqueue(ctx context.Context, msgs ...Message) (all []Sent, err error) {
	ctx, end := q.tel.Send(ctx, len(msgs))
	defer func() { end(err) }()
	commits, err := q.prepare(ctx, msgs)
	for _, out := range commits {
		var sent []Sent
		err := q.commit(ctx, "send", sending(out, &sent))
		if spanner.ErrCode(err) == codes.AlreadyExists {
			err = fmt.Errorf("%w: %w", ErrDuplicate, err)
		}
		if err != nil && len(all) > 0 {
			return all, &PartialSendError{Sent: len(all), Err: err}
		} else if err != nil {
			return nil, err
		}
		all = append(all, sent...)
	}
	return all, q.store.Wrap("send", err)
}

// IsDuplicate reports whether a transaction failed because it sent a key that
// is already in this queue, and not over a row of some other table.
func (q *Queue) IsDuplicate(err error) bool { return q.store.IsDuplicate(err) }

func sending(out []store.Outgoing, sent *[]Sent) store.Func {
	return func(ctx context.Context, tx *store.Tx) error {
		results, err := tx.Send(ctx, out)
		*sent = make([]Sent, len(results))
		for i, r := range results {
			(*sent)[i] = Sent(r)
		}
		return err
	}
}

// prepare checks messages, gives them ctx's trace, and cuts them into commits.
func (q *Queue) prepare(ctx context.Context, msgs []Message) (commits [][]store.Outgoing, err error) {
	out, entries := make([]store.Outgoing, len(msgs)), make([]*claim.Entry, len(msgs))
	now, carrier, replaces, tenants := time.Now(), observe.Carrier(ctx), 0, 0
	for i, m := range msgs {
		if len(carrier) > 0 && m.Attributes["traceparent"] == "" {
			m.Attributes = maps.Clone(carrier)
			maps.Copy(m.Attributes, msgs[i].Attributes)
		}
		if out[i], err = m.outgoing(now); err != nil {
			return nil, fmt.Errorf("message %d of %d: %w", i+1, len(msgs), err)
		}
		entries[i] = &out[i].Entry
		if out[i].Replace {
			replaces = 1
		}
		if out[i].Tenant != "" {
			tenants = 1
		}
	}
	bytes, err := q.store.SendBytes(ctx, entries)
	for err == nil && len(out) > 0 {
		n := claim.Fitting(entries, maxCommitMessages/(1+replaces+tenants), bytes)
		commits = append(commits, out[:n])
		out, entries = out[n:], entries[n:]
	}
	return commits, err
}
