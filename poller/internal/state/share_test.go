package state

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"
)

const lease = 10 * time.Second

// world is a feed with no I/O. A tick is split in two, so that other replicas
// act, and time passes, between a replica's look at the state and its commit.
type world struct {
	t      *testing.T
	random *rand.Rand
	now    time.Time
	leases map[string]Replica
	units  []Unit
	nodes  []*node
	born   int
}

// node is a replica's own beliefs.
type node struct {
	self     Replica
	held     map[int]int64 // tokens by unit
	deadline time.Time
	frozen   int // rounds
	plan     *Share
	planned  time.Time
}

func (w *world) join() {
	w.born++
	w.nodes = append(w.nodes, &node{self: Replica{ID: fmt.Sprint("r", w.born), Lease: lease}, held: map[int]int64{}})
}

func (w *world) look(n *node) {
	plan := FairShare(n.self, slices.Collect(maps.Values(w.leases)), w.units, w.now)
	n.plan, n.planned = &plan, w.now
}

func place(u Unit) int {
	i, _ := strconv.Atoi(u.Part)
	return i
}

// commit is a replica's transaction, which is atomic.
func (w *world) commit(n *node) {
	maps.DeleteFunc(n.held, func(i int, token int64) bool { return w.units[i].Token != token })
	for _, u := range n.plan.Give {
		if stored := &w.units[place(u)]; stored.Token == u.Token {
			delete(n.held, place(u))
			stored.Owner, stored.Token = "", w.random.Int64()
		}
	}
	for _, u := range n.plan.Take {
		stored := &w.units[place(u)]
		var owner *Replica
		if r, ok := w.leases[stored.Owner]; ok {
			owner = &r
		}
		if MayTake(n.self.ID, u, *stored, owner, n.planned) {
			stored.Owner, stored.Token = n.self.ID, w.random.Int64()
			n.held[place(u)] = stored.Token
			w.checkSoleOwner(n, place(u))
		}
	}
	n.self.Renewed, n.deadline, n.plan = w.now, w.now.Add(lease), nil
	w.leases[n.self.ID] = n.self
}

func (w *world) checkSoleOwner(taker *node, unit int) {
	for _, n := range w.nodes {
		if _, holds := n.held[unit]; holds && n != taker && w.now.Before(n.deadline) {
			w.t.Fatalf("%s took unit %d while %s may still send for it", taker.self.ID, unit, n.self.ID)
		}
	}
}

// round lets about a second pass, in which each replica that is awake ticks.
func (w *world) round() {
	turns := slices.Concat(w.nodes, w.nodes)
	w.random.Shuffle(len(turns), func(i, j int) { turns[i], turns[j] = turns[j], turns[i] })
	for _, n := range turns {
		w.now = w.now.Add(time.Second / time.Duration(len(turns)))
		switch {
		case n.frozen > 0:
			n.frozen--
		case n.plan == nil:
			w.look(n)
		default:
			w.commit(n)
		}
	}
}

func (w *world) disturb(most int) {
	i := w.random.IntN(len(w.nodes))
	switch n := w.nodes[i]; w.random.IntN(4) {
	case 0:
		if len(w.nodes) < most {
			w.join()
		}
	case 1: // for about a lease, so that waking and takeover race
		n.frozen = 17 + w.random.IntN(8)
	case 2: // a clean stop
		delete(w.leases, n.self.ID)
		fallthrough
	case 3: // a crash
		w.nodes = slices.Delete(w.nodes, i, i+1)
		w.join()
	}
}

func TestOwnershipSettlesEvenlyAndIsNeverShared(t *testing.T) {
	sizes := [][2]int{{100, 1000}, {100, 7}, {1, 3}}
	for seed := range 60 {
		sizes = append(sizes, [2]int{2 + seed%7, 1 + seed*3})
	}
	for seed, size := range sizes {
		w := &world{t: t, random: rand.New(rand.NewPCG(uint64(seed), 0)), now: time.Unix(1e9, 0), leases: map[string]Replica{}}
		for i := range size[1] {
			w.units = append(w.units, Unit{UnitID: UnitID{Part: strconv.Itoa(i)}})
		}
		for range size[0] {
			w.join()
		}
		for range 200 / size[0] {
			w.disturb(size[0])
			w.round()
		}
		for range 16 {
			w.round()
		}
		settled := slices.Clone(w.units)
		w.round()

		var shares []int
		total := 0
		for _, n := range w.nodes {
			shares, total = append(shares, len(n.held)), total+len(n.held)
		}
		if total != size[1] || slices.Max(shares)-slices.Min(shares) > 1 {
			t.Errorf("seed %d: %d units are shared as %v", seed, size[1], shares)
		}
		if !slices.EqualFunc(settled, w.units, func(a, b Unit) bool { return a.Token == b.Token }) {
			t.Errorf("seed %d: units still move", seed)
		}
	}
}

func TestAUnitWaitsForItsParents(t *testing.T) {
	child := Unit{Position: Position{Parents: []UnitID{{Part: "parent"}}}}
	if plan := FairShare(Replica{ID: "a"}, nil, []Unit{child}, time.Time{}); len(plan.Take) > 0 || MayTake("a", child, child, nil, time.Time{}) {
		t.Error("a child was taken before its parent had finished")
	}
}

func TestAUnitIsTakenOnlyAsItWasPlanned(t *testing.T) {
	seen := Unit{UnitID: PartitionID("p"), Token: 1}
	moved := seen
	moved.Token++
	if same, other := MayTake("a", seen, seen, nil, time.Time{}), MayTake("a", seen, moved, nil, time.Time{}); !same || other {
		t.Errorf("may take = %v under the token that was seen, and %v under another", same, other)
	}
}
