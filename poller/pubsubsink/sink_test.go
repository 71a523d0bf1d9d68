package pubsubsink

import (
	"math"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
)

func TestTopicID(t *testing.T) {
	for table, want := range map[string]string{"Orders": "Orders", "sales.Orders": "sales.Orders", "T": "spez-T", "Google_ads": "spez-Google_ads", "_x_": "spez-_x_"} {
		if got := TopicID(table); got != want {
			t.Errorf("TopicID(%q) = %q, want %q", table, got, want)
		}
	}
}

func batch(sizes ...int) poller.Batch {
	b := poller.Batch{OrderingKey: "Orders/3"}
	for _, size := range sizes {
		b.Events = append(b.Events, event.Event{
			ID: "id", Table: "Orders", Op: event.Insert, CommitTime: time.Unix(1e9, 5), SchemaName: "s", Format: event.JSON,
			TransactionID: "t", TransactionTag: "tag", Data: []byte(strings.Repeat("x", size)),
		})
	}
	return b
}

// received returns requests as the service decodes them.
func received(t *testing.T, requests []*pubsubpb.PublishRequest) (decoded []*pubsubpb.PublishRequest) {
	for _, req := range requests {
		wire, err := proto.Marshal(req)
		got := &pubsubpb.PublishRequest{}
		if err != nil || proto.Unmarshal(wire, got) != nil || len(wire) > 10_000_000 {
			t.Fatalf("a request of %d bytes: %v", len(wire), err)
		}
		decoded = append(decoded, got)
	}
	return decoded
}

func TestRequestsEqualTheLibrarysOwn(t *testing.T) {
	b, want := batch(1, 127, 128, 20_000), &pubsubpb.PublishRequest{Topic: "topic"}
	for _, e := range b.Events {
		attrs := e.Attributes()
		attrs["traceparent"] = "00-1-2-01"
		want.Messages = append(want.Messages, &pubsubpb.PubsubMessage{Data: e.Data, Attributes: attrs, OrderingKey: b.OrderingKey})
	}
	requests, err := marshal(new([]byte), "topic", b, "00-1-2-01")
	if diff := cmp.Diff([]*pubsubpb.PublishRequest{want}, received(t, requests), protocmp.Transform()); err != nil || diff != "" {
		t.Errorf("%v %s", err, diff)
	}
}

func TestRequestsStayInsideTheLimits(t *testing.T) {
	requests, _ := marshal(new([]byte), "topic", batch(9_000_000), "")
	largest := 9_000_000 + 10_000_000 - proto.Size(requests[0])
	for _, c := range []struct{ sizes, want []int }{
		{make([]int, 2001), []int{1000, 1000, 1}},
		{[]int{4e6, 4e6, 4e6, 1}, []int{2, 2}},
		{[]int{1, largest, 1}, []int{1, 1, 1}},
		{[]int{1, largest + 1}, nil},
	} {
		requests, err := marshal(new([]byte), "topic", batch(c.sizes...), "")
		var got []int
		for _, req := range received(t, requests) {
			got = append(got, len(req.Messages))
		}
		if !cmp.Equal(got, c.want) || (err != nil) != (c.want == nil) {
			t.Errorf("%d events gave requests of %v and error %v, want %v", len(c.sizes), got, err, c.want)
		}
	}
}

// Only the text of its commit time allocates.
func TestAllocationsForEachMessage(t *testing.T) {
	const messages = 500
	b, space := batch(make([]int, messages)...), new([]byte)
	each := testing.AllocsPerRun(10, func() {
		if _, err := marshal(space, "topic", b, ""); err != nil {
			t.Fatal(err)
		}
	}) / messages
	if math.Round(each) > 1 {
		t.Errorf("each message took %.2f allocations", each)
	}
}
