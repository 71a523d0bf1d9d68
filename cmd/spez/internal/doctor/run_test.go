package doctor

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func taking(d time.Duration) check {
	return func(ctx context.Context) findings {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return unchecked("it", "some role", ctx.Err())
		}
	}
}

func TestEachCheckHasItsOwnDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		checks := slices.Repeat([]check{taking(checkTimeout - time.Second)}, 200)
		checks[7] = taking(time.Hour)
		found := runChecks(t.Context(), "topics", checks)
		if len(found) != 1 || found[0].Warning || strings.Contains(found[0].Fix, "role") {
			t.Errorf("got %+v, want one problem that blames no role", found)
		}
	})
}

func TestAServiceThatIsAwayCostsTwoTimeoutsAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		found := runChecks(t.Context(), "topics", slices.Repeat([]check{taking(time.Hour)}, 200))
		if last := found[len(found)-1]; last.Warning || !strings.Contains(last.Problem, "more were not checked") {
			t.Errorf("the last finding is %+v", last)
		}
		if took := time.Since(start); took > 2*checkTimeout {
			t.Errorf("it took %v", took)
		}
	})
}
