package spez

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/storage"
	"github.com/GoogleCloudPlatform/functions-framework-go/funcframework"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/schemastore/pubsubschemas"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{"framework": func(_ context.Context, args []string) error {
		return funcframework.StartHostPort("127.0.0.1", args[0])
	}})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// served is the function in the real framework, in a process of its own.
type served struct {
	*speztest.Env
	*proctest.Process
	t      *testing.T
	addr   string
	schema *avro.Schema
	topic  string // the full name of the trigger's
}

func serve(t *testing.T, environ ...string) served {
	t.Parallel()
	env := speztest.New(t, speztest.Config{})
	check(t, env.Storage.Bucket("archive").Create(t.Context(), env.Project, nil))
	schema, err := avro.NewSchema("", "Orders", []avro.Column{{Name: "ID", Type: "INT64", Key: true}})
	check(t, err)
	check(t, pubsubschemas.New(env.Schemas, env.Project).Put(t.Context(), schema))

	port := proctest.FreePort(t)
	addr := "127.0.0.1:" + port
	environ = append([]string{"FUNCTION_TARGET=archiver", "SPEZ_BUCKET_NAME=", "SPEZ_PROJECT_ID=", "BUCKET_NAME=gs://archive/shop"}, environ...)
	p := proctest.StartChild(t, append(env.Environ(), environ...), "framework", port)
	proctest.Eventually(t, "the function listens", func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return served{env, p, t, addr, schema, "projects/" + env.Project + "/topics/Orders"}
}

func (s served) event(id int) event.Event {
	at, key := time.Date(2026, 3, 1, 0, 0, id, 0, time.UTC), strconv.Itoa(id)
	data, err := s.schema.Append(nil, event.JSON, []*structpb.Value{structpb.NewStringValue(key)})
	check(s.t, err)
	return event.Event{
		ID: event.NewID(event.Change{Key: []byte(key), CommitTime: at}), Table: "Orders", Op: event.Insert,
		CommitTime: at, SchemaName: s.schema.Name(), Format: event.JSON, Data: data,
	}
}

// post sends a CloudEvent as Eventarc does, and checks whether it is acknowledged.
func (s served) post(body []byte, wantAck bool) {
	s.t.Helper()
	req, _ := http.NewRequestWithContext(s.t.Context(), http.MethodPost, "http://"+s.addr, bytes.NewReader(body))
	req.Header = http.Header{
		"Content-Type": {"application/json"}, "Ce-Specversion": {"1.0"}, "Ce-Id": {"1"},
		"Ce-Type": {"google.cloud.pubsub.topic.v1.messagePublished"}, "Ce-Source": {"//pubsub.googleapis.com/" + s.topic},
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		s.t.Error(err)
		return
	}
	defer resp.Body.Close()
	if acked := resp.StatusCode < 300; acked != wantAck {
		s.t.Errorf("the function answered %s", resp.Status)
	}
}

func (s served) push(attrs map[string]string, data []byte, wantAck bool) {
	s.t.Helper()
	body, _ := json.Marshal(map[string]any{"subscription": "s", "message": map[string]any{"messageId": "7", "attributes": attrs, "data": data, "extra": 1}})
	s.post(body, wantAck)
}

func (s served) objects(prefix string) (names []string) {
	s.t.Helper()
	for it := s.Storage.Bucket("archive").Objects(s.t.Context(), &storage.Query{Prefix: prefix}); ; {
		attrs, err := it.Next()
		if errors.Is(err, iterator.Done) {
			return names
		}
		check(s.t, err)
		names = append(names, attrs.Name)
	}
}

func TestRepeatsMakeOneObject(t *testing.T) {
	s := serve(t, "GOOGLE_CLOUD_PROJECT=") // as on Cloud Run: the topic tells the project
	const n = 20
	var wg sync.WaitGroup
	for id := range n {
		e := s.event(id)
		for range 2 {
			wg.Go(func() { s.push(e.Attributes(), e.Data, true) })
		}
	}
	wg.Wait()
	again := s.event(0)
	s.push(again.Attributes(), again.Data, true)
	if all, dated := s.objects(""), s.objects("shop/spez_table=Orders/spez_date=2026-03-01/"); len(all) != n || len(dated) != n || s.Count("GetSchema") != 1 {
		t.Errorf("%d schema look-ups made %q, want 1 and %d objects", s.Count("GetSchema"), all, n)
	}

	reader, err := archiver.NewReader(archiver.ReaderConfig{Storage: s.Storage, Bucket: "archive/shop"})
	check(t, err)
	id := 0
	for e, err := range reader.Events(t.Context()) {
		if want := s.event(id); err != nil || e.ID != want.ID || !bytes.Equal(e.Data, want.Data) {
			t.Errorf("event %d is %+v, %v", id, e.Event, err)
		}
		id++
	}
	if id != n {
		t.Errorf("read %d events, want %d", id, n)
	}
}

func TestEachTriggerHasItsOwnProject(t *testing.T) {
	s := serve(t, "GOOGLE_CLOUD_PROJECT=")
	other := s
	other.topic = "projects/another-team/topics/Orders"
	other.push(map[string]string{"k": "v"}, []byte("junk"), true)
	e := s.event(1)
	s.push(e.Attributes(), e.Data, true)
	if names := s.objects("shop/spez_table=Orders/"); len(names) != 1 {
		t.Errorf("objects: %q, want the event's among them", s.objects(""))
	}
}

func TestWhatMayPassIsRetried(t *testing.T) {
	s := serve(t)
	e := s.event(1)
	refusal := status.Error(codes.PermissionDenied, "not yet")
	for _, f := range []speztest.Fault{{Method: "GetSchema"}, {Method: "WriteObject"}, {Method: "WriteObject", DropReply: true}} {
		f.Err = refusal
		remove := s.Inject(f)
		s.push(e.Attributes(), e.Data, false)
		remove()
	}
	s.push(e.Attributes(), e.Data, true)
	if names := s.objects(""); len(names) != 1 || strings.Contains(names[0], "poison") {
		t.Errorf("objects: %q, want the event's", names)
	}
	s.Await("roles/storage.objectCreator")
}

func TestBadMessages(t *testing.T) {
	s := serve(t)
	for _, body := range []string{`{}`, `[1]`, `{"message":{"data":"%%%"}}`} {
		s.post([]byte(body), false)
	}
	s.Await("holds no Pub/Sub message")

	remove := s.Inject(speztest.Fault{Method: "WriteObject", Err: status.Error(codes.PermissionDenied, "no")})
	s.push(map[string]string{"k": "v"}, []byte("junk"), false)
	remove()
	for range 2 {
		s.push(map[string]string{"k": "v"}, []byte("junk"), true)
	}
	names := s.objects("shop/spez_poison/")
	if len(names) != 1 {
		t.Fatalf("poison: %q, want one object", names)
	}
	r, err := s.Storage.Bucket("archive").Object(names[0]).NewReader(t.Context())
	check(t, err)
	defer r.Close()
	const want = `{"version":1,"source":"s","message_id":"7","reason":"not a Spez event: attribute spez_id is missing","attributes":{"k":"v"},"data_base64":"anVuaw=="}` + "\n"
	if got, _ := io.ReadAll(r); string(got) != want {
		t.Errorf("kept %s", got)
	}
	s.Await(`"severity":"WARNING","message":"kept poison"`)

	s.push(map[string]string{event.AttrVersion: "3"}, nil, false)
	hostile := s.event(1)
	hostile.ID = "../../../elsewhere"
	s.push(hostile.Attributes(), hostile.Data, true)
	if poison, all := s.objects("shop/spez_poison/"), s.objects("shop/spez_"); len(poison) != 2 || len(all) != 3 || strings.Contains(strings.Join(all, ""), "..") {
		t.Errorf("objects: %q", all)
	}
}

func TestBadBucket(t *testing.T) {
	for name, message := range map[string]string{"": "BUCKET_NAME: no bucket", "gs://Upper": "lower-case", "absent": "the bucket does not exist"} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, "BUCKET_NAME="+name)
			e := s.event(1)
			s.push(e.Attributes(), e.Data, false)
			s.Await(message)
		})
	}
}

// Every dependency makes the function slower to build and to start.
func TestLinksOnlyWhatItNeeds(t *testing.T) {
	t.Parallel()
	deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	check(t, err)
	for _, unwanted := range []string{"go/spanner", "koanf", "cobra", "fake-gcs-server", "pstest", "prometheus", "spez/poller"} {
		if bytes.Contains(deps, []byte(unwanted)) {
			t.Errorf("the function links %s", unwanted)
		}
	}
}
