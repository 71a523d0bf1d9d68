package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/spez/spez/internal/kafkatest"
)

func keyPEM(t *testing.T, server *tls.Config) string {
	der, err := x509.MarshalPKCS8PrivateKey(server.Certificates[0].PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
}

func TestKafkaWithAClientCertificate(t *testing.T) {
	t.Parallel()
	server, caFile := testTLS(t)
	server.ClientAuth = tls.RequireAnyClientCert
	s, cluster := newShop(t), kafkatest.Start(t, kfake.NumBrokers(1), kfake.TLS(server))
	s.cli = s.with("SPEZ_SINK=kafka://"+cluster.ListenAddrs()[0], "SPEZ_KAFKA_CA_FILE="+caFile, "SPEZ_KAFKA_PARTITIONS=1")
	s.fails(1, "setup")
	// The key is as Windows would save it.
	key := writeFile(t, s.dir, "key.pem", "\ufeff"+strings.ReplaceAll(keyPEM(t, server), "\n", "\r\n"))
	s.cli = s.with("SPEZ_KAFKA_CERT_FILE="+caFile, "SPEZ_KAFKA_KEY_FILE="+key)
	s.ok("setup")
	s.paint("Paints", 1, 2)
	s.ok("run", "--once")
	if got := cluster.PartitionInfo("Paints", 0).HighWatermark; got != 2 {
		t.Errorf("the topic has %d records", got)
	}
}

func TestKafkaLoginAsGooglesManagedServiceWantsIt(t *testing.T) {
	t.Parallel()
	server, caFile := testTLS(t)
	s, cluster := newShop(t), kafkatest.Start(t, kfake.NumBrokers(1), kfake.TLS(server))
	logins := make(chan string, 100)
	cluster.ControlKey(int16(kmsg.SASLHandshake), func(r kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		return r.ResponseKind(), nil, r.(*kmsg.SASLHandshakeRequest).Mechanism == "OAUTHBEARER"
	})
	cluster.ControlKey(int16(kmsg.SASLAuthenticate), func(r kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		logins <- string(r.(*kmsg.SASLAuthenticateRequest).SASLAuthBytes)
		return r.ResponseKind(), nil, true
	})
	s.cli = s.with("SPEZ_SINK=kafka://"+cluster.ListenAddrs()[0], "SPEZ_KAFKA_CA_FILE="+caFile,
		"SPEZ_KAFKA_MECHANISM=oauthbearer")
	s.fails(2, "setup").says("does not look for on a local stack")

	tokens := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"access_token":"access","token_type":"Bearer","expires_in":3600}`)
	}))
	defer tokens.Close()
	file, _ := json.Marshal(map[string]string{
		"type": "service_account", "client_email": "spez@p.example", "private_key": keyPEM(t, server),
		"token_uri": tokens.URL,
	})
	s.with("GOOGLE_APPLICATION_CREDENTIALS=" + writeFile(t, s.dir, "key.json", string(file))).ok("setup")
	_, token, _ := strings.Cut(strings.TrimRight(<-logins, "\x01"), "auth=Bearer ")
	var parts []string
	for part := range strings.SplitSeq(token, ".") {
		text, _ := base64.RawURLEncoding.DecodeString(part)
		parts = append(parts, string(text))
	}
	wantAll(t, strings.Join(parts, " "), `{"typ":"JWT","alg":"GOOG_OAUTH2_TOKEN"} {"exp":`,
		`"scope":"kafka","sub":"spez@p.example"} access`)
}

func TestANullPayloadIsATombstone(t *testing.T) {
	t.Parallel()
	s, cluster := newShop(t), kafkatest.Start(t, kfake.NumBrokers(1))
	s.cli = s.with("SPEZ_SINK=kafka://"+cluster.ListenAddrs()[0], "SPEZ_KAFKA_COMPACT=true",
		"SPEZ_PAYLOAD_COLUMN=Name", "SPEZ_ORDERING_COLUMNS=Color")
	s.ok("setup")
	for id, payload := range []any{"", nil} {
		s.apply(spanner.InsertMap("Paints", map[string]any{"ID": id, "Color": "red", "Name": payload,
			"Timestamp": spanner.CommitTimestamp}))
	}
	s.ok("run", "--once")
	if got := cluster.Take("Paints"); len(got) != 2 || got[0].Value == nil || got[1].Value != nil ||
		string(got[0].Key) != string(got[1].Key) {
		t.Errorf("got %d records: %+v", len(got), got)
	}
}

func TestALargeRowsDeleteReachesKafkaWithItsTombstone(t *testing.T) {
	t.Parallel()
	s, cluster := newShop(t), kafkatest.Start(t, kfake.NumBrokers(1), kfake.SeedTopics(1, "default.Paints"))
	s.apply(spanner.InsertMap("Paints", map[string]any{"ID": 1, "Name": strings.Repeat("x", 1_200_000), "Timestamp": spanner.CommitTimestamp}))
	s.cli = s.with("SPEZ_SINK=kafka://"+cluster.ListenAddrs()[0], "SPEZ_FORMAT=debezium", "SPEZ_CHANGE_STREAM=changes")
	s.ok("setup")
	s.apply(spanner.Delete("Paints", spanner.Key{1}))
	s.ok("run", "--once")
	got := cluster.Take("default.Paints")
	if len(got) != 2 || !strings.Contains(string(got[0].Value), `"op":"d"`) || got[1].Value != nil {
		t.Errorf("got %d records", len(got))
	}
}

func TestAKafkaFeedIsTiedToItsCluster(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	east := kafkatest.Start(t, kfake.ClusterID("east")).ListenAddrs()
	west := kafkatest.Start(t, kfake.ClusterID("west"), kfake.SeedTopics(1, "Paints")).ListenAddrs()
	s.ok("setup", "--sink=kafka://"+east[0])
	s.ok("run", "--once", "--sink=kafka://"+east[0])
	s.ok("run", "--once", "--sink=kafka://"+east[1]+","+east[2])
	s.fails(1, "run", "--once", "--sink=kafka://"+west[0]).says("switch-sink")
}
