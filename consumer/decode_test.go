package consumer_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"math"
	"math/big"
	"reflect"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/civil"
	"cloud.google.com/go/spanner"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
)

// eventOf makes an event from columns written as "name type", and a JSON list of
// their values in Spanner's wire form.
func eventOf(f event.Format, values string, columns ...string) *consumer.Event {
	var cols []avro.Column
	for _, c := range columns {
		name, sqlType, _ := strings.Cut(c, " ")
		cols = append(cols, avro.Column{Name: name, Type: sqlType, Nullable: true})
	}
	var row structpb.ListValue
	must(0, row.UnmarshalJSON([]byte(values)))
	s := must(avro.NewSchema("", "t", cols))
	return &consumer.Event{Schema: s, Event: event.Event{Table: "t", Op: event.Update, Format: f, Data: must(s.Append(nil, f, row.GetValues()))}}
}

// shout decodes by rules of its own.
type shout string

func (s *shout) DecodeSpanner(v any) error { *s = shout(strings.ToUpper(v.(string))); return nil }

func TestDecodeEachType(t *testing.T) {
	t.Parallel()
	const refused = "refused"
	at, day := time.Date(1, 1, 1, 0, 0, 0, 1, time.UTC), civil.Date{Year: 9999, Month: 12, Day: 31}
	for _, c := range []struct {
		sqlType, value string
		fits, misfits  []any // values that it must give, and types that must refuse it
	}{
		{"BOOL", `true`, []any{true, new(true), spanner.NullBool{Bool: true, Valid: true}}, []any{0, ""}},
		{"INT64", `"300"`, []any{300, uint16(300), new(int64(300)), spanner.NullInt64{Int64: 300, Valid: true}, sql.Null[int]{V: 300, Valid: true}}, []any{int8(0), uint8(0), "", 0.0, time.Time{}}},
		{"INT64", `"-1"`, []any{int8(-1)}, []any{uint64(0)}},
		{"FLOAT64", `0.1`, []any{0.1, spanner.NullFloat64{Float64: 0.1, Valid: true}}, []any{float32(0), 0}},
		{"double precision", `"-Infinity"`, []any{math.Inf(-1), float32(math.Inf(-1))}, nil},
		{"FLOAT32", `0.1`, []any{float32(0.1), float64(float32(0.1)), spanner.NullFloat32{Float32: 0.1, Valid: true}}, nil},
		{"STRING(9)", `"secret"`, []any{"secret", []byte("secret"), shout("SECRET"), spanner.NullString{StringVal: "secret", Valid: true}}, []any{0, time.Time{}, civil.Date{}, big.Rat{}, []string{}}},
		{"BYTES(9)", `"/w=="`, []any{[]byte{0xff}}, []any{""}},
		{"bytea", `""`, []any{[]byte{}, ""}, nil},
		{"TIMESTAMP", `"0001-01-01T00:00:00.000000001Z"`, []any{at, &at, spanner.NullTime{Time: at, Valid: true}}, []any{civil.Date{}}},
		{"DATE", `"9999-12-31"`, []any{day, spanner.NullDate{Date: day, Valid: true}, "9999-12-31"}, []any{time.Time{}}},
		{"NUMERIC", `"1.5e-3"`, []any{*big.NewRat(3, 2000), big.NewRat(3, 2000), spanner.NullNumeric{Numeric: *big.NewRat(3, 2000), Valid: true}}, []any{0.0, 0}},
		{"numeric", `"NaN"`, []any{spanner.PGNumeric{Numeric: "NaN", Valid: true}}, []any{big.Rat{}}},
		{"JSON", `"{\"n\":9007199254740993}"`, []any{
			`{"n":9007199254740993}`, json.RawMessage(`{"n":9007199254740993}`), struct{ N int64 }{9007199254740993},
			spanner.NullJSON{Value: map[string]any{"n": json.Number("9007199254740993")}, Valid: true},
		}, []any{struct{ N int32 }{}}},
		{"jsonb", `"null"`, []any{spanner.PGJsonB{Valid: true}}, nil},
		{"PROTO<google.protobuf.Duration>", `"CAE="`, []any{durationpb.New(time.Second), []byte{8, 1}}, nil},
		{"ENUM<google.protobuf.NullValue>", `"2"`, []any{structpb.NullValue(2)}, nil},
		{"ARRAY<INT64>", `["1", null]`, []any{[]*int{new(1), nil}, []spanner.NullInt64{{Int64: 1, Valid: true}, {}}, []any{int64(1), nil}}, []any{[]int{}, 0}},
		{"date[]", `[]`, []any{[]civil.Date{}}, nil},
		{"ARRAY<DATE>", `null`, []any{[]civil.Date(nil)}, nil},
		{"STRING(9)", `null`, []any{(*string)(nil), spanner.NullString{}, []byte(nil)}, []any{"", time.Time{}}},
	} {
		for _, f := range []event.Format{event.JSON, event.Binary, event.Plain} {
			decode := func(like any) any {
				dst := reflect.New(reflect.StructOf([]reflect.StructField{{Name: "V", Type: reflect.TypeOf(like)}}))
				e := eventOf(f, "["+c.value+"]", "v "+c.sqlType)
				if err := e.Decode(dst.Interface()); err != nil {
					if !strings.Contains(err.Error(), "column v") || strings.Contains(err.Error(), "secret") {
						t.Errorf("the error should name the column and not the value: %v", err)
					}
					return refused
				}
				clear(e.Data) // the result must not depend on it
				return dst.Elem().Field(0).Interface()
			}
			for _, want := range c.fits {
				sameRat := cmp.Comparer(func(a, b big.Rat) bool { return a.Cmp(&b) == 0 })
				sameJSON := cmp.Comparer(func(a, b spanner.PGJsonB) bool { return reflect.DeepEqual(a, b) })
				if diff := cmp.Diff(want, decode(want), sameRat, sameJSON, protocmp.Transform()); diff != "" {
					t.Errorf("%s %s %s into %T (-want +got):\n%s", f, c.sqlType, c.value, want, diff)
				}
			}
			for _, like := range c.misfits {
				if got := decode(like); got != any(refused) {
					t.Errorf("%s %s %s went into %T as %v", f, c.sqlType, c.value, like, got)
				}
			}
		}
	}
}

func TestDecodeMatchesFields(t *testing.T) {
	t.Parallel()
	type Audit struct{ Author, Name string }
	type row struct {
		*Audit
		Key     int64  `spanner:"id"`
		Name    string // hides Audit's
		Skipped string `spanner:"-"`
		Missing string
		note    string
	}
	columns := []string{"ID INT64", "NAME STRING", "author STRING", "Skipped STRING", "note STRING", "Unknown BOOL"}
	got := row{Skipped: "kept", Missing: "from another row", note: "kept"}
	must(0, eventOf(event.Binary, `["1", "n", "a", "s", "x", true]`, columns...).Decode(&got))
	if want := (row{Audit: &Audit{Author: "a"}, Key: 1, Name: "n", Skipped: "kept", note: "kept"}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}

	deleted := eventOf(event.Binary, `["2", null, null, null, null, null]`, columns...)
	deleted.Op = event.Delete
	if err := deleted.Decode(&got); err != nil || got.Key != 2 || got.Name != "" {
		t.Errorf("a delete gave %+v, %v", got, err)
	}
	for _, dst := range []any{nil, got, (*row)(nil), new(int), new(map[string]string), &struct{ ID, Id int }{}} {
		if err := deleted.Decode(dst); err == nil {
			t.Errorf("decoded into %T", dst)
		}
	}
}

func TestDecodeIntoAMap(t *testing.T) {
	t.Parallel()
	got := map[string]any{"stale": 1}
	must(0, eventOf(event.JSON, `["9007199254740993", null, "2026-01-01T00:00:00Z", ["2026-01-02", null], "1.10", "AQ==", 0.5]`,
		"n INT64", "s STRING", "at TIMESTAMP", "days ARRAY<DATE>", "sum NUMERIC", "b BYTES", "f FLOAT32").Decode(&got))
	want := map[string]any{
		"n": int64(9007199254740993), "s": nil, "at": epoch, "days": []any{civil.Date{Year: 2026, Month: 1, Day: 2}, nil},
		"sum": "1.10", "b": []byte{1}, "f": float32(0.5),
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestMuxPicksTheClosestRoute(t *testing.T) {
	t.Parallel()
	var mux consumer.Mux
	var got string
	to := func(name string) consumer.Handler {
		return func(context.Context, *consumer.Event) error { got = name; return nil }
	}
	dispatch := func(table string, op event.Op) error {
		return mux.Dispatch(t.Context(), &consumer.Event{Event: event.Event{Table: table, Op: op}})
	}
	mux.Handle("", to("deletes"), event.Delete)
	mux.Handle("orders", to("orders"))
	mux.Handle("orders", to("new orders"), event.Insert, event.Snapshot)
	if dispatch("users", event.Insert) == nil {
		t.Error("an event with no handler was dropped")
	}
	mux.Default(to("rest"))
	for _, c := range [][3]string{{"Orders", "snapshot", "new orders"}, {"orders", "delete", "orders"}, {"users", "delete", "deletes"}, {"users", "insert", "rest"}} {
		if must(0, dispatch(c[0], event.Op(c[1]))); got != c[2] {
			t.Errorf("%v went to %s", c, got)
		}
	}
	defer func() {
		if recover() == nil {
			t.Error("a route was silently replaced")
		}
	}()
	mux.Handle("ORDERS", to("again"))
}
