package feed

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/poller/queuesink"
)

// sinks has a line for each value of the sink setting.
var sinks = map[string]func(*clients.Set, config.Table) (poller.Sink, error){
	config.PubSub:    newPubSubSink,
	config.Queue:     newQueueSink,
	config.KafkaSink: newKafkaSink,
	config.Webhook:   newWebhookSink,
	config.Postgres:  newPostgresSink,
	config.BigQuery:  newBigQuerySink,
	config.Search:    newSearchSink,
}

// CheckSinks refuses settings that name a sink which there is none of.
func CheckSinks(s *config.Settings) error {
	for _, t := range append([]config.Table{s.Defaults}, s.Tables...) {
		if err := checkSink(t); err != nil {
			return err
		}
	}
	return nil
}

func checkSink(t config.Table) error {
	if sinks[t.Sink] != nil {
		return nil
	}
	// The value is not shown, since a URL may hold a password.
	return &config.Error{Problems: []string{fmt.Sprintf("the sink of %s is unknown: use one of %s",
		cmp.Or(t.Name, "the feed"), strings.Join(slices.Sorted(maps.Keys(sinks)), ", "))}}
}

// NewSinks returns the sinks that a table's settings describe, one for each of its [config.Table.Routes].
func NewSinks(c *clients.Set, t config.Table) (made map[string]poller.Sink, err error) {
	if err := checkSink(t); err != nil {
		return nil, err
	}
	made = map[string]poller.Sink{}
	for topic, route := range t.Routes() {
		if made[topic], err = sinks[t.Sink](c, route); err != nil && t.SinkURL != "" {
			return nil, &config.Error{Problems: []string{fmt.Sprintf("the sink of %s: %v", t.Name, err)}}
		} else if err != nil {
			return nil, err
		}
	}
	return made, nil
}

func newPubSubSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	client, err := c.PubSub()
	if err != nil {
		return nil, err
	}
	cfg := pubsubsink.Config{Client: client, Topic: t.Topic}
	return clients.Shared(c, cfg, func() (*pubsubsink.Sink, error) { return pubsubsink.New(cfg) })
}

func newQueueSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	state, err := c.State()
	if err != nil {
		return nil, err
	}
	return queuesink.New(queuesink.Config{Client: state, Queue: t.Queue})
}

// Topics returns the ID or full name of each topic that the tables go to.
func Topics(tables []config.Table) []string {
	return destinations(tables, config.PubSub, func(t config.Table) string {
		return cmp.Or(t.Topic, pubsubsink.TopicID(t.Name))
	})
}

// Queues returns the name of each queue that the tables go to.
func Queues(tables []config.Table) []string {
	return destinations(tables, config.Queue, func(t config.Table) string {
		return cmp.Or(t.Queue, queuesink.QueueName(t.Name))
	})
}

// destinations returns the names of the tables' routes to one kind of sink, once each and in a fixed order.
func destinations(tables []config.Table, sink string, nameOf func(route config.Table) string) (names []string) {
	for _, t := range tables {
		routes := t.Routes()
		for _, topic := range slices.Sorted(maps.Keys(routes)) {
			if route := routes[topic]; route.Sink == sink && !slices.Contains(names, nameOf(route)) {
				names = append(names, nameOf(route))
			}
		}
	}
	return names
}
