package stream

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
	"github.com/spez/spez/speztest"
)

const rowsPerRecord = 500

// counting is an output that counts the items which it is given.
type counting struct {
	reading.Output
	items int
}

func (*counting) Progressed(context.Context) {}

func (c *counting) Push(_ context.Context, chunk delivery.Chunk[state.Position]) error {
	c.items += len(chunk.Items)
	return nil
}

// newPartition returns a partition of a stream of one table, for records that are built by hand.
func newPartition(t testing.TB) (*Partition, *counting) {
	env := speztest.New(t, speztest.Config{DDL: []string{
		"CREATE TABLE T (ID INT64, Name STRING(MAX), Paid BOOL, Rate FLOAT64) PRIMARY KEY (ID)",
	}})
	settings := tableplan.Settings{Name: "T", Namespace: "spez", Format: event.JSON, Streaming: true, Dropped: new(atomic.Int64)}
	table := tableplan.New(settings, &delivery.Target{}, &catalog.Catalog{Client: env.Spanner, Timeout: time.Minute})
	plan, err := table.Describe(t.Context(), catalog.Latest)
	if err != nil {
		t.Fatal(err)
	}
	table.SetPlan(plan)
	out := &counting{}
	return &Partition{
		Tables: tableplan.Tables{table}, Stream: &Stream{}, Cursor: &reading.Cursor{Output: out, ChunkRows: rowsPerRecord},
		shapes: map[*tableplan.Table]*recordShape{},
	}, out
}

func wholeRecord() *changerecord.Change {
	c := &changerecord.Change{
		CommitTime: time.Unix(1e9, 0), Sequence: "00000000", Transaction: "t", Table: "T", ModType: "INSERT", CaptureType: "NEW_ROW",
		Columns: []changerecord.Column{
			{Name: "ID", Type: `{"code":"INT64"}`, Key: true}, {Name: "Name", Type: `{"code":"STRING"}`},
			{Name: "Paid", Type: `{"code":"BOOL"}`}, {Name: "Rate", Type: `{"code":"FLOAT64"}`},
		},
	}
	for id := range rowsPerRecord {
		c.Mods = append(c.Mods, changerecord.Mod{
			Keys: changerecord.JSON(fmt.Sprintf(`{"ID":"%d"}`, id)), NewValues: `{"Name":"a name","Paid":true,"Rate":0.5}`,
		})
	}
	return c
}

// Only an event's ID allocates: for its text, and to hash a transaction's name. What is allocated
// for a record or a chunk, or by idle goroutines, rounds away.
func TestAllocationsForEachRow(t *testing.T) {
	r, out := newPartition(t)
	record, layout := wholeRecord(), &r.Tables[0].Plan().Layout
	row, _ := structpb.NewList([]any{"1", "a name", true, 0.5})
	most := map[string]float64{"a record": 2, "a read of the table": 1}
	for source, send := range map[string]func() error{
		"a record": func() error {
			record.CommitTime = record.CommitTime.Add(time.Second)
			_, err := r.sendWhole(t.Context(), r.Tables[0], record)
			return err
		},
		"a read of the table": func() error {
			for range rowsPerRecord {
				r.Cursor.Add(layout, row.Values, tableplan.Change{Op: event.Snapshot, Time: record.CommitTime})
			}
			return r.Cursor.Flush(t.Context(), r.pos, 0)
		},
	} {
		const runs = 20
		out.items = 0
		allocations := testing.AllocsPerRun(runs, func() {
			if err := send(); err != nil {
				t.Fatal(err)
			}
		})
		if each := allocations / rowsPerRecord; math.Round(each) > most[source] || out.items != (runs+1)*rowsPerRecord {
			t.Errorf("from %s, each of %d rows took %.2f allocations", source, out.items, each)
		}
	}
}
