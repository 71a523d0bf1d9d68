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
)

// Kafka holds the settings of a Kafka sink besides its brokers.
type Kafka struct {
	TLS            bool
	SCRAMBits      int // zero for PLAIN
	User, Password string
	MaxBytes       int
	Registry       string
	// Debezium is set by either of its formats, and Schemas by debezium-schema.
	Debezium, Schemas bool
}

func setSink(t *Table, text string) error {
	if text == "" {
		return nil
	}
	t.Sink, t.SinkURL = strings.ToLower(text), ""
	if scheme, _, isURL := strings.Cut(t.Sink, "://"); isURL {
		t.Sink, t.SinkURL = cmp.Or(map[string]string{"http": Webhook, "postgresql": Postgres}[scheme], scheme+"://"), scheme+text[strings.Index(text, "://"):]
	} else if t.Sink != PubSub && t.Sink != Queue {
		t.Sink = "unknown" // it may be a connection string, with a password
	}
	return nil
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
	case Queue, Webhook, Postgres:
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

// sharedTopicConflicts finds tables whose Debezium tombstones would delete each other's rows.
func (s *Settings) sharedTopicConflicts() (problems []string) {
	for i, t := range s.Tables {
		shares := func(other Table) bool { return other.SinkURL == t.SinkURL && other.Topic == t.Topic }
		if t.Kafka.Debezium && t.Topic != "" && (t.Name == AllTables || slices.ContainsFunc(s.Tables[:i], shares)) {
			problems = append(problems, fmt.Sprintf("table %s shares topic %s, where Debezium's keys would not tell the tables' rows apart: give each its own", t.Name, t.Topic))
		}
	}
	return problems
}

func (t Table) sinkConflicts() (problems []string) {
	for _, c := range []struct {
		holds   bool
		problem string
	}{
		{t.Kafka.Debezium && t.Sink != KafkaSink, "the debezium formats are for Kafka: choose another format"},
		{t.Sink == KafkaSink && t.PayloadColumn != "" && (t.Kafka.Debezium || t.Kafka.Registry != ""), "payloadColumn goes with neither schemaRegistry nor a debezium format"},
		{t.Sink == KafkaSink && (t.Kafka.User == "") != (t.Kafka.Password == ""), "kafkaUser and kafkaPassword go together: set both"},
		{t.TopicColumn != "" && slices.Contains([]string{Webhook, Postgres, BigQuery}, t.Sink), "topicColumn needs Pub/Sub, queues or Kafka"},
	} {
		if c.holds {
			problems = append(problems, fmt.Sprintf("table %s: %s", t.Name, c.problem))
		}
	}
	return problems
}
