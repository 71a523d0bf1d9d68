package archiver_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// store writes events of one schema and day as one object, and returns its name.
func (r *rig) store(events []archiver.Event) string {
	kind := archive.Kind{Schema: avro.NewArchive(events[0].Schema), Format: events[0].Format}
	var blocks archive.Blocks
	for _, e := range events {
		blocks.Add(must(kind.Schema.Append(nil, &e.Event)))
	}
	object := must(archive.ParseLocation(location)).BatchObject(kind, events[0].CommitTime, &blocks)
	r.put(object.Name, object.Data)
	return object.Name
}

func TestReadsOnlyTheFoldersItNeeds(t *testing.T) {
	r := newRig(t)
	orders := changes(tableSchema("Orders"), 96, time.Hour)
	r.archive(slices.Concat(orders, changes(tableSchema("Other"), 96, time.Hour)))
	r.Inject(speztest.Fault{Err: status.Error(codes.PermissionDenied, "not needed"), Match: func(c speztest.Call) bool {
		return strings.Contains(c.Object, "Other") || strings.Contains(c.Object, "spez_date=") && !strings.Contains(c.Object, "2026-03-02")
	}})
	r.wantEvents(archiver.ReaderConfig{Tables: []string{"orders", "Orders", "Absent"}, From: orders[14].CommitTime, To: orders[20].CommitTime}, orders[14:20])
	r.wantEvents(archiver.ReaderConfig{Tables: []string{"Orders"}, From: orders[12].CommitTime.In(time.FixedZone("", -3600)), To: orders[36].CommitTime}, orders[12:36])
}

func TestDayLargerThanMemory(t *testing.T) {
	r := newRig(t)
	events := changes(tableSchema("Orders"), 4000, time.Microsecond)
	// Every event is stored twice, shuffled, and one is larger than the buffer and than a prefetch.
	noise := make([]byte, 400<<10)
	rng := rand.New(rand.NewPCG(3, 4))
	for i := range noise {
		noise[i] = byte('!' + rng.IntN(90))
	}
	events = append(events, newEvent(events[0].Schema, event.JSON, noon, text("99"), text(string(noise))))
	twice := slices.Concat(events, events)
	rng.Shuffle(len(twice), func(i, j int) { twice[i], twice[j] = twice[j], twice[i] })
	for chunk := range slices.Chunk(twice, 200) {
		r.store(chunk)
	}
	dir := t.TempDir()
	r.wantEvents(archiver.ReaderConfig{MaxBufferBytes: 64 << 10, TempDir: dir}, events)
	for range r.reader(archiver.ReaderConfig{MaxBufferBytes: 64 << 10, TempDir: dir}).Events(t.Context()) {
		break
	}
	if left := must(os.ReadDir(dir)); len(left) > 0 {
		t.Errorf("temporary files are left: %v", left)
	}
	if got, errs := r.read(archiver.ReaderConfig{MaxBufferBytes: 64 << 10, TempDir: filepath.Join(dir, "absent")}); len(got) > 0 || len(errs) != 1 {
		t.Errorf("with no room to sort: %d events and %v, want only an error", len(got), errs)
	}
}

func TestBadObjectsAreNamedAndTheRestIsRead(t *testing.T) {
	r := newRig(t)
	events := changes(tableSchema("Orders"), 20, time.Second)
	name := r.store(events)
	good, day := r.get(name), path.Dir(name)+"/"
	bad := map[string][]byte{
		"shop/readme.txt":                   []byte("hello"),
		"shop/spez_table=Orders/stray.avro": good,
		day + "notes.txt":                   []byte("hello"),
		day + "empty.avro":                  nil,
		day + "cut.avro":                    good[:len(good)-30],
		day + "newer.avro":                  bytes.Replace(good, []byte("spez.version\x021"), []byte("spez.version\x023"), 1),

		"shop/spez_table=Orders/spez_date=2026-03-09/moved.avro": good,
	}
	for name, data := range bad {
		r.put(name, data)
	}
	r.put("shop/spez_table=Orders/spez_date=soon/x.avro", good)
	bad["shop/spez_table=Orders/spez_date=soon/"] = nil
	r.put(day, nil)
	r.put("shop/neighbour/x", good)

	got, errs := r.read(archiver.ReaderConfig{})
	sameEvents(t, got, events)
	for _, err := range errs {
		e, ok := errors.AsType[*archiver.ObjectError](err)
		if !ok {
			t.Fatal(err)
		}
		name := strings.TrimPrefix(e.URL, "gs://archive/")
		if _, ok := bad[name]; !ok {
			t.Errorf("reported in error: %v", e)
		}
		delete(bad, name)
	}
	for name := range bad {
		t.Errorf("%s was not reported", name)
	}
}

// Going on past an object that could not be fetched would replay a row out of order.
func TestFailedDownloadEndsTheReading(t *testing.T) {
	r := newRig(t)
	events := changes(tableSchema("Orders"), 20, time.Second)
	r.store(events[10:])
	first := r.store(events[:10])
	r.Inject(speztest.Fault{Method: "ReadObject", Err: status.Error(codes.PermissionDenied, "no"), Match: func(c speztest.Call) bool { return c.Object == first }})
	got, errs := r.read(archiver.ReaderConfig{})
	if len(got) > 0 || len(errs) != 1 || !strings.Contains(errs[0].Error(), "roles/storage.objectViewer") {
		t.Errorf("got %d events and %v, want only an error that names the role", len(got), errs)
	}
}

func TestReplayKeepsOrderThroughFailures(t *testing.T) {
	r := newRig(t)
	events := changes(tableSchema("Orders"), 9000, time.Millisecond) // more than a round
	r.store(events[4000:])
	r.store(events[:4100])
	r.put("shop/foreign", []byte("x"))
	refused := events[77].ID

	var mu sync.Mutex
	calls, got, latest := 0, 0, map[string]string{}
	sink := poller.SinkFunc(func(_ context.Context, b poller.Batch) error {
		mu.Lock()
		defer mu.Unlock()
		if calls++; calls%10 == 0 {
			return errDown
		}
		if slices.ContainsFunc(b.Events, func(e event.Event) bool { return e.ID == refused }) {
			return poller.Permanent(errors.New("too large"))
		}
		for _, e := range b.Events {
			if e.ID <= latest[e.RowID()] || b.OrderingKey != event.OrderingKey("Orders", e.Lane(4)) {
				t.Errorf("event %s came after %s, with key %q", e.ID, latest[e.RowID()], b.OrderingKey)
			}
			latest[e.RowID()], got = e.ID, got+1
		}
		return nil
	})
	sent, err := r.reader(archiver.ReaderConfig{}).Replay(t.Context(), func(string) (archiver.Destination, error) {
		return archiver.Destination{Sink: sink, OrderingLanes: 4}, nil
	})
	if sent != 8999 || got != 8999 || !errors.Is(err, archiver.ErrIncomplete) || !strings.HasSuffix(err.Error(), ": 2") {
		t.Errorf("Replay = %d, %v, and the sink got %d; want 8999 and two left out", sent, err, got)
	}

	r.Inject(speztest.Fault{Method: "Publish", Err: status.Error(codes.PermissionDenied, "no")})
	_, err = r.reader(archiver.ReaderConfig{}).Replay(t.Context(), func(string) (archiver.Destination, error) { return archiver.Destination{Sink: r.sink}, nil })
	if status.Code(err) != codes.PermissionDenied {
		t.Errorf("Replay = %v, want the refusal", err)
	}
}
