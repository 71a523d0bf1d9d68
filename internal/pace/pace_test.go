package pace

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/googleapis/gax-go/v2"
)

func TestHungCallsEndSoonAndSlowOnesGetThrough(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, got := Pace{Least: 2 * time.Second, Most: 20 * time.Second}, ""
		for _, seconds := range []time.Duration{99, 1, 5, 5, 5, 5, 99, 99, 99, 1} {
			began := time.Now()
			err := p.Try(t.Context(), func(ctx context.Context) error { return gax.Sleep(ctx, seconds*time.Second) })
			got += fmt.Sprintf("%v %t %v, ", time.Since(began), errors.Is(err, ErrTimedOut), p.Usual())
		}
		const want = "2s true 0s, 1s false 1s, 2s true 1s, 4s true 2s, 5s false 4s, 5s false 5s, 10s true 5s, 20s true 10s, 20s true 20s, 1s false 1s, "
		if got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	})
}

func TestCommitsGrowWithTheDistance(t *testing.T) {
	s := Size{Least: 100, Most: 1000}
	for _, c := range []struct {
		trips time.Duration
		want  int
	}{{time.Millisecond, 100}, {20 * time.Millisecond, 400}, {100 * time.Millisecond, 1000}, {10 * time.Millisecond, 200}} {
		for range 20 {
			n := s.Get()
			s.Record(n, c.trips+time.Duration(n)*100*time.Microsecond, c.trips)
			s.Record(1, time.Hour, c.trips)
		}
		if got := s.Get(); got < c.want-1 || got > c.want {
			t.Errorf("with round trips of %v, a commit takes %d, want %d", c.trips, got, c.want)
		}
	}
}

func TestOneStallHalvesOnceAndCommitsThatPassUndoIt(t *testing.T) {
	s := Size{Least: 1000, Most: 8000}
	for range 8 {
		s.Halve(1000)
	}
	halved := s.Get()
	for range 8 {
		s.Regain(s.Get())
	}
	if halved != 500 || s.Get() != 1000 {
		t.Errorf("the size fell to %d, and came back to %d", halved, s.Get())
	}
}
