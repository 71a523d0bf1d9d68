package webhook

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// reserved are the headers that each request sets for itself.
var reserved = []string{
	"Webhook-Id", "Webhook-Timestamp", "Webhook-Signature", "Host", "Content-Length", "Content-Encoding",
	"Transfer-Encoding", "Connection",
}

// checkHeaders returns a copy of the configured headers, with canonical names. They are
// secret, and a malformed name may be part of a value, so its errors quote only reserved names.
func checkHeaders(cfg Config) (http.Header, error) {
	checked := http.Header{}
	for name, values := range cfg.Header {
		name = http.CanonicalHeaderKey(name)
		invalid := func(value string) bool { return !httpguts.ValidHeaderFieldValue(value) }
		switch {
		case !httpguts.ValidHeaderFieldName(name), slices.ContainsFunc(values, invalid):
			return nil, fmt.Errorf("a webhook's header must be %q, with no control characters", "Name: value")
		case slices.Contains(reserved, name), name == "Authorization" && cfg.Token != nil:
			return nil, fmt.Errorf("a webhook's request sets %s itself: take it out of the headers", strings.ToLower(name))
		}
		checked[name] = append(checked[name], values...)
	}
	return checked, nil
}
