package bench

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/pgtest"
)

// workRiver takes a URL, the number of jobs and MaxWorkers.
func workRiver(ctx context.Context, args []string) error {
	pool := must(pgxpool.New(ctx, args[0]))
	defer pool.Close()
	var left atomic.Int64
	left.Store(int64(must(strconv.Atoi(args[1]))))
	workers, done := river.NewWorkers(), make(chan struct{})
	river.AddWorker(workers, river.WorkFunc(func(context.Context, *river.Job[note]) error {
		if left.Add(-1) == 0 {
			close(done)
		}
		return nil
	}))
	client := must(river.NewClient(riverpgxv5.New(pool), &river.Config{
		Workers: workers, Logger: slog.New(slog.DiscardHandler), FetchCooldown: time.Millisecond,
		Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: must(strconv.Atoi(args[2]))}},
	}))
	if err := client.Start(ctx); err != nil {
		return err
	}
	<-done
	return client.Stop(ctx) // it stores the last results
}

// relay passes connections on to PostgreSQL. A client that speaks after the server has spoken
// begins a round trip, which it counts and delays.
func relay(b *testing.B, to string, delay time.Duration, trips *atomic.Int64) (address string) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	b.Cleanup(func() { listener.Close() })
	pass := func(from, to net.Conn, before func()) {
		defer to.Close()
		_, _ = io.Copy(writerFunc(func(p []byte) (int, error) { before(); return to.Write(p) }), from)
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			var asked atomic.Bool
			server := must(net.Dial("tcp", to))
			go pass(server, client, func() { asked.Store(false) })
			go pass(client, server, func() {
				if !asked.Swap(true) {
					trips.Add(1)
					time.Sleep(delay)
				}
			})
		}
	}()
	return listener.Addr().String()
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// byRiver works off jobs on PostgreSQL. River fetches no more jobs than it has idle workers, and by default at most
// ten times a second, so it is given a FetchCooldown of 1 ms, which is the least.
func byRiver(b *testing.B, postgres *pgtest.Server, jobs, workers int, delay time.Duration) result {
	address, ctx := must(url.Parse(postgres.NewDatabase(b))), b.Context()
	pool := pgtest.Open(b, address.String())
	defer pool.Close()
	driver := riverpgxv5.New(pool)
	migrator := must(rivermigrate.New(driver, &rivermigrate.Config{Logger: slog.New(slog.DiscardHandler)}))
	must(migrator.Migrate(ctx, rivermigrate.DirectionUp, nil))
	all := slices.Repeat([]river.InsertManyParams{{Args: sample}}, jobs)
	must(must(river.NewClient(driver, &river.Config{})).InsertManyFast(ctx, all))
	var trips atomic.Int64
	address.Host = relay(b, address.Host, delay, &trips)
	usage := benchkit.Run(b, nil, "river", address.String(), fmt.Sprint(jobs), fmt.Sprint(workers))
	return result{items: jobs, calls: trips.Load(), Usage: usage}
}
