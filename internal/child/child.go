// Package child starts processes that do not outlive their parent.
package child

import (
	"bytes"
	"os/exec"
	"runtime"
	"sync"
	"time"
)

// Process is a started command.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
}

// Start starts cmd. On Linux the process dies with this one, even by kill -9,
// and does not get the terminal's Ctrl-C. Elsewhere only Kill ends it.
func Start(cmd *exec.Cmd) (*Process, error) {
	p := &Process{cmd: cmd, done: make(chan struct{})}
	tieToParent(cmd)
	cmd.WaitDelay = 5 * time.Second // a grandchild may hold the pipes open
	started := make(chan error)
	go func() {
		// Linux ties the child to the thread that started it, so keep that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.done)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // the outcome is in cmd.ProcessState
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// Done is closed once the process has ended and its output is complete.
func (p *Process) Done() <-chan struct{} { return p.done }

// Kill ends the process at once, and waits until it is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // fails only if it has ended already
	<-p.done
}

// Output keeps the end of what a process prints, and can be read meanwhile.
type Output struct {
	// Limit is how many bytes to keep at least. Up to twice that are held.
	Limit int

	mu  sync.Mutex
	buf bytes.Buffer
}

// Write implements [io.Writer].
func (o *Output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.buf.Write(p)
	if o.buf.Len() > 2*o.Limit {
		o.buf.Next(o.buf.Len() - o.Limit)
	}
	return len(p), nil
}

// String returns what has been kept.
func (o *Output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.String()
}
