package main

import (
	"context"
	"os"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/fleet"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{"readmodel": func(ctx context.Context, args []string) error {
		return run(ctx, os.Getenv("GOOGLE_CLOUD_PROJECT"), args[0], args[1] == "queue")
	}})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestModelEqualsSourceAfterKillsAndRepeats(t *testing.T) {
	for _, transport := range []string{"pubsub", "queue"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			const devices, rounds = 30, 3
			env := speztest.New(t, speztest.Config{DDL: append(consumer.DDL(databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL), modelDDL)})
			ctx, db := t.Context(), env.Spanner
			must(0, poller.Create(ctx, env.Admin, db))
			var sink poller.Sink = must(pubsubsink.New(pubsubsink.Config{Client: env.PubSub}))
			feeds := []string{"first", "second"} // the second repeats all that the first sends
			if transport == "queue" {
				must(0, queuesink.Create(ctx, env.Admin, db, "spez_fleet_queue"))
				sink, feeds = must(queuesink.New(queuesink.Config{Client: db})), feeds[:1]
			} else {
				must(0, env.Subscribe(ctx, "spez_fleet", "readmodel"))
			}
			read := func(sql string) (rows []Model) {
				must(0, db.Single().Query(ctx, spanner.NewStatement(sql)).Do(func(r *spanner.Row) error {
					rows = append(rows, Model{})
					return r.ToStruct(&rows[len(rows)-1])
				}))
				return rows
			}

			for round := range rounds {
				sim := must(fleet.New(fleet.Config{Scenario: fleet.Faults, Devices: devices, Rate: devices * 1000, Duration: time.Millisecond, RowsPerCommit: 10, Seed: uint64(round)}))
				must(0, sim.Prepare(ctx, env.Admin, db))
				must(0, sim.Run(ctx, db))
				for _, feed := range feeds {
					must(0, must(poller.New(poller.Config{Source: db, Tables: []poller.Table{{Name: sim.Table()}}, Sink: sink, Feed: feed, Once: true})).Run(ctx))
				}
			}
			for _, killAt := range []int64{devices / 2, devices * 3 / 2} {
				p := proctest.StartChild(t, env.Environ(), "readmodel", db.DatabaseName(), transport)
				proctest.Eventually(t, "progress", func() bool {
					return read("SELECT IFNULL(SUM(Changes), 0) AS Changes FROM DeviceModel")[0].Changes >= killAt
				})
				p.Kill()
			}
			proctest.StartChild(t, env.Environ(), "readmodel", db.DatabaseName(), transport)
			source := read("SELECT Device, Temperature, Status, Timestamp AS AsOf, 3 AS Changes FROM spez_fleet ORDER BY Device")
			if len(source) != devices {
				t.Fatalf("%d devices", len(source))
			}
			proctest.Eventually(t, "a model that equals the source, with three changes to each row", func() bool {
				return slices.Equal(source, read("SELECT * FROM DeviceModel ORDER BY Device"))
			})
		})
	}
}
