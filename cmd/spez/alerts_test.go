package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/cmd/spez/internal/telemetry"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

const (
	readingsDDL = `CREATE TABLE Readings (ID INT64 NOT NULL, Value BYTES(MAX), Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`
	doomedDDL   = `CREATE TABLE Doomed (ID INT64 NOT NULL, Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`
)

// startApplication runs what a user's program would: a consumer of Paints, a worker of the
// queue jobs that knows no named kind and fails for good on any payload but a JSON truth value, and a watch on the queue unserved.
func (s *shop) startApplication() (metricsURL string) {
	t, quiet := s.t, slog.New(slog.DiscardHandler)
	t.Helper()
	tel := telemetry.Start(t.Context(), telemetry.Config{Prometheus: true, Logger: quiet})
	err1 := consumer.CreateSubscription(t.Context(), s.stack.PubSub, consumer.SubscriptionConfig{Name: "billing", Topic: "Paints", DeadLetterTopic: "billing-dead"})
	c, err2 := consumer.New(consumer.Config{Source: consumer.Subscription(s.stack.PubSub, "billing"), DeadLetterTopic: "billing-dead", MeterProvider: tel.Meters, Logger: quiet})
	jobs, err3 := queue.New(queue.Config{Client: s.stack.Spanner, Name: "jobs", MeterProvider: tel.Meters, Logger: quiet})
	unserved, err4 := queue.New(queue.Config{Client: s.stack.Spanner, Name: "unserved", MeterProvider: tel.Meters, Logger: quiet})
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		t.Fatal(err)
	}
	worker, err1 := queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: jobs}}})
	stop, err2 := unserved.ObserveDepth()
	if err := errors.Join(err1, err2); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	runUntilCleanup(t, func(ctx context.Context) error {
		return c.Run(ctx, func(context.Context, *consumer.Event) error { return nil })
	})
	queue.Handle(worker, queue.Kind[bool]{}, queue.KindConfig{}, func(context.Context, *queue.Delivery, bool) error { return nil })
	runUntilCleanup(t, worker.Run)
	server := httptest.NewServer(tel.Metrics)
	t.Cleanup(server.Close)
	return server.URL
}

// Real processes are broken in every way that an alert is for, mended, stopped and started again.
func TestReleaseAlertsAndDashboard(t *testing.T) {
	releaseTest(t)
	promtool := proctest.Need(t, "promtool")
	s, r := newShop(t, readingsDDL, doomedDDL, strings.Replace(doomedDDL, "Doomed", "Spare", 1)), &recording{t: t, targets: map[string]string{}}
	s.cli = s.with("SPEZ_LEASE_DURATION=4s")
	commands := map[string][]string{
		"paints":   {"run"},
		"others":   {"run", "--feed-name", "others", "--table-name", "Readings,Doomed"},
		"late":     {"run", "--feed-name", "late", "--table-name", "Spare"},
		"archiver": {"archive", "run", "--bucket-name", "archive", "--roll-interval", "50ms"},
	}
	running := map[string]*process{}
	start := func(instances ...string) {
		for _, instance := range instances {
			running[instance] = s.with(s.stack.EnvironFor(instance)...).start(append(commands[instance], "--admin-address", "127.0.0.1:0")...)
			r.targets[instance] = running[instance].adminURL() + "metrics"
		}
	}
	stop := func(instances ...string) {
		for _, instance := range instances {
			running[instance].stop()
			delete(r.targets, instance)
		}
	}
	seen := map[string]bool{}
	firing := func(alerts ...string) {
		for i, alert := range alerts {
			name, labels, _ := strings.Cut(alert, " ")
			seen[name], alerts[i] = true, fmt.Sprintf(`{alertname=%q,%s}`, name, labels)
		}
		r.expect(`group without (alertstate, severity, spez_feed, error_type) (ALERTS{alertstate="firing"})`, alerts...)
	}
	var summaries []map[string]any
	says := func(alert, summary string, labels ...map[string]string) {
		var want []map[string]any
		for _, l := range labels {
			want = append(want, map[string]any{"exp_labels": l, "exp_annotations": map[string]string{"summary": strings.NewReplacer("TABLE", l["spez_table"], "QUEUE", l["messaging_destination_name"]).Replace(summary)}})
		}
		summaries = append(summaries, map[string]any{"alertname": alert, "eval_time": r.now(), "exp_alerts": want})
	}
	zero, positive := func(v float64) bool { return v == 0 }, func(v float64) bool { return v > 0 }
	tablesOwned := []string{"spez_poller_units.*Paints", "spez_poller_units.*Readings", "spez_poller_units.*Doomed", "spez_poller_units.*Spare"}
	old, fresh := func(v float64) bool { return v > 300 }, func(v float64) bool { return v >= 0 && v < 60 }
	work := func(id int) {
		s.paint("Paints", id, id)
		s.input(`{"payload": "true"}`).ok("queue", "send", "jobs")
		r.awaitRise("spez_poller_rows_total.*Paints", "spez_archiver_events_total", "spez_consumer_lag_seconds_count", "spez_queue_settled_total")
	}
	sendUnsendable := func(id int) {
		s.apply(spanner.InsertMap("Readings", map[string]any{"ID": id, "Value": tooLargeInJSON, "Timestamp": spanner.CommitTimestamp}))
		_, err := s.stack.PubSub.TopicAdminClient.Publish(t.Context(), &pubsubpb.PublishRequest{
			Topic: "projects/" + s.stack.Project + "/topics/Paints", Messages: []*pubsubpb.PubsubMessage{{Data: []byte("no event")}},
		})
		if err != nil {
			t.Fatal(err)
		}
		r.awaitRise("spez_poller_rejected_total", "spez_archiver_poison_total", "spez_consumer_dead_letters_total")
	}
	const (
		rejected, poison, deadOnPubSub = `SpezRowsRejected spez_table="Readings"`, "SpezArchivePoison", `SpezDeadLetters messaging_destination_subscription_name="billing"`
		jobsStalled, unservedStalled   = `SpezQueueStalled messaging_destination_name="jobs"`, `SpezQueueStalled messaging_destination_name="unserved"`
	)

	t.Log("nothing has ever run")
	r.pass(10)
	firing("SpezDown")
	says("SpezDown", "No Spez replica is reporting.", map[string]string{"severity": "critical"})

	t.Log("all is well")
	s.ok("setup", "--bucket-name", "archive")
	s.ok("setup", "--table-name", "Readings,Doomed,Spare")
	s.ok("queue", "create", "jobs")
	s.ok("queue", "create", "unserved")
	application := s.startApplication()
	r.targets["application"] = application
	start("paints", "others", "archiver")
	work(1)
	r.await(positive, tablesOwned[:3]...)
	r.await(fresh, "spez_poller_lag")
	r.pass(1)
	work(2)
	r.pass(10).pass(70)
	firing()

	t.Log("all goes wrong")
	sendUnsendable(1)
	mendStorage := s.stack.Inject(speztest.Fault{Caller: "archiver", Method: "WriteObject", Err: status.Error(codes.PermissionDenied, "not this account")})
	s.paint("Paints", 3, 3)
	r.awaitRise("spez_archiver_errors_total")
	mendPubSub := s.stack.Inject(speztest.Fault{Caller: "paints", Method: "Publish", Err: errAway})
	s.input(`{"payload": "bad"}`).ok("queue", "send", "jobs")
	s.input(`{"payload": "old"}`).ok("queue", "send", "unserved")
	s.input(`{"key": "stray", "kind": "unheard-of", "payload": "true"}`).ok("queue", "send", "jobs")
	s.ok("queue", "schedule", "unserved", "nightly", "--cron", "@yearly")
	s.makeSchedulesOverdue("unserved")
	// No test can wait the minutes that these alerts ask for, so the position and the message are back-dated.
	stop("paints")
	for _, statement := range []string{
		`UPDATE spez_units SET position = '{"time":"2020-01-01T00:00:00Z"}' WHERE feed = 'default'`,
		`UPDATE unserved SET changed_at = '2020-01-01T00:00:00Z' WHERE true`,
	} {
		if n, err := s.stack.Spanner.PartitionedUpdate(t.Context(), spanner.NewStatement(statement)); err != nil || n == 0 {
			t.Fatalf("%s changed %d rows: %v", statement, n, err)
		}
	}
	mendState := s.stack.Inject(speztest.Fault{Caller: "late", Method: "Commit", Err: errAway})
	start("paints", "late")
	if err := s.stack.ApplyDDL(t.Context(), "DROP TABLE Doomed"); err != nil {
		t.Fatal(err)
	}
	r.await(positive, "spez_poller_errors_total.*Paints", "spez_poller_gaps", "spez_queue_depth.*dead")
	r.await(positive, "spez_queue_unknown_kinds", "spez_queue_overdue_schedules")
	r.await(old, "spez_poller_lag.*Paints", "spez_queue_oldest_due_age")
	r.await(zero, "spez_poller_units.*Spare")
	r.await(positive, "spez_poller_errors_total.*late", "spez_poller_errors_total.*Doomed")
	r.pass(1).awaitRise("spez_poller_errors_total.*Paints", "spez_poller_errors_total.*late", "spez_poller_errors_total.*Doomed", "spez_archiver_errors_total")
	r.pass(25)
	firing(`SpezLagHigh spez_table="Paints"`, `SpezErrors spez_table="Paints"`, "SpezErrors",
		`SpezErrors spez_table="Doomed"`, `SpezTableUnowned spez_table="Spare"`, `SpezGap spez_table="Doomed"`,
		`SpezUnknownKind messaging_destination_name="jobs"`, `SpezScheduleOverdue messaging_destination_name="unserved"`,
		rejected, poison, deadOnPubSub, unservedStalled, `SpezDeadLetters messaging_destination_name="jobs"`, "SpezArchiveFailing")
	says("SpezArchiveFailing", "The archiver cannot store events.", map[string]string{"severity": "warning"})

	t.Log("all is mended")
	mendStorage()
	mendPubSub()
	mendState()
	if err := s.stack.ApplyDDL(t.Context(), doomedDDL); err != nil {
		t.Fatal(err)
	}
	s.ok("queue", "purge", "jobs", "--all")
	s.ok("queue", "cancel", "jobs", "stray")
	s.ok("queue", "unschedule", "unserved", "nightly")
	wantAll(t, s.ok("queue", "receive", "unserved", "--once"), `"old"`)
	r.await(positive, tablesOwned...)
	proctest.Eventually(t, "the gap has ended", func() bool {
		gaps := s.status(commands["others"][1:]...).Gaps
		return len(gaps) > 0 && !gaps[len(gaps)-1].To.IsZero()
	})
	s.ok(append([]string{"gaps", "dismiss", "Doomed"}, commands["others"][1:]...)...)
	r.awaitRise("spez_archiver_events_total")
	r.await(zero, "spez_poller_gaps", "spez_queue_depth.*dead", "spez_queue_unknown_kinds", "spez_queue_overdue_schedules")
	r.await(fresh, "spez_poller_lag", "spez_queue_oldest_due_age")
	r.pass(1).pass(70)
	firing()

	t.Log("two feeds live on, and the other processes are gone")
	stop("others", "archiver")
	delete(r.targets, "application")
	r.pass(20)
	firing(`SpezDown spez_table="Readings"`, `SpezDown spez_table="Doomed"`, jobsStalled, unservedStalled, "SpezArchiveFailing")
	says("SpezDown", "No Spez replica is reporting on TABLE, of feed others.",
		map[string]string{"severity": "critical", "spez_feed": "others", "spez_table": "Readings"}, map[string]string{"severity": "critical", "spez_feed": "others", "spez_table": "Doomed"})
	says("SpezQueueStalled", "No process is reporting on QUEUE: its receivers may be down.",
		map[string]string{"severity": "critical", "messaging_destination_name": "jobs"}, map[string]string{"severity": "critical", "messaging_destination_name": "unserved"})
	says("SpezArchiveFailing", "No archiver is reporting.", map[string]string{"severity": "warning"})

	t.Log("no feed is left")
	stop("paints", "late")
	r.pass(10)
	firing("SpezDown", jobsStalled, unservedStalled, "SpezArchiveFailing")

	t.Log("new pods start, and their counters rise before the first scrape")
	for _, instance := range []string{"paints", "others", "late", "archiver"} {
		commands[instance+"-2"] = commands[instance]
		start(instance + "-2")
	}
	r.targets["application-2"] = application
	sendUnsendable(2)
	r.await(positive, tablesOwned...)
	r.await(fresh, "spez_poller_lag")
	r.pass(10)
	firing(rejected, poison, deadOnPubSub)
	r.pass(70)
	firing()

	rules, _ := filepath.Abs("../../kubernetes/extras/alerts.yaml")
	for _, m := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readFile(t, rules), -1) {
		if !seen[m[1]] {
			t.Errorf("this test never makes %s fire", m[1])
		}
	}
	r.expectDashboard(readFile(t, "../../kubernetes/extras/dashboard.json"))
	r.play(promtool, rules, summaries)
}

// expectDashboard requires that each query gave a number at some time, and names only labels that its metric has.
func (r *recording) expectDashboard(text string) {
	r.t.Helper()
	var dashboard struct {
		Templating struct {
			List []struct{ Name, Type, Query, AllValue string }
		}
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr, LegendFormat string }
		}
	}
	if err := json.Unmarshal([]byte(text), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		r.t.Fatalf("the dashboard has no panels: %v", err)
	}
	variables, series := []string{"$__rate_interval", "5m", "$__range", "3h"}, r.series()
	var queries []string
	for _, v := range dashboard.Templating.List {
		if v.Type == "query" {
			variables = append(variables, "$"+v.Name, v.AllValue)
			queries = append(queries, regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).ReplaceAllString(v.Query, "count by ($2) ($1)"))
		}
	}
	grouping := regexp.MustCompile(`by \(([^)]*)\)`)
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 && panel.Type != "row" {
			r.t.Errorf("%s has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
			for _, m := range regexp.MustCompile(`\{\{(\w+)\}\}`).FindAllStringSubmatch(target.LegendFormat, -1) {
				if !regexp.MustCompile(`\b` + m[1] + `\b`).MatchString(grouping.FindString(target.Expr)) {
					r.t.Errorf("the legend of %s has %s, which its query drops", panel.Title, m[1])
				}
			}
		}
	}
	for _, query := range queries {
		r.expect(fmt.Sprintf("count(count_over_time(((%s) >= 0)[%s:10m])) > bool 0", strings.NewReplacer(variables...).Replace(query), r.now()), "{}")
		metric := regexp.MustCompile(`(spez|messaging)_\w+`).FindString(grouping.ReplaceAllString(query, ""))
		var labels []string
		for _, m := range slices.Concat(grouping.FindAllStringSubmatch(query, -1), regexp.MustCompile(`(\w+)=~?"`).FindAllStringSubmatch(query, -1)) {
			labels = append(labels, strings.Split(m[1], ", ")...)
		}
		for _, label := range labels {
			if !slices.ContainsFunc(series, regexp.MustCompile(`^`+metric+`\{(.*,)?`+label+`=`).MatchString) {
				r.t.Errorf("%s has no label %s: %s", metric, label, query)
			}
		}
	}
}
