package main

import (
	"context"
	"fmt"
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/consumer"
)

func TestOldValuesReachEveryReader(t *testing.T) {
	t.Parallel()
	s := newShop(t, "CREATE CHANGE STREAM changes FOR Paints")
	s.cli = s.with("SPEZ_OLD_VALUES=true", "SPEZ_EXCLUDE_COLUMNS=Timestamp", "SPEZ_BUCKET_NAME=gs://archive", "SPEZ_SUBSCRIPTION=archive")
	s.fails(2, "run").says("old values need a change stream")
	s.cli = s.with("SPEZ_CHANGE_STREAM=changes")
	s.setUp()
	tail := s.start("tail", "--limit=2").says("waiting for events")
	s.apply(spanner.Insert("Paints", []string{"ID", "Color", "Name", "Timestamp"}, []any{1, "red", "a", spanner.CommitTimestamp}))
	s.apply(spanner.Update("Paints", []string{"ID", "Name"}, []any{1, "b"}))
	s.fails(1, "wait", "--timeout=300ms").says("deadline")
	replica := s.start("run")
	s.ok("wait")
	const update = `"row":{"ID":1,"Color":"red","Name":"b"},"before":{"ID":1,"Color":"red","Name":"a"}}`
	wantAll(t, tail.exits(0).stdout.String(), `"before":null`, update)
	s.archiveAll("2")
	wantAll(t, s.ok("archive", "cat"), update)
	s.fails(1, "resend", "--table", "Paints", "--where", "Colour = 1").says("not a condition")
	wantAll(t, s.ok("resend", "--table", "Paints", "--where", "Color = 'red'"), "again: 1")
	s.ok("wait")
	s.awaitMessages(3)
	replica.stop()

	s.ok("setup", "--sink", "queue")
	s.ok("archive", "replay", "--queue", "Paints_queue")
	c, err := consumer.New(consumer.Config{Source: consumer.Queue(s.stack.Spanner, "Paints_queue")})
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithTimeout(t.Context(), patience)
	defer stop()
	var got string
	err = c.Run(ctx, func(_ context.Context, e *consumer.Event) error {
		var before struct{ Color, Name string }
		ok, err := e.DecodeBefore(&before)
		if got += fmt.Sprintln(e.Op, ok, before, e.Changed(), err); ok {
			stop()
		}
		return nil
	})
	if want := "insert false { } [] <nil>\nupdate true {red a} [Name] <nil>\n"; got != want || err != nil {
		t.Errorf("the consumer saw %q, and ended with %v", got, err)
	}
}
