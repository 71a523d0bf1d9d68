package postgressink_test

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/civil"
	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
)

func TestNamesAndValuesArrive(t *testing.T) {
	onOneServer(t, map[string]func(*testing.T, *pgtest.Server){
		"every type": everyType, "the nearest, and the exact beside it": nearestValues,
		"any name": oddNames,
	})
}

func TestLongNamesAndValuesArrive(t *testing.T) {
	proctest.Long(t)
	onOneServer(t, map[string]func(*testing.T, *pgtest.Server){
		"any key":              oddKeys,
		"or are rejected once": unstorable,
	})
}

func (r *rig) expectVerified(p running, rows int64) {
	r.t.Helper()
	if differences, report := r.verify(p, false); differences != nil || report.Rows != rows {
		r.t.Errorf("%q in %+v", differences, report)
	}
}

func everyType(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "sales.select", "CREATE SCHEMA sales", "CREATE TABLE sales.`select` (NAME STRING(MAX), `order` BYTES(9), "+
		"b BOOL, i INT64, f FLOAT32, d FLOAT64, n NUMERIC, day DATE, ts TIMESTAMP, j JSON, "+
		"texts ARRAY<STRING(MAX)>, blobs ARRAY<BYTES(9)>, ds ARRAY<FLOAT64>) PRIMARY KEY (`order`, NAME)")
	largest, _ := new(big.Rat).SetString("99999999999999999999999999999.999999999")
	r.apply(put("sales.select", "NAME,order,b,i,f,d,n,day,ts,j,texts,blobs,ds",
		`'); DROP TABLE x; \ é😀`, []byte{0, '\\'}, true, int64(math.MinInt64), float32(0.1), 5e-324, largest,
		civil.Date{Year: 1, Month: 1, Day: 1}, time.Date(9999, 12, 31, 23, 59, 59, 999999000, time.UTC),
		spanner.NullJSON{Value: map[string]any{"a": `\u0000`}, Valid: true},
		[]spanner.NullString{{StringVal: "NULL", Valid: true}, {}, {StringVal: `",\{`, Valid: true}, {Valid: true}},
		[][]byte{{1}, nil}, []float64{math.NaN(), math.Inf(-1), math.Inf(1)},
	), put("sales.select", "NAME,order,texts", "", []byte{}, []string{}))
	p := r.start()
	for range 2 { // a first snapshot goes straight in, and a resync is staged
		r.expectVerified(p, 2)
		r.expect(`SELECT concat_ws('|', "NAME", "order", b, i, f, d, n, day, ts AT TIME ZONE 'UTC', j, to_json(texts), to_json(blobs), ds, _spez_exact)
			FROM sales."select" ORDER BY "NAME"`,
			`|\x|[] '); DROP TABLE x; \ é😀|\x005c|t|-9223372036854775808|0.1|5e-324|99999999999999999999999999999.999999999|0001-01-01|`+
				`9999-12-31 23:59:59.999999|{"a": "\\u0000"}|["NULL",null,"\",\\{",""]|["\\x01",null]|{NaN,-Infinity,Infinity}`)
		must(0, p.Feed().Resync(t.Context()))
	}
}

func nearestValues(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "T", "CREATE TABLE T (k INT64, s STRING(MAX), ts TIMESTAMP, j JSON, l ARRAY<STRING(MAX)>) PRIMARY KEY (k)")
	r.apply(put("T", "k,ts", 1, time.Unix(0, 1999)), put("T", "k,s", 2, "plain"),
		put("T", "k,j,l", 3, spanner.NullJSON{Value: []string{"\x00"}, Valid: true}, []string{"a", "\x00"}))
	p := r.start()
	p.wait()
	r.apply(put("T", "k,s", 4, "a\x00\\b"))
	r.expectVerified(p, 4)
	r.expect(`SELECT concat_ws('|', s, extract(epoch FROM ts), j, l, _spez_exact) FROM "T" ORDER BY k`,
		`0.000001|{"ts": "1970-01-01T00:00:00.000001999Z"} plain ["�"]|{a,�}|{"j": "[\"\\u0000\"]", "l": ["a", "\\u0000"]} a�\b|{"s": "a\\u0000\\\\b"}`)
	r.apply(put("T", "k,s", 4, "mended"))
	p.wait()
	r.expect(`SELECT _spez_exact FROM "T" WHERE k = 4`, "NULL")
}

func oddKeys(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "T,U", "CREATE TABLE T (k STRING(MAX), kt TIMESTAMP, v INT64) PRIMARY KEY (k, kt)",
		"CREATE TABLE U (k INT64, v INT64) PRIMARY KEY (k)")
	whole := time.Unix(0, 0)
	r.apply(put("T", "k,kt,v", "a", time.Unix(0, 1), 1), put("T", "k,kt,v", "a", time.Unix(0, 2), 2), put("T", "k,kt,v", "a", whole, 3),
		put("T", "k,kt,v", "b\x00", whole, 4), put("T", "k,kt,v", "b\ufffd", whole, 5), put("T", "k,kt,v", nil, whole, 6),
		put("T", "k,kt,v", nil, nil, 7), put("U", "k,v", 1, 1))
	p := r.start()
	r.expectVerified(p, 7)
	r.exec(`CREATE TABLE notes (u bigint REFERENCES "U"); INSERT INTO notes VALUES (1)`)
	r.apply(put("T", "k,kt,v", nil, whole, 60), remove("T", "b\x00", whole), remove("T", spanner.NullString{}, spanner.NullTime{}), put("U", "k,v", nil, 2))
	r.apply(put("U", "k,v", nil, 3))
	p.wait()
	r.expect(`SELECT v FROM "T" ORDER BY v`, "1 2 3 5 60")
	r.expect(`SELECT (k, v) FROM "U" ORDER BY v`, "(1,1) (,3)")
	r.expect(`SELECT count(*) FROM pg_constraint WHERE contype = 'f'`, "1")
	must(0, p.Feed().Resync(t.Context()))
	r.expectVerified(p, 5)
}

func oddNames(t *testing.T, server *pgtest.Server) {
	long := strings.Repeat("n", 69)
	r := newRig(t, server, long, fmt.Sprintf("CREATE TABLE %s (%[1]sA INT64, %[1]sB INT64, xmin INT64) PRIMARY KEY (%[1]sA)", long))
	r.apply(put(long, long+"A,"+long+"B,xmin", 1, 2, 3))
	r.once()
	names := postgressink.Renamed(must(r.poller().Schema(t.Context(), long)))
	r.expect(fmt.Sprintf("SELECT (%s, %s, %s) FROM %s", names[long+"."+long+"A"], names[long+"."+long+"B"], names[long+".xmin"], names[long]), "(1,2,3)")
}

func unstorable(t *testing.T, server *pgtest.Server) {
	columns, wide := "k", []any{"wide"}
	for i := range 400 {
		columns, wide = columns+fmt.Sprint(",c", i), append(wide, "twenty-two bytes of it")
	}
	r := newRig(t, server, "T", "CREATE TABLE T ("+strings.ReplaceAll(columns, ",", " STRING(MAX), ")+" STRING(MAX), j JSON) PRIMARY KEY (k)")
	r.exec(`ALTER DATABASE "` + r.query("SELECT current_database()") + `" SET max_stack_depth = '100kB'`)
	long := "long"
	for random := rand.New(rand.NewPCG(1, 1)); len(long) < 6000; {
		long += fmt.Sprintf("%x", random.Uint64())
	}
	r.apply(put("T", "k", "good"), put("T", columns, wide...))
	if err := r.tryOnce(); !errors.Is(err, poller.ErrRejected) {
		t.Fatal(err)
	}
	const sessions = "SELECT sessions FROM pg_stat_database WHERE datname = current_database()"
	r.apply(put("T", "k", long), put("T", "k", "better"), put("T", "k,j", "deep", strings.Repeat("[", 2000)+strings.Repeat("]", 2000)))
	if err := r.tryOnce(); !errors.Is(err, poller.ErrRejected) {
		t.Fatal(err)
	}
	r.expect(`SELECT k FROM "T" ORDER BY k`, "better good")
	r.expect("SELECT rejected FROM spez_progress", "3")
	r.expect("SELECT ("+sessions+") <= 10", "true") // the two pools' worth, whatever was refused
	if rejects := r.rejects(); len(rejects) != 3 {
		t.Fatalf("rejected %q", rejects)
	} else {
		wantError(t, errors.New(rejects[0]), `k="deep"`, "nested too deeply")
		wantError(t, errors.New(rejects[1]), `k="long`, "index row size")
		wantError(t, errors.New(rejects[2]), `k="wide"`, "row is too big")
	}

	r.apply(remove("T", long), put("T", "k,j", "deep", "[]"))
	p := r.start()
	if differences, report := r.verify(p, true); fmt.Sprint(differences) != "[k=wide missing]" || report.Repaired != 0 {
		t.Errorf("%q in %+v", differences, report)
	}
	if rejects := r.rejects(); len(rejects) != 1 {
		t.Errorf("after the repair, rejected %q", rejects)
	}
	r.expect("SELECT rejected FROM spez_progress", "1")
}
