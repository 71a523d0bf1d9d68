// Package proctest runs real child processes for tests whose point is a crash.
//
// A child is either any program, given to [Start], or a function of the test
// binary itself, given to [Main] and started by [StartChild].
package proctest

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spez/spez/internal/child"
)

const (
	childVar = "PROCTEST_CHILD"
	// Patience bounds every wait. It only matters to a test that is failing.
	Patience = 3 * time.Minute
)

// Children holds, by name, the functions that a test binary can run as a process.
// The context ends at SIGTERM or SIGINT. An error makes the exit code 1.
type Children map[string]func(ctx context.Context, args []string) error

// Main is the body of a TestMain: it runs the tests, or in a process started by
// [StartChild] the named function.
func Main(m *testing.M, children Children) {
	name, isChild := os.LookupEnv(childVar)
	if !isChild {
		Overlap()
		os.Exit(m.Run())
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	err := fmt.Errorf("no child %q was given to proctest.Main", name)
	if run := children[name]; run != nil {
		err = run(ctx, os.Args[1:])
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Overlap lets three times as many tests run at once as there are cores, unless
// -parallel says otherwise. They spend most of their time waiting for servers and leases.
func Overlap() {
	_ = flag.Set("test.parallel", strconv.Itoa(3*runtime.GOMAXPROCS(0))) // the flag exists once TestMain runs
}

// Long skips a test that takes several seconds of CPU, unless -run asks for it.
// The test fails unless its name begins with TestLong, which is how CI finds it.
func Long(t *testing.T) {
	t.Helper()
	if !strings.HasPrefix(t.Name(), "TestLong") {
		t.Fatal("the name of a long test must begin with TestLong, or CI will not run it")
	}
	if flag.Lookup("test.run").Value.String() == "" {
		t.Skip("a long test: run it with -run '^TestLong'")
	}
}

// Process is a running child. It is killed when the test ends, and if the test
// has failed, the end of its output is logged.
type Process struct {
	t              testing.TB
	cmd            *exec.Cmd
	child          *child.Process
	stdout, stderr child.Output
}

// StartChild runs a function given to [Main] in a new process, with env added to
// the environment.
func StartChild(t testing.TB, env []string, name string, args ...string) *Process {
	t.Helper()
	if _, isChild := os.LookupEnv(childVar); isChild {
		t.Fatal("the package's TestMain must call proctest.Main")
	}
	self, err := os.Executable()
	Must(t, err)
	return Start(t, append([]string{childVar + "=" + name}, env...), self, args...)
}

// Start runs a program in an empty directory, with env added to the environment.
func Start(t testing.TB, env []string, program string, args ...string) *Process {
	t.Helper()
	cmd := exec.Command(program, args...) //nolint:noctx // The test's cleanup ends it.
	cmd.Dir = t.TempDir()
	cmd.Env = append(append(os.Environ(), "GORACE=atexit_sleep_ms=0 halt_on_error=1"), env...)
	p := &Process{t: t, cmd: cmd}
	p.stdout.Limit, p.stderr.Limit = 256<<20, 16<<20
	cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	var err error
	p.child, err = child.Start(cmd)
	Must(t, err)
	t.Cleanup(func() {
		p.Kill()
		if strings.Contains(p.Stderr(), "WARNING: DATA RACE") {
			t.Errorf("process %d had a data race", p.PID())
		}
		if log := p.Stderr(); t.Failed() {
			t.Logf("process %d %q (%s):\n%s", p.PID(), args, cmd.ProcessState, log[max(0, len(log)-6000):])
		}
	})
	return p
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Stdout returns what the process has printed so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns what the process has logged so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Done is closed once the process has ended.
func (p *Process) Done() <-chan struct{} { return p.child.Done() }

// Kill is kill -9. It returns once the process is gone.
func (p *Process) Kill() { p.child.Kill() }

// Stop sends SIGTERM, waits for the process to end, and returns its exit code.
func (p *Process) Stop() int {
	p.t.Helper()
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // if it has ended, the code tells how
	return p.Wait()
}

// Wait waits for the process to end, and returns its exit code: -1 if a signal ended it.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.Done():
	case <-time.After(Patience):
		p.t.Fatalf("process %d has not ended after %v", p.PID(), Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Await waits until text appears on the process's stdout or stderr.
func (p *Process) Await(text string) {
	p.t.Helper()
	Eventually(p.t, fmt.Sprintf("process %d prints %q", p.PID(), text), func() bool {
		p.t.Helper()
		ended := false
		select {
		case <-p.Done():
			ended = true
		default:
		}
		found := strings.Contains(p.Stdout(), text) || strings.Contains(p.Stderr(), text)
		if ended && !found {
			p.t.Fatalf("process %d ended without printing %q", p.PID(), text)
		}
		return found
	})
}

// Eventually waits until cond holds, and fails the test if it never does.
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !cond(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up after %v waiting until %s", Patience, what)
		}
		time.Sleep(pause)
	}
}

// FreePort returns a port on 127.0.0.1 for a child that cannot choose its own.
func FreePort(t testing.TB) string {
	t.Helper()
	port, err := child.FreePort(t.Context())
	Must(t, err)
	return port
}

// OpenDir returns a folder that any user may write, as the test's own is closed to others. It ends with the test.
func OpenDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "spez-server")
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	Must(t, os.Chmod(dir, 0o777))
	return dir
}

// Unprivileged returns the command of a server that refuses to run as root. It gets the signal if this process dies.
func Unprivileged(signal string, args ...string) *exec.Cmd {
	if os.Geteuid() == 0 {
		asNobody := []string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=" + signal}
		args = append(asNobody, args...)
	}
	return exec.Command(args[0], args[1:]...)
}

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Need returns the path of an optional tool: a program on PATH, or a file given
// by its absolute path. Without it the test is skipped, or fails if CI is set.
func Need(t testing.TB, tool string) string {
	t.Helper()
	path, err := exec.LookPath(tool)
	if err != nil && filepath.IsAbs(tool) {
		path = tool
		_, err = os.Stat(tool)
	}
	if err != nil && os.Getenv("CI") != "" {
		t.Fatalf("this test needs %s: %v", tool, err)
	} else if err != nil {
		t.Skipf("this test needs %s: %v", tool, err)
	}
	return path
}
