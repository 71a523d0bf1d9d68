package admin

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// picture is all that the server knows at one time. It is made apart from the requests and never
// changed, so that what a request costs does not grow with the tables.
type picture struct {
	local  []localTable
	feeds  reading[[]Feed]
	queues reading[[]Queue]
	// rows are the tables, those that need attention first.
	rows      []row
	queueRows []queueRow // likewise
	byID      map[tableID]int
	points    map[tableID][]point
	attention []item
	totals    totals
	rejected  map[string]int64 // by feed
}

// row is a table as the page shows it.
type row struct {
	SharedTable
	// Rows is what this process has done, where there is no stored state to show.
	Rows   int64   `json:"rows,omitempty"`
	Points []point `json:"points"`
	// error may quote a row.
	error string
}

func (r *row) id() tableID { return tableID{r.Feed, r.Name} }

type queueRow struct {
	Queue
	State     string `json:"state"`
	Attention []item `json:"attention,omitempty"`
}

type totals struct {
	Queues int `json:"queues"`
	// Messages adds up the queues' counts.
	Messages   Queue   `json:"messages"`
	Tables     int     `json:"tables"`
	Rate       float64 `json:"rate"`
	LagSeconds float64 `json:"lag_seconds"`
	Rejected   int64   `json:"rejected"`
	Rows       int64   `json:"rows"`
}

var graveFirst = []string{
	Failing, Stalled, Incomplete, Stopped, NotStarted, Waiting, Behind, Starting, Backfilling, Pausing, Paused,
}

// Gravity is lower for a state that needs attention sooner.
func Gravity(state string) int {
	if i := slices.Index(graveFirst, state); i >= 0 {
		return i
	}
	return len(graveFirst)
}

// draw makes the next picture.
func (s *Server) draw() {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &picture{local: slices.Clone(s.board.tables), feeds: s.feeds.get(), queues: s.queues.get(), byID: map[tableID]int{}, rejected: map[string]int64{}}
	at := p.feeds.time
	for _, f := range p.feeds.value {
		for _, t := range f.Tables {
			p.rows = append(p.rows, row{SharedTable: t})
		}
	}
	if p.merge(); s.cfg.Store == nil {
		at = time.Now()
	}
	slices.SortFunc(p.rows, func(a, b row) int {
		return cmp.Or(Gravity(a.State)-Gravity(b.State), cmp.Compare(min(b.Rejected, 1), min(a.Rejected, 1)), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Feed, b.Feed))
	})
	for i, r := range p.rows {
		p.byID[r.id()] = i
		p.rejected[r.Feed] += r.Rejected
		t := &p.totals
		t.Tables, t.Rate, t.LagSeconds, t.Rejected, t.Rows = t.Tables+1, t.Rate+r.Rate, max(t.LagSeconds, r.LagSeconds), t.Rejected+r.Rejected, t.Rows+r.Rows
	}
	p.addQueues()
	s.charts.add(at, p.rows)
	p.points, p.attention = s.charts.points, attend(p)
	s.picture.Store(p)
}

// feed returns the zero Feed for a table that has no stored state.
func (p *picture) feed(id string) Feed {
	if i := slices.IndexFunc(p.feeds.value, func(f Feed) bool { return f.ID == id }); i >= 0 {
		return p.feeds.value[i]
	}
	return Feed{}
}

func (p *picture) addQueues() {
	for _, q := range p.queues.value {
		p.queueRows = append(p.queueRows, queueRow{q, queueState(q), queueItems(q, p.queues.time)})
		sum := &p.totals.Messages
		p.totals.Queues, sum.Due, sum.Dead, sum.Capped = p.totals.Queues+1, sum.Due+q.Due, sum.Dead+q.Dead, sum.Capped || q.Capped
	}
	slices.SortStableFunc(p.queueRows, func(a, b queueRow) int { return len(b.Attention) - len(a.Attention) })
}

// merge gives the stored tables and the local ones, which are of the same feed, each other's problems. This process knows
// of its own while it cannot store them. Where nothing stored has been read, the local tables are all that there is.
func (p *picture) merge() {
	stored, stale := make(map[string]int, len(p.rows)), p.feeds.err != nil || time.Since(p.feeds.time) > staleAfter
	for i, r := range p.rows {
		stored[strings.ToLower(r.Name)] = i
	}
	for i := range p.local {
		l := &p.local[i]
		n, found := stored[strings.ToLower(l.Name)]
		if !found && !p.feeds.time.IsZero() {
			continue
		} else if !found {
			n = len(p.rows)
			p.rows = append(p.rows, row{Rows: l.Rows, SharedTable: SharedTable{
				Name: l.Name, State: cmp.Or(l.State, Running), LagSeconds: l.Lags[len(l.Lags)-1], Rate: l.Rates[len(l.Rates)-1],
			}})
			if !l.Failing && l.LastError != "" {
				p.rows[n].LastProblem = Problem{What: l.LastError, Since: l.ErrorTime}
			}
		}
		r := &p.rows[n]
		if r.error = l.error; l.Failing && (r.Problem.What == "" || stale) && (!l.Standby || len(r.Owners) == 0) {
			r.Problem, r.State, r.WaitsFor = l.problem, stateWith(l.problem), nil
		}
		if r.Problem.What != "" {
			l.Failing, l.LastError, l.ErrorTime = true, r.Problem.What, time.Now()
		} else if r.LastProblem.Since.After(l.ErrorTime) {
			l.LastError, l.ErrorTime = r.LastProblem.What, r.LastProblem.Since
		}
		if r.State != Running && l.State == "" {
			l.State = r.State
		}
	}
}
