package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

func queueCLI(t *testing.T) (cli, *queue.Queue) {
	t.Helper()
	t.Parallel()
	env := speztest.New(t, speztest.Config{})
	c := newCLI(t, env.Environ()...).with("SPEZ_INSTANCE_NAME="+env.Instance, "SPEZ_DB_NAME="+env.Database)
	c.ok("queue", "create", "jobs")
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: "jobs"})
	if err != nil {
		t.Fatal(err)
	}
	return c, q
}

var queueTimes = regexp.MustCompile(`,"(sent_at|died_at|counted_at|oldest_due_seconds)":[^,}]+`)

func (c cli) printsUntimed(want string, args ...string) {
	c.t.Helper()
	if got := queueTimes.ReplaceAllString(c.ok(args...), ""); got != want {
		c.t.Errorf("spez %s printed:\n%swant:\n%s", strings.Join(args, " "), got, want)
	}
}

func TestQueueSendAndReceive(t *testing.T) {
	c, _ := queueCLI(t)
	const due = `{"key":"b","payload":"<é>","group":"g","attributes":{"x":"y"}}
{"key":"a","payload_base64":"AP8=","group":"g"}
{"key":"c","payload":""}
`
	c.input(due+`{"payload":"later","delay":"1h"}`).printsUntimed("messages sent: 4\n", "queue", "send", "jobs")
	c.printsUntimed("queue jobs is ready\n", "queue", "create", "jobs")
	c.printsUntimed(`{"name":"jobs","due":2,"delayed":1,"blocked":1,"in_flight":0,"dead":0}`+"\n", "queue", "stats", "jobs", "--json")
	c.printsUntimed(due, "queue", "receive", "jobs", "--once")

	receiver := c.start("queue", "receive", "jobs", "--poll-rate", "20")
	c.input(`{"payload":"live"}`).ok("queue", "send", "jobs")
	if out := receiver.says("live").stop().stdout.String(); strings.Count(out, "\n") != 1 {
		t.Errorf("the receiver printed:\n%s", out)
	}
	c.printsUntimed("due         0\ndelayed     1\nblocked     0\nin flight   0\ndead        0\noldest due  0s\n", "queue", "stats", "jobs")
	if ddl := c.ok("queue", "create", "other", "--print"); !strings.HasPrefix(ddl, "CREATE TABLE IF NOT EXISTS `other`") {
		t.Errorf("the DDL is:\n%s", ddl)
	}
	c.fails(1, "queue", "stats", "other").says("does not exist", "spez queue create")
}

func TestQueueSaysWhatWasSent(t *testing.T) {
	c, q := queueCLI(t)
	c.input("{\"payload\":\"a\"}\n\noops\n").fails(1, "queue", "send", "jobs").says("line 3: not a JSON object", "no message was sent")

	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	piped := c
	piped.stdin = r
	sender := piped.start("queue", "send", "jobs")
	fmt.Fprint(w, `{"key":"0","payload":""}`+"\n\n"+`{"key":"b","payload":""}`+"\n")
	proctest.Eventually(t, "the lines of a pipe that stays open are sent", func() bool {
		s, err := q.Stats(t.Context())
		return err == nil && s.Due == 2
	})
	fmt.Fprintln(w, `{"key":"b","payload":""}`)
	w.Close()
	sender.exits(1).says("already in the queue", "the 2 messages up to line 3 were sent")

	// The first line's key is taken, so the emulator is spared the rest of a full commit.
	var lines strings.Builder
	for i := range 1001 {
		fmt.Fprintf(&lines, `{"key":"%d","payload":""}`+"\n", i)
	}
	said := c.input(lines.String()).fails(1, "queue", "send", "jobs").says("lines 1 to ", "already in the queue", "no message was sent")
	wantNone(t, said.stderr.String(), "lines 1 to 1001")
	c.input(`{"key":"d","payload":""}`+"\n\n"+`{"key":"d","payload":""}`).fails(1, "queue", "send", "jobs").says("line 3 repeats the key of line 1", "no message was sent")
	c.fails(2, "queue", "send", "no-dashes").says("invalid queue name")
	c.fails(2, "queue", "stats").says("name one queue")
	c.fails(1, "queue", "receive", "missing").says("does not exist")
}

func TestQueueReceiveKeepsWhatItCannotPrint(t *testing.T) {
	c, q := queueCLI(t)
	if err := q.Send(t.Context(), queue.Message{}, queue.Message{}); err != nil {
		t.Fatal(err)
	}
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	r.Close()
	defer w.Close()
	self, _ := os.Executable()
	cmd := exec.CommandContext(t.Context(), self, "queue", "receive", "jobs", "--once")
	cmd.Dir, cmd.Env, cmd.Stdout = c.dir, c.env, w
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != 1 {
		t.Errorf("with a closed pipe: %v", err)
	}
	if s, err := q.Stats(t.Context()); err != nil || s.Due != 2 {
		t.Errorf("the queue has %+v, %v", s, err)
	}
}

func TestQueueDeadLetters(t *testing.T) {
	c, q := queueCLI(t)
	r, _ := q.NewReceiver(queue.ReceiverConfig{})
	sendErr := q.Send(t.Context(), queue.Message{Key: "a"}, queue.Message{Key: "b"}, queue.Message{Key: "c"})
	ds, claimErr := r.Claim(t.Context(), 3)
	if err := errors.Join(sendErr, claimErr, r.Nack(t.Context(), queue.Permanent(errors.New("declined")), ds...)); err != nil {
		t.Fatal(err)
	}
	c.fails(1, "queue", "purge", "jobs", "a", "unknown").says("dead letters purged: 1", "1 of the keys")
	c.printsUntimed("dead letters redriven: 1\n", "queue", "redrive", "jobs", "c")
	c.printsUntimed(`{"key":"b","payload":"","attempts":1,"last_error":"declined"}`+"\n", "queue", "dead", "jobs")
	c.fails(2, "queue", "purge", "jobs", "b", "--all").says("not both")
	for _, verb := range []string{"purge", "redrive"} {
		c.fails(2, "queue", verb, "jobs").says("--all")
		c.fails(1, "queue", verb, "jobs", "").says("1 of the keys")
	}
	c.start("queue", "purge", "jobs", "--all").exits(0).says("dead letters purged: 1")
	c.printsUntimed(`{"key":"c","payload":""}`+"\n", "queue", "receive", "jobs", "--once")
}
