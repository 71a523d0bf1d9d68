package main

import (
	"context"
	"log"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/child"
	"github.com/spez/spez/internal/fleet"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestEachReportMeetsItsHandler(t *testing.T) {
	env, ctx := speztest.New(t, speztest.Config{}), t.Context()
	sim := must(fleet.New(fleet.Config{Scenario: fleet.Faults, Devices: 200, Rate: 2000, Duration: 100 * time.Millisecond, RowsPerCommit: 100, Seed: 1}))
	must(0, sim.Prepare(ctx, env.Admin, env.Spanner))
	must(0, sim.Run(ctx, env.Spanner))
	must(0, poller.Create(ctx, env.Admin, env.Spanner))
	must(env.PubSub.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: "projects/" + env.Project + "/topics/spez_fleet"}))
	want := make(map[string]int)
	must(0, env.Spanner.Single().Read(ctx, sim.Table(), spanner.AllKeys(), []string{"Status"}).Do(func(r *spanner.Row) error {
		want[r.ColumnValue(0).GetStringValue()]++
		return nil
	}))
	if len(want) != 3 {
		t.Fatalf("the fleet reported %v", want)
	}

	out, done := &child.Output{Limit: 1 << 20}, make(chan error, 1)
	running, stop := context.WithCancel(ctx)
	defer stop()
	go func() { done <- run(running, env.PubSub, log.New(out, "", 0)) }()
	proctest.Eventually(t, "the start", func() bool { return out.String() != "" })
	sink := must(pubsubsink.New(pubsubsink.Config{Client: env.PubSub}))
	must(0, must(poller.New(poller.Config{Source: env.Spanner, Tables: []poller.Table{{Name: sim.Table()}}, Sink: sink, Once: true})).Run(ctx))

	dead := 0
	proctest.Eventually(t, "every report", func() bool {
		for _, m := range must(env.Drain(ctx, "dispatcher-dead")) {
			if dead++; !strings.Contains(m.GetAttributes()[consumer.AttrDeadReason], "did not answer call 3") {
				t.Errorf("dead letter with %v", m.GetAttributes())
			}
		}
		return strings.Count(out.String(), "is fine") == want["ok"] && strings.Count(out.String(), "was cooled") == want["hot"] && dead == want["broken"]
	})
	stop()
	must(0, <-done)
}
