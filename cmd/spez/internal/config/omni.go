package config

import (
	"errors"
	"net"
	"strings"
)

// OmniName is what Spanner Omni calls its one project and its one instance.
const OmniName = "default"

// Spanner says how to reach a Spanner that is not at Google Cloud's usual address.
type Spanner struct {
	Endpoint                  string // HOST:PORT, or empty
	PlainText                 bool
	CAFile, CertFile, KeyFile string
	User, Password            string
}

var spannerKeys = []key{
	{name: "spannerEndpoint", secret: true, set: setSpannerEndpoint,
		help: "`HOST:PORT` of Spanner Omni or of a regional endpoint; after http:// for no TLS"},
	{name: "spannerCAFile", help: "PEM `FILE` of the authority that signs for Spanner Omni",
		set: field(smallFile, func(s *Settings) *string { return &s.Spanner.CAFile })},
	{name: "spannerCertFile", help: "PEM `FILE` of a client certificate for Spanner Omni",
		set: field(smallFile, func(s *Settings) *string { return &s.Spanner.CertFile })},
	{name: "spannerKeyFile", help: "PEM `FILE` of its key",
		set: field(smallFile, func(s *Settings) *string { return &s.Spanner.KeyFile })},
	{name: "spannerUser", help: "`USER` to log in to Spanner Omni as",
		set: field(verbatim, func(s *Settings) *string { return &s.Spanner.User })},
	{name: "spannerPassword", help: "its `PASSWORD`; better given as a variable",
		set: field(verbatim, func(s *Settings) *string { return &s.Spanner.Password })},
}

func setSpannerEndpoint(s *Settings, text string) (err error) {
	text, s.Spanner.PlainText = strings.CutPrefix(strings.TrimSuffix(text, "/"), "http://")
	text = strings.TrimPrefix(text, "https://")
	if s.Spanner.Endpoint, err = address(text); err != nil || strings.ContainsAny(text, "@/") {
		return errors.New("use HOST:PORT, or http://HOST:PORT for no TLS")
	}
	if s.Spanner.Omni() && s.InstanceName == "" {
		s.InstanceName = OmniName
	}
	return nil
}

// Omni reports whether the endpoint is not Google's. It then never gets Google's credentials.
func (s Spanner) Omni() bool {
	host, _, _ := net.SplitHostPort(s.Endpoint)
	return s.Endpoint != "" && (s.PlainText || !strings.HasSuffix(strings.ToLower(host), ".googleapis.com"))
}

func (s Spanner) conflicts() []string {
	secured := s.CAFile+s.CertFile+s.KeyFile+s.User+s.Password != ""
	switch {
	case secured && (!s.Omni() || s.PlainText):
		return []string{"spannerCAFile, spannerCertFile and spannerUser need a spannerEndpoint of Spanner Omni, with TLS"}
	case (s.CertFile == "") != (s.KeyFile == ""):
		return []string{"spannerCertFile and spannerKeyFile go together: set both"}
	case (s.User == "") != (s.Password == ""):
		return []string{"spannerUser and spannerPassword go together: set both"}
	}
	return nil
}
