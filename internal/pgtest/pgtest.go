// Package pgtest runs PostgreSQL for a test, on loopback.
package pgtest

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/spez/spez/internal/child"
	"github.com/spez/spez/internal/proctest"
)

// Password is that of the user spez. No output may have it.
const Password = "hunter2"

// Server is a server that ends with its test.
type Server struct {
	t        testing.TB
	bin, dir string
	port     string
	process  *child.Process
}

// Start starts a server. Without Debian's programs, or others on PATH, the test is skipped, or fails in CI.
func Start(t testing.TB) *Server {
	t.Helper()
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	initdb, err := filepath.EvalSymlinks(proctest.Need(t, append(found, "initdb")[0]))
	must(t, err)
	s := &Server{t: t, bin: filepath.Dir(initdb)}
	s.dir, err = os.MkdirTemp("", "spez-postgres") // the test's own folder is closed to other users
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(s.dir) })
	must(t, os.Chmod(s.dir, 0o777))
	must(t, os.WriteFile(s.dir+"/password", []byte(Password), 0o644))
	if out, err := s.command("initdb", "-U", "spez", "--auth=scram-sha-256", "--pwfile=password", "--no-sync", "--encoding=UTF8", "--locale=C").CombinedOutput(); err != nil {
		t.Fatalf("initdb: %v\n%s", err, out)
	}
	s.port = proctest.FreePort(t)
	s.start()
	t.Cleanup(s.stop)
	return s
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *Server) command(program string, args ...string) *exec.Cmd {
	args = append([]string{filepath.Join(s.bin, program), "-D", s.dir + "/data"}, args...)
	if os.Geteuid() == 0 { // it refuses to run as root
		args = append([]string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=QUIT"}, args...)
	}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir = s.dir
	return cmd
}

func (s *Server) start() {
	var err error
	s.process, err = child.Start(s.command("postgres", "-h", "127.0.0.1", "-p", s.port, "-k", "", "-c", "shared_buffers=32MB"))
	must(s.t, err)
	pool := Open(s.t, s.url("postgres"))
	defer pool.Close()
	proctest.Eventually(s.t, "PostgreSQL is up", func() bool { return pool.Ping(context.Background()) == nil })
}

// stop ends the server at once, so that it must recover as from a crash.
func (s *Server) stop() {
	_ = s.command("pg_ctl", "stop", "--mode=immediate").Run()
	s.process.Kill()
	<-s.process.Done()
}

// Crash stops the server in the middle of its work, and starts it again.
func (s *Server) Crash() {
	s.stop()
	s.start()
}

func (s *Server) url(database string) string {
	return fmt.Sprintf("postgres://spez:%s@127.0.0.1:%s/%s?sslmode=disable", Password, s.port, database)
}

// NewDatabase creates a database, and returns its URL.
func (s *Server) NewDatabase(t testing.TB) string {
	name, pool := "db_"+strings.ToLower(rand.Text()), Open(t, s.url("postgres"))
	defer pool.Close()
	_, err := pool.Exec(t.Context(), "CREATE DATABASE "+name)
	must(t, err)
	return s.url(name)
}

// Open returns a pool that ends with the test.
func Open(t testing.TB, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(context.Background(), url)
	must(t, err)
	t.Cleanup(pool.Close)
	return pool
}
