package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// wantFindings checks that a report has exactly these findings. Each is given by
// its grade and by parts of its text, with | between.
func wantFindings(t *testing.T, report string, want ...string) {
	t.Helper()
	findings := strings.Split(report, "\n\n")
	findings = findings[:len(findings)-1] // the last is the verdict, or empty
	for _, w := range want {
		parts := strings.Split(w, "|")
		i := slices.IndexFunc(findings, func(f string) bool {
			return strings.HasPrefix(f, parts[0]) && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(f, part) })
		})
		if i < 0 {
			t.Errorf("no finding matches %q in:\n%s", w, report)
			return
		}
		findings = slices.Delete(findings, i, i+1)
	}
	if len(findings) > 0 {
		t.Errorf("unexpected findings: %q", findings)
	}
}

func TestDoctorReportsEveryProblemAtOnce(t *testing.T) {
	t.Parallel()
	s := newShop(t, `CREATE TABLE Odd (ID INT64, Timestamp TIMESTAMP) PRIMARY KEY (ID)`)
	writeFile(t, s.dir, "spez.conf", "spez.tables { Odd.publishToPubSub = false, Absent.topic = Other }")
	p := s.fails(1, "doctor", "--table-name", "Paints,Odd,Absent", "--subscription", "archive", "--bucket-name", "gs://no-bucket/x")
	wantFindings(t, p.stdout.String(),
		"problem: state|spez setup",
		"problem: Paints|topics/Paints does not exist|spez setup",
		"problem: Odd|Odd_queue|spez setup",
		"problem: Odd|not a commit timestamp|ALTER TABLE",
		"problem: Absent|topics/Other does not exist",
		"problem: Absent|table Absent does not exist|tableName",
		"problem|subscriptions/archive|does not exist|spez setup",
		"problem|gs://no-bucket|does not exist|spez setup")

	if err := os.Remove(filepath.Join(s.dir, "spez.conf")); err != nil {
		t.Fatal(err)
	}
	s.setUp()
	if err := s.stack.Subscribe(t.Context(), "Elsewhere", "astray"); err != nil {
		t.Fatal(err)
	}
	for args, want := range map[string]string{
		"--db-name absent":      "problem: source|absent|dbName",
		"--subscription astray": "problem|attached to|topics/Elsewhere",
	} {
		wantFindings(t, s.fails(1, append([]string{"doctor"}, strings.Fields(args)...)...).stdout.String(), want)
	}
}

func TestDoctorsCommandsNameAFeedThatIsNotTheDefault(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	wantFindings(t, s.fails(1, "doctor", "--feed-name=billing", "--bucket-name=gs://no-bucket").stdout.String(),
		"problem: state|`spez setup --feed-name billing`",
		"problem: Paints|`spez setup --feed-name billing`",
		"problem|gs://no-bucket|`spez setup --feed-name billing`")
	wantNone(t, s.fails(1, "doctor").stdout.String(), "--feed-name")
}

func TestLongDoctorWarnsAndItsFixesWork(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newShop(t, "CREATE INDEX ByTime ON Paints (Timestamp)",
		`CREATE TABLE Loose (ID INT64, Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`)
	s.cli = s.with("SPEZ_TOPIC=Paints")
	s.ok("setup")
	wantFindings(t, s.ok("doctor", "--table-name", "Paints,Loose"),
		"warning: Paints|ByTime|hot spot",
		"warning: Loose|may be NULL|NOT NULL")

	if err := s.stack.ApplyDDL(t.Context(), "DROP INDEX ByTime"); err != nil {
		t.Fatal(err)
	}
	if got := s.ok("doctor"); got != "Ready to run. Warnings: 0\n" {
		t.Errorf("got %s", got)
	}
	s.paint("Paints", 1, 20_000)
	wantFindings(t, s.ok("doctor"), "warning: Paints|every poll scans it|CREATE INDEX")
}

func TestDoctorChecksPermissions(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.stack.Inject(speztest.ReadOnly(s.stack.Database))
	for _, method := range []string{"TestIamPermissions", "CreateSchema", "ListTopicSubscriptions", "GetBucket"} {
		s.stack.Inject(speztest.Fault{Method: method, Err: status.Error(codes.PermissionDenied, "denied")})
	}
	wantFindings(t, s.fails(1, "doctor", "--bucket-name", "locked").stdout.String(),
		"problem: state|roles/spanner.databaseUser|stateDatabase",
		"problem: Paints|roles/pubsub.publisher",
		"problem: Paints|pubsub.schemas.create",
		"warning|could not be checked|roles/pubsub.viewer",
		"warning|gs://locked|could not be checked")
}

func TestDoctorChecksTheChangeStream(t *testing.T) {
	t.Parallel()
	s := newShop(t, "CREATE CHANGE STREAM partial FOR Paints",
		"CREATE CHANGE STREAM whole FOR Paints OPTIONS (value_capture_type = 'NEW_ROW')").setUp()
	wantFindings(t, s.fails(1, "doctor", "--change-stream", "absent").stdout.String(), "problem: stream|absent|spez setup")
	wantFindings(t, s.ok("doctor", "--change-stream", "partial"), "warning: stream|one read for each transaction|NEW_ROW", "warning: stream|for 1h|version_retention_period = '7d'")
	wantFindings(t, s.ok("doctor", "--change-stream", "whole"))
	s.ok("run", "--once")
	wantFindings(t, s.fails(1, "doctor", "--change-stream", "whole").stdout.String(), "problem: state|spez switch-source")
}

func TestDoctorPassesNoCheckThatDidNotFinish(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	for _, method := range []string{"CreateSchema", "ListTopicSubscriptions", "GetSubscription", "GetBucket"} {
		s.stack.Inject(speztest.Fault{Method: method, Err: status.Error(codes.FailedPrecondition, "not now")})
	}
	report := s.fails(1, "doctor", "--bucket-name", "some-bucket", "--subscription", "test").stdout.String()
	wantFindings(t, report,
		"problem: Paints|schema|not now",
		"problem: Paints|look for a subscription|not now",
		"problem|subscriptions/test|could not be checked|not now",
		"problem: gs://some-bucket|could not be checked")
	wantNone(t, report, "role")
}

func TestDoctorOverlapsItsCalls(t *testing.T) {
	t.Parallel()
	ddl, tables := []string{}, "Paints"
	for _, name := range []string{"Inks", "Dyes", "Oils"} {
		ddl, tables = append(ddl, strings.Replace(paintsDDL, "Paints", name, 1)), tables+","+name
	}
	s := newShop(t, ddl...).setUp("--table-name", tables)
	for _, method := range []string{"ListTopicSubscriptions", "CreateSchema"} {
		release := s.stack.Inject(speztest.Fault{Method: method, Stall: true})
		before := s.stack.Count(method)
		p := s.start("doctor", "--table-name", tables)
		proctest.Eventually(t, "a call of "+method+" is open for each table", func() bool {
			return s.stack.Count(method) >= before+4 || p.stdout.String() != ""
		})
		release()
		p.exits(0).says("Ready to run. Warnings: 0")
	}
}

func TestAnInterruptedCheckIsNoSuccess(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.stack.Inject(speztest.Fault{Method: "ExecuteStreamingSql", Stall: true})
	s.stack.Inject(speztest.Fault{Method: "StreamingRead", Stall: true})
	reads := func() int { return s.stack.Count("ExecuteStreamingSql") + s.stack.Count("StreamingRead") }
	for _, args := range [][]string{{"doctor"}, {"setup"}, {"setup", "--print"}, {"rewind", "--to", "now"}, {"run", "--once"}} {
		before := reads()
		p := s.start(args...)
		proctest.Eventually(t, "it has begun", func() bool { return reads() > before })
		_ = p.cmd.Process.Signal(syscall.SIGTERM)
		if out := p.exits(1).says("interrupted").stdout.String(); out != "" {
			t.Errorf("%s printed %s", args, out)
		}
	}
}

func TestSignalEndsAWaitForSettings(t *testing.T) {
	t.Parallel()
	c := newCLI(t)
	pipe := filepath.Join(c.dir, "spez.conf")
	if out, err := exec.Command(proctest.Need(t, "mkfifo"), pipe).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	p := c.start("run")
	w, err := os.OpenFile(pipe, os.O_WRONLY, 0) // returns once spez has opened it too
	if err != nil {
		t.Fatal(err)
	}
	defer w.Close()
	p.stop()
}

func TestDoctorAdvisesGrantsToADatabaseRole(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.stack.Inject(speztest.ReadOnly(s.stack.Database))
	report := s.fails(1, "doctor", "--database-role", "capture").stdout.String()
	wantFindings(t, report, "problem: state|GRANT|capture|spez setup --print")
	wantNone(t, report, "databaseUser")
}
