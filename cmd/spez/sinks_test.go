package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/spez/spez/internal/child"
	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/internal/pgtest"
)

// deliver takes a sink through the commands, and fails if any of them shows the password.
// Rows 1 and 2 come from an archive, and row 3 from a run.
func (s *shop) deliver(settings ...string) (script string) {
	s.t.Helper()
	s.cli = s.with("SPEZ_BUCKET_NAME=gs://archive")
	s.setUp().paint("Paints", 1, 2)
	s.ok("run", "--once", "--feed-name=archive")
	s.archiveAll("2")
	s.cli = s.with(append(settings, "SPEZ_STARTING_TIMESTAMP="+stamp(s.paint("Paints", 2, 2)))...)
	script = s.ok("setup", "--print")
	s.paint("Paints", 3, 3)
	for _, command := range []string{"setup", "setup", "doctor", "archive replay", "run --once", "status", "status --json"} {
		p := s.start(strings.Fields(command)...).exits(0)
		wantNone(s.t, script+p.stdout.String()+p.stderr.String(), pgtest.Password)
	}
	s.fails(2, "tail").says("go to neither")
	return script
}

func TestKafkaSink(t *testing.T) {
	t.Parallel()
	s, cluster := newShop(t), kafkatest.Start(t, kfake.EnableSASL(), kfake.Superuser("SCRAM-SHA-256", "spez", pgtest.Password))
	s.fails(2, "run", "--format=debezium").says("are for Kafka")
	s.fails(2, "run", "--sink=kafka://spez:x@host:9092").says("kafkaUser")
	script := s.deliver("SPEZ_SINK=kafka://"+strings.Join(cluster.ListenAddrs(), ","), "SPEZ_FORMAT=debezium-schema", "SPEZ_FEED_NAME=shop",
		"SPEZ_KAFKA_MECHANISM=SCRAM-SHA-256", "SPEZ_KAFKA_USER=spez", "SPEZ_KAFKA_PASSWORD="+pgtest.Password)
	wantAll(t, script, "--create --if-not-exists --topic shop.Paints --config max.message.bytes=16777216")
	s.fails(1, "run", "--once", "--feed-name=other").says("topic other.Paints does not exist in Kafka")
	var records int64
	for _, p := range cluster.PartitionInfos("shop.Paints") {
		records += p.HighWatermark
	}
	if records != 3 {
		t.Errorf("the topic has %d records", records)
	}
}

func TestWebhookSink(t *testing.T) {
	t.Parallel()
	var status atomic.Int64
	bodies := &child.Output{Limit: 1 << 20}
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if code := status.Load(); code != 0 {
			w.WriteHeader(int(code))
		} else if strings.Count(r.Header.Get("webhook-signature"), "v1,") == 2 {
			_, _ = io.Copy(bodies, r.Body)
		}
	}))
	defer receiver.Close()
	s := newShop(t)
	s.fails(2, "run", "--sink", receiver.URL).says("set webhookSecret")
	s.deliver("SPEZ_SINK="+receiver.URL+"/hunter2", "SPEZ_WEBHOOK_SECRET=whsec_hunter2"+strings.Repeat("A", 25)+", "+strings.Repeat("B", 32))
	wantAll(t, bodies.String(), `{"events":[]}`, `"row":{"ID":1,`, `"row":{"ID":3,`)

	s.paint("Paints", 4, 4)
	status.Store(http.StatusGone)
	wantAll(t, s.fails(1, "doctor").stdout.String(), "answers 410 Gone")
	s.fails(1, "run", "--once").says("410")
	status.Store(http.StatusUnprocessableEntity)
	s.fails(1, "run", "--once").says("refuses every row", "422")
	status.Store(0)
	s.ok("run", "--once")
	wantAll(t, bodies.String(), `"row":{"ID":4,`)
}
