package feed

import (
	"fmt"
	"strings"
	"time"

	"github.com/spez/spez/poller"
)

// Backfill returns a function that describes the backfills in progress, or
// returns "" if there are none. The function is for one goroutine.
func (f *Feed) Backfill() func() string {
	since, before := time.Now(), map[string]int64{}
	return func() string {
		all := f.Progress()
		line := describeBackfill(all, before, time.Since(since))
		since = time.Now()
		for _, p := range all {
			before[p.Table] = p.Rows
		}
		return line
	}
}

func describeBackfill(all []poller.Progress, before map[string]int64, elapsed time.Duration) string {
	var names []string
	var rows, bytes, fresh, read, total int64
	measured := true
	for _, p := range all {
		if p.Backfilling {
			read, total, measured = read+p.Backfill.Rows, total+p.Backfill.Total, measured && p.Backfill.Total > 0
			names, rows, bytes, fresh = append(names, p.Table), rows+max(p.Rows, p.Backfill.Rows), bytes+p.Bytes, fresh+p.Rows-before[p.Table]
		}
	}
	what := strings.Join(names, ", ")
	switch {
	case len(names) == 0:
		return ""
	case len(names) > 3:
		what = fmt.Sprint(len(names), " tables")
	}
	if measured {
		what += " (" + Share(read, total) + ")"
	}
	return fmt.Sprintf("backfilling %s: %d rows, %.1f MB, %.0f rows/s", what, rows, float64(bytes)/1e6, float64(fresh)/elapsed.Seconds())
}

// Share words how far a backfill has got against its estimated total.
func Share(rows, total int64) string {
	return fmt.Sprintf("%d%% of about %d rows", min(100*rows/total, 99), total)
}

// Summary words a preview's counts.
func Summary(v poller.Preview) string {
	return fmt.Sprintf("of the first %d rows, %d would be sent, %d dropped and %d rejected", v.Rows, v.Sent, v.Rows-v.Sent-v.Rejected, v.Rejected)
}
