// Package demo runs a small shop through every part of Spez, says what happens,
// and checks the outcome against the shop's own ledger.
package demo

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/speztest"
)

// Config describes a run. All but Keep are required.
type Config struct {
	// Env is a local stack with an empty GoogleSQL database.
	Env *speztest.Env
	// Program is the spez binary. The pollers are real processes, so that one can crash.
	Program string
	Out     io.Writer
	// Keep goes on after the tally, until the context ends.
	Keep bool
}

// patience bounds each wait. It is met only if something is broken.
const patience = time.Minute

// quiet is for the parts that run in this process: the story tells of the
// failures that it stages, and any other ends the run.
var quiet = slog.New(slog.DiscardHandler)

type demo struct {
	Config
	dir  string   // empty, so that the children find no spez.conf
	more []string // further variables for the children
	fail context.CancelCauseFunc
	wg   sync.WaitGroup

	shop             *shop
	scan             *process
	scanned, changes *eventLog
	checks           []func(context.Context) (check, error)
}

// Run plays the demo. It returns [ErrTally] if the outcome is wrong.
func Run(ctx context.Context, cfg Config) error {
	dir, err := os.MkdirTemp("", "spez-demo")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	d := &demo{Config: cfg, dir: dir, shop: &shop{client: cfg.Env.Spanner}}
	ctx, d.fail = context.WithCancelCause(ctx)
	defer d.wg.Wait()
	defer d.fail(nil)

	fmt.Fprintln(d.Out, "A small shop, on a local Spanner, Pub/Sub and Cloud Storage.")
	for i, act := range []struct {
		title string
		play  func(context.Context) error
	}{
		{"Scan a table to Pub/Sub", d.scanTable},
		{"Crash the poller", d.crash},
		{"Queue work in the same transaction as an order", d.takePayments},
		{"Follow a change stream into a queue, starting with a snapshot", d.followStream},
		{"Archive the events in Cloud Storage", d.archive},
		{"Send whole documents, joined across tables", d.sendDocuments},
		{"Tally", d.tally},
	} {
		fmt.Fprintf(d.Out, "\n%d. %s\n", i+1, act.title)
		if err := act.play(ctx); err != nil {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			return err
		}
	}
	if d.Keep {
		return d.keep(ctx)
	}
	return nil
}

func (d *demo) say(format string, args ...any) { fmt.Fprintf(d.Out, "   "+format+"\n", args...) }

// background runs f until the demo ends. If f fails, so does the demo.
func (d *demo) background(ctx context.Context, f func(context.Context) error) {
	d.wg.Go(func() {
		if err := f(ctx); err != nil {
			d.fail(err)
		}
	})
}

// await waits for done to hold. It gives up without an error, and leaves it to
// the tally to say what is missing.
func (d *demo) await(ctx context.Context, what string, done func() bool) error {
	for deadline := time.Now().Add(patience); !done(); {
		if time.Now().After(deadline) {
			d.say("Gave up waiting for %s.", what)
			return nil
		}
		if err := gax.Sleep(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}
