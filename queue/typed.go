package queue

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/proto"
)

// Codec turns values into payloads and back.
type Codec[T any] interface {
	Marshal(T) ([]byte, error)
	Unmarshal([]byte) (T, error)
}

// JSON returns the codec of [encoding/json].
func JSON[T any]() Codec[T] { return jsonCodec[T]{} }

type jsonCodec[T any] struct{}

func (jsonCodec[T]) Marshal(v T) ([]byte, error) { return json.Marshal(v) }

func (jsonCodec[T]) Unmarshal(data []byte) (v T, err error) {
	err = json.Unmarshal(data, &v)
	return v, err
}

// Proto returns the binary codec for a generated message type, as in
// Proto[*pb.Order]().
func Proto[T proto.Message]() Codec[T] { return protoCodec[T]{} }

type protoCodec[T proto.Message] struct{}

func (protoCodec[T]) Marshal(v T) ([]byte, error) { return proto.Marshal(v) }

func (protoCodec[T]) Unmarshal(data []byte) (T, error) {
	var zero T
	v := zero.ProtoReflect().New().Interface().(T)
	return v, proto.Unmarshal(data, v)
}

// Typed is a view of a queue whose payloads are values of type T.
type Typed[T any] struct {
	q     *Queue
	codec Codec[T]
}

// NewTyped returns a view of q that encodes and decodes with codec.
func NewTyped[T any](q *Queue, codec Codec[T]) *Typed[T] { return &Typed[T]{q: q, codec: codec} }

// Item is a [Message] with a value in the place of its payload.
type Item[T any] struct {
	Value      T
	Key        string
	Attributes map[string]string
	Group      string
	Tenant     string
	Delay      time.Duration
	DeliverAt  time.Time
	IfExists   IfExists
	UniqueFor  time.Duration
}

func (t *Typed[T]) encode(items []Item[T]) ([]Message, error) {
	msgs := make([]Message, len(items))
	for i, it := range items {
		payload, err := t.codec.Marshal(it.Value)
		if err != nil {
			return nil, t.q.store.Wrap("send", fmt.Errorf("encode message %d of %d: %w", i+1, len(items), err))
		}
		msgs[i] = Message{
			Key: it.Key, Payload: payload, Attributes: it.Attributes, Group: it.Group, Tenant: it.Tenant,
			Delay: it.Delay, DeliverAt: it.DeliverAt, IfExists: it.IfExists, UniqueFor: it.UniqueFor,
		}
	}
	return msgs, nil
}

// Send is [Queue.Send] for values.
func (t *Typed[T]) Send(ctx context.Context, items ...Item[T]) error {
	msgs, err := t.encode(items)
	if err != nil {
		return err
	}
	return t.q.Send(ctx, msgs...)
}

// SendTx is [Queue.SendTx] for values.
func (t *Typed[T]) SendTx(ctx context.Context, tx *spanner.ReadWriteTransaction, items ...Item[T]) error {
	msgs, err := t.encode(items)
	if err != nil {
		return err
	}
	return t.q.SendTx(ctx, tx, msgs...)
}

// Mutations is [Queue.Mutations] for values.
func (t *Typed[T]) Mutations(ctx context.Context, items ...Item[T]) ([]*spanner.Mutation, error) {
	msgs, err := t.encode(items)
	if err != nil {
		return nil, err
	}
	return t.q.Mutations(ctx, msgs...)
}

// Decode returns the value in a payload. Its error is [Permanent].
func (t *Typed[T]) Decode(payload []byte) (T, error) {
	v, err := t.codec.Unmarshal(payload)
	if err != nil {
		return v, Permanent(fmt.Errorf("decode the payload as %T: %w", v, err))
	}
	return v, nil
}

// Handler adapts h for [Receiver.Run]. A payload that cannot be decoded becomes
// a dead letter, and h does not see it.
func (t *Typed[T]) Handler(h func(context.Context, *Delivery, T) error) Handler {
	return func(ctx context.Context, d *Delivery) error {
		v, err := t.Decode(d.Payload)
		if err != nil {
			return err
		}
		return h(ctx, d, v)
	}
}

// BatchHandler is like [Typed.Handler], for [Receiver.RunBatch]. The two slices
// that h gets are parallel and never empty.
func (t *Typed[T]) BatchHandler(h func(context.Context, []*Delivery, []T) error) BatchHandler {
	return func(ctx context.Context, ds []*Delivery) error {
		sound, values := make([]*Delivery, 0, len(ds)), make([]T, 0, len(ds))
		for _, d := range ds {
			if v, err := t.Decode(d.Payload); err != nil {
				d.Fail(err)
			} else {
				sound, values = append(sound, d), append(values, v)
			}
		}
		if len(sound) == 0 {
			return nil
		}
		return h(ctx, sound, values)
	}
}
