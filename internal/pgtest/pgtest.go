// Package pgtest runs PostgreSQL for a test, on loopback.
package pgtest

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path"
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
	proctest.Must(t, err)
	s := &Server{t: t, bin: filepath.Dir(initdb), dir: proctest.OpenDir(t)}
	proctest.Must(t, os.WriteFile(s.dir+"/password", []byte(Password), 0o644))
	if out, err := s.command("initdb", "-U", "spez", "--auth=scram-sha-256", "--pwfile=password", "--no-sync",
		"--encoding=UTF8", "--locale=C").CombinedOutput(); err != nil {
		t.Fatalf("initdb: %v\n%s", err, out)
	}
	s.port = proctest.FreePort(t)
	s.start()
	t.Cleanup(s.stop)
	return s
}

func (s *Server) command(program string, args ...string) *exec.Cmd {
	return s.unprivileged(append([]string{filepath.Join(s.bin, program), "-D", s.dir + "/data"}, args...)...)
}

func (s *Server) unprivileged(args ...string) *exec.Cmd {
	cmd := proctest.Unprivileged("QUIT", args...)
	cmd.Dir = s.dir
	return cmd
}

func (s *Server) start() {
	var err error
	s.process, err = child.Start(s.command("postgres", "-h", "127.0.0.1", "-p", s.port, "-k", "", "-c",
		"shared_buffers=32MB", "-c", "max_connections=300"))
	proctest.Must(s.t, err)
	pool := Open(s.t, s.url("postgres"))
	defer pool.Close()
	proctest.Eventually(s.t, "PostgreSQL is up", func() bool { return pool.Ping(context.Background()) == nil })
}

// stop ends the server at once, so that it must recover as from a crash.
func (s *Server) stop() {
	_ = s.command("pg_ctl", "stop", "--mode=immediate").Run()
	s.process.Kill()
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
	proctest.Must(t, err)
	return s.url(name)
}

// Open returns a pool that ends with the test.
func Open(t testing.TB, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(context.Background(), url)
	proctest.Must(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// client runs one of PostgreSQL's client programs, and returns its output.
func (s *Server) client(t testing.TB, program string, args ...string) []byte {
	t.Helper()
	var complaints bytes.Buffer
	cmd := exec.CommandContext(t.Context(), filepath.Join(s.bin, program), args...)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", program, err, &complaints)
	}
	return out
}

// Dump returns a script that puts a database back as it is now.
func (s *Server) Dump(t testing.TB, url string) []byte {
	t.Helper()
	return s.client(t, "pg_dump", "--clean", "--if-exists", url)
}

// Restore runs a dump in one transaction. That may deadlock with a feed that is running, and is then tried again.
func (s *Server) Restore(t testing.TB, url string, dump []byte) {
	t.Helper()
	for {
		cmd := exec.CommandContext(t.Context(), filepath.Join(s.bin, "psql"), "-Xq", "--single-transaction",
			"-vON_ERROR_STOP=1", "-f-", url)
		cmd.Stdin = bytes.NewReader(dump)
		out, err := cmd.CombinedOutput()
		if err == nil {
			return
		} else if !bytes.Contains(out, []byte("deadlock detected")) {
			t.Fatalf("psql: %v\n%s", err, out)
		}
	}
}

// Recreate drops a database, whoever is connected to it, and creates an empty one of the same name.
func (s *Server) Recreate(t testing.TB, url string) {
	t.Helper()
	name, _, _ := strings.Cut(path.Base(url), "?")
	s.client(t, "psql", "-X", "-vON_ERROR_STOP=1", "-cDROP DATABASE "+name+" WITH (FORCE)",
		"-cCREATE DATABASE "+name, s.url("postgres"))
}

// Bounce starts PgBouncer in transaction mode, and returns the URL that reaches a database through it.
// It gives each transaction another connection than the last. Without the program the test is skipped, or fails in CI.
func (s *Server) Bounce(t testing.TB, url string) string {
	t.Helper()
	found, _ := filepath.Glob("/usr/sbin/pgbouncer")
	program, port := proctest.Need(t, append(found, "pgbouncer")[0]), proctest.FreePort(t)
	users, settings := filepath.Join(s.dir, port+".users"), filepath.Join(s.dir, port+".ini")
	proctest.Must(t, os.WriteFile(users, fmt.Appendf(nil, "%q %q\n", "spez", Password), 0o644))
	proctest.Must(t, os.WriteFile(settings, fmt.Appendf(nil, `[databases]
* = host=127.0.0.1 port=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = scram-sha-256
auth_file = %s
pool_mode = transaction
server_round_robin = 1
min_pool_size = 3
`, s.port, port, users), 0o644))
	process, err := child.Start(s.unprivileged(program, "--quiet", settings))
	proctest.Must(t, err)
	t.Cleanup(process.Kill)
	url = strings.Replace(url, ":"+s.port+"/", ":"+port+"/", 1)
	pool := Open(t, url)
	defer pool.Close()
	proctest.Eventually(t, "PgBouncer is up", func() bool { return pool.Ping(t.Context()) == nil })
	return url
}
