package webhooksink_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/webhooksink"
)

func answering(cfg webhooksink.Config, f transport) *webhooksink.Sink {
	cfg.URL, cfg.Secrets, cfg.Transport = "https://receiver.invalid", []string{secret}, f
	return must(webhooksink.New(cfg))
}

func TestNoConfirmedEventIsRepeatedWhenABatchIsSplit(t *testing.T) {
	t.Parallel()
	rc := &receiver{limit: 1000}
	sink := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := must(io.ReadAll(r.Body))
		if len(body) <= int(rc.limit) && bytes.Contains(body, []byte(`"id":"077"`)) {
			w.WriteHeader(http.StatusUnprocessableEntity)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		rc.ServeHTTP(w, r)
	}))
	all := batch(100)
	must(0, failure.Bisect(all.Events, func(part []event.Event) (bool, error) { // as the poller does
		err := sink.Send(t.Context(), poller.Batch{Schema: all.Schema, Events: part})
		if poller.IsPermanent(err) {
			return true, nil
		}
		return false, err
	}))
	got, want := rc.take(), slices.Delete(all.Events, 77, 78)
	if !slices.EqualFunc(got, want, func(a, b event.Event) bool { return a.ID == b.ID }) {
		t.Errorf("%d events arrived, want %d in order", len(got), len(want))
	}
}

func TestEveryFormOfRetryAfter(t *testing.T) {
	const s = time.Second
	for header, want := range map[string]time.Duration{ // the bubble's clock starts at 2000-01-01T00:00:00Z
		"Retry-After: 5.5":                             5500 * time.Millisecond,
		"Retry-After: 1e1":                             10 * s,
		"Retry-After: 7, 7":                            7 * s,
		"Retry-After: 2\nRetry-After: 7":               7 * s,
		"Retry-After: 7 seconds":                       7 * s,
		"Retry-After: 1m30s":                           90 * s,
		"Retry-After: 946684809":                       9 * s,
		"Retry-After: 946684809000":                    9 * s,
		"Retry-After: 2000-01-01T01:00:09+01:00":       9 * s,
		"Retry-After: Sat, 01 Jan 2000 00:00:09 +0000": 9 * s,
		"Retry-After: Sat, 1 Jan 2000 00:00:09 UTC":    9 * s,
		"Retry-After: Sat Jan  1 00:00:09 2000":        9 * s,
		"Retry-After-Ms: 1500":                         1500 * time.Millisecond,
		"Retry-After: 99999999999999999999999":         time.Hour,
		"Retry-After: -5":                              0,
		"Retry-After: soon":                            0,
		"Retry-After: Fri, 31 Dec 1999 23:00:09 GMT\nDate: Fri, 31 Dec 1999 23:00:00 GMT": 9 * s,
	} {
		synctest.Test(t, func(t *testing.T) {
			sink := answering(webhooksink.Config{}, func(*http.Request) (*http.Response, error) {
				return http.ReadResponse(bufio.NewReader(strings.NewReader("HTTP/1.1 429 Wait\n"+header+"\n\n")), nil)
			})
			began := time.Now()
			_ = sink.Send(t.Context(), batch(1))
			_ = sink.Send(t.Context(), batch(1))
			if got := time.Since(began); got != want {
				t.Errorf("%s: the second request came after %v, want %v", header, got, want)
			}
		})
	}
}

// silent is the body of an answer that stays open until the request is given up.
type silent struct{ request context.Context }

func (b silent) Read([]byte) (int, error) {
	<-b.request.Done()
	return 0, b.request.Err()
}

func TestABodyThatStaysOpenIsNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := answering(webhooksink.Config{}, func(r *http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(silent{r.Context()})}, nil
		})
		began := time.Now()
		if err := sink.Send(t.Context(), batch(1)); err != nil || time.Since(began) > 50*time.Millisecond {
			t.Errorf("after %v: %v", time.Since(began), err)
		}
	})
}

func TestNoErrorQuotesAnAnswer(t *testing.T) {
	t.Parallel()
	for _, answer := range []string{
		"hunter2\r\n\r\n",
		"HTTP/1.1 hunter2\r\n\r\n",
		"HTTP/1.1 500 hunter2\r\n\r\n",
		"HTTP/1.1 200 OK\r\nhunter2\r\n\r\n",
		"HTTP/1.1 200 OK\r\nContent-Length: hunter2\r\n\r\n",
		"HTTP/1.1 307 Moved\r\nLocation: ://hunter2\r\n\r\n",
	} {
		listener := must(net.Listen("tcp", "127.0.0.1:0"))
		go func() {
			conn := must(listener.Accept())
			defer conn.Close()
			_, _ = io.Copy(io.Discard, must(http.ReadRequest(bufio.NewReader(conn))).Body)
			_, _ = io.WriteString(conn, answer)
		}()
		sink := must(webhooksink.New(webhooksink.Config{URL: "http://" + listener.Addr().String(),
			Secrets: []string{secret}}))
		if err := sink.Send(t.Context(), batch(1)); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: %v", answer, err)
		}
		listener.Close()
	}
}

func TestHeadersAndIntegersAsText(t *testing.T) {
	t.Parallel()
	var got string
	cfg := webhooksink.Config{Header: http.Header{"x-api-key": {"hunter2"}}, Int64AsText: true}
	sink := answering(cfg, func(r *http.Request) (*http.Response, error) {
		got = fmt.Sprintf("%s %s", r.Header.Get("X-Api-Key"), must(io.ReadAll(r.Body)))
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	})
	schema := must(avro.NewSchema("", "t", []avro.Column{
		{Name: "id", Type: "bigint"}, {Name: "ns", Type: "ARRAY<INT64>"}, {Name: "x", Type: "FLOAT64"},
	})).WithBefore()
	data := `{"id":9007199254740993,"ns":[1,null],"x":1.5,"_spez_before":{"id":1,"ns":[],"x":2}}`
	must(0, sink.Send(t.Context(), poller.Batch{Schema: schema,
		Events: []event.Event{{Format: event.Plain, Data: []byte(data)}}}))
	const want = `"row":{"id":"9007199254740993","ns":["1",null],"x":1.5},"before":{"id":"1","ns":[],"x":2`
	if !strings.HasPrefix(got, "hunter2 ") || !strings.Contains(got, want) {
		t.Errorf("got %s", got)
	}

	schema = must(avro.NewSchema("", "t", []avro.Column{avro.Struct("e", []avro.Column{{Name: "n", Type: "INT64"}}, true)}))
	document := event.Event{Format: event.Plain, Data: []byte(`{"e":[{"n":3}]}`)}
	must(0, sink.Send(t.Context(), poller.Batch{Schema: schema, Events: []event.Event{document}}))
	if !strings.Contains(got, `"row":{"e":[{"n":"3"}]}`) {
		t.Errorf("with an embed: %s", got)
	}

	for _, header := range []http.Header{{"Webhook-Id": {"hunter2"}}, {"Key": {"hunter2\r\nHost: x"}},
		{"key hunter2": {"x"}}} {
		_, err := webhooksink.New(webhooksink.Config{URL: "https://receiver.invalid", Header: header})
		if err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%v: %v", header, err)
		}
	}
}
