package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/google/go-cmp/cmp"
)

func TestPreviewAndDoctorTryTheSettings(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.paint("Paints", 1, 10)
	s.fails(2, "preview", "--filter", "row.ID = 1").says("the filter of table Paints is wrong at 1:8")
	s.fails(1, "preview", "--filter", "row.Colour == 'red'").says("at 1:4: the table has no column Colour")
	s.fails(2, "preview", "--hash-columns", "Name").says("SPEZ_HASH_KEY")
	s.cli = s.with("SPEZ_FILTER=10 / (row.ID - 1) < 2", "SPEZ_HASH_COLUMNS=ID")
	wantAll(t, s.ok("schema"), `"sqlType": "HMAC_SHA256"`)

	const key = "0123456789abcdef"
	want := s.with("SPEZ_HASH_KEY="+key).ok("preview", "--limit=1")
	wantAll(t, want, `"op":"upsert"`, `"ID":"f69cf4852626eee19b92af564b9413e44aa526cc9e726ab9b8972af1d3b39092"`) // printf 7 | openssl dgst -sha256 -hmac 0123456789abcdef
	file := filepath.Join(t.TempDir(), "key")
	s.cli = s.with("SPEZ_HASH_KEY_FILE=" + file)
	s.fails(2, "preview").says("hashKeyFile", "cannot be read")
	for _, content := range []string{key, "\ufeff" + key + "\r\n", "\xff\xfe" + strings.Join(strings.Split(key+"\n", ""), "\x00") + "\x00"} {
		if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := s.ok("preview", "Paints", "--limit=1"); got != want {
			t.Errorf("with a key file of %q: %s", content, got)
		}
	}
	s.setUp()
	wantAll(t, s.ok("doctor"), "note: Paints: of the first 10 rows, 4 would be sent, 5 dropped and 1 rejected", "some rows would be rejected: filter: at 1:4")
	s.expect()
	s.fails(1, "run", "--once").says("rejected")
	s.awaitMessages(4)
	wantAll(t, s.ok("status"), "filter: at 1:4")
}

func TestAnOutboxReachesTailTheArchiveAndAReplay(t *testing.T) {
	t.Parallel()
	s := newShop(t, "CREATE CHANGE STREAM changes FOR Paints")
	s.cli = s.with("SPEZ_CHANGE_STREAM=changes", "SPEZ_PAYLOAD_COLUMN=Name", "SPEZ_TOPIC_COLUMN=Color", "SPEZ_ATTRIBUTE_COLUMNS=ID", "SPEZ_ORDERING_COLUMNS=Color")
	s.fails(2, "setup").says("needs both topicColumn and topics")
	s.cli = s.with("SPEZ_TOPICS=red,Paints", "SPEZ_BUCKET_NAME=gs://archive")
	s.setUp()
	wantAll(t, s.ok("doctor"), "orders only each row's own changes")
	tail := s.start("tail", "--limit=3", "--topics=Paints").says("waiting for events")
	for id, row := range [][]any{{"Paints", "{not Avro"}, {"red", "b"}, {"green", "c"}, {"Paints", nil}, {"Paints", ""}, {"Paints", "last"}} {
		s.apply(spanner.Insert("Paints", []string{"ID", "Color", "Name", "Timestamp"}, []any{id, row[0], row[1], spanner.CommitTimestamp}))
	}
	s.apply(spanner.Delete("Paints", spanner.AllKeys()))
	s.fails(1, "run", "--once").says("rejected")
	wantAll(t, s.ok("status"), "column Color names none of the table's topics", "the value is NULL")
	wantAll(t, tail.exits(0).stdout.String(), `"attributes":{"ID":"0","spez_group":"`, `"spez_topic":"Paints"},"row":{"Name":"{not Avro"}}`)

	messages := func() (all []string) {
		for _, m := range s.received() {
			for _, name := range []string{"spez_txn_id", "spez_txn_record", "spez_txn_row"} { // the archive keeps none of these
				delete(m.Attributes, name)
			}
			attributes, _ := json.Marshal(m.Attributes)
			all = append(all, string(m.Data)+" "+m.OrderingKey+string(attributes))
		}
		s.got = nil
		return slices.Sorted(slices.Values(all))
	}
	sent := messages()
	wantAll(t, strings.Join(sent, "\n"), "{not Avro Paints/", `"spez_format":"raw"`, `"spez_version":"2"`)
	s.archiveAll("4")
	wantAll(t, s.ok("archive", "cat"), `"spez_topic":"red"},"row":{"Name":"b"}}`)
	wantAll(t, s.ok("archive", "replay"), "events sent: 4")
	if diff := cmp.Diff(sent, messages()); diff != "" || len(sent) != 3 {
		t.Errorf("%d messages, and after a replay:\n%s", len(sent), diff)
	}
}
