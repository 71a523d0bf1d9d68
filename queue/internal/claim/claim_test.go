package claim

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestNoSpanOfTimePassesTheRate(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, l := range []Limit{{Rate: 1000}, {Rate: 3}, {Rate: 100, Per: time.Minute}, {Rate: 1, Per: time.Hour}} {
		now := time.Unix(1.8e9, 0)
		var claims []time.Time
		for range 2000 {
			now = now.Add(time.Duration(random.ExpFloat64() * float64(max(l.interval(), GrantPeriod))))
			n, _ := l.Room(1+random.IntN(300), 0, now)
			l.Spend(n, now)
			claims = append(claims, slices.Repeat([]time.Time{now}, n)...)
		}
		most := int(l.Rate) + max(int(2*GrantPeriod/l.interval()), 1)
		for i := 0; i+most < len(claims); i++ {
			if span := claims[i+most].Sub(claims[i]); span < l.interval()*time.Duration(l.Rate) {
				t.Fatalf("%+v: %d claims in %v", l, most+1, span)
			}
		}
		if len(claims) < 500 {
			t.Errorf("%+v allowed only %d", l, len(claims))
		}
	}
}

func TestFitting(t *testing.T) {
	es := []*Entry{{Size: 6}, {Size: 4}, {Size: 1}}
	got := []int{Fitting(es, 9, 11), Fitting(es, 9, 10), Fitting(es, 9, 1), Fitting(es, 2, 99)}
	if !slices.Equal(got, []int{3, 2, 1, 2}) {
		t.Errorf("got %v", got)
	}
}

func TestAClaimMovesAsideOnlySoManyBytes(t *testing.T) {
	parking := Parking{Message: &Entry{Size: 10}, Head: &Entry{Key: "head", Size: 20}}
	p := Plan{Parkings: slices.Repeat([]Parking{parking}, 5), Promotions: slices.Repeat([]*Entry{{Size: 10}}, 5)}
	for bytes, want := range map[int64][2]int{1: {1, 0}, 50: {3, 0}, 90: {5, 2}, 999: {5, 5}} {
		if first := p.Split(bytes)[0]; [2]int{len(first.Parkings), len(first.Promotions)} != want {
			t.Errorf("%d bytes allow %d parkings and %d promotions", bytes, len(first.Parkings), len(first.Promotions))
		}
	}
}

func TestNoLaneIsStarved(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, tenants := range []int{1, 3, 40, 1000} {
		var ls Lanes
		for id := range int64(tenants) {
			ls.Ring(id, LaneName{}, time.Time{})
		}
		endless := func(lanes []*Lane, depth int) (map[int64][]*Entry, error) {
			heads := map[int64][]*Entry{}
			for _, l := range lanes {
				heads[l.ID] = slices.Repeat([]*Entry{{Shard: l.ID}}, depth)
			}
			return heads, nil
		}
		last := map[int64]int{} // the claim that last served each lane
		for round := 1; round < 2*tenants+100; round++ {
			n := 1 + random.IntN(30)
			chosen, _, _ := ls.Interleave(slices.Repeat([]*Entry{{Shard: -1}}, 64), n, time.Time{}, endless)
			for _, e := range chosen[:n] {
				last[e.Shard] = round
			}
			if id := int64(round%(tenants+1)) - 1; round-last[id] > tenants+1 {
				t.Fatalf("of %d lanes, %d has waited for %d claims", tenants, id, round-last[id])
			}
		}
	}
}

func TestALaneIsInTheRingOnceAfterAFailedRead(t *testing.T) {
	var ls Lanes
	for id := range int64(20) {
		ls.Ring(id, LaneName{}, time.Time{})
	}
	reads := 0
	_, _, err := ls.Interleave(nil, 100, time.Time{}, func([]*Lane, int) (map[int64][]*Entry, error) {
		if reads++; reads > 1 {
			return nil, errors.New("unavailable")
		}
		return map[int64][]*Entry{}, nil
	})
	if ls.Ring(0, LaneName{}, time.Time{}); err == nil || ls.Active() != 13 {
		t.Errorf("%d are active: %v", ls.Active(), err)
	}
}

func TestAPlanMovesNoMessageTwice(t *testing.T) {
	p := Plan{Runs: [][]*Entry{{{Key: "head"}, {Key: "follower"}}}, Parkings: []Parking{{Message: &Entry{Key: "parked"}}}}
	p.Promote([]*Entry{{Key: "follower"}, {Key: "parked"}, {Key: "other"}})
	if len(p.Promotions) != 1 || p.Promotions[0].Key != "other" {
		t.Errorf("it promotes %d", len(p.Promotions))
	}
}
