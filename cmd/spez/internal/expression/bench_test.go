package expression

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) { proctest.Main(m, proctest.Children{"drain": benchkit.Measured(drain)}) }

// drain sends a table to Pub/Sub, and checks how many rows went.
func drain(ctx context.Context, args []string) error {
	project, database, feed, text, want := args[0], args[1], args[2], args[3], args[4]
	source, err1 := spanner.NewClient(ctx, database)
	client, err2 := pubsub.NewClient(ctx, project)
	filter, err3 := Filter(text)
	sink, err4 := pubsubsink.New(pubsubsink.Config{Client: client})
	p, err5 := poller.New(poller.Config{Source: source, Sink: sink, Feed: feed, Once: true, Tables: []poller.Table{{Name: benchkit.Table, Filter: filter}}})
	if err := errors.Join(err1, err2, err3, err4, err5); err != nil {
		return err
	}
	if err := p.Run(ctx); err != nil || fmt.Sprint(p.Progress()[0].Rows) != want {
		return fmt.Errorf("sent %d rows of %s, and ended with %w", p.Progress()[0].Rows, want, err)
	}
	return nil
}

// A drain of 100,000 rows with CEL on two columns, beside one with no filter.
func BenchmarkReachFilter(b *testing.B) {
	env, rows := speztest.New(b, speztest.Config{DDL: append(poller.DDL(0), benchkit.TableDDL)}), 100_000*benchkit.Scale()
	if _, err := env.PubSub.TopicAdminClient.CreateTopic(b.Context(), benchkit.Topic(env.Project, benchkit.Table)); err != nil {
		b.Fatal(err)
	}
	benchkit.Fill(b, env.Spanner, rows)
	var cpu [3][]float64
	for round := range benchkit.Rounds(7) {
		for i, filter := range []string{"", `row.Color == "blue" && row.ID >= 0`, `row.Color == "blue" && row.ID % 100 == 0`} {
			usage := benchkit.Run(b, env.Environ(), "drain", env.Project, env.Spanner.DatabaseName(), fmt.Sprint(round, "-", i), filter, fmt.Sprint([]int{rows, rows, rows / 100}[i]))
			cpu[i] = append(cpu[i], usage.CPU.Seconds())
		}
	}
	benchkit.Ratio(b, "keep-all-cpu-s", benchkit.Median(cpu[1]), benchkit.Median(cpu[0]), benchkit.AtMost(1.25))
	benchkit.Ratio(b, "keep-1%-cpu-s", benchkit.Median(cpu[2]), benchkit.Median(cpu[0]), benchkit.AtMost(0.7))
}
