package feed

import (
	"errors"
	"strings"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/searchsink"
)

func newSearchSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	if strings.ContainsAny(t.SinkURL, "@?#") {
		return nil, errors.New("write opensearch://HOST:PORT, " +
			"and put the login into searchUser and searchPassword, or searchAPIKey")
	}
	s := t.Search
	cfg := searchsink.Config{URL: t.SearchURL(), Prefix: s.Prefix, User: s.User, Password: s.Password, APIKey: s.APIKey}
	type key struct {
		config.SearchServer
		url string
	}
	return clients.Shared(c, key{s, cfg.URL}, func() (_ *searchsink.Sink, err error) {
		if cfg.TLS, err = clients.TrustingTLS("searchCAFile", s.CAFile); err != nil {
			return nil, err
		}
		return searchsink.New(cfg)
	})
}
