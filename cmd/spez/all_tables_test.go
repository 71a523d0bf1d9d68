package main

import (
	"strings"
	"testing"
)

func TestAllTables(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.cli = s.with("SPEZ_TABLE_NAME=*")
	s.fails(2, "run").says("needs one topic for all tables")
	s.fails(2, "run", "--sink=queue").says("needs one queue for all tables")
	s.cli = s.with("SPEZ_TOPIC=Paints")
	s.fails(2, "run").says("needs a change stream")
	s.cli = s.with("SPEZ_CHANGE_STREAM=changes", "SPEZ_SNAPSHOT=true")
	s.fails(2, "run", "--exclude-columns=Color").says("in the tables block")
	wantAll(t, s.ok("setup", "--print", "--database-role=reader"), "FOR ALL", "GRANT SELECT ON TABLE `Paints`")
	s.setUp()
	wantAll(t, s.ok("doctor"), "Ready to run")
	wantAll(t, s.ok("status"), "not started")
	s.paint("Paints", 1, 1)
	replica := s.start("run", "--admin-address", "127.0.0.1:0")
	s.ok("wait")
	if err := s.stack.ApplyDDL(t.Context(), strings.Replace(paintsDDL, "Paints", "Inks", 1)); err != nil {
		t.Fatal(err)
	}
	s.paint("Inks", 2, 2)
	s.ok("wait")
	wantAll(t, s.ok("status"), "Inks", "Paints")
	wantAll(t, s.ok("schema"), `"name": "Inks"`, `"name": "Paints"`)
	wantNone(t, s.ok("schema"), "spez_units")
	wantAll(t, fetch(t, replica.adminURL()+"/metrics"), `spez_table="Inks"`)
}
