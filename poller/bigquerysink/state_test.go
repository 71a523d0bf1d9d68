package bigquerysink

import (
	"testing"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
)

// The local Pub/Sub calls every subscription active.
func TestOnlyAnActiveSubscriptionWillDo(t *testing.T) {
	for state, name := range pubsubpb.BigQueryConfig_State_name {
		config := &pubsubpb.BigQueryConfig{Table: "p:shop.t", UseTableSchema: true, State: pubsubpb.BigQueryConfig_State(state)}
		err := judge(Names{Table: "p.shop.t"}, &pubsubpb.Subscription{BigqueryConfig: config})
		if (err == nil) != (name == "ACTIVE" || name == "STATE_UNSPECIFIED") {
			t.Errorf("%s gives %v", name, err)
		}
	}
}
