// Package kafkasink produces a poller's events to Kafka, at least once and in order per row.
//
// A record's key is the row's key, its headers are the event's attributes, and its
// partition is the one that Kafka's own clients would choose. On a compacted topic a
// tombstone follows each delete.
package kafkasink

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sr"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/cache"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
)

// Config configures a [Sink].
type Config struct {
	// Brokers are some of the cluster's, as HOST:PORT. One at least is required.
	Brokers []string
	// TLS and SASL are used if they are set.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// Compression is none by default, which every service takes.
	Compression kgo.CompressionCodec
	// Topic is the topic for all tables. By default each has its own: see [Sink.Topic].
	Topic string
	// SharedTopic says that several tables go to Topic. Each then has its own subjects in the Registry.
	SharedTopic bool
	// MaxBytes bounds a batch, and a larger event is rejected. The topic's own limit counts too, if
	// this user may read it. If there is neither, the bound is 1,000,000, just under Kafka's default.
	MaxBytes int
	// NewTopics describes the topics that [Sink.Create] makes.
	NewTopics NewTopics
	// Registry, if set, keeps the schemas, under the subjects TOPIC-key and TOPIC-value, or for a
	// SharedTopic under TOPIC-RECORD. Keys and values are then binary Avro, in Confluent's wire format.
	Registry *sr.Client
	// Debezium, if set, gives records the form that Debezium's Spanner connector does.
	Debezium *Debezium
}

// Sink is a [poller.Sink]. It is safe for concurrent use, and must be closed.
type Sink struct {
	cfg      Config
	admin    *kgo.Client                   // asks about topics, and produces nothing
	encoders cache.Cache[string, *encoder] // by schema
	// maxAge is how long a topic's settings and a schema's ID are taken to hold.
	maxAge time.Duration

	mu      sync.Mutex
	outlets map[string]*outlet // by table
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (_ *Sink, err error) {
	switch {
	case len(cfg.Brokers) == 0:
		return nil, errors.New("kafkasink: Config.Brokers is required")
	case cfg.Registry != nil && cfg.Debezium != nil:
		return nil, errors.New("kafkasink: Debezium's format is JSON, which takes no schema registry")
	case cfg.MaxBytes != 0 && (cfg.MaxBytes < batchOverhead || cfg.MaxBytes > 1<<30):
		return nil, errors.New("kafkasink: Config.MaxBytes must be from 512 bytes to 1 GiB")
	}
	s := &Sink{cfg: cfg, maxAge: 10 * time.Second, outlets: map[string]*outlet{}}
	if s.admin, err = kgo.NewClient(s.options()...); err != nil {
		return nil, fmt.Errorf("kafkasink: %w", err)
	}
	return s, nil
}

// options leaves a client idempotent, waiting for all replicas, and with Kafka's partitioner.
func (s *Sink) options() []kgo.Opt {
	opts := []kgo.Opt{
		kgo.SeedBrokers(s.cfg.Brokers...), kgo.ClientID("spez"), kgo.ProducerBatchCompression(s.cfg.Compression),
		kgo.RequestRetries(2), kgo.DisableClientMetrics(), kgo.MetadataMinAge(250 * time.Millisecond),
	}
	if s.cfg.TLS != nil {
		opts = append(opts, kgo.DialTLSConfig(s.cfg.TLS))
	}
	if s.cfg.SASL != nil {
		opts = append(opts, kgo.SASL(s.cfg.SASL))
	}
	return opts
}

// Close ends the sink's connections.
func (s *Sink) Close() {
	s.admin.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, o := range s.outlets {
		if p := o.producer.Load(); p != nil {
			p.close()
		}
	}
}

// Topic returns the topic that a table's events go to. By default that is its name,
// after [Debezium.Name] and a dot if there is one.
func (s *Sink) Topic(table string) string {
	if s.cfg.Debezium != nil {
		table = s.cfg.Debezium.Name + "." + table
	}
	return cmp.Or(s.cfg.Topic, table)
}

// Describe names a table's topic by the brokers that lead to it.
func (s *Sink) Describe(table string) poller.Destination {
	brokers := strings.Join(slices.Sorted(slices.Values(s.cfg.Brokers)), ",")
	return poller.Destination{Name: "kafka://" + brokers + "/" + s.Topic(table), Tombstones: true, Lasting: lasting}
}

// Send produces a batch, and returns once all replicas have it. An event that is too
// large gives a [poller.Permanent] error.
//
// If ctx ends first it closes the table's connections, and so fails the table's other calls too.
// An idempotent client would otherwise go on sending, when another replica may have taken over.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	err := s.send(ctx, b)
	if missing(err) { // the topic may have been made again, which only a new client accepts
		err = s.send(ctx, b)
	}
	return err
}

func (s *Sink) send(ctx context.Context, b poller.Batch) error {
	enc, err := s.encoder(ctx, b.Schema)
	if err != nil {
		return err
	}
	p, err := s.producer(ctx, b.Schema.Table())
	if err != nil {
		return err
	}
	builder, _ := builders.Get().(*recordBuilder)
	records, err := builder.records(enc, b.Events, p.topic)
	if err != nil {
		return err
	}
	if err = p.produce(ctx, records); err == nil { // after an error the client may still be reading them
		builder.release()
	}
	if tooLarge(err) {
		return poller.Permanent(fmt.Errorf(
			"topic %s takes no record of this size: raise its max.message.bytes, or leave out the large columns", enc.topic))
	}
	return explain(enc.topic, err)
}

// CheckSchema returns an error, with its fix, if the registry would refuse a table's schema,
// or compaction would lose its rows. It registers nothing.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	if topic := s.Topic(schema.Table()); s.keysCollide(schema) || hasEmbeds(schema) {
		switch t, err := s.describeTopic(ctx, topic); {
		case err != nil:
			return err
		case t.compacted && hasEmbeds(schema):
			return errCompactedDocuments(topic)
		case t.compacted:
			return errSharedKeys(topic)
		}
	}
	if s.cfg.Registry == nil || s.encoders.Get(schema.Name()) != nil {
		return nil
	}
	return s.checkCompatible(ctx, schema)
}

func tooLarge(err error) bool {
	return errors.Is(err, kerr.MessageTooLarge) || errors.Is(err, kerr.RecordListTooLarge)
}

func missing(err error) bool {
	return errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.UnknownTopicID)
}

func lasting(err error) bool {
	if e, ok := errors.AsType[*kerr.Error](err); ok {
		return !e.Retriable || missing(err)
	}
	return failure.IsRefusal(err) ||
		errors.As(err, new(*tls.CertificateVerificationError)) || errors.As(err, new(tls.RecordHeaderError))
}

func explain(topic string, err error) error {
	switch {
	case err == nil:
		return nil
	case missing(err):
		return fmt.Errorf("topic %s does not exist in Kafka: run `spez setup`, or correct the topic setting: %w", topic, err)
	case errors.Is(err, kerr.TopicAuthorizationFailed):
		return fmt.Errorf("this user may not write to topic %s: allow it Describe and Write: %w", topic, err)
	case errors.Is(err, kerr.SaslAuthenticationFailed), errors.Is(err, kerr.UnsupportedSaslMechanism):
		return fmt.Errorf("the brokers refuse the login: check kafkaMechanism, kafkaUser and kafkaPassword: %w", err)
	case errors.Is(err, kerr.UnsupportedCompressionType), errors.Is(err, kerr.UnsupportedForMessageFormat):
		return fmt.Errorf("topic %s does not take these records: try kafkaCompression = none: %w", topic, err)
	case errors.Is(err, kerr.NotEnoughReplicas), errors.Is(err, kerr.NotEnoughReplicasAfterAppend):
		return failure.Outage(fmt.Errorf("topic %s has fewer replicas in sync than its min.insync.replicas: "+
			"bring its brokers back, or give it more replicas: %w", topic, err))
	case lasting(err):
		return fmt.Errorf("produce to topic %s: %w", topic, err)
	}
	return failure.Outage(fmt.Errorf(
		"produce to topic %s; if this lasts, check the brokers' addresses, TLS and the login: %w", topic, err))
}
