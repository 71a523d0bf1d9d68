package setup

import (
	"context"
	"strings"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller/searchsink"
)

func searchIndex(sink *searchsink.Sink, schema *avro.Schema, t config.Table) Step {
	index, s := sink.Index(schema.Table()), t.Search
	curl := Command("curl", "--fail-with-body", "--request", "PUT", strings.TrimSuffix(t.SearchURL(), "/")+"/"+index)
	if s.CAFile != "" {
		curl += " " + Command("--cacert", s.CAFile)
	}
	if s.APIKey != "" {
		curl += ` --header "Authorization: ApiKey ${SPEZ_SEARCH_API_KEY:?}"`
	} else if s.User != "" {
		curl += " " + Command("--user", s.User) + `:"${SPEZ_SEARCH_PASSWORD:?}"`
	}
	curl += " " + Command("--header", "Content-Type: application/json", "--data", string(searchsink.Definition(schema)))
	return Step{
		What:     "search index " + index,
		Commands: []string{curl},
		Apply:    func(ctx context.Context) error { return sink.Create(ctx, schema) },
	}
}
