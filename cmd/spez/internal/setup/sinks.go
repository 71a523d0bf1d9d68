package setup

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller/bigquerysink"
	"github.com/spez/spez/poller/kafkasink"
	"github.com/spez/spez/poller/postgressink"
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
			step = kafkaTopic(sink, t)
		case *postgressink.Sink:
			step, err = postgresTable(sink, schema)
		case *bigquerysink.Sink:
			step, err = p.bigQueryTable(sink, schema)
		}
		if !slices.ContainsFunc(p.sinkSteps, func(s Step) bool { return s.What == step.What }) {
			p.sinkSteps = append(p.sinkSteps, step)
		}
	}
	return err
}

func kafkaTopic(sink *kafkasink.Sink, t config.Table) Step {
	return Step{
		What:     "Kafka topic " + sink.Topic(t.Name),
		Commands: []string{Command("kafka-topics.sh", "--bootstrap-server", strings.Join(feed.Brokers(t), ","), "--create", "--if-not-exists", "--topic", sink.Topic(t.Name))},
		Apply:    func(ctx context.Context) error { return sink.Create(ctx, t.Name) },
	}
}

func postgresTable(sink *postgressink.Sink, schema *avro.Schema) (Step, error) {
	statements, err := postgressink.DDL(schema)
	return Step{
		What:     "table " + sink.Describe(schema.Table()).Name,
		Commands: []string{`psql "${SPEZ_SINK:?}" ` + Command("--command", strings.Join(statements, ";\n"))}, // the URL may hold a password
		Apply:    func(ctx context.Context) error { return sink.Create(ctx, schema) },
	}, err
}

func (p *planner) bigQueryTable(sink *bigquerysink.Sink, schema *avro.Schema) (Step, error) {
	const agent, member = "PUBSUB_AGENT", "SPEZ_MEMBER"
	names := sink.Names(schema.Table())
	sql, err := sink.DDL(schema)
	table := names.Table[:strings.LastIndexByte(names.Table, '.')]
	table = table[:strings.LastIndexByte(table, '.')] + ":" + names.Table[strings.LastIndexByte(table, '.')+1:] // as bq spells it
	onTable := func(variable, role string) string {
		return grant("bq "+bind, variable, role) + " " + Command(table)
	}
	p.bigQuery = append(p.bigQuery, table[:strings.LastIndexByte(table, ':')])
	return Step{
		What: fmt.Sprintf("BigQuery table %s, and topic %s with its subscription and dead letters", names.Table, path.Base(names.Topic)),
		Commands: []string{
			comment("Set " + member + " to the account of `spez run` first."),
			agent + `="serviceAccount:service-$(` + Command("gcloud", "projects", "describe", p.project, "--format=value(projectNumber)") + `)@gcp-sa-pubsub.iam.gserviceaccount.com"`,
			Command("bq", "query", "--use_legacy_sql=false", sql),
			onTable(agent, "roles/bigquery.dataEditor"),
			onTable(member, "roles/bigquery.metadataViewer"),
			Command("gcloud", "pubsub", "topics", "create", names.Topic, names.DeadTopic),
			Command("gcloud", "pubsub", "subscriptions", "create", names.DeadSubscription, "--topic="+names.DeadTopic, "--expiration-period=never"),
			Command("gcloud", "pubsub", "subscriptions", "create", names.Subscription, "--topic="+names.Topic, "--expiration-period=never",
				"--bigquery-table="+table, "--use-table-schema", "--dead-letter-topic="+names.DeadTopic, "--max-delivery-attempts=100"),
			grant(Command("gcloud", "pubsub", "topics", bind, names.DeadTopic), agent, "roles/pubsub.publisher"),
			grant(Command("gcloud", "pubsub", "subscriptions", bind, names.Subscription), agent, "roles/pubsub.subscriber"),
			grant(Command("gcloud", "pubsub", "topics", bind, names.Topic), member, "roles/pubsub.publisher"),
			grant(Command("gcloud", "pubsub", "subscriptions", bind, names.Subscription), member, "roles/pubsub.viewer"),
		},
		Apply: func(ctx context.Context) error { return sink.Create(ctx, schema) },
	}, err
}
