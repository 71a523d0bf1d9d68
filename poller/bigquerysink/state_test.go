package bigquerysink

import (
	"cloud.google.com/go/iam/apiv1/iampb"
	"slices"
	"testing"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/copysink"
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

func TestAMigratedTableWithValuesThatAreNoLongerSentNeedsAResync(t *testing.T) {
	key, phone := avro.Column{Name: "k", Type: "INT64", Key: true}, avro.Column{Name: "phone", Type: "STRING(MAX)"}
	found := &bigquery.Table{Schema: &bigquery.TableSchema{Fields: []*bigquery.TableFieldSchema{{Name: "k", Type: "INTEGER"}, {Name: "phone", Type: "STRING"}}}}
	for i, columns := range [][]avro.Column{{key, phone}, {key}, {key, {Name: "phone", Type: avro.Hashed}}} {
		schema, _ := avro.NewSchema("", "t", columns)
		table, _ := newTable(schema)
		if vouched := slices.Equal(migrated(table, found).Columns, copysink.Tags(columns)); vouched != (i == 0) {
			t.Errorf("%v: vouched for: %v", columns, vouched)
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
