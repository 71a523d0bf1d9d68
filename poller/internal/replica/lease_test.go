package replica

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestLeaseGatesSending(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l lease
		start := time.Now()
		time.AfterFunc(time.Second, func() { l.extend(start.Add(3 * time.Second)) })
		time.AfterFunc(2*time.Second, func() { l.extend(start.Add(5 * time.Second)) })
		time.AfterFunc(9*time.Second, func() { l.extend(start.Add(12 * time.Second)) })
		var spans []string
		for range 2 {
			err := l.do(t.Context(), func(ctx context.Context) error {
				began := time.Since(start)
				<-ctx.Done()
				spans = append(spans, fmt.Sprint(began, time.Since(start)))
				return context.Cause(ctx)
			})
			if !errors.Is(err, errLapsed) {
				t.Fatal(err)
			}
		}
		if want := []string{"1s 5s", "9s 12s"}; !slices.Equal(spans, want) {
			t.Errorf("sent during %q, want %q", spans, want)
		}
	})
}
