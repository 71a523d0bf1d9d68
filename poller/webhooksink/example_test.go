package webhooksink_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/spez/spez/poller/webhooksink"
)

const secret = "whsec_AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"

// A receiver checks the signature, and answers 2xx once the events are safe.
func Example() {
	verifier, _ := standardwebhooks.NewWebhook(secret)
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil || verifier.Verify(body, r.Header) != nil {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		var batch struct{ Events []json.RawMessage }
		if err := json.Unmarshal(body, &batch); err != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		fmt.Println("events:", len(batch.Events))
	}))
	defer receiver.Close()

	sink, err := webhooksink.New(webhooksink.Config{URL: receiver.URL, Secrets: []string{secret}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(sink.Probe(context.Background()))
	// Output:
	// events: 0
	// <nil>
}
