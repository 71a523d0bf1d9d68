package setup

import (
	"fmt"
	"slices"
	"strings"
)

// Grant completes a gcloud add-iam-policy-binding command, so that it gives a
// role to the account in a shell variable.
func Grant(command, variable, role string) string {
	return fmt.Sprintf(`%s --member="${%s:?}" %s`, command, variable, Command("--role="+role))
}

func onProject(project string) string {
	return Command("gcloud", "projects", "add-iam-policy-binding", project, "--condition=None")
}

// roles lists the least that the account of `spez run` needs, each on the
// narrowest resource that takes it.
func (p *planner) roles() Step {
	const variable = "SPEZ_MEMBER"
	step := Step{What: "the least roles for `spez run`. Set " + variable + " to its account first:\n" +
		"serviceAccount:EMAIL, or with Workload Identity and the manifests in kubernetes/,\n" +
		"principal://iam.googleapis.com/projects/PROJECT_NUMBER/locations/global/workloadIdentityPools/" + p.project + ".svc.id.goog/subject/ns/default/sa/spez"}
	grant := func(command, role string) { step.Commands = append(step.Commands, Grant(command, variable, role)) }

	const bind = "add-iam-policy-binding"
	switch role := p.Settings.DatabaseRole; {
	case role != "":
		grant(p.source.gcloud(bind, "--condition=None"), "roles/spanner.fineGrainedAccessUser")
		grant(p.source.gcloud(bind, `--condition=title=spez,expression=resource.name.endsWith("/databaseRoles/`+role+`")`), "roles/spanner.databaseRoleUser")
		if stream := p.Settings.ChangeStream; stream != "" {
			step.Commands = append(step.Commands, comment("Database role "+role+" needs SELECT on the tables and on change stream "+stream+",\nand EXECUTE on the stream's read function."))
		}
	case p.state != p.source:
		grant(p.source.gcloud(bind), "roles/spanner.databaseReader")
	default:
		step.Commands = append(step.Commands, comment("This role can change your tables too. With stateDatabase set, the source needs only a reader."))
	}
	if p.state != p.source || p.Settings.DatabaseRole == "" {
		grant(p.state.gcloud(bind), "roles/spanner.databaseUser")
	}

	var projects []string
	for _, topic := range p.topics {
		grant(Command("gcloud", "pubsub", "topics", bind, topic), "roles/pubsub.publisher")
		projects = append(projects, strings.Split(topic, "/")[1])
	}
	slices.Sort(projects)
	for _, project := range slices.Compact(projects) {
		// The least predefined role that creates schemas can also delete every topic.
		step.Commands = append(step.Commands, Command("gcloud", "iam", "roles", "create", "spezSchemaWriter", "--project="+project,
			"--permissions=pubsub.schemas.create,pubsub.schemas.get"))
		grant(onProject(project), "projects/"+project+"/roles/spezSchemaWriter")
	}
	step.Commands = append(step.Commands, p.telemetryRoles(variable)...)
	return step
}

func (p *planner) telemetryRoles(variable string) (commands []string) {
	if p.Settings.GoogleTelemetry {
		for _, role := range []string{"roles/telemetry.tracesWriter", "roles/telemetry.metricsWriter", "roles/serviceusage.serviceUsageConsumer"} {
			commands = append(commands, Grant(onProject(p.project), variable, role))
		}
	}
	return commands
}
