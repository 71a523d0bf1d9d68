package config

import (
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// nextHeader finds where a header follows another in a variable. A value may have commas of its own.
var nextHeader = regexp.MustCompile(`, *([\w-]+:)`)

// headers reads lines of the form "Name: value".
func headers(text string) (http.Header, error) {
	var header http.Header
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		name, value, _ := strings.Cut(line, ":")
		name, value = strings.TrimSpace(name), strings.TrimSpace(value)
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) || value == "" {
			return nil, errors.New(`write each as "Name: value"`)
		}
		if header == nil {
			header = http.Header{}
		}
		header.Add(name, value)
	}
	return header, nil
}

// HeadersFor returns the webhookHeaders that may be sent to a URL. Those that
// were set beside a webhook's URL are that host's secret, and go to no other.
func (t Table) HeadersFor(address string) http.Header {
	own, ownErr := url.Parse(t.SinkURL)
	other, otherErr := url.Parse(address)
	if t.Sink != Webhook || ownErr == nil && otherErr == nil && strings.EqualFold(own.Host, other.Host) {
		return t.WebhookHeaders
	}
	return nil
}
