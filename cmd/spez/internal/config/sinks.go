package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spez/spez/event"
)

// The values of [Table.Sink]. publishToPubSub chooses between the first two, and a URL among the others.
const (
	PubSub    = "pubsub"
	Queue     = "queue"
	KafkaSink = "kafka://"
	Webhook   = "https://"
	Postgres  = "postgres://"
	BigQuery  = "bigquery://"
	Search    = "opensearch://"
)

// otherSchemes are the other spellings of the sinks that a URL names.
var otherSchemes = map[string]string{
	"http": Webhook, "postgresql": Postgres, "opensearch+http": Search, "elasticsearch": Search,
	"elasticsearch+http": Search,
}

func setSink(t *Table, text string) error {
	if text == "" {
		return nil
	}
	scheme, rest, isURL := strings.Cut(text, "://")
	scheme = strings.ToLower(scheme)
	sink, address := scheme, ""
	if isURL {
		sink = cmp.Or(otherSchemes[scheme], scheme+"://")
		address = scheme + "://" + rest
	} else if sink != PubSub && sink != Queue {
		sink = "unknown" // it may be a connection string, with a password
	}
	t.WebhookHeaders = t.HeadersFor(address)
	t.Sink, t.SinkURL = sink, address
	return nil
}

// setPublish goes through setSink, so that a webhook's headers pass on to no later sink.
func setPublish(t *Table, text string) error {
	publish, err := boolean(text)
	sink := Queue
	if publish {
		sink = PubSub
	}
	return cmp.Or(err, setSink(t, sink))
}

// publishConflict finds a publishToPubSub of false beside another sink than the queue.
func (t Table) publishConflict(publish entry) []string {
	if on, err := boolean(strings.TrimSpace(publish.text)); err != nil || on || t.Sink == Queue {
		return nil
	}
	return []string{fmt.Sprintf("%s: publishToPubSub=false means the queue, but sink is %s: keep one",
		publish.origin, t.Sink)}
}

func setFormat(t *Table, text string) (err error) {
	t.Kafka.Debezium, t.Kafka.Schemas = strings.HasPrefix(strings.ToLower(text), "debezium"), strings.EqualFold(text, "debezium-schema")
	t.Format, err = oneOf(map[string]event.Format{
		"json": event.JSON, "binary": event.Binary, "plain": event.Plain, "debezium": event.Binary, "debezium-schema": event.Binary,
	})(text)
	return err
}

// secrets takes any list, since an error would show it.
func secrets(s string) ([]string, error) {
	return slices.Collect(strings.FieldsSeq(strings.ReplaceAll(s, ",", " "))), nil
}

var (
	pubsubTopic = pubsubName("topics")
	kafkaTopic  = matching(`[\w.-]{1,249}`, "use up to 249 letters, digits and -_.")
)

// anyTopic takes a name that Pub/Sub or Kafka would, since the sink may be set after it.
func anyTopic(s string) (string, error) {
	if _, err := kafkaTopic(s); err == nil {
		return s, nil
	}
	return pubsubTopic(s)
}

// topicConflicts finds the topics whose names the table's own sink does not take.
func (t Table) topicConflicts() (problems []string) {
	check := pubsubTopic
	switch t.Sink {
	case KafkaSink:
		check = kafkaTopic
	case Queue, Webhook, Postgres, BigQuery, Search:
		return nil
	}
	if _, err := check(t.Topic); err != nil {
		problems = append(problems, fmt.Sprintf("topic cannot be %.80q: %v", t.Topic, err))
	}
	for _, name := range t.Topics {
		if _, err := check(name); err != nil {
			problems = append(problems, fmt.Sprintf("table %s cannot have %.80q among its topics: %v", t.Name, name, err))
		}
	}
	return problems
}
