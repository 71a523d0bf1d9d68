package setup

import (
	"context"
	"fmt"
	"path"
	"strings"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/bigquerysink"
)

// bigQueryTable makes each thing before it grants a role on it, and gives Pub/Sub's own
// account each role before the subscription that needs it, which Pub/Sub would otherwise refuse.
func (p *planner) bigQueryTable(sink *bigquerysink.Sink, schema *avro.Schema) (Step, error) {
	const agent, member = "PUBSUB_AGENT", "SPEZ_MEMBER"
	sql, err := sink.DDL(schema)
	if err != nil {
		return Step{}, err
	}
	names := sink.Names(schema.Table())
	dataset := names.Table[:strings.LastIndexByte(names.Table, '.')]
	project := dataset[:strings.LastIndexByte(dataset, '.')]
	table := project + ":" + names.Table[len(project)+1:] // as bq spells it
	p.bigQuery = append(p.bigQuery, project)

	onTable := func(variable string) string {
		return grant("bq "+bind, variable, "roles/bigquery.dataEditor") + " " + Command(table)
	}
	on := func(kind, name, variable, role string) string {
		return grant(Command("gcloud", "pubsub", kind, bind, name), variable, "roles/pubsub."+role)
	}
	subscribe := func(name, topic string, flags ...string) string {
		words := []string{"gcloud", "pubsub", "subscriptions", "create", name, "--topic=" + topic,
			"--expiration-period=never",
			"--ack-deadline=60", "--min-retry-delay=1s", "--max-retry-delay=60s"}
		return Command(append(words, flags...)...) + " --labels=" + bigquerysink.StampLabel + `="$(date +%s)"`
	}
	projectNumber := Command("gcloud", "projects", "describe", p.project, "--format=value(projectNumber)")
	return Step{
		What: fmt.Sprintf("BigQuery table %s, and topic %s with its subscription and dead letters%s",
			names.Table, path.Base(names.Topic), renamings(bigquerysink.Renamed(schema))),
		Commands: []string{
			comment("Set " + member + " to the account of `spez run` first."),
			agent + `="serviceAccount:service-$(` + projectNumber + `)@gcp-sa-pubsub.iam.gserviceaccount.com"`,
			Command("bq", "query", "--use_legacy_sql=false", sql),
			onTable(agent),
			Command("gcloud", "pubsub", "topics", "create", names.Topic, names.DeadTopic),
			subscribe(names.DeadSubscription, names.DeadTopic),
			on("topics", names.DeadTopic, agent, "publisher"),
			subscribe(names.Subscription, names.Topic, "--bigquery-table="+table, "--use-table-schema",
				"--dead-letter-topic="+names.DeadTopic, "--max-delivery-attempts=100"),
			on("subscriptions", names.Subscription, agent, "subscriber"),
			onTable(member),
			grant(onProject(project), member, "roles/bigquery.jobUser"),
			on("topics", names.Topic, member, "publisher"),
			on("subscriptions", names.Subscription, member, "viewer"),
			on("subscriptions", names.DeadSubscription, member, "viewer"),
			on("subscriptions", names.DeadSubscription, member, "subscriber"),
		},
		Apply: func(ctx context.Context) error { return sink.Create(ctx, schema) },
	}, nil
}
