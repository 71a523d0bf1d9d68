package postgressink_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/speztest"
)

var historySeed = flag.Uint64("history.seed", 24, "the seed of the history of transfers")

const accounts = 12

func replicaChild(ctx context.Context, args []string) error {
	return must(poller.New(poller.Config{
		Source: must(spanner.NewClient(ctx, args[0])), Sink: must(postgressink.Open(args[1])), LeaseDuration: 4 * time.Second,
		Tables: []poller.Table{{Name: "Entries", OrderingLanes: 3}, {Name: "Accounts", OrderingLanes: 3}},
	})).Run(ctx)
}

// bank is a source whose every transaction moves money between two accounts, has them
// trade a unique value, and writes an entry that refers to one. Three processes copy it.
type bank struct {
	*rig
	random   *rand.Rand
	bouncer  string
	replicas []*proctest.Process
	dump     []byte
	began    time.Time
	// checked is the latest time at which a reader has found the copy equal to the source, and checks how often it has.
	checked atomic.Pointer[time.Time]
	checks  atomic.Int64
}

// A reader checks all the while that the copy equals the source as it was at complete_through.
func TestHistoryOfTransfers(t *testing.T) {
	b := newBank(t)
	ctx, stop := context.WithCancel(t.Context())
	var busy sync.WaitGroup
	defer busy.Wait()
	defer stop()
	busy.Go(func() { b.transfer(ctx, rand.New(rand.NewPCG(*historySeed, 1))) })
	busy.Go(func() { b.read(ctx) })
	b.awaitCheck()
	b.began, b.dump = *b.checked.Load(), b.server.Dump(t, b.url)

	steps := []func(){b.kill, b.kill, b.rewind, b.restore, b.restore, b.resync, b.addColumn, b.addDefault, b.dropColumn}
	for _, i := range b.random.Perm(len(steps)) {
		steps[i]()
		if b.random.IntN(3) > 0 { // otherwise the next comes while the feed is still at this one
			b.awaitCheck()
		}
	}
	b.awaitCheck()
	b.expect(`SELECT string_agg(attname, ' ' ORDER BY attname) FROM pg_attribute WHERE attrelid = '"Accounts"'::regclass AND attname ~ '^[A-Z]'`,
		"Added Balance Defaulted ID Seat")
	b.expect("SELECT rejected FROM spez_progress", "0")
	t.Logf("seed %d: %d reads were right", *historySeed, b.checks.Load())
}

func newBank(t *testing.T) *bank {
	env := speztest.New(t, speztest.Config{PartitionLifetime: 3 * time.Second, DDL: append(poller.DDL(0),
		"CREATE TABLE Accounts (ID INT64, Balance INT64, Seat INT64, Dropped INT64) PRIMARY KEY (ID)",
		"CREATE TABLE Entries (ID INT64, Account INT64) PRIMARY KEY (ID)")})
	b := &bank{rig: &rig{Env: env, t: t}, random: rand.New(rand.NewPCG(*historySeed, 0))}
	b.configure(pgtest.Start(t), "Entries,Accounts")
	for id := range accounts {
		b.apply(put("Accounts", "ID,Balance,Seat,Dropped", id, 100, id, id))
	}
	b.create()
	b.exec(`CREATE UNIQUE INDEX ON "Accounts" ("Seat"); ALTER TABLE "Entries" ADD FOREIGN KEY ("Account") REFERENCES "Accounts"`)
	b.bouncer = b.server.Bounce(t, b.url)
	for range 3 {
		b.replicas = append(b.replicas, b.startReplica())
	}
	return b
}

func (b *bank) startReplica() *proctest.Process {
	return proctest.StartChild(b.t, b.Environ(), "replica", b.Spanner.DatabaseName(), b.bouncer)
}

// transfer is the only writer, and so knows every row.
func (b *bank) transfer(ctx context.Context, random *rand.Rand) {
	balances, seats := slices.Repeat([]int{100}, accounts), make([]int, accounts)
	for id := range seats {
		seats[id] = id
	}
	for n := 0; ctx.Err() == nil; n++ {
		pair, amount := random.Perm(accounts)[:2], random.IntN(50)
		from, to := pair[0], pair[1]
		balances[from], balances[to] = balances[from]-amount, balances[to]+amount
		seats[from], seats[to] = seats[to], seats[from]
		b.apply(put("Accounts", "ID,Balance,Seat", from, balances[from], seats[from]), put("Accounts", "ID,Balance,Seat", to, balances[to], seats[to]),
			put("Entries", "ID,Account", n, from), remove("Entries", n-20))
		time.Sleep(100 * time.Millisecond)
	}
}

// tableRows has each row's columns by its ID. All are integers.
type tableRows map[int64]map[string]*int64

func (b *bank) read(ctx context.Context) {
	for ; ctx.Err() == nil && !b.t.Failed(); time.Sleep(100 * time.Millisecond) {
		at, copies, err := b.readCopy(ctx)
		if err != nil || at == nil { // a restore or a resync is under way
			continue
		}
		for table, copied := range copies {
			if difference := differ(copied, b.readSource(table, *at)); difference != "" {
				b.t.Errorf("as of %s the copy of %s %s", at.Format(time.RFC3339Nano), table, difference)
			}
		}
		b.checks.Add(1)
		b.checked.Store(at)
	}
}

func (b *bank) readCopy(ctx context.Context) (at *time.Time, copies map[string]tableRows, err error) {
	copies = map[string]tableRows{}
	// Locking first keeps a restore, which no snapshot hides, from falling between the reads.
	begin := `BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK spez_progress, "Accounts", "Entries" IN ACCESS SHARE MODE`
	err = pgx.BeginTxFunc(ctx, b.pool, pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, "SELECT complete_through FROM spez_progress", pgx.QueryExecModeExec).Scan(&at); err != nil {
			return err
		}
		for _, table := range []string{"Accounts", "Entries"} {
			var text []byte
			query := `SELECT COALESCE(jsonb_object_agg("ID", to_jsonb(t) - '_spez_id' - '_spez_exact'), '{}') FROM "` + table + `" t`
			if err := tx.QueryRow(ctx, query, pgx.QueryExecModeExec).Scan(&text); err != nil {
				return err
			}
			rows := tableRows{}
			must(0, json.Unmarshal(text, &rows))
			copies[table] = rows
		}
		return nil
	})
	return at, copies, err
}

func (b *bank) readSource(table string, at time.Time) tableRows {
	rows := tableRows{}
	found := b.Spanner.Single().WithTimestampBound(spanner.ReadTimestamp(at)).Query(b.t.Context(), spanner.NewStatement("SELECT * FROM "+table))
	must(0, found.Do(func(row *spanner.Row) error {
		columns := map[string]*int64{}
		for i, name := range row.ColumnNames() {
			var value *int64
			must(0, row.Column(i, &value))
			columns[name] = value
		}
		rows[*columns["ID"]] = columns
		return nil
	}))
	return rows
}

// differ returns the first difference. The copy may drop a column before it has reached the time at which the source did.
func differ(copied, source tableRows) string {
	if got, want := slices.Sorted(maps.Keys(copied)), slices.Sorted(maps.Keys(source)); !slices.Equal(got, want) {
		return fmt.Sprintf("has rows %v, and not %v", got, want)
	}
	for id, row := range source {
		for name, want := range row {
			got, has := copied[id][name]
			if !has && name != "Dropped" {
				return "lacks column " + name
			}
			if has && !reflect.DeepEqual(got, want) {
				return fmt.Sprintf("has %s, and not %s, in %s of row %d", must(json.Marshal(got)), must(json.Marshal(want)), name, id)
			}
		}
	}
	return ""
}

// awaitCheck waits until the reader has found the copy right at a time that is yet to come.
func (b *bank) awaitCheck() {
	now := b.apply(put("Accounts", "ID", 0))
	for deadline := time.Now().Add(3 * time.Minute); b.checked.Load() == nil || b.checked.Load().Before(now); time.Sleep(50 * time.Millisecond) {
		var logs string
		for _, p := range b.replicas {
			logs += "\n---\n" + p.Stderr()
			select {
			case <-p.Done():
				b.t.Fatalf("a replica has ended: %s", p.Stderr())
			default:
			}
		}
		if b.t.Failed() || time.Now().After(deadline) {
			b.t.Fatalf("the copy is not right as of %s: %s", now, logs)
		}
	}
}

func (b *bank) kill() {
	i := b.random.IntN(len(b.replicas))
	b.replicas[i].Kill()
	b.replicas[i] = b.startReplica()
}

func (b *bank) rewind() { must(b.feed().Rewind(b.t.Context(), b.began)) }
func (b *bank) resync() { must(0, b.feed().Resync(b.t.Context(), "Accounts")) }

// restore puts the last dump back, and takes another for the next time.
func (b *bank) restore() {
	dump := b.server.Dump(b.t, b.url)
	b.server.Restore(b.t, b.url, b.dump)
	b.dump = dump
}

func (b *bank) addColumn() {
	b.alter("ALTER TABLE Accounts ADD COLUMN Added INT64")
	b.apply(put("Accounts", "ID,Added", 1, 1))
}

func (b *bank) addDefault() { b.alter("ALTER TABLE Accounts ADD COLUMN Defaulted INT64 DEFAULT (7)") }
func (b *bank) dropColumn() { b.alter("ALTER TABLE Accounts DROP COLUMN Dropped") }
