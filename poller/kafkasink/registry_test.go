package kafkasink_test

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/poller/kafkasink"
)

func TestTablesThatShareATopicHaveTheirOwnSubjects(t *testing.T) {
	t.Parallel()
	cluster, registry := kafkatest.Start(t, kfake.SeedTopics(1, "all")), srfake.New()
	defer registry.Close()
	// The fake finds all schemas compatible, and a real registry no two records of different names.
	var registered sync.Map
	registry.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodPost || !strings.HasSuffix(r.URL.Path, "/versions") {
			return false
		}
		_, taken := registered.LoadOrStore(r.URL.Path, true)
		if taken {
			http.Error(w, `{"error_code":409}`, http.StatusConflict)
		}
		return taken
	})
	client := must(sr.NewClient(sr.URLs(registry.URL())))
	sink := newSink(t, cluster, kafkasink.Config{Topic: "all", SharedTopic: true, Registry: client})
	must(0, sink.Send(t.Context(), batch(insert(1, "a"))))
	must(0, sink.Send(t.Context(), rowOf("Items", 1, "ID")))
	got := slices.Sorted(slices.Values(must(client.Subjects(t.Context()))))
	if want := "all-spez.Items all-spez.Orders all-spez.key.Items all-spez.key.Orders"; strings.Join(got, " ") != want {
		t.Errorf("the subjects are %s, want %s", got, want)
	}
}

func TestNoErrorQuotesTheRegistry(t *testing.T) {
	t.Parallel()
	cluster, registry := kafkatest.Start(t, kfake.SeedTopics(1, "Orders")), srfake.New()
	defer registry.Close()
	sink := newSink(t, cluster, kafkasink.Config{Registry: must(sr.NewClient(sr.URLs(registry.URL())))})
	for _, status := range []int{http.StatusOK, http.StatusBadRequest, http.StatusBadGateway} {
		registry.ClearInterceptors()
		registry.Intercept(func(w http.ResponseWriter, _ *http.Request) bool {
			w.WriteHeader(status)
			_, _ = io.WriteString(w, `{"message":"hunter2","id":"hunter2"}`)
			return true
		})
		if err := sink.Send(t.Context(), batch(insert(1, "a"))); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%d: %v", status, err)
		}
	}
}

func TestARegistryThatWasEmptiedGetsTheSchemaAgain(t *testing.T) {
	t.Parallel()
	cluster, registry := kafkatest.Start(t, kfake.SeedTopics(1, "Orders")), srfake.New()
	defer registry.Close()
	client := must(sr.NewClient(sr.URLs(registry.URL())))
	sink := newSink(t, cluster, kafkasink.Config{Registry: client})
	sink.LookEachTime()
	must(0, sink.Send(t.Context(), batch(insert(1, "a"))))
	registry.Reset()
	must(0, sink.Send(t.Context(), batch(insert(1, "b"))))
	must(client.SchemaByVersion(t.Context(), "Orders-value", -1))

	registry.Close()
	must(0, sink.Send(t.Context(), batch(insert(1, "c"))))
}
