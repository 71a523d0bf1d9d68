package scan

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/tableplan"
)

// A probe is one strong query that stands in for the polls of several idle tables. It says
// which of them have a row after their position, by the same test as their own queries, so its
// timestamp ends an empty window for each of the others. No other answer is acted on: a table
// that has rows, or whose probe failed or was slow, polls for itself at once.

// probeTables is the most tables in a probe. It is far inside Spanner's limits on unions
// and parameters, and bounds how many polls one table can hold up or spoil.
const probeTables = 20

// probeLimit is how long a probe may take, beyond a slow round trip.
func probeLimit(t *tableplan.Table) time.Duration { return min(t.PollInterval/2, 2*time.Second) }

// Probes groups a replica's idle tables. The zero value is ready, and safe for concurrent use.
type Probes struct {
	mu sync.Mutex
	// groups has the group of each table that has been idle, which it keeps.
	groups map[*tableplan.Table]*group
	// newest has the group that is being filled, for each poll interval.
	newest map[time.Duration]*group
}

// group is the tables that share probes. The lock of [Probes] guards it.
type group struct {
	size int
	// plans are those in the SQL. A table that sits a probe out stays there, switched
	// off, so that Spanner need not plan a new text whenever one wakes.
	plans     []*tableplan.Plan
	next      *probe // booked, and not yet begun
	lastBegan time.Time
}

// probe is one query of a group. The first table that needs its answer runs it.
type probe struct {
	group *group
	due   time.Time
	asked map[*tableplan.Table]tableplan.Question

	done chan struct{} // closed once the rest is set
	// empty are the questions to which the answer was no, as of at.
	empty []tableplan.Question
	at    time.Time
	err   error
}

// book adds a question to the next probe of its table's group, which is due within the poll interval.
func (ps *Probes) book(q tableplan.Question) *probe {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	t, now := q.Plan.Table, time.Now()
	g := ps.groupOf(t)
	if g.next == nil {
		// Counting from the last probe's start makes up for the second query that a new row takes.
		due := g.lastBegan.Add(t.PollInterval)
		if due.Before(now) {
			due = now.Add(t.PollInterval)
		}
		g.next = &probe{group: g, due: due, asked: map[*tableplan.Table]tableplan.Question{}, done: make(chan struct{})}
	}
	g.next.asked[t] = q
	return g.next
}

func (ps *Probes) groupOf(t *tableplan.Table) *group {
	if ps.groups == nil {
		ps.groups, ps.newest = map[*tableplan.Table]*group{}, map[time.Duration]*group{}
	}
	if ps.groups[t] == nil {
		if g := ps.newest[t.PollInterval]; g == nil || g.size == probeTables {
			ps.newest[t.PollInterval] = &group{}
		}
		ps.groups[t] = ps.newest[t.PollInterval]
		ps.groups[t].size++
	}
	return ps.groups[t]
}

// answer returns a time as of which the answer to a question is no, or zero if the probe does not show that.
func (ps *Probes) answer(ctx context.Context, p *probe, q tableplan.Question, limit time.Duration) (emptyAt time.Time, err error) {
	if questions, first := ps.begin(p); first {
		if questions != nil {
			p.empty, p.at, p.err = ask(ctx, q.Plan.Table, questions, limit)
		}
		if ctx.Err() != nil { // this table has stopped, which is no fault of the group's
			p.err = nil
		}
		ps.end(p)
	}
	select {
	case <-p.done:
	case <-ctx.Done():
		return emptyAt, ctx.Err()
	}
	if p.err == nil && slices.Contains(p.empty, q) {
		emptyAt = p.at
	}
	return emptyAt, p.err
}

// begin closes a probe to bookings, and reports whether the caller is the first to do so.
// There are no questions if one table alone has booked it, since its own poll costs no more.
func (ps *Probes) begin(p *probe) (questions []tableplan.Question, first bool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	g := p.group
	if g.next != p {
		return nil, false
	} else if g.next = nil; len(p.asked) < 2 {
		return nil, true
	}
	g.lastBegan = time.Now()
	for t, q := range p.asked {
		if i := slices.IndexFunc(g.plans, func(plan *tableplan.Plan) bool { return plan.Table == t }); i >= 0 {
			g.plans[i] = q.Plan
		} else {
			g.plans = append(g.plans, q.Plan)
		}
	}
	// The same tables give the same text, whose plan Spanner may still have.
	slices.SortFunc(g.plans, func(a, b *tableplan.Plan) int { return strings.Compare(a.Table.ID, b.Table.ID) })
	for _, plan := range g.plans {
		q, booked := p.asked[plan.Table]
		if !booked {
			q = tableplan.Question{Plan: plan, Off: true}
		}
		questions = append(questions, q)
	}
	return questions, true
}

// end hands out a probe's answer. If it failed, the group's SQL starts afresh. A table
// returns to it only after sound polls of its own, which leaves out one that is gone or forbidden.
func (ps *Probes) end(p *probe) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if p.err != nil {
		p.group.plans = nil
	}
	close(p.done)
}

// ask runs a probe for a table's group.
func ask(ctx context.Context, t *tableplan.Table, questions []tableplan.Question, limit time.Duration) (empty []tableplan.Question, at time.Time, err error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	txn, hasRows := t.Catalog.Client.Single(), map[int64]bool{}
	open := reading.Request{Tag: "spez-probe", Priority: t.Catalog.Priority}.Query(tableplan.Probe(questions))
	err = open(ctx, txn).Do(func(row *spanner.Row) error {
		var place int64
		err := row.Column(0, &place)
		hasRows[place] = true
		return err
	})
	if err != nil {
		return nil, at, err
	}
	for i, q := range questions {
		if !hasRows[int64(i)] && !q.Off {
			empty = append(empty, q)
		}
	}
	at, err = txn.Timestamp()
	return empty, at, err
}
