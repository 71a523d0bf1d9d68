package kafkasink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/spez/spez/internal/failure"
)

const (
	// batchOverhead is more than a batch of one record takes besides its key, value and headers.
	batchOverhead = 512
	// usualMaxBytes is just under Kafka's default limit on a batch.
	usualMaxBytes = 1_000_000
	// mostMaxBytes keeps a batch under a broker's default limit on a request, whatever its topic allows.
	mostMaxBytes = 64 << 20

	maxBytesConfig = "max.message.bytes"
	cleanupConfig  = "cleanup.policy"
)

// newTopicLimits are the values of max.message.bytes that Create asks for in turn, since hosted clusters
// have ceilings. The first holds Spanner's largest value, of 10 MiB, in base64. Zero is the cluster's default.
var newTopicLimits = []int{16 << 20, 8 << 20, 0}

// NewTopics describes the topics that [Sink.Create] makes. A zero is the cluster's default.
type NewTopics struct {
	Partitions, Replicas int
	// Compact has Kafka keep only the last record of each key.
	Compact bool
}

// topicSettings is what a topic's configuration means for its records.
type topicSettings struct {
	// known is false if this user may write to the topic, and not read its configuration.
	known bool
	// unanswered is set if the question was lost on its way, so that asking again may tell.
	unanswered bool
	compacted  bool
	maxBytes   int // of a batch
}

// errUnanswered makes a batch wait whose fate depends on settings that are yet to be read.
func errUnanswered(topic string) error {
	return failure.Outage(fmt.Errorf("the brokers did not answer when asked for the configuration of topic %s, "+
		"which says whether it can keep these rows", topic))
}

// describeTopic fails only if the broker says to ask again. Some services and users can never be answered.
func (s *Sink) describeTopic(ctx context.Context, topic string) (topicSettings, error) {
	t := topicSettings{maxBytes: cmp.Or(s.cfg.MaxBytes, usualMaxBytes)}
	req := kmsg.NewPtrDescribeConfigsRequest()
	req.Resources = []kmsg.DescribeConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{maxBytesConfig, cleanupConfig},
	}}
	reply, err := req.RequestWith(ctx, s.admin)
	if err != nil || len(reply.Resources) == 0 {
		t.unanswered = kgo.IsRetryableBrokerErr(err) || errors.Is(err, io.EOF) || errors.As(err, new(net.Error))
		return t, ctx.Err()
	}
	if err := kerr.ErrorForCode(reply.Resources[0].ErrorCode); kerr.IsRetriable(err) {
		return t, explain(topic, err)
	}
	for _, c := range reply.Resources[0].Configs {
		switch {
		case c.Value == nil:
		case c.Name == cleanupConfig:
			t.known, t.compacted = true, strings.Contains(*c.Value, "compact")
		case c.Name == maxBytesConfig:
			if n, err := strconv.Atoi(*c.Value); err == nil {
				t.maxBytes = min(cmp.Or(s.cfg.MaxBytes, mostMaxBytes), max(n, batchOverhead))
			}
		}
	}
	return t, nil
}

func (s *Sink) metadata(ctx context.Context, table string) (*kmsg.MetadataResponse, error) {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: new(s.Topic(table))}}
	reply, err := req.RequestWith(ctx, s.admin)
	return reply, explain(s.Topic(table), err)
}

// Check returns an error, with its fix, if the login fails or a table's topic is missing or hidden from this user.
func (s *Sink) Check(ctx context.Context, table string) error {
	reply, err := s.metadata(ctx, table)
	if err != nil || len(reply.Topics) == 0 {
		return err
	}
	return explain(s.Topic(table), kerr.ErrorForCode(reply.Topics[0].ErrorCode))
}

// Identify names a table's topic by the cluster's ID, which is the same whichever brokers
// lead to it. It returns "" if the cluster has none.
func (s *Sink) Identify(ctx context.Context, table string) (string, error) {
	reply, err := s.metadata(ctx, table)
	if err != nil || reply.ClusterID == nil || *reply.ClusterID == "" {
		return "", err
	}
	return "kafka:" + *reply.ClusterID + "/" + s.Topic(table), nil
}

// TopicConfigs returns the configuration that [Sink.Create] first asks for, each entry as NAME=VALUE.
func (s *Sink) TopicConfigs() (entries []string) {
	for _, c := range s.topicConfigs(cmp.Or(s.cfg.MaxBytes, newTopicLimits[0])) {
		entries = append(entries, c.Name+"="+*c.Value)
	}
	return entries
}

func (s *Sink) topicConfigs(maxBytes int) (configs []kmsg.CreateTopicsRequestTopicConfig) {
	if maxBytes > 0 {
		configs = append(configs, kmsg.CreateTopicsRequestTopicConfig{Name: maxBytesConfig,
			Value: new(strconv.Itoa(maxBytes))})
	}
	if s.cfg.NewTopics.Compact {
		configs = append(configs, kmsg.CreateTopicsRequestTopicConfig{Name: cleanupConfig, Value: new("compact")})
	}
	return configs
}

// Create creates a table's topic as [Config.NewTopics] says, unless it exists. The topic takes records
// of [Config.MaxBytes], or by default of 16 MiB, or of less if the cluster refuses that.
func (s *Sink) Create(ctx context.Context, table string) error {
	err := s.Check(ctx, table)
	if !missing(err) {
		return err
	}
	limits := newTopicLimits
	if s.cfg.MaxBytes > 0 {
		limits = []int{s.cfg.MaxBytes}
	}
	for _, limit := range limits {
		err = s.create(ctx, s.Topic(table), limit)
		if !errors.Is(err, kerr.PolicyViolation) && !errors.Is(err, kerr.InvalidConfig) {
			break
		}
	}
	return err
}

func (s *Sink) create(ctx context.Context, topic string, maxBytes int) error {
	const clustersDefault = -1
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Topics = []kmsg.CreateTopicsRequestTopic{{
		Topic:             topic,
		NumPartitions:     int32(cmp.Or(s.cfg.NewTopics.Partitions, clustersDefault)),
		ReplicationFactor: int16(cmp.Or(s.cfg.NewTopics.Replicas, clustersDefault)),
		Configs:           s.topicConfigs(maxBytes),
	}}
	reply, err := req.RequestWith(ctx, s.admin)
	if err != nil || len(reply.Topics) == 0 {
		return err
	}
	result := reply.Topics[0]
	if err = kerr.ErrorForCode(result.ErrorCode); err == nil || errors.Is(err, kerr.TopicAlreadyExists) {
		return nil
	}
	return fmt.Errorf("%w %.300s", err, *cmp.Or(result.ErrorMessage, new("")))
}
