package speztest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/spez/spez/internal/child"
)

const (
	emulatorImage   = "gcr.io/cloud-spanner-emulator/emulator:" + emulatorVersion
	containerPrefix = "spez-emulator"
	// engineTimeout bounds a command of the engine's that fetches nothing.
	engineTimeout = time.Minute
)

var errNoEngine = errors.New("neither Docker nor Podman is installed")

// engine is the path of docker or podman, which take the same commands.
type engine string

// findEngine returns the first engine that answers, with the emulator's image at hand.
func findEngine(ctx context.Context) (engine, error) {
	err := errNoEngine
	for _, name := range []string{"docker", "podman"} {
		program, missing := exec.LookPath(name)
		if missing != nil {
			continue
		}
		g := engine(program)
		if err = g.run(ctx, "ps", "--quiet"); err != nil {
			err = fmt.Errorf("%s is not running: %w", name, err)
			continue
		}
		have := func() bool { return g.run(ctx, "image", "inspect", emulatorImage) == nil }
		return g, fetchOnce(ctx, have, func() error { return g.pull(ctx) })
	}
	return "", err
}

func (g engine) run(ctx context.Context, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, engineTimeout)
	defer cancel()
	if out, err := exec.CommandContext(ctx, string(g), args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %.300s", err, strings.TrimSpace(string(out)))
	}
	return nil
}

func (g engine) pull(ctx context.Context) error {
	say("Fetching Google's Spanner emulator, once, with `%s pull %s`", filepath.Base(string(g)), emulatorImage)
	cmd := exec.CommandContext(ctx, string(g), "pull", emulatorImage)
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("pull %s: %w", emulatorImage, err)
	}
	return nil
}

// startContainer runs the emulator in a container of its own, until the environment is closed.
//
// A container outlives a process that is killed. So each has a file of its name, which its
// process keeps locked, and a start removes those whose files are not.
func (e *Env) startContainer(ctx context.Context, flags []string) (string, error) {
	g, err := findEngine(ctx)
	if err != nil {
		return "", err
	}
	name := randomID(containerPrefix)
	file, err := cachePath(name)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return "", err
	}
	files, _ := filepath.Glob(filepath.Join(filepath.Dir(file), containerPrefix+"-*"))
	for _, other := range files {
		lock := flock.New(other)
		if abandoned, _ := lock.TryLock(); abandoned {
			g.remove(ctx, lock)
		}
	}
	lock := flock.New(file)
	if err := lock.Lock(); err != nil {
		return "", fmt.Errorf("lock %s: %w", file, err)
	}
	e.onClose(func() error { g.remove(context.WithoutCancel(ctx), lock); return nil })

	// The port is the same inside and outside, so that the emulator prints the one to use.
	port, err := child.FreePort(ctx)
	if err != nil {
		return "", err
	}
	args := []string{
		"run", "--rm", "--name", name, "--publish", "127.0.0.1:" + port + ":" + port,
		emulatorImage, "./" + emulatorProgram, "--host_port=0.0.0.0:" + port,
	}
	return e.launch(ctx, spannerReady, string(g), append(args, flags...)...)
}

// remove removes the container that a lock stands for, and then the lock.
func (g engine) remove(ctx context.Context, lock *flock.Flock) {
	_ = g.run(ctx, "rm", "--force", filepath.Base(lock.Path())) // some engines fail if it is gone already
	_ = lock.Close()
	_ = os.Remove(lock.Path())
}
