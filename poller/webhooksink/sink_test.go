package webhooksink_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/webhooksink"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/sinktest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// receiver keeps the events of requests that are signed with the secret, and at most limit bytes long.
type receiver struct {
	limit  int64
	status atomic.Int64 // if set, the answer to all; -1 is none

	mu     sync.Mutex
	events []event.Event
}

func (rc *receiver) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, rc.limit))
	var batch struct {
		Events []struct {
			ID  string
			Row json.RawMessage
		}
	}
	switch status := int(rc.status.Load()); {
	case status < 0:
		<-r.Context().Done()
	case status > 0:
		w.Header().Set("Location", "/elsewhere")
		http.Error(w, string(body), status)
	case err != nil:
		w.WriteHeader(http.StatusRequestEntityTooLarge)
	case must(standardwebhooks.NewWebhook(secret)).Verify(body, r.Header) != nil || json.Unmarshal(body, &batch) != nil:
		w.WriteHeader(http.StatusUnauthorized)
	default:
		rc.mu.Lock()
		defer rc.mu.Unlock()
		for _, e := range batch.Events {
			rc.events = append(rc.events, event.Event{ID: e.ID, Data: e.Row})
		}
	}
}

func (rc *receiver) take() (events []event.Event) {
	rc.mu.Lock()
	defer rc.mu.Unlock()
	events, rc.events = rc.events, nil
	return events
}

func (rc *receiver) answer(status int64) func() func() {
	return func() func() { rc.status.Store(status); return func() { rc.status.Store(0) } }
}

// serve returns a sink for a handler, with a secret that is on its way out before the right one.
func serve(t testing.TB, h http.Handler) *webhooksink.Sink {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return must(webhooksink.New(webhooksink.Config{URL: server.URL + "/hunter2?key=hunter2", Secrets: []string{strings.Repeat("B", 32), secret}}))
}

func batch(n int) poller.Batch {
	b := poller.Batch{Schema: must(avro.NewSchema("", "t", []avro.Column{{Name: "v", Type: "STRING"}}))}
	for i := range n {
		b.Events = append(b.Events, event.Event{ID: fmt.Sprintf("%03d", i), Format: event.Plain, Data: []byte(`{"v":"hunter2"}`)})
	}
	return b
}

func TestConformance(t *testing.T) {
	t.Parallel()
	sinktest.Run(t, func(t *testing.T, _ *speztest.Env) sinktest.Subject {
		rc := &receiver{limit: 1 << 20}
		return sinktest.Subject{Sink: serve(t, rc), JSON: true, Take: rc.take, Hang: rc.answer(-1), Break: rc.answer(http.StatusNotFound)}
	})
}

func TestOnlyARefusalRejects(t *testing.T) {
	t.Parallel()
	rc := &receiver{limit: 1 << 20}
	sink := serve(t, rc)
	for want, statuses := range map[string][]int64{"permanent": {413, 422}, "lasting": {301, 307, 400, 401, 403, 404, 410}, "passing": {408, 429, 500, 503}} {
		for _, status := range statuses {
			rc.status.Store(status)
			err, got := sink.Send(t.Context(), batch(1)), "passing"
			if poller.IsPermanent(err) {
				got = "permanent"
			} else if sink.Describe("t").Lasting(err) {
				got = "lasting"
			}
			if text := fmt.Sprint(err, sink.Describe("t").Name); got != want || !strings.Contains(text, fmt.Sprint(status)) || strings.Contains(text, "hunter2") {
				t.Errorf("%d is %s: %s", status, got, text)
			}
		}
	}
}

type transport func(*http.Request) (*http.Response, error)

func (f transport) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// endless is the body of an answer that never ends.
type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestRetryAfterIsHeededAndARepeatKeepsItsID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		answers, got := []string{"7", began.Add(20 * time.Second).UTC().Format(http.TimeFormat), "99999999", ""}, []string{}
		ids := map[string]bool{}
		sink := must(webhooksink.New(webhooksink.Config{
			URL: "https://receiver.invalid", Token: func(context.Context) (string, error) { return "token", nil },
			Transport: transport(func(r *http.Request) (*http.Response, error) {
				got, ids[r.Header.Get("webhook-id")+" "+r.Header.Get("Authorization")] = append(got, time.Since(began).String()), true
				return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {answers[len(got)-1]}}, Body: io.NopCloser(endless{})}, nil
			}),
		}))
		for range answers {
			_ = sink.Send(t.Context(), batch(2))
		}
		if fmt.Sprint(got) != "[0s 7s 20s 1h0m20s]" || len(ids) != 1 || !strings.Contains(fmt.Sprint(ids), " Bearer token") {
			t.Errorf("requests at %v, with %v", got, ids)
		}
	})
}

// Each answer takes 50 ms. The baseline is what the lanes allow: lanes × batch ÷ 50 ms.
// A table's first read is short, so the time includes the quarter second in which the emulator begins the second.
func BenchmarkReachWebhook(b *testing.B) {
	env, rows := speztest.New(b, speztest.Config{DDL: append(poller.DDL(0), benchkit.TableDDL)}), 100_000*benchkit.Scale()
	benchkit.Fill(b, env.Spanner, rows)
	for _, size := range []int{50, 200} {
		var first, last atomic.Pointer[time.Time]
		sink := serve(b, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			first.CompareAndSwap(nil, new(time.Now()))
			_, _ = io.Copy(io.Discard, r.Body)
			time.Sleep(50 * time.Millisecond)
			last.Store(new(time.Now()))
		}))
		must(0, must(poller.New(poller.Config{
			Source: env.Spanner, Sink: sink, Feed: fmt.Sprint(size), Once: true, Logger: slog.New(slog.DiscardHandler),
			Tables: []poller.Table{{Name: benchkit.Table, BatchSize: size, Format: event.Binary}},
		})).Run(b.Context()))
		benchkit.Ratio(b, fmt.Sprint("batches-of-", size, "-rows/s"), float64(rows)/last.Load().Sub(*first.Load()).Seconds(), float64(event.DefaultLanes*size)/0.05, benchkit.AtLeast(0.8))
	}
}
