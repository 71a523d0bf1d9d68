package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/fstest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// releases are the commits whose stored state today's spez must take over, and whose examples must still run.
var releases = []string{"cadc43da92ff0098e06417985ec0cfd2785b8d37", "bdbfa6acf181873ef7180945ebb523b83a9ecc59"}

var errAway = status.Error(codes.Unavailable, "gone fishing")

func command(t *testing.T, dir, name string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Env = dir, startingEnv
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
}

// startingEnv is the environment before any stack has pointed it at itself.
var startingEnv = os.Environ()

// checkOut returns a folder with a release's source. It needs git's whole history.
func checkOut(t *testing.T, commit string) string {
	t.Helper()
	dir := t.TempDir()
	command(t, "../..", "git", "archive", "--output", filepath.Join(dir, "source.tar"), commit)
	command(t, dir, "tar", "-xf", "source.tar")
	return dir
}

// Each release's programs, and the Examples that its manual quotes, are run against today's packages.
// A folder that has not changed since is left to `go test ./...`.
func TestReleaseExamplesStillRun(t *testing.T) {
	releaseTest(t)
	today := t.TempDir()
	if err := os.CopyFS(today, sourceFS{os.DirFS("../..")}); err != nil {
		t.Fatal(err)
	}
	seen := map[string]bool{}
	for _, commit := range slices.Backward(releases) {
		byDir := examplesIn(t, os.DirFS(checkOut(t, commit)))
		for dir, files := range byDir {
			if files.unchangedIn(filepath.Join(today, dir)) {
				continue
			}
			files.addHelpers()
			// A later release with the very same files has stood for it.
			if content := fmt.Sprint(files); !seen[content] {
				seen[content] = true
				if err := os.CopyFS(filepath.Join(today, "released", commit[:7], dir), files); err != nil {
					t.Fatal(err)
				}
			}
		}
	}
	if len(seen) > 0 {
		// What DDL prints is a stored format, which a later release may extend. Those Examples must only build.
		command(t, today, "go", "test", "-vet=off", "-skip", "DDL$", "./released/...")
	}
}

// sourceFS leaves out of a checkout what no build needs.
type sourceFS struct{ fs.FS }

func (s sourceFS) ReadDir(name string) ([]fs.DirEntry, error) {
	entries, err := fs.ReadDir(s.FS, name)
	return slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		return e.Name() == ".git" || e.Name() == "node_modules" || e.Name() == "dist"
	}), err
}

// sources is a folder's files. It prints as their names and contents.
type sources struct{ fstest.MapFS }

func (s sources) String() string {
	var all strings.Builder
	for _, name := range slices.Sorted(maps.Keys(s.MapFS)) {
		fmt.Fprintf(&all, "%s\n%s\n", name, s.MapFS[name].Data)
	}
	return all.String()
}

// unchangedIn reports whether dir has each of the files, byte for byte.
func (s sources) unchangedIn(dir string) bool {
	for name, file := range s.MapFS {
		if data, err := os.ReadFile(filepath.Join(dir, name)); err != nil || !bytes.Equal(data, file.Data) {
			return false
		}
	}
	return true
}

// addHelpers adds the two names that some Examples take from their package's other tests.
func (s sources) addHelpers() {
	text := s.String()
	if strings.Contains(text, "must(") && !strings.Contains(text, "func must") {
		s.MapFS["helpers_test.go"] = &fstest.MapFile{Data: []byte(regexp.MustCompile(`(?m)^package \w+`).FindString(text) + `
import "log/slog"
var quiet = slog.New(slog.DiscardHandler)
func must[T any](v T, err error) T { if err != nil { panic(err) }; return v }`)}
	}
}

func examplesIn(t *testing.T, release fs.FS) map[string]sources {
	byDir := map[string]sources{}
	err := fs.WalkDir(release, ".", func(name string, _ fs.DirEntry, err error) error {
		dir, file := path.Split(name)
		if err != nil || path.Ext(file) != ".go" || !strings.HasPrefix(dir, "examples/") && !strings.HasPrefix(file, "example") {
			return err
		}
		if byDir[dir].MapFS == nil {
			byDir[dir] = sources{fstest.MapFS{}}
		}
		data, err := fs.ReadFile(release, name)
		byDir[dir].MapFS[file] = &fstest.MapFile{Data: data}
		return err
	})
	if err != nil || len(byDir) == 0 {
		t.Fatalf("found examples in %d folders: %v", len(byDir), err)
	}
	return byDir
}

func TestReleaseUpgrades(t *testing.T) {
	releaseTest(t)
	for _, commit := range releases {
		source := checkOut(t, commit)
		command(t, source, "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", "spez", "./cmd/spez")
		for name, test := range map[string]func(*upgrade){
			"mid-backfill to PubSub":  func(u *upgrade) { u.finishLargeRead(false, false) },
			"mid-snapshot to a queue": func(u *upgrade) { u.finishLargeRead(true, true) },
			"jobs in flight":          (*upgrade).finishJobs,
		} {
			t.Run(commit[:7]+"/"+name, func(t *testing.T) {
				t.Parallel()
				test(&upgrade{newShop(t), filepath.Join(source, "spez")})
			})
		}
	}
}

// upgrade is a shop whose own cli is today's spez.
type upgrade struct {
	*shop
	released string
}

// old runs the release, whose calls faults know as those of "old".
func (u *upgrade) old() cli {
	c := u.with(u.stack.EnvironFor("old")...)
	c.program = u.released
	return c
}

// printed is a line of `spez queue receive`.
type printed struct {
	Key, Payload, Group string
	Attributes          map[string]string
}

// parseLines leaves out a last line that is not yet whole.
func parseLines(t *testing.T, text string) (lines []printed) {
	t.Helper()
	for line := range strings.Lines(text[:strings.LastIndex(text, "\n")+1]) {
		var p printed
		if err := json.Unmarshal([]byte(line), &p); err != nil {
			t.Fatalf("%v: %s", err, line)
		}
		lines = append(lines, p)
	}
	return lines
}

// painted is a row of Paints, in the plain format.
type painted struct {
	ID    int
	Color string
}

func parseRow(t *testing.T, data string) (row painted) {
	t.Helper()
	if err := json.Unmarshal([]byte(data), &row); err != nil {
		t.Fatalf("%v: %s", err, data)
	}
	return row
}

func recolor(table string, id int, color string) *spanner.Mutation {
	return spanner.InsertOrUpdateMap(table, map[string]any{"ID": id, "Color": color, "Timestamp": spanner.CommitTimestamp})
}

// rowsSent returns how many events a call hands to Pub/Sub or to the queue events.
func rowsSent(c speztest.Call) (n int) {
	switch request := c.Request.(type) {
	case *pubsubpb.PublishRequest:
		return len(request.GetMessages())
	case *spannerpb.CommitRequest:
		for _, m := range request.GetMutations() {
			for _, write := range []*spannerpb.Mutation_Write{m.GetInsert(), m.GetInsertOrUpdate()} {
				if write.GetTable() == "events" {
					n += len(write.GetValues())
				}
			}
		}
	}
	return n
}

// queued reads the queue events straight from its table: the emulator is slow to claim thousands of groups.
func (u *upgrade) queued() (events []printed) {
	query := spanner.NewStatement("SELECT payload, attributes FROM events WHERE payload IS NOT NULL ORDER BY sent_at, seq")
	err := u.stack.Spanner.Single().Query(u.t.Context(), query).Do(func(row *spanner.Row) error {
		var payload []byte
		var attributes string
		err := row.Columns(&payload, &attributes)
		events = append(events, printed{Payload: string(payload)})
		return errors.Join(err, json.Unmarshal([]byte(attributes), &events[len(events)-1].Attributes))
	})
	if err != nil {
		u.t.Fatal(err)
	}
	return events
}

// finishLargeRead kills the release in the middle of a backfill or a snapshot, changes
// rows on both sides of where it got to, and has today's spez finish.
func (u *upgrade) finishLargeRead(snapshot, toQueue bool) {
	const rows = 2000
	t := u.t
	u.cli = u.with("SPEZ_FORMAT=plain", "SPEZ_LEASE_DURATION=2s", "SPEZ_RECORD_LIMIT=100", "SPEZ_ORDERING_LANES=2")
	want := map[int]string{}
	for first := 1; first <= rows; first += 500 {
		u.paint("Paints", first, first+499)
	}
	for id := 1; id <= rows; id++ {
		want[id] = "red"
	}
	if snapshot {
		u.cli = u.with("SPEZ_CHANGE_STREAM=changes", "SPEZ_SNAPSHOT=true")
	}
	if toQueue {
		u.cli = u.with("SPEZ_PUBLISH_TO_PUBSUB=false", "SPEZ_QUEUE=events")
	}
	if u.old().ok("setup"); !toQueue {
		u.subscribe("Paints")
	}

	// What is past the half fails, and does not hang, so that the lease and the position are still stored.
	var sent atomic.Int64
	u.stack.Inject(speztest.Fault{Caller: "old", Err: errAway, Match: func(c speztest.Call) bool {
		n := rowsSent(c)
		return n > 0 && sent.Add(int64(n)) > rows/2
	}})
	old := u.old().start("run")
	proctest.Eventually(t, "half is sent", func() bool { return sent.Load() > rows/2 })
	ticks := u.stack.Count("Commit")
	proctest.Eventually(t, "the position is stored", func() bool { return u.stack.Count("Commit") > ticks+10 })
	old.kill()
	u.fails(1, "run", "--once").says("spez setup")
	u.ok("setup")
	if !slices.ContainsFunc(u.status().Units, func(unit admin.Unit) bool { return unit.Backfilling }) {
		t.Fatalf("the release was not left in the middle: %+v", u.status())
	}

	u.apply(recolor("Paints", 1, "blue"), recolor("Paints", rows, "blue"), recolor("Paints", rows+1, "new"))
	want[1], want[rows], want[rows+1] = "blue", "blue", "new"
	if snapshot {
		u.apply(spanner.Delete("Paints", spanner.KeySetFromKeys(spanner.Key{2}, spanner.Key{rows - 1})))
		delete(want, 2)
		delete(want, rows-1)
	}
	u.ok("run", "--once")
	u.old().fails(1, "run", "--once").says("a newer Spez")

	var events []printed
	if toQueue {
		events = u.queued()
	} else {
		for _, m := range u.received() {
			events = append(events, printed{Payload: string(m.Data), Attributes: m.Attributes})
		}
	}
	got, times, ids := map[int]string{}, map[int]int{}, map[painted]string{}
	for _, e := range events {
		row := parseRow(t, e.Payload)
		if got[row.ID] = row.Color; e.Attributes[event.AttrOp] == string(event.Delete) {
			delete(got, row.ID)
		}
		if row.Color == "red" {
			times[row.ID]++
		}
		// A snapshot's IDs depend on when it was read.
		if id, repeat := ids[row]; repeat && !snapshot && id != e.Attributes[event.AttrID] {
			t.Fatalf("row %d came again under another ID", row.ID)
		}
		ids[row] = e.Attributes[event.AttrID]
	}
	if !maps.Equal(got, want) {
		t.Errorf("the events give %d rows, of which the first is %q and the last %q; want %d", len(got), got[1], got[rows], len(want))
	}
	for id, n := range times {
		if n > 1 && (toQueue || id <= 100) {
			t.Fatalf("row %d was sent %d times: the read did not go on from the stored position", id, n)
		}
	}
}

// finishJobs kills a receiver of the release that holds messages, and has today's take them over.
func (u *upgrade) finishJobs() {
	t := u.t
	u.cli = u.with("SPEZ_LEASE_DURATION=2s", "SPEZ_RECORD_LIMIT=10")
	var lines strings.Builder
	want := map[string]string{}
	for i := range 60 {
		key, options := fmt.Sprintf("job-%02d", i), []string{`"group":"a"`, `"group":"b"`, `"attributes":{"n":"1"}`, `"delay":"3s"`}[i%4]
		want[key] = "ship " + key
		fmt.Fprintf(&lines, `{"key":%q,"payload":%q,%s}`+"\n", key, want[key], options)
	}
	u.old().ok("queue", "create", "jobs")
	u.old().input(lines.String()+`{"key":"tomorrow","payload":"later","delay":"24h"}`).ok("queue", "send", "jobs")

	u.stack.Inject(speztest.Fault{Caller: "old", Method: "Commit", Err: errAway, Match: func(c speztest.Call) bool {
		return slices.ContainsFunc(c.Request.(*spannerpb.CommitRequest).GetMutations(), func(m *spannerpb.Mutation) bool { return m.GetDelete() != nil })
	}})
	old := u.old().start("queue", "receive", "jobs").says("ship job-")
	old.kill()
	var claimed int64
	err := u.stack.Spanner.Single().Query(t.Context(), spanner.NewStatement("SELECT COUNT(*) FROM jobs WHERE state = 'claimed'")).Do(func(row *spanner.Row) error {
		return row.Columns(&claimed)
	})
	if err != nil || claimed == 0 {
		t.Fatalf("the release left no job in flight: %v", err)
	}

	u.ok("queue", "create", "jobs")
	today := u.start("queue", "receive", "jobs")
	proctest.Eventually(t, "every job is done", func() bool { return len(parseLines(t, today.stdout.String())) >= len(want) })
	got, last := map[string]string{}, map[string]string{}
	done := parseLines(t, today.stop().stdout.String())
	for _, job := range done {
		if job.Group != "" && job.Key < last[job.Group] {
			t.Errorf("%s came after %s", job.Key, last[job.Group])
		}
		got[job.Key], last[job.Group] = job.Payload, job.Key
	}
	if !maps.Equal(got, want) || len(done) != len(want) {
		t.Errorf("%d jobs were done: %v", len(done), got)
	}
	wantAll(t, u.ok("queue", "stats", "jobs", "--json"), `"due":0`, `"delayed":1,`, `"in_flight":0`, `"blocked":0`, `"dead":0`)
}
