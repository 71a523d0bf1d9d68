package queue

import (
	"context"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/internal/outage"
)

// hold starts the renewal of these messages' leases.
func (p *pool) hold(ds []*Delivery) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, d := range ds {
		p.held[d] = true
	}
}

// forget stops the renewal of these messages' leases.
func (p *pool) forget(ds verdicts) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for d := range ds {
		delete(p.held, d)
	}
}

// keepLeases renews leases that have run for a third of their time, so that a
// quick handler never pays for a renewal.
func (p *pool) keepLeases(ctx context.Context) {
	lease, tracker := p.cfg.LeaseDuration, outage.New(p.log, "renew leases")
	for pause := lease / 8; ; {
		left := lease / 3 * 2
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		case <-p.recheck:
			left = lease
		}
		pause = lease / 8
		aging := verdicts{}
		p.mu.Lock()
		for d := range p.held {
			if st := d.status(); st.result == "" && time.Until(st.until) < left {
				aging[d] = verdict{action: extend, after: lease}
			}
		}
		p.mu.Unlock()
		if err := p.settle(ctx, &p.renewals, aging); err == nil {
			tracker.Succeeded(ctx)
			p.cancelLapsed(time.Now())
		} else if ctx.Err() == nil {
			p.q.tel.failed(ctx)
			pause = min(tracker.Failed(ctx, err), lease/32)
		}
	}
}

// watchLeases cancels handlers before their leases end. It does no I/O, so a
// renewal that hangs cannot hold it up.
func (p *pool) watchLeases(ctx context.Context) {
	tick := p.cfg.LeaseDuration / 16
	for gax.Sleep(ctx, tick) == nil {
		p.cancelLapsed(time.Now().Add(tick))
	}
}

func (p *pool) cancelLapsed(t time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for j := range p.running {
		if j.lapsed(t) {
			j.cancel(ErrClaimLost)
		}
	}
}

// lapsed reports whether, at t, another receiver could hold one of j's messages.
func (j *job) lapsed(t time.Time) bool {
	for _, d := range j.deliveries {
		if st := d.status(); st.result == lose || st.result == "" && st.until.Before(t) {
			return true
		}
	}
	return false
}
