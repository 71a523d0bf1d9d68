package demo

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/spez/spez/internal/child"
)

// process is a running spez command.
type process struct {
	*child.Process
	cmd    *exec.Cmd
	output child.Output
	killed atomic.Bool
}

// environ is all that the children inherit, so no setting of the user's reaches them.
func (d *demo) environ() []string {
	return append(d.Env.Environ(), "SPEZ_INSTANCE_NAME="+d.Env.Instance, "SPEZ_DB_NAME="+d.Env.Database, "SPEZ_TABLE_NAME=Orders")
}

// hurried are the settings that let the demo end in seconds.
var hurried = []string{"SPEZ_POLL_RATE=100", "SPEZ_LEASE_DURATION=2s", "SPEZ_CHECKPOINT_INTERVAL=200ms", "SPEZ_ADMIN_ADDRESS=127.0.0.1:0"}

// start shows a command and starts it.
func (d *demo) start(args string) (*process, error) {
	d.say("$ spez %s", args)
	p := &process{cmd: exec.Command(d.Program, strings.Fields(args)...), output: child.Output{Limit: 16 << 10}}
	p.cmd.Args[0], p.cmd.Dir, p.cmd.Env = "spez", d.dir, slices.Concat(d.environ(), hurried, d.more)
	p.cmd.Stdout, p.cmd.Stderr = &p.output, &p.output
	var err error
	p.Process, err = child.Start(p.cmd)
	return p, err
}

// run runs a command to its end.
func (d *demo) run(ctx context.Context, args string) error {
	p, err := d.start(args)
	if err != nil {
		return err
	}
	if p.wait(ctx); !p.cmd.ProcessState.Success() {
		return p.failure()
	}
	return nil
}

// serve starts a command that should run until it is killed.
func (d *demo) serve(ctx context.Context, args string) (*process, error) {
	p, err := d.start(args)
	if err != nil {
		return nil, err
	}
	d.background(ctx, func(ctx context.Context) error {
		if p.wait(ctx); !p.killed.Load() {
			return p.failure()
		}
		return nil
	})
	return p, nil
}

func (p *process) wait(ctx context.Context) {
	select {
	case <-p.Done():
	case <-ctx.Done():
		p.kill()
	}
}

func (p *process) kill() {
	p.killed.Store(true)
	p.Kill()
}

func (p *process) failure() error {
	return fmt.Errorf("`%s` ended with %v:\n%s", strings.Join(p.cmd.Args, " "), p.cmd.ProcessState, p.output.String())
}

var loggedURL = regexp.MustCompile(`http://127\.0\.0\.1:\d+/?`)

func (p *process) statusPage() string { return loggedURL.FindString(p.output.String()) }
