package setup

import (
	"context"
	"strconv"
	"strings"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller/kafkasink"
)

func createKafkaTopic(sink *kafkasink.Sink, t config.Table) Step {
	topic := sink.Topic(t.Name)
	words := []string{
		"kafka-topics.sh", "--bootstrap-server", strings.Join(t.Brokers(), ","), "--create", "--if-not-exists",
		"--topic", topic,
	}
	if n := t.Kafka.Partitions; n > 0 {
		words = append(words, "--partitions", strconv.Itoa(n))
	}
	if n := t.Kafka.Replicas; n > 0 {
		words = append(words, "--replication-factor", strconv.Itoa(n))
	}
	for _, entry := range sink.TopicConfigs() {
		words = append(words, "--config", entry)
	}
	return Step{
		What:     "Kafka topic " + topic,
		Commands: []string{Command(words...)},
		Apply:    func(ctx context.Context) error { return sink.Create(ctx, t.Name) },
	}
}
