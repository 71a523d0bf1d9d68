package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// standIns replaces gcloud with a function that reports its arguments, and lists
// the source that it is given. It refuses an account or a custom role the first
// time that one is used, as IAM may while they are new.
const standIns = `sleep() { :; }
gcloud() {
	case "$*" in
	"iam "*" create "*) new=yes ;;
	*" describe "*) echo something; return ;;
	*add-iam-policy-binding*) if [ "${new:-}" ]; then new=; return 1; fi ;;
	esac
	for word; do
		case $word in --source=*) word="--source=$(ls "${word#*=}")" ;; esac
		printf '%s\037' "$word"
	done
	printf '\036'
}
`

// gcloudCalls runs a script in a real shell, in a repository that has a
// Dockerfile, and returns the calls of gcloud that succeeded.
func gcloudCalls(t *testing.T, script string) (calls [][]string) {
	t.Helper()
	dir, tools := t.TempDir(), t.TempDir() // the real gcloud must not be on the PATH
	if strings.Contains(script, "run deploy") {
		for _, tool := range []string{"git", "ls", "mktemp", "rm", "tar"} {
			if err := os.Symlink(proctest.Need(t, tool), filepath.Join(tools, tool)); err != nil {
				t.Fatal(err)
			}
		}
		script = `git init -q; :>Dockerfile; :>go.mod; git add .; git -c user.name=test -c user.email=test commit -qm test; :>key.json` + "\n" + script
	}
	cmd := exec.Command("sh", "-euc", standIns+script)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	cmd.Env = []string{"PATH=" + tools, "TMPDIR=" + t.TempDir(), "SPEZ_MEMBER=serviceAccount:spez", "SPEZ_ARCHIVER_MEMBER=serviceAccount:archiver"}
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
			"roles/pubsub.viewer on projects/" + project + "/topics/Paints, " +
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

func TestPrintedScriptSuitsANewProject(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	script := s.ok("setup", "--print", "--function", "archiver", "--subscription", "rolling", "--bucket-name", "shop-archive", "--bucket-region", "us-east1",
		"--state-database", "projects/elsewhere/instances/i/databases/positions", "--google-telemetry")
	wantAll(t, script, "512 KB")

	var enabled, made []string
	for _, call := range gcloudCalls(t, script) {
		line := strings.Join(call, " ")
		project := s.stack.Project
		if strings.Contains(line, "--project=elsewhere") {
			project = "elsewhere"
		}
		if call[0] == "services" {
			for _, api := range call[2:] {
				enabled = append(enabled, project+" "+strings.TrimSuffix(api, ".googleapis.com"))
			}
			continue
		}
		if api := strings.Replace(call[0], "projects", "cloudresourcemanager", 1); !slices.Contains(enabled, project+" "+api) {
			t.Errorf("its API is not enabled: %s", line)
		}
		// Without the flag gcloud refuses a policy that has any condition. For Pub/Sub it has no such flag.
		if slices.Contains(call, "add-iam-policy-binding") && slices.Contains(call, "--condition=None") == (call[0] == "pubsub") {
			t.Errorf("--condition is wrong in: %s", line)
		}
		if slices.Contains(call, "create") && slices.Contains(made, line) {
			t.Errorf("this fails the second time: %s", line)
		}
		made = append(made, line)
	}
	for _, api := range []string{"cloudbuild", "artifactregistry", "telemetry"} {
		wantAll(t, strings.Join(enabled, ","), s.stack.Project+" "+api)
	}
	// gcloud refuses a function's source if it has a Dockerfile, and a stray key must not be uploaded.
	wantAll(t, strings.Join(made, "\n"), " --source=go.mod --", "--role=roles/run.builder", "--build-service-account=")
}

// privilegesUsed returns what fine-grained access control asks of a request, each as "PRIVILEGE object".
func privilegesUsed(c speztest.Call) (used []string) {
	switch r := c.Request.(type) {
	case *spannerpb.ReadRequest:
		used = append(used, "SELECT "+r.GetTable())
	case *spannerpb.ExecuteSqlRequest:
		for _, m := range regexp.MustCompile(`(?:FROM|JOIN) ([\w.]+)(\(?)`).FindAllStringSubmatch(unquote(r.GetSql()), -1) {
			if m[2] != "" {
				used = append(used, "EXECUTE "+m[1])
			} else if !strings.HasPrefix(m[1], "information_schema.") {
				used = append(used, "SELECT "+m[1])
			}
		}
	case *spannerpb.CommitRequest:
		for _, m := range r.GetMutations() {
			for privilege, table := range map[string]string{
				"INSERT": m.GetInsert().GetTable() + m.GetInsertOrUpdate().GetTable() + m.GetReplace().GetTable(),
				"UPDATE": m.GetUpdate().GetTable() + m.GetInsertOrUpdate().GetTable(),
				"DELETE": m.GetDelete().GetTable() + m.GetReplace().GetTable(),
			} {
				if table != "" {
					used = append(used, privilege+" "+table)
				}
			}
		}
	}
	return used
}

var unquote = strings.NewReplacer("`", "", `"`, "").Replace

// The emulator enforces no grants, so this compares them with the requests.
func TestLongPrintedGrantsCoverEveryRequest(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for d, c := range map[databasepb.DatabaseDialect]struct {
		ddl  []string
		want []string
	}{
		databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL: {[]string{paintsDDL, "CREATE CHANGE STREAM Changes FOR Paints OPTIONS (value_capture_type = 'NEW_ROW')"}, []string{
			"CREATE ROLE `capture`", "GRANT SELECT ON TABLE `Paints` TO ROLE `capture`", "GRANT USAGE ON SCHEMA `jobs` TO ROLE `capture`",
			"GRANT SELECT ON CHANGE STREAM `Changes` TO ROLE `capture`", "GRANT EXECUTE ON TABLE FUNCTION `READ_Changes` TO ROLE `capture`"}},
		databasepb.DatabaseDialect_POSTGRESQL: {[]string{`CREATE TABLE "Paints" ("ID" bigint PRIMARY KEY, "Color" text, "Timestamp" spanner.commit_timestamp)`,
			`CREATE CHANGE STREAM changes FOR "Paints" WITH (value_capture_type = 'NEW_ROW')`}, []string{
			`CREATE ROLE "capture"`, `GRANT SELECT ON TABLE "Paints" TO "capture"`, `GRANT USAGE ON SCHEMA "jobs" TO "capture"`,
			`GRANT SELECT ON CHANGE STREAM "changes" TO "capture"`, `GRANT EXECUTE ON FUNCTION "spanner"."read_json_changes" TO "capture"`}},
	} {
		t.Run(d.String(), func(t *testing.T) {
			t.Parallel()
			env := speztest.New(t, speztest.Config{Dialect: d, DDL: c.ddl})
			// DDL, unlike a query, needs each name in the database's own case.
			s := &shop{stack: env, cli: newCLI(t, env.Environ()...).with("INSTANCE_NAME="+env.Instance, "DB_NAME="+env.Database, "TABLE_NAME=paints", "PUBLISH_TO_PUBSUB=false",
				"SPEZ_QUEUE=jobs.paints", "SPEZ_CHANGE_STREAM=CHANGES", "SPEZ_SNAPSHOT=true", "SPEZ_DATABASE_ROLE=capture", "SPEZ_CHECKPOINT_INTERVAL=100ms")}
			s.ok("setup")
			s.paint("Paints", 1, 2)
			script := s.ok("setup", "--print", "--bucket-name", "shop-archive")
			wantAll(t, script, c.want...)
			wantNone(t, script, "roles/spanner.databaseUser")
			wantNone(t, s.ok("setup", "--print", "--state-database", "positions"), "DELETE ON")

			granted := map[string]bool{}
			for _, m := range regexp.MustCompile(`GRANT (.*) ON (?:TABLE FUNCTION|FUNCTION|TABLE) (.*) TO `).FindAllStringSubmatch(unquote(script), -1) {
				for privilege := range strings.SplitSeq(m[1], ", ") {
					for object := range strings.SplitSeq(m[2], ", ") {
						granted[privilege+" "+object] = true
					}
				}
			}
			var used sync.Map
			env.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
				for _, use := range privilegesUsed(c) {
					if _, seen := used.LoadOrStore(use, true); !seen && !granted[use] {
						t.Errorf("%s is not granted", use)
					}
				}
				return false
			}})
			s.ok("run", "--once")
			s.ok("doctor")
			s.ok("status")
			s.ok("queue", "stats", "jobs.paints")
			s.ok("setup", "--bucket-name", "shop-archive")
			archiver := s.start("archive", "run", "--bucket-name", "shop-archive", "--roll-interval", "1s")
			proctest.Eventually(t, "the queue's receiver acknowledges", func() bool { _, ok := used.Load("DELETE jobs.paints"); return ok })
			archiver.stop()
		})
	}
}
