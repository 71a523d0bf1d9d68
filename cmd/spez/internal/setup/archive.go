package setup

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"path"
	"regexp"
	"strings"

	"cloud.google.com/go/storage"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/subscription"
)

// ArchiveSubscription returns the ID of the rolling archiver's subscription to a
// topic, given by ID or full name, unless the settings name another.
func ArchiveSubscription(topic string) string { return path.Base(topic) + "-archive" }

var (
	// awsStyleRegion matches the us-west-1 of the Java Spez's sample, and its kind.
	awsStyleRegion = regexp.MustCompile(`^([a-z]+-[a-z]+)-(\d+)$`)
	singleRegion   = regexp.MustCompile(`^[a-z]+-[a-z]+\d+$`)
	serviceName    = regexp.MustCompile(`^[a-z]([-a-z0-9]{0,47}[a-z0-9])?$`)
)

// archive returns the steps for the bucket, and for whichever archiver the
// settings choose. They follow the topics, so that nothing is published before
// the archiver's subscription exists.
func (p *planner) archive() (Plan, error) {
	s := p.Settings
	if s.BucketName == "" {
		if s.Function != "" {
			return nil, config.Missing("bucketName")
		}
		return nil, nil
	}
	location, err := archive.ParseLocation(s.BucketName)
	if err != nil {
		return nil, err
	}
	region := strings.ToLower(s.BucketRegion)
	if awsStyleRegion.MatchString(region) {
		region = awsStyleRegion.ReplaceAllString(region, "$1$2")
		p.Logger.Warn(fmt.Sprintf("bucketRegion %s is no Google Cloud region, so %s is used", s.BucketRegion, region))
	}
	plan := Plan{p.bucket(location.Bucket, region)}

	if s.Function != "" && len(p.topics) > 0 {
		if !serviceName.MatchString(s.Function) {
			return nil, &config.Error{Problems: []string{"function must be a Cloud Run name: up to 49 lower-case letters, digits and dashes"}}
		}
		plan = append(plan, p.function(location, region))
		if !p.subscribesArchiver() {
			return plan, nil
		}
	}
	if s.Subscription != "" && len(p.topics) > 1 {
		return nil, &config.Error{Problems: []string{"subscription names one, but the tables go to several topics: unset it, or set topic too"}}
	}
	var subscriptions []string
	for _, topic := range p.topics {
		name := cmp.Or(s.Subscription, ArchiveSubscription(topic))
		if !strings.Contains(name, "/") {
			name = "projects/" + p.project + "/subscriptions/" + name
		}
		plan, subscriptions = append(plan, p.archiveSubscription(name, topic)), append(subscriptions, name)
	}
	return append(plan, p.archiverRoles(location, subscriptions)), nil
}

// subscribesArchiver reports whether the settings give each topic a subscription for the rolling archiver.
func (p *planner) subscribesArchiver() bool {
	s := p.Settings
	return s.BucketName != "" && (s.Function == "" || s.Subscription != "")
}

func (p *planner) bucket(name, region string) Step {
	create := []string{"gcloud", "storage", "buckets", "create", "gs://" + name, "--project=" + p.project, "--uniform-bucket-level-access", "--public-access-prevention"}
	if region != "" {
		create = append(create, "--location="+region)
	}
	return Step{What: "bucket gs://" + name, Commands: []string{Command(create...)}, Apply: func(ctx context.Context) error {
		client, err := p.Clients.Storage()
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, lookTimeout)
		defer cancel()
		bucket := client.Bucket(name)
		err = bucket.Create(ctx, p.project, &storage.BucketAttrs{
			Location: region, UniformBucketLevelAccess: storage.UniformBucketLevelAccess{Enabled: true},
			PublicAccessPrevention: storage.PublicAccessPreventionEnforced,
		})
		if err == nil {
			return nil
		}
		if _, unseen := bucket.Attrs(ctx); unseen == nil {
			return nil
		}
		switch archive.HTTPStatus(err) {
		case http.StatusConflict:
			return fmt.Errorf("the name is taken, and this account cannot see that bucket; names are global, so choose another bucketName: %w", err)
		case http.StatusForbidden:
			return fmt.Errorf("creating a bucket needs roles/storage.admin: %w", err)
		case http.StatusBadRequest:
			return fmt.Errorf("check bucketName and bucketRegion: %w", err)
		}
		return err
	}}
}

// archiveSubscription is unordered. Readers sort by commit, and on an ordered
// subscription one redelivery would repeat all that followed it.
func (p *planner) archiveSubscription(name, topic string) Step {
	return Step{
		What:     "subscription " + name,
		Commands: []string{createSubscription(name, topic)},
		Apply: func(ctx context.Context) error {
			client, err := p.Clients.PubSub()
			if err != nil {
				return err
			}
			want := subscription.Durable(client, name, topic)
			want.EnableMessageOrdering = false
			_, err = subscription.Create(ctx, client, want)
			return err
		},
	}
}

func onBucket(location archive.Location) string {
	return Command("gcloud", "storage", "buckets", bind, "gs://"+location.Bucket, unconditional)
}

// schemaReader returns the commands that let the account in a variable fetch the
// topics' schemas. The least predefined role shows every topic and subscription too.
func (p *planner) schemaReader(variable string) []string {
	return p.customRole("spezSchemaReader", "pubsub.schemas.get,pubsub.subscriptions.get", variable)
}

func (p *planner) archiverRoles(location archive.Location, subscriptions []string) Step {
	const variable = "SPEZ_ARCHIVER_MEMBER"
	step := Step{
		What:     "the least roles for `spez archive run`. Set " + variable + " to its account first.\n`cat` and `replay` need roles/storage.objectViewer on the bucket.",
		Commands: append(p.schemaReader(variable), grant(onBucket(location), variable, "roles/storage.objectCreator")),
	}
	for _, name := range subscriptions {
		step.Commands = append(step.Commands, grant(Command("gcloud", "pubsub", "subscriptions", bind, name), variable, "roles/pubsub.subscriber"))
	}
	switch {
	case len(feed.Queues(p.Settings.Tables)) == 0:
	case p.stateUsesRole():
		step.Commands = append(step.Commands, p.asDatabaseRole(variable)...)
	default:
		step.Commands = append(step.Commands, grant(p.state.gcloud(bind, unconditional), variable, "roles/spanner.databaseUser"))
	}
	step.Commands = append(step.Commands, p.telemetryRoles(variable)...)
	return step
}

// function is only ever printed: a deploy needs the source, and a person.
func (p *planner) function(location archive.Location, region string) Step {
	const variable, builderVariable = "SPEZ_FUNCTION_MEMBER", "SPEZ_BUILDER_MEMBER"
	name, project := p.Settings.Function, "--project="+p.project
	account, builder := "spez-function@"+p.project+".iam.gserviceaccount.com", "spez-builder@"+p.project+".iam.gserviceaccount.com"
	if region = Command(region); !singleRegion.MatchString(region) {
		region = `"${SPEZ_FUNCTION_REGION:?}"` // a bucket can span regions, and a function cannot
	}
	commands := append([]string{
		Command("gcloud", "iam", "service-accounts", "create", "spez-function", project),
		variable + "=" + Command("serviceAccount:"+account),
		retry + grant(onBucket(location), variable, "roles/storage.objectCreator"),
	}, p.schemaReader(variable)...)
	commands = append(commands,
		Command("gcloud", "iam", "service-accounts", "create", "spez-builder", project),
		builderVariable+"="+Command("serviceAccount:"+builder),
		retry+grant(onProject(p.project), builderVariable, "roles/run.builder"),
		"sleep 120 # for the build to see that grant",
		comment("gcloud refuses a function whose source has a Dockerfile, so this deploys the last commit without it."),
		`spez_source=$(mktemp -d) && git archive HEAD -- . ':!Dockerfile' | tar -xf - -C "$spez_source"`,
		Command("gcloud", "run", "deploy", name, project)+` --source="${spez_source:?}" `+Command("--function=archiver", "--base-image=go126", "--no-allow-unauthenticated",
			"--service-account="+account, "--build-service-account=projects/"+p.project+"/serviceAccounts/"+builder,
			"--set-env-vars=^#^BUCKET_NAME="+location.String()+"#GOOGLE_CLOUD_PROJECT="+strings.Split(p.topics[0], "/")[1])+" --region="+region,
		`rm -r "${spez_source:?}"`,
		grant(Command("gcloud", "run", "services", bind, name, project, unconditional)+" --region="+region, variable, "roles/run.invoker"),
		comment("Eventarc's limit on an event is 512 KB. If a row can be larger, use `spez archive run`."),
		comment("A trigger made this way retries; do not add --max-retry-attempts. Its subscription\nstarts with a 10 s ack deadline and drops a message after a day, so both are raised."))
	for i, topic := range p.topics {
		trigger := fmt.Sprintf("%s-%d", name, i+1)
		commands = append(commands,
			Command("gcloud", "eventarc", "triggers", "create", trigger, project, "--destination-run-service="+name,
				"--event-filters=type=google.cloud.pubsub.topic.v1.messagePublished", "--transport-topic="+topic, "--service-account="+account)+
				" --location="+region+" --destination-run-region="+region,
			`gcloud pubsub subscriptions update "$(`+Command("gcloud", "eventarc", "triggers", "describe", trigger, project, "--format=value(transport.pubsub.subscription)")+
				" --location="+region+`)" --ack-deadline=600 --message-retention-duration=7d`)
	}
	return Step{What: "function " + name + ". Run these at the root of a checkout of Spez, before anything is published.", Commands: commands}
}
