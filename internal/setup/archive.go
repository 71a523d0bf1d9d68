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

	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/config"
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
		if s.Subscription == "" {
			return plan, nil // a subscription that nobody reads would only pile up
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
		What: "subscription " + name,
		Commands: []string{Command("gcloud", "pubsub", "subscriptions", "create", name, "--topic="+topic,
			"--ack-deadline=60", "--expiration-period=never", "--min-retry-delay=1s", "--max-retry-delay=60s")},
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
	return Command("gcloud", "storage", "buckets", "add-iam-policy-binding", "gs://"+location.Bucket)
}

// schemaReader returns the commands that let the account in a variable fetch the
// topics' schemas. The least predefined role shows every topic and subscription too.
func (p *planner) schemaReader(variable string) (commands []string) {
	seen := map[string]bool{}
	for _, topic := range p.topics {
		if project := strings.Split(topic, "/")[1]; !seen[project] {
			seen[project] = true
			commands = append(commands,
				Command("gcloud", "iam", "roles", "create", "spezSchemaReader", "--project="+project, "--permissions=pubsub.schemas.get,pubsub.subscriptions.get"),
				Grant(onProject(project), variable, "projects/"+project+"/roles/spezSchemaReader"))
		}
	}
	return commands
}

func (p *planner) archiverRoles(location archive.Location, subscriptions []string) Step {
	const variable = "SPEZ_ARCHIVER_MEMBER"
	step := Step{
		What:     "the least roles for `spez archive run`. Set " + variable + " to its account first.\n`cat` and `replay` need roles/storage.objectViewer on the bucket.",
		Commands: append(p.schemaReader(variable), Grant(onBucket(location), variable, "roles/storage.objectCreator")),
	}
	for _, name := range subscriptions {
		step.Commands = append(step.Commands, Grant(Command("gcloud", "pubsub", "subscriptions", "add-iam-policy-binding", name), variable, "roles/pubsub.subscriber"))
	}
	for _, t := range p.Settings.Tables {
		if !t.PublishToPubSub {
			step.Commands = append(step.Commands, Grant(p.state.gcloud("add-iam-policy-binding"), variable, "roles/spanner.databaseUser"))
			break
		}
	}
	step.Commands = append(step.Commands, p.telemetryRoles(variable)...)
	return step
}

// function is only ever printed: a deploy needs the source, and a person.
func (p *planner) function(location archive.Location, region string) Step {
	const variable = "SPEZ_FUNCTION_MEMBER"
	name, project := p.Settings.Function, "--project="+p.project
	account := "spez-function@" + p.project + ".iam.gserviceaccount.com"
	if region = Command(region); !singleRegion.MatchString(region) {
		region = `"${SPEZ_FUNCTION_REGION:?}"` // a bucket can span regions, and a function cannot
	}
	commands := append([]string{
		Command("gcloud", "iam", "service-accounts", "create", "spez-function", project),
		variable + "=" + Command("serviceAccount:"+account),
		Grant(onBucket(location), variable, "roles/storage.objectCreator"),
	}, p.schemaReader(variable)...)
	commands = append(commands,
		Command("gcloud", "run", "deploy", name, project, "--source=.", "--function=archiver", "--base-image=go126", "--no-allow-unauthenticated",
			"--service-account="+account, "--set-env-vars=^#^BUCKET_NAME="+location.String()+"#GOOGLE_CLOUD_PROJECT="+strings.Split(p.topics[0], "/")[1])+" --region="+region,
		Grant(Command("gcloud", "run", "services", "add-iam-policy-binding", name, project)+" --region="+region, variable, "roles/run.invoker"),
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
	return Step{What: "function " + name + ". Run these in a checkout of Spez, before anything is published.", Commands: commands}
}
