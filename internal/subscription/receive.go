package subscription

import (
	"context"
	"fmt"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Limits bounds the messages that have been delivered and not yet acked.
type Limits struct {
	// Messages and Bytes must be positive. One message larger than Bytes is
	// delivered alone.
	Messages, Bytes int
	// Hold is how long a message's lease is renewed. Zero means an hour.
	Hold time.Duration
	// Lease is the most that one renewal asks for, from 10s to 10 minutes, and so
	// how long a dead reader's messages wait. Zero leaves it to the client.
	Lease time.Duration
}

// Message is a message that stays leased until it is acked, or Receive ends.
type Message struct {
	// Data and Attributes may be set to nil, to free them before the ack.
	Data       []byte
	Attributes map[string]string
	// ID is Pub/Sub's own.
	ID string
	// Size is the length of the data and attributes as they arrived.
	Size int

	from *receiver
	msg  *pubsub.Message
}

// Ack tells Pub/Sub that m is dealt with, and makes room for another message.
// It does nothing the second time, or once Receive's context has ended.
func (m *Message) Ack() {
	r := m.from
	r.mu.Lock()
	_, held := r.held[m]
	delete(r.held, m)
	r.mu.Unlock()
	if held {
		m.msg.Ack()
		r.room.Release(r.weight(m))
	}
}

type receiver struct {
	limits Limits
	room   *semaphore.Weighted // the client frees its own when a callback returns

	mu   sync.Mutex
	held map[*Message]struct{} // nil once they have been given back
}

// weight lets one semaphore enforce both limits.
func (r *receiver) weight(m *Message) int64 {
	return int64(min(max(m.Size, r.limits.Bytes/r.limits.Messages, 1), r.limits.Bytes))
}

// Receive calls deliver with each message: in order for one ordering key, and
// side by side for several. The client waits for deliver before it passes on a
// key's next message, so deliver should only put the message aside.
//
// When ctx ends, Receive sends the acks made so far, gives all other messages
// back, and returns nil. So finish and ack first, and cancel afterwards. There
// is no nack for one message: it would bring back every later one of its key.
func Receive(ctx context.Context, client *pubsub.Client, name string, limits Limits, deliver func(*Message)) error {
	r := &receiver{limits: limits, room: semaphore.NewWeighted(int64(limits.Bytes)), held: make(map[*Message]struct{})}
	sub := client.Subscriber(name)
	sub.ReceiveSettings.MaxOutstandingMessages = limits.Messages
	sub.ReceiveSettings.MaxOutstandingBytes = limits.Bytes
	sub.ReceiveSettings.MaxExtension = limits.Hold
	sub.ReceiveSettings.MaxDurationPerAckExtension = limits.Lease

	// The client returns only when every message is settled. The callbacks'
	// context ends with ctx, and also when the stream fails.
	var watch sync.Once
	err := sub.Receive(ctx, func(ctx context.Context, msg *pubsub.Message) {
		watch.Do(func() { context.AfterFunc(ctx, r.giveBack) })
		if m := r.hold(ctx, msg); m != nil {
			deliver(m)
		} else {
			msg.Nack()
		}
	})
	switch code := status.Code(err); {
	case err == nil || ctx.Err() != nil:
		return nil
	case code == codes.NotFound:
		return fmt.Errorf("subscription %s does not exist: create it first: %w", sub, err)
	case code == codes.PermissionDenied:
		return fmt.Errorf("receive from %s, which needs roles/pubsub.subscriber: %w", sub, err)
	}
	return fmt.Errorf("receive from %s: %w", sub, err)
}

// hold waits for room. It returns nil if receiving has ended.
func (r *receiver) hold(ctx context.Context, msg *pubsub.Message) *Message {
	m := &Message{Data: msg.Data, Attributes: msg.Attributes, ID: msg.ID, Size: len(msg.Data), from: r, msg: msg}
	for k, v := range msg.Attributes {
		m.Size += len(k) + len(v)
	}
	msg.Data, msg.Attributes = nil, nil
	if r.room.Acquire(ctx, r.weight(m)) != nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.held == nil {
		return nil
	}
	r.held[m] = struct{}{}
	return m
}

func (r *receiver) giveBack() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for m := range r.held {
		m.msg.Nack()
	}
	r.held = nil
}
