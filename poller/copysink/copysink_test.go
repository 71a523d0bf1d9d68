package copysink_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/poller/copysink"
)

func ExampleMark() {
	noon := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	version := event.NewID(event.Change{CommitTime: noon, Snapshot: true})[copysink.RowIDLength:]
	fmt.Println(copysink.Mark(noon) < version, version < copysink.Mark(noon.Add(time.Nanosecond)))
	fmt.Println(copysink.TimeOf(version))
	// Output:
	// true true
	// 2026-03-01 12:00:00 +0000 UTC
}

func TestNumbersOrderARowsChangesWithinACommit(t *testing.T) {
	noon, last := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC), int64(0)
	for _, c := range []event.Change{
		{CommitTime: noon}, {CommitTime: noon, Place: 1}, {CommitTime: noon, Place: 998},
		{CommitTime: noon, Snapshot: true}, {CommitTime: noon.Add(time.Microsecond)},
	} {
		n := copysink.Number(event.NewID(c)[copysink.RowIDLength:])
		if n <= last || !time.Unix(0, n).Truncate(time.Microsecond).Equal(c.CommitTime) {
			t.Errorf("%+v has number %d, after %d", c, n, last)
		}
		last = n
	}
}

func TestATagChangesOnlyWithWhatValuesMean(t *testing.T) {
	tag := copysink.Tag(avro.Column{Name: "Email", Type: "STRING(MAX)", Nullable: true})
	if got := copysink.Tag(avro.Column{Name: "Email", Type: "STRING(80)"}); got != tag {
		t.Errorf("another length gives %s, not %s", got, tag)
	}
	for _, other := range []string{"BYTES(MAX)", "ARRAY<STRING(MAX)>", avro.Hashed} {
		if copysink.Tag(avro.Column{Name: "Email", Type: other}) == tag {
			t.Errorf("%s has the tag of a STRING", other)
		}
	}
}
