package queue

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{
		"print": child(printKeys), "bank": child(moveMoney), "fragile": child(dieOfPoison), "timer": child(printDelays),
	})
}

func child(f func(context.Context, *Queue) error) func(context.Context, []string) error {
	return func(ctx context.Context, args []string) error {
		client, err := spanner.NewClient(ctx, args[0])
		if err != nil {
			return err
		}
		defer client.Close()
		fmt.Fprintln(os.Stderr, "connected")
		return f(ctx, must(New(Config{Client: client, Name: "jobs"})))
	}
}

func (g *rig) spawn(name string) *proctest.Process {
	return proctest.StartChild(g.TB, g.env.EnvironFor("worker"), name, g.store.Client.DatabaseName())
}

func printKeys(ctx context.Context, q *Queue) error {
	r := must(q.NewReceiver(ReceiverConfig{LeaseDuration: time.Hour, PollInterval: 20 * time.Millisecond, Concurrency: 50}))
	return r.Run(ctx, func(_ context.Context, d *Delivery) error {
		_, err := fmt.Println(d.Key)
		return err
	})
}

func TestLongFourProcessesShareWithoutRepeats(t *testing.T) {
	proctest.Long(t)
	g := plainRig(t)
	var workers []*proctest.Process
	for range 4 {
		workers = append(workers, g.spawn("print"))
	}
	for _, w := range workers {
		w.Await("connected")
	}
	want := numbered("m", 1600)
	for keys := range slices.Chunk(want, 200) {
		g.send("", keys...)
	}
	printed := func() (keys []string, busy int) {
		for _, w := range workers {
			own := strings.Fields(w.Stdout())
			keys, busy = append(keys, own...), busy+min(len(own), 1)
		}
		return keys, busy
	}
	proctest.Eventually(t, "1,600 messages", func() bool { keys, _ := printed(); return len(keys) >= len(want) })
	g.reaches(Stats{})
	for _, w := range workers {
		if code := w.Stop(); code != 0 {
			t.Errorf("exit code %d", code)
		}
	}
	got, busy := printed()
	if slices.Sort(got); !slices.Equal(got, want) || busy < 2 {
		t.Errorf("%d processes handled %d messages, %d of them distinct", busy, len(got), len(slices.Compact(got)))
	}
	g.has(Stats{})
}

// transfer is the Move'th payment out of account From, which is its group.
type transfer struct{ From, To, Amount, Move int64 }

func moveMoney(ctx context.Context, q *Queue) error {
	r := must(q.NewReceiver(ReceiverConfig{
		LeaseDuration: time.Second, PollInterval: 50 * time.Millisecond, Concurrency: 2,
		MaxAttempts: Unlimited, MinBackoff: time.Millisecond, MaxBackoff: 20 * time.Millisecond,
	}))
	return r.Run(ctx, NewTyped(q, JSON[transfer]()).Handler(func(ctx context.Context, d *Delivery, tr transfer) error {
		if tr.Move%10 == 0 && d.Attempt == 1 && os.Getenv("FREEZE") != "" {
			fmt.Println("freezing")
			_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
			defer fmt.Println("thawed")
		}
		// A careless handler: it ignores cancellation, and repeats a commit whose
		// outcome it does not know. Only the fence keeps the balances right.
		for {
			_, err := q.store.Client.ReadWriteTransaction(context.WithoutCancel(ctx), func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
				if err := d.AckTx(ctx, tx); err != nil {
					return err
				}
				args := map[string]any{"src": tr.From, "dst": tr.To, "amount": tr.Amount, "move": tr.Move}
				_, err := tx.Update(ctx, spanner.Statement{Params: args, SQL: `UPDATE accounts SET
					balance = balance + IF(id = @dst, @amount, -@amount),
					last_move = CASE WHEN id = @dst THEN last_move WHEN last_move = @move - 1 THEN @move ELSE -99 END
					WHERE id IN (@src, @dst)`})
				return err
			})
			if spanner.ErrCode(err) != codes.DeadlineExceeded {
				return err
			}
		}
	}))
}

func TestBalancesStayExactThroughCrashes(t *testing.T) {
	g := newRig(t, speztest.Config{DDL: []string{accountsDDL}})
	const accounts, moves = 5, 20
	random, want := rand.New(rand.NewPCG(1, 2)), map[int64][2]int64{}
	for id := range int64(accounts) {
		must(g.store.Client.Apply(g.ctx, []*spanner.Mutation{spanner.Insert("accounts", []string{"id", "balance", "last_move"}, []any{id, 0, 0})}))
	}
	for move := range int64(moves) {
		var items []Item[transfer]
		for id := range int64(accounts) {
			tr := transfer{From: id, To: (id + 1 + random.Int64N(accounts-1)) % accounts, Amount: 1 + random.Int64N(1e9), Move: move + 1}
			want[tr.From], want[tr.To] = [2]int64{want[tr.From][0] - tr.Amount, moves}, [2]int64{want[tr.To][0] + tr.Amount, moves}
			items = append(items, Item[transfer]{Value: tr, Group: fmt.Sprint(id)})
		}
		g.ok(NewTyped(g.Queue, JSON[transfer]()).Send(g.ctx, items...))
	}
	chance := func(speztest.Call) bool { return rand.N(10) == 0 }
	g.env.Inject(speztest.Fault{Method: "Commit", Caller: "worker", Match: chance, DropReply: true})
	g.env.Inject(speztest.Fault{Method: "Commit", Caller: "worker", Match: chance, Err: grpcstatus.Error(codes.Aborted, "injected")})

	// This one stops itself in mid-handler, and wakes when its message is long done.
	frozen := proctest.StartChild(t, append(g.env.EnvironFor("worker"), "FREEZE=1"), "bank", g.store.Client.DatabaseName())
	frozen.Await("freezing")
	survivor := g.spawn("bank")
	for range 3 {
		victim, left := g.spawn("bank"), g.counts().Pending()
		victim.Await("connected")
		proctest.Eventually(t, "progress", func() bool { return g.counts().Pending() <= max(left-10, 0) })
		victim.Kill()
	}
	g.reaches(Stats{})
	proctest.Eventually(t, "the frozen worker's late commit", func() bool {
		frozen.Thaw()
		return strings.Count(frozen.Stdout(), "thawed") == strings.Count(frozen.Stdout(), "freezing")
	})
	survivor.Kill()

	got := map[int64][2]int64{}
	g.ok(g.store.Client.Single().Read(g.ctx, "accounts", spanner.AllKeys(), []string{"id", "balance", "last_move"}).Do(func(r *spanner.Row) error {
		var id, balance, last int64
		err := r.Columns(&id, &balance, &last)
		got[id] = [2]int64{balance, last}
		return err
	}))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("balance and last move by account (-99 is a move out of order):\n%s", diff)
	}
}

func dieOfPoison(ctx context.Context, q *Queue) error {
	r := must(q.NewReceiver(ReceiverConfig{LeaseDuration: time.Hour, MaxAttempts: 2, Once: true}))
	return r.Run(ctx, func(context.Context, *Delivery) error {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	})
}

func TestMessageThatKillsItsProcessEnds(t *testing.T) {
	g := plainRig(t)
	g.send("", "poison")
	for life, want := range []int{-1, -1, 0} {
		if code := g.spawn("fragile").Wait(); code != want {
			t.Fatalf("life %d ended with %d", life, code)
		}
		g.elapse("poison")
	}
	g.has(Stats{Dead: 1})
}
