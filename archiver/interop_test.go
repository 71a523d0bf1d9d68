package archiver_test

import (
	"context"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/avro"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
)

// cell is a value as Spanner sends it, and as the programs in testdata print it.
type cell struct {
	wire    *structpb.Value
	printed string
}

func textCell(s string) cell { return cell{text(s), fmt.Sprintf("s%x", s)} }

func floatCell(f float64) cell {
	return cell{structpb.NewNumberValue(f), fmt.Sprintf("f%016x", math.Float64bits(f))}
}

func TestLongApacheReadersSeeEveryValue(t *testing.T) {
	proctest.Long(t)
	null := cell{structpb.NewNullValue(), "null"}
	list := func(cells ...cell) cell {
		l, printed := &structpb.ListValue{}, []string{}
		for _, c := range cells {
			l.Values, printed = append(l.Values, c.wire), append(printed, c.printed)
		}
		return cell{structpb.NewListValue(l), "[" + strings.Join(printed, ",") + "]"}
	}
	columns := []struct {
		name, sqlType string
		cells         [3]cell
	}{
		{"ID", "INT64", [3]cell{{text("-9223372036854775808"), "-9223372036854775808"}, {text("9223372036854775807"), "9223372036854775807"}, {text("0"), "0"}}},
		{"B", "BOOL", [3]cell{{structpb.NewBoolValue(true), "true"}, {structpb.NewBoolValue(false), "false"}, null}},
		{"F64", "FLOAT64", [3]cell{floatCell(math.Copysign(0, -1)), {text("NaN"), "NaN"}, floatCell(5e-324)}},
		{"F32", "FLOAT32", [3]cell{floatCell(float64(float32(0.1))), null, {text("-Infinity"), "ffff0000000000000"}}},
		{"S", "STRING(MAX)", [3]cell{textCell(""), textCell("é\x00\"😀\n"), textCell(strings.Repeat("long ", 250_000))}},
		{"Y", "BYTES(MAX)", [3]cell{{text("AP8="), "b00ff"}, {text(""), "b"}, null}},
		{"N", "NUMERIC", [3]cell{textCell("-99999999999999999999999999999.999999999"), null, textCell("0.000000001")}},
		{"T", "TIMESTAMP", [3]cell{textCell("0001-01-01T00:00:00Z"), textCell("9999-12-31T23:59:59.999999999Z"), null}},
		{"D", "DATE", [3]cell{textCell("0001-01-01"), null, null}},
		{"J", "JSON", [3]cell{textCell("null"), textCell(`{"n":18446744073709551615}`), null}},
		{"A", "ARRAY<STRING(MAX)>", [3]cell{list(), list(null, textCell("NULL")), null}},
	}
	r := newRig(t)
	var events []archiver.Event
	var want []string
	for change, width := range []int{len(columns) - 2, len(columns)} { // two columns are added
		var cols []avro.Column
		for i, c := range columns[:width] {
			cols = append(cols, avro.Column{Name: c.name, Type: c.sqlType, Key: i == 0, Nullable: i > 0})
		}
		schema := must(avro.NewSchema("", "sales.Every", cols))
		for i, format := range []event.Format{event.JSON, event.Binary, event.Plain} {
			var row []*structpb.Value
			var line string
			for _, c := range columns[:width] {
				row, line = append(row, c.cells[i].wire), line+c.name+"="+c.cells[i].printed+" "
			}
			e := newEvent(schema, format, noon.Add(time.Duration(change)), row...)
			events = append(events, e)
			want = append(want, line+fmt.Sprintf("_spez_id=s%x _spez_op=s%x _spez_commit_ts=s%x", e.ID, "upsert", fmt.Sprintf("2026-03-01T12:00:00.00000000%dZ", change)))
		}
	}
	schema := must(avro.NewSchema("", "sales.Every", []avro.Column{{Name: "ID", Type: "INT64", Key: true}, {Name: "S", Type: "STRING(MAX)", Nullable: true}})).WithBefore()
	for i, before := range [][]*structpb.Value{nil, {text("1"), text("a")}, {text("2"), null.wire}} {
		row := []*structpb.Value{text(fmt.Sprint(i)), text("b")}
		e := newEvent(schema, event.JSON, noon.Add(2), row...)
		e.Data, e.Approximate = must(schema.AppendChange(nil, e.Format, row, before)), i == 1
		events = append(events, e)
		want = append(want, fmt.Sprintf("ID=%d S=s62 _spez_before=%s _spez_id=s%x _spez_op=s%x _spez_commit_ts=s%x",
			i, []string{"null", "{1,s61}", "{2,null}"}[i], e.ID, "upsert", "2026-03-01T12:00:00.000000002Z"))
	}
	r.archive(events)
	r.wantEvents(archiver.ReaderConfig{}, events)
	slices.Sort(want)

	var files []string
	for _, name := range r.objects() {
		files = append(files, filepath.Join(t.TempDir(), path.Base(name)))
		check(t, os.WriteFile(files[len(files)-1], r.get(name), 0o600))
	}
	for name, command := range map[string]func(*testing.T) []string{"Java": javaCommand, "Python": pythonCommand} {
		t.Run(name, func(t *testing.T) {
			args := append(command(t), files...)
			var stderr strings.Builder
			cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
			cmd.Stderr = &stderr
			out, err := cmd.Output()
			if got := slices.Sorted(strings.SplitSeq(strings.TrimSpace(string(out)), "\n")); err != nil || !slices.Equal(got, want) {
				t.Errorf("%v\n%s\ngot  %.400q\nwant %.400q", err, &stderr, got, want)
			}
		})
	}
}

func javaCommand(t *testing.T) []string {
	var jars []string
	for _, name := range []string{"avro", "avro-guava-dependencies", "jackson-core-asl", "jackson-mapper-asl", "slf4j-api", "slf4j-nop"} {
		jars = append(jars, proctest.Need(t, "/usr/share/java/"+name+".jar"))
	}
	proctest.Need(t, "javac")
	return []string{proctest.Need(t, "java"), "-XX:TieredStopAtLevel=1", "-cp", strings.Join(jars, ":"), "testdata/Dump.java"}
}

func pythonCommand(t *testing.T) []string {
	proctest.Need(t, "/usr/lib/python3/dist-packages/avro")
	return []string{proctest.Need(t, "/usr/bin/python3"), "testdata/dump.py"}
}

func TestTableToArchiveToReplayToConsumer(t *testing.T) {
	r := newRig(t, `CREATE TABLE Orders (ID INT64 NOT NULL, Total FLOAT64, Tags ARRAY<STRING(MAX)>,
		Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`)
	ctx, published := t.Context(), 0
	check(t, poller.Create(ctx, r.Admin, r.Spanner))
	capture := func(rows int, values map[string]any) {
		var ms []*spanner.Mutation
		for id := range rows {
			values["ID"], values["Total"], values["Timestamp"] = id, float64(published+id)/3, spanner.CommitTimestamp
			ms = append(ms, spanner.InsertOrUpdateMap("Orders", values))
		}
		must(r.Spanner.Apply(ctx, ms))
		check(t, must(poller.New(poller.Config{Source: r.Spanner, State: r.Spanner, Sink: r.sink, Tables: []poller.Table{{Name: "Orders"}}, Once: true, Logger: quiet})).Run(ctx))
		published += rows
	}
	capture(300, map[string]any{})
	capture(200, map[string]any{"Tags": []string{"a", "é"}})
	check(t, r.ApplyDDL(ctx, "ALTER TABLE Orders ADD COLUMN Note BYTES(MAX)"))
	capture(100, map[string]any{"Note": []byte{0, 255}})
	r.start(archiver.Config{RollInterval: veryShort}).await(published).stop()

	check(t, r.Subscribe(ctx, "rebuild", "rebuild"))
	sink := must(pubsubsink.New(pubsubsink.Config{Client: r.PubSub, Topic: "rebuild"}))
	must(r.reader(archiver.ReaderConfig{}).Replay(ctx, func(string) (archiver.Destination, error) { return archiver.Destination{Sink: sink}, nil }))

	// The copy takes whatever comes last, so it is right only if the order is.
	var mu sync.Mutex
	copied, seen := map[string][]*structpb.Value{}, 0
	consuming, stop := context.WithCancel(ctx)
	defer stop()
	c := must(consumer.New(consumer.Config{Source: consumer.Subscription(r.PubSub, "rebuild"), Logger: quiet}))
	check(t, c.Run(consuming, func(_ context.Context, e *consumer.Event) error {
		row := must(e.Schema.Decode(e.Format, e.Data))
		mu.Lock()
		defer mu.Unlock()
		copied[row[0].GetStringValue()] = append(row, structpb.NewNullValue())[:5] // older events lack Note
		if seen++; seen == published {
			stop()
		}
		return nil
	}))

	table := map[string][]*structpb.Value{}
	check(t, r.Spanner.Single().Query(ctx, spanner.NewStatement("SELECT * FROM Orders")).Do(func(row *spanner.Row) error {
		for i := range row.Size() {
			id := row.ColumnValue(0).GetStringValue()
			table[id] = append(table[id], row.ColumnValue(i))
		}
		return nil
	}))
	if diff := cmp.Diff(table, copied, protocmp.Transform()); diff != "" || len(table) != 300 {
		t.Errorf("%d rows (-table +copy):\n%.2000s", len(table), diff)
	}
}
