package searchsink

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copycheck"
)

func TestStoredIDs(t *testing.T) {
	long := strings.Repeat("x", maxIDBytes)
	for want, key := range map[string][]any{
		"7": {"7"}, "7,true,1.5": {"7", true, 1.5}, "a%2Cb,c": {"a,b", "c"}, "a,b%2Cc": {"a", "b,c"},
		"%null": {nil}, "%25null": {"%null"}, "%empty": {""}, ",": {"", ""}, long: {long},
		"%sha256-35ade0090e64e74d6ad04204009c23a4e34b82bdf0f4f317fbcc5f26f9b10241": {long + "x"},
	} {
		row, _ := structpb.NewList(append(key, "no part of the key"))
		columns := make([]avro.Column, len(key)+1)
		for i := range key {
			columns[i].Key = true
		}
		if got := documentID(columns, row.GetValues()); got != want {
			t.Errorf("%.20v: %s", key, got)
		}
	}
	if got := tombstoneID("orders", "7"); got != "0f8wItTxf1RpivXjJlPX_NBS" {
		t.Errorf("a tombstone's ID is %s", got)
	}
}

func TestLoginsAndWhatAnswersMean(t *testing.T) {
	status := 0
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		if user+":"+password != "spez:hunter2" && r.Header.Get("Authorization") != "ApiKey hunter2" {
			w.WriteHeader(http.StatusUnauthorized)
		} else if status != 0 {
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(status)
		}
		fmt.Fprint(w, `{"error":{"type":"hunter2 echoed","reason":"hunter2"}}`)
	}))
	defer server.Close()
	trusting := server.Client().Transport.(*http.Transport).TLSClientConfig
	for _, c := range []struct {
		cfg     Config
		status  int
		want    string
		lasting bool
	}{
		{Config{TLS: trusting, User: "spez", Password: "hunter2"}, 0, "<nil>", false},
		{Config{TLS: trusting, APIKey: "hunter2"}, 0, "<nil>", false},
		{Config{TLS: trusting, APIKey: "hunter22"}, 0, "check searchUser", true},
		{Config{APIKey: "hunter2"}, 0, "searchCAFile", true},
		{Config{TLS: trusting, APIKey: "hunter2"}, http.StatusForbidden, "let this user", true},
		{Config{TLS: trusting, APIKey: "hunter2"}, http.StatusFound, "302", true},
		{Config{TLS: trusting, APIKey: "hunter2"}, http.StatusTooManyRequests, "429", false},
		{Config{TLS: trusting, APIKey: "hunter2"}, http.StatusBadGateway, "502", false},
	} {
		c.cfg.URL, status = server.URL, c.status
		sink, _ := New(c.cfg)
		err := sink.refresh(t.Context(), "orders")
		text := fmt.Sprint(err)
		if !strings.Contains(text, c.want) || strings.Contains(text, "hunter2") ||
			failure.IsRefusal(err) != c.lasting || failure.IsPermanent(err) {
			t.Errorf("want %s: %s", c.want, text)
		}
	}

	// Whatever else answers 200 has stored nothing.
	status = 0
	sink, _ := New(Config{URL: server.URL, TLS: trusting, APIKey: "hunter2"})
	if err := sink.write(t.Context(), bulk{parts: 1}, nil); !failure.IsRefusal(err) {
		t.Errorf("a bulk request to another program: %v", err)
	}
}

func TestDocumentsAreComparedByValue(t *testing.T) {
	const a = `{"n":9007199254740993,"x":1e+21,"s":"\u00e9","e":[{"a":1,"b":null}],"added":null,"m":[1]}`
	const b = `{"n":9007199254740992,"x":1.0E21,"s":"é","e":[{"a":1}],"m":[1,2]}`
	if got := fmt.Sprint(differingFields([]byte(a), []byte(b))); got != "[m n]" {
		t.Errorf("they differ in %s", got)
	}
}

func TestAnIndexWithNoNoteIsNotFoundRight(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"docs":[{"found":false}]}`)
	}))
	defer server.Close()
	sink, _ := New(Config{URL: server.URL})
	if _, err := sink.compare(t.Context(), copycheck.Config{Table: "Orders"}, nil); !failure.IsRefusal(err) {
		t.Errorf("the comparison gives %v", err)
	}
}
