package main

import (
	"cmp"
	"context"
	"flag"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/spez/spez/internal/child"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// The tests run the command as a real process: this binary, with asCommand set.
const (
	asCommand = "SPEZ_TEST_AS_COMMAND"
	patience  = proctest.Patience
)

var releaseTests = flag.Bool("release", false, "run the slow tests of a release: upgrades, the image, alerts, the dashboard and the tutorial")

// releaseTest starts a parallel test that runs only with -release.
func releaseTest(t *testing.T) {
	t.Helper()
	if !*releaseTests {
		t.Skip("it is slow: pass -release")
	}
	t.Parallel()
}

// runningEmulator is the developer's own, read before any stack has overwritten the variable.
var runningEmulator = os.Getenv("SPANNER_EMULATOR_HOST")

func TestMain(m *testing.M) {
	// The demo's children inherit no variables, but it names them spez.
	if os.Getenv(asCommand) != "" || os.Args[0] == "spez" {
		main()
	}
	proctest.Overlap()
	os.Exit(m.Run())
}

// cli runs spez in an empty directory, with none of the developer's settings.
type cli struct {
	t     *testing.T
	dir   string
	env   []string
	stdin io.Reader
	// program is what to run, if not this binary.
	program string
}

// newCLI takes the variables of the processes, usually speztest's Environ.
// Whatever service they do not name, the metadata server included, is a
// listener that fails the test when it is called.
func newCLI(t *testing.T, environ ...string) cli {
	t.Helper()
	trap, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	wg.Go(func() {
		for conn, err := trap.Accept(); err == nil; conn, err = trap.Accept() {
			t.Error("spez called a service that the test did not give it")
			conn.Close()
		}
	})
	t.Cleanup(func() { trap.Close(); wg.Wait() })

	c := cli{t: t, dir: t.TempDir()}
	c.env = []string{asCommand + "=1", "PATH=" + os.Getenv("PATH"), "HOME=" + c.dir, "GORACE=atexit_sleep_ms=0"}
	for _, name := range []string{"SPANNER_EMULATOR_HOST", "PUBSUB_EMULATOR_HOST", "STORAGE_EMULATOR_HOST", "GCE_METADATA_HOST", "HTTPS_PROXY"} {
		c.env = append(c.env, name+"="+trap.Addr().String())
	}
	return c.with(environ...)
}

// emulatorEnviron lets a process that starts a stack of its own find the emulator as this one does.
// If that has to be fetched, this process does it.
func emulatorEnviron() []string {
	fetchEmulator()
	environ := []string{"SPANNER_EMULATOR_HOST=" + runningEmulator, "SPEZ_EMULATOR_URL=off"}
	if cache, err := os.UserCacheDir(); err == nil {
		environ = append(environ, "XDG_CACHE_HOME="+cache)
	}
	if home, err := os.UserHomeDir(); err == nil {
		environ = append(environ, "DOCKER_CONFIG="+cmp.Or(os.Getenv("DOCKER_CONFIG"), filepath.Join(home, ".docker")))
	}
	for _, name := range []string{"SPEZ_SPANNER_EMULATOR", "DOCKER_HOST"} {
		environ = append(environ, name+"="+os.Getenv(name))
	}
	return environ
}

var fetchEmulator = sync.OnceFunc(func() {
	if env, err := speztest.Start(context.Background(), speztest.Config{}); err == nil { // else the process says why
		_ = env.Close()
	}
})

// with returns a cli that also sets these variables.
func (c cli) with(environ ...string) cli {
	c.env = slices.Concat(c.env, environ)
	return c
}

// input returns a cli whose next process reads this text.
func (c cli) input(text string) cli {
	c.stdin = strings.NewReader(text)
	return c
}

// ok runs a command that must succeed, and returns its standard output.
func (c cli) ok(args ...string) string {
	c.t.Helper()
	return c.start(args...).exits(0).stdout.String()
}

// fails runs a command that must exit with code, and returns the ended process.
func (c cli) fails(code int, args ...string) *process {
	c.t.Helper()
	return c.start(args...).exits(code)
}

// process is a running spez. It does not outlive the test.
type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr child.Output
	done           <-chan struct{}
}

func (c cli) start(args ...string) *process {
	c.t.Helper()
	self, err := os.Executable()
	if err != nil {
		c.t.Fatal(err)
	}
	if len(args) > 0 && (args[0] == "dev" || args[0] == "demo") {
		c = c.with(emulatorEnviron()...)
	}
	p := &process{t: c.t, cmd: exec.Command(cmp.Or(c.program, self), args...)}
	p.stdout.Limit, p.stderr.Limit = 64<<20, 64<<20
	p.cmd.Dir, p.cmd.Env = c.dir, c.env
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = c.stdin, &p.stdout, &p.stderr
	started, err := child.Start(p.cmd)
	if err != nil {
		c.t.Fatal(err)
	}
	p.done = started.Done()
	c.t.Cleanup(p.kill)
	return p
}

func (p *process) String() string {
	return "spez " + strings.Join(p.cmd.Args[1:], " ") + "\nstdout:\n" + p.stdout.String() + "stderr:\n" + p.stderr.String()
}

// exits waits for the end, and checks the exit code.
func (p *process) exits(code int) *process {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(patience):
		p.t.Fatalf("still running: %v", p)
	}
	if got := p.cmd.ProcessState.ExitCode(); got != code {
		p.t.Fatalf("exit code %d, want %d: %v", got, code, p)
	}
	return p
}

// stop sends SIGTERM, which must end the process cleanly.
func (p *process) stop() *process {
	p.t.Helper()
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	return p.exits(0)
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
}

// says waits until the process has printed each text, on either stream.
func (p *process) says(texts ...string) *process {
	p.t.Helper()
	deadline := time.After(patience)
	for _, text := range texts {
		for ended := false; !strings.Contains(p.stdout.String()+p.stderr.String(), text); {
			if ended {
				p.t.Fatalf("never said %q: %v", text, p)
			}
			select {
			case <-p.done:
				ended = true
			case <-deadline:
				ended = true
			case <-time.After(10 * time.Millisecond):
			}
		}
	}
	return p
}
