package main

import (
	"os"
	"path/filepath"
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/proctest"
)

func TestAnotherTopicNeedsSwitchSink(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.ok("setup", "--topic", "scratch")
	s.ok("run", "--once", "--topic", "scratch")
	s.paint("Paints", 1, 2)
	s.fails(1, "run", "--once").says("topics/scratch", "spez switch-sink")
	s.fails(1, "doctor").says("spez switch-sink")
	s.fails(1, "run", "--once", "--sink", "queue").says("queues/paints_queue")
	wantAll(t, s.ok("switch-sink"), "Paints now goes to projects/"+s.stack.Project+"/topics/Paints")
	s.ok("run", "--once", "--sink", "pubsub")
	s.expect(1, 2)

	s.fails(2, "status", "--sink", "carrier-pigeon").says("pubsub, queue")
	s.fails(2, "status", "--sink", "pubsub", "--publish-to-pubsub=false").says("keep one")
}

func TestLongStatusShowsGapsAndTablesThatAreNotCaptured(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newShop(t)
	s.cli = s.with("SPEZ_CHANGE_STREAM=changes")
	s.setUp().ok("run", "--once")
	if state := s.status("--table-name", "Paints,Absent").Tables[1].State; state != "not started" {
		t.Errorf("a table that does not exist is %q", state)
	}
	ddl := func(statement string) {
		if err := s.stack.ApplyDDL(t.Context(), statement); err != nil {
			t.Fatal(err)
		}
	}
	ddl("ALTER CHANGE STREAM changes DROP FOR ALL")
	s.paint("Paints", 1, 1)
	ddl("ALTER CHANGE STREAM changes SET FOR Paints")
	s.fails(1, "run", "--once").says("may have missed changes to Paints", "spez gaps resend")
	wantAll(t, s.ok("status"), "incomplete", "did not watch it", "spez gaps resend")
	s.fails(2, "gaps", "resend").says("--all")
	wantAll(t, s.ok("gaps", "resend", "--all"), "sent again: 1")
	s.ok("run", "--once")
	s.expect(1)
	wantNone(t, s.ok("status"), "incomplete")
}

func TestLongResendFlagsOnlyLeaveOutMore(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for _, conf := range []string{
		"spez { excludeColumns = [Color] }",
		"spez { tables { Paints { excludeColumns = [Color] } } }",
		"spez { tables { Paints { includeColumns = [Name, Score] } } }",
	} {
		s := newShop(t, "ALTER TABLE Paints ADD COLUMN Score BYTES(MAX)")
		path := filepath.Join(t.TempDir(), "spez.conf")
		if err := os.WriteFile(path, []byte(conf), 0o600); err != nil {
			t.Fatal(err)
		}
		s.setUp("--config", path)
		for id := range 2 {
			s.apply(spanner.Insert("Paints", []string{"ID", "Color", "Name", "Score", "Timestamp"}, []any{id, "secret", "public", tooLargeInJSON, spanner.CommitTimestamp}))
		}
		s.fails(1, "run", "--once", "--config", path).says("rejected")
		// A feed that only the first release has run remembers nothing of its columns.
		s.apply(spanner.Delete("Paints", spanner.Key{1}), spanner.Delete("spez_tables", spanner.Key{"default", "paints"}))
		wantAll(t, s.ok("rejects", "resend", "--all", "--exclude-columns", "Score", "--config", path), "resent: 1", "nothing to send")
		s.expect(0)
		wantAll(t, string(s.received()[0].Data), "public")
		wantNone(t, string(s.received()[0].Data), "secret", "Score")
	}
}
