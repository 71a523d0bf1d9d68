package grace

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkEndsOnePeriodAfterIntake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stopped := errors.New("stopped")
		intake, stop := context.WithTimeout(t.Context(), time.Hour)
		defer stop()
		work, cancel := Context(intake, time.Minute, stopped)
		defer cancel()
		start := time.Now()
		<-work.Done()
		if took, cause := time.Since(start), context.Cause(work); took != time.Hour+time.Minute || !errors.Is(cause, stopped) {
			t.Errorf("work ended after %v with %v", took, cause)
		}
	})
}
