package claim

import (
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
