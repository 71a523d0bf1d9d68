package config

import (
	"fmt"
	"slices"
	"strings"
)

// Kafka holds the settings of a Kafka sink besides its brokers.
type Kafka struct {
	TLS                       bool
	CAFile, CertFile, KeyFile string
	Mechanism                 Mechanism
	User, Password            string
	Compression               string // empty for none
	MaxBytes                  int
	Registry                  string
	// Partitions, Replicas and Compact are for the topics that setup creates.
	Partitions, Replicas int
	Compact              bool
	// Debezium is set by either of its formats, and Schemas by debezium-schema.
	Debezium, Schemas bool
}

// Mechanism is a way to log in to Kafka.
type Mechanism int

// The mechanisms. OAuthBearer takes its token from Google's default credentials.
const (
	Plain Mechanism = iota
	SCRAM256
	SCRAM512
	OAuthBearer
)

var (
	mechanism = oneOf(map[string]Mechanism{
		"plain": Plain, "scram-sha-256": SCRAM256, "scram-sha-512": SCRAM512, "oauthbearer": OAuthBearer,
	})
	compression = oneOf(map[string]string{"none": "", "gzip": "gzip", "snappy": "snappy", "lz4": "lz4", "zstd": "zstd"})
)

var kafkaKeys = []key{
	{name: "kafkaTLS", initial: "false", isBool: true, help: "reach Kafka over TLS",
		setTable: field(boolean, func(t *Table) *bool { return &t.Kafka.TLS })},
	{name: "kafkaCAFile", help: "PEM `FILE` of a private authority that signs for the brokers and the registry",
		setTable: field(verbatim, func(t *Table) *string { return &t.Kafka.CAFile })},
	{name: "kafkaCertFile", help: "PEM `FILE` of a client certificate for Kafka",
		setTable: field(verbatim, func(t *Table) *string { return &t.Kafka.CertFile })},
	{name: "kafkaKeyFile", help: "PEM `FILE` of its key",
		setTable: field(verbatim, func(t *Table) *string { return &t.Kafka.KeyFile })},
	{name: "kafkaMechanism", initial: "plain",
		help:     "SASL `MECHANISM`: plain, scram-sha-256, scram-sha-512, or oauthbearer for Google's credentials",
		setTable: field(mechanism, func(t *Table) *Mechanism { return &t.Kafka.Mechanism })},
	{name: "kafkaUser", help: "`USER` to log in to Kafka as",
		setTable: field(verbatim, func(t *Table) *string { return &t.Kafka.User })},
	{name: "kafkaPassword", help: "its `PASSWORD`; better given as a variable",
		setTable: field(verbatim, func(t *Table) *string { return &t.Kafka.Password })},
	{name: "kafkaCompression", initial: "none", help: "`CODEC` for Kafka: none, gzip, snappy, lz4 or zstd",
		setTable: field(compression, func(t *Table) *string { return &t.Kafka.Compression })},
	{name: "kafkaMaxBytes", help: "largest `SIZE` of a Kafka record, if not the topic's own limit",
		setTable: field(optional(size(1<<10, 1<<30)), func(t *Table) *int { return &t.Kafka.MaxBytes })},
	{name: "kafkaPartitions", help: "`NUMBER` of partitions for a topic that setup creates",
		setTable: field(optional(integer(1, 100_000)), func(t *Table) *int { return &t.Kafka.Partitions })},
	{name: "kafkaReplicas", help: "`NUMBER` of replicas for a topic that setup creates",
		setTable: field(optional(integer(1, 100)), func(t *Table) *int { return &t.Kafka.Replicas })},
	{name: "kafkaCompact", initial: "false", isBool: true, help: "have setup create compacted topics",
		setTable: field(boolean, func(t *Table) *bool { return &t.Kafka.Compact })},
	{name: "schemaRegistry", help: "`URL` of a schema registry for Kafka, with any USER:PASSWORD@",
		setTable: field(verbatim, func(t *Table) *string { return &t.Kafka.Registry })},
}

// Brokers returns the brokers of a Kafka sink.
func (t Table) Brokers() []string {
	list := strings.TrimSuffix(strings.TrimPrefix(t.SinkURL, KafkaSink), "/")
	return strings.Fields(strings.ReplaceAll(list, ",", " "))
}

// SharesTopic reports whether another table's events may go to the topic of one of a table's [Table.Routes].
func (s *Settings) SharesTopic(route Table) bool {
	if route.Topic == "" {
		return false
	}
	for i := range s.Tables {
		t := &s.Tables[i]
		sameTopic := t.TopicColumn == "" && t.Topic == route.Topic || slices.Contains(t.Topics, route.Topic)
		if sameTopic && t.SinkURL == route.SinkURL && (t.Name == AllTables || !strings.EqualFold(t.Name, route.Name)) {
			return true
		}
	}
	return false
}

// kafkaConflicts finds the Kafka settings of a table that do not go together.
func (s *Settings) kafkaConflicts(t Table) (problems []string) {
	k := t.Kafka
	refuse := func(holds bool, problem string) {
		if holds {
			problems = append(problems, fmt.Sprintf("table %s %s", t.Name, problem))
		}
	}
	if t.Sink != KafkaSink {
		refuse(k.Debezium, "cannot use the debezium formats, which are for Kafka: choose another format")
		return problems
	}
	refuse(t.PayloadColumn != "" && (k.Debezium || k.Registry != ""),
		"has payloadColumn, which goes with neither schemaRegistry nor a debezium format")
	refuse(k.Mechanism != OAuthBearer && (k.User == "") != (k.Password == ""),
		"needs both kafkaUser and kafkaPassword, or neither")
	refuse(k.Mechanism == OAuthBearer && k.Password != "", "logs in with oauthbearer, which takes no kafkaPassword")
	refuse((k.CertFile == "") != (k.KeyFile == ""), "needs both kafkaCertFile and kafkaKeyFile, or neither")
	refuse(k.Debezium && s.SharesTopic(t),
		"shares topic "+t.Topic+", where Debezium's keys would not tell the tables' rows apart: give each its own")
	if k.Compact && t.PayloadColumn == "" && !k.Debezium {
		refuse(len(t.OrderingColumns) > 0 || k.Registry == "" && s.SharesTopic(t),
			"would lose rows to kafkaCompact, since with orderingColumns or a shared topic different rows have one key")
	}
	return problems
}
