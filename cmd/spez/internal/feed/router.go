package feed

import (
	"context"
	"errors"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
)

// Join makes one sink of those from [NewSinks], for events that already name their topics.
func Join(sinks map[string]poller.Sink) poller.Sink {
	if only := sinks[""]; only != nil {
		return only
	}
	return router(sinks)
}

type router map[string]poller.Sink

func (r router) Send(ctx context.Context, b poller.Batch) error {
	byTopic := map[string][]event.Event{}
	for _, e := range b.Events {
		topic := e.Attribute(event.AttrTopic)
		if r[topic] == nil {
			return poller.Unsendable(errors.New("it names none of the table's topics"))
		}
		byTopic[topic] = append(byTopic[topic], e)
	}
	for topic, events := range byTopic {
		b.Events = events
		if err := r[topic].Send(ctx, b); err != nil {
			return err
		}
	}
	return nil
}

// Describe describes any one of the sinks, which are all of a kind.
func (r router) Describe(table string) (d poller.Destination) {
	for _, sink := range r {
		d = poller.Describe(sink, table)
	}
	return d
}
