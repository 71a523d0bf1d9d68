package setup

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spez/spez/cmd/spez/internal/config"
)

const bind = "add-iam-policy-binding"

// unconditional must be on a binding to any policy that has a condition, or gcloud
// stops to ask. Its commands for topics and subscriptions have no such flag.
const unconditional = "--condition=None"

// grant completes a gcloud add-iam-policy-binding command, so that it gives a
// role to the account in a shell variable.
func grant(command, variable, role string) string {
	return fmt.Sprintf(`%s --member="${%s:?}" %s`, command, variable, Command("--role="+role))
}

func onProject(project string) string {
	return Command("gcloud", "projects", bind, project, unconditional)
}

// customRole grants a role of Spez's own in each project that has a topic, and
// creates it where the script has not done so yet.
func (p *planner) customRole(id, permissions, variable string) (commands []string) {
	var projects []string
	for _, topic := range p.topics {
		projects = append(projects, strings.Split(topic, "/")[1])
	}
	slices.Sort(projects)
	for _, project := range slices.Compact(projects) {
		role := "projects/" + project + "/roles/" + id
		if !p.customRoles[role] {
			p.customRoles[role] = true
			commands = append(commands, Command("gcloud", "iam", "roles", "create", id, "--project="+project, "--permissions="+permissions))
		}
		commands = append(commands, retry+grant(onProject(project), variable, role))
	}
	return commands
}

// asDatabaseRole lets the account in a variable open the source as the database role.
func (p *planner) asDatabaseRole(variable string) []string {
	only := `--condition=title=spez,expression=resource.type == "spanner.googleapis.com/DatabaseRole" && resource.name.endsWith("/databaseRoles/` + p.Settings.DatabaseRole + `")`
	return []string{
		grant(p.source.gcloud(bind, unconditional), variable, "roles/spanner.fineGrainedAccessUser"),
		grant(p.source.gcloud(bind, only), variable, "roles/spanner.databaseRoleUser"),
	}
}

// roles lists the least that the account of `spez run` needs, each on the
// narrowest resource that takes it.
func (p *planner) roles() Step {
	const variable = "SPEZ_MEMBER"
	step := Step{What: "the least roles for `spez run`. Set " + variable + " to its account first:\n" +
		"serviceAccount:EMAIL, or with Workload Identity and the manifests in kubernetes/,\n" +
		"principal://iam.googleapis.com/projects/PROJECT_NUMBER/locations/global/workloadIdentityPools/" + p.project + ".svc.id.goog/subject/ns/default/sa/spez"}
	add := func(command, role string) { step.Commands = append(step.Commands, grant(command, variable, role)) }

	switch {
	case p.Settings.DatabaseRole != "":
		step.Commands = p.asDatabaseRole(variable)
	case p.state != p.source:
		add(p.source.gcloud(bind, unconditional), "roles/spanner.databaseReader")
	default:
		step.Commands = append(step.Commands, comment("This role can change your tables too. With stateDatabase set, the source needs only a reader."))
	}
	if !p.stateUsesRole() {
		add(p.state.gcloud(bind, unconditional), "roles/spanner.databaseUser")
	}
	for _, topic := range p.topics {
		add(Command("gcloud", "pubsub", "topics", bind, topic), "roles/pubsub.publisher")
		// With this, run can see that a topic has no subscription.
		add(Command("gcloud", "pubsub", "topics", bind, topic), "roles/pubsub.viewer")
	}
	for _, account := range p.tokenAccounts() {
		add(Command("gcloud", "iam", "service-accounts", bind, account, unconditional),
			"roles/iam.serviceAccountOpenIdTokenCreator")
	}
	if p.logsInToKafka() {
		add(onProject(p.project), "roles/managedkafka.client")
	}
	// The least predefined role that creates schemas can also delete every topic.
	step.Commands = append(step.Commands, p.customRole("spezSchemaWriter", "pubsub.schemas.create,pubsub.schemas.get", variable)...)
	step.Commands = append(step.Commands, p.telemetryRoles(variable)...)
	return step
}

// tokenAccounts returns the service accounts whose ID tokens go to webhooks.
func (p *planner) tokenAccounts() (accounts []string) {
	for _, t := range p.Settings.Tables {
		if t.WebhookServiceAccount != "" && !slices.Contains(accounts, t.WebhookServiceAccount) {
			accounts = append(accounts, t.WebhookServiceAccount)
		}
	}
	return accounts
}

// logsInToKafka reports whether a table goes to Kafka with Google's credentials.
func (p *planner) logsInToKafka() bool {
	return slices.ContainsFunc(p.Settings.Tables, func(t config.Table) bool {
		return t.Sink == config.KafkaSink && t.Kafka.Mechanism == config.OAuthBearer
	})
}

func (p *planner) telemetryRoles(variable string) (commands []string) {
	if p.Settings.GoogleTelemetry {
		for _, role := range []string{"roles/telemetry.tracesWriter", "roles/telemetry.metricsWriter", "roles/serviceusage.serviceUsageConsumer"} {
			commands = append(commands, grant(onProject(p.project), variable, role))
		}
	}
	return commands
}
