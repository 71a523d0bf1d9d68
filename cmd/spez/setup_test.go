package main

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/speztest"
)

func TestSetupIsSafeToRace(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	c := s.with("SPEZ_DB_NAME=fresh", "SPEZ_STATE_DATABASE=positions", "SPEZ_CHANGE_STREAM=changes")
	c.fails(1, "setup").says("does not exist", "--sample")
	if n := s.stack.Count("CreateTopic"); n != 0 {
		t.Errorf("a refused setup created %d topics", n)
	}
	for _, p := range []*process{c.start("setup", "--sample"), c.start("setup", "--sample"), c.start("setup", "--sample")} {
		p.exits(0).says("databases/fresh", "databases/positions", "state tables in positions", "topics/Paints")
	}
	c.ok("run", "--once")

	// An account that may create nothing can still repeat it.
	for _, method := range []string{"CreateDatabase", "CreateTopic"} {
		s.stack.Inject(speztest.Fault{Method: method, Err: status.Error(codes.PermissionDenied, "denied")})
	}
	c.ok("setup")
	c.fails(1, "setup", "--state-database", "another").says("roles/spanner.databaseAdmin")
	c.fails(1, "setup", "--topic", "another").says("roles/pubsub.editor")
}

// gcloudCalls runs a script in a real shell, with a gcloud that only reports its
// arguments. Nothing else is on the PATH.
func gcloudCalls(t *testing.T, script string) (calls [][]string) {
	t.Helper()
	cmd := exec.Command("sh", "-euc", `gcloud() { printf '%s\037' "$@"; printf '\036'; }`+"\n"+script)
	cmd.Env, cmd.Stderr = []string{"PATH=" + t.TempDir(), "SPEZ_MEMBER=serviceAccount:spez"}, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v:\n%s", err, script)
	}
	for call := range strings.SplitSeq(strings.TrimSuffix(string(out), "\x1f\x1e"), "\x1f\x1e") {
		calls = append(calls, strings.Split(call, "\x1f"))
	}
	return calls
}

func TestPrintedDDLDoesWhatSetupDoes(t *testing.T) {
	t.Parallel()
	for d, table := range map[databasepb.DatabaseDialect]string{
		databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL: paintsDDL,
		databasepb.DatabaseDialect_POSTGRESQL:          `CREATE TABLE "Paints" (id bigint PRIMARY KEY, "Timestamp" spanner.commit_timestamp NOT NULL)`,
	} {
		env := speztest.New(t, speztest.Config{Dialect: d, DDL: []string{table}})
		c := newCLI(t, env.Environ()...).with("INSTANCE_NAME="+env.Instance, "DB_NAME="+env.Database, "TABLE_NAME=Paints", "PUBLISH_TO_PUBSUB=false")
		allow := env.Inject(speztest.ReadOnly(env.Database))
		script := c.ok("setup", "--print")
		allow()
		wantAll(t, script, "# CREATE INDEX") // the shard index is offered, and not run

		for _, call := range gcloudCalls(t, script) {
			if statements, ok := strings.CutPrefix(call[len(call)-1], "--ddl="); ok {
				wantNone(t, statements, "ALTER TABLE")
				if err := env.ApplyDDL(t.Context(), strings.Split(statements, ";")...); err != nil {
					t.Fatal(err)
				}
			}
		}
		c.ok("run", "--once")
	}
}

func TestPrintGivesTheLeastRoles(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	db, project := s.stack.Database, s.stack.Project
	for args, want := range map[string]string{
		"": "roles/spanner.databaseUser on " + db + ", roles/pubsub.publisher on projects/" + project + "/topics/Paints, " +
			"projects/" + project + "/roles/spezSchemaWriter on " + project,
		"--publish-to-pubsub=false --state-database positions": "roles/spanner.databaseReader on " + db + ", roles/spanner.databaseUser on positions",
		"--publish-to-pubsub=false --google-telemetry --db-name absent": "roles/spanner.databaseUser on absent, roles/telemetry.tracesWriter on " + project +
			", roles/telemetry.metricsWriter on " + project + ", roles/serviceusage.serviceUsageConsumer on " + project,
	} {
		var grants []string
		for _, call := range gcloudCalls(t, s.ok(append([]string{"setup", "--print"}, strings.Fields(args)...)...)) {
			if i := slices.Index(call, "add-iam-policy-binding"); i >= 0 && slices.Contains(call, "--member=serviceAccount:spez") {
				grants = append(grants, strings.TrimPrefix(call[len(call)-1], "--role=")+" on "+call[i+1])
			}
		}
		if got := strings.Join(grants, ", "); got != want {
			t.Errorf("%s:\n got %s\nwant %s", args, got, want)
		}
	}
}
