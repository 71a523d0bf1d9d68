package main

import (
	"encoding/json"
	"errors"
	"os/exec"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/internal/proctest"
)

// archiveAll runs the rolling archiver until it has stored n events.
func (s *shop) archiveAll(n string) {
	s.t.Helper()
	p := s.start("archive", "run", "--roll-interval", "50ms", "--admin-address", "127.0.0.1:0")
	url := p.adminURL() + "metrics"
	proctest.Eventually(s.t, "the events are archived", func() bool {
		for line := range strings.Lines(fetch(s.t, url)) {
			if strings.HasPrefix(line, "spez_archiver_events_total") && strings.HasSuffix(line, " "+n+"\n") {
				return true
			}
		}
		return false
	})
	p.stop().says("events archived: " + n)
}

func TestArchiveRunCatReplay(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.cli = s.with("BUCKET_NAME=gs://shop_archive/paints")
	wantAll(t, s.ok("setup"), "bucket gs://shop_archive", "subscriptions/Paints-archive")
	s.ok("setup")
	s.paint("Paints", 1, 3)
	second := s.paint("Paints", 4, 5).Format(time.RFC3339Nano)
	s.ok("run", "--once")
	s.ok("run", "--once", "--feed-name", "again")
	s.archiveAll("10")

	all := s.ok("archive", "cat")
	var first struct {
		ID, Table, Op string
		CommitTime    time.Time `json:"commit_ts"`
		Row           struct{ Color string }
	}
	if err := json.NewDecoder(strings.NewReader(all)).Decode(&first); err != nil || strings.Count(all, "\n") != 5 ||
		first.ID == "" || first.Table != "Paints" || first.Op != "upsert" || first.CommitTime.IsZero() || first.Row.Color != "red" {
		t.Fatalf("want five events (%v):\n%s", err, all)
	}
	if before, after := s.ok("archive", "cat", "--to", second), s.ok("archive", "cat", "--table", "Paints", "--from", second); before+after != all || strings.Count(after, "\n") != 2 {
		t.Errorf("before:\n%safter:\n%s", before, after)
	}

	s.fails(1, "archive", "replay", "--topic", "rebuild").says("rebuild does not exist")
	s.subscribe("rebuild")
	s.fails(1, "archive", "replay", "--topic", "rebuild", "--exclude-columns", "Color").says("show column Color")
	s.fails(1, "archive", "replay", "--topic", "rebuild", "--include-columns", "Timestamp").says("show column Color")
	s.fails(2, "archive", "replay", "--topic", "rebuild", "--filter", "false").says("cannot filter")
	s.fails(2, "archive", "replay", "--topic", "rebuild", "--table", "").says("--table is empty")
	filtered := s.with("SPEZ_FILTER=row.ID < 3")
	filtered.fails(1, "archive", "replay", "--topic", "rebuild").says("cannot apply the filter of Paints")
	wantAll(t, filtered.ok("archive", "replay", "--topic", "rebuild", "--as-archived"), "events sent: 5")
	s.expect(1, 2, 3, 4, 5)
	for _, m := range s.got {
		wantAll(t, all, m.Attributes["spez_id"])
	}

	// Through a queue into a second archive, which must then read the same.
	viaQueue := *s
	viaQueue.cli = s.with("SPEZ_PUBLISH_TO_PUBSUB=false", "BUCKET_NAME=second")
	viaQueue.ok("setup")
	s.ok("archive", "replay", "--queue", "Paints_queue")
	viaQueue.archiveAll("5")
	if got := viaQueue.ok("archive", "cat"); got != all {
		t.Errorf("the second archive:\n%sthe first:\n%s", got, all)
	}

	w := s.stack.Storage.Bucket("shop_archive").Object("paints/spez_table=Paints/spez_date=2020-01-01/notes.txt").NewWriter(t.Context())
	if _, err := w.Write([]byte("hello")); errors.Join(err, w.Close()) != nil {
		t.Fatal("could not store a foreign object")
	}
	if got := s.fails(1, "archive", "cat").says("notes.txt", "not an Avro container").stdout.String(); got != all {
		t.Errorf("beside a foreign object, cat printed:\n%s", got)
	}
	s.fails(1, "archive", "replay", "--topic", "rebuild").says("notes.txt", "events sent: 5")
}

func TestAReplayLooksForHiddenColumnsInsideEmbeds(t *testing.T) {
	key := avro.Column{Name: "ID", Type: "INT64", Key: true}
	columns := []avro.Column{key, avro.Struct("customer", []avro.Column{key, {Name: "Email", Type: "STRING(MAX)"}}, false)}
	for _, c := range []struct {
		embed config.Embed
		want  string
	}{
		{config.Embed{IncludeColumns: []string{"email"}}, ""},
		{config.Embed{HashColumns: []string{"Email"}}, "customer.Email"},
		{config.Embed{ExcludeColumns: []string{"ID"}}, "customer.ID"},
	} {
		c.embed.Name = "customer"
		if got := hiddenColumn(config.Embed{Embed: []config.Embed{c.embed}}, columns); got != c.want {
			t.Errorf("%+v hides %q", c.embed, got)
		}
	}
}

func TestAReplayNamesWhatItCannotApply(t *testing.T) {
	within := func(e config.Embed) config.Table {
		e.Name = "product"
		return config.Table{Embed: []config.Embed{{Name: "customer"}, {Name: "items", Embed: []config.Embed{e}}}}
	}
	for want, table := range map[string]config.Table{
		"":                                within(config.Embed{ExcludeColumns: []string{"Cost"}}),
		"when":                            {When: "op == 'insert'"},
		"filter of embed product":         within(config.Embed{Filter: "row.Public"}),
		"includeColumns of embed product": within(config.Embed{IncludeColumns: []string{"Name"}}),
	} {
		if got := unappliedSetting(table); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestArchiveBadInput(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.fails(2, "archive", "cat").says("bucketName")
	s.fails(2, "archive", "run", "--bucket-name", "s3://elsewhere").says("only Cloud Storage")
	s.fails(2, "archive", "run", "--bucket-name", "absent", "--roll-interval", "0s").says("--roll-interval")
	s.fails(2, "archive", "cat", "--bucket-name", "absent", "--from", "2026-01-01", "--to", "2026-01-01").says("--to must be after")
	s.fails(1, "archive", "cat", "--bucket-name", "absent").says("the bucket does not exist")
	s.fails(1, "archive", "run", "--bucket-name", "absent").says("the bucket does not exist")
}

// These are the Java Spez's sample settings.
func TestSetupForTheFunction(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.cli = s.with("FUNCTION=archiver", "BUCKET_REGION=us-west-1", "BUCKET_NAME=gs://spez_archive/spez_poller_table")
	script := s.ok("setup", "--print")
	wantAll(t, script, "--location=us-west1", "gcloud run deploy archiver", "--function=archiver", "BUCKET_NAME=gs://spez_archive/spez_poller_table",
		"--transport-topic=projects/"+s.stack.Project+"/topics/Paints", "--ack-deadline=600", "roles/storage.objectCreator", "roles/run.invoker")
	wantNone(t, script, "us-west-1", "--max-retry-attempts=", "Paints-archive")
	if out, err := exec.CommandContext(t.Context(), proctest.Need(t, "sh"), "-n", "-c", script).CombinedOutput(); err != nil {
		t.Errorf("the script does not parse: %s", out)
	}

	s.start("setup").exits(0).says("us-west-1 is no Google Cloud region, so us-west1 is used")
	if _, err := s.stack.Storage.Bucket("spez_archive").Attrs(t.Context()); err != nil {
		t.Error(err)
	}
	_, err := s.stack.PubSub.SubscriptionAdminClient.GetSubscription(t.Context(),
		&pubsubpb.GetSubscriptionRequest{Subscription: "projects/" + s.stack.Project + "/subscriptions/Paints-archive"})
	if status.Code(err) != codes.NotFound {
		t.Errorf("looking for a subscription that nobody would read gave %v", err)
	}
}
