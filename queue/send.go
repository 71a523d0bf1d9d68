package queue

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	mathrand "math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
)

const (
	maxKeyBytes       = 1 << 10
	maxPayloadBytes   = 10 << 20 // Spanner's limit on a cell
	maxAttributeBytes = 1 << 20
	// A commit may hold 80,000 cells and 100 MiB, and bytes travel as base64.
	maxCommitMessages = 2000
	maxCommitBytes    = 64 << 20
)

// Message is what a sender puts into a queue.
type Message struct {
	// Key identifies the message until it is acknowledged, cancelled or purged;
	// meanwhile a second message with that key fails its commit. It is UTF-8 of
	// at most 1 KiB. If empty, a random key is used.
	Key string
	// Payload is at most 10 MiB.
	Payload []byte
	// Attributes are UTF-8, at most 1 MiB in all. The sender's trace context is
	// added as "traceparent" unless that is already there.
	Attributes map[string]string
	// Group, if set, has the message handled only after those of the same group
	// that committed before it. It is UTF-8 of at most 1 KiB.
	Group string
	// Delay holds the message back for this long, counted on the sender's clock.
	Delay time.Duration
	// DeliverAt holds the message back until this time. Set at most one of the two.
	DeliverAt time.Time
	// Kind chooses the handler of a [Worker]. It travels as the attribute spez_kind.
	Kind string
	// IfExists says what happens if the key is taken. Any choice but the default costs a read.
	IfExists IfExists
	// UniqueFor keeps the key taken for this long after the message is acknowledged. It costs a read.
	UniqueFor time.Duration
}

// The attributes that the queue itself sets.
const (
	attrKind      = "spez_kind"
	attrUniqueFor = "spez_unique_for"
	// AttrScheduledAt is the tick for which a [Schedule] sent a message, in RFC 3339.
	AttrScheduledAt = "spez_scheduled_at"
)

// Envelope is a message as it is read back from the queue.
type Envelope struct {
	// Key is the sender's key, or the generated one.
	Key string
	// Payload is as sent.
	Payload []byte
	// Attributes are as sent, with the trace context.
	Attributes map[string]string
	// Group is as sent.
	Group string
	// Kind is as sent.
	Kind string
	// SentAt is when the send, or the latest redrive, committed.
	SentAt time.Time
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

// A transaction is built by one process, so a counter per process orders a
// commit's messages over any number of calls. Its random start keeps the numbers
// of two processes apart where their commits share a timestamp.
var (
	seqStart = mathrand.Int64N(1 << 62)
	seqUsed  atomic.Int64
)

// reserveSeq returns the first of n consecutive numbers.
func reserveSeq(n int) int64 { return seqStart + seqUsed.Add(int64(n)) - int64(n) }

// SendTx adds messages to tx, so that they are sent if and only if tx commits.
// It makes no call to Spanner, unless a message has IfExists or UniqueFor. One
// transaction holds at most 2,000 messages and 64 MiB of them. Use
// [Queue.IsDuplicate] on the transaction's error.
func (q *Queue) SendTx(ctx context.Context, tx *spanner.ReadWriteTransaction, msgs ...Message) error {
	_, err := q.EnqueueTx(ctx, tx, msgs...)
	return err
}

// EnqueueTx is [Queue.SendTx], and says what became of each message.
func (q *Queue) EnqueueTx(ctx context.Context, tx *spanner.ReadWriteTransaction, msgs ...Message) ([]Sent, error) {
	rows, err := q.oneCommit(ctx, msgs)
	if err != nil {
		return nil, err
	}
	sent, err := q.table.send(ctx, tx, msgs, rows)
	return sent, q.wrap("send", err)
}

// Mutations is like [Queue.SendTx], but returns the mutations, for
// [spanner.Client.Apply]. Messages of one commit keep the order of the calls that
// made them.
func (q *Queue) Mutations(ctx context.Context, msgs ...Message) ([]*spanner.Mutation, error) {
	if slices.ContainsFunc(msgs, Message.reads) {
		return nil, q.wrap("send", errors.New("IfExists and UniqueFor take a read, which mutations cannot make: use SendTx"))
	}
	rows, err := q.oneCommit(ctx, msgs)
	if err != nil {
		return nil, err
	}
	return q.table.inserts(rows), nil
}

func (q *Queue) oneCommit(ctx context.Context, msgs []Message) (rows []*row, err error) {
	ctx, span := q.tel.startSend(ctx, len(msgs))
	defer func() { q.tel.endSend(ctx, span, len(msgs), err) }()
	if rows, err = newRows(ctx, msgs); err != nil {
		return nil, q.wrap("send", err)
	}
	if fit := fitting(rows, commitMessages(msgs), maxCommitBytes); fit < len(rows) {
		return nil, q.wrap("send", fmt.Errorf("only the first %d of these %d messages fit into one transaction: use several, or Send", fit, len(rows)))
	}
	// The commit is yet to come, but receivers that are woken poll quickly for a while.
	q.wakeReceivers()
	return rows, nil
}

// Send sends messages in a transaction of its own. Up to 2,000 messages and 64
// MiB are sent all or none. More are split over commits, in order, and a failure
// after the first of these is a [*PartialSendError].
//
// After a timeout or a broken connection the failed commit may have taken
// effect. Sending again is safe for receivers that tolerate a repeat.
func (q *Queue) Send(ctx context.Context, msgs ...Message) (err error) {
	_, err = q.Enqueue(ctx, msgs...)
	return err
}

// Enqueue is [Queue.Send], and says what became of each message, up to any that failed.
func (q *Queue) Enqueue(ctx context.Context, msgs ...Message) (all []Sent, err error) {
	ctx, span := q.tel.startSend(ctx, len(msgs))
	defer func() { q.tel.endSend(ctx, span, len(msgs), err) }()
	rows, err := newRows(ctx, msgs)
	if err != nil {
		return nil, q.wrap("send", err)
	}
	for sent := 0; sent < len(rows); {
		n := fitting(rows[sent:], commitMessages(msgs), maxCommitBytes)
		var results []Sent
		err := q.transact(ctx, "send", func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
			results, err = q.table.send(ctx, tx, msgs[sent:sent+n], rows[sent:sent+n])
			return err
		})
		if spanner.ErrCode(err) == codes.AlreadyExists {
			err = fmt.Errorf("%w: %w", ErrDuplicate, err)
		}
		if err = q.explain(ctx, "send", err); err != nil {
			if sent > 0 {
				return all, &PartialSendError{Sent: sent, Err: err}
			}
			return nil, err
		}
		q.wakeReceivers()
		sent, all = sent+n, append(all, results...)
	}
	return all, nil
}

// IsDuplicate reports whether a transaction failed because it sent a key that
// is already in this queue, and not over a row of some other table.
func (q *Queue) IsDuplicate(err error) bool {
	if spanner.ErrCode(err) != codes.AlreadyExists {
		return errors.Is(err, ErrDuplicate)
	}
	// Only the text says which table it was.
	return regexp.MustCompile(`(?i)\btable "?` + regexp.QuoteMeta(q.table.name) + `\b`).MatchString(spanner.ErrDesc(err))
}

// fitting returns how many leading rows stay within the limits, at least one.
func fitting(rows []*row, count int, bytes int64) int {
	for i, r := range rows {
		if bytes -= r.size; i == count || bytes < 0 && i > 0 {
			return i
		}
	}
	return len(rows)
}

func newRows(ctx context.Context, msgs []Message) ([]*row, error) {
	rows, now, carrier := make([]*row, len(msgs)), time.Now(), traceAttributes(ctx)
	seq := reserveSeq(len(msgs))
	for i, m := range msgs {
		if len(carrier) > 0 && m.Attributes["traceparent"] == "" {
			attrs := maps.Clone(carrier)
			maps.Copy(attrs, m.Attributes)
			m.Attributes = attrs
		}
		r, err := newRow(m, now)
		if err != nil {
			return nil, fmt.Errorf("message %d of %d: %w", i+1, len(msgs), err)
		}
		r.seq, rows[i] = seq+int64(i), r
	}
	return rows, nil
}

// Validate returns the error that sending m would give for m's own sake.
func (m Message) Validate() error {
	_, err := newRow(m, time.Now())
	return err
}

func newRow(m Message, now time.Time) (*row, error) {
	r := &row{key: m.Key, group: m.Group, state: ready, dueAt: untimed}
	if err := m.checkUniqueness(); err != nil {
		return nil, err
	}
	if m.Kind != "" {
		m.Attributes = with(m.Attributes, attrKind, m.Kind)
	}
	if m.UniqueFor > 0 {
		m.Attributes = with(m.Attributes, attrUniqueFor, m.UniqueFor.String())
	}
	for name, value := range m.Attributes {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return nil, errors.New("an attribute is not UTF-8: put binary data into the payload")
		}
	}
	if len(m.Attributes) > 0 {
		text, err := json.Marshal(m.Attributes)
		if err != nil {
			return nil, err
		}
		r.attributes = string(text)
	}
	if err := cmp.Or(
		checkSize("key", len(m.Key), maxKeyBytes),
		checkSize("group", len(m.Group), maxKeyBytes),
		checkSize("payload", len(m.Payload), maxPayloadBytes),
		checkSize("attributes", len(r.attributes), maxAttributeBytes),
	); err != nil {
		return nil, err
	}
	switch {
	case !utf8.ValidString(m.Key) || !utf8.ValidString(m.Group):
		return nil, errors.New("the key or the group is not UTF-8")
	case m.Delay != 0 && !m.DeliverAt.IsZero():
		return nil, errors.New("both a delay and a delivery time are set: choose one")
	case m.DeliverAt.UTC().Year() > 9999:
		return nil, errors.New("the delivery time is after the year 9999")
	case m.Delay > 0:
		r.state, r.dueAt = waiting, now.Add(m.Delay)
	case m.DeliverAt.After(now):
		r.state, r.dueAt = waiting, m.DeliverAt
	}
	if r.key == "" {
		r.key = randomKey()
	}
	if m.Group != "" {
		r.groupID = groupID(m.Group)
	}
	// The client encodes at commit, by when the caller may have reused its slice.
	r.payload = slices.Clone(m.Payload)
	r.size = int64(len(r.key) + len(r.group) + len(r.payload) + len(r.attributes))
	return r, nil
}

func randomKey() string { return strings.ToLower(rand.Text()) }

// with returns a copy of some attributes, with one more.
func with(attributes map[string]string, name, value string) map[string]string {
	more := make(map[string]string, len(attributes)+1)
	maps.Copy(more, attributes)
	more[name] = value
	return more
}

func checkSize(what string, size, limit int) error {
	if size > limit {
		return fmt.Errorf("%w: %d bytes of %s, and the limit is %d", ErrTooLarge, size, what, limit)
	}
	return nil
}

// parkFollowers spares receivers the parking of messages that follow another of
// their group. That is sound only if all rows are sure to share one commit.
func parkFollowers(rows []*row) []*row {
	seen := map[string]bool{}
	for _, r := range rows {
		if r.groupID == "" {
			continue
		}
		if seen[r.groupID] && r.state == ready {
			r.state = parked
		}
		seen[r.groupID] = true
	}
	return rows
}

var insertColumns = []string{
	"key_hash", "message_key", "payload", "attributes", "size", "sent_at", "seq",
	"state", "shard", "due_at", "changed_at", formatColumn, "group_key", "group_id",
}

func (t table) inserts(rows []*row) []*spanner.Mutation {
	ms := make([]*spanner.Mutation, len(rows))
	for i, r := range rows {
		hash := keyHash(r.key)
		values := []any{
			hash, r.key, r.payload, r.attributes, r.size, spanner.CommitTimestamp, r.seq,
			r.state, hash & (shards - 1), r.dueAt, spanner.CommitTimestamp, true, r.group, r.groupID,
		}
		if r.groupID == "" {
			values = values[:len(values)-2]
		}
		ms[i] = spanner.Insert(t.name, insertColumns[:len(values)], values)
	}
	// To begin a transaction that has read nothing, the client sends one of its
	// mutations in a request of at most 10 MiB. It prefers any other kind to an
	// insert, so give it a small one that changes nothing.
	if slices.ContainsFunc(rows, func(r *row) bool { return r.size > 1<<20 }) {
		ms = append(ms, t.remove(""))
	}
	return ms
}
