package main

import (
	"fmt"
	"strings"
	"testing"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestLongSetupIsSafeToRace(t *testing.T) {
	proctest.Long(t)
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

func TestLongSetupCallsNoUnfitStreamReady(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	const whole = " OPTIONS (value_capture_type = 'NEW_ROW')"
	s := newShop(t, strings.Replace(paintsDDL, "Paints", "Inks", 1), "CREATE CHANGE STREAM other FOR Inks"+whole,
		"CREATE CHANGE STREAM fit FOR Paints(Color)")
	const fix = "ALTER CHANGE STREAM `other` SET FOR"
	wantNone(t, s.fails(1, "setup", "--change-stream", "other").says(fix, "Paints").stdout.String(), "ready: change stream")
	wantAll(t, s.ok("setup", "--print", "--change-stream", "other"), "# "+fix)
	s.ok("run", "--once") // the rest was made

	// Setup comes before switch-source, so the feed's tie to its old source is no fault.
	wantAll(t, s.ok("setup", "--change-stream", "fit"), "ready: change stream fit")
	wantAll(t, s.ok("setup", "--print", "--change-stream", "fresh", "--old-values"), "NEW_ROW_AND_OLD_VALUES")
}

func TestSetupReadsTheCatalogOnceForAllTables(t *testing.T) {
	t.Parallel()
	const n = 20
	var ddl, tables []string
	for i := range n {
		tables = append(tables, fmt.Sprint("Table", i))
		ddl = append(ddl, strings.Replace(paintsDDL, "Paints", tables[i], 1))
	}
	s := newShop(t, ddl...)
	wantNone(t, s.start("setup", "--print", "--table-name", strings.Join(tables, ",")).exits(0).stderr.String(), "incomplete")
	if got := s.stack.Count("ExecuteStreamingSql"); got >= 2*n {
		t.Errorf("%d queries for %d tables", got, n)
	}
}

func TestSetupNeedsTheDatabaseRoleOnlyIfItHasNoOtherRight(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.cli = s.with("SPEZ_DATABASE_ROLE=capture")
	refuse := func(role string) func() {
		return s.stack.Inject(speztest.Fault{Err: status.Error(codes.PermissionDenied, "denied"), Match: func(c speztest.Call) bool {
			r, ok := c.Request.(*spannerpb.CreateSessionRequest)
			return ok && c.Database == s.stack.Database && r.GetSession().GetCreatorRole() == role
		}})
	}
	// The role is made after the tables that it is granted.
	allow := refuse("capture")
	s.ok("setup")
	allow()

	refuse("")
	s.ok("setup", "--state-database", "positions")
}
