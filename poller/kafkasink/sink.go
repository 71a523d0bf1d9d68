// Package kafkasink produces a poller's events to Kafka, at least once and in order per row.
//
// A record's key is the row's key, its headers are the event's attributes, and its
// partition is the one that Kafka's own clients would choose.
package kafkasink

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sr"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/cache"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
)

// batchOverhead is more than a batch of one record takes besides its key, value and headers.
const batchOverhead = 512

// Config configures a [Sink].
type Config struct {
	// Brokers are some of the cluster's, as HOST:PORT. One at least is required.
	Brokers []string
	// TLS and SASL are used if they are set.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// Topic is the topic for all tables. By default each has its own: see [Sink.Topic].
	Topic string
	// MaxBytes is the most that the topics take in a batch. A larger event is rejected. The default is
	// 1,000,000, just under Kafka's own. A topic's own limit counts if it is lower, and this user may read it.
	MaxBytes int
	// Registry, if set, keeps the schemas, under the subjects TOPIC-key and TOPIC-value.
	// Keys and values are then binary Avro, in Confluent's wire format.
	Registry *sr.Client
	// Debezium, if set, gives records the form that Debezium's Spanner connector does.
	Debezium *Debezium
}

// Sink is a [poller.Sink]. It is safe for concurrent use, and must be closed.
type Sink struct {
	cfg      Config
	encoders cache.Cache[string, *encoder] // by schema
	// alone is held for writing by a record that must share its batch with no other.
	alone sync.RWMutex

	mu       sync.Mutex
	producer *producer
}

// producer is a client, until a call gives up on it.
type producer struct {
	*kgo.Client
	close  func()
	limits sync.Map // the most bytes in a batch, for each topic that it has found
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	cfg.MaxBytes = min(cmp.Or(cfg.MaxBytes, 1_000_000), 1<<30)
	s := &Sink{cfg: cfg}
	switch {
	case len(cfg.Brokers) == 0:
		return nil, errors.New("kafkasink: Config.Brokers is required")
	case cfg.Registry != nil && cfg.Debezium != nil:
		return nil, errors.New("kafkasink: Debezium's format is JSON, which takes no schema registry")
	}
	if err := kgo.ValidateOpts(s.options()...); err != nil {
		return nil, fmt.Errorf("kafkasink: %w", err)
	}
	return s, nil
}

// options leaves the client idempotent, waiting for all replicas, and with Kafka's partitioner.
func (s *Sink) options() []kgo.Opt {
	opts := []kgo.Opt{
		kgo.SeedBrokers(s.cfg.Brokers...), kgo.ClientID("spez"), kgo.ProducerBatchMaxBytes(int32(s.cfg.MaxBytes)),
		kgo.BrokerMaxWriteBytes(int32(max(s.cfg.MaxBytes, 100<<20))),
		kgo.ProducerLinger(0), kgo.RequestRetries(2), kgo.DisableClientMetrics(), kgo.MetadataMinAge(250 * time.Millisecond),
		kgo.MaxBufferedRecords(1 << 30), // the poller's budget bounds them
	}
	if s.cfg.TLS != nil {
		opts = append(opts, kgo.DialTLSConfig(s.cfg.TLS))
	}
	if s.cfg.SASL != nil {
		opts = append(opts, kgo.SASL(s.cfg.SASL))
	}
	return opts
}

func (s *Sink) open() (*producer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.producer == nil || s.producer.Context().Err() != nil {
		ctx, cancel := context.WithCancel(context.Background())
		p := &producer{}
		client, err := kgo.NewClient(append(s.options(), kgo.WithContext(ctx), kgo.ProducerBatchMaxBytesFn(func(topic string) int32 {
			if limit, found := p.limits.Load(topic); found {
				return int32(limit.(int))
			}
			return int32(s.cfg.MaxBytes)
		}))...)
		if err != nil {
			cancel()
			return nil, err
		}
		p.Client, p.close, s.producer = client, sync.OnceFunc(func() { cancel(); client.Close() }), p
	}
	return s.producer, nil
}

// Close ends the sink's connections.
func (s *Sink) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.producer != nil {
		s.producer.close()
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

// Describe names a table's topic.
func (s *Sink) Describe(table string) poller.Destination {
	return poller.Destination{Name: "kafka://" + strings.Join(slices.Sorted(slices.Values(s.cfg.Brokers)), ",") + "/" + s.Topic(table), Lasting: lasting}
}

func lasting(err error) bool {
	if e, ok := errors.AsType[*kerr.Error](err); ok {
		return !e.Retriable || e == kerr.UnknownTopicOrPartition || e == kerr.UnknownTopicID
	}
	return failure.IsRefusal(err) || errors.As(err, new(*tls.CertificateVerificationError)) || errors.As(err, new(tls.RecordHeaderError))
}

func explain(topic string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, kerr.UnknownTopicOrPartition), errors.Is(err, kerr.UnknownTopicID):
		return fmt.Errorf("topic %s does not exist in Kafka: run `spez setup`, or correct the topic setting: %w", topic, err)
	case errors.Is(err, kerr.TopicAuthorizationFailed):
		return fmt.Errorf("this user may not write to topic %s: allow it Describe and Write: %w", topic, err)
	case errors.Is(err, kerr.SaslAuthenticationFailed), errors.Is(err, kerr.UnsupportedSaslMechanism):
		return fmt.Errorf("the brokers refuse the login: check kafkaMechanism, kafkaUser and kafkaPassword: %w", err)
	case lasting(err):
		return fmt.Errorf("produce to topic %s: %w", topic, err)
	}
	return failure.Outage(fmt.Errorf("produce to topic %s; if this lasts, check the brokers' addresses, TLS and the login: %w", topic, err))
}

// Send produces a batch, and returns once all replicas have it. An event that is too large gives a [poller.Permanent] error.
//
// If ctx ends first it closes the sink's connections, and so fails the other calls under way too.
// An idempotent client would otherwise go on sending, when another replica may have taken over.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	enc, err := s.encoder(ctx, b.Schema)
	if err != nil {
		return err
	}
	p, err := s.open()
	if err != nil {
		return err
	}
	limit, err := s.limit(ctx, p, b.Schema.Table())
	if err != nil {
		return err
	}
	records, err := enc.records(b.Events, limit-batchOverhead)
	if err != nil {
		return err
	}
	s.alone.RLock()
	err = p.produce(ctx, records)
	s.alone.RUnlock()
	if tooLarge(err) && len(b.Events) == 1 { // other lanes' records may have been to blame
		records, _ = enc.records(b.Events, limit) // as above
		s.alone.Lock()
		err = p.produce(ctx, records)
		s.alone.Unlock()
	}
	if tooLarge(err) {
		return poller.Permanent(fmt.Errorf("topic %s takes no record of this size: raise its max.message.bytes, or leave out the large columns", enc.topic))
	}
	return err
}

func tooLarge(err error) bool {
	return errors.Is(err, kerr.MessageTooLarge) || errors.Is(err, kerr.RecordListTooLarge)
}

// limit returns the most bytes that a batch for a table's topic may have. It is best never to learn that from
// a broker: the client then fails what it holds for the partition, and lets later records of the same rows pass.
func (s *Sink) limit(ctx context.Context, p *producer, table string) (int, error) {
	topic, limit := s.Topic(table), s.cfg.MaxBytes
	if known, found := p.limits.Load(topic); found {
		return known.(int), nil
	}
	// A producer would wait out a wrong password or a missing topic in silence.
	if err := s.Check(ctx, table); err != nil {
		return 0, err
	}
	req := kmsg.NewPtrDescribeConfigsRequest()
	req.Resources = []kmsg.DescribeConfigsRequestResource{{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{"max.message.bytes"}}}
	reply, err := req.RequestWith(ctx, p)
	for i := 0; err == nil && i < len(reply.Resources); i++ { // a user or a service may be able to write, and not to describe
		for _, c := range reply.Resources[i].Configs {
			if n, err := strconv.Atoi(*cmp.Or(c.Value, new(""))); err == nil && c.Name == "max.message.bytes" {
				limit = min(limit, max(n, batchOverhead))
			}
		}
	}
	if ctx.Err() == nil {
		p.limits.Store(topic, limit)
	}
	return limit, ctx.Err()
}

func (p *producer) produce(ctx context.Context, records []*kgo.Record) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, p.close)()
	if err = p.ProduceSync(ctx, records...).FirstErr(); ctx.Err() != nil && err != nil {
		p.close()
		return ctx.Err()
	}
	return explain(records[0].Topic, err)
}

// Check returns an error, with its fix, if the login fails or a table's topic is missing or hidden from this user.
func (s *Sink) Check(ctx context.Context, table string) error {
	p, err := s.open()
	if err != nil {
		return err
	}
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: new(s.Topic(table))}}
	reply, err := req.RequestWith(ctx, p)
	for i := 0; err == nil && i < len(reply.Topics); i++ {
		err = kerr.ErrorForCode(reply.Topics[i].ErrorCode)
	}
	return explain(s.Topic(table), err)
}

// CheckSchema returns an error, with its fix, if the registry would refuse a table's schema. It registers nothing.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	if s.cfg.Registry == nil || s.encoders.Get(schema.Name()) != nil {
		return nil
	}
	subject, given := s.Topic(schema.Table())+"-value", sr.Schema{Schema: schema.String()}
	if _, err := s.cfg.Registry.LookupSchema(ctx, subject, given); err == nil {
		return nil
	}
	result, err := s.cfg.Registry.CheckCompatibility(ctx, subject, -1, given)
	if e, ok := errors.AsType[*sr.ResponseError](err); ok && (e.ErrorCode == sr.ErrSubjectNotFound.Code || e.ErrorCode == sr.ErrVersionNotFound.Code || e.StatusCode == http.StatusForbidden) {
		return nil // it will be the first, or this user may only register
	} else if err == nil && !result.Is {
		return failure.Refuse("the schema registry finds the table's schema incompatible with the last of %s: lower the subject's compatibility level, or choose another topic", subject)
	}
	return explainRegistry(subject, err)
}

// Create creates a table's topic with the cluster's defaults, unless it exists.
func (s *Sink) Create(ctx context.Context, table string) error {
	if err := s.Check(ctx, table); !errors.Is(err, kerr.UnknownTopicOrPartition) {
		return err
	}
	p, err := s.open()
	if err != nil {
		return err
	}
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: s.Topic(table), NumPartitions: -1, ReplicationFactor: -1}}
	reply, err := req.RequestWith(ctx, p)
	for i := 0; err == nil && i < len(reply.Topics); i++ {
		if err = kerr.ErrorForCode(reply.Topics[i].ErrorCode); errors.Is(err, kerr.TopicAlreadyExists) {
			err = nil
		}
	}
	return err
}
