package run

import (
	"context"
	"sync"
	"time"

	"github.com/spez/spez/internal/outage"
)

// renewer keeps the leases of the messages that a loop holds.
type renewer struct {
	lease time.Duration
	// recheck is signalled when any claim may have been lost.
	recheck chan struct{}

	mu   sync.Mutex
	held map[*Lease]bool
}

func (r *renewer) hold(leases []*Lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range leases {
		r.held[l] = true
	}
}

func (r *renewer) forget(vs verdicts) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for l := range vs {
		delete(r.held, l)
	}
}

// run renews leases that have run for a third of their time, so that a quick handler never pays for a renewal.
// It calls renewed after each round.
func (r *renewer) run(
	ctx context.Context, renew func(context.Context, verdicts) error, t *outage.Tracker, renewed func(),
) {
	for pause := r.lease / 8; ; {
		left := r.lease / 3 * 2
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		case <-r.recheck:
			left = time.Duration(1<<63 - 1)
		}
		pause = r.lease / 8
		if err := renew(ctx, r.ending(left)); err == nil {
			t.Succeeded(ctx)
			renewed()
		} else if ctx.Err() == nil {
			pause = min(t.Failed(ctx, err), r.lease/32)
		}
	}
}

// ending returns the renewals of the leases that end within a time.
func (r *renewer) ending(within time.Duration) verdicts {
	r.mu.Lock()
	defer r.mu.Unlock()
	vs := verdicts{}
	for l := range r.held {
		st, length := l.status(), r.lease
		// A renewal aborts a repeatable-read transaction that acknowledges the message. So once one
		// has begun, each renewal outlasts all before it, and a later try of any length gets through.
		if st.mayAck {
			length += 2 * time.Since(l.claimedAt)
		}
		// A handler that ignores its context must not keep its messages for ever.
		overdue := st.handlerErr != nil && st.handlerErr() != nil
		if st.result == "" && !overdue && time.Until(st.until) < within {
			vs[l] = verdict{action: extend, after: length}
		}
	}
	return vs
}
