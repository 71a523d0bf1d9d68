package setup

import (
	"maps"
	"slices"
	"strings"
)

// services enables the APIs that the other steps and Spez itself call, each in
// the project that holds the resource. It follows rest, which finds the topics.
func (p *planner) services() Step {
	apis := map[string][]string{}
	need := func(project string, names ...string) {
		for _, name := range names {
			apis[project] = append(apis[project], name+".googleapis.com")
		}
	}
	need(p.source.project(), "spanner")
	need(p.state.project(), "spanner")
	for _, topic := range p.topics {
		need(strings.Split(topic, "/")[1], "pubsub", "iam", "cloudresourcemanager")
	}
	for _, project := range p.bigQuery {
		need(project, "bigquery")
		need(p.project, "pubsub")
	}
	if p.Settings.BucketName != "" {
		need(p.project, "storage")
		if len(p.topics) > 0 {
			need(p.project, "pubsub")
		}
	}
	if p.Settings.Function != "" && len(p.topics) > 0 {
		need(p.project, "run", "cloudbuild", "artifactregistry", "eventarc", "logging", "iam", "cloudresourcemanager")
	}
	if len(p.tokenAccounts()) > 0 {
		need(p.project, "iam", "iamcredentials")
	}
	if p.logsInToKafka() {
		need(p.project, "managedkafka", "cloudresourcemanager")
	}
	if p.Settings.GoogleTelemetry {
		need(p.project, "telemetry", "cloudtrace", "monitoring", "cloudresourcemanager")
	}
	step := Step{What: "the APIs"}
	for _, project := range slices.Sorted(maps.Keys(apis)) {
		names := slices.Compact(slices.Sorted(slices.Values(apis[project])))
		step.Commands = append(step.Commands, Command(slices.Concat([]string{"gcloud", "services", "enable"}, names, []string{"--project=" + project})...))
	}
	return step
}
