package benchkit

import (
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/protobuf/types/known/durationpb"
)

// Topic describes a topic that a sink will publish to with no subscription, since it has
// retention. The local stack keeps none of its messages.
func Topic(project, id string) *pubsubpb.Topic {
	return &pubsubpb.Topic{Name: "projects/" + project + "/topics/" + id,
		MessageRetentionDuration: durationpb.New(time.Hour)}
}
