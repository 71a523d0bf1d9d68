package doctor

import (
	"context"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller/webhooksink"
)

// checkWebhooks posts each receiver a batch of no events. A run does not, since to it any failure is an outage.
func (c Config) checkWebhooks(ctx context.Context) findings {
	var checks []check
	seen := map[*webhooksink.Sink]bool{}
	for _, t := range c.Settings.Tables {
		sinks, _ := feed.NewSinks(c.Clients, t) // the feed has made them
		if sink, ok := sinks[""].(*webhooksink.Sink); ok && !seen[sink] {
			seen[sink], checks = true, append(checks, func(ctx context.Context) findings {
				if err := sink.Probe(ctx); err != nil {
					return problem(t.Name, "have the receiver answer 2xx to a signed batch, even one of no events", "%v", err)
				}
				return nil
			})
		}
	}
	return runChecks(ctx, "webhooks", checks)
}
