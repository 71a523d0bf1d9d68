package queue

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"
	"unicode/utf8"

	"github.com/spez/spez/queue/internal/store"
)

const (
	maxPayloadBytes   = 10 << 20 // Spanner's limit on a cell
	maxAttributeBytes = 1 << 20
	maxResultBytes    = 1 << 20
	maxProgressBytes  = 1 << 10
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
	// Tenant is whom the message is for. Tenants with due messages are served in turn, and each can have a [Limit].
	// It is one line of at most 256 bytes, and travels as the attribute spez_tenant.
	Tenant string
	// Kind chooses the handler of a [Worker]. It travels as the attribute spez_kind.
	Kind string
	// IfExists says what happens if the key is taken. Any choice but the default costs a read.
	IfExists IfExists
	// UniqueFor keeps the key taken for this long after the message is acknowledged. It costs a read.
	UniqueFor time.Duration
}

// IfExists is a choice for [Message.IfExists].
type IfExists string

// The choices. A key that UniqueFor still keeps is never replaced.
const (
	IfExistsFail    IfExists = "fail"    // the default: the whole transaction fails
	IfExistsSkip    IfExists = "skip"    // the message is not sent
	IfExistsReplace IfExists = "replace" // it takes the place of the other, which is cancelled even if it is running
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
	// Kind and Tenant are as sent.
	Kind, Tenant string
	// SentAt is when the send, or the latest redrive, committed.
	SentAt time.Time
}

// envelopeOf leaves out attributes that cannot be read. Such a message is a dead letter, whose error says so.
func envelopeOf(r *store.Row) Envelope {
	attributes, _ := r.Attributes()
	return envelopeWith(r, attributes)
}

func envelopeWith(r *store.Row, attributes map[string]string) Envelope {
	return Envelope{
		Key: r.Key, Payload: r.Payload, Attributes: attributes, Group: r.Group, SentAt: r.SentAt,
		Kind: attributes[store.AttrKind], Tenant: attributes[store.AttrTenant],
	}
}

// Validate returns the error that sending m would give for m's own sake.
func (m Message) Validate() error {
	_, err := m.outgoing(time.Now())
	return err
}

// outgoing returns m as it will be stored. The row shares m's payload.
func (m Message) outgoing(now time.Time) (out store.Outgoing, err error) {
	out.Skip, out.Replace = m.IfExists == IfExistsSkip, m.IfExists == IfExistsReplace
	out.ReadKey = out.Skip || out.Replace || m.UniqueFor > 0
	attributes, err := m.encodeAttributes()
	err = cmp.Or(err,
		checkSize("key", len(m.Key), store.MaxKeyBytes),
		checkSize("group", len(m.Group), store.MaxKeyBytes),
		checkSize("payload", len(m.Payload), maxPayloadBytes),
		checkSize("attributes", len(attributes), maxAttributeBytes))
	var dueAt time.Time
	switch {
	case err != nil:
	case !out.Skip && !out.Replace && m.IfExists != "" && m.IfExists != IfExistsFail:
		err = fmt.Errorf("if a key exists, a message can fail, skip or replace, and not %.40q", m.IfExists)
	case m.UniqueFor < 0:
		err = errors.New("the time for which the key is unique is negative")
	case out.ReadKey && m.Key == "":
		err = errors.New("uniqueness goes by the key: give one")
	case !utf8.ValidString(m.Key) || !utf8.ValidString(m.Group):
		err = errors.New("the key or the group is not UTF-8")
	case m.Delay != 0 && !m.DeliverAt.IsZero():
		err = errors.New("both a delay and a delivery time are set: choose one")
	case m.DeliverAt.UTC().Year() > 9999:
		err = errors.New("the delivery time is after the year 9999")
	case m.Delay > 0:
		dueAt = now.Add(m.Delay)
	case m.DeliverAt.After(now):
		dueAt = m.DeliverAt
	}
	out.Row = store.NewRow(m.Key, m.Group, m.Payload, attributes, dueAt)
	return out, err
}

func (m Message) encodeAttributes() (string, error) {
	all, size := m.Attributes, 0
	if m.Kind != "" {
		all = with(all, store.AttrKind, m.Kind)
	}
	if m.Tenant != "" {
		all = with(all, store.AttrTenant, m.Tenant)
	}
	if err := checkTenant(all[store.AttrTenant]); err != nil {
		return "", err
	}
	if m.UniqueFor > 0 {
		all = with(all, store.AttrUniqueFor, m.UniqueFor.String())
	}
	for name, value := range all {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return "", errors.New("an attribute is not UTF-8: put binary data into the payload")
		}
		size += len(name) + len(value)
	}
	if err := checkSize("attributes", size, maxAttributeBytes); err != nil || len(all) == 0 {
		return "", err
	}
	text, err := json.Marshal(all)
	return string(text), err
}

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
