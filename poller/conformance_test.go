package poller_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/sinktest"
)

func TestOurSinksConform(t *testing.T) {
	t.Parallel()
	for kind, method := range map[string]string{"pubsub": "Publish", "queue": "Commit"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			sinktest.Run(t, func(t *testing.T, env *speztest.Env) sinktest.Subject {
				out, taken := stack{env, t}.outletOf(kind, sinktest.Table), 0
				return sinktest.Subject{
					Sink: out.sink,
					Take: func() (events []event.Event) {
						for _, e := range out.collect()[taken:] {
							events, taken = append(events, e.Event), taken+1
						}
						return events
					},
					Hang: func() func() { return env.Inject(speztest.Fault{Method: method, Stall: true}) },
					Break: func() func() {
						return env.Inject(speztest.Fault{Method: method, Err: status.Error(codes.PermissionDenied, "not this account")})
					},
				}
			})
		})
	}
}
