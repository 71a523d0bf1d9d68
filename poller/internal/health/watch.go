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
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
)

const (
	// blip is how long a failure is given to pass before it counts as trouble.
	blip = time.Second
	// relapse is how soon after its end a problem may come back and still be the same one.
	relapse = 10 * time.Second
	// rateWindow is what a rate is averaged over.
	rateWindow = 10 * time.Second
	// keepPast is how long a problem that has ended is still told of.
	keepPast = time.Hour
	// maxWorded bounds the stored health. Further problems are stored without their words.
	maxWorded = 50
)

// Watch follows the failures and the open sends of one unit, or of the run itself.
type Watch struct {
	board *Board
	// holds reports whether trouble with an activity keeps other tables waiting.
	holds func(problem.Activity) bool
	// troubled spares a healthy unit the lock.
	troubled atomic.Bool

	mu      sync.Mutex
	runs    map[cause]*failures
	sending map[*send]bool
}

type cause struct {
	table    string // folded, or empty for all
	activity problem.Activity
}

// failures is a run of failures with one cause.
type failures struct {
	problem.Problem
	ended time.Time // zero while it goes on
}

type send struct {
	table string
	began time.Time
}

// Watch returns a Watch whose problems count until it is closed.
func (b *Board) Watch(holds func(problem.Activity) bool) *Watch {
	w := &Watch{board: b, holds: holds, runs: map[cause]*failures{}, sending: map[*send]bool{}}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.watches[w] = true
	return w
}

// Close ends the watch's problems.
func (w *Watch) Close() {
	w.board.mu.Lock()
	defer w.board.mu.Unlock()
	delete(w.board.watches, w)
}

// Failed notes a failure with a table, or with all tables if the name is empty. It is trouble until [Watch.Ended].
func (w *Watch) Failed(table string, activity problem.Activity, err error) {
	t, now := w.board.table(table), time.Now()
	p := Describe(activity, err)
	p.Table, p.Since, p.Holds = t.name, now, w.holds(activity)
	w.board.mu.Lock()
	t.past = p
	w.board.mu.Unlock()

	w.mu.Lock()
	defer w.mu.Unlock()
	key := cause{catalog.Fold(table), activity}
	for s := range w.sending {
		if activity == problem.Sending && s.table == t.name && s.began.Before(p.Since) {
			p.Since = s.began
		}
	}
	if before := w.runs[key]; before != nil && (before.ended.IsZero() || now.Sub(before.ended) < relapse) {
		p.Since = before.Since
	}
	w.runs[key] = &failures{Problem: p}
	w.troubled.Store(true)
}

// Ended ends the problems that over picks. It is given each one's folded table.
func (w *Watch) Ended(over func(table string, activity problem.Activity) bool) {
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

func (w *Watch) problems(now time.Time, patience time.Duration) (found []problem.Problem) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, run := range w.runs {
		if run.ended.IsZero() && now.Sub(run.Since) >= blip {
			found = append(found, run.Problem)
		}
	}
	for s := range w.sending {
		if now.Sub(s.began) >= patience {
			found = append(found, problem.Problem{
				Table: s.table, Activity: problem.Sending, Since: s.began, Stalled: true, Holds: w.holds(problem.Sending),
				What: "the destination does not answer", Fix: waitFix,
			})
		}
	}
	return found
}

// Problems returns the gravest problem of each table that has any, gravest first. A batch
// is in trouble once it has been on its way for longer than patience.
func (b *Board) Problems(now time.Time, patience time.Duration) (all []problem.Problem) {
	b.mu.Lock()
	watches := slices.Collect(maps.Keys(b.watches))
	b.mu.Unlock()
	for _, w := range watches {
		all = append(all, w.problems(now, patience)...)
	}
	slices.SortFunc(all, Graver)
	seen := map[string]bool{}
	return slices.DeleteFunc(all, func(t problem.Problem) bool {
		repeat := seen[t.Table]
		seen[t.Table] = true
		return repeat
	})
}

// Graver orders problems: a failure comes before a silence, and then the older first.
func Graver(a, b problem.Problem) int {
	if a.Stalled != b.Stalled {
		return map[bool]int{true: 1, false: -1}[a.Stalled]
	}
	return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Table, b.Table))
}

// Report returns what the replica is to store. Rates are averages between its calls.
func (b *Board) Report(now time.Time, patience time.Duration) state.Health {
	h := state.Health{Rates: map[string]state.Rate{}}
	// If this is ever stored, storing works again.
	h.Problems = slices.DeleteFunc(b.Problems(now, patience), func(t problem.Problem) bool { return t.Activity == problem.Checkpointing })
	for i := maxWorded; i < len(h.Problems); i++ {
		h.Problems[i].What, h.Problems[i].Fix = "see the log", ""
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
	slices.SortFunc(h.Past, func(a, b problem.Problem) int { return b.Since.Compare(a.Since) })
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
