package speztest_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"go.uber.org/goleak"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{"stack": runStack, "transaction": holdTransaction, "message": holdMessage})
}

func runStack(ctx context.Context, _ []string) error {
	env, err := speztest.Start(ctx, speztest.Config{DDL: []string{itemsDDL}})
	if err != nil {
		return err
	}
	if err := apply(ctx, env.Spanner, items(1, "")); err != nil {
		return err
	}
	fmt.Println("ready")
	<-ctx.Done()
	return env.Close()
}

func holdTransaction(ctx context.Context, args []string) error {
	client, err := spanner.NewClient(ctx, args[0])
	if err != nil {
		return err
	}
	return increment(ctx, client, func() { fmt.Println("ready"); <-ctx.Done() })
}

func holdMessage(ctx context.Context, _ []string) error {
	client, err := pubsub.NewClient(ctx, os.Getenv("GOOGLE_CLOUD_PROJECT"))
	if err != nil {
		return err
	}
	sub := client.Subscriber("sub")
	sub.ReceiveSettings.MinDurationPerAckExtension = 10 * time.Minute
	return sub.Receive(ctx, func(context.Context, *pubsub.Message) { fmt.Println("ready") })
}

func TestDeadOrFrozenProcessBlocksNobody(t *testing.T) {
	for name, stop := range map[string]func(*proctest.Process){"killed": (*proctest.Process).Kill, "frozen": (*proctest.Process).Freeze} {
		t.Run(name, func(t *testing.T) {
			env, ctx := newItems(t), t.Context()
			must(t, apply(ctx, env.Spanner, items(1, "")))
			p := proctest.StartChild(t, env.Environ(), "transaction", env.Spanner.DatabaseName())
			p.Await("ready")
			stop(p)
			must(t, env.ApplyDDL(ctx, "ALTER TABLE items ADD COLUMN more BOOL"))
			must(t, increment(ctx, env.Spanner, func() {}))
			wantCounter(t, env.Spanner.Single(), 1)
		})
	}
}

func TestKilledSubscriberGivesItsMessagesBack(t *testing.T) {
	tp := newTopic(t, speztest.Config{})
	must(t, tp.publish(numbered("k", 2)...))
	p := proctest.StartChild(t, tp.Environ(), "message")
	p.Await("ready")
	tp.wantWaiting("sub", 0)
	p.Kill()
	tp.pull(10, "0", "1")
}

func TestEmulatorDiesWithItsParent(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux ties a child to its parent")
	}
	t.Parallel()
	p := proctest.StartChild(t, nil, "stack")
	p.Await("ready")
	var emulator string
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", p.PID()))
	for _, list := range lists {
		pids, _ := os.ReadFile(list)
		emulator += strings.TrimSpace(string(pids))
	}
	alive := func() bool {
		_, err := os.Readlink("/proc/" + emulator + "/exe") // a zombie has none
		return err == nil
	}
	if emulator == "" {
		t.Skip("the emulator is not our child, or this kernel does not list children")
	} else if !alive() {
		t.Fatalf("the emulator, process %s, is not running", emulator)
	}
	p.Kill()
	proctest.Eventually(t, "the emulator is gone", func() bool { return !alive() })
}

func TestWithoutAnInstalledEmulator(t *testing.T) {
	t.Parallel()
	bare := freshMachine(t)
	p := proctest.StartChild(t, bare, "stack")
	if code := p.Wait(); code != 1 || strings.Count(p.Stderr(), "\n") != 2 || !strings.Contains(p.Stderr(), "SPEZ_EMULATOR_URL") {
		t.Errorf("exit code %d, want 1 and two lines of advice", code)
	}

	running := speztest.New(t, speztest.Config{})
	p = proctest.StartChild(t, append(bare, running.Environ()...), "stack")
	p.Await("ready")
	if code := p.Stop(); code != 0 || running.Count("Commit") != 1 || running.Count("DeleteInstance") != 1 {
		t.Errorf("exit code %d, %d commits and %d instances deleted in the running emulator; want 0, 1 and 1",
			code, running.Count("Commit"), running.Count("DeleteInstance"))
	}
}

// Not parallel, so that every new goroutine is this test's.
func TestCloseLeavesNothingAndReportsMetadataCalls(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	env, err := speztest.Start(t.Context(), speztest.Config{DDL: []string{itemsDDL}})
	must(t, err)
	must(t, apply(t.Context(), env.Spanner, items(1, "")))
	must(t, env.Subscribe(t.Context(), "events", "sub"))
	for _, pair := range env.Environ() {
		if host, ok := strings.CutPrefix(pair, "GCE_METADATA_HOST="); ok {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+host+"/computeMetadata/v1/", nil)
			must(t, err)
			resp, err := http.DefaultClient.Do(req)
			must(t, err)
			must(t, resp.Body.Close())
		}
	}
	if err := env.Close(); err == nil || !strings.Contains(err.Error(), "metadata server") {
		t.Errorf("Close = %v, want a word on the metadata server", err)
	}
	must(t, env.Close())
}
