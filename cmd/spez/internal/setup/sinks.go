package setup

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller/bigquerysink"
	"github.com/spez/spez/poller/kafkasink"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/poller/searchsink"
)

// planSinks works out the steps for the tables whose sink is a URL. A webhook has none.
func (p *planner) planSinks(ctx context.Context) error {
	tables, err := p.feed.Tables(ctx)
	for i := 0; err == nil && i < len(tables); i++ {
		if t := p.Settings.Table(tables[i]); t.SinkURL != "" && t.Sink != config.Webhook {
			err = p.planSink(ctx, t)
		}
	}
	return err
}

func (p *planner) planSink(ctx context.Context, t config.Table) error {
	schema, err := p.feed.Schema(ctx, t.Name)
	if err != nil {
		return err
	}
	sinks, err := feed.NewSinks(p.Clients, t)
	for _, topic := range slices.Sorted(maps.Keys(sinks)) {
		var step Step
		switch sink := sinks[topic].(type) {
		case *kafkasink.Sink:
			step = createKafkaTopic(sink, t)
		case *postgressink.Sink:
			step, err = postgresTable(sink, schema, t.SinkURL)
		case *searchsink.Sink:
			step = searchIndex(sink, schema, t)
		case *bigquerysink.Sink:
			step, err = p.bigQueryTable(sink, schema)
		}
		if !slices.ContainsFunc(p.sinkSteps, func(s Step) bool { return s.What == step.What }) {
			p.sinkSteps = append(p.sinkSteps, step)
		}
	}
	return err
}

// notForPsql matches the parameters of a URL that are Spez's or its driver's own. It is written so that sed takes it too.
const notForPsql = `(search_path|pool_[a-z_]+|default_query_exec_mode)=([^&]*)&?`

func postgresTable(sink *postgressink.Sink, schema *avro.Schema, address string) (Step, error) {
	statements, err := postgressink.DDL(schema)
	target := `"${SPEZ_SINK:?}"` // the URL may hold a password
	_, query, _ := strings.Cut(address, "?")
	for _, match := range regexp.MustCompile(notForPsql).FindAllStringSubmatch(query, -1) {
		target = `"$(printf %s "${SPEZ_SINK:?}" | ` + Command("sed", "-E", "s/"+notForPsql+"//g") + `)"`
		if path, _ := url.QueryUnescape(match[2]); match[1] == "search_path" {
			set := "SELECT set_config('search_path', '" + strings.ReplaceAll(path, "'", "''") + "', true)"
			statements = slices.Insert(statements, 0, set)
		}
	}
	return Step{
		What:     "table " + sink.Describe(schema.Table()).Name + renamings(postgressink.Renamed(schema)),
		Commands: []string{"psql " + target + " " + Command("--command", strings.Join(statements, ";\n"))},
		Apply:    func(ctx context.Context) error { return sink.Create(ctx, schema) },
	}, err
}

// renamings lists the names that a copy cannot take, each with the one that stands for it.
func renamings(names map[string]string) (text string) {
	for _, name := range slices.Sorted(maps.Keys(names)) {
		text += fmt.Sprintf("\n  %s is named %s there", name, names[name])
	}
	return text
}
