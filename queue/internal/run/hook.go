package run

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/queue/internal/store"
)

// hookTimeout bounds a transaction with a hook in it, for which later settlements wait.
const hookTimeout = 10 * time.Second

// splitByHook sets apart the deaths of messages whose rules have a hook.
func (vs verdicts) splitByHook() (plain, hooked verdicts) {
	plain, hooked = make(verdicts, len(vs)), verdicts{}
	for l, v := range vs {
		if v.action != deadLetter || l.Rule.OnDead == nil {
			plain[l] = v
		} else {
			hooked[l] = v
		}
	}
	return plain, hooked
}

// buryWithHooks makes dead letters of messages, each in one transaction with its hook's writes.
// It returns the verdicts on those whose hooks have failed, which are to die later.
func (s *settler) buryWithHooks(ctx context.Context, vs verdicts) (verdicts, error) {
	reprieves := verdicts{}
	for l, v := range vs {
		if err := s.buryWithHook(ctx, l, v); ctx.Err() != nil {
			return nil, ctx.Err()
		} else if err != nil {
			s.Log.ErrorContext(ctx, "OnDead failed, so the job is no dead letter yet", "key", l.Row.Key, "error", err)
			reprieves[l] = verdict{action: reprieve, reason: v.reason, after: l.Rule.Backoff(int(l.Row.Attempts))}
		}
	}
	return reprieves, nil
}

// buryWithHook does not use one of the queue's own transactions, since change streams must see what the hook writes.
func (s *settler) buryWithHook(ctx context.Context, l *Lease, v verdict) error {
	ctx, cancel := context.WithTimeout(ctx, hookTimeout)
	defer cancel()
	var st *settlement
	client := s.Store.Client
	_, err := client.ReadWriteTransaction(ctx, func(ctx context.Context, rw *spanner.ReadWriteTransaction) error {
		st = s.begin()
		err := s.Store.Within(ctx, rw, func(ctx context.Context, tx *store.Tx) error {
			return st.decide(ctx, tx, [][]*Lease{{l}}, verdicts{l: v})
		})
		if err != nil || st.results[l].action != deadLetter {
			return err
		}
		ended := make(chan error, 1) // the hook may end its goroutine, or never return
		hook := func(ctx context.Context) error { return l.Rule.OnDead(ctx, rw, l, v.reason) }
		go attempt.Call(ctx, 0, hook, func(r attempt.Result) { ended <- r.Err }) //nolint:errcheck // it is sent on
		select {
		case err := <-ended:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	if err == nil {
		s.record(ctx, st)
		Wake(s.Store)
	}
	return err
}
