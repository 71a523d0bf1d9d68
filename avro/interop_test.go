package avro_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"
	"pgregory.net/rapid"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// jsonSamples returns the fixtures, the edge cases of floats, and n random rows
// without NaN, which the JSON reader of these versions of Java's Avro does not take.
func jsonSamples(n int) (samples []sample) {
	for _, row := range fixtureRows() {
		samples = append(samples, sample{schema: fixtureSchema(), row: row})
	}
	floats := must(avro.NewSchema("", "floats", []avro.Column{{Name: "f", Type: "FLOAT32"}, {Name: "d", Type: "FLOAT64"}}))
	for i, d := range edgeDoubles {
		s := sample{schema: floats}
		if s.row = []*structpb.Value{s.float(float64(edgeFloats[i%len(edgeFloats)])), s.float(d)}; !s.hasNaN {
			samples = append(samples, s)
		}
	}
	random := rapid.Custom(drawSample).Filter(func(s sample) bool { return !s.hasNaN })
	for seed := range n {
		samples = append(samples, random.Example(seed))
	}
	return samples
}

func TestJavaReadsOurJSON(t *testing.T) {
	t.Parallel()
	var jars []string
	for _, name := range []string{"avro", "avro-guava-dependencies", "jackson-core-asl", "jackson-mapper-asl", "slf4j-api", "slf4j-nop"} {
		jars = append(jars, proctest.Need(t, "/usr/share/java/"+name+".jar"))
	}
	proctest.Need(t, "javac")
	var in, want, stderr strings.Builder
	for _, s := range jsonSamples(300) {
		fmt.Fprintf(&in, "%s\n%s\n", s.schema, must(s.schema.Append(nil, event.JSON, s.row)))
		fmt.Fprintln(&want, base64.StdEncoding.EncodeToString(must(s.schema.Append(nil, event.Binary, s.row))))
	}
	for _, row := range documentRows() {
		fmt.Fprintf(&in, "%s\n%s\n", documentSchema, must(documentSchema.Append(nil, event.JSON, row)))
		fmt.Fprintln(&want, base64.StdEncoding.EncodeToString(must(documentSchema.Append(nil, event.Binary, row))))
	}
	for _, s := range jsonSamples(20) {
		schema := s.schema.WithBefore()
		fmt.Fprintf(&in, "%s\n%s\n", schema, must(schema.AppendChange(nil, event.JSON, s.row, s.row)))
		fmt.Fprintln(&want, base64.StdEncoding.EncodeToString(must(schema.AppendChange(nil, event.Binary, s.row, s.row))))
	}
	cmd := exec.CommandContext(t.Context(), proctest.Need(t, "java"), "-XX:TieredStopAtLevel=1", "-cp", strings.Join(jars, ":"), "testdata/Transcode.java")
	cmd.Stdin, cmd.Stderr = strings.NewReader(in.String()), &stderr
	got, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}
	if diff := cmp.Diff(want.String(), string(got)); diff != "" {
		t.Errorf("(-our binary +Java's binary of our JSON):\n%s", diff)
	}
}

func TestPubSubAcceptsOurMessages(t *testing.T) {
	t.Parallel()
	env := speztest.New(t, speztest.Config{GooglePubSub: true})
	ctx, cancel := context.WithTimeout(t.Context(), proctest.Patience)
	defer cancel()
	project, admin := "projects/"+env.Project, env.PubSub.TopicAdminClient
	for i, s := range jsonSamples(15) {
		id := s.schema.Name() + "-" + strconv.Itoa(i)
		stored, err := env.Schemas.CreateSchema(ctx, &pubsubpb.CreateSchemaRequest{
			Parent: project, SchemaId: id, Schema: &pubsubpb.Schema{Type: pubsubpb.Schema_AVRO, Definition: s.schema.String()},
		})
		if err != nil {
			t.Fatalf("%s: %v", s.schema, err)
		}
		for f, encoding := range map[event.Format]pubsubpb.Encoding{event.JSON: pubsubpb.Encoding_JSON, event.Binary: pubsubpb.Encoding_BINARY} {
			topic := must(admin.CreateTopic(ctx, &pubsubpb.Topic{
				Name: project + "/topics/" + id + string(f), SchemaSettings: &pubsubpb.SchemaSettings{Schema: stored.GetName(), Encoding: encoding},
			}))
			publish := func(data []byte) error {
				_, err := admin.Publish(ctx, &pubsubpb.PublishRequest{Topic: topic.GetName(), Messages: []*pubsubpb.PubsubMessage{{Data: data}}})
				return err
			}
			data := must(s.schema.Append(nil, f, s.row))
			if err := publish(data); err != nil {
				t.Errorf("%s %q: %v", f, data, err)
			}
			if i == 0 && status.Code(publish(data[:len(data)/2])) != codes.InvalidArgument {
				t.Errorf("half a row in %s was not refused, so the emulator checks nothing", f)
			}
		}
	}
}

// Types and values here come from the emulator, not from our idea of them. Each
// column is a type, its Avro type, and literals for one row each.
var liveColumns = map[databasepb.DatabaseDialect][][]string{
	databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL: {
		{"BOOL", "boolean", "true", "false"},
		{"INT64", "long", "-9223372036854775808", "9223372036854775807"},
		{"FLOAT32", "float", "CAST(0.1 AS FLOAT32)", "CAST('-inf' AS FLOAT32)"},
		{"FLOAT64", "double", "1.7976931348623157e308", "CAST('nan' AS FLOAT64)"},
		{"STRING(20)", "string", `'é"\x00😀'`, "''"},
		{"BYTES(MAX)", "bytes", `b'\x00\xff'`, "b''"},
		{"TIMESTAMP", "string", "TIMESTAMP '0001-01-01T00:00:00Z'", "TIMESTAMP '9999-12-31T23:59:59.999999999Z'"},
		{"DATE", "string", "DATE '0001-01-01'", "DATE '9999-12-31'"},
		{"NUMERIC", "string", "NUMERIC '99999999999999999999999999999.999999999'", "NUMERIC '-1e-9'"},
		{"JSON", "string", `JSON '{"n":18446744073709551615}'`, "JSON 'null'"},
	},
	databasepb.DatabaseDialect_POSTGRESQL: {
		{"bool", "boolean", "true", "false"},
		{"int8", "long", "-9223372036854775807", "9223372036854775807"},
		{"float4", "float", "'0.1'::float4", "'-Infinity'::float4"},
		{"float8", "double", "'5e-324'::float8", "'NaN'::float8"},
		{"varchar(20)", "string", `'é"😀'`, "''"},
		{"text", "string", `'\'`, "''"},
		{"bytea", "bytes", `'\x00ff'::bytea`, "''::bytea"},
		{"timestamptz", "string", "'0001-01-01T00:00:00Z'::timestamptz", "'9999-12-31T23:59:59.999999Z'::timestamptz"},
		{"date", "string", "'0001-01-01'::date", "'9999-12-31'::date"},
		{"numeric", "string", "'1e100'::numeric", "'NaN'::numeric"},
		{"jsonb", "string", `'{"n":1e100}'::jsonb`, "'null'::jsonb"},
	},
}

func TestEveryTypeFromSpanner(t *testing.T) {
	t.Parallel()
	for d, columns := range liveColumns {
		t.Run(d.String(), func(t *testing.T) {
			t.Parallel()
			schema, rows := readLiveTable(t, dialect.Dialect(d), columns)
			for i, c := range columns {
				for _, want := range []string{
					fmt.Sprintf(`"name":"c%d","type":["null",%q]`, i, c[1]),
					fmt.Sprintf(`"name":"a%d","type":["null",{"type":"array","items":["null",%q]}]`, i, c[1]),
				} {
					if !strings.Contains(schema.String(), want) {
						t.Errorf("%s: no %s in %s", c[0], want, schema)
					}
				}
			}
			for i, row := range rows {
				for _, f := range formats {
					data, err := schema.Append(nil, f, row)
					if diff := cmp.Diff(row, must(schema.Decode(f, must(data, err))), exactly); diff != "" {
						t.Errorf("row %d in %s (-Spanner +decoded):\n%s", i, f, diff)
					}
				}
			}
		})
	}
}

// readLiveTable stores each type as a scalar and an array, in two rows of values
// and one of NULLs, and reads them back.
func readLiveTable(t *testing.T, d dialect.Dialect, columns [][]string) (*avro.Schema, [][]*structpb.Value) {
	defs, names, values := d.Pick("id INT64 NOT NULL", "id int8 PRIMARY KEY"), "id", []string{"0", "1"}
	for i, c := range columns {
		defs += fmt.Sprintf(", c%[1]d %[2]s, a%[1]d "+d.Pick("ARRAY<%[2]s>", "%[2]s[]"), i, c[0])
		names += fmt.Sprintf(", c%[1]d, a%[1]d", i)
		for row := range values {
			values[row] += fmt.Sprintf(", %[1]s, ARRAY[%[1]s, NULL]", c[2+row])
		}
	}
	env := speztest.New(t, speztest.Config{Dialect: databasepb.DatabaseDialect(d), DDL: []string{"CREATE TABLE t (" + defs + d.Pick(") PRIMARY KEY (id)", ")")}})
	must(env.Spanner.ReadWriteTransaction(t.Context(), func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		_, err := tx.BatchUpdate(ctx, []spanner.Statement{
			{SQL: "INSERT INTO t (" + names + ") VALUES (" + values[0] + "), (" + values[1] + ")"}, {SQL: "INSERT INTO t (id) VALUES (2)"},
		})
		return err
	}))
	query := func(sql string) (rows [][]*structpb.Value) {
		must(0, env.Spanner.Single().Query(t.Context(), spanner.NewStatement(sql)).Do(func(r *spanner.Row) error {
			row := make([]*structpb.Value, r.Size())
			for i := range row {
				row[i] = r.ColumnValue(i)
			}
			rows = append(rows, row)
			return nil
		}))
		return rows
	}
	var cols []avro.Column
	for _, c := range query("SELECT column_name, spanner_type, is_nullable FROM information_schema.columns WHERE table_name = 't' ORDER BY ordinal_position") {
		cols = append(cols, avro.Column{Name: c[0].GetStringValue(), Type: c[1].GetStringValue(), Nullable: c[2].GetStringValue() == "YES"})
	}
	rows := query("SELECT * FROM t ORDER BY id")
	if len(rows) != 3 {
		t.Fatalf("read %d rows", len(rows))
	}
	return must(avro.NewSchema("", "t", cols)), rows
}
