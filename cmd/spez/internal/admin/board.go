package admin

import (
	"cmp"
	"slices"
	"time"
)

const (
	sampleEvery = time.Second
	keptSamples = 120
	chartSpan   = 10 * time.Minute
)

// localTable is this process's work on a table, as status.json has it.
type localTable struct {
	Name      string    `json:"name"`
	Rows      int64     `json:"rows"`
	State     string    `json:"state"`
	Standby   bool      `json:"standby"`
	Lags      []float64 `json:"lags"`  // seconds, oldest first
	Rates     []float64 `json:"rates"` // rows a second
	Failing   bool      `json:"failing"`
	LastError string    `json:"last_error"` // stays after the table has recovered
	ErrorTime time.Time `json:"error_time,omitzero"`

	problem Problem
	error   string
	totals  []total
}

type total struct {
	at   time.Time
	rows int64
}

// board keeps the recent past of this process's work.
type board struct {
	rateOver time.Duration
	// tables is in order of name. It is replaced, and never changed in place.
	tables []localTable
}

func (b *board) sample(now time.Time, tables []Table) {
	next := make([]localTable, len(tables))
	for i, t := range tables {
		v := &next[i]
		if before, found := slices.BinarySearchFunc(b.tables, t.Name, func(v localTable, name string) int { return cmp.Compare(v.Name, name) }); found {
			*v = b.tables[before]
		}
		if v.Failing = t.Problem.What != ""; v.Failing {
			t.Problem.Since = cmp.Or(t.Problem.Since, v.problem.Since, now)
			v.LastError, v.ErrorTime = t.Problem.What, now
		}
		for len(v.totals) > 1 && now.Sub(v.totals[1].at) >= b.rateOver {
			v.totals = v.totals[1:]
		}
		v.totals = append(v.totals, total{now, t.Rows})
		rate := float64(max(t.Rows-v.totals[0].rows, 0)) / max(now.Sub(v.totals[0].at), sampleEvery).Seconds()
		v.Name, v.Rows, v.State, v.Standby, v.problem, v.error = t.Name, t.Rows, t.State, t.Standby, t.Problem, t.Error
		v.Lags, v.Rates = push(v.Lags, t.Lag.Seconds()), push(v.Rates, rate)
	}
	slices.SortFunc(next, func(a, b localTable) int { return cmp.Compare(a.Name, b.Name) })
	b.tables = next
}

// push never writes to an element that an earlier picture may be reading.
func push(samples []float64, v float64) []float64 {
	return append(samples[max(len(samples)-keptSamples+1, 0):], v)
}

// point is a table's lag in seconds and its rate, at a time in Unix seconds.
type point [3]float64

type tableID struct{ feed, name string }

// charts keeps each table's points of the last minutes, oldest first.
type charts struct {
	drawn  time.Time
	points map[tableID][]point
}

// add adds the tables' figures as of a time, unless it has some that are hardly older.
func (c *charts) add(at time.Time, rows []row) {
	if at.Sub(c.drawn) < readEvery*3/4 {
		return
	}
	next, now := make(map[tableID][]point, len(rows)), float64(at.Unix())
	for _, r := range rows {
		points := c.points[r.id()]
		for len(points) > 0 && now-points[0][0] > chartSpan.Seconds() {
			points = points[1:]
		}
		next[r.id()] = append(points, point{now, round(r.LagSeconds), round(r.Rate)})
	}
	c.drawn, c.points = at, next
}

func round(v float64) float64 { return float64(int64(v*100+0.5)) / 100 }

// thin returns about n of the points, with the last.
func thin(points []point, n int) (few []point) {
	step := (len(points) + n - 1) / n
	for i := len(points) - 1; i >= 0; i -= step {
		few = append(few, points[i])
	}
	slices.Reverse(few)
	return few
}
