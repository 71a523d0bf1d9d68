package pubsubsink

import (
	"fmt"
	"slices"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
)

// Pub/Sub's limits on one request.
const (
	maxRequestBytes    = 10_000_000
	maxRequestMessages = 1000
)

const traceAttribute = "traceparent"

// Field numbers of PublishRequest, PubsubMessage and a map entry.
const (
	fieldMessages                                = 2
	fieldData, fieldAttributes, fieldOrderingKey = 1, 2, 5
	fieldKey, fieldValue                         = 1, 2
)

// marshal cuts a batch into requests that Pub/Sub accepts.
//
// It writes the messages in wire form and attaches them as the request's unknown
// fields, which are sent as they are. Building a map of attributes for each
// message, for reflection to walk twice, costs more than all else that the poller
// does to a row.
//
// The first request is written into *space, which is replaced if it is too small.
func marshal(space *[]byte, topic string, b poller.Batch, traceParent string) ([]*pubsubpb.PublishRequest, error) {
	room := maxRequestBytes - sizeField(len(topic))
	var requests []*pubsubpb.PublishRequest
	var buf, head []byte
	var count int
	cut := func() {
		req := &pubsubpb.PublishRequest{Topic: topic}
		req.ProtoReflect().SetUnknown(buf)
		requests, buf, count = append(requests, req), nil, 0
	}
	for i := range b.Events {
		e := &b.Events[i]
		head = appendHead(head[:0], e, b.OrderingKey, traceParent)
		size := len(head) + sizeField(len(e.Data))
		if sizeField(size) > room {
			return nil, fmt.Errorf("its message takes %d bytes, and Pub/Sub accepts 10 MB: leave out the large columns, or use the binary format", size)
		}
		if count == maxRequestMessages || len(buf)+sizeField(size) > room {
			cut()
		}
		if buf == nil {
			if len(requests) > 0 {
				space = new([]byte)
			}
			*space = slices.Grow((*space)[:0], min(room, estimate(b.Events[i:], len(head))))
			buf = *space
		}
		buf = protowire.AppendVarint(protowire.AppendTag(buf, fieldMessages, protowire.BytesType), uint64(size))
		buf = append(protowire.AppendBytes(protowire.AppendTag(buf, fieldData, protowire.BytesType), e.Data), head...)
		count++
	}
	cut()
	return requests, nil
}

// appendHead appends all of a message but its data.
func appendHead(dst []byte, e *event.Event, orderingKey, traceParent string) []byte {
	for name, value := range e.AllAttributes() {
		dst = appendAttribute(dst, name, value)
	}
	if traceParent != "" && e.Attribute(traceAttribute) == "" { // the writer's own trace goes first
		dst = appendAttribute(dst, traceAttribute, traceParent)
	}
	if orderingKey != "" {
		dst = appendString(dst, fieldOrderingKey, orderingKey)
	}
	return dst
}

func appendAttribute(dst []byte, name, value string) []byte {
	if size := 4 + len(name) + len(value); size < 0x80 { // as nearly always, and then this takes half the time
		const bytes = byte(protowire.BytesType)
		dst = append(append(dst, fieldAttributes<<3|bytes, byte(size), fieldKey<<3|bytes, byte(len(name))), name...)
		return append(append(dst, fieldValue<<3|bytes, byte(len(value))), value...)
	}
	dst = protowire.AppendTag(dst, fieldAttributes, protowire.BytesType)
	dst = protowire.AppendVarint(dst, uint64(sizeField(len(name))+sizeField(len(value))))
	return appendString(appendString(dst, fieldKey, name), fieldValue, value)
}

func appendString(dst []byte, field protowire.Number, s string) []byte {
	return protowire.AppendString(protowire.AppendTag(dst, field, protowire.BytesType), s)
}

// sizeField is the size of a field of n bytes. All the tags here take one byte.
func sizeField(n int) int { return 1 + protowire.SizeBytes(n) }

func estimate(events []event.Event, head int) int {
	const slack = 16 // tags, lengths, and a commit time with more digits
	size := len(events) * (head + slack)
	for i := range events {
		size += len(events[i].Data)
	}
	return size
}
