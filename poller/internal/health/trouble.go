package health

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/state"
)

const (
	// blip is how long a failure is given to pass before it counts as trouble.
	blip = time.Second
	// relapse is how soon after its end a trouble may come back and still be the same one.
	relapse = 10 * time.Second
	// rateWindow is what a rate is averaged over.
	rateWindow = 10 * time.Second
	// keepPast is how long a trouble that has ended is still told of.
	keepPast = time.Hour
	// maxWorded bounds the stored health. Further troubles are stored without their words.
	maxWorded = 50
)

// Watch follows the failures and the open sends of one unit, or of the run itself.
type Watch struct {
	board *Board
	// holds reports whether trouble with an activity keeps other tables waiting.
	holds func(state.Activity) bool
	// troubled spares a healthy unit the lock.
	troubled atomic.Bool

	mu      sync.Mutex
	runs    map[cause]*failures
	sending map[*send]bool
}

type cause struct {
	table    string // folded, or empty for all
	activity state.Activity
}

// failures is a run of failures with one cause.
type failures struct {
	state.Trouble
	ended time.Time // zero while it goes on
}

type send struct {
	table string
	began time.Time
}

// Watch returns a Watch whose troubles count until it is closed.
func (b *Board) Watch(holds func(state.Activity) bool) *Watch {
	w := &Watch{board: b, holds: holds, runs: map[cause]*failures{}, sending: map[*send]bool{}}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.watches[w] = true
	return w
}

// Close ends the watch's troubles.
func (w *Watch) Close() {
	w.board.mu.Lock()
	defer w.board.mu.Unlock()
	delete(w.board.watches, w)
}

// Failed notes a failure with a table, or with all tables if the name is empty. It is trouble until [Watch.Ended].
func (w *Watch) Failed(table string, activity state.Activity, err error) {
	t, now := w.board.table(table), time.Now()
	trouble := state.Trouble{Table: t.name, Activity: activity, Since: now, Holds: w.holds(activity)}
	trouble.What, trouble.Fix = Describe(activity, err)
	w.board.mu.Lock()
	t.past = trouble
	w.board.mu.Unlock()

	w.mu.Lock()
	defer w.mu.Unlock()
	key := cause{catalog.Fold(table), activity}
	for s := range w.sending {
		if activity == state.Sending && s.table == t.name && s.began.Before(trouble.Since) {
			trouble.Since = s.began
		}
	}
	if before := w.runs[key]; before != nil && (before.ended.IsZero() || now.Sub(before.ended) < relapse) {
		trouble.Since = before.Since
	}
	w.runs[key] = &failures{Trouble: trouble}
	w.troubled.Store(true)
}

// Ended ends the troubles that over picks. It is given each one's folded table.
func (w *Watch) Ended(over func(table string, activity state.Activity) bool) {
	if !w.troubled.Load() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	left := false
	for key, run := range w.runs {
		if run.ended.IsZero() && over(key.table, key.activity) {
			run.ended = time.Now()
		}
		left = left || run.ended.IsZero()
	}
	w.troubled.Store(left)
}

// Sending notes that a batch is on its way, until done is called.
func (w *Watch) Sending(table string) (done func()) {
	s := &send{table, time.Now()}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sending[s] = true
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.sending, s)
	}
}

func (w *Watch) troubles(now time.Time, patience time.Duration) (found []state.Trouble) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, run := range w.runs {
		if run.ended.IsZero() && now.Sub(run.Since) >= blip {
			found = append(found, run.Trouble)
		}
	}
	for s := range w.sending {
		if now.Sub(s.began) >= patience {
			found = append(found, state.Trouble{
				Table: s.table, Activity: state.Sending, Since: s.began, Stalled: true, Holds: w.holds(state.Sending),
				What: "the destination does not answer", Fix: waitFix,
			})
		}
	}
	return found
}

// Troubles returns the gravest trouble of each table that has any, gravest first. A batch
// is in trouble once it has been on its way for longer than patience.
func (b *Board) Troubles(now time.Time, patience time.Duration) (all []state.Trouble) {
	b.mu.Lock()
	watches := slices.Collect(maps.Keys(b.watches))
	b.mu.Unlock()
	for _, w := range watches {
		all = append(all, w.troubles(now, patience)...)
	}
	slices.SortFunc(all, Graver)
	seen := map[string]bool{}
	return slices.DeleteFunc(all, func(t state.Trouble) bool {
		repeat := seen[t.Table]
		seen[t.Table] = true
		return repeat
	})
}

// Graver orders troubles: a failure comes before a silence, and then the older first.
func Graver(a, b state.Trouble) int {
	if a.Stalled != b.Stalled {
		return map[bool]int{true: 1, false: -1}[a.Stalled]
	}
	return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Table, b.Table))
}

// Report returns what the replica is to store. Rates are averages between its calls.
func (b *Board) Report(now time.Time, patience time.Duration) state.Health {
	h := state.Health{Rates: map[string]state.Rate{}}
	// If this is ever stored, storing works again.
	h.Troubles = slices.DeleteFunc(b.Troubles(now, patience), func(t state.Trouble) bool { return t.Activity == state.Checkpointing })
	for i := maxWorded; i < len(h.Troubles); i++ {
		h.Troubles[i].What, h.Troubles[i].Fix = "see the log", ""
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for id, t := range b.tables {
		if rate := t.rate(now); rate != (state.Rate{}) {
			h.Rates[id] = rate
		}
		if past := t.past; now.Sub(past.Since) < keepPast {
			past.Fix = ""
			h.Past = append(h.Past, past)
		}
	}
	slices.SortFunc(h.Past, func(a, b state.Trouble) int { return b.Since.Compare(a.Since) })
	h.Past = h.Past[:min(len(h.Past), maxWorded)]
	return h
}

// count is a table's totals at a time.
type count struct {
	at            time.Time
	sent, dropped int64
}

// rate needs the board's lock. It keeps a count for each second of the window, and one from before it.
func (t *table) rate(now time.Time) state.Rate {
	latest := count{now, t.Rows, t.dropped.Load()}
	if now.Sub(t.counts[len(t.counts)-1].at) >= time.Second {
		t.counts = append(t.counts, latest)
	}
	for len(t.counts) > 2 && now.Sub(t.counts[1].at) >= rateWindow {
		t.counts = t.counts[1:]
	}
	first := t.counts[0]
	perSecond := func(n int64) float64 { return math.Round(100*float64(n)/max(now.Sub(first.at).Seconds(), 1)) / 100 }
	return state.Rate{Sent: perSecond(latest.sent - first.sent), Dropped: perSecond(latest.dropped - first.dropped)}
}
