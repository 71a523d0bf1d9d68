package feed

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/twmb/franz-go/pkg/sr"
)

func TestOnlyGooglesRegistryGetsGooglesToken(t *testing.T) {
	for address, want := range map[string]bool{
		"https://managedkafka.googleapis.com/v1/projects/p/locations/l/schemaRegistries/r": true,
		"http://managedkafka.googleapis.com/v1":                                            false,
		"https://managedkafka.googleapis.com.example":                                      false,
	} {
		if u, _ := url.Parse(address); wantsGoogleToken(u) != want {
			t.Errorf("%s: want %v", address, want)
		}
	}

	registry := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write([]byte(`["` + r.Header.Get("Authorization") + `"]`))
	}))
	defer registry.Close()
	client, _ := sr.NewClient(sr.URLs(registry.URL),
		bearer(func(context.Context) (string, error) { return "access", nil }))
	if got, err := client.Subjects(t.Context()); len(got) != 1 || got[0] != "Bearer access" {
		t.Errorf("the registry saw %q: %v", got, err)
	}
}
