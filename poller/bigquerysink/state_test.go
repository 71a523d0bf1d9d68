package bigquerysink

import (
	"cloud.google.com/go/iam/apiv1/iampb"
	"testing"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
)

// The local Pub/Sub calls every subscription active.
func TestOnlyAnActiveSubscriptionWillDo(t *testing.T) {
	for state, name := range pubsubpb.BigQueryConfig_State_name {
		config := &pubsubpb.BigQueryConfig{Table: "p:shop.t", UseTableSchema: true, State: pubsubpb.BigQueryConfig_State(state)}
		err := judge(Names{Table: "p.shop.t"}, &pubsubpb.Subscription{BigqueryConfig: config}, nil)
		if (err == nil) != (name == "ACTIVE" || name == "STATE_UNSPECIFIED") {
			t.Errorf("%s gives %v", name, err)
		}
	}
}

// The local Pub/Sub has no policies.
func TestDeadLettersNeedBothGrants(t *testing.T) {
	const agent = "serviceAccount:service-1@gcp-sa-pubsub.iam.gserviceaccount.com"
	policy := func(role, member string) *iampb.Policy {
		return &iampb.Policy{Bindings: []*iampb.Binding{{Role: "roles/pubsub." + role, Members: []string{member}}}}
	}
	publisher, subscriber := policy("publisher", agent), policy("subscriber", agent)
	if err := judgeGrants(Names{}, publisher, subscriber); err != nil {
		t.Error(err)
	}
	for i, wrong := range [][2]*iampb.Policy{{nil, subscriber}, {publisher, publisher}, {policy("publisher", "user:a@example.com"), subscriber}} {
		if judgeGrants(Names{}, wrong[0], wrong[1]) == nil {
			t.Errorf("policies %d will do", i)
		}
	}
}
