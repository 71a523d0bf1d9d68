package searchsink_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/big"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/internal/searchtest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copycheck"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/searchsink"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/sinktest"
)

// All the checks share one server, which takes half a minute to start.
func TestLongAgainstARealServer(t *testing.T) {
	proctest.Long(t)
	server := searchtest.Start(t)
	for name, check := range map[string]func(*testing.T, *searchtest.Server){
		"conformance":                    checkConformance,
		"every type is kept and found":   checkTypes,
		"nothing goes back or returns":   checkNoReturn,
		"a user's mapping":               checkOwnMapping,
		"another program's index":        checkForeignIndex,
		"a busy server":                  checkBusy,
		"damage starts a resync":         checkDamage,
		"an index deleted under a feed":  checkDeletedWhileRunning,
		"a cluster that has gone back":   checkRestoredCluster,
		"damage within a resync":         checkDamageWithinAResync,
		"the mapping follows the schema": checkSchemaChanges,
		"verify and repair":              checkVerify,
		"stored notes and tombstones":    checkStored,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(t, server)
		})
	}
}

func checkConformance(t *testing.T, server *searchtest.Server) {
	sinktest.Run(t, func(t *testing.T, _ *speztest.Env) sinktest.Subject {
		f := newFront(t, server)
		return sinktest.Subject{
			Sink: f.sink(), Copy: true, JSON: true,
			Take: func() (events []event.Event) {
				for _, h := range f.hits("").Array() {
					events = append(events, event.Event{Data: []byte(h.Get("_source").Raw)})
				}
				return events
			},
			Hang: func() func() {
				return f.answer(func(_ http.ResponseWriter, r *http.Request) bool {
					_, _ = io.Copy(io.Discard, r.Body)
					<-r.Context().Done()
					return true
				})
			},
			Break: func() func() {
				f.do("PUT", "orders/_settings", `{"index.blocks.write":true}`)
				return func() { f.do("PUT", "orders/_settings", `{"index.blocks.write":false}`) }
			},
		}
	})
}

func checkTypes(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, `CREATE TABLE Orders (ID INT64, Item STRING(MAX), Paid BOOL, Weight FLOAT64, Total NUMERIC,
		Due DATE, Seen TIMESTAMP, Seal BYTES(MAX), Doc JSON, Sizes ARRAY<INT64>) PRIMARY KEY (ID, Item)`)
	total, _ := new(big.Rat).SetString("99999999999999999999999999999.999999999")
	at := s.apply(spanner.InsertMap("Orders", map[string]any{
		"ID": int64(math.MaxInt64), "Item": "Red, 50% wool", "Paid": true, "Weight": math.NaN(), "Total": total,
		"Due": "0001-01-01", "Seen": "9999-12-31T23:59:59.999999999Z", "Seal": []byte{0, 255}, "Doc": `{"a":1}`,
		"Sizes": []int64{1, 2},
	}), spanner.InsertMap("Orders", map[string]any{"ID": nil, "Item": ""}))
	must(0, s.run(s.sink()))
	found := s.hits(`{"query":{"bool":{"must":[{"match":{"Item":"wool"}},{"term":{"Item.keyword":"Red, 50% wool"}},
		{"term":{"ID":9223372036854775807}},{"term":{"Paid":true}},{"range":{"Total":{"gt":1e28}}},{"term":{"Sizes":2}},
		{"range":{"Due":{"lt":"1000-01-01"}}},{"range":{"Seen":{"gt":"9999-01-01"}}}]}}}`).Get("0")
	const want = `["9223372036854775807,Red%2C 50%25 wool",9223372036854775807,"NaN",` +
		`"99999999999999999999999999999.999999999","9999-12-31T23:59:59.999999999Z","AP8="]`
	if got := found.Get("[_id,_source.ID,_source.Weight,_source.Total,_source.Seen,_source.Seal]").Raw; got != want {
		t.Errorf("found %s", got)
	}
	if version := found.Get("_version").Int(); version < at.UnixNano() ||
		!s.do("GET", "orders/_doc/%25null,", "").Get("found").Bool() {
		t.Errorf("the version is %d, for a row of %v", version, at)
	}
}

// recording returns a sink that keeps the batches that it has passed on.
func recording(sink poller.Sink) (poller.Sink, func() []poller.Batch) {
	var mu sync.Mutex
	var batches []poller.Batch
	return poller.Wrap(sink, func(ctx context.Context, b poller.Batch, next func(context.Context) error) error {
		mu.Lock()
		batches = append(batches, b)
		mu.Unlock()
		return next(ctx)
	}), func() []poller.Batch { return batches }
}

func checkNoReturn(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.do("PUT", "orders", `{"settings":{"index.gc_deletes":"0s"}}`) // the server forgets a delete at once
	s.apply(put(1, "old"), put(2, "old"))
	sink, sent := recording(s.sink())
	must(0, s.run(sink))
	s.apply(put(1, "new"), remove(2))
	s.catchUp("1=new")
	s.do("POST", "orders/_close", "") // as when a node restarts
	s.do("POST", "orders/_open?wait_for_active_shards=1", "")
	for _, b := range sent() {
		must(0, s.sink().Send(t.Context(), b))
	}
	if got := s.items(); got != "1=new" || len(sent()) == 0 {
		t.Errorf("after %d late batches the index has %s", len(sent()), got)
	}
	s.apply(put(2, "again"))
	s.catchUp("1=new 2=again")
}

func checkOwnMapping(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.do("PUT", "orders", `{"mappings":{"properties":{"ID":{"type":"long"},"Item":{"type":"integer"}}}}`)
	s.apply(put(1, "10"), put(2, "hunter2"), put(3, "30"))
	if err := s.run(s.sink()); !errors.Is(err, poller.ErrRejected) || s.items() != "1=10 3=30" {
		t.Fatalf("the index has %s: %v", s.items(), err)
	}
	rejects := must(s.feed(s.sink(), true).Feed().Rejects(t.Context(), poller.Reject{}, 10))
	if len(rejects) != 1 || !strings.HasSuffix(rejects[0].Reason, "at field Item") ||
		strings.Contains(rejects[0].Reason, "hunter2") {
		t.Errorf("the rejected rows are %+v", rejects)
	}
}

func checkForeignIndex(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.do("PUT", "orders/_doc/9", `{"Item":"theirs"}`)
	s.apply(put(1, "a"))
	if err := s.run(s.sink()); !strings.Contains(fmt.Sprint(err), "no feed has written") || s.items() != "9=theirs" {
		t.Errorf("the index has %s: %v", s.items(), err)
	}
}

func checkBusy(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.catchUp("")
	s.apply(put(1, "a"))
	var refused atomic.Int64
	s.answer(func(w http.ResponseWriter, r *http.Request) bool {
		body := string(must(io.ReadAll(r.Body)))
		r.Body = io.NopCloser(strings.NewReader(body))
		switch {
		case !strings.Contains(body, `"Item":"a"`):
			return false
		case refused.Add(1) == 1:
			w.WriteHeader(http.StatusTooManyRequests)
		case refused.Load() == 2: // one shard's queue is full
			fmt.Fprint(w, `{"errors":true,"items":[{"index":{"status":429,"error":{"type":"rejected_execution_exception"}}}]}`)
		}
		return refused.Load() <= 2
	})
	s.catchUp("1=a")
	if refused.Load() < 3 {
		t.Errorf("the row was sent %d times", refused.Load())
	}
}

func checkDamage(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.apply(put(1, "a"), put(2, "b"))
	s.catchUp("1=a 2=b")
	s.do("POST", "orders/_delete_by_query?refresh=true", `{"query":{"match_all":{}}}`)
	s.catchUp("1=a 2=b")

	// It is emptied while the feed writes, so it is never seen empty.
	s.apply(put(3, "c"))
	s.catchUp("1=a 2=b 3=c")
	s.apply(put(4, "d"))
	s.catchUp("1=a 2=b 3=c 4=d")
	s.do("POST", "orders/_delete_by_query?refresh=true", `{"query":{"range":{"ID":{"lt":4}}}}`)
	s.apply(remove(3), remove(4))
	s.catchUp("1=a 2=b")

	// Another index takes its place, with a document that is long gone.
	s.do("DELETE", "orders", "")
	s.do("PUT", "restored", `{"aliases":{"`+s.cfg.Prefix+`orders":{}}}`)
	s.do("PUT", "restored/_doc/3", `{"ID":3,"Item":"gone"}`)
	s.catchUp("1=a 2=b")

	// A table that has lost its last row is no damage.
	s.apply(remove(1), remove(2))
	s.catchUp("")
	since := func() string {
		return s.do("GET", "spez-copies/_doc/"+s.cfg.Prefix+"orders", "").Get("_source.record.since").Str
	}
	before := since()
	if s.catchUp(""); since() != before || before == "" {
		t.Errorf("a resync began at %s, after that of %s", since(), before)
	}
}

func checkDeletedWhileRunning(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.apply(put(1, "a"))
	p := s.start(s.sink())
	must(0, p.Wait(t.Context(), time.Time{}))
	s.do("DELETE", "orders", "")
	must(0, p.Wait(t.Context(), s.apply(put(2, "b"))))
	if got := s.items(); got != "1=a 2=b" {
		t.Errorf("the new index has %s", got)
	}
	if made := s.do("GET", "orders/_mapping", "").Get("*.mappings._meta.spez"); !made.Bool() {
		t.Error("the server has guessed the new index's mapping")
	}
}

func checkRestoredCluster(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.apply(put(1, "a"))
	s.catchUp("1=a")
	notePath := "spez-copies/_doc/" + s.cfg.Prefix + "orders"
	note := s.do("GET", notePath, "").Get("_source").Raw
	at := s.apply(put(2, "b"))
	s.catchUp("1=a 2=b")
	// The disks are put back, so the index is the same one.
	s.do("DELETE", fmt.Sprint("orders/_doc/2?version_type=external_gte&version=", at.UnixNano()), "")
	s.do("PUT", notePath, note)
	s.catchUp("1=a 2=b")

	// They are put back to a moment within the snapshot.
	s.do("DELETE", fmt.Sprint("orders/_doc/2?version_type=external_gte&version=", at.UnixNano()), "")
	s.do("PUT", notePath, strings.Replace(note, `"filled":true`, `"filled":false`, 1))
	s.catchUp("1=a 2=b")
}

// stepping is a sink whose steps go through a function.
type stepping struct {
	*searchsink.Sink
	step func(step copysink.Step, advance func(copysink.Step) error) error
}

func (s stepping) Describe(table string) poller.Destination {
	d := s.Sink.Describe(table)
	d.Copy = steppingKeeper{d.Copy, s}
	return d
}

type steppingKeeper struct {
	copysink.Keeper
	sink stepping
}

func (k steppingKeeper) Advance(ctx context.Context, feed string, seen copysink.Status, step copysink.Step) error {
	return k.sink.step(step, func(step copysink.Step) error { return k.Keeper.Advance(ctx, feed, seen, step) })
}

// In each case the index loses a version of row 1 while the feed is busy with it, and must have it sent once more.
func checkDamageWithinAResync(t *testing.T, server *searchtest.Server) {
	notePath := func(s *shop) string { return "spez-copies/_doc/" + s.cfg.Prefix + "orders" }
	// backUp returns what puts the disks back. The index stays the same one.
	backUp := func(s *shop) (restore func()) {
		s.do("PUT", "orders/_settings", `{"index.gc_deletes":"0s"}`)
		note, row := s.do("GET", notePath(s), "").Get("_source").Raw, s.do("GET", "orders/_doc/1", "")
		return func() {
			s.do("DELETE", "orders/_doc/1?refresh=true", "")
			s.do("POST", "orders/_close", "") // it forgets the delete's version
			s.do("POST", "orders/_open?wait_for_active_shards=1", "")
			s.do("PUT", "orders/_doc/1?version_type=external&version="+row.Get("_version").Raw, row.Get("_source").Raw)
			s.do("PUT", notePath(s), note)
		}
	}
	// interrupt stops a resync just before its sweep, once the feed has stored how far the index is.
	interrupt := func(s *shop) {
		must(0, s.feed(s.sink(), true).Feed().Resync(s.t.Context()))
		ctx, stop := context.WithCancel(s.t.Context())
		defer stop()
		sweeps := 0
		_ = s.feed(stepping{s.sink(), func(step copysink.Step, advance func(copysink.Step) error) error {
			if sweeps += len(step.Sweep); sweeps == 3 {
				stop()
			}
			step.Sweep = nil
			return advance(step)
		}}, false).Run(ctx)
	}
	for name, befall := range map[string]func(*shop){
		"restored to before it": func(s *shop) {
			restore := backUp(s)
			interrupt(s)
			restore()
		},
		"emptied": func(s *shop) {
			interrupt(s)
			s.do("POST", "orders/_refresh", "")
			s.do("POST", "orders/_delete_by_query?refresh=true", `{"query":{"match_all":{}}}`)
		},
		"restored after it, and then slow to answer": func(s *shop) {
			restore := backUp(s)
			must(0, s.feed(s.sink(), true).Feed().Resync(s.t.Context()))
			s.catchUp("1=a")
			restore()
			var failed atomic.Bool
			s.answer(func(w http.ResponseWriter, r *http.Request) bool {
				first := strings.HasSuffix(r.URL.Path, "_bulk") && !failed.Swap(true)
				if first {
					w.WriteHeader(http.StatusServiceUnavailable)
				}
				return first
			})
			_ = s.run(s.sink()) // it may give up at its start
		},
		"restored just after a step": func(s *shop) {
			restore := backUp(s)
			s.apply(put(1, "b"))
			s.catchUp("1=b")
			restore = sync.OnceFunc(restore)
			must(0, s.run(stepping{s.sink(), func(step copysink.Step, advance func(copysink.Step) error) error {
				defer restore()
				return advance(step)
			}}))
			s.catchUp("1=b")
			s.apply(put(1, "a"))
		},
		"restored under a step": func(s *shop) {
			restore, keeper := backUp(s), s.sink().Describe("Orders").Copy
			s.catchUp("1=a")
			seen := must(keeper.Inspect(s.t.Context(), "", []string{"Orders"}))
			restore()
			step := copysink.Step{Tables: []string{"Orders"}, Through: seen.Through.Add(time.Second)}
			if err := keeper.Advance(s.t.Context(), "", seen, step); !errors.Is(err, copysink.ErrStale) {
				s.t.Errorf("the step gave %v", err)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, server, ordersDDL)
			s.apply(put(1, "a"))
			s.catchUp("1=a")
			befall(s)
			s.catchUp("1=a")
		})
	}
}

func checkSchemaChanges(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.apply(put(1, "a"))
	s.catchUp("1=a")
	must(0, s.env.ApplyDDL(t.Context(), "ALTER TABLE Orders ADD COLUMN Note STRING(MAX)"))
	s.apply(spanner.UpdateMap("Orders", map[string]any{"ID": 1, "Note": "2026-03-01"})) // the server would guess a date
	s.catchUp("1=a")
	if got := s.do("GET", "orders/_mapping", "").Get("*.mappings.properties.Note.type").Str; got != "text" {
		t.Errorf("the new field is %s", got)
	}

	must(0, s.env.ApplyDDL(t.Context(), "ALTER TABLE Orders DROP COLUMN Note"))
	s.catchUp("1=a")
	if s.hits("").Get("0._source.Note").Exists() {
		t.Error("a dropped column's value is still there")
	}
	must(0, s.env.ApplyDDL(t.Context(), "ALTER TABLE Orders ADD COLUMN Note INT64"))
	if err := s.run(s.sink()); !strings.Contains(fmt.Sprint(err),
		"has field Note as text where its column now needs long") {
		t.Errorf("with a column of another type: %v", err)
	}
	s.do("DELETE", "orders", "")
	s.catchUp("1=a")

	// A change that waits in the stream has the column's old type.
	s.apply(spanner.UpdateMap("Orders", map[string]any{"ID": 1, "Item": "b", "Note": 7}))
	must(0, s.env.ApplyDDL(t.Context(), "ALTER TABLE Orders DROP COLUMN Note", "ALTER TABLE Orders ADD COLUMN Note BOOL"))
	s.do("DELETE", "orders", "")
	s.catchUp("1=b")
}

func checkVerify(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.apply(put(1, "a"), put(2, "b"), put(3, "\"é\x01😀"), put(4, "d"), put(5, "e"))
	sink := s.sink()
	p := s.start(sink)
	must(0, p.Wait(t.Context(), time.Time{}))
	s.do("PUT", "orders/_doc/1", `{"ID":1,"Item":"edited"}`)
	s.do("DELETE", "orders/_doc/2", "")
	s.do("PUT", "orders/_doc/9", `{"ID":9}`)
	// Rows that change between the read of the source and that of the index are no differences.
	var once sync.Once
	s.answer(func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, "orders/_mget") && r.URL.Query().Get("_source") == "true" {
			once.Do(func() { _ = p.Wait(t.Context(), s.apply(put(4, "later"), remove(5), put(6, "later"))) })
		}
		return false
	})
	verify := func(repair bool) string {
		var found []string
		must(sink.Verify(t.Context(), copycheck.Config{Feed: p, Table: "Orders", Repair: repair,
			OnDifference: func(d copycheck.Difference) {
				found = append(found, fmt.Sprint(d.Key, " ", d.Problem, " ", d.Repaired))
			}}))
		slices.Sort(found)
		return strings.Join(found, "; ")
	}
	for _, repair := range []bool{false, true} {
		want := fmt.Sprintf("_id=1 differs in Item %t; _id=2 missing %[1]t; _id=9 extra %[1]t", repair)
		if got := verify(repair); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	if got := verify(false); got != "" || s.items() != "1=a 2=b 3=\"é\x01😀 4=later 6=later" {
		t.Errorf("after the repair the index has %s, and verify finds %s", s.items(), got)
	}
}

// The note and the tombstone are as format 1 stores them, and must always be read.
func checkStored(t *testing.T, server *searchtest.Server) {
	s := newShop(t, server, ordersDDL)
	s.catchUp("")
	s.do("PUT", "spez-deleted/_doc/old?refresh=true", `{"index":"`+s.cfg.Prefix+`orders","at":1700000000000000000}`)
	s.apply(put(1, "a"))
	s.apply(remove(1))
	s.catchUp("")
	s.do("POST", "spez-deleted/_refresh", "")
	if left := s.do("GET", "spez-deleted/_search?q=at:*", "").Get("hits.hits.#._id").Array(); len(left) != 1 ||
		left[0].Str == "old" {
		t.Errorf("the tombstones are %v", left)
	}

	const note = `{"format":%d,"identity":"x","through":"2026-03-01T12:00:00Z","witnesses":["1"],
		"record":{"feed":"shop@db","settings":"s","columns":["a"],"since":"2026-03-01T11:00:00Z","filled":true}}`
	keeper, path := s.sink().Describe("Orders").Copy, "spez-copies/_doc/"+s.cfg.Prefix+"orders"
	s.do("PUT", path, fmt.Sprintf(note, 1))
	status := must(keeper.Inspect(t.Context(), "shop@db", []string{"Orders"}))
	if r := status.Records["Orders"]; r.Feed != "shop@db" || !r.Filled || status.Through.Sub(r.Since) != time.Hour {
		t.Errorf("format 1 gives %+v", status)
	}
	s.do("PUT", path, fmt.Sprintf(note, 2))
	if _, err := keeper.Inspect(t.Context(), "shop@db", []string{"Orders"}); !strings.Contains(fmt.Sprint(err),
		"upgrade Spez") {
		t.Errorf("a newer format gives %v", err)
	}
}
