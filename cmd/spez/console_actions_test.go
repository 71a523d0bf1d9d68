package main

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/cmd/spez/internal/browsertest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
)

// desk is an operator's browser, before a shop that has the feed billing and the queue jobs.
type desk struct {
	*shop
	*browsertest.Tab
	t       *testing.T
	jobs    *queue.Queue
	console *process
}

func TestLongAnOperatorActsInTheConsole(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	d := &desk{shop: newShop(t, notesDDL), t: t}
	d.cli = d.with("SPEZ_FEED_NAME=billing", "SPEZ_TABLE_NAME=Notes", "SPEZ_ADMIN_ADDRESS=127.0.0.1:0",
		"SPEZ_CHECKPOINT_INTERVAL=300ms", "SPEZ_POLL_RATE=300", `SPEZ_ATTRIBUTE_COLUMNS=Text`)
	d.ok("setup")
	d.subscribe("Notes")
	for _, id := range []string{markup, "mended", "gone", "newest"} {
		d.write(id, tooLong)
	}
	d.fillQueue()
	readOnly := d.start("run")
	d.console = d.with("SPEZ_ADMIN_TOKEN=" + adminToken).start("console")
	d.Tab = browsertest.Open(t, readOnly.adminURL()+"#rejects=billing")
	d.Shows("4 rejected rows", "only once adminToken is set", "spez rejects list --feed-name billing")

	d.signIn()
	d.actOnSingleJobs()
	d.purgeOnlyWhatWasConfirmed()
	d.retryABlockedJob()
	d.pauseBoth()
	d.findRejects()
	d.resendRejects()
	d.dismissOnlyWhatWasConfirmed()
	d.press("Resumed.", "Resume queue")
	d.press("Resumed.", "Resume feed")
	d.write("newest", "short")
	d.write(markup, "short")
	d.Go(d.console.adminURL() + "#feed=billing&table=Notes")
	d.press("The resync has begun.", "Resync", "Resync")
	d.Shows("because an operator asked for it")
	// Jobs that have been due for a minute are a problem, and this test may take that long.
	receiver, err := d.jobs.NewReceiver(queue.ReceiverConfig{Once: true})
	check(t, err)
	check(t, receiver.Run(t.Context(), func(context.Context, *queue.Delivery) error { return nil }))
	d.Use("‹ Overview")
	d.Shows("Healthy", "Notes running")

	for _, verb := range []string{"redrive", "retry", "cancel", "purge", "pause", "resume", "resend", "dismiss"} {
		d.console.says("action=" + verb)
	}
	d.Use("Sign out")
	wantNone(t, d.console.stop().stderr.String(), adminToken, "declined")
	d.Use("Sign in")
	d.Type(adminToken + "\r")
	d.Shows("the token could not be checked")
}

// tooLong has a row rejected, since no attribute can hold it.
var tooLong = strings.Repeat("x", 2000)

func (d *desk) write(id, text string) {
	row := map[string]any{"ID": id, "Text": text, "Timestamp": spanner.CommitTimestamp}
	d.apply(spanner.InsertOrUpdateMap("Notes", row))
}

// kill makes dead letters of some messages, and of all that are due.
func (d *desk) kill(messages ...queue.Message) {
	check(d.t, d.jobs.Send(d.t.Context(), messages...))
	r, err := d.jobs.NewReceiver(queue.ReceiverConfig{Once: true})
	check(d.t, err)
	check(d.t, r.Run(d.t.Context(), func(context.Context, *queue.Delivery) error {
		return queue.Permanent(errors.New("declined " + markup))
	}))
}

func (d *desk) fillQueue() {
	ctx := d.t.Context()
	check(d.t, queue.Create(ctx, d.stack.Admin, d.stack.Spanner, "jobs"))
	var err error
	d.jobs, err = queue.New(queue.Config{Client: d.stack.Spanner, Name: "jobs", Logger: slog.New(slog.DiscardHandler)})
	check(d.t, err)
	d.kill(queue.Message{Key: "dead " + markup, Payload: []byte(markup + "\u202e")},
		queue.Message{Key: "dead too", Payload: []byte{0xff}},
		queue.Message{Key: "later 1", Delay: time.Hour},
		queue.Message{Key: "later 2", Delay: time.Hour})
	check(d.t, d.jobs.Schedule(ctx, queue.Schedule{Key: "tick " + markup, Cron: "@yearly"}))
}

// after does something, and waits for the page to say what came of it. The keyboard's focus must not be lost.
func (d *desk) after(result string, do func()) {
	d.t.Helper()
	d.Eval(`toast([])`)
	do()
	d.Until("the page says "+result, func() bool {
		return strings.Contains(d.Eval(`document.querySelector("#toast").innerText`), result)
	})
	if d.Eval(`Boolean(document.activeElement.closest("main"))`) != "true" {
		d.t.Errorf("after %q, the focus is on %s", result, d.Eval("document.activeElement.nodeName"))
	}
}

func (d *desk) press(result string, controls ...string) {
	d.t.Helper()
	d.after(result, func() {
		for _, control := range controls {
			d.Use(control)
		}
	})
}

// search replaces the text in the search field.
func (d *desk) search(text string) {
	d.Eval(`(e => (e.focus(), e.select()))(document.querySelector("main input"))`)
	d.Type(text)
}

func (d *desk) signIn() {
	url := d.console.adminURL()
	d.Go(url + "#queue=jobs")
	page := d.Shows("Dead 2", "Delayed 2", "@yearly", "Sign in to see messages")
	if !regexp.MustCompile(`1 Jan 20\d\d, 09:00:00 GMT\+9`).MatchString(page) {
		d.t.Errorf("the next tick lacks its date or its zone: %s", page)
	}
	for _, path := range []string{"status.json", "api/view?feed=billing&table=Notes", "api/schedules?queue=jobs"} {
		wantNone(d.t, fetch(d.t, url+path), "s3cret", "mended")
	}
	d.Use("Sign in")
	d.Type("wrong\r")
	d.Shows("not accepted")
	d.Eval(`document.querySelector("dialog input").select()`)
	d.Type(adminToken + "\r")
}

func (d *desk) actOnSingleJobs() {
	ctx := d.t.Context()
	d.Use("dead " + markup[:4])
	d.Shows("Payload "+markup+`\u{202e}`, "declined "+markup, "tick "+markup)
	looksRight(d.t, d.Tab, "queue")
	d.Use("Purge")
	d.Use("Go back")
	d.after("Redrove 1 dead letter.", func() { d.DoubleClick("Redrive") })

	d.search(" later 1 ")
	d.Until("a pasted key finds its job", func() bool {
		return d.Eval(`[...document.querySelectorAll("summary code")].map(e => e.innerText)`) == "later 1"
	})
	d.press("The message is due now.", "Retry")

	// Another job takes the key while the question is open.
	d.Go(d.console.adminURL() + "#queue=jobs&state=delayed")
	d.Use("later 2")
	d.Use("Cancel")
	_, err := d.jobs.Cancel(ctx, "later 2")
	check(d.t, errors.Join(err, d.jobs.Send(ctx, queue.Message{Key: "later 2", Delay: time.Hour, Payload: []byte("new")})))
	d.Shows("Payload new")
	d.press("Nothing was changed", "Cancel the")
	d.press("The message is cancelled.", "Cancel", "Cancel the")
	if stats, err := d.jobs.Stats(ctx); err != nil || stats.Due != 2 || stats.Delayed != 0 || stats.Dead != 1 {
		d.t.Errorf("the queue has %+v: %v", stats, err)
	}
}

func (d *desk) purgeOnlyWhatWasConfirmed() {
	d.Use("Dead")
	d.Use("Purge all")
	d.Shows("Purge 1 dead letter?")
	d.kill(queue.Message{Key: "unseen"})
	d.Shows("Dead 4")
	d.press("Purged 1 dead letter.", "Purge")
	d.Shows("Dead 3", "unseen")
	d.press("Redrove 3 dead letters.", "Redrive all", "Redrive")
}

// The queue's name is longer than a table's may be.
func (d *desk) retryABlockedJob() {
	const name = longName + "_queue"
	ctx := d.t.Context()
	check(d.t, queue.Create(ctx, d.stack.Admin, d.stack.Spanner, name))
	q, err := queue.New(queue.Config{Client: d.stack.Spanner, Name: name})
	check(d.t, err)
	check(d.t, q.Send(ctx,
		queue.Message{Key: "ahead", Group: "g", Delay: time.Hour},
		queue.Message{Key: "behind", Group: "g", Delay: time.Hour}))
	d.Use("‹ Overview")
	d.Use(name)
	d.press(`"ahead"`, "behind", "Retry")
	if job, err := q.Get(ctx, "behind"); err != nil || job.State != queue.StateDelayed {
		d.t.Errorf("the job is %s: %v", job.State, err)
	}
}

func (d *desk) pauseBoth() {
	d.Go(d.console.adminURL() + "#queue=jobs")
	d.Shows("‹ Overview jobs active")
	d.press("The pause is stored.", "Pause queue", "Pause")
	d.Use("‹ Overview")
	d.press("The pause is stored.", "Pause feed", "Pause")
	for _, view := range []struct{ address, text string }{
		{"#queue=jobs", "Limits"}, {"#feed=billing&table=Notes", "Details"}, {"#", "Tables"}, {"#rejects=billing", "Reason"},
	} {
		d.Go(d.console.adminURL() + view.address)
		d.Shows(view.text, "paused Feed billing Nothing is sent. since", "paused Queue jobs Receivers take nothing. since")
	}
}

func (d *desk) findRejects() {
	d.Shows(markup, "mended")
	looksRight(d.t, d.Tab, "rejects")
	keys := d.Eval(`[...document.querySelectorAll("td:first-child")].map(e => e.innerText)`)
	if !regexp.MustCompile(`newest.*gone.*mended.*s3cret`).MatchString(keys) {
		d.t.Errorf("the rejected rows are not in order of time: %s", keys)
	}
	d.search(" MENDED ")
	wantNone(d.t, d.Shows("1 rejected row ", "mended"), "newest")
}

func (d *desk) resendRejects() {
	// The feed is paused, so only a resend sends. This write keeps its timestamp, and so stays the rejected version.
	d.apply(spanner.UpdateMap("Notes", map[string]any{"ID": "mended", "Text": "short"}),
		spanner.Delete("Notes", spanner.Key{"gone"}))
	d.after("Sent 1 row.", func() {
		d.Eval(`(b => (b.focus(), b.click(), b.click()))(document.querySelector("td button"))`)
	})
	if got := len(d.received()); got != 1 {
		d.t.Errorf("two presses of Resend have delivered %d events", got)
	}
	d.Go(d.console.adminURL() + "#rejects=billing")
	d.Shows("3 rejected rows")
	d.press("Cleared 1 row with nothing to send", "Resend all", "Resend")
	said := d.Eval(`document.querySelector("#toast").innerText`)
	wantAll(d.t, said, "Still rejected: 2 rows.", "newest", "of Notes: ")
	wantNone(d.t, said, "Sent")
	looksRight(d.t, d.Tab, "resent")
}

func (d *desk) dismissOnlyWhatWasConfirmed() {
	d.Use("Dismiss all")
	d.Shows("Dismiss 2 rejected rows?")
	// A backfill rejects rows that were committed long ago.
	d.apply(spanner.InsertMap("spez_rejects", map[string]any{
		"feed": "billing", "table_name": "notes", "event_id": "0", "row_key": []byte{}, "row_key_text": "ID=unseen",
		"committed_at": time.Unix(1, 0), "reason": "too large",
	}))
	d.Shows("3 rejected rows")
	d.press("Dismissed 2 rows.", "Dismiss")
	d.Shows("1 rejected row ", "ID=unseen")
	d.press("Dismissed 1 row.", "Dismiss all", "Dismiss")
	d.Shows("There are none")
}
